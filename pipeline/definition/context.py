"""What the engine hands to a source, stage or sink."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Position
from pipeline.data.keys import Key, Keys
from pipeline.data.schema import Schema
from pipeline.definition.nodes import Definition
from pipeline.errors import StageError
from runners import Coordinator

if TYPE_CHECKING:
    from pipeline.events import EventLog
    from pipeline.tracing.options import TraceOptions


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
    def definition(self) -> Definition: ...

    @property
    def batching(self) -> Batching | None: ...

    @property
    def schema(self) -> Callable[[], Schema]: ...

    @property
    def live(self) -> bool: ...

    def open(self, position: Position | None = None, first_epoch: int = 0) -> Generator[Chunk]:
        """Its chunks, computed by the thread that iterates; close the generator when done with it.

        Its epochs are numbered from `first_epoch`. `position` is what one of its chunks' marks returned.
        """

    def restart(self, position: Position) -> Position:
        """What a later run can keep of `position`. No stage may wait for live items to come again."""

    def identity(self) -> Mapping[str, Any]:
        """Everything that decides its output, as flat names and values."""

    def length(self) -> int | None:
        """The number of items in one reading, if it is known beforehand."""


class Eager(Protocol):
    """What an eager run does in place of starting a task or a thread."""

    def iterate(self, items: AsyncIterable[Any]) -> Generator[Any]:
        """The items of an async iterable, for plain code. Each is made only when it is asked for."""


class Hosts(Protocol):
    """The hosts that run a stage together. This one is number `index` of `count`."""

    index: int
    count: int

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for every host to give a value that msgpack can hold, and return them all, in order.

        Once a host has left, it raises `Stopped`, or `HostError` if that host failed.
        """

    def leave(self, error: BaseException | None = None) -> None:
        """Take no further part, without waiting."""


class Context(Protocol):
    """One node's view of the run. It may be used from any thread."""

    name: str
    """The node's name, unique in the run: the key of its state in a position, and `source` in its keys."""

    seed: int
    shuffle: bool
    shard: tuple[int, int]
    epochs: int | None

    @property
    def repeats(self) -> bool:
        """Whether the source has several epochs: its own, or those of a combination that it is in."""

    batching: Batching | None
    """Whether the node's input items are batches."""

    schema: Callable[[], Schema]
    """Gives what is known of the fields of the node's input items. The first call may read the data."""

    @property
    def upstream(self) -> Definition:
        """For a stage: the pipeline that makes its input."""

    hosts: Hosts
    """The hosts that the node works with: this one alone, but for the stage that keeps several in step."""

    run_dir: Path | None
    coordinator: Coordinator

    eager: Eager | None
    """Set in an eager run, where users' functions must be called only from the thread that iterates."""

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
        """`text` made fit to store: without secrets, and the environment variables that the YAML used."""

    def redact_name(self, name: str) -> str:
        """`redact` for a name, which keeps the short values that it may hold by chance."""

    def on_stop(self, callback: Callable[[], None]) -> AbstractContextManager[object]:
        """Within the block, call `callback`, from any thread, when the sources are asked to stop."""

    def record(self, tag: str, value: Any, step: int) -> None:
        """Log a metric, and keep its last value for the run's summary."""

    def note(self, name: str, value: str) -> None:
        """State a fact about this node, such as its device, in the run's statistics and to the user."""

    def check(self) -> None:
        """Raise `Stopped` if the run is cancelled. Call it now and then in long work that yields nothing."""

    def reject(self, error: StageError) -> None:
        """Set a record aside, or raise `error` if that would pass the node's `max_errors`.

        A record is counted once by its `error.key`, however many epochs and resumes meet it. It counts
        from the next chunk that the node yields, once that is consumed.
        """

    def set_aside(self, error: StageError) -> None:
        """`reject`, for a record that the node's options say to leave out. It has no limit."""

    def drop(self, keys: Keys, reason: str, *, held: bool = False) -> None:
        """Count and list sound records that are left out, such as those of a part-filled batch.

        Those that the stage's position still has `held` are no longer dropped if the run goes on from there.
        """

    def watch_left_out(self, callback: Callable[[LeftOut], None]) -> None:
        """Call `callback`, from any thread, with each record that the node's sub-pipelines leave out."""

    def repeat(self, records: Sequence[LeftOut]) -> bool:
        """Count what the sub-pipelines left out in an earlier run, unless `max_errors` now forbids it."""

    def input_changed(self, evidence: str) -> None:
        """Refuse a resume that does not replay the node's input as it was, unless changes are accepted."""

    def warn(self, message: str) -> None:
        """Tell the user something about this node, once."""

    def working_on(self, key: Callable[[], Key] | None, stack: Callable[[], str] | None = None) -> None:
        """For reports of a stall: the record that this thread is busy with, and any other thread's stack."""

    def waiting(self) -> AbstractContextManager[object]:
        """Time that this thread spends in the block is a wait for another stage: neither work nor a stall."""

    def branch(self, definition: Definition, label: str, *, whole: bool = False) -> Branch:
        """Plan a sub-pipeline, which is closed with the run. Its nodes are named `NAME/LABEL/...`.

        One that is of use only `whole` is read to its end even when the sources are asked to stop.
        """

    def feed(self, *streams: Iterator[Chunk], items: int | None = None) -> ChunkQueue:
        """Run each stream in a thread of its own, all filling one bounded queue. Close the feed when done."""
