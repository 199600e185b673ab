"""Sources, stages and sinks as declarations, and the whole pipeline as plain data."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

from pipeline.data.batches import Batching, TokenPadding
from pipeline.data.chunk import Block, Chunk
from pipeline.data.columns import Data
from pipeline.data.keys import Keys
from pipeline.data.schema import Schema
from pipeline.data.tallies import KeptTallies, Resumed
from pipeline.definition.declaration import Declaration, Section
from pipeline.definition.functions import check_calls, is_async
from pipeline.definition.options import Count, Duration, Function, MaxErrors, Role, Size
from pipeline.errors import DataError, DefinitionError
from pipeline.tracing.options import TraceOptions

if TYPE_CHECKING:
    from pipeline.definition.context import Context
    from runners import DeviceWorker


class Bottleneck(NamedTuple):
    """What a run's verdict says of a stage that is the slowest: its `Verdict.cause`, and what to change."""

    cause: str
    advice: str


class Lane(NamedTuple):
    """Lane number `number` of a pipeline that has `lanes=total`. `Stage.in_lane` is given one.

    Attributes:
        number: The lane's number, from 0.
        total: The pipeline's number of lanes.
        makes_parts: Whether the stage's output items are this lane's parts of the global batches.

    Example:
        from pipeline.extend import Lane

        assert [Lane(number, 4).share(10) for number in range(4)] == [3, 3, 2, 2]
    """

    number: int
    total: int
    makes_parts: bool = False

    def share(self, items: int) -> int:
        """This lane's share of a number of items. The lanes' shares add up to it.

        Args:
            items: A number of the stage's items. If those are parts of global batches, every lane has all.
        """
        return items if self.makes_parts else len(range(self.number, items, self.total))

    def buffer(self, items: int) -> int:
        """As `share`, for the size of a buffer: it is rounded up, so that it is the same in every lane.

        Args:
            items: How many items the buffers of all lanes hold together.
        """
        return items if self.makes_parts else -(-items // self.total)


class Node(Declaration):
    """A source, stage or sink. Other layers ask its traits, the class variables below, and never its kind.

    Args:
        name: Its name in errors, statistics and positions. The default is its function's name, or else its
            kind, and repeats get `_2`, `_3` and so on.
    """

    trains: ClassVar[bool] = False
    """Whether it trains a model, so that its items are steps."""

    writes: ClassVar[bool] = False
    """Whether it writes its items to sinks."""

    removes_items: ClassVar[bool] = False
    """Whether it removes some items, and passes the others on unchanged."""

    feeds_device: ClassVar[bool] = False
    """Whether it moves batches to a device."""

    when_slowest: ClassVar[Bottleneck] = Bottleneck(
        "stage", "put prefetch before and after it, so that it has its own thread"
    )
    """What the run's verdict says if it is the slowest stage."""

    _: KW_ONLY
    name: str | None = None

    def default_name(self) -> str:
        return self.kind

    def follows_timing(self) -> bool:
        """Whether the order or the grouping of its items can differ from run to run."""
        return not getattr(self, "ordered", True)


class NoItems(DataError):
    """An endless source has no items in its shard."""


class Reader:
    """One run's access to a source's data. A subclass gives `read`, and `Source.open` returns it.

    Example:
        from pipeline.extend import Block, Reader, RowKeys, Source

        class Squares(Source, kind="squares"):
            count: int

            def open(self, context):
                rows = range(self.count)

                class SquareReader(Reader):
                    def read(self, epoch, state):
                        done = state or 0
                        keys = RowKeys(context.name, rows[done:], epoch)
                        yield Block([row * row for row in rows[done:]], keys, lambda i: done + i)

                return SquareReader()

        assert Pipeline(Squares(4)).run_sync().items == 4
    """

    live = False
    """Whether the data can be read only once, so that there is no position in it."""

    drains = False
    """Whether `read` answers `context.on_stop` itself, by yielding what it holds and returning."""

    batching: Batching | None = None
    """Set if the source's items are batches already."""

    may_defer = False
    """Set by the engine if the items go straight into joined batches, so `read` may yield `Unfetched`."""

    tallies: KeptTallies | None = None
    """Set if it is a `mix`, or reads one."""

    def resume(self, resumed: Resumed) -> None:
        """For a reader with `tallies`, before any reading: raise `ChangedError` if it cannot go on.

        Args:
            resumed: The outermost pipeline's position, with the tallies of its mixes.
        """

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        """Yield the `Block`s of one epoch, shuffled and sharded as the context says.

        It runs in a worker thread, and is closed when the run ends. Yield at least every few tens of
        milliseconds.

        Args:
            epoch: The epoch's number, from 0.
            state: `None` at the epoch's start, or what a block's `state` returned in an earlier run.
        """
        raise NotImplementedError

    def identity(self) -> Mapping[str, Any]:
        """Facts about the data, such as its files and their sizes, that must be the same for a resume."""
        return {}

    def schema(self) -> Schema:
        """What is known of the items' fields beforehand. It is asked for at most once, and only if needed."""
        return Schema()

    def length(self) -> int | None:
        """The number of items in an epoch of this shard, if it is known without reading them."""
        return None

    def restart(self, state: Any) -> Any:
        """For a live reader: what a later run, whose live data is new, can keep of a state.

        Args:
            state: What a block's `state` returned.
        """
        return None

    def next_epoch(self) -> Callable[[], Any] | None:
        """At an epoch's end: what gives the state that starts the next, if that depends on this one."""
        return None

    def end_reading(self) -> None:
        """Close what was kept from one epoch to the next. The thread that called `read` calls it."""

    def close(self) -> None:
        """Release what the reader holds."""


class Source(Node):
    """The base of every source: a declaration of where items come from. A subclass gives `open`.

    Args:
        max_errors: How many unreadable records may be set aside before the run fails, or "unlimited".

    Example:
        from pipeline.extend import IndexedReader, RowKeys, Source

        class Multiples(Source, kind="multiples"):
            of: int

            def open(self, context):
                of = self.of

                class MultipleReader(IndexedReader):
                    def fetch(self, index, epoch):
                        return [of * int(i) for i in index], RowKeys(context.name, index, epoch)

                return MultipleReader(context, 10)

        assert Pipeline(Multiples(3), shuffle=True).run_sync().items == 10
    """

    described_as: ClassVar[str] = "a source"
    _: KW_ONLY
    max_errors: MaxErrors = 0

    def open(self, context: Context) -> Reader:
        """Find the data, and return its `Reader`. Raise `self.refuse(...)` if it is not there.

        It is called once a run, in a worker thread.

        Args:
            context: The source's view of the run.
        """
        raise NotImplementedError

    def reorders_itself(self) -> bool:
        """Whether a row's number may stand for another record in another epoch or run."""
        return False

    def inputs(self) -> Sequence[Definition]:
        """The pipelines that this source reads, if it is made of others."""
        return ()


class Operator:
    """One run's use of a stage. A subclass holds what is costly to set up, such as a model."""

    worker: DeviceWorker | None = None
    """Set by a stage that computes on a device, so that the run can time the device too."""

    may_defer = False
    """Set if the output goes straight to the join of the lanes, so that it may be `Unfetched`."""

    def __init__(self, stage: Stage, context: Context) -> None:
        self.stage = stage
        self.context = context

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        """See `Stage.run`. In a sub-pipeline it is called once for each reading."""
        return self.stage.run(chunks, state, self.context)

    def identity(self) -> Mapping[str, Any]:
        """Facts, beyond the stage's options, that must be the same for a resume."""
        return {}

    def check(self, batch: Any) -> str | None:
        """Check a model's shapes against a real batch without running it, and describe its output.

        A stage without a model returns `None`.
        """
        return None


class Stage(Node):
    """The base of every stage: a step between the source and the consumer. A subclass gives `run`.

    Its annotated fields are its options. To call a function on each item, subclass `ItemStage` instead.

    Example:
        from pipeline.extend import Chunk, Stage

        class Negate(Stage, kind="negate"):
            def run(self, chunks, state, context):
                for chunk in chunks:
                    yield Chunk([-number for number in chunk.rows()], chunk.keys, chunk.marks)

        Pipeline(range(10)).then(Negate())
    """

    described_as: ClassVar[str] = "a stage"
    own_thread: ClassVar[bool] = False
    """Whether the stages before this one must run in another thread."""

    keeps_fields: ClassVar[bool] = False
    """Whether the stage only groups, orders or limits its items, whatever their values are."""

    counts_items: ClassVar[bool] = False
    """Whether it picks items by their place in the stream, so that a shuffle or a shard changes which."""

    joins_lanes: ClassVar[bool] = False
    """Whether it takes the items of all of a host's lanes together. Otherwise it runs once for each lane."""

    def in_lane(self, lane: Lane) -> Stage:
        """This stage as one lane runs it, with its share of the options that count items or bytes.

        Args:
            lane: The lane. Only a pipeline with `lanes` calls this.
        """
        if lane.makes_parts and self.makes_batches:
            raise self.refuse(
                "lanes cannot share out its batches, since each lane would choose their shapes by itself; "
                "use pack and batch, or leave out lanes"
            )
        return self

    @property
    def makes_batches(self) -> bool:
        """Whether it decides how many rows its batches have."""
        made = self.batching(None)
        return made is not None and bool(made.size or made.padded_to)

    def batch_rows(self, downstream: int | None) -> int | None:
        """How many of its input items are stacked at a time, if they reach a `batch` in order and unchanged.

        The node before it then writes large arrays straight into their batches.

        Args:
            downstream: The same of its output.
        """
        return None

    def prepare(self, context: Context) -> Operator:
        """For a stage that is costly to set up: called once a run, in a worker thread, before any reading."""
        return Operator(self, context)

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        """Turn chunks into chunks, in a worker thread that neighbouring stages share.

        The output must not depend on where chunks begin and end.

        Args:
            chunks: The input. It raises a failure upstream, and `Stopped`; let both pass, and flush nothing.
            state: `None`, or what this stage stored under `context.name` in the position being resumed.
                `chunks` then starts from that same position.
            context: The stage's view of the run.
        """
        raise NotImplementedError

    def batching(self, upstream: Batching | None) -> Batching | None:
        """Whether this stage's items are batches, and of what form.

        Args:
            upstream: The same of its input, or `None` if those items are not batches.
        """
        return upstream

    def schema(self, upstream: Schema) -> Schema:
        """What is known of the fields of this stage's items.

        Args:
            upstream: The same of its input.
        """
        return upstream if self.keeps_fields else upstream._replace(nullable=None)

    def token_padding(self) -> TokenPadding | None:
        """How this stage pads sequences, if it does. `train` and `evaluate` keep that padding out."""
        return None

    def length(self, upstream: int) -> int | None:
        """How many items come out, if that is known beforehand.

        Args:
            upstream: How many go in.
        """
        return None

    def bound(self) -> int | None:
        """How many items come out at most, whatever goes in."""
        return None

    @property
    def becomes_source(self) -> bool:
        """Whether `absorb` makes it the source, in place of all that comes before it."""
        return type(self).absorb is not Stage.absorb

    def absorb(self, upstream: Definition) -> Definition | None:
        """A pipeline to run in place of `upstream` and this stage, for a stage that acts as a source."""
        return None


class Writer:
    """One run's output to a sink. `Sink.open` and every method here are called from the same thread.

    At each checkpoint the run calls `prepare`, saves the state that it returns, and then calls `commit`.

    Example:
        from pipeline.extend import Writer, rows_of

        class Printer(Writer):
            def write(self, data, keys):
                for row, key in zip(rows_of(data), keys):
                    print(key, row)
    """

    part_every: float | None = None
    """If it publishes by time: how often, in seconds. The run then asks `part_is_due`, even when idle."""

    sound = True
    """For a sink that is `at_least_once`: false if a failure may have lost rows that it had taken."""

    @property
    def part_is_due(self) -> bool:
        """Whether it wants a checkpoint now, to publish. Another thread asks, between two calls."""
        return False

    def write(self, data: Data, keys: Keys) -> None:
        """Take some rows. They must stay out of readers' sight until they are committed.

        Args:
            data: The rows, as a list or as `Columns`, without padding. `rows_of` gives a list for both.
            keys: The key of each row.
        """
        raise NotImplementedError

    def end_writing(self, failure: Exception | None) -> None:
        """No more rows will come in this run. It is the last call for which the run's event loop is there.

        Args:
            failure: The error of a sink or of an earlier stage, if that is why.
        """

    def prepare(self, final: bool) -> Any:
        """Make all rows so far durable, and return the state, in msgpack values, that resumes after them.

        Args:
            final: Whether the data has ended, so that no more rows will come.
        """
        return None

    def commit(self) -> None:
        """Publish what is complete: all of it, if `prepare` was final. Its state is now in a checkpoint."""

    def close(self, resumable: bool) -> None:
        """Release files.

        Args:
            resumable: Whether a checkpoint may refer to what was not published. If not, remove that.
        """


class Sink(Node):
    """The base of every sink: a declaration of where rows go. A subclass gives `open`.

    Args:
        where: A plain function that says whether this sink wants a row. By default it gets every row.

    Example:
        from pipeline.extend import Sink, Writer

        class Discard(Sink, kind="discard"):
            def open(self, state, context):
                class Discarder(Writer):
                    def write(self, data, keys):
                        pass

                return Discarder()

        assert Pipeline(range(10)).write(Discard()).run_sync().written == 10
    """

    described_as: ClassVar[str] = "a sink"
    place_field: ClassVar[str] = "declared_at"
    at_least_once: ClassVar[bool] = False
    """Whether its writer acts on each row as it comes, so that a resumed run may repeat some."""

    _: KW_ONLY
    where: Function | None = None  # type: ignore[assignment]
    declared_at: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.where is not None:
            if (isinstance(self.where, type) and self.where is not bool) or is_async(self.where):
                raise self.refuse(
                    "where must be a plain function; work out anything else in a map, and test its result",
                    "where",
                )
            check_calls(self, [("where", self.where, ["row"])], None)

    def open(self, state: Any, context: Context) -> Writer:
        """Start the output, or put it back as it was at a checkpoint, and return its `Writer`.

        Args:
            state: `None`, or what `Writer.prepare` returned for the checkpoint. The run may have died
                before the `commit` that followed, or long after it.
            context: The `write` stage's view of the run.
        """
        raise NotImplementedError

    def taken_output(self, shard: tuple[int, int]) -> str | None:
        """Name the sink's destination if some run has written there, even rows that it has not published.

        A run that starts from another's checkpoint is then refused, since it would replace the earlier rows.

        Args:
            shard: The `context.shard` that `open` would get.
        """
        return None


class Checkpointing(Section, kind="checkpoint"):
    """How often a run with a folder saves itself. It also does so when it stops or ends.

    Args:
        every: A duration such as "5m", or a whole number: of steps if the pipeline trains, else of items.
        keep: How many of the newest checkpoints to keep.
        best: Also keep the evaluated step at which a metric was lowest or highest, such as
            `"min eval/loss"` or `"max eval/accuracy"`. `RUN@best` names that checkpoint.
        keep_every: Also save at each multiple of this many training steps, and keep those for good.

    Example:
        Pipeline(range(10_000)).checkpoint(every=1000, keep=2)
    """

    every: Size | Duration = 300.0
    keep: Size = 3
    best: str | None = None
    keep_every: Size | None = None

    def validate(self) -> None:
        if self.best is not None and not re.fullmatch(r"(min|max) eval/\S.*", self.best):
            message = (
                f'best is "min" or "max" and a metric of evaluate, as in "min eval/loss", not {self.best!r}'
            )
            raise self.refuse(message, "best")


class Tracing(Section, TraceOptions, kind="trace"):
    """Measure the tensors of the training step, into the run's folder.

    Example:
        pipe.trace("norm", every=100)
    """

    def validate(self) -> None:
        TraceOptions.__post_init__(self)

    def _refusal(self, message: str, option: str) -> DefinitionError:
        return DefinitionError(f"trace {message}", where=self.where, option=option)


class Definition(Declaration, kind="pipeline"):
    """A whole pipeline, as plain data.

    Args:
        source: Where items come from: one of `pipeline.sources`, a sequence, a generator function or a
            `Queue`.
        shuffle: Whether each epoch has a new random order, made from `seed`.
        epochs: How many times the source is read, or `None` for ever. Epochs follow one another at the
            source, so batches span them.
        seed: The seed of the shuffles, and of each function's `rng`.
        shard: `(index, count)`, to read only one of `count` disjoint parts of the source.
        lanes: Split the stream into this many lanes, so that the batches are the same on any number of hosts
            or shards that divides it. Batch sizes are then those of the global batch.
        name: The pipeline's name in its statistics and reports.
        stages: What is done to the items, in order. In Python, methods such as `map` add them.
    """

    described_as: ClassVar[str] = "a pipeline"
    source: Annotated[Any, Role.SOURCE]
    _: KW_ONLY
    shuffle: bool = False
    epochs: Annotated[Size | None, Role.LIMIT] = 1
    seed: Count = 0
    shard: tuple[Count, Size] | None = None
    lanes: Size | None = None
    name: str | None = None
    stages: Sequence[Stage] = ()
    checkpointing: Checkpointing | None = dataclasses.field(default=None, metadata={"option": False})
    tracing: Tracing | None = dataclasses.field(default=None, metadata={"option": False})
    variables: Mapping[str, str] | None = dataclasses.field(default=None, metadata={"option": False})
    """The environment variables that its YAML used, by name."""
    cluster: Any = dataclasses.field(default=None, metadata={"option": False})

    def validate(self) -> None:
        if self.shard is not None and self.shard[0] >= self.shard[1]:
            raise self.refuse(f"shard is (index, count) with index below count, not {self.shard}", "shard")
        if self.lanes and self.shard and self.lanes % (count := self.shard[1]):
            raise self.refuse(
                f"{self.lanes} lanes cannot be shared out among {count} hosts or shards; their number must "
                "divide lanes",
                "lanes",
            )
        if isinstance(self.source, Source):
            self.names()

    def nodes(self) -> Iterator[Node]:
        """Its source and its stages in order, with those of the pipelines that the source reads."""
        yield self.source
        for inner in self.source.inputs() if isinstance(self.source, Source) else ():
            yield from inner.nodes()
        yield from self.stages

    def absorbed(self) -> Definition:
        """The pipeline as it runs: a stage that acts as a source takes the place of all before it."""
        if not any(stage.becomes_source for stage in self.stages):
            return self
        named = self.with_fixed_names()
        result = dataclasses.replace(named, stages=())
        for stage in named.stages:
            result = stage.absorb(result) or dataclasses.replace(result, stages=(*result.stages, stage))
        return result

    def with_fixed_names(self) -> Self:
        """A copy whose nodes keep their names, and so their random numbers, if stages are taken out."""
        nodes = zip([self.source, *self.stages], self.names(), strict=True)
        source, *stages = [dataclasses.replace(node, name=name) for node, name in nodes]
        return dataclasses.replace(self, source=source, stages=stages)

    def names(self) -> list[str]:
        """The name of the source, then of each stage. A default name that is taken gets `_2`, `_3`, ..."""
        nodes: list[Node] = [self.source, *self.stages]
        taken: dict[str, Node] = {}
        for node in nodes:
            if node.name is None:
                continue
            if not node.name or node.name.startswith("#"):
                raise node.refuse('name must not be empty or start with "#"', "name")
            if node.name in taken:
                raise node.refuse(f'the name "{node.name}" is taken by {taken[node.name].where}', "name")
            taken[node.name] = node
        names = []
        for node in nodes:
            name = node.name or node.default_name()
            repeat = 1
            while node.name is None and name in taken:
                repeat += 1
                name = f"{node.default_name()}_{repeat}"
            taken[name] = node
            names.append(name)
        return names
