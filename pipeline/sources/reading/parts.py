"""Cuts files into parts that can be read independently, and assigns them to shards."""

from __future__ import annotations

import contextlib
import heapq
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.data import columns
from pipeline.data.keys import as_array, pick
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import DataFile, Interrupted, part_numbers
from pipeline.sources.reading.format import BadRecord, Cursor, Format, Piece

END = Cursor(-1)


class Part(NamedTuple):
    """A range of one file's records, from `start` up to row `stop`, of about `size` bytes.

    `number` is the file's number in keys.
    """

    number: int
    file: DataFile
    size: int
    start: Cursor = Cursor()
    stop: int | None = None

    def read(
        self, format: Format, size: int, start: Cursor | None = None, only_first: bool = False
    ) -> Generator[Piece]:
        """Yield the part's pieces, from `start` if that is given. A piece whose `after` is `END` is the last.

        A failure that loses the rest of the part comes as a bad record, not as an exception.
        """
        cursor = start or self.start
        if cursor == END:
            return
        try:
            read = format.read_one if only_first else format.read
            with contextlib.closing(verified(self.file, read(self.file, cursor, size))) as pieces:
                for piece in pieces:
                    cursor = piece.after
                    if self.stop is not None and cursor.row >= self.stop:
                        yield _before(piece, self.stop)
                        return
                    yield piece
        except Interrupted:
            return
        except DataError as error:
            line = cursor.line + 1 if cursor.line else None
            yield Piece([], range(0), END, None, [BadRecord(cursor.row, error.message, line, ends_part=True)])

    def read_singly(self, format: Format, size: int, start: Cursor | None) -> Generator[list[Piece]]:
        """As `read`, but holding no piece while it is suspended, for a shuffle that has many parts open.

        Each piece comes in a list, which the caller empties to take the only reference. If the format reopens
        cheaply, the file is closed between pieces too.
        """
        only_first = False
        with contextlib.suppress(DataError):
            only_first = format.reopens_cheaply(self.file)
        while True:
            with contextlib.closing(self.read(format, size, start, only_first)) as pieces:
                if not only_first:
                    yield from ([piece] for piece in pieces)
                    return
                held = list(itertools.islice(pieces, 1))
            if not held:
                return
            start = held[0].after
            yield held


def verified(file: DataFile, pieces: Generator[Piece]) -> Generator[Piece]:
    """Yield `pieces`, checking after each that a local file has not changed.

    A remote file's connection checks that itself, but a format may open a local file by its path.
    """
    with contextlib.closing(pieces):
        if file.filesystem is not None:
            yield from pieces
            return
        try:
            for piece in pieces:
                file.verify()
                yield piece
        except Exception:
            file.verify()
            raise
        file.verify()


def _before(piece: Piece, stop: int) -> Piece:
    kept = range(int(np.searchsorted(as_array(piece.rows), stop)))
    lines = None if piece.lines is None else pick(piece.lines, kept)
    faults = [fault for fault in piece.faults if fault.row < stop]
    return Piece(columns.take(piece.data, kept), pick(piece.rows, kept), END, lines, faults, piece.notes)


def whole(files: Sequence[DataFile]) -> list[Part]:
    """One part for each file."""
    return [
        Part(number, file, file.size or 1) for number, file in zip(part_numbers(files), files, strict=True)
    ]


def split(part: Part, format: Format, size: int, wanted: int, check: Callable[[], None]) -> list[Part]:
    """Cut a whole file into parts: one for each boundary, or only `wanted` if it cannot seek to them."""
    cursors = [Cursor()]
    # The reader will meet the same failure, and report it in order.
    with contextlib.suppress(DataError):
        for cursor in format.boundaries(part.file, size):
            check()
            if cursor.row > cursors[-1].row:
                cursors.append(cursor)
    if len(cursors) == 1:
        return [part]
    rows = cursors[-1].row
    if wanted > 1 and format.indexed and format.reopens_cheaply(part.file):
        # Smaller parts divide more evenly among a shuffle's stripes, which then run out together.
        wanted = max(wanted, min(8 * wanted, part.size // (2 * size)))
    starts = []
    for start, stop in itertools.pairwise(cursors):
        length = stop.row - start.row
        count = max(1, min(length, round(wanted * length / rows))) if format.indexed else 1
        starts += [start._replace(row=start.row + length * i // count) for i in range(count)]
    if len(starts) > wanted and not format.seeks(part.file):
        starts = [starts[i * len(starts) // wanted] for i in range(wanted)]
    stops = [*(start.row for start in starts[1:]), None]
    return [
        Part(part.number, part.file, max(1, part.size * ((stop or rows) - start.row) // rows), start, stop)
        for start, stop in zip(starts, stops, strict=True)
    ]


def assign_shards(parts: Sequence[Part], count: int) -> list[list[Part]] | None:
    """The parts of each of `count` shards, or `None` if the shards' sizes would differ by more than 5%."""
    loads = [(0, shard) for shard in range(count)]
    places: list[list[int]] = [[] for _ in range(count)]
    for place in sorted(range(len(parts)), key=lambda place: -parts[place].size):
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + parts[place].size, shard))
        places[shard].append(place)
    if loads[0][0] < 0.95 * max(loads)[0]:
        return None
    return [[parts[place] for place in sorted(own)] for own in places]
