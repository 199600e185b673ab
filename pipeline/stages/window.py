"""`Window` is the input of a stage that holds items back, which lets it resume without storing them.

Inputs are numbered from 0. A position is the upstream position before the oldest held input, and a bitmap of
which inputs since then are still held. Resuming reads that stretch again, so a stage must bound how old a
held input can get. Checksums of the keys show whether the same records have come back in the same places.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import columns
from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.columns import Data
from pipeline.data.keys import NO_KEYS, Index, Key, Keys, hash_with, join_keys, pick
from pipeline.data.position import having_read
from pipeline.data.tallies import with_tallies_ahead
from pipeline.definition.context import Context
from pipeline.errors import ChangedError

Numbers = np.ndarray[Any, Any]


class Holding(NamedTuple):
    """The state of a stage between two outputs.

    Attributes:
        read: How many inputs it has read.
        held: The numbers of those that it still holds.
        notes: Whatever else it needs to go on, in values that msgpack can hold.
    """

    read: int
    held: Sequence[int] | Numbers
    notes: Any = None


@dataclasses.dataclass(slots=True, eq=False)
class _WindowSpan:
    start: int
    stop: int
    keys: Keys
    marks: Marks
    _hashes: Numbers | None = None

    def hashes(self) -> Numbers:
        if self._hashes is None:
            self._hashes = self.keys.hashes()
        return self._hashes


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _InputKeys(Keys):
    """The keys at `index` among a window's `parts`, which are joined only if a key is asked for."""

    parts: Sequence[Keys]
    index: Index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Key:
        return join_keys(self.parts)[int(self.index[i])]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._joined())

    def take(self, index: Index) -> Keys:
        return _InputKeys(self.parts, pick(self.index, index))

    def compact(self) -> Keys:
        return self._joined().compact()

    def hashes(self) -> Numbers:
        return self._joined().hashes()

    def _joined(self) -> Keys:
        return join_keys(self.parts).take(self.index)


class Window:
    """A stage's numbered input. The stage first exhausts `refill`, then reads with `peek` and `advance`."""

    def __init__(self, chunks: Iterator[Chunk], state: Any, context: Context) -> None:
        self._chunks = chunks
        self._state = state
        self._context = context
        self.notes = state and state["notes"]
        self.read: int = state["start"] if state else 0
        self._pulled = self.read
        self._spans: collections.deque[_WindowSpan] = collections.deque()
        self._unread: Data = []
        self._end: Callable[[], Position] | None = None
        self._has_ended = False

    def refill(self) -> Iterator[tuple[Data, Numbers]]:
        """Read again, and yield with their numbers, the items held at the resumed position, oldest first."""
        if not self._state:
            return
        start, stop = self.read, self._state["read"]
        held = np.unpackbits(np.frombuffer(self._state["held"], np.uint8), count=stop - start)
        while self.read < stop:
            data, first = self.peek(), self.read
            if data is None:
                raise ChangedError(
                    f'"{self._context.name}" had read {stop} items at this position, but its input now ends '
                    f"after {first}: the data or an earlier stage has changed"
                )
            self.advance(min(len(data), stop - first))
            index = np.flatnonzero(held[first - start : self.read - start])
            if len(index):
                yield columns.take(data, index), index + first
        if stop > start and not self._is_as_stored(np.flatnonzero(held) + start):
            self._context.input_changed("its input is not what it was before the resume")

    def _is_as_stored(self, held: Numbers) -> bool:
        """Whether the held inputs and the last that was read are the same records as at the position."""
        state = self._state
        if _checksum(self.key(state["read"] - 1)) != state["last"]:
            return False
        return "keys" not in state or _held_checksum(list(self._spans), held) == state["keys"]

    def peek(self) -> Data | None:
        """Return one or more of the next inputs without consuming them, or `None` at the end."""
        while not len(self._unread):
            chunk = next(self._chunks, None)
            if chunk is None:
                self._has_ended = True
                return None
            self._end = chunk.place(len(chunk))
            if len(chunk):
                start, self._pulled = self._pulled, self._pulled + len(chunk)
                # The marks of another window's output keep all that its keys refer to anyway.
                keys = chunk.keys if type(chunk.keys) is _InputKeys else chunk.keys.compact()
                self._spans.append(_WindowSpan(start, self._pulled, keys, chunk.marks))
                self._unread = chunk.data
        return self._unread

    @property
    def would_wait(self) -> bool:
        """Whether `peek` has to ask the stage before for more."""
        return not (len(self._unread) or self._has_ended)

    def advance(self, count: int) -> None:
        """Count the first `count` items of `peek` as read."""
        self.read += count
        left = range(count, len(self._unread))
        self._unread = columns.take(self._unread, left) if left else []

    def forget(self, oldest: int) -> None:
        """Release the keys and marks of inputs before number `oldest`, which must not be asked for again."""
        while len(self._spans) > 1 and self._spans[0].stop < oldest:
            self._spans.popleft()

    def key(self, number: int) -> Key:
        return self.keys(np.array([number]))[0]

    def keys(self, numbers: Numbers) -> Keys:
        if not len(numbers):
            return NO_KEYS
        return _InputKeys([span.keys for span in self._spans], numbers - self._spans[0].start)

    def marks(self, holding: Callable[[int], Holding]) -> Marks:
        """The marks of an output chunk. `holding(i)` is the stage's state after its first `i` items."""
        assert self._end is not None
        end = self._end
        marks = functools.partial(_position, self._context.name, list(self._spans), end, holding)
        # What a stage puts out once its input has ended depends on that end, so a mix must end there again.
        return (lambda i: with_tallies_ahead(marks(i), end())) if self._has_ended else marks

    def finish(self, holding: Holding) -> Iterator[Chunk]:
        """The empty chunk that carries the position at the end of the input."""
        if self._end is not None:
            spans = list(self._spans) if len(holding.held) else []
            place = functools.partial(_position, self._context.name, spans, self._end, lambda _: holding, 0)
            end = self._end
            yield Chunk.empty(lambda: having_read(place(), end()))


def _checksum(key: Key) -> int:
    return zlib.crc32(repr((key.epoch, key.record)).encode())


def _held_checksum(spans: list[_WindowSpan], held: Numbers) -> int:
    hashes = np.concatenate([span.hashes() for span in spans])
    return int(hash_with(hashes[held - spans[0].start], held).sum()) & 0xFFFFFFFF


def _position(
    name: str,
    spans: list[_WindowSpan],
    end: Callable[[], Position],
    holding: Callable[[int], Holding],
    i: int,
) -> Position:
    def span_of(number: int) -> _WindowSpan:
        return spans[bisect.bisect_right(spans, number, key=lambda span: span.start) - 1]

    read, held, notes = holding(i)
    numbers = np.asarray(held, np.int64)
    start = int(numbers.min(initial=read))
    bits = np.zeros(read - start, bool)
    bits[numbers - start] = True
    state = {"start": start, "read": read, "held": np.packbits(bits).tobytes(), "notes": notes}
    if read > start:
        newest = span_of(read - 1)
        state["last"] = _checksum(newest.keys[read - 1 - newest.start])
        state["keys"] = _held_checksum(spans, numbers)
    if not spans:
        return {**end(), name: state}
    newest = span_of(max(read - 1, spans[0].start))
    furthest = newest.marks(read - newest.start)
    if start == read:
        return {**furthest, name: state}
    oldest = span_of(start)
    return having_read({**oldest.marks(start - oldest.start), name: state}, furthest)
