"""`Pipeline`: the class that users build a pipeline with, and run it from."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar, cast

from pipeline import device, stages
from pipeline.data.keys import Key
from pipeline.definition.declaration import caller
from pipeline.definition.docstrings import Docstring
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Checkpointing, Definition, Sink, Stage, Tracing
from pipeline.engine.run import Run
from pipeline.engine.stats.meters import RunStats
from pipeline.sources.objects.source import as_source
from pipeline.stages.write import Write
from pipeline.storage.paths import AnyPath, locate
from pipeline.tracing.options import Mode

if TYPE_CHECKING:
    from pipeline.tracing import Blame

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Folder = AnyPath | None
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

        parameters = inspect.signature(stage.__init__).parameters.values()
        options = [parameter for parameter in parameters if parameter.name != "where"]
        vars(method)["__signature__"] = inspect.Signature(options, return_annotation="Pipeline")
        method.__name__ = stage.kind
        method.__qualname__ = f"Pipeline.{stage.kind}"
        method.__doc__ = stage.__doc__
        return method

    def __get__(self, pipe: Pipeline | None, owner: type) -> Any:
        return self._function.__get__(pipe, owner)


def _method(load: Callable[[], Callable[P, Stage]]) -> Callable[Concatenate[Pipeline, P], Pipeline]:
    return cast("Callable[Concatenate[Pipeline, P], Pipeline]", _StageMethod(load))


def _with_arguments_of(other: Any) -> Callable[[F], F]:
    """Complete a method's `Args:` from the docstring of `other`, so that each is explained once."""

    def complete(method: F) -> F:
        names = inspect.signature(method).parameters
        wanted = other.__dataclass_fields__ if "options" in names else names
        method.__doc__ = str(Docstring.parse(method.__doc__).completed(wanted, [other.__doc__]))
        return method

    return complete


def new_run(
    pipe: Pipeline,
    run_dir: Folder,
    grace: float,
    stall: float | None,
    timeline: bool,
    eager: bool,
    cluster: Any,
    accept_changes: bool,
    start_from: Folder = None,
    *,
    position: bytes | Sequence[bytes] | None = None,
    iterated: bool = False,
) -> Run:
    """A run with the arguments of `Pipeline.open`. Unless it is `iterated`, it discards its items."""
    kind = Run
    if eager:
        from pipeline.engine.eager import EagerRun

        kind = EagerRun
    if cluster is not None:
        pipe = dataclasses.replace(pipe, cluster=cluster)
    return kind(
        pipe,
        run_dir,
        position,
        grace,
        stall,
        iterated=iterated,
        timeline=timeline,
        accept_changes=accept_changes,
        start_from=start_from,
    )


class Pipeline(Definition):
    """A source of items and the stages that they pass through.

    A pipeline is immutable: each stage, such as `map` or `batch`, is a method that returns a new one.
    Nothing is read until you call `open`, `run` or `run_sync`.

    Args:
        source: One of `pipeline.sources`, a sequence, an array, a dict of arrays, a generator function or a
            `runners.Queue`.
        shuffle: Read the source in a new random order in each epoch.
        epochs: How many times to read the source, or `None` for no end. Batches run across epochs.
        seed: Decides the shuffle, and the `rng` that functions get.
        shard: `(index, count)`, to read only one of `count` disjoint parts of the source.
        lanes: Split the stream into this many lanes, so that the batches are the same on any number of hosts
            or shards that divides it. Batch sizes are then those of the global batch.
        name: A name for the run's reports and its default folder.
        stages: The stages, in order. In Python, methods such as `map` add them.

    Example:
        pipe = Pipeline(range(100), shuffle=True, epochs=2).map(np.sqrt).batch(10)
        with pipe.open() as run:
            for batch in run:
                print(batch.mean())
    """

    def validate(self) -> None:
        object.__setattr__(self, "source", as_source(self.source, self.where))
        super().validate()
        for i, stage in enumerate(self.stages):
            before = self.stages[:i]
            if any(earlier.writes for earlier in before):
                raise stage.refuse("nothing can follow write")
            if any(earlier.trains for earlier in before) and not isinstance(stage, ItemStage | Write):
                hint = "; give train the option steps" if stage.kind == "take" else ""
                raise stage.refuse(f"only map, filter, flat_map and write can follow train{hint}")

    def __iter__(self) -> NoReturn:
        raise TypeError("a pipeline is read inside a block: `with pipe.open() as run: for item in run: ...`")

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a pipeline is read inside a block: `async with pipe.open() as run: async for item in run: ...`"
        )

    def then(self, stage: Stage) -> Pipeline:
        """Add a stage, such as one of your own.

        Args:
            stage: One of `pipeline.stages`, or an instance of your subclass of `Stage`.

        Example:
            from pipeline import stages

            Pipeline(range(10)).then(stages.batch(4))
        """
        return dataclasses.replace(self, stages=(*self.stages, stage))

    map = _method(lambda: stages.map)
    filter = _method(lambda: stages.filter)
    flat_map = _method(lambda: stages.flat_map)
    batch = _method(lambda: stages.batch)
    unbatch = _method(lambda: stages.unbatch)
    take = _method(lambda: stages.take)
    skip = _method(lambda: stages.skip)
    split = _method(lambda: stages.split)
    unique = _method(lambda: stages.unique)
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
        """Write each row to those of `sinks` that want it. A batch is written as its rows, without padding.

        It must be the last stage. With a run folder, a file gets each row once, however often it resumes.

        Args:
            *sinks: Where the rows go: any of `pipeline.sinks`, or sinks of your own.
            name: The stage's name in statistics and errors.

        Example:
            Pipeline([{"x": 1}, {"x": 2}]).write(sinks.jsonl("out.jsonl")).run_sync()
        """
        return self.then(Write(sinks, name=name))

    @_with_arguments_of(Checkpointing)
    def checkpoint(
        self,
        every: int | float | str = Checkpointing.every,
        keep: int = Checkpointing.keep,
        *,
        best: str | None = None,
        keep_every: int | None = None,
    ) -> Pipeline:
        """Say how often a run with a folder saves a checkpoint, and which it keeps.

        Example:
            pipe.checkpoint(every="30s", keep=5).run_sync(run_dir="runs/first")
        """
        checkpointing = Checkpointing(every, keep, best, keep_every, where=caller())
        return dataclasses.replace(self, checkpointing=checkpointing)

    @_with_arguments_of(Tracing)
    def trace(self, mode: Mode | None = None, **options: Any) -> Pipeline:
        """Measure the tensors of the training step, and store the results in the run's folder.

        Args:
            **options: Any of those below, which are also those of the YAML section `trace`.

        Example:
            pipe.trace("norm", every=100)
            pipe.trace(check_numerics=True)
        """
        return dataclasses.replace(self, tracing=Tracing(mode=mode, **options))

    def open(
        self,
        *,
        run_dir: Folder = None,
        position: bytes | Sequence[bytes] | None = None,
        grace: float = GRACE,
        stall: float | None = STALL,
        timeline: bool = False,
        eager: bool = False,
        cluster: Any = None,
        accept_changes: bool = False,
        start_from: Folder = None,
    ) -> Run:
        """Make a `Run`, to enter with `with` or `async with` and then iterate.

        Args:
            run_dir: The folder for the run's log, checkpoints and summary. If it has a checkpoint, the run
                resumes from it. Without a folder, the run writes no files of its own.
            position: Go on from what an earlier `run.position()` returned. To go on with another number of
                shards, give a list of the positions of all the earlier ones.
            grace: How many seconds a function may go on after the run has ended, before it is abandoned.
            stall: Report a function that spends this many seconds on one record. `None` never reports.
            timeline: Write a `timeline.json` for Perfetto into `run_dir`.
            eager: For debugging: use no jit, workers or timeouts, and call all your functions in one thread.
            cluster: Where the stages with `runner="dask"` run: a scheduler's address, a Dask `Client`, or
                "local" to start a cluster on this machine.
            accept_changes: Go on although a stage's code or `args`, the batch size, the mixture or
                `skip_batches` have changed. Otherwise such a resume is refused.
            start_from: Begin a new `run_dir` from another run's checkpoint: `"RUN"` for its newest,
                `"RUN@STEP"` or `"RUN@best"`. That run's folder is only read.

        Example:
            with Pipeline(range(10)).batch(4).open() as run:
                for batch in run:
                    print(batch)
        """
        settings = (run_dir, grace, stall, timeline, eager, cluster, accept_changes, start_from)
        return new_run(self, *settings, position=position, iterated=True)

    @_with_arguments_of(open)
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
        start_from: Folder = None,
    ) -> RunStats:
        """Run to the end, and return the summary.

        Example:
            stats = await pipe.run(run_dir="runs/first")
        """
        settings = (run_dir, grace, stall, timeline, eager, cluster, accept_changes, start_from)
        async with new_run(self, *settings) as run:
            await anext(run, None)
        return run.stats()

    @_with_arguments_of(open)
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
        start_from: Folder = None,
    ) -> RunStats:
        """Run to the end from a program that is not async, and return the summary.

        Example:
            stats = Pipeline(range(10)).map(print).run_sync()
        """
        settings = (run_dir, grace, stall, timeline, eager, cluster, accept_changes, start_from)
        with new_run(self, *settings) as run:
            next(run, None)
        return run.stats()

    def replay(self, run_dir: AnyPath) -> Blame | None:
        """Find the operation and the record that turned a run's state non-finite.

        It blocks while it trains again from the last checkpoint, and writes only to `run_dir/failure`. It
        returns a `Blame`, or `None` if the state stays finite this time.

        Args:
            run_dir: The folder of the run that failed.

        Example:
            print(pipe.replay("runs/first"))
        """
        from pipeline.engine.replay import replay

        return replay(self, locate(run_dir, "a run folder"), GRACE)

    def records(self, run_dir: AnyPath, step: int) -> list[Key]:
        """The records that a run trained on at one step: those of the global batch, as `run.keys()` has them.

        It blocks while it reads the data again from the nearest position that the run kept. It runs no model
        and writes nothing into the run, which may still be going.

        Args:
            run_dir: The folder of a run of this pipeline.
            step: The step, counted from 1.

        Example:
            for key in pipe.records("runs/first", 1200):
                print(key)
        """
        from pipeline.engine.records import records_of_step

        return records_of_step(self, locate(run_dir, "a run folder"), step, GRACE)
