"""Reads a few items of a pipeline without side effects, for `check`, `peek` and `gradcheck`."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import Any

from pipeline.builder import Pipeline
from pipeline.cli.signals import Signals
from pipeline.definition.item_stage import off_cluster
from pipeline.definition.nodes import Stage
from pipeline.definition.rewriting import rewritten
from pipeline.stages.write import Write

_GRACE = 1.0
_STALL = 10.0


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
