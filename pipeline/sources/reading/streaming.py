"""Reads parts in bounded memory, in order or shuffled.

The shuffle cuts the data into up to 16 equal *stripes*, and reads each in a random order of its parts. A
*window* takes a piece or a few from every stripe, and is permuted. So even a sorted file gives mixed batches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import operator
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import columns
from pipeline.data.chunk import Block
from pipeline.data.dealing import Deal
from pipeline.data.keys import Index, RowKeys, as_array, pick
from pipeline.data.randomness import stable
from pipeline.definition.context import Context
from pipeline.sources.reading.decoding import decoded, faults_of, reject, report, sliced, to_report
from pipeline.sources.reading.format import Cursor, Format, Piece
from pipeline.sources.reading.parts import END, Part, split
from pipeline.sources.reading.pool import RecordPool
from pipeline.sources.reading.shared import ReadStep, SharedReading
from runners import size_of

STRIPES = 16
_BLOCK_BYTES = 1 << 20
_READERS_BYTES = 1 << 30


class _ShuffledWindow(NamedTuple):
    """A window's records and their `order`. `start` has the stripes' places and the records before it."""

    pool: RecordPool
    order: np.ndarray[Any, Any]
    start: list[Any]
    reports: list[tuple[Part, Piece]]


@dataclasses.dataclass(frozen=True)
class StreamedRead:
    """One shard's read of `parts`, in pieces of `size` bytes.

    If all shards read the same parts and take records in turn, `turn` is this shard's `(index, count)`. If
    the parts are this shard's own, it is `(0, 1)`. Lanes that take turns read through `shared`.
    """

    context: Context
    format: Format
    parts: Sequence[Part]
    size: int
    turn: tuple[int, int]
    stripes: int = STRIPES
    shared: SharedReading | None = None
    singly: bool = False
    """Whether a read in order closes the file between two pieces, where that is cheap."""

    def in_order(self, epoch: int, state: Any) -> Generator[Block]:
        """Yield the records in order.

        A state is `[part's index, piece's cursor, records before the piece, records passed in it]`.
        """
        context = self.context
        deal = context.deal(epoch, self.turn)
        first, cursor, before, passed = state or (0, None, 0, 0)
        for place in range(first, len(self.parts)):
            part = self.parts[place]
            start = Cursor(*cursor) if cursor and place == first else part.start
            context.check()
            with contextlib.closing(self._pieces(place, start, epoch)) as pieces:
                for piece in pieces:
                    mine = deal.among(before, len(piece.data), passed)
                    keys = RowKeys(context.name, piece.rows, epoch, part.file.name, part.number, piece.lines)
                    marks = functools.partial(_state, [place, list(start), before], mine, passed)
                    block = Block(columns.take(piece.data, mine), keys.take(mine), marks)
                    yield from self._around_faults(block, part, piece, mine, epoch)
                    start = piece.after
                    before = before + len(piece.data)
                    # A position may come from a run that read larger pieces.
                    passed = max(0, passed - len(piece.data))

    def _pieces(self, place: int, start: Cursor, epoch: int) -> Generator[Piece]:
        if self.singly:
            return _emptied(self.parts[place].read_singly(self.format, self.size, start))
        read = functools.partial(self.parts[place].read, self.format, self.size)
        if self.shared is None:
            return read(start)

        def steps(cursor: Cursor) -> Generator[ReadStep[Piece]]:
            with contextlib.closing(read(cursor)) as pieces:
                yield from (ReadStep(piece, piece.after, size_of(piece.data)) for piece in pieces)

        return self.shared.values((epoch, place), start, steps)

    def _around_faults(
        self, block: Block, part: Part, piece: Piece, mine: Index, epoch: int
    ) -> Generator[Block]:
        for note in piece.notes:
            self.context.warn(note)
        done = 0
        rows = as_array(pick(piece.rows, mine)) if piece.faults else ()
        for fault in faults_of(piece, self.context, self.turn):
            stop = int(np.searchsorted(rows, fault.row))
            if stop > done:
                yield from decoded(self.format, sliced(block, done, stop), self.context)
            reject(self.context, part, fault, epoch)
            done = stop
        yield from decoded(self.format, sliced(block, done, len(mine)), self.context)

    def shuffled(self, epoch: int, state: Any) -> Generator[Block]:
        """Yield the records a permuted window at a time.

        A state is `[each stripe's place before the window, records before it, records passed in it]`.
        """
        context = self.context
        places, before, passed = state or (None, 0, 0)
        steps = functools.partial(self._windows, epoch)
        first = json.dumps([places, before])
        windows = self.shared.values(epoch, first, steps) if self.shared else _values(steps(first))
        with contextlib.closing(windows):
            for pool, order, start, reports in windows:
                for part, piece in reports:
                    report(context, part, piece, epoch, self.turn)
                mine = Deal(*self.turn).among(start[1], len(pool), passed)
                step = min(8192, 1 + _BLOCK_BYTES * len(pool) // max(1, pool.nbytes * context.local_lanes))
                for at in range(0, len(mine), step):
                    some = mine[at : at + step]
                    data, keys = pool.take(as_array(pick(order, some)), context.name, epoch)
                    marks = functools.partial(_state, start, some, int(some[0]))
                    yield from decoded(self.format, Block(data, keys, marks), context)
                passed = 0
                del pool

    def _windows(self, epoch: int, start: str) -> Generator[ReadStep[_ShuffledWindow]]:
        """Yield the windows from `start` on, which is a window's `start` as JSON, so that it can be a key."""
        stretches = self._stripe_parts(epoch)
        places, before = json.loads(start)
        places = places or [[0, 0, None]] * len(stretches)
        stripes = [
            self._read_stripe(parts, place, epoch) for parts, place in zip(stretches, places, strict=True)
        ]
        with contextlib.ExitStack() as cleanup:
            for stripe in stripes:
                cleanup.callback(stripe.close)
            while any(places):
                began = places
                places = list(places)
                pieces = self._fill_window(stripes, places)
                reports = [each for part, piece in pieces for each in to_report(part, piece)]
                pool = RecordPool(pieces)
                order = stable(self.context.seed, "window", epoch, before, *self._salt()).permutation(
                    len(pool)
                )
                after = json.dumps([places, before + len(pool)], default=int)
                yield ReadStep(_ShuffledWindow(pool, order, [began, before], reports), after, pool.nbytes)
                before += len(pool)
                del pool

    def _salt(self) -> tuple[int, ...]:
        """Return the values that make the shuffle's seed differ between shards.

        There are none if the shards read the same parts and take records in turn, since they must share one
        order.
        """
        return () if self.turn[1] > 1 else self.context.shard

    def _stripe_parts(self, epoch: int) -> list[list[Part]]:
        """The parts of each stripe. Stripes are equal in size, so a window samples all of a sorted file."""
        random = stable(self.context.seed, "parts", epoch, *self._salt())
        first = random.randint(len(self.parts))
        parts = [*self.parts[first:], *self.parts[:first]]
        total = sum([part.size for part in parts])
        done = 0
        stripes = max(2, min(self.stripes, _READERS_BYTES // max(1, self.format.reader_bytes)))
        stretches: list[list[Part]] = [[] for _ in range(stripes)]
        for part in parts:
            stretches[(2 * done + part.size) * stripes // (2 * total)].append(part)
            done += part.size
        return [[stretch[i] for i in random.permutation(len(stretch))] for stretch in stretches if stretch]

    def _read_stripe(self, parts: list[Part], place: Any, epoch: int) -> Generator[tuple[Part, Piece, Any]]:
        """Yield `(part, piece, the stripe's place after it)` for each piece of a stripe, from `place` on."""
        first, first_inner, cursor = place
        for outer in range(first, len(parts)):
            inside = [parts[outer]]
            if self.format.indexed and inside[0].stop is None and inside[0].start == Cursor():
                inside = split(inside[0], self.format, self.size, 1, self.context.check)
                order = stable(self.context.seed, "file", epoch, inside[0].number).permutation(len(inside))
                inside = [inside[i] for i in order]
            for inner in range(first_inner, len(inside)):
                with contextlib.closing(
                    inside[inner].read_singly(self.format, self.size, cursor and Cursor(*cursor))
                ) as pieces:
                    for held in pieces:
                        after = held[0].after
                        last = after == END and (outer + 1, inner + 1) == (len(parts), len(inside))
                        yield inside[inner], held.pop(), None if last else [outer, inner, list(after)]
                cursor = None
            first_inner = 0

    def _fill_window(self, stripes: Sequence[Generator[Any]], places: list[Any]) -> list[tuple[Part, Piece]]:
        """Read the pieces of one window, and advance `places`. A finished stripe's place becomes `None`."""
        pieces: list[tuple[Part, Piece]] = []
        held = 0
        while live := len(places) - places.count(None):
            usual = held // max(1, len(pieces))
            # An extra quarter lets the last window take the leftovers, which would not mix on their own.
            room = max(self.size * self.stripes, usual * len(stripes)) * 5 // 4
            if held + live * usual > room:
                break
            for i, stripe in enumerate(stripes):
                self.context.check()
                if places[i] is None:
                    continue
                places[i] = None
                for part, piece, place in itertools.islice(stripe, 1):
                    places[i] = place
                    pieces.append((part, piece))
                    held += size_of(piece.data)
        return pieces


def _emptied(pieces: Generator[list[Piece]]) -> Generator[Piece]:
    with contextlib.closing(pieces):
        yield from (held.pop() for held in pieces)


def _values(steps: Generator[ReadStep[_ShuffledWindow]]) -> Generator[_ShuffledWindow]:
    with contextlib.closing(steps):
        yield from map(operator.attrgetter("value"), steps)


def _state(prefix: list[Any], places: Index, passed: int, i: int) -> list[Any]:
    return [*prefix, int(places[i - 1]) + 1 if i else passed]
