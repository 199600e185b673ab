"""The base classes of `bucket` and `pack` find an item's sequences, pad them, and track the position."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import exact
from pipeline.data.chunk import Chunk
from pipeline.data.columns import rows_of
from pipeline.data.keys import BatchKeys, ChildKeys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Stage
from pipeline.definition.options import Size
from pipeline.errors import DataError, did_you_mean
from pipeline.stages.window import Holding, Window
from runners import size_of

Array = np.ndarray[Any, Any]

BARE_FIELD = "tokens"
_CHUNK_BYTES = 4 << 20
# After this many inputs without an output, an empty chunk moves the position on and lets the window shrink.
_QUIET_INPUTS = 1024
_NOT_TOKENS = re.compile("mask|weight|position|segment|type_id", re.IGNORECASE)
_TOKENS = re.compile("(token|(^|_)id|input|label|target|source|src|tgt)s?$", re.IGNORECASE)


class SequenceStage(Stage):
    """A stage that gathers sequences of different lengths into arrays of a fixed shape.

    Args:
        fields: The fields that hold the sequences. By default, every list or array of numbers. An item that
            is itself a sequence is read as `{"tokens": item}`.
        pad_value: What to pad with: a mapping by field, such as `{"labels": -100}`, or one number. One number
            is used for the tokens only, and masks, weights and positions beside them get 0.
    """

    _: KW_ONLY
    fields: str | Sequence[str] | None = None
    pad_value: int | float | Mapping[str, int | float] = 0
    window: Size | None = None

    def validate(self) -> None:
        if self.fields is not None and not self.fields:
            raise self.refuse("fields must name at least one field", "fields")

    def sequences(self, item: Any) -> tuple[dict[str, Array], Mapping[str, Any]]:
        """The item's sequences by name, and the whole item as a dict."""
        if type(item) is not dict and not isinstance(item, Mapping):
            if _as_sequence(item) is None:
                raise DataError(f"the item must be a dict or a sequence of numbers, but {_describe(item)}")
            item = {BARE_FIELD: item}
        if self.fields is None:
            found = {
                name: array for name, value in item.items() if (array := _as_sequence(value)) is not None
            }
            if not found:
                raise DataError(f"none of the fields {list(item)} is a list or an array of numbers")
            return found, item
        found = {}
        for name in [self.fields] if isinstance(self.fields, str) else self.fields:
            if name not in item:
                raise DataError(f'there is no field "{name}"; {did_you_mean(name, map(str, item))}')
            if (array := _as_sequence(item[name])) is None:
                raise DataError(f'field "{name}" must be a sequence of numbers, but {_describe(item[name])}')
            found[name] = array
        return found, item


def _as_sequence(value: Any) -> Array | None:
    if type(value) is not np.ndarray:
        if not isinstance(value, list) and not getattr(value, "shape", ()):
            return None
        try:
            # NumPy would make floats of an empty list.
            empty = not len(value)
            value = np.asarray(value, getattr(value, "dtype", np.int64)) if empty else exact.as_array(value)
        except ValueError:
            return None
        value = exact.filled(value)
    return value if value.ndim and value.dtype.kind not in "OUST" else None


def _describe(value: Any) -> str:
    if isinstance(value, str | bytes):
        return "it is text; turn it into tokens with a map first"
    if isinstance(value, list | np.ndarray) and np.ndim(np.asarray(value, object)):
        return "it holds something else, rows of unequal lengths, or numbers that no one dtype holds exactly"
    return "it is None" if value is None else f"it is of type {type(value).__name__}"


class GatheredOutput(NamedTuple):
    """One batch or packed row, with its inputs' numbers, and each piece's offset within its input."""

    item: Any
    members: list[int]
    offsets: list[int] | None = None


class Dropped(NamedTuple):
    """Inputs that go into no output, and why. If `held`, a resume with more epochs still gets them."""

    members: list[int]
    reason: str
    held: bool = False


class TooLong(DataError):
    """Raised for an input that is too long for any row or bucket, and is to be skipped as a bad record."""


class HeldItems(NamedTuple):
    """What a `Gatherer` held at one moment. `holding` is called only if a position is asked for."""

    read: int
    oldest: int
    holding: Callable[[], Holding]


class Gatherer:
    """One run of a `SequenceStage`: the loop that feeds it items, and the chunks and positions of its output.

    A subclass decides what to hold and what to emit. It must yield only when `snapshot` is up to date.
    """

    def __init__(self, stage: SequenceStage, window: Window, context: Context) -> None:
        self.window = window
        self.context = context
        self.read = 0
        self._pad_value = stage.pad_value
        self._checked_fills: set[tuple[str, np.dtype[Any]]] = set()
        self._outputs: list[GatheredOutput] = []
        self._snapshots: list[HeldItems] = []

    def restore(self, items: list[tuple[int, Any]]) -> None:
        """Take back the numbered items that were held at the position being resumed."""
        raise NotImplementedError

    def settle(self) -> Iterator[GatheredOutput | Dropped]:
        """Yield the outputs that are due before the next input is added."""
        raise NotImplementedError

    def add(self, number: int, item: Any) -> Iterator[GatheredOutput | Dropped]:
        """Add one input, and yield any outputs now due. A `DataError` without a key gets this input's."""
        raise NotImplementedError

    def drain(self) -> Iterator[GatheredOutput | Dropped]:
        """Yield the outputs that remain at the end of the input."""
        raise NotImplementedError

    def snapshot(self) -> HeldItems:
        """Return a record of the inputs that are held now."""
        raise NotImplementedError

    def run(self) -> Generator[Chunk]:
        window = self.window
        held = (zip(numbers.tolist(), rows_of(data), strict=True) for data, numbers in window.refill())
        self.restore([*itertools.chain.from_iterable(held)])
        self.read = window.read
        self._snapshots = [self.snapshot()]
        yield from self._collect(self.settle())
        while (data := window.peek()) is not None:
            window.advance(len(data))
            yield from self._collect(self._add_all(rows_of(data)))
        yield from self._collect(self.drain())
        yield from window.finish(self.snapshot().holding())

    def blank(
        self, name: str, items: Sequence[Mapping[str, Array]], members: Sequence[int], shape: tuple[int, ...]
    ) -> Array:
        """Return an array full of the pad value, for field `name` of `items` to be copied into.

        Its shape is that of the field, with `shape` in place of the first axis.
        """
        arrays = [item[name] for item in items]
        filled = [(array, number) for array, number in zip(arrays, members, strict=True) if len(array)]
        first, first_number = filled[0] if filled else (arrays[0], members[0])
        dtype = exact.common_dtype([array for array, _ in filled] or [first])
        if dtype is None:
            array, number = max(filled, key=lambda entry: exact.misfits(entry[0], np.float64).any())
            raise DataError(
                f'field "{name}" is {array.dtype} here, and no dtype holds its values exactly together with '
                "those of the other items; give them all one dtype",
                key=self.window.key(number),
            )
        for array, number in filled:
            if array.shape[1:] != first.shape[1:]:
                key = self.window.key(number)
                raise DataError(
                    f'field "{name}" is {array.shape} in {key} but {first.shape} in '
                    f"{self.window.key(first_number)}; only the first axis may differ",
                    key=key,
                )
        fill = self._fill(name, items, first_number)
        if (name, dtype) not in self._checked_fills:
            if not _fits(fill, dtype):
                message = f'pad_value {fill} does not fit field "{name}", which is {dtype}'
                raise DataError(message, key=self.window.key(first_number))
            self._checked_fills.add((name, dtype))
        padding = np.full((*shape, *first.shape[1:]), fill, dtype)
        if dtype == np.float64 and any(type(array) is exact.NanFilled for array in arrays):
            whole = exact.joined_dtype([getattr(array, "original", array.dtype) for array, _ in filled])
            return (
                exact.NanFilled.of(padding, whole) if whole is not None and whole.kind in "biu" else padding
            )
        return padding

    def _fill(self, name: str, items: Sequence[Mapping[str, Array]], number: int) -> float:
        """Return the value to pad field `name` with.

        A single `pad_value` applies only to tokens, since in a mask or a weight it would count as data.
        """
        value = self._pad_value
        if isinstance(value, Mapping):
            return value.get(name, 0)
        if not value or len(items[0]) == 1:
            return value
        fields = [field for field in items[0] if not _NOT_TOKENS.search(str(field))]
        kinds = {field: max((item[field] for item in items), key=len).dtype.kind for field in fields}
        whole = [field for field in fields if kinds[field] in "iu"]
        if value > 0 and len(whole) > 1 and not all(_TOKENS.search(str(field)) for field in whole):
            raise DataError(
                f"pad_value {value} may be a token id, and any of the fields {whole} may be a mask or a "
                f'weight; name the fields that it is for, as in pad_value={{"{whole[0]}": {value}}}',
                key=self.window.key(number),
            )
        return value if name in (whole or [field for field in fields if kinds[field] != "b"]) else 0

    def check_pad_names(self, sequences: Mapping[str, Array]) -> None:
        if isinstance(self._pad_value, Mapping):
            for name in self._pad_value.keys() - sequences.keys():
                hint = did_you_mean(name, map(str, sequences))
                raise DataError(f'pad_value names "{name}", which is not a sequence of this item; {hint}')

    def _add_all(self, items: list[Any]) -> Iterator[GatheredOutput | Dropped | TooLong]:
        for number, item in enumerate(items, self.read):
            self.read = number + 1
            try:
                yield from self.add(number, item)
            except DataError as error:
                error.key = error.key or self.window.key(number)
                if not isinstance(error, TooLong):
                    raise
                yield error
                yield from self.settle()

    def _collect(self, outputs: Iterator[GatheredOutput | Dropped | TooLong]) -> Iterator[Chunk]:
        room = _CHUNK_BYTES
        try:
            for output in outputs:
                if not isinstance(output, GatheredOutput):
                    # Dropped inputs are recorded in the next chunk's position, so yield the earlier outputs
                    # first.
                    if self._outputs:
                        yield self._chunk()
                    self._lose(output)
                    continue
                self._outputs.append(output)
                self._snapshots.append(self.snapshot())
                room -= size_of(output.item)
                if room <= 0:
                    room = _CHUNK_BYTES
                    yield self._chunk()
        except DataError:
            if self._outputs:
                yield self._chunk()
            raise
        if self._outputs:
            yield self._chunk()
        elif self.read - self._snapshots[0].read >= _QUIET_INPUTS:
            self._snapshots = [self.snapshot()]
            yield self._chunk()

    def _lose(self, loss: Dropped | TooLong) -> None:
        if isinstance(loss, TooLong):
            self.context.set_aside(loss)
        else:
            self.context.drop(self.window.keys(np.array(loss.members)), loss.reason, held=loss.held)

    def _chunk(self) -> Chunk:
        outputs, snapshots = self._outputs, self._snapshots
        self._outputs, self._snapshots = [], snapshots[-1:]
        sizes = np.array([len(output.members) for output in outputs], np.int64)
        keys = self.window.keys(np.fromiter(itertools.chain(*[out.members for out in outputs]), np.int64))
        if outputs and outputs[0].offsets is not None:
            offsets = itertools.chain(*[output.offsets or () for output in outputs])
            keys = ChildKeys(keys, np.fromiter(offsets, np.int64))
        stops = sizes.cumsum()
        marks = self.window.marks(lambda i: snapshots[i].holding())
        self.window.forget(snapshots[-1].oldest)
        return Chunk([output.item for output in outputs], BatchKeys(keys, stops - sizes, stops), marks)


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    if dtype.kind not in "biu":
        return dtype.kind != "f" or not np.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
