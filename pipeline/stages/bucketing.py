"""`bucket`: batches sequences with others of about the same length."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from pipeline.data import batches
from pipeline.data.batches import Batching, TokenPadding
from pipeline.data.chunk import Chunk
from pipeline.data.columns import rows_of
from pipeline.data.keys import BatchKeys
from pipeline.definition.context import Context
from pipeline.definition.options import Role, Size
from pipeline.errors import DataError, did_you_mean
from pipeline.registry import register
from pipeline.stages.gathering import Gatherer, HeldItems
from pipeline.stages.sequences import Array, SequenceStage, TokenColumns
from pipeline.stages.window import Holding, Window
from runners import size_of

_WINDOW_IN_BATCHES = 64


@register
class Bucket(SequenceStage, kind="bucket"):
    """Batch sequences of about the same length together, so that there is one shape for each of `lengths`.

    It takes the place of `batch`. Each sequence is padded along `axis`, and a new field `FIELD_length` gives
    its real length. Other fields are stacked as by `batch`.

    Args:
        lengths: The lengths to pad to, in rising order. An item takes the shortest that holds it. A mapping
            names the sequences and gives each its own, as in `{"audio": [16000, 64000], "text": [32, 128]}`,
            or one number for all buckets. An item then takes the first bucket that holds all its sequences.
        size: The number of items in a batch, or a list with one number for each length.
        axis: The axis of an item's array to pad, where -1 is the last. A mapping gives it by field.
        too_long: What becomes of an item beyond the last length. "error" fails the run, "truncate" cuts
            the item, and "drop" sets it aside as a bad record, whatever their number.
        last: What becomes of a part-filled batch. "pad" repeats its last row and adds `mask_field` to every
            batch, "keep" leaves it short, and "drop" drops it.
        mask_field: With `last="pad"`, the name of the boolean field that is true for the real rows.
        window: A batch leaves part-filled once its oldest item has waited for this many inputs. By default,
            64 times the sum of the sizes.

    Example:
        Pipeline([[1, 2], [3, 4, 5], [6]]).bucket([2, 4], size=2)
    """

    lengths: Sequence[Size] | Mapping[str, Size | Sequence[Size]]
    size: Annotated[Size | Sequence[Size], Role.CHANGEABLE]
    _: KW_ONLY
    axis: int | Mapping[str, int] = 0
    too_long: Literal["error", "truncate", "drop"] = "error"
    last: Literal["pad", "keep", "drop"] = "pad"
    mask_field: str = "valid"

    def validate(self) -> None:
        super().validate()
        if isinstance(self.lengths, Mapping):
            self._check_lengths_by_field(self.lengths)
        elif not self.lengths or any(a >= b for a, b in itertools.pairwise(self.lengths)):
            raise self.refuse(
                f"lengths must rise, such as [32, 64, 128], not {list(self.lengths)}", "lengths"
            )
        if len(self.sizes()) != self.count():
            message = f"size must be one number, or one for each of the {self.count()} lengths"
            raise self.refuse(message, "size")
        if self.window is not None and self.window < max(self.sizes()):
            raise self.refuse(
                f"window must be at least {max(self.sizes())}, or no batch could fill", "window"
            )

    def _check_lengths_by_field(self, lengths: Mapping[str, int | Sequence[int]]) -> None:
        rows = [self.lengths_of(name) for name in lengths]
        if not rows or not self.count() or any(len(row) != self.count() for row in rows):
            message = "lengths must give each field one number, or a list with one for each bucket"
            raise self.refuse(message, "lengths")
        for a, b in itertools.pairwise(zip(*rows, strict=True)):
            if a == b or any(map(operator.gt, a, b)):
                message = f"lengths must rise from each bucket to the next, but {list(a)} is before {list(b)}"
                raise self.refuse(message, "lengths")
        if (fields := super().named_fields()) is not None and set(fields) != lengths.keys():
            raise self.refuse("lengths names the sequences already, so leave out fields", "fields")

    def count(self) -> int:
        """The number of buckets."""
        if not isinstance(self.lengths, Mapping):
            return len(self.lengths)
        return max([len(row) for row in self.lengths.values() if not isinstance(row, int)], default=1)

    def lengths_of(self, name: str) -> Sequence[int]:
        """The length of a field in each bucket."""
        row = self.lengths[name] if isinstance(self.lengths, Mapping) else self.lengths
        return [row] * self.count() if isinstance(row, int) else row

    def named_fields(self) -> Collection[str] | None:
        return self.lengths if isinstance(self.lengths, Mapping) else super().named_fields()

    def sequence_axes(self) -> int | Mapping[str, int]:
        return self.axis

    def sizes(self) -> Sequence[int]:
        return [self.size] * self.count() if isinstance(self.size, int) else self.size

    def batching(self, upstream: Batching | None) -> Batching:
        if upstream is not None:
            raise self.refuse("its input is already in batches; bucket takes the place of batch")
        sizes = set(self.sizes())
        return Batching(
            min(sizes) if len(sizes) == 1 else None,
            self.mask_field if self.last == "pad" else None,
            self.count(),
            padded_to=tuple(sorted(sizes)),
        )

    def token_padding(self) -> TokenPadding:
        return TokenPadding(axes=self.axis)

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        return _Buckets(self, Window(chunks, state, context), context).run()


class _Waiting(NamedTuple):
    """The items in one bucket, until they fill a batch, and the names that the first of them has."""

    fields: Sequence[str]
    sequences: list[str]
    numbers: list[int]
    others: list[dict[str, Any]]


class _PaddedBatch(NamedTuple):
    arrays: dict[str, Any]
    numbers: list[int]


class _Buckets(Gatherer[_PaddedBatch]):
    """One run of `bucket`."""

    def __init__(self, stage: Bucket, window: Window, context: Context) -> None:
        super().__init__(stage, window, context)
        self._stage = stage
        self._sizes = stage.sizes()
        self._lengths_of = functools.cache(stage.lengths_of)
        self._nullable = context.schema().nullable
        self._patience = stage.window or _WINDOW_IN_BATCHES * sum(self._sizes)
        # A bucket enters with its first item and leaves with its batch, so the oldest is always first.
        self._waiting: dict[int, _Waiting] = {}

    def snapshot(self) -> HeldItems:
        read = self.read
        held = [*itertools.chain(*[bucket.numbers for bucket in self._waiting.values()])]
        return HeldItems(read, held[0] if held else read, lambda: Holding(read, held))

    def restore(self, numbers: list[int], items: TokenColumns) -> None:
        names = list(items.arrays)
        for number, index, others in self._take_up(numbers, items):
            if index == len(self._sizes):
                if self._stage.too_long == "drop":
                    raise DataError(self._fault(number, names))
                index = self._shorten(number, names)
            bucket = self._bucket(index, items.fields, names)
            bucket.numbers.append(number)
            bucket.others.append(others)

    def add(self, items: TokenColumns) -> Iterator[Chunk]:
        names, waiting, sizes = list(items.arrays), self._waiting, self._sizes
        # No bucket has waited too long before this input.
        due = 0
        for number, index, others in self._take_up(range(self.read, self.read + len(items.others)), items):
            if index == len(sizes):
                if self._stage.too_long == "drop":
                    fault = self._fault(number, names)
                    self._take([number], names)
                    yield from self.set_aside(fault)
                    continue
                index = self._shorten(number, names)
            bucket = waiting.get(index)
            if bucket is None or bucket.sequences != names:
                bucket = self._bucket(index, items.fields, names)
            bucket.numbers.append(number)
            bucket.others.append(others)
            self.read = number + 1
            if len(bucket.numbers) >= sizes[index]:
                yield from self._finish(index)
            if number >= due:
                yield from self.settle()
                due = min([each.numbers[0] for each in waiting.values()], default=number) + self._patience - 1

    def drain(self) -> Iterator[Chunk]:
        if self._stage.last != "drop":
            for index in list(self._waiting):
                yield from self._finish(index)
        elif not self.context.stopping:
            # What is dropped stays held, so a run that resumes with more epochs still gets it.
            for bucket in self._waiting.values():
                keys = self.window.keys(np.array(bucket.numbers))
                self.context.drop(keys, 'the last batch was short, and last="drop"', held=True)

    def resume(self) -> Iterator[Chunk]:
        # The batches may be smaller than they were, or an edited stage may have given other lengths.
        for index in list(self._waiting):
            while index in self._waiting and len(self._waiting[index].numbers) >= self._sizes[index]:
                yield from self._finish(index)
        yield from self.settle()

    def settle(self) -> Iterator[Chunk]:
        while self._waiting:
            index = next(iter(self._waiting))
            if self.read - self._waiting[index].numbers[0] < self._patience:
                return
            if self._stage.last != "drop":
                yield from self._finish(index)
                continue
            longest = max(self._lengths_of(name)[index] for name in self._waiting[index].sequences)
            reason = (
                f"items for length {longest} are too rare to fill a batch within "
                f'window={self._patience} inputs, and last="drop" drops them'
            )
            self.context.warn(f'{reason}; raise window, or use last="pad"')
            bucket = self._waiting.pop(index)
            self._take(bucket.numbers, bucket.sequences)
            yield from self.flush()
            self.context.drop(self.window.keys(np.array(bucket.numbers)), reason)

    def assemble(self, outputs: list[_PaddedBatch], after: Callable[[int], HeldItems]) -> Iterator[Chunk]:
        bounds = np.cumsum([0, *(len(batch.numbers) for batch in outputs)])
        members = np.fromiter(itertools.chain(*[batch.numbers for batch in outputs]), np.int64)
        keys = BatchKeys(self.window.keys(members), bounds[:-1], bounds[1:])
        yield self.chunk([batch.arrays for batch in outputs], keys, after)

    def _take_up(
        self, numbers: Sequence[int], items: TokenColumns
    ) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Hold `items`, and return each one's number, the index of its length, and its other fields."""
        self.hold(numbers, items)
        first, *rest = [
            map(bisect.bisect_left, itertools.repeat(self._lengths_of(name)), lengths)
            for name, lengths in items.lengths.items()
        ]
        indexes = map(max, first, *rest) if rest else first
        alone = len(items.fields) == len(items.arrays)
        return zip(numbers, indexes, [{}] * len(numbers) if alone else rows_of(items.others), strict=True)

    def _take(self, numbers: list[int], names: list[str]) -> dict[str, list[Array]]:
        return {name: list(map(self.held[name].pop, numbers)) for name in names}

    def _fault(self, number: int, names: list[str]) -> str:
        lengths = {name: len(self.held[name][number]) for name in names}
        name = max(names, key=lambda name: lengths[name] - self._lengths_of(name)[-1])
        return (
            f'field "{name}" is {lengths[name]} long, but the longest bucket is {self._lengths_of(name)[-1]}'
        )

    def _shorten(self, number: int, names: list[str]) -> int:
        """Cut an item that is beyond the last length and return its bucket's index, or raise `DataError`."""
        if self._stage.too_long == "error":
            raise DataError(
                f'{self._fault(number, names)}; add a length, set too_long to "truncate" or "drop", '
                "or name the sequences in fields"
            )
        for name in names:
            self.held[name][number] = self.held[name][number][: self._lengths_of(name)[-1]]
        return max(bisect.bisect_left(self._lengths_of(name), len(self.held[name][number])) for name in names)

    def _bucket(self, index: int, fields: Sequence[str], names: list[str]) -> _Waiting:
        """Find or begin the bucket at `index`, for an item with these fields and these sequences."""
        bucket = self._waiting.get(index)
        if bucket is None:
            self._check_names(fields, names)
            bucket = self._waiting[index] = _Waiting(fields, names, [], [])
        elif set(names) != set(bucket.sequences):
            other = self.window.key(bucket.numbers[0])
            raise DataError(f"its sequences are {names}, but {bucket.sequences} in {other}")
        return bucket

    def _check_names(self, fields: Sequence[str], names: list[str]) -> None:
        self.check_pad_names(names)
        if isinstance(self._stage.axis, Mapping):
            for name in self._stage.axis.keys() - set(names):
                hint = did_you_mean(name, map(str, names))
                raise DataError(f'axis names "{name}", which is not a sequence of this item; {hint}')
        if self._stage.last == "pad" and self._stage.mask_field in fields:
            raise DataError(f'the item already has a field "{self._stage.mask_field}"; set mask_field')
        for name in names:
            if f"{name}_length" in fields:
                raise DataError(f'the item already has a field "{name}_length", which bucket adds; rename it')

    def _pop_batch(self, index: int) -> _Waiting:
        """Take the oldest items of a bucket, as many as a batch holds."""
        bucket, size = self._waiting.pop(index), self._sizes[index]
        if len(bucket.numbers) <= size:
            return bucket
        rest = bucket._replace(numbers=bucket.numbers[size:], others=bucket.others[size:])
        waiting = sorted([*self._waiting.items(), (index, rest)], key=lambda entry: entry[1].numbers[0])
        self._waiting = dict(waiting)
        return bucket._replace(numbers=bucket.numbers[:size], others=bucket.others[:size])

    def _finish(self, index: int) -> Iterator[Chunk]:
        fields, names, numbers, others = self._pop_batch(index)
        stage = self._stage
        count, size = len(numbers), self._sizes[index]
        batch: dict[str, Any] = dict.fromkeys(fields)
        if self._nullable or any(others):
            batch.update(batches.stack(others, self.window.keys(np.array(numbers)), self._nullable))
        sequences = self._take(numbers, names)
        for name, arrays in sequences.items():
            batch[name] = padded = self.blank(
                name, sequences, numbers, (count, self._lengths_of(name)[index])
            )
            if axis := self._axis_of(name) % (padded.ndim - 1):
                padded = np.moveaxis(padded, 1 + axis, 1)
            lengths = list(map(len, arrays))
            for row, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
                if length:
                    padded[row, :length] = array
            batch[f"{name}_length"] = np.array(lengths, np.int32)
        if stage.last == "pad":
            batch = batches.pad(batch, size) if count < size else batch
            batch[stage.mask_field] = np.arange(size) < count
        return self.emit(_PaddedBatch(batch, numbers), size_of(batch))
