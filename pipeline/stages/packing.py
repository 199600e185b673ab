"""`pack`: puts several sequences into each row of a fixed length."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from pipeline.data.batches import Batching, TokenPadding
from pipeline.data.chunk import Chunk
from pipeline.data.columns import Columns
from pipeline.data.keys import BatchKeys, ChildKeys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Lane, Operator, Stage
from pipeline.definition.options import Size
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.stages.gathering import Gatherer, HeldItems
from pipeline.stages.row_layout import ADDED_FIELDS, RowLayout
from pipeline.stages.sequences import Array, SequenceStage, TokenColumns
from pipeline.stages.window import Holding, Window

_SMALLEST_WINDOW = 10_000
_NO_ROW = -1
# With fewer items than this, cutting them all at once costs more than placing each.
_MANY_ITEMS = 24
_MOST_ROWS = 1 << 17
# Each cell has a segment and a position.
_ADDED_BYTES = 8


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
            `row_length`, whichever is more. Lanes share it out, down to `row_length`.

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

    def in_lane(self, lane: Lane) -> Stage:
        # Fewer open rows would leave more padding, so each lane has them all.
        least = min(self.window or self.row_length, self.row_length)
        return dataclasses.replace(self, window=max(least, lane.buffer(self.window or _SMALLEST_WINDOW)))

    def token_padding(self) -> TokenPadding:
        return TokenPadding(ADDED_FIELDS[0], last_row_only=self.contiguous)

    def prepare(self, context: Context) -> Operator:
        return _Packing(self, context)


class _Packing(Operator):
    stage: Pack

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        # Contiguous rows are cut many at a time, and deferring them would add work for each.
        defers = self.may_defer and not self.stage.contiguous
        return _Rows(self.stage, Window(chunks, state, self.context), self.context, defers).run()


@dataclasses.dataclass(slots=True, eq=False)
class _OpenRow:
    """A row's free room, and for each of its pieces, the input's number, the offset in that, and the size."""

    room: int
    numbers: list[int] = dataclasses.field(default_factory=list)
    offsets: list[int] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)


class _Rows(Gatherer[_OpenRow]):
    """One run of `pack`. If it `defers`, the join of the lanes builds the rows, straight into their batches.

    A held item is either the one being placed, or the last piece of an item in an open row: any earlier piece
    filled its row, which left at once. So a position needs only each piece's row and offset, and `held` needs
    only what is left of each item.
    """

    def __init__(self, stage: Pack, window: Window, context: Context, defers: bool) -> None:
        super().__init__(stage, window, context)
        self._defers = defers
        self._stage = stage
        self._patience = stage.window or max(_SMALLEST_WINDOW, stage.row_length)
        # The open rows by serial number, which rises, and each one's room and serial number, fullest first.
        self._rows: dict[int, _OpenRow] = {}
        self._rooms: list[tuple[int, int]] = []
        self._serials = itertools.count()
        self._names: list[str] = []
        # The fields of each held input that has them in another order, which a row that it begins will keep.
        self._reordered: dict[int, list[str]] = {}
        self._row_bytes = 1
        # The item being placed, how much of it has been, and how much is left.
        self._number = self._offset = self._left = 0
        rows, offsets, *lengths = window.notes or ((), ())
        offset_of = dict(offsets)
        # The first release stored no lengths.
        self._stored_lengths = iter(lengths[0] if lengths else ())
        self._restored = iter([(row, offset_of.get(i, 0)) for i, row in enumerate(rows)])

    def snapshot(self) -> HeldItems:
        rows = tuple(self._rows.values())
        placed = self._number if self._left else self.read
        holding = functools.partial(_holding, self.read, rows, placed, self._offset, self._left)
        return HeldItems(self.read, rows[0].numbers[0] if rows else placed, holding)

    def restore(self, numbers: list[int], items: TokenColumns) -> None:
        lengths = self._take_up(numbers, items)
        if len(lengths) < len(numbers):
            raise _unequal(items, len(lengths))
        for number, length in zip(numbers, lengths, strict=True):
            serial, offset = next(self._restored)
            if length > self._stage.row_length and not self._stage.contiguous:
                if self._stage.too_long == "drop":
                    raise DataError(self._fault(items, length))
                length = self._shortened(number, length, items)
            if (stored := next(self._stored_lengths, length)) != length:
                self.context.input_changed(
                    f"it holds {self.window.key(number)}, which was {stored} long and is now {length}"
                )
            for arrays in self.held.values():
                arrays[number] = arrays[number][offset:]
            self._number, self._offset, self._left = number, offset, max(0, length - offset)
            if serial != _NO_ROW:
                while serial >= len(self._rows):
                    self._open(_OpenRow(self._stage.row_length))
                self._put(self._rooms.index((self._rows[serial].room, serial)))

    def add(self, items: TokenColumns) -> Iterator[Chunk]:
        stage = self._stage
        numbers = range(self.read, self.read + len(items.others))
        lengths = self._take_up(numbers, items)
        for number in itertools.compress(numbers, map(operator.not_, lengths)) if 0 in lengths else ():
            self._discard(number)
        layout = self._end_to_end(lengths) if stage.contiguous and len(lengths) >= _MANY_ITEMS else None
        if layout is not None:
            yield from self._cut(layout, len(lengths))
        else:
            for number, length in enumerate(lengths, self.read):
                if length > stage.row_length and not stage.contiguous:
                    if stage.too_long == "drop":
                        self._discard(number)
                        yield from self.set_aside(self._fault(items, length))
                        continue
                    length = self._shortened(number, length, items)
                self.read = number + 1
                self._number, self._offset, self._left = number, 0, length
                yield from self.settle()
        if len(lengths) < len(numbers):
            raise _unequal(items, len(lengths))

    def settle(self) -> Iterator[Chunk]:
        stage, rows, rooms = self._stage, self._rows, self._rooms
        while self._left:
            needed = 1 if stage.contiguous else min(stage.row_length, self._left)
            at = bisect.bisect_left(rooms, (needed,))
            if at == len(rooms):
                if at >= stage.open_rows and needed < stage.row_length:
                    yield from self._finish(rooms[0][1])
                    continue
                self._open(_OpenRow(stage.row_length))
            serial = self._put(at)
            if not rows[serial].room:
                yield from self._finish(serial)
        while rows and self.read - rows[serial := next(iter(rows))].numbers[0] >= self._patience:
            yield from self._finish(serial)

    def drain(self) -> Iterator[Chunk]:
        for serial in list(self._rows):
            yield from self._finish(serial)

    def assemble(self, outputs: list[_OpenRow], after: Callable[[int], HeldItems]) -> Iterator[Chunk]:
        pieces = [(row.numbers, row.offsets, row.sizes) for row in outputs]
        return self._chunks(RowLayout.of_rows(pieces, self._stage.row_length), after)

    def _take_up(self, numbers: Sequence[int], items: TokenColumns) -> list[int]:
        """Check and hold `items`. Returns their lengths, up to the first whose fields differ in length."""
        names = list(items.arrays)
        if self._stage.fields is None and len(items.fields) > len(names):
            other = next(name for name in items.fields if name not in names)
            raise DataError(
                f'field "{other}" is not a sequence of numbers, so it has no place in a packed row; '
                f"set fields={names} to leave it out"
            )
        lengths, *others = items.lengths.values()
        if any(other != lengths for other in others):
            each = zip(lengths, *others, strict=True)
            lengths = lengths[: next(i for i, own in enumerate(each) if len(set(own)) > 1)]
            if not lengths:
                return lengths
        if not self._names:
            self.check_pad_names(items.arrays)
            for name in items.arrays.keys() & ADDED_FIELDS:
                raise DataError(f'the item already has a field "{name}", which pack adds; rename it')
            self._names = names
        elif names != self._names:
            if set(names) != set(self._names):
                raise DataError(f"its fields are {names}, but earlier items had {self._names}")
            self._reordered.update(dict.fromkeys(numbers, names))
        self.hold(numbers, items)
        at = lengths.index(max(lengths))
        token_bytes = sum([arrays[at][:1].nbytes for arrays in items.arrays.values()])
        added_bytes = 0 if self._defers else _ADDED_BYTES
        self._row_bytes = max(self._row_bytes, self._stage.row_length * (token_bytes + added_bytes))
        return lengths

    def _discard(self, number: int) -> None:
        self._reordered.pop(number, None)
        for arrays in self.held.values():
            del arrays[number]

    def _fault(self, items: TokenColumns, length: int) -> str:
        return f'field "{next(iter(items.arrays))}" is {length} long, but a row is {self._stage.row_length}'

    def _shortened(self, number: int, length: int, items: TokenColumns) -> int:
        """Return how much to keep of an item that is longer than a row, or raise `DataError`."""
        stage = self._stage
        if stage.too_long == "error":
            raise DataError(f'{self._fault(items, length)}; set too_long to "split", "truncate" or "drop"')
        if stage.too_long == "split":
            return length
        for arrays in self.held.values():
            arrays[number] = arrays[number][: stage.row_length]
        return stage.row_length

    def _open(self, row: _OpenRow) -> None:
        serial = next(self._serials)
        self._rows[serial] = row
        bisect.insort(self._rooms, (row.room, serial))

    def _put(self, at: int) -> int:
        """Move what fits of the item being placed into the row at `_rooms[at]`. Returns its serial."""
        room, serial = self._rooms.pop(at)
        row = self._rows[serial]
        size = min(room, self._left)
        row.room = room - size
        row.numbers.append(self._number)
        row.offsets.append(self._offset)
        row.sizes.append(size)
        self._offset += size
        self._left -= size
        bisect.insort(self._rooms, (row.room, serial))
        return serial

    def _finish(self, serial: int) -> Iterator[Chunk]:
        row = self._rows.pop(serial)
        self._rooms.remove((row.room, serial))
        return self.emit(row, self._row_bytes)

    def _end_to_end(self, lengths: list[int]) -> RowLayout | None:
        """Lay out the open row and the next inputs as contiguous rows, or return `None` to place each input.

        That is needed if a row might wait so long that it leaves part-filled, or if there are so many rows
        that their layout would take much memory.
        """
        size = self._stage.row_length
        row = next(iter(self._rows.values()), _OpenRow(size))
        if len(self._rows) > 1 or not row.room or sum(lengths) > size * _MOST_ROWS:
            return None
        read = self.read + len(lengths)
        layout = RowLayout.end_to_end(
            np.append(np.array(row.numbers, np.int64), np.arange(self.read, read)),
            np.append(np.array(row.offsets, np.int64), np.zeros(len(lengths), np.int64)),
            np.array(row.sizes + lengths, np.int64),
            size,
        )
        waits = np.diff(layout.numbers[layout.bounds[:-1]], append=read)
        return layout if len(layout) and waits.max() + 1 < self._patience else None

    def _cut(self, layout: RowLayout, count: int) -> Iterator[Chunk]:
        """Yield the full rows of `layout`, which holds the next `count` inputs, and keep the rest open."""
        yield from self.flush()
        self._rows.clear()
        self._rooms.clear()
        self.read += count
        full, room = divmod(int(layout.sizes.sum()), layout.row_length)
        if room:
            last = layout.rows(full, full + 1)
            pieces = last.numbers.tolist(), last.offsets.tolist(), last.sizes.tolist()
            self._open(_OpenRow(layout.row_length - room, *pieces))
        step = max(1, self.chunk_bytes // self._row_bytes)
        after = functools.partial(_after_full_row, layout)
        first = 0
        while first < full:
            stop = min(full, first + step + self.rest_of_batch(step))
            yield from self._chunks(layout.rows(first, stop), after, first)
            first = stop

    def _chunks(
        self, layout: RowLayout, after: Callable[[int], HeldItems], first: int = 0
    ) -> Iterator[Chunk]:
        """Copy the held sequences into the rows of `layout`, which are outputs `first` and on of `after`."""
        pieces = ChildKeys(self.window.keys(layout.numbers), layout.offsets)
        keys = BatchKeys(pieces, layout.bounds[:-1], layout.bounds[1:])
        rows: list[dict[str, Array]] = []
        failure = None
        if (columns := self._as_columns(layout)) is None:
            try:
                rows.extend(self._one_by_one(layout))
            except DataError as error:
                failure = error
        held = self.held[self._names[0]]
        self._reordered = {number: names for number, names in self._reordered.items() if number in held}
        if data := columns or rows:
            yield self.chunk(data, keys.take(range(len(data))), after, first)
        if failure is not None:
            raise failure

    def _as_columns(self, layout: RowLayout) -> Columns | None:
        """All the rows at once, or `None` unless their inputs are alike, and hold ordinary numbers."""
        oldest = int(layout.numbers.min())
        firsts = {name: [self.held[name][oldest]] for name in self._reordered.get(oldest, self._names)}
        dtypes = (arrays[0].dtype for arrays in firsts.values())
        if not self.are_alike([oldest]) or not all(each.kind in "biuf" and each.isnative for each in dtypes):
            return None
        numbers, sizes = (
            (layout.numbers.tolist(), layout.sizes.tolist()) if self._defers else layout.stretches()
        )

        def blank_rows() -> dict[str, Array]:
            return {name: self.blank(name, firsts, numbers[:1], (layout.row_length,)) for name in firsts}

        forms = tuple((name, array.dtype, array.shape[1:]) for name, (array,) in firsts.items())
        blanks = self.context.shared(forms, blank_rows) if self._defers else blank_rows()
        pieces = {name: _take_pieces(self.held[name], numbers, sizes) for name in firsts}
        return layout.defer(pieces, blanks) if self._defers else layout.fill(pieces, blanks)

    def _one_by_one(self, layout: RowLayout) -> Iterator[dict[str, Array]]:
        """Yield each row with the dtypes that its own pieces need, whichever rows share its chunk."""
        all_numbers, all_sizes = layout.numbers.tolist(), layout.sizes.tolist()
        bounds = itertools.pairwise(layout.bounds.tolist())
        for (start, stop), *added in zip(bounds, *layout.segments_and_positions(), strict=True):
            numbers, sizes = all_numbers[start:stop], all_sizes[start:stop]
            names = self._reordered.get(numbers[0], self._names)
            fields = {name: _take_pieces(self.held[name], numbers, sizes) for name in names}
            row = {name: self.blank(name, fields, numbers, (layout.row_length,)) for name in names}
            for name, pieces in fields.items():
                np.concatenate(pieces, out=row[name][: sum(sizes)], casting="unsafe")
            yield row | {name: array.copy() for name, array in zip(ADDED_FIELDS, added, strict=True)}


def _take_pieces(held: dict[int, Array], numbers: list[int], sizes: list[int]) -> list[Array]:
    """Take each piece off the front of its input's array in `held`, and remove those that are used up."""
    pieces = []
    for number, size in zip(numbers, sizes, strict=True):
        array = held.pop(number)
        if len(array) > size:
            held[number] = array[size:]
            array = array[:size]
        pieces.append(array)
    return pieces


def _unequal(items: TokenColumns, i: int) -> DataError:
    lengths = ", ".join(f'"{name}" is {each[i]}' for name, each in items.lengths.items())
    return DataError(f"the fields to pack must be equally long, but {lengths}")


def _after_full_row(layout: RowLayout, row: int) -> HeldItems:
    """What was held after a contiguous row: at most the rest of the input that filled it."""
    piece = int(layout.bounds[row + 1])
    read = int(layout.numbers[piece - 1]) + 1
    offset = int(layout.offsets[piece]) if piece < len(layout.offsets) else 0
    placed = read - 1 if offset else read

    def holding() -> Holding:
        left = int(layout.sizes[piece:][layout.numbers[piece:] == placed].sum()) if offset else 0
        return _holding(read, (), placed, offset, left)

    return HeldItems(read, placed, holding)


def _holding(read: int, rows: Sequence[_OpenRow], placed: int, offset: int, left: int) -> Holding:
    """The state when the inputs before number `placed` had been placed, and the next one up to `offset`.

    `left` is how much of that one remained.
    """
    # A row's lists only grow, so the pieces that it had then are those of the inputs before `placed`.
    held = sorted(
        (row.numbers[i], at, row.offsets[i], row.sizes[i])
        for at, row in enumerate(rows)
        for i in range(bisect.bisect_left(row.numbers, placed))
    )
    if placed < read:
        held.append((placed, _NO_ROW, offset, left))
    offsets = [[i, offset] for i, (_, _, offset, _) in enumerate(held) if offset]
    lengths = [offset + size for _, _, offset, size in held]
    return Holding(read, [piece[0] for piece in held], [[piece[1] for piece in held], offsets, lengths])
