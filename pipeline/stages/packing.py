"""`pack`: puts several sequences into each row of a fixed length."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Generator, Iterator
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from pipeline.data.batches import Batching, TokenPadding
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.options import Size
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.stages.sequences import Array, GatheredOutput, Gatherer, HeldItems, SequenceStage, TooLong
from pipeline.stages.window import Holding, Window

_SMALLEST_WINDOW = 10_000
_NO_ROW = -1
_ADDED_FIELDS = ("segment_ids", "positions")


@register
class Pack(SequenceStage, kind="pack"):
    """Put several sequences into each row of a fixed length. Follow it with `batch`.

    Each row gains `segment_ids`, which count its items from 1 and are 0 for padding, and `positions`, which
    start at 0 in each segment.

    Args:
        row_length: The length of a row.
        fields: The fields to pack, which must be equally long in each item. The others are left out. By
            default, all of them. An item that is itself a sequence is read as `{"tokens": item}`.
        too_long: What becomes of an item that is longer than a row. "error" fails the run, "truncate" cuts
            the item, "split" spreads it over several rows, and "drop" sets it aside as a bad record.
        contiguous: Lay the items end to end and cut them wherever a row ends, as in language-model
            pretraining. Nothing is then too long, and only the last row is padded.
        open_rows: How many rows are being filled at a time. An item goes into the fullest that has room, so
            more rows leave less padding.
        window: A row leaves once its oldest item has waited for this many inputs. By default, 10,000 or
            `row_length`, whichever is more.

    Example:
        Pipeline([[1, 2, 3], [4, 5, 6], [7, 8], [9]]).pack(5).batch(2)
    """

    row_length: Size
    _: KW_ONLY
    too_long: Literal["error", "truncate", "split", "drop"] = "error"
    contiguous: bool = False
    open_rows: Size = 32

    def validate(self) -> None:
        super().validate()
        if self.contiguous and self.too_long not in ("error", "split"):
            raise self.refuse(
                "contiguous rows split every item that does not fit; leave out too_long", "too_long"
            )

    def batching(self, upstream: Batching | None) -> None:
        if upstream is not None:
            raise self.refuse("its input is already in batches; put pack before batch")

    def token_padding(self) -> TokenPadding:
        return TokenPadding(_ADDED_FIELDS[0], last_row_only=self.contiguous)

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        return _Rows(self, Window(chunks, state, context), context).run()


@dataclasses.dataclass(slots=True, eq=False)
class _OpenRow:
    room: int
    numbers: list[int] = dataclasses.field(default_factory=list)
    offsets: list[int] = dataclasses.field(default_factory=list)
    pieces: list[dict[str, Array]] = dataclasses.field(default_factory=list)


class _Rows(Gatherer):
    """One run of `pack`.

    A held item is either the one being placed, or the last piece of an item in an open row: any earlier piece
    filled its row, which left at once. So a position needs only each piece's row and offset.
    """

    def __init__(self, stage: Pack, window: Window, context: Context) -> None:
        super().__init__(stage, window, context)
        self._stage = stage
        self._patience = stage.window or max(_SMALLEST_WINDOW, stage.row_length)
        self._rows: list[_OpenRow] = []
        self._names: Collection[str] | None = None
        self._number = self._offset = 0
        self._placing: dict[str, Array] | None = None

    def snapshot(self) -> HeldItems:
        # A row's lists only grow, so saving their lengths is as good as copying them.
        rows = [(row.numbers, row.offsets, len(row.numbers)) for row in self._rows]
        read = self.read
        placing = [(self._number, _NO_ROW, self._offset)] if self._placing else []

        def holding() -> Holding:
            placed = [
                (numbers[i], at, offsets[i])
                for at, (numbers, offsets, n) in enumerate(rows)
                for i in range(n)
            ]
            held = sorted(placed + placing)
            offsets = [[i, offset] for i, (_, _, offset) in enumerate(held) if offset]
            return Holding(read, [piece[0] for piece in held], [[piece[1] for piece in held], offsets])

        return HeldItems(read, rows[0][0][0] if rows else self._number if placing else read, holding)

    def restore(self, items: list[tuple[int, Any]]) -> None:
        rows, offsets = self.window.notes or ((), ())
        offset_of = dict(offsets)
        for i, ((number, item), row) in enumerate(zip(items, rows, strict=True)):
            self._take_up(number, item, offset_of.get(i, 0))
            if row != _NO_ROW:
                while row >= len(self._rows):
                    self._rows.append(_OpenRow(self._stage.row_length))
                self._put(self._rows[row])

    def add(self, number: int, item: Any) -> Iterator[GatheredOutput]:
        self._take_up(number, item, 0)
        return self.settle()

    def settle(self) -> Iterator[GatheredOutput]:
        stage, rows = self._stage, self._rows
        while self._placing:
            needed = 1 if stage.contiguous else min(stage.row_length, _length(self._placing) - self._offset)
            row = min([row for row in rows if row.room >= needed], key=_room, default=None)
            if row is None:
                if len(rows) >= stage.open_rows and needed < stage.row_length:
                    yield self._finish(min(rows, key=_room))
                    continue
                row = _OpenRow(stage.row_length)
                rows.append(row)
            self._put(row)
            if not row.room:
                yield self._finish(row)
        while rows and self.read - rows[0].numbers[0] >= self._patience:
            yield self._finish(rows[0])

    def drain(self) -> Iterator[GatheredOutput]:
        return map(self._finish, list(self._rows))

    def _take_up(self, number: int, item: Any, offset: int) -> None:
        stage = self._stage
        sequences, item = stage.sequences(item)
        length = _length(sequences)
        if stage.fields is None and len(item) > len(sequences):
            other = next(name for name in item if name not in sequences)
            raise DataError(
                f'field "{other}" is not a sequence of numbers, so it has no place in a packed row; '
                f"set fields={list(sequences)} to leave it out"
            )
        if len(sequences) > 1 and any(len(array) != length for array in sequences.values()):
            lengths = ", ".join(f'"{name}" is {len(array)}' for name, array in sequences.items())
            raise DataError(f"the fields to pack must be equally long, but {lengths}")
        if self._names is None:
            self.check_pad_names(sequences)
            for name in sequences.keys() & _ADDED_FIELDS:
                raise DataError(f'the item already has a field "{name}", which pack adds; rename it')
            self._names = dict.fromkeys(sequences).keys()
        elif sequences.keys() != self._names:
            raise DataError(f"its fields are {list(sequences)}, but earlier items had {list(self._names)}")
        if length > stage.row_length and not stage.contiguous:
            fault = f'field "{next(iter(sequences))}" is {length} long, but a row is {stage.row_length}'
            if stage.too_long == "error":
                raise DataError(f'{fault}; set too_long to "split", "truncate" or "drop"')
            if stage.too_long == "drop":
                raise TooLong(fault)
            if stage.too_long == "truncate":
                sequences = {name: array[: stage.row_length] for name, array in sequences.items()}
        if length:
            self._number, self._offset, self._placing = number, offset, sequences

    def _put(self, row: _OpenRow) -> None:
        """Move as much as fits of the item being placed into `row`."""
        piece, start = self._placing or {}, self._offset
        length = _length(piece)
        self._offset = stop = min(length, start + row.room)
        if stop - start < length:
            piece = {name: array[start:stop].copy() for name, array in piece.items()}
        if stop == length:
            self._placing = None
        row.room -= stop - start
        row.numbers.append(self._number)
        row.offsets.append(start)
        row.pieces.append(piece)

    def _finish(self, row: _OpenRow) -> GatheredOutput:
        self._rows.remove(row)
        size, used = self._stage.row_length, self._stage.row_length - row.room
        packed = {}
        for name in row.pieces[0]:
            arrays = [piece[name] for piece in row.pieces]
            packed[name] = self.blank(name, row.pieces, row.numbers, (size,))
            np.concatenate(arrays, out=packed[name][:used], casting="unsafe")
        lengths = np.array([*map(_length, row.pieces)])
        segments, positions = np.zeros(size, np.int32), np.zeros(size, np.int32)
        segments[:used] = np.arange(1, len(lengths) + 1).repeat(lengths)
        positions[:used] = np.arange(used) - (lengths.cumsum() - lengths).repeat(lengths)
        packed.update(zip(_ADDED_FIELDS, (segments, positions), strict=True))
        return GatheredOutput(packed, row.numbers, row.offsets)


def _room(row: _OpenRow) -> int:
    return row.room


def _length(sequences: dict[str, Array]) -> int:
    return len(next(iter(sequences.values()), ()))
