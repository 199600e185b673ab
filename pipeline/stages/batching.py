"""`batch`: stacks items into trees of arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.data import batches, columns
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Position
from pipeline.data.journal import Journal, JournalEntry
from pipeline.data.keys import BatchKeys, Keys, join_keys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Bottleneck, Lane, Stage
from pipeline.definition.options import Duration, Role, Size
from pipeline.errors import DataError
from pipeline.registry import register


@register
class Batch(Stage, kind="batch"):
    """Stack `size` items at a time into one tree of arrays.

    Items may be numbers, arrays, text, or dicts, tuples and dataclasses of those. `None` among numbers
    becomes NaN, and text goes into an object array.

    Args:
        size: The number of items in a batch. With `lanes`, it is the size of the global batch.
        last: What becomes of a part-filled batch. "keep" leaves it short and "drop" drops it. "pad" repeats
            its last row, and adds `mask_field` to every batch.
        mask_field: With `last="pad"`, the name of the boolean field that is true for the real rows.
        timeout: Also close a batch this long after its first item came.

    Example:
        Pipeline(range(10)).batch(4, last="drop")
    """

    when_slowest = Bottleneck(
        "stage", "stacking costs more than making the items, so make them smaller or select fewer fields"
    )
    keeps_fields = True
    size: Annotated[Size, Role.CHANGEABLE]
    _: KW_ONLY
    last: Literal["keep", "drop", "pad"] = "keep"
    mask_field: str = "valid"
    timeout: Duration | None = None

    def validate(self) -> None:
        if self.timeout is not None and self.last == "drop":
            raise self.refuse(
                'timeout closes part-filled batches, which last="drop" would throw away', "timeout"
            )

    def follows_timing(self) -> bool:
        return self.timeout is not None

    def batching(self, upstream: Batching | None) -> Batching:
        mask = self.mask_field if self.last == "pad" else None
        return Batching(self.size, mask, inner_mask=upstream.mask_field if upstream else None)

    def in_lane(self, lane: Lane) -> Stage:
        if not lane.makes_parts:
            return self
        if self.size % lane.total:
            lower = self.size - self.size % lane.total
            sizes = " or ".join(str(size) for size in (lower, lower + lane.total) if size)
            raise self.refuse(
                f"a batch of {self.size} does not divide among {lane.total} lanes; {sizes} would", "size"
            )
        return dataclasses.replace(self, size=self.size // lane.total)

    def batch_rows(self, downstream: int | None) -> int | None:
        return self.size if self.timeout is None else None

    def length(self, upstream: int) -> int | None:
        if self.timeout is not None:
            return None
        return upstream // self.size if self.last == "drop" else -(-upstream // self.size)

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        if self.timeout is not None:
            return self._timed(chunks, Journal(state or ()), float(self.timeout), context)
        return self._counted(chunks, context)

    def _counted(self, chunks: Iterator[Chunk], context: Context) -> Generator[Chunk]:
        held: list[Chunk] = []
        count = 0
        end = None
        nullable = context.schema().nullable
        for chunk in chunks:
            total = count + len(chunk)
            end = chunk.place(len(chunk))
            used = len(chunk) - total % self.size
            if total >= self.size:
                yield from self._full_batches(held, count, chunk.slice(0, used), nullable)
                held = []
                chunk = chunk.slice(used, len(chunk))
            elif not total:
                yield chunk
            if len(chunk):
                held.append(chunk)
            count = total % self.size
        # After a stop, the leftover items are not counted as dropped, so a resumed run gets them.
        if held and end is not None and self.last != "drop":
            yield self._one_batch(held, end, nullable)
        elif held and end is not None and not context.stopping:
            context.drop(join_keys([each.keys for each in held]), 'the last batch was short, and last="drop"')
            yield Chunk.empty(end)

    def _full_batches(
        self, held: Sequence[Chunk], count: int, chunk: Chunk, nullable: Any
    ) -> Iterator[Chunk]:
        """Stack the `count` items in `held` and all of `chunk` into batches. They must divide evenly."""
        size = self.size
        data = chunk.data
        made = []
        failure = None
        members = join_keys([*(each.keys for each in held), chunk.keys])
        plain = isinstance(data, columns.Columns) and batches.is_plain(data) and self.last != "pad"
        try:
            for start in range(-count, len(chunk), size):
                part = columns.take(data, range(max(0, start), start + size))
                if plain and start >= 0 and nullable is None:
                    made.append(part.tree)  # type: ignore[union-attr]
                else:
                    parts = [*(each.data for each in held), part] if start < 0 else [part]
                    keys = members.take(range(count + start, count + start + size))
                    made.append(self._stacked(columns.join(parts), keys, nullable))
        except DataError as error:
            failure = error
        first = (held[0] if held else chunk).place(0)
        marks = chunk.marks
        stop = len(made) * size
        keys = BatchKeys(members, range(0, stop, size), range(size, stop + size, size))
        yield Chunk(made, keys, lambda i: marks(i * size - count) if i else first())
        if failure is not None:
            raise failure

    def _one_batch(self, held: Sequence[Chunk], end: Callable[[], Position], nullable: Any) -> Chunk:
        members = join_keys([each.keys for each in held])
        first = held[0].place(0)
        batch = self._stacked(columns.join([each.data for each in held]), members, nullable)
        keys = BatchKeys(members, range(1), range(len(members), len(members) + 1))
        return Chunk([batch], keys, lambda i: end() if i else first())

    def _stacked(self, data: columns.Data, keys: Keys, nullable: Any) -> Any:
        batch = batches.stack(data, keys, nullable)
        if self.last != "pad":
            return batch
        if not isinstance(batch, dict):
            message = f'last="pad" adds the field "{self.mask_field}", so items must be dicts'
            raise DataError(f"{message}, not {type(columns.rows_of(data)[0]).__name__}", key=keys[0])
        if self.mask_field in batch:
            message = (
                f'items already have a field "{self.mask_field}"; give the mask another name with mask_field'
            )
            raise DataError(message, key=keys[0])
        return {**batches.pad(batch, self.size), self.mask_field: np.arange(self.size) < len(data)}

    def _timed(
        self, chunks: Iterator[Chunk], journal: Journal, timeout: float, context: Context
    ) -> Generator[Chunk]:
        """Yield batches that end when they are full, or after `timeout`.

        A position stores the sizes of the batches made after it, so that a resume makes the same ones.
        """
        held: list[Chunk] = []
        count, deadline = 0, 0.0
        nullable = context.schema().nullable

        def close() -> Chunk:
            nonlocal held, count
            entries = [journal.last, journal.record(count)]
            batch = self._one_batch(held, held[-1].place(len(held[-1])), nullable)
            held = []
            count = 0
            return batch.with_state(context.name, _sizes_since(journal, entries))

        with contextlib.closing(context.feed(chunks)) as feed:
            while True:
                try:
                    chunk = feed.get(
                        max(0, deadline - time.monotonic()) if held and not journal.owed else None
                    )
                except TimeoutError:
                    yield close()
                    continue
                if chunk is None:
                    break
                if not held and not len(chunk):
                    yield chunk.with_state(context.name, _sizes_since(journal, [journal.last]))
                while len(chunk):
                    wanted = min(journal.owed[0] if journal.owed else self.size, self.size) - count
                    deadline = deadline if held else time.monotonic() + timeout
                    held.append(chunk.slice(0, wanted))
                    count += len(held[-1])
                    chunk = chunk.slice(len(held[-1]), len(chunk))
                    if len(held[-1]) == wanted:
                        yield close()
            if held:
                yield close()


def _sizes_since(journal: Journal, entries: Sequence[JournalEntry]) -> Callable[[int], list[int]]:
    return lambda i: journal.since(entries[i])
