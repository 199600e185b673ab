"""Reading a branch round and round, so that each epoch of a `mix` goes on where the last one left it."""

from __future__ import annotations

import functools
from typing import Any

from pipeline.data.chunk import Chunk
from pipeline.sources.combining.cursor import BranchCursor
from pipeline.sources.combining.openings import Openings


class Rotation:
    """A `BranchCursor` that stays open between epochs. It has `ended` once it is back where the epoch began.

    Each reading of the branch is a lap, which is also the epoch of its keys. A state is the lap, the items
    taken in it, those two at the epoch's start, and the branch's position.
    """

    fresh = False

    def __init__(self, openings: Openings, index: int, first_lap: int, state: Any) -> None:
        self._openings = openings
        self._index = index
        lap, done, start, position = state or (first_lap, 0, (first_lap, 0), None)
        self._lap: int = lap
        self._done: int = done
        self._start = tuple(start)
        self._cursor = self._open(position)
        self.ended = False

    def _open(self, position: Any) -> BranchCursor:
        return BranchCursor(functools.partial(self._openings.open, self._lap, self._index), position)

    def begin_epoch(self) -> None:
        self._start = (self._lap, self._done)
        self.ended = False

    @property
    def ready(self) -> Chunk:
        ready, lap, done, start = self._cursor.ready, self._lap, self._done, self._start
        if lap > start[0]:
            ready = ready.slice(0, start[1] - done)
        marks = ready.marks
        return Chunk(ready.data, ready.keys, lambda i: [lap, done + i, start, marks(i)])  # type: ignore[arg-type,return-value]

    def pull(self) -> bool:
        while not self.ended:
            wrapped, fresh = self._lap > self._start[0], self._cursor.fresh
            if wrapped and self._done >= self._start[1]:
                self.ended = True
            elif self._cursor.pull():
                if fresh:
                    self._openings.note(self._lap, self._index, self._cursor.ready.marks)
                break
            elif wrapped:
                self.ended = True
            else:
                self._lap += 1
                self._done = 0
                self._cursor = self._open(None)
        return not self.ended

    def take(self, count: int) -> Chunk:
        self._done += count
        return self._cursor.take(count)

    def close(self) -> None:
        self._cursor.close()
