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
from pipeline.definition.pacing import Pacing

if TYPE_CHECKING:
    from pipeline.definition.context import Context


class Unset(int):
    """The default of `workers`. It equals one, but on a cluster it means all the cluster's workers."""


UNSET: int = Unset(1)


class ItemStage(Stage):
    """The base of a stage that calls a function on each item. A subclass gives `function`.

    Its `action` says what the function's result means: "map", "filter" or "flat_map". The engine supplies the
    workers, retries and positions, and fuses neighbours that ask for the same workers.

    Args:
        workers: How many calls run at a time. "auto" adds workers for as long as that helps. On a Dask
            cluster, the default is all that it has.
        runner: Where a plain function runs: in threads, in processes or on a Dask cluster. An async function
            always runs in tasks on the caller's event loop.
        ordered: Whether the items keep their order. With `False`, each comes out as soon as it is finished.
        retries: How many more times a call that raises is tried, after a growing pause.
        max_errors: How many records that fail are set aside before the next one ends the run, or
            "unlimited".
        timeout: The time limit of each attempt. It needs an async function or `runner="process"`.

    Example:
        from pipeline.extend import ItemStage

        class Scale(ItemStage, kind="scale"):
            factor: float

            def function(self):
                return lambda item: item * self.factor

        Pipeline(range(10)).then(Scale(0.5, workers=2))
    """

    action: ClassVar[Literal["map", "filter", "flat_map"]] = "map"
    keyed: ClassVar[bool] = False
    """Whether the function takes, after the item, a `Keys` that holds the item's key."""

    _: KW_ONLY
    workers: Annotated[Size | Literal["auto"], Role.TUNING] = UNSET
    runner: Annotated[Literal["thread", "process", "dask"], Role.TUNING] = "thread"
    ordered: bool = True
    retries: Annotated[Count, Role.TUNING] = 0
    max_errors: MaxErrors = 0
    timeout: Annotated[Duration | None, Role.TUNING] = None

    def function(self) -> Callable[..., Any]:
        """The plain or async function to call with each item, and with `rng` if it has that parameter."""
        raise NotImplementedError

    def factory(self) -> Callable[[], Any] | None:
        """If each worker is to build its own function, what it calls to do so.

        `function` then only shows what form the built ones have.
        """
        return None

    def pacing(self) -> Pacing:
        """How fast the function may be called, and which failures `retries` is for."""
        return Pacing()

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
    """An operator that has the engine run the per-item stage `delegate` in its place."""

    def __init__(self, stage: Stage, context: Context, delegate: ItemStage) -> None:
        super().__init__(stage, context)
        self.delegate = delegate
