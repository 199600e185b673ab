"""A `LaneCursor` holds the items that one lane has made, until they are joined with the other lanes'."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pipeline.data.chunk import Chunk, Marks, Position, join_marks
from pipeline.data.keys import Keys
from pipeline.data.position import of_lanes
from pipeline.engine.stream import Stream

_CHUNKS_AHEAD = 4
_JOINED_BYTES = 3 << 20

ENDED = "#ended"
"""The entry in the position of a lane that had no rows for a batch, and so is at no particular step."""

Annotate = Callable[[Position, int], Position]
"""Adds to a lane's position the stages that the join runs for it, once they have made that many batches."""


class LanePart(NamedTuple):
    """Items taken from one lane. `marks(i)` is its position once `i` batches' worth of them are consumed."""

    lane: int
    chunks: list[Chunk]
    marks: Marks


class LaneCursor:
    """Takes the items of lane `number` from its `stream`, which resumes at `start` and is cut off at `limit`.

    A lane is read only when it has too few items, so lanes that drift apart hold nothing back for each other.
    Each joined batch takes `share` items. A failure or a stop waits until the items before it are taken.
    """

    def __init__(
        self,
        number: int,
        stream: Stream,
        start: Position,
        share: int = 1,
        limit: int = sys.maxsize,
        annotate: Annotate = lambda position, _: position,
    ) -> None:
        self.number = number
        self.share = share
        self.ready = 0
        """How many items it holds."""
        self.batches = 0
        """How many batches' worth of items have been taken in this run."""
        self.place: Callable[[], Position] = lambda: start
        """Gives the position after the items that have been taken."""
        self.failure: BaseException | None = None
        self.ended = not limit
        self._stream = stream
        self._left = limit
        self._annotate = annotate
        self._chunks: collections.deque[Chunk] = collections.deque()
        self._used = 0
        """How many items of the first chunk have been taken."""
        self._furthest = self.place
        self._is_spent = False
        self._usual = 0.0
        self._item_bytes = 0.0

    def pull(self) -> None:
        """Read one more chunk."""
        try:
            chunk = next(self._stream, None)
        except BaseException as error:
            self.failure, chunk = error, None
        if chunk is None:
            self.ended = True
            return
        chunk = chunk.slice(0, self._left)
        self._left -= len(chunk)
        self.ended = not self._left
        self._furthest = chunk.place(len(chunk))
        if len(chunk):
            self._chunks.append(chunk)
            self.ready += len(chunk)
            self._item_bytes = chunk.nbytes / len(chunk)
            self._usual = max(len(chunk), 0.9 * self._usual)

    def fill(self) -> None:
        """Read until it holds a `share` or the lane has ended, or else raise the lane's failure."""
        while self.ready < self.share and not self.ended:
            self.pull()
        if self.ready < self.share and self.failure is not None:
            raise self.failure
        if not self.ready and not self._is_spent:
            self._is_spent = True
            self.place, self._furthest = as_ended(self.place), as_ended(self._furthest)

    def read_ahead(self, rounds: int) -> None:
        """Read until it holds `rounds` shares or half a chunk. The lane that holds least limits a join."""
        for _ in range(_CHUNKS_AHEAD):
            if self.ended or self.ready >= min(rounds * self.share, self._usual / 2):
                return
            self.pull()

    def take(self, count: int) -> LanePart:
        """The next `count` items, which must be ready."""
        chunks = []
        wanted = count
        while wanted:
            first, start = self._chunks[0], self._used
            self._used = min(len(first), start + wanted)
            chunks.append(first.slice(start, self._used))
            wanted -= self._used - start
            if self._used == len(first):
                self._chunks.popleft()
                self._used = 0
        inner, annotate, share, before = join_marks(chunks), self._annotate, self.share, self.batches

        def marks(i: int) -> Position:
            return annotate(inner(min(i * share, count)), before + i)

        taken = -(-count // share)
        self.ready -= count
        self.batches += taken
        self.place = functools.partial(marks, taken)
        return LanePart(self.number, chunks, marks)

    def furthest(self) -> Callable[[], Position]:
        """Gives the position after all that has been read. Resume from it only if nothing is `ready`."""
        furthest, annotate, batches = self._furthest, self._annotate, self.batches
        return lambda: annotate(furthest(), batches)

    def discard_rest(self) -> Iterator[Keys]:
        """Read the lane to its end, and yield the keys of the items that were not taken."""
        while self._chunks or not self.ended:
            if self._chunks:
                keys = self._chunks.popleft().keys
                yield keys.take(range(self._used, len(keys)))
                self._used = 0
            else:
                self.pull()
        self.ready = 0

    def close(self) -> None:
        self._chunks.clear()
        self._stream.close()


def as_ended(place: Callable[[], Position]) -> Callable[[], Position]:
    return lambda: {**place(), ENDED: True}


def rounds_to_join(cursors: Sequence[LaneCursor], reads_ahead: bool) -> int:
    """How many shares to take at once from each of `cursors`, none of which is empty."""
    if len(cursors) > 1:
        rounds = int(_JOINED_BYTES / sum(cursor.share * cursor._item_bytes + 1 for cursor in cursors))
        for cursor in cursors if reads_ahead else ():
            cursor.read_ahead(rounds)
    else:
        rounds = sys.maxsize
    return max(1, min(rounds, *(cursor.ready // cursor.share for cursor in cursors)))


def host_marks(
    cursors: Sequence[LaneCursor], parts: Sequence[LanePart], taken: Callable[[int, int], int]
) -> Marks:
    """The marks of items that are joined from `parts`. The other lanes among `cursors` stand still.

    `taken(j, i)` is how many batches' worth of part number `j` are in the first `i` joined items.
    """
    places = {cursor.number: cursor.place for cursor in cursors}
    moving = {part.lane: (j, part.marks) for j, part in enumerate(parts)}

    def marks(i: int) -> Position:
        moved = {lane: lane_marks(taken(j, i)) for lane, (j, lane_marks) in moving.items()}
        return of_lanes({lane: moved[lane] if lane in moved else place() for lane, place in places.items()})

    return marks


def standing_at(places: Mapping[int, Callable[[], Position]]) -> Chunk:
    """An empty chunk that moves each lane to its place."""
    return Chunk.empty(lambda: of_lanes({lane: place() for lane, place in places.items()}))
