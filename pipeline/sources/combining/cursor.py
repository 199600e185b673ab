"""Taking any number of items at a time from a branch, and knowing the position after each of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.keys import NO_KEYS

Opener = Callable[[int, Position | None], Generator[Chunk]]

ENDED = "ended"


class BranchCursor:
    """A place in a branch, which is opened when first needed.

    `state` is `None` at the start, a position, or `ENDED`. `ready` is computed and not yet taken.
    """

    def __init__(self, opener: Callable[[Position | None], Generator[Chunk]], state: Any) -> None:
        self._opener = opener
        self._chunks: Generator[Chunk] | None = None
        self.ended: bool = state == ENDED
        self.ready = self._whole = _standing_at(state)
        self._taken = 0
        self._start = state

    @property
    def fresh(self) -> bool:
        """Whether it is at the start of a branch that has not been opened."""
        return self._start is None and self._chunks is None

    def pull(self) -> bool:
        """Make sure that `ready` has an item, unless the branch has ended."""
        while not len(self.ready) and not self.ended:
            self._chunks = self._chunks or self._opener(self._start)
            chunk = next(self._chunks, None)
            self.ended = chunk is None
            self.ready = _standing_at(ENDED) if chunk is None else chunk
            self._whole, self._taken = self.ready, 0
        return not self.ended

    def take(self, count: int) -> Chunk:
        """The next `count` items, which must be ready."""
        taken, whole = self.ready.slice(0, count), self._whole
        self._taken += count
        if self._taken < len(whole):
            self.ready = whole.slice(self._taken, len(whole))
        else:
            self.ready = self._whole = Chunk.empty(whole.place(len(whole)))
        return taken

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()


def _standing_at(state: Any) -> Chunk:
    return Chunk([], NO_KEYS, lambda _: state)


@contextlib.contextmanager
def open_cursors(opener: Opener, states: Sequence[Any]) -> Iterator[list[BranchCursor]]:
    with contextlib.ExitStack() as cleanup:
        yield [
            cleanup.enter_context(contextlib.closing(BranchCursor(functools.partial(opener, i), state)))
            for i, state in enumerate(states)
        ]


def marks_of(cursors: Sequence[BranchCursor]) -> list[Marks]:
    """Each cursor's state after any number of its ready items."""
    return [cursor.ready.marks for cursor in cursors]
