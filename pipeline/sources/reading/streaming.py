"""Reads parts in bounded memory, in order or shuffled.

The shuffle cuts the data into up to 16 equal *stripes*, and reads each in a random order of its parts. A
*window* takes a piece or a few from every stripe, and is permuted. So even a sorted file gives mixed batches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from pipeline.data import columns
from pipeline.data.chunk import Block
from pipeline.data.keys import RowKeys, as_array
from pipeline.data.randomness import stable
from pipeline.definition.context import Context
from pipeline.sources.reading.decoding import decoded, reject, report, sliced
from pipeline.sources.reading.format import Cursor, Format, Piece
from pipeline.sources.reading.parts import END, Part, split
from pipeline.sources.reading.pool import RecordPool
from runners import size_of

STRIPES = 16
_BLOCK_BYTES = 1 << 20
_READERS_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class StreamedRead:
    """One shard's read of `parts`, in pieces of `size` bytes.

    If all shards read the same parts and take records in turn, `turn` is this shard's `(index, count)`. If
    the parts are this shard's own, it is `(0, 1)`.
    """

    context: Context
    format: Format
    parts: Sequence[Part]
    size: int
    turn: tuple[int, int]

    def in_order(self, epoch: int, state: Any) -> Generator[Block]:
        """Yield the records in order.

        A state is `[part's index, piece's cursor, records before the piece, records passed in it]`.
        """
        context = self.context
        first, cursor, before, passed = state or (0, None, 0, 0)
        for place in range(first, len(self.parts)):
            part = self.parts[place]
            start = Cursor(*cursor) if cursor and place == first else part.start
            context.check()
            with contextlib.closing(part.read(self.format, self.size, start)) as pieces:
                for piece in pieces:
                    mine = self._mine(before, passed, len(piece.data))
                    keys = RowKeys(context.name, piece.rows, epoch, part.file.name, part.number, piece.lines)
                    marks = functools.partial(_state, [place, list(start), before], mine)
                    block = Block(columns.take(piece.data, mine), keys.take(mine), marks)
                    yield from self._around_faults(block, part, piece, mine, epoch)
                    start = piece.after
                    before = before + len(piece.data)
                    # A position may come from a run that read larger pieces.
                    passed = max(0, passed - len(piece.data))

    def _around_faults(
        self, block: Block, part: Part, piece: Piece, mine: range, epoch: int
    ) -> Generator[Block]:
        for note in piece.notes:
            self.context.warn(note)
        done = 0
        rows = as_array(piece.rows)[mine.start :: mine.step] if piece.faults else ()
        for fault in piece.faults:
            stop = int(np.searchsorted(rows, fault.row))
            if stop > done:
                yield from decoded(self.format, sliced(block, done, stop), self.context)
            reject(self.context, part, fault, epoch)
            done = stop
        yield from decoded(self.format, sliced(block, done, len(mine)), self.context)

    def _mine(self, before: int, passed: int, length: int) -> range:
        """This shard's indexes among `length` records that follow `before` others, from index `passed` on."""
        index, count = self.turn
        return range(passed + (index - before - passed) % count, length, count)

    def shuffled(self, epoch: int, state: Any) -> Generator[Block]:
        """Yield the records a permuted window at a time.

        A state is `[each stripe's place before the window, records before it, records passed in it]`.
        """
        context = self.context
        stretches = self._stripe_parts(epoch)
        places, before, passed = state or ([[0, 0, None]] * len(stretches), 0, 0)
        stripes = [
            self._read_stripe(parts, place, epoch) for parts, place in zip(stretches, places, strict=True)
        ]
        with contextlib.ExitStack() as cleanup:
            for stripe in stripes:
                cleanup.callback(stripe.close)
            while any(places):
                began = places
                places = list(places)
                pool = RecordPool(self._fill_window(stripes, places, epoch))
                order = stable(context.seed, "window", epoch, before, *self._salt()).permutation(len(pool))
                mine = self._mine(before, passed, len(pool))
                step = min(8192, 1 + _BLOCK_BYTES * len(pool) // max(1, pool.nbytes))
                for at in range(0, len(mine), step):
                    some = mine[at : at + step]
                    data, keys = pool.take(order[some.start : some.stop : some.step], context.name, epoch)
                    marks = functools.partial(_state, [began, before], some)
                    yield from decoded(self.format, Block(data, keys, marks), context)
                before, passed = before + len(pool), 0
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
        stripes = max(2, min(STRIPES, _READERS_BYTES // max(1, self.format.reader_bytes)))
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

    def _fill_window(
        self, stripes: Sequence[Generator[Any]], places: list[Any], epoch: int
    ) -> list[tuple[Part, Piece]]:
        """Read the pieces of one window, and advance `places`. A finished stripe's place becomes `None`."""
        pieces: list[tuple[Part, Piece]] = []
        held = 0
        while live := len(places) - places.count(None):
            usual = held // max(1, len(pieces))
            # An extra quarter lets the last window take the leftovers, which would not mix on their own.
            room = max(self.size * STRIPES, usual * len(stripes)) * 5 // 4
            if held + live * usual > room:
                break
            for i, stripe in enumerate(stripes):
                self.context.check()
                if places[i] is None:
                    continue
                places[i] = None
                for part, piece, place in itertools.islice(stripe, 1):
                    places[i] = place
                    report(self.context, part, piece, epoch)
                    pieces.append((part, piece))
                    held += size_of(piece.data)
        return pieces


def _state(prefix: list[Any], places: range, i: int) -> list[Any]:
    return [*prefix, places[i - 1] + 1 if i else places.start]
