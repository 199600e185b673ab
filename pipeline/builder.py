"""`Pipeline`: a definition with methods that add to it and run it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, cast

from pipeline import device, stages
from pipeline.definition.declaration import caller
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Checkpointing, Definition, Sink, Stage, Tracing
from pipeline.engine.run import Run
from pipeline.engine.stats.meters import RunStats
from pipeline.sources.objects.source import as_source
from pipeline.stages.write import Write
from pipeline.storage.paths import local_path
from pipeline.tracing.options import Mode

if TYPE_CHECKING:
    from pipeline.tracing import Blame

P = ParamSpec("P")
Folder = str | os.PathLike[str] | None
GRACE = 5.0
STALL = 60.0


class _StageMethod:
    """A stage's declaration, loaded on first use, as a method with the same options and documentation."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    @functools.cached_property
    def _function(self) -> Any:
        stage = self._load()

        def method(self: Pipeline, /, *positional: Any, **named: Any) -> Pipeline:
            return self.then(stage(*positional, **named))

        signature = inspect.signature(stage.__init__).replace(return_annotation="Pipeline")
        vars(method)["__signature__"] = signature
        method.__name__, method.__doc__ = stage.kind, stage.__doc__
        return method

    def __get__(self, pipe: Pipeline | None, owner: type) -> Any:
        return self._function.__get__(pipe, owner)


def _method(load: Callable[[], Callable[P, Stage]]) -> Callable[Concatenate[Pipeline, P], Pipeline]:
    return cast("Callable[Concatenate[Pipeline, P], Pipeline]", _StageMethod(load))


def run_class(eager: bool) -> type[Run]:
    if not eager:
        return Run
    from pipeline.engine.eager_run import EagerRun

    return EagerRun


class Pipeline(Definition):
    """Where items come from and what is done to them. It is immutable: each method returns a new one.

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

    def __iter__(self) -> NoReturn:
        raise TypeError("a pipeline is read inside a block: `with pipe.open() as run: for item in run: ...`")

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a pipeline is read inside a block: `async with pipe.open() as run: async for item in run: ...`"
        )

    def then(self, stage: Stage) -> Pipeline:
        """Add any stage, such as one of your own."""
        return dataclasses.replace(self, stages=(*self.stages, stage))

    map = _method(lambda: stages.map)
    filter = _method(lambda: stages.filter)
    flat_map = _method(lambda: stages.flat_map)
    batch = _method(lambda: stages.batch)
    unbatch = _method(lambda: stages.unbatch)
    take = _method(lambda: stages.take)
    skip = _method(lambda: stages.skip)
    split = _method(lambda: stages.split)
    prefetch = _method(lambda: stages.prefetch)
    shuffle_buffer = _method(lambda: stages.shuffle_buffer)
    cache = _method(lambda: stages.cache)
    select = _method(lambda: stages.select)
    bucket = _method(lambda: stages.bucket)
    pack = _method(lambda: stages.pack)
    decode_image = _method(lambda: stages.decode_image)
    to_device = _method(lambda: device.to_device)
    train = _method(lambda: device.train)
    predict = _method(lambda: device.predict)

    def write(self, *sinks: Sink, name: str | None = None) -> Pipeline:
        """Write every item to each of `sinks`. A batch is written as its rows."""
        return self.then(Write(sinks, name=name))

    def checkpoint(
        self, every: int | float | str = Checkpointing.every, keep: int = Checkpointing.keep
    ) -> Pipeline:
        """How often a run with a folder saves itself: a time such as `"5m"`, or so many steps or items."""
        return dataclasses.replace(self, checkpointing=Checkpointing(every, keep, where=caller()))

    def trace(self, mode: Mode | None = None, **options: Any) -> Pipeline:
        """Measure the tensors of the training step, into the run's folder, or with `check_numerics=True`
        trace a NaN to its operation and record. The options are those of the YAML section `trace`.
        """
        return dataclasses.replace(self, tracing=Tracing(mode=mode, **options))

    def open(
        self,
        *,
        run_dir: Folder = None,
        position: bytes | None = None,
        grace: float = GRACE,
        stall: float | None = STALL,
        timeline: bool = False,
        eager: bool = False,
        cluster: Any = None,
        accept_changes: bool = False,
    ) -> Run:
        """A run, to enter with `async with` or `with`.

        With `run_dir` it keeps its log, checkpoints and summary there, and resumes from them; without, it
        writes no files of its own. `position` is what `run.position()` gave. A function that is still going
        `grace` seconds after the run ends is abandoned, and one that takes `stall` seconds over a record is
        reported. `timeline` leaves a `timeline.json` for Perfetto in `run_dir`.

        A resume is refused if the code or `args` of a stage have changed, unless `accept_changes` is true.

        `eager` is for debugging: no jit, no workers, no timeouts, and your functions all in one thread.
        `cluster` runs the stages with `runner="dask"`: a scheduler's address, `"local"` or a Dask `Client`.
        """
        return run_class(eager)(
            self._on(cluster),
            run_dir,
            position,
            grace,
            stall,
            timeline=timeline,
            accept_changes=accept_changes,
        )

    async def run(
        self,
        *,
        run_dir: Folder = None,
        grace: float = GRACE,
        stall: float | None = STALL,
        timeline: bool = False,
        eager: bool = False,
        cluster: Any = None,
        accept_changes: bool = False,
    ) -> RunStats:
        """Run to the end, and return the summary. See `open`."""
        async with run_class(eager)(
            self._on(cluster),
            run_dir,
            None,
            grace,
            stall,
            iterated=False,
            timeline=timeline,
            accept_changes=accept_changes,
        ) as run:
            await anext(run, None)
        return run.stats()

    def run_sync(
        self,
        *,
        run_dir: Folder = None,
        grace: float = GRACE,
        stall: float | None = STALL,
        timeline: bool = False,
        eager: bool = False,
        cluster: Any = None,
        accept_changes: bool = False,
    ) -> RunStats:
        """`run`, for a program that is not async."""
        with run_class(eager)(
            self._on(cluster),
            run_dir,
            None,
            grace,
            stall,
            iterated=False,
            timeline=timeline,
            accept_changes=accept_changes,
        ) as run:
            next(run, None)
        return run.stats()

    def _on(self, cluster: Any) -> Pipeline:
        return self if cluster is None else dataclasses.replace(self, cluster=cluster)

    def replay(self, run_dir: str | os.PathLike[str]) -> Blame | None:
        """What turned the state non-finite in the run in `run_dir`, or None if it stays finite this time.

        It blocks while it trains again from the last checkpoint, and writes only to `run_dir/failure`.
        """
        from pipeline.engine.replay import replay

        return replay(self, local_path(run_dir, "a run folder"), GRACE)
