"""Stages that call a function on each item. The engine fuses them and gives them their workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Literal

from pipeline.definition.batches import Batching
from pipeline.definition.functions import is_async
from pipeline.definition.nodes import Stage
from pipeline.definition.options import Count, Duration, MaxErrors, Role, Size


class ItemStage(Stage):
    """A subclass gives `function`, and says in `action` what its result means.

    `workers` calls run at a time, in threads or processes as `runner` says; an async function runs in tasks
    on the caller's loop. A call that raises is tried `retries` more times, and then the record is set aside
    if `max_errors` allows. `timeout` limits each attempt.
    """

    action: ClassVar[Literal["map", "filter", "flat_map"]] = "map"
    _: KW_ONLY
    workers: Annotated[Size | Literal["auto"], Role.TUNING] = 1
    runner: Annotated[Literal["thread", "process"], Role.TUNING] = "thread"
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
        elif self.timeout is not None and self.runner == "thread":
            raise self.refuse(
                'timeout needs an async function or runner="process", because a thread cannot be stopped',
                "timeout",
            )

    def batching(self, upstream: Batching | None) -> Batching | None:
        return None if self.action == "flat_map" else upstream

    def length(self, upstream: int) -> int | None:
        return upstream if self.action == "map" else None
