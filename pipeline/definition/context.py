"""The context that the engine hands to a source, stage or sink, and the protocols that it uses."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Position
from pipeline.data.dealing import Deal
from pipeline.data.keys import Key, Keys
from pipeline.data.schema import Schema
from pipeline.data.tallies import Resumed
from pipeline.errors import StageError
from pipeline.storage.paths import Location
from runners import Coordinator

if TYPE_CHECKING:
    from pipeline.events import EventLog
    from pipeline.tracing.options import TraceOptions

T = TypeVar("T")
AnyDefinition: TypeAlias = Any
"""A `Definition`. That class is made of nodes whose methods take a `Context`, so it cannot be named here."""


class LeftOut(NamedTuple):
    """A record that was given to a context's `reject`, `set_aside` or `drop`. `error` says which, and why."""

    fate: Literal["rejected", "set aside", "dropped"]
    error: StageError


class ChunkQueue(Protocol):
    """The reading end of a bounded queue of chunks, which `Context.feed` returns."""

    def get(self, timeout: float | None = None) -> Chunk | None:
        """The next chunk, or `None` at the end. Raises `TimeoutError` after `timeout` seconds."""

    def close(self) -> None:
        """Discard what is queued. Each producer is closed by its own thread."""

    def __iter__(self) -> Iterator[Chunk]:
        while (chunk := self.get()) is not None:
            yield chunk


class Branch(Protocol):
    """A sub-pipeline whose data has been found, and that can be read any number of times."""

    @property
    def definition(self) -> AnyDefinition: ...

    @property
    def batching(self) -> Batching | None: ...

    @property
    def schema(self) -> Callable[[], Schema]: ...

    @property
    def live(self) -> bool: ...

    def open(self, position: Position | None = None, first_epoch: int = 0) -> Generator[Chunk]:
        """Yield the sub-pipeline's chunks, computed in the calling thread. Close the generator after use.

        Its epochs are numbered from `first_epoch`. `position` is what one of its chunks' marks returned.
        """

    def restart(self, position: Position) -> Position:
        """Return the part of `position` that a later run can resume from.

        That is all of it unless the source is live. Live items never come again, so no stage may keep a state
        that needs them.
        """

    def identity(self) -> Mapping[str, Any]:
        """Everything that decides its output, as flat names and values."""

    def length(self) -> int | None:
        """The number of items in one reading, if it is known beforehand."""

    def resume(self, resumed: Resumed) -> None:
        """Pass `Reader.resume` on to its source."""

    def epoch_counter(self) -> Callable[[Position, int], float]:
        """A function from a position and its reading's first epoch to the epochs that have been read."""


class Eager(Protocol):
    """Runs async code for an eager run, in place of a task or a thread that would work ahead."""

    def iterate(self, items: AsyncIterable[Any]) -> Generator[Any]:
        """The items of an async iterable, for plain code. Each is made only when it is asked for."""


class Hosts(Protocol):
    """The hosts that run a stage together. This one is number `index` of `count`."""

    index: int
    count: int

    @property
    def ahead(self) -> Hosts:
        """The same hosts on another channel, for a thread that works ahead of the stage's own."""

    def reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine the values of all hosts, in no set order. Host 0 gets the result, and the others `None`."""

    def broadcast(self, value: Any = None) -> Any:
        """Return host 0's value on every host."""

    def gather(self, value: Any) -> list[Any] | None:
        """Return every host's value, in order, on host 0. The others get `None`."""

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for every host to give a value that msgpack can hold, and return them all, in order.

        Once a host has left, it raises `Stopped`, or `HostError` if that host failed.
        """

    def leave(self, error: BaseException | None = None) -> None:
        """Take no further part, without waiting."""


class OwnedFolder(Protocol):
    """The folder of the whole run, which a newer attempt may take over."""

    path: Location

    def check_owner(self) -> None:
        """Raise `TakenOver` if that has happened."""


class Context(Protocol):
    """One node's view of the run. The engine hands it to the node's `open` or `run`. Any thread may use it.

    Attributes:
        name: The node's name, unique in the run: its state's key in a position, and `source` in its keys.
        seed: The pipeline's seed.
        shuffle: Whether the source must give each epoch a new order.
        shard: `(index, count)`: the source must read only that one of `count` disjoint parts.
        lanes: The pipeline's `lanes`, or 1 without that option. In a lane, `shard` is `(the lane, lanes)`.
        local_lanes: How many lanes of this node the process runs, all in one thread. It changes with the
            number of hosts, so use it to share out memory, and never let the items depend on it.
        epochs: The pipeline's number of epochs, or `None` if it has no end.
        batching: Set if the node's input items are batches.
        batch_rows: The size of the `batch` that the node's output goes straight into, if there is one.
        replayed: On a resume, how many of the node's first items it had already put out. A later stage holds
            some of them, so they must come again as they were, whatever options have changed.
        schema: Gives what is known of the fields of the node's input items. The first call may read the data.
        hosts: The hosts that it works with: this one alone, but for the stage that keeps several in step.
        run_dir: The run's folder, if it has one. It is a `Path`, unless its `remote` is true. For a file in
            either kind, `run_dir / name` has `exists()`, `read_bytes()` and `write_bytes(data)`.
        coordinator: The owner of the run's threads and tasks. Start your own with it.
        eager: Set in an eager run, where users' functions must be called only from the thread that iterates.

    Example:
        from pipeline.extend import Stage

        class Watch(Stage, kind="watch"):
            def run(self, chunks, state, context):
                for chunk in chunks:
                    if None in chunk.rows():
                        context.warn("some items are None")
                    yield chunk
    """

    name: str
    seed: int
    shuffle: bool
    shard: tuple[int, int]
    lanes: int
    local_lanes: int
    epochs: int | None
    batching: Batching | None
    batch_rows: int | None
    replayed: int
    schema: Callable[[], Schema]
    hosts: Hosts
    run_dir: Location | None
    coordinator: Coordinator
    eager: Eager | None

    @property
    def repeats(self) -> bool:
        """Whether the source has several epochs: its own, or those of a combination that it is in."""

    @property
    def live(self) -> bool:
        """Whether the run's source cannot be read again. It is known once the sinks open."""

    @property
    def first_epoch(self) -> int:
        """The number of the epoch at which this reading of the node's pipeline began."""

    @property
    def resumes(self) -> bool:
        """Whether the run goes on from a checkpoint or a position."""

    @property
    def follows_change(self) -> bool:
        """Whether the run has accepted a change that may alter the node's output. Ask once it has started."""

    @property
    def upstream(self) -> AnyDefinition:
        """For a stage: the pipeline that makes its input."""

    @property
    def run_folder(self) -> OwnedFolder | None:
        """For a sink: ask it before removing anything that a newer attempt could need."""

    @property
    def order_version(self) -> int:
        """1 for a run that the first release started, which must keep the order that it had there; else 2."""

    @property
    def stopping(self) -> bool:
        """Whether the sources have been asked to stop."""

    @property
    def log(self) -> EventLog | None:
        """The event log of a run with a folder, once the run has been set up."""

    @property
    def tracing(self) -> TraceOptions | None:
        """The pipeline's trace options, with those of the environment laid over them."""

    def redact(self, text: str) -> str:
        """Text made fit to store: without secrets, or the environment variables that the YAML used.

        Args:
            text: Free text, such as an error's message.
        """

    def redact_name(self, name: str) -> str:
        """`redact` for a name, which keeps the short values that it may hold by chance.

        Args:
            name: A name or a tag.
        """

    def on_stop(self, callback: Callable[[], None]) -> AbstractContextManager[object]:
        """A context manager, within which a function is called when the sources are asked to stop.

        Args:
            callback: What to call. Any thread may call it, and more than once.
        """

    def record(self, tag: str, value: Any, step: int) -> None:
        """Log a metric, and keep its last value for the run's summary.

        Args:
            tag: The metric's name.
            value: A number, or an array to log as a histogram.
            step: The step that it belongs to.
        """

    def note(self, name: str, value: str, *, quiet: bool = False) -> None:
        """State a fact about this node, such as its device, in the run's statistics and to the user.

        Args:
            name: The fact's key in `StageStats.notes`.
            value: Its text. The user is told "NAME is VALUE".
            quiet: Whether to keep it to the statistics.
        """

    def check(self) -> None:
        """Raise `Stopped` if the run is cancelled. Call it now and then in long work that yields nothing."""

    def reject(self, error: StageError) -> None:
        """Set a record aside, or raise its error if that would pass the node's `max_errors`.

        It counts from the next chunk that the node yields, once that is consumed.

        Args:
            error: What is wrong with the record. Its `key` names the record, which is counted once however
                many epochs and resumes meet it.
        """

    def set_aside(self, error: StageError) -> None:
        """`reject` without a limit, for a record that the node's options say to leave out.

        Args:
            error: The reason, with the record's `key`.
        """

    def drop(self, keys: Keys, reason: str, *, held: bool = False) -> None:
        """Count and list sound records that are left out, such as those of a part-filled batch.

        Args:
            keys: The records.
            reason: Why, for `dropped.jsonl`.
            held: Whether the stage's position still holds them, so that a run that goes on from there gets
                them back.
        """

    def watch_left_out(self, callback: Callable[[LeftOut], None]) -> None:
        """Be told of each record that the node's sub-pipelines leave out.

        Args:
            callback: It is called from any thread, with the record's `fate` and `error` as a named tuple.
        """

    def repeat(self, records: Sequence[LeftOut]) -> bool:
        """Count again what the sub-pipelines left out in an earlier run, as a cache must.

        It returns false, and counts nothing, if `max_errors` now forbids that.

        Args:
            records: What the callback of `watch_left_out` was given.
        """

    def input_changed(self, evidence: str) -> None:
        """Refuse a resume that does not replay the node's input as it was.

        It only warns if changes are accepted and the pipeline has none, as when a record failed just once.

        Args:
            evidence: What shows that the input differs, for the message.
        """

    def warn(self, message: str) -> None:
        """Tell the user something about this node, once.

        Args:
            message: The text of the `PipelineWarning`, after the node's name.
        """

    def working_on(self, key: Callable[[], Key] | None, stack: Callable[[], str] | None = None) -> None:
        """Say what this thread is busy with, for the report of a stall.

        Args:
            key: Gives the key of the record in hand.
            stack: Gives the stack of another thread, if that does the work.
        """

    def waiting(self) -> AbstractContextManager[object]:
        """Time that this thread spends in the block is a wait for another stage: neither work nor a stall."""

    def shared(self, name: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`. The lanes of one process call it once between them, and all get that result.

        Args:
            name: Tells the result from the others of this node.
            make: Makes something costly that does not depend on the lane, such as a list of files.
        """

    def deal(self, epoch: int, shard: tuple[int, int] | None = None) -> Deal:
        """Which records are this shard's. Lanes get other ones in each epoch, so that none is favoured.

        The result's `among(first, count)` gives their indexes among `count` records numbered from `first`.

        Args:
            epoch: The number of the epoch.
            shard: `(index, count)`, if that is not the context's `shard`.
        """

    def branch(
        self, definition: AnyDefinition, label: str, *, whole: bool = False, in_lane: bool = True
    ) -> Branch:
        """Plan a sub-pipeline, which is closed with the run.

        Args:
            definition: The sub-pipeline.
            label: Its nodes are named `NAME/LABEL/...`.
            whole: Whether it is read to its end even when the sources are asked to stop.
            in_lane: `False` for one that the lanes of a process share, which then runs as if without lanes.
        """

    def feed(self, *streams: Iterator[Chunk], items: int | None = None) -> ChunkQueue:
        """Prefetch: run streams of chunks in threads of their own, which all fill one bounded queue.

        Iterate the result or call its `get`, and close it when done.

        Args:
            *streams: The iterators to run.
            items: The most items that the queue holds. By default it holds a few chunks.
        """
