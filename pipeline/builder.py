"""`Pipeline`: a definition with methods that add to it and run it."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from pipeline import stages
from pipeline.definition.declaration import caller
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Checkpointing, Definition, Sink, Stage, Tracing
from pipeline.engine.run import Run
from pipeline.engine.stats import RunStats
from pipeline.models.stages import Predict, ToDevice, Train
from pipeline.sources.python_source import as_source
from pipeline.stages.write import Write
from pipeline.tracing.options import Mode

P = ParamSpec("P")
Folder = str | os.PathLike[str] | None
GRACE = 5.0
STALL = 60.0


def _method(stage: Callable[P, Stage]) -> Callable[Concatenate[Pipeline, P], Pipeline]:
    """A stage's declaration as a method, with the same options and documentation."""

    def method(self: Pipeline, /, *positional: P.args, **named: P.kwargs) -> Pipeline:
        return self.then(stage(*positional, **named))

    signature = inspect.signature(stage.__init__)
    method.__signature__ = signature.replace(return_annotation="Pipeline")  # type: ignore[attr-defined]
    method.__name__, method.__doc__ = stage.kind, stage.__doc__  # type: ignore[attr-defined]
    return method


class Pipeline(Definition):
    """An immutable description of where items come from and what is done to them. Each method returns a new
    one.

    `source` is one of `pipeline.sources`, a sequence, a generator function or a `Queue`. Epochs follow one
    another at the source, so batches span them; `epochs=None` never ends. `shuffle` gives a new order each
    epoch, made from `seed`. `shard=(index, count)` reads one of `count` disjoint parts.
    """

    def validate(self) -> None:
        object.__setattr__(self, "source", as_source(self.source, self.where))
        super().validate()
        for i, stage in enumerate(self.stages):
            before = [earlier.kind for earlier in self.stages[:i]]
            if "write" in before:
                raise stage.refuse("nothing can follow write")
            if "train" in before and not isinstance(stage, ItemStage | Write):
                hint = "; give train the option steps" if stage.kind == "take" else ""
                raise stage.refuse(f"only map, filter, flat_map and write can follow train{hint}")

    def then(self, stage: Stage) -> Pipeline:
        """Add any stage, such as one of your own."""
        return dataclasses.replace(self, stages=(*self.stages, stage))

    map = _method(stages.map)
    filter = _method(stages.filter)
    flat_map = _method(stages.flat_map)
    batch = _method(stages.batch)
    unbatch = _method(stages.unbatch)
    take = _method(stages.take)
    skip = _method(stages.skip)
    prefetch = _method(stages.prefetch)
    shuffle_buffer = _method(stages.shuffle_buffer)
    cache = _method(stages.cache)
    select = _method(stages.select)
    bucket = _method(stages.bucket)
    pack = _method(stages.pack)
    decode_image = _method(stages.decode_image)
    to_device = _method(ToDevice)
    train = _method(Train)
    predict = _method(Predict)

    def write(self, *sinks: Sink, name: str | None = None) -> Pipeline:
        """Write every item to each of `sinks`. A batch is written as its rows."""
        return self.then(Write(sinks, name=name))

    def checkpoint(
        self, every: int | float | str = Checkpointing.every, keep: int = Checkpointing.keep
    ) -> Pipeline:
        """How often a run with a folder saves itself: a duration such as `"5m"`, or a whole number of steps
        or items.
        """
        return dataclasses.replace(self, checkpointing=Checkpointing(every, keep, where=caller()))

    def trace(self, mode: Mode | None = None, **options: Any) -> Pipeline:
        """Measure the tensors of the training step, into the run's folder, or with `check_numerics=True`
        trace a NaN to its operation and record. The options are those of `pipeline.tracing.TraceOptions`.
        """
        return dataclasses.replace(self, tracing=Tracing(mode=mode, **options))

    def open(
        self,
        *,
        run_dir: Folder = None,
        position: bytes | None = None,
        grace: float = GRACE,
        stall: float | None = STALL,
    ) -> Run:
        """A run, to enter with `async with` or `with`.

        With `run_dir` it keeps its log, checkpoints and summary there, and resumes from them; without, it
        writes no files of its own. `position` is what `run.position()` gave. A function that is still going
        `grace` seconds after the run ends is abandoned, and one that takes `stall` seconds over a record is
        reported.
        """
        return Run(self, run_dir, position, grace, stall)

    async def run(
        self, *, run_dir: Folder = None, grace: float = GRACE, stall: float | None = STALL
    ) -> RunStats:
        """Run to the end, and return the summary. See `open`."""
        async with Run(self, run_dir, None, grace, stall, iterated=False) as run:
            await anext(run, None)
        return run.stats()

    def run_sync(
        self, *, run_dir: Folder = None, grace: float = GRACE, stall: float | None = STALL
    ) -> RunStats:
        """`run`, for a program that is not async."""
        with Run(self, run_dir, None, grace, stall, iterated=False) as run:
            next(run, None)
        return run.stats()
