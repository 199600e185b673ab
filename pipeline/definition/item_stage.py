"""Stages that call a function on each item. The engine fuses them and gives them their workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pipeline.data.batches import Batching
from pipeline.definition.functions import is_async
from pipeline.definition.nodes import Operator, Stage
from pipeline.definition.options import Count, Duration, MaxErrors, Role, Size

if TYPE_CHECKING:
    from pipeline.definition.context import Context


class Unset(int):
    """A number of workers that nobody asked for: one, except on a cluster, where it means all."""


UNSET: int = Unset(1)


class ItemStage(Stage):
    """A subclass gives `function`, and says in `action` what its result means.

    `workers` calls run at a time, in threads, in processes or on a Dask cluster as `runner` says; an async
    function runs in tasks on the caller's loop. A call that raises is tried `retries` more times, and then
    the record is set aside if `max_errors` allows. `timeout` limits each attempt.
    """

    action: ClassVar[Literal["map", "filter", "flat_map"]] = "map"
    keyed: ClassVar[bool] = False
    """For a cluster: whether the function takes, after the item, a `Keys` that holds its key."""

    _: KW_ONLY
    workers: Annotated[Size | Literal["auto"], Role.TUNING] = UNSET
    runner: Annotated[Literal["thread", "process", "dask"], Role.TUNING] = "thread"
    ordered: bool = True
    retries: Annotated[Count, Role.TUNING] = 0
    max_errors: MaxErrors = 0
    timeout: Annotated[Duration | None, Role.TUNING] = None

    def function(self) -> Callable[..., Any]:
        """What is called with each item, and with `rng` if it has a parameter of that name."""
        raise NotImplementedError

    def validate(self) -> None:
        if is_async(self.function()):
            if self.runner != "thread":
                raise self.refuse(
                    "an async function runs on the caller's loop, so it takes no runner", "runner"
                )
        elif self.timeout is not None and self.runner != "process":
            what = "a thread" if self.runner == "thread" else "a Dask worker's thread"
            raise self.refuse(
                f'timeout needs an async function or runner="process", because {what} cannot be stopped',
                "timeout",
            )

    def batching(self, upstream: Batching | None) -> Batching | None:
        if upstream is None or self.action == "filter":
            return upstream
        return None if self.action == "flat_map" else upstream._replace(edited=True)

    def length(self, upstream: int) -> int | None:
        return upstream if self.action == "map" else None


def on_cluster(stage: Stage) -> bool:
    return getattr(stage, "runner", None) == "dask"


def off_cluster(stage: Stage) -> Stage:
    """`stage`, made to run in this process if it would run on a cluster."""
    if not on_cluster(stage):
        return stage
    changes: dict[str, Any] = {"runner": "thread", "workers": stage.options()["workers"].default}
    return dataclasses.replace(stage, **changes)


class Delegated(Operator):
    """A stage that is set up like any other, and whose work the engine does by running `delegate`."""

    def __init__(self, stage: Stage, context: Context, delegate: ItemStage) -> None:
        super().__init__(stage, context)
        self.delegate = delegate
