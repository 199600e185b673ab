"""The run of a `bucket` or a `pack`, which holds sequences back, pads them, and tracks the position."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from pipeline.data import buffers, exact
from pipeline.data.chunk import Chunk
from pipeline.data.columns import Data
from pipeline.data.keys import NO_KEYS, Keys
from pipeline.definition.context import Context
from pipeline.errors import DataError, did_you_mean
from pipeline.stages.sequences import Array, SequenceStage, TokenColumns
from pipeline.stages.window import Holding, Window

Output = TypeVar("Output")

CHUNK_BYTES = 4 << 20
# After this many inputs without an output, an empty chunk moves the position on and lets the window shrink.
_QUIET_INPUTS = 1024
_NOT_TOKENS = re.compile("mask|weight|position|segment|type_id", re.IGNORECASE)
_TOKENS = re.compile("(token|(^|_)id|input|label|target|source|src|tgt)s?$", re.IGNORECASE)


class TooLong(DataError):
    """Raised for an input that is too long for any row or bucket, and is to be skipped as a bad record."""


class HeldItems(NamedTuple):
    """What a `Gatherer` held at one moment. `holding` is called only if a position is asked for."""

    read: int
    oldest: int
    holding: Callable[[], Holding]


class Gatherer(Generic[Output]):
    """One run of a `SequenceStage`: the loop that feeds it items, and the chunks and positions of its output.

    A subclass decides from the lengths alone which inputs go together, and calls `emit` when `snapshot` is up
    to date. The sequences wait in `held`, by field and by the input's number, until they are copied out.
    """

    def __init__(self, stage: SequenceStage, window: Window, context: Context) -> None:
        self.window = window
        self.context = context
        self.chunk_bytes = int(CHUNK_BYTES / context.local_lanes**0.5)
        """Every lane holds a chunk, but a chunk of a lane's exact share would cost too much time."""
        self.read = 0
        self.held: dict[str, dict[int, Array]] = collections.defaultdict(dict)
        self._sequences = stage.sequences
        self._axis_of = functools.cache(stage.axis_of)
        self._pad_value = stage.pad_value
        self._checked_fills: set[tuple[str, np.dtype[Any]]] = set()
        self._outputs: list[Output] = []
        self._snapshots: list[HeldItems] = []
        self._bytes = self._sent = 0
        # The inputs from this number on all have these forms.
        self._alike_from = 0
        self._forms: list[Any] | None = None
        # What was held at the end of the last chunk.
        self._last: HeldItems

    def restore(self, numbers: list[int], items: TokenColumns) -> None:
        """Take back some of the items that were held at the position being resumed, oldest first."""
        raise NotImplementedError

    def resume(self) -> Iterator[Chunk]:
        """Emit the outputs that are due once all the held items have been taken back."""
        return self.settle()

    def settle(self) -> Iterator[Chunk]:
        """Emit the outputs that are due before the next input is added."""
        raise NotImplementedError

    def add(self, items: TokenColumns) -> Iterator[Chunk]:
        """Add the next inputs, and count each in `read`.

        A `DataError` without a key is about the first input that has not been counted.
        """
        raise NotImplementedError

    def drain(self) -> Iterator[Chunk]:
        """Emit the outputs that remain at the end of the input."""
        raise NotImplementedError

    def snapshot(self) -> HeldItems:
        """Return a record of the inputs that are held now."""
        raise NotImplementedError

    def assemble(self, outputs: list[Output], after: Callable[[int], HeldItems]) -> Iterator[Chunk]:
        """Turn emitted outputs into chunks, with `chunk`. `after(i)` is what was held after output `i`."""
        raise NotImplementedError

    def run(self) -> Generator[Chunk]:
        window = self.window
        for held, numbers in window.refill():
            left = numbers.tolist()
            for items in self._sequences(held):
                self.restore(left[: len(items.others)], items)
                del left[: len(items.others)]
            self._own(numbers.tolist())
        self.read = window.read
        self._last = self.snapshot()
        yield from self._collect(self.resume())
        while (data := window.peek()) is not None:
            window.advance(len(data))
            yield from self._collect(self._add_all(data))
            self._own(range(self.read - len(data), self.read))
        self.chunk_bytes = CHUNK_BYTES // self.context.local_lanes  # All lanes drain at about the same time.
        yield from self._collect(self.drain())
        yield from window.finish(self.snapshot().holding())

    def hold(self, numbers: Sequence[int], items: TokenColumns) -> None:
        if items.forms is None or items.forms != self._forms:
            self._alike_from = numbers[0] if items.forms else numbers[-1] + 1
            self._forms = items.forms
        for name, arrays in items.arrays.items():
            self.held[name].update(zip(numbers, arrays, strict=True))

    def are_alike(self, numbers: Sequence[int]) -> bool:
        """Whether these inputs are known to have the same `TokenColumns.forms`."""
        return not self._alike_from or min(numbers) >= self._alike_from

    def emit(self, output: Output, nbytes: int) -> Iterator[Chunk]:
        """Add an output to the next chunk, and return that chunk if it is now full."""
        self._outputs.append(output)
        self._snapshots.append(self.snapshot())
        self._bytes += nbytes
        full = self._bytes >= self.chunk_bytes and not self.rest_of_batch(len(self._outputs))
        return self.flush() if full else iter(())

    def rest_of_batch(self, count: int) -> int:
        """How many outputs a later `batch` will lack after `count` more. One that spans chunks is copied."""
        return -(self._sent + count) % (self.context.batch_rows or 1)

    def flush(self) -> Iterator[Chunk]:
        """Yield what has been emitted. Call it before losing an input, which the next chunk will record."""
        outputs, snapshots = self._outputs, self._snapshots
        if outputs:
            self._outputs, self._snapshots, self._bytes = [], [], 0
            yield from self.assemble(outputs, snapshots.__getitem__)

    def chunk(self, data: Data, keys: Keys, after: Callable[[int], HeldItems], first: int = 0) -> Chunk:
        """The next chunk of the output. `after(first + i)` is what was held after its item `i`."""
        self._sent += len(data)
        before = self._last
        self._last = after(first + len(data) - 1) if len(data) else before
        marks = self.window.marks(lambda i: (after(first + i - 1) if i else before).holding())
        self.window.forget(self._last.oldest)
        return Chunk(data, keys, marks)

    def set_aside(self, fault: str) -> Iterator[Chunk]:
        """Count the next input as read, and as a bad record."""
        yield from self.flush()
        self.read += 1
        self.context.set_aside(TooLong(fault, key=self.window.key(self.read - 1)))
        yield from self.settle()

    def blank(
        self, name: str, fields: Mapping[str, list[Array]], members: Sequence[int], shape: tuple[int, ...]
    ) -> Array:
        """Return an array full of the pad value, for the arrays `fields[name]` to be copied into.

        Its shape is theirs, with `shape` in place of the first axis. `members` are their inputs' numbers.
        The last of `shape` is the length, which goes where the items had the axis of their sequences.
        """
        arrays = fields[name]
        at = next((i for i, array in enumerate(arrays) if len(array)), 0)
        first, first_number = arrays[at], members[at]
        alike = self.are_alike(members)
        dtype = first.dtype if alike else self._common_dtype(name, arrays, members, at)
        fill = self._fill(name, fields, first_number)
        if (name, dtype) not in self._checked_fills:
            if not _fits(fill, dtype):
                message = f'pad_value {fill} does not fit field "{name}", which is {dtype}'
                raise DataError(message, key=self.window.key(first_number))
            self._checked_fills.add((name, dtype))
        whole_shape = (*shape, *first.shape[1:])
        if self._axis_of(name):
            whole_shape = (*shape[:-1], *self._as_given(name, whole_shape[len(shape) - 1 :]))
        padding = buffers.empty(whole_shape, dtype)
        np.copyto(padding, np.full((), fill, dtype))
        if not alike and dtype == np.float64 and any(type(array) is exact.NanFilled for array in arrays):
            whole = exact.joined_dtype(
                [getattr(array, "original", array.dtype) for array in arrays if len(array)]
            )
            if whole is not None and whole.kind in "biu":
                return exact.NanFilled.of(padding, whole)
        return padding

    def _as_given(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The `shape` of a held array of field `name`, with its first axis back where the item had it."""
        after = self._axis_of(name) % len(shape) + 1
        return *shape[1:after], shape[0], *shape[after:]

    def _common_dtype(self, name: str, arrays: list[Array], members: Sequence[int], at: int) -> np.dtype[Any]:
        """The dtype for all of `arrays`. Raises `DataError` if there is none, or if their shapes differ."""
        first = arrays[at]
        filled = [(array, number) for array, number in zip(arrays, members, strict=True) if len(array)]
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
                axis = f"axis {self._axis_of(name)}" if self._axis_of(name) else "the first axis"
                raise DataError(
                    f'field "{name}" is {self._as_given(name, array.shape)} in {key} but '
                    f"{self._as_given(name, first.shape)} in {self.window.key(members[at])}; only {axis} may "
                    "differ",
                    key=key,
                )
        return dtype

    def _fill(self, name: str, fields: Mapping[str, list[Array]], number: int) -> float:
        """Return the value to pad field `name` with.

        A single `pad_value` applies only to tokens, since in a mask or a weight it would count as data.
        """
        value = self._pad_value
        if isinstance(value, Mapping):
            return value.get(name, 0)
        if not value or len(fields) == 1:
            return value
        names = [field for field in fields if not _NOT_TOKENS.search(str(field))]
        kinds = {field: max(fields[field], key=len).dtype.kind for field in names}
        whole = [field for field in names if kinds[field] in "iu"]
        if value > 0 and len(whole) > 1 and not all(_TOKENS.search(str(field)) for field in whole):
            raise DataError(
                f"pad_value {value} may be a token id, and any of the fields {whole} may be a mask or a "
                f'weight; name the fields that it is for, as in pad_value={{"{whole[0]}": {value}}}',
                key=self.window.key(number),
            )
        return value if name in (whole or [field for field in names if kinds[field] != "b"]) else 0

    def check_pad_names(self, sequences: Collection[str]) -> None:
        if isinstance(self._pad_value, Mapping):
            for name in self._pad_value.keys() - set(sequences):
                hint = did_you_mean(name, map(str, sequences))
                raise DataError(f'pad_value names "{name}", which is not a sequence of this item; {hint}')

    def _add_all(self, data: Data) -> Iterator[Chunk]:
        try:
            for items in self._sequences(data):
                yield from self.add(items)
        except DataError as error:
            error.key = error.key or self.window.key(self.read)
            raise

    def _own(self, numbers: Sequence[int]) -> None:
        """Copy those of these inputs that are still held, and are views which keep a larger array alive."""
        for arrays in self.held.values():
            for number in arrays.keys() & numbers:
                if arrays[number].base is not None:
                    arrays[number] = arrays[number].copy()

    def _collect(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        before = self._last
        try:
            yield from chunks
        except DataError:
            yield from self.flush()
            raise
        yield from self.flush()
        if self._last is before and self.read - before.read >= _QUIET_INPUTS:
            self._last = self.snapshot()
            yield self.chunk([], NO_KEYS, lambda _: before)


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    if dtype.kind not in "biu":
        return dtype.kind != "f" or not np.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= value <= high and value == int(value)
