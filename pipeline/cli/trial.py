"""Reads a few items of a pipeline without side effects, for `check`, `peek` and `gradcheck`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from pipeline.builder import Pipeline
from pipeline.cli.signals import Signals
from pipeline.definition.declaration import Declaration
from pipeline.definition.item_stage import off_cluster
from pipeline.definition.nodes import Definition, Stage
from pipeline.stages.write import Write

D = TypeVar("D", bound=Declaration)
_GRACE = 1.0
_STALL = 10.0


def rewritten(declaration: D, change: Callable[[Stage], Stage | None]) -> D:
    """`declaration` with each stage in it, at any depth, replaced by `change(stage)` or left out for `None`.

    The stages that stay keep their names, and so their random numbers.
    """
    if isinstance(declaration, Definition):
        declaration = declaration.with_fixed_names()
    changes: dict[str, Any] = {}
    for option in declaration.options():
        value = getattr(declaration, option)
        if isinstance(value, Declaration):
            changes[option] = rewritten(value, change)
        elif isinstance(value, tuple) and any(isinstance(member, Declaration) for member in value):
            members = [rewritten(member, change) for member in value]
            kept = [change(member) if isinstance(member, Stage) else member for member in members]
            changes[option] = [member for member in kept if member is not None]
    return dataclasses.replace(declaration, **changes) if changes else declaration


def harmless(pipe: Pipeline) -> Pipeline:
    """`pipe` without its sinks, and without its caches, which would read everything and may write.

    What would run on a cluster runs here.
    """
    return rewritten(pipe, _harmless)


def _harmless(stage: Stage) -> Stage | None:
    return None if isinstance(stage, Write) or stage.becomes_source else off_cluster(stage)


def first_items(pipe: Pipeline, count: int, signals: Signals) -> Generator[Any]:
    """The pipeline's first `count` items. Raises `KeyboardInterrupt` if a signal cut the reading short."""
    run = pipe.open(grace=_GRACE, stall=_STALL)
    try:
        with signals.calling(lambda _: run.cancel()), run:
            yield from itertools.islice(run, count)
    finally:
        if signals.received:
            raise KeyboardInterrupt
