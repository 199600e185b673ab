"""Joins the lanes' parts of each batch, in the order of the lanes.

Lanes end at different steps. The batches then go on until all have ended: they get shorter, or with
`last="pad"` keep each lane's rows in place. With `last="drop"` they end at the first that a lane cannot fill.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.data import batches, columns, trees
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.columns import Columns, Unfetched
from pipeline.data.keys import BatchKeys, Keys, join_keys
from pipeline.data.position import having_dropped
from pipeline.engine.context import NodeContext
from pipeline.engine.lanes.cursor import (
    LaneCursor,
    LanePart,
    as_ended,
    host_marks,
    rounds_to_join,
    standing_at,
)
from pipeline.engine.lanes.items import interleave
from pipeline.errors import DataError, StageError
from pipeline.sources.indexed import BLOCK_BYTES, BLOCK_ITEMS
from pipeline.stages.batching import Batch
from runners import size_of


class BatchJoiner:
    """Joins the batches that the lanes have made. `batching` describes those of one lane.

    If it `drops`, every joined batch is full.
    """

    def __init__(
        self, cursors: Sequence[LaneCursor], context: NodeContext, batching: Batching, drops: bool
    ) -> None:
        self._cursors = cursors
        self._context = context
        self._batching = batching
        self._drops = drops

    def run(self) -> Generator[Chunk]:
        cursors, share = self._cursors, self._cursors[0].share
        while True:
            for cursor in cursors:
                cursor.fill()
            going = [cursor for cursor in cursors if cursor.ready]
            if not going or (self._drops and any(cursor.ready < share for cursor in cursors)):
                break
            rounds = rounds_to_join(going, reads_ahead=self._context.eager is None)
            parts = [cursor.take(min(cursor.ready, rounds * share)) for cursor in going]
            yield from self._join(parts, rounds, host_marks(cursors, parts, lambda _, i: i))
            del parts
        if not self._drops:
            yield standing_at({cursor.number: cursor.furthest() for cursor in cursors})
        elif not self._context.stopping:
            yield self._drop_rest()

    def _drop_rest(self) -> Chunk:
        """Count what the lanes have left as dropped. The positions stay, so a longer run gets those rows."""
        rows = 0
        for cursor in self._cursors:
            for keys in cursor.discard_rest():
                self._context.drop(
                    keys, 'a lane could not fill its part of the batch, and last="drop"', held=True
                )
                rows += self._rows_in(keys)
            if cursor.failure is not None:
                raise cursor.failure
        if rows > 2 * len(self._cursors) * (self._batching.size or 1):
            self._context.warn(
                f'last="drop" drops {rows} rows, because one lane ran out long before the others; '
                'last="pad" would keep them'
            )
        places = {
            each.number: functools.partial(_held, each.place, each.furthest()) for each in self._cursors
        }
        return standing_at({lane: as_ended(place) for lane, place in places.items()})

    def _rows_in(self, keys: Keys) -> int:
        return sum(len(key.members or (key,)) for key in keys)

    def _join(self, parts: Sequence[LanePart], rounds: int, marks: Marks) -> Iterator[Chunk]:
        """Yield the `rounds` batches that `parts` make."""
        lanes = [[batch for chunk in part.chunks for batch in chunk.rows()] for part in parts]
        keys = [join_keys([chunk.keys for chunk in part.chunks]) for part in parts]
        if len(self._cursors) == 1:
            yield Chunk(lanes[0], keys[0], marks)
            return
        made: list[Any] = []
        members: list[Keys] = []
        failure = None
        try:
            for i, each in enumerate(zip(*lanes, strict=True)):
                batch, rows = self._one_batch(parts, each, [lane.take(range(i, i + 1)) for lane in keys])
                made.append(batch)
                members.append(rows)
        except DataError as error:
            failure = error
        bounds = np.cumsum([0, *map(len, members)])
        yield Chunk(made, BatchKeys(join_keys(members), bounds[:-1], bounds[1:]), marks)
        if failure is not None:
            raise failure

    def _one_batch(
        self, parts: Sequence[LanePart], given: Sequence[Any], keys: Sequence[Keys]
    ) -> tuple[Any, Keys]:
        """Join a batch from each lane, and return it with the keys of its real rows."""
        firsts = [each[0] for each in keys]
        members = join_keys([key.members or each for key, each in zip(firsts, keys, strict=True)])
        try:
            tables = [batches.as_columns(batch, key) for batch, key in zip(given, firsts, strict=True)]
        except DataError as error:
            error.message += "; with lanes, a function after batch gets one lane's rows, and must return rows"
            raise
        sizes = list(map(len, tables))
        joined = columns.join(tables)
        if isinstance(joined, Columns):
            batch = joined.tree
        else:  # Their forms differ, and stacking the rows either reconciles them or says how.
            batch = batches.stack(joined, join_keys(keys).take(np.arange(len(keys)).repeat(sizes)))
        mask = self._batching.mask_field
        if mask is None:
            return batch, members
        if isinstance(batch, dict) and mask in batch:
            return self._spread(batch, parts, sizes, max(sizes)), members
        # Without the mask, only the number of keys says which rows are real, so those must come first.
        if set(sizes) != {self._batching.size}:
            return batch, members
        real = [np.arange(sizes[0]) < len(key.members or ()) for key in firsts]
        kept = Columns(batch, sum(sizes)).take(np.flatnonzero(np.concatenate(real)))
        return batches.pad(kept.tree, sizes[0] * len(self._cursors)), members

    def _spread(self, batch: Any, parts: Sequence[LanePart], sizes: Sequence[int], share: int) -> Any:
        """Give each lane `share` rows of a padded batch, in which `parts` have `sizes` rows each so far."""
        if sum(sizes) == share * len(self._cursors):
            return batch
        rows = np.zeros((len(self._cursors), 1), np.int64)
        rows[[part.lane - self._cursors[0].number for part in parts], 0] = sizes
        starts = rows.cumsum(axis=0) - rows
        index = np.maximum(0, starts + np.minimum(np.arange(share), rows - 1)).ravel()
        spread = trees.map_leaves(lambda leaf: leaf[index], batch)
        spread[self._batching.mask_field] &= (np.arange(share) < rows).ravel()
        return spread


class RowJoiner(BatchJoiner):
    """Runs the lanes' `batch` stage too, on their joined rows, which is much faster than on each lane's.

    `contexts` are those of `batch` and of the stages after it that the join stands in for.
    """

    def __init__(
        self,
        cursors: Sequence[LaneCursor],
        context: NodeContext,
        stage: Batch,
        contexts: Sequence[NodeContext],
    ) -> None:
        super().__init__(cursors, context, stage.batching(None), stage.last == "drop")
        self._contexts = contexts
        self._stage_of_size = functools.cache(lambda size: dataclasses.replace(stage, size=size))
        self._fetched_rows = 1

    def _rows_in(self, keys: Keys) -> int:
        return len(keys)

    def _join(self, parts: Sequence[LanePart], rounds: int, marks: Marks) -> Iterator[Chunk]:
        sizes = [sum(map(len, part.chunks)) // rounds for part in parts]
        size, share = sum(sizes), self._cursors[0].share
        rows = self._rows(parts, rounds, size, lambda i: marks(i // size))
        try:
            for chunk in self._stage_of_size(size).run(rows, None, self._contexts[0]):
                for context in self._contexts:
                    context.meter.add_items(len(chunk) * len(parts))
                if self._batching.mask_field is not None:
                    chunk.data = [self._spread(batch, parts, sizes, share) for batch in chunk.rows()]
                yield chunk
        except StageError as error:
            raise self._contexts[0].blame(error)  # noqa: B904 - it is the same error

    def _rows(self, parts: Sequence[LanePart], rounds: int, size: int, marks: Marks) -> Iterator[Chunk]:
        """Yield the rows of `parts`, in chunks of whole batches of `size`."""
        first = parts[0].chunks[0].data
        joined = Chunk(*interleave(parts, rounds), marks)
        # If only some lanes have deferred their rows, `interleave` has fetched them, and gives a list.
        if not isinstance(first, Unfetched) or isinstance(joined.data, list):
            yield joined
            return
        start = 0
        while start < len(joined):
            piece = joined.slice(start, start + size * max(1, self._fetched_rows // size))
            assert isinstance(piece.data, Columns)
            data = first.fetch(piece.data.tree)
            self._fetched_rows = min(BLOCK_ITEMS, BLOCK_BYTES * len(data) // (size_of(data) + 1))
            start += len(data)
            yield Chunk(data, piece.keys, piece.marks)


def _held(place: Callable[[], Position], furthest: Callable[[], Position]) -> Position:
    return having_dropped(place(), furthest())
