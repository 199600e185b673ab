"""A `RowLayout` says which pieces of which inputs make up some packed rows, and builds their arrays."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data import buffers, columns
from pipeline.data.columns import Columns, Data, Unfetched
from pipeline.stages.sequences import Array

ADDED_FIELDS = ("segment_ids", "positions")


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class RowLayout:
    """The pieces of some rows, in order. A row's pieces start at its first cell, and padding follows them.

    Attributes:
        numbers: For each piece, the number of its input.
        offsets: For each piece, where it begins in its input.
        sizes: For each piece, its length.
        bounds: Row `i` has the pieces from `bounds[i]` up to `bounds[i + 1]`.
        row_length: The length of a row.
    """

    numbers: Array
    offsets: Array
    sizes: Array
    bounds: Array
    row_length: int

    @classmethod
    def of_rows(cls, rows: Sequence[tuple[list[int], list[int], list[int]]], row_length: int) -> RowLayout:
        """The layout of rows that are each given as their pieces' numbers, offsets and sizes."""
        numbers, offsets, sizes = (
            np.fromiter(itertools.chain.from_iterable(lists), np.int64) for lists in zip(*rows, strict=True)
        )
        return cls(numbers, offsets, sizes, np.cumsum([0, *(len(row[0]) for row in rows)]), row_length)

    @classmethod
    def end_to_end(cls, numbers: Array, offsets: Array, sizes: Array, row_length: int) -> RowLayout:
        """Lay these pieces end to end, and cut them again wherever a row ends. Empty ones are left out."""
        ends = sizes.cumsum()
        begins = ends - sizes
        row_starts = np.arange(0, ends[-1], row_length)
        starts = np.sort(np.append(begins[(sizes > 0) & (begins % row_length > 0)], row_starts))
        owners = ends.searchsorted(starts, "right")
        return cls(
            numbers[owners],
            (offsets - begins)[owners] + starts,
            np.diff(starts, append=ends[-1]),
            np.append(starts.searchsorted(row_starts), len(starts)),
            row_length,
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def rows(self, start: int, stop: int) -> RowLayout:
        """The layout of some of the rows."""
        bounds = self.bounds[start : stop + 1]
        some = slice(bounds[0], bounds[-1])
        return RowLayout(
            self.numbers[some], self.offsets[some], self.sizes[some], bounds - bounds[0], self.row_length
        )

    def stretches(self) -> tuple[list[int], list[int]]:
        """The pieces' numbers and sizes. If no row is padded, neighbours from one input count as one."""
        if self._rooms().any():
            return self.numbers.tolist(), self.sizes.tolist()
        firsts = np.flatnonzero(np.diff(self.numbers, prepend=-1))
        return self.numbers[firsts].tolist(), np.add.reduceat(self.sizes, firsts).tolist()

    def fill(self, pieces: Mapping[str, list[Array]], blanks: Mapping[str, Array]) -> Columns:
        """The rows, from what `join` takes for each field."""
        packed = {name: self.join(pieces[name], blank) for name, blank in blanks.items()}
        packed.update(zip(ADDED_FIELDS, self.segments_and_positions(), strict=True))
        return Columns(packed, len(self))

    def defer(self, pieces: Mapping[str, list[Array]], blanks: Mapping[str, Array]) -> Unfetched:
        """As `fill`, but the rows are built when they are fetched. It takes single pieces, not stretches."""
        nbytes = sum([blank.nbytes for blank in blanks.values()])
        spans = list(itertools.starmap(slice, itertools.pairwise(self.bounds.tolist())))
        fields = (map(pieces[name].__getitem__, spans) for name in blanks)
        rows = np.fromiter(zip(itertools.repeat(blanks), *fields), object, len(spans))
        return Unfetched(rows, _fetch, nbytes)

    def join(self, pieces: list[Array], blank: Array) -> Array:
        """The rows of one field, from its `stretches` and a `blank` row of padding, all of one dtype."""
        rooms = self._rooms()
        if rooms.any():
            bounds = itertools.pairwise(self.bounds.tolist())
            padded: list[Array] = []
            for (start, stop), room in zip(bounds, rooms.tolist(), strict=True):
                padded += pieces[start:stop]
                padded.append(blank[:room])
            pieces = padded
        flat = buffers.empty((len(self) * self.row_length, *blank.shape[1:]), blank.dtype)
        np.concatenate(pieces, out=flat)
        return flat.reshape(len(self), *blank.shape)

    def segments_and_positions(self) -> tuple[Array, Array]:
        """For each cell, its piece's place in the row from 1, and its place in that piece. Padding has 0."""
        shape = len(self), self.row_length
        counts = self.bounds[1:] - self.bounds[:-1]
        # Each row's padding counts as one more piece, which may be empty.
        places = np.arange(len(self.sizes)) + np.arange(len(self)).repeat(counts)
        rooms = self._rooms()
        sizes = rooms.repeat(counts + 1)
        sizes[places] = self.sizes
        numbers = np.zeros(len(sizes), np.int32)
        numbers[places] = np.arange(1, len(places) + 1) - self.bounds[:-1].repeat(counts)
        starts = np.full(len(sizes), self.row_length, np.int32)
        starts[places] = (sizes.cumsum() - sizes)[places] % self.row_length
        segments, positions = buffers.empty(shape, np.int32), buffers.empty(shape, np.int32)
        segments[:] = numbers.repeat(sizes).reshape(shape)
        np.subtract(
            np.arange(self.row_length, dtype=np.int32), starts.repeat(sizes).reshape(shape), positions
        )
        if rooms.any():
            np.maximum(positions, 0, out=positions)
        return segments, positions

    def _rooms(self) -> Array:
        return self.row_length - np.add.reduceat(self.sizes, self.bounds[:-1])


def _fetch(rows: Array) -> Data:
    """Build deferred rows. Each is `(blanks, each field's pieces...)`, and those alike share `blanks`."""
    groups = itertools.groupby(rows.tolist(), lambda row: id(row[0]))
    return columns.join([_fill_alike(list(alike)) for _, alike in groups])


def _fill_alike(rows: list[tuple[Any, ...]]) -> Columns:
    (blanks, *_), *fields = zip(*rows, strict=True)
    pieces = dict(zip(blanks, map(list, map(itertools.chain.from_iterable, fields)), strict=True))
    first = next(iter(blanks))
    sizes = np.fromiter(map(len, pieces[first]), np.int64)
    bounds = np.fromiter(itertools.accumulate(map(len, fields[0]), initial=0), np.int64)
    layout = RowLayout(np.arange(len(sizes)), np.zeros_like(sizes), sizes, bounds, len(blanks[first]))
    return layout.fill(pieces, blanks)
