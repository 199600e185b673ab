"""`bucket`: batches sequences with others of about the same length."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.data import batches
from pipeline.data.batches import Batching, TokenPadding
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.options import Size
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.stages.sequences import (
    Array,
    Dropped,
    GatheredOutput,
    Gatherer,
    HeldItems,
    SequenceStage,
    TooLong,
)
from pipeline.stages.window import Holding, Window

_WINDOW_IN_BATCHES = 64


@register
class Bucket(SequenceStage, kind="bucket"):
    """Batch sequences of about the same length together, so that there is one shape for each of `lengths`.

    It takes the place of `batch`. Each sequence is padded on its first axis, and a new field `FIELD_length`
    gives its real length. Other fields are stacked as by `batch`.

    Args:
        lengths: The lengths to pad to, in rising order. An item takes the shortest that holds it.
        size: The number of items in a batch, or a list with one number for each length.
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

    lengths: Sequence[Size]
    size: Size | Sequence[Size]
    _: KW_ONLY
    too_long: Literal["error", "truncate", "drop"] = "error"
    last: Literal["pad", "keep", "drop"] = "pad"
    mask_field: str = "valid"

    def validate(self) -> None:
        super().validate()
        if not self.lengths or any(a >= b for a, b in itertools.pairwise(self.lengths)):
            raise self.refuse(
                f"lengths must rise, such as [32, 64, 128], not {list(self.lengths)}", "lengths"
            )
        if len(self.sizes()) != len(self.lengths):
            message = f"size must be one number, or one for each of the {len(self.lengths)} lengths"
            raise self.refuse(message, "size")
        if self.window is not None and self.window < max(self.sizes()):
            raise self.refuse(
                f"window must be at least {max(self.sizes())}, or no batch could fill", "window"
            )

    def sizes(self) -> Sequence[int]:
        return [self.size] * len(self.lengths) if isinstance(self.size, int) else self.size

    def batching(self, upstream: Batching | None) -> Batching:
        if upstream is not None:
            raise self.refuse("its input is already in batches; bucket takes the place of batch")
        sizes = set(self.sizes())
        return Batching(
            min(sizes) if len(sizes) == 1 else None,
            self.mask_field if self.last == "pad" else None,
            len(self.lengths),
            padded_to=tuple(sorted(sizes)),
        )

    def token_padding(self) -> TokenPadding:
        return TokenPadding()

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        return _Buckets(self, Window(chunks, state, context), context).run()


class _Waiting(NamedTuple):
    """The items in one bucket, until they fill a batch."""

    numbers: list[int]
    sequences: list[dict[str, Array]]
    items: list[Mapping[str, Any]]


class _Buckets(Gatherer):
    """One run of `bucket`."""

    def __init__(self, stage: Bucket, window: Window, context: Context) -> None:
        super().__init__(stage, window, context)
        self._stage = stage
        self._sizes = stage.sizes()
        self._nullable = context.schema().nullable
        self._patience = stage.window or _WINDOW_IN_BATCHES * sum(self._sizes)
        # A bucket enters with its first item and leaves with its batch, so the oldest is always first.
        self._waiting: dict[int, _Waiting] = {}

    def snapshot(self) -> HeldItems:
        read = self.read
        held = [*itertools.chain(*[bucket.numbers for bucket in self._waiting.values()])]
        return HeldItems(read, held[0] if held else read, lambda: Holding(read, held))

    def restore(self, items: list[tuple[int, Any]]) -> None:
        for number, item in items:
            self._place(number, item)

    def add(self, number: int, item: Any) -> Iterator[GatheredOutput | Dropped]:
        index = self._place(number, item)
        if len(self._waiting[index].numbers) >= self._sizes[index]:
            yield self._batch(index)
        yield from self.settle()

    def drain(self) -> Iterator[GatheredOutput | Dropped]:
        if self._stage.last != "drop":
            yield from map(self._batch, list(self._waiting))
        elif not self.context.stopping:
            # What is dropped stays held, so a run that resumes with more epochs still gets it.
            for bucket in self._waiting.values():
                yield Dropped(bucket.numbers, 'the last batch was short, and last="drop"', held=True)

    def settle(self) -> Iterator[GatheredOutput | Dropped]:
        while self._waiting:
            index = next(iter(self._waiting))
            if self.read - self._waiting[index].numbers[0] < self._patience:
                return
            if self._stage.last != "drop":
                yield self._batch(index)
                continue
            reason = (
                f"items for length {self._stage.lengths[index]} are too rare to fill a batch within "
                f'window={self._patience} inputs, and last="drop" drops them'
            )
            self.context.warn(f'{reason}; raise window, or use last="pad"')
            yield Dropped(self._waiting.pop(index).numbers, reason)

    def _place(self, number: int, item: Any) -> int:
        stage = self._stage
        sequences, item = stage.sequences(item)
        index = bisect.bisect_left(stage.lengths, max(map(len, sequences.values())))
        if index == len(stage.lengths):
            index, longest = index - 1, stage.lengths[-1]
            name = max(sequences, key=lambda name: len(sequences[name]))
            fault = f'field "{name}" is {len(sequences[name])} long, but the longest bucket is {longest}'
            if stage.too_long == "drop":
                raise TooLong(fault)
            if stage.too_long == "error":
                raise DataError(
                    f'{fault}; add a length, set too_long to "truncate" or "drop", '
                    "or name the sequences in fields"
                )
            sequences = {name: array[:longest].copy() for name, array in sequences.items()}
            item = {**item, **sequences}
        bucket = self._waiting.get(index)
        if bucket is None:
            self._check_names(sequences, item)
            bucket = self._waiting[index] = _Waiting([], [], [])
        elif sequences.keys() != bucket.sequences[0].keys():
            other = self.window.key(bucket.numbers[0])
            raise DataError(
                f"its sequences are {list(sequences)}, but {list(bucket.sequences[0])} in {other}"
            )
        bucket.numbers.append(number)
        bucket.sequences.append(sequences)
        bucket.items.append(item)
        return index

    def _check_names(self, sequences: Mapping[str, Array], item: Mapping[str, Any]) -> None:
        self.check_pad_names(sequences)
        if self._stage.last == "pad" and self._stage.mask_field in item:
            raise DataError(f'the item already has a field "{self._stage.mask_field}"; set mask_field')
        for name in sequences:
            if f"{name}_length" in item:
                raise DataError(f'the item already has a field "{name}_length", which bucket adds; rename it')

    def _batch(self, index: int) -> GatheredOutput:
        numbers, sequences, items = self._waiting.pop(index)
        stage = self._stage
        names = sequences[0].keys()
        count = len(numbers)
        batch: dict[str, Any] = dict.fromkeys(items[0])
        if self._nullable or any(len(item) > len(names) for item in items):
            others = [{name: value for name, value in item.items() if name not in names} for item in items]
            batch.update(batches.stack(others, self.window.keys(np.array(numbers)), self._nullable))
        for name in names:
            arrays = [found[name] for found in sequences]
            batch[name] = padded = self.blank(name, sequences, numbers, (count, stage.lengths[index]))
            lengths = list(map(len, arrays))
            for row, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
                if length:
                    padded[row, :length] = array
            batch[f"{name}_length"] = np.array(lengths, np.int32)
        if stage.last == "pad":
            size = self._sizes[index]
            batch = {**batches.pad(batch, size), stage.mask_field: np.arange(size) < count}
        return GatheredOutput(batch, numbers)
