"""The unit of work between a dispatcher and its workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from pipeline.data.chunk import Chunk
from pipeline.engine.workers.results import PartialResult
from runners import Queue

_PIECES = 64
_PIECE_BYTES = 16 << 20


class WorkItem:
    """A slice of the input, and the queue for its output.

    A worker puts `ticket.made(piece)` into `pieces` for each piece, then closes the queue. It is cancelled if
    nobody wants the rest.
    """

    __slots__ = (
        "_on_piece",
        "announced",
        "chunk",
        "done",
        "output_bytes",
        "pieces",
        "seconds",
        "skips",
        "start",
    )
    nbytes = 0  # The dispatcher's window bounds the tickets, so the queues that pass them on need not.

    def __init__(
        self,
        chunk: Chunk,
        start: int,
        skips: Mapping[str, int],
        on_piece: Callable[[WorkItem, PartialResult | None], None],
    ) -> None:
        self.chunk, self.start, self.skips, self._on_piece = chunk, start, skips, on_piece
        self.pieces: Queue[PartialResult] = Queue(_PIECES + 2 * len(chunk), max_bytes=_PIECE_BYTES)
        self.announced = False
        self.seconds, self.output_bytes, self.done = 0.0, 0, 0

    def made(self, piece: PartialResult) -> PartialResult:
        self._on_piece(self, piece)
        return piece

    def fail(self, error: BaseException) -> None:
        """The worker itself broke, rather than a user's function."""
        self.pieces.close(error)
        self._on_piece(self, None)


class Executor(Protocol):
    """The workers of one group. They take tickets in the order given."""

    def task_size(self, seconds_per_item: float) -> int:
        """How many items make a ticket that is worth its cost."""

    def capacity(self, task_size: int) -> int:
        """How many items it takes to keep every worker busy."""

    def submit(self, ticket: WorkItem) -> None: ...

    def resume(self) -> None:
        """The group is no longer over its budget of bytes."""

    def close(self) -> None:
        """End the workers, without waiting for them. Any thread may call it."""
