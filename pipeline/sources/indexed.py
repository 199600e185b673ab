"""Reads data that allows random access, with a full shuffle, even shards and a position of one number."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from pipeline.data import trees
from pipeline.data.chunk import Block
from pipeline.data.columns import Columns, Data, Unfetched
from pipeline.data.copies import IMMUTABLE, copy_item
from pipeline.data.dealing import Deal
from pipeline.data.keys import Index, Keys, as_array
from pipeline.data.randomness import Permutation
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from runners import size_of

BLOCK_ITEMS = 8192
BLOCK_BYTES = 4 << 20
BLOCK_SECONDS = 0.004
_BATCH_SECONDS = 0.25


def unshared(data: Data) -> Data:
    """`data` with a copy of each mutable item or cell, which a function may then change in place.

    Arrays of numbers are left alone, because picking rows by an index array has copied them.
    """
    if isinstance(data, Columns):
        tree = trees.map_leaves(lambda leaf: copy_item(leaf) if leaf.dtype.hasobject else leaf, data.tree)
        return Columns(tree, len(data))
    return data if IMMUTABLE.issuperset(map(type, data)) else [copy_item(row) for row in data]


class IndexedReader(Reader):
    """A reader of data that allows random access. A subclass implements `fetch`.

    It provides the rest: a full shuffle in each epoch, shards that differ by one item at most, and a position
    that is one number, so that a resume seeks.

    Args:
        context: The `Context` that the source's `open` was given.
        total: The number of records, in all shards together.

    Example:
        from pipeline.extend import IndexedReader, RowKeys, Source

        class SquaresReader(IndexedReader):
            def fetch(self, index, epoch):
                return [int(i) ** 2 for i in index], RowKeys(self.context.name, index, epoch)

        class Squares(Source, kind="squares"):
            count: int

            def open(self, context):
                return SquaresReader(context, self.count)

        Pipeline(Squares(100), shuffle=True)
    """

    block_scale: float = 1
    """Multiplies a block's time limit, and its byte limit by up to 16. Raise it if each fetch is costly."""

    def __init__(self, context: Context, total: int) -> None:
        self.context = context
        self.total = total
        self._block_items = 1
        self._given = self._most_items = 0

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        """Return the records with the numbers in `index`, and their keys.

        Later stages may change the items in place, so return copies of anything that the reader keeps. To
        bound its time or to stop before a bad record, it may return only the first few; the rest are asked
        for again. To skip a bad first record, call `context.reject` and return none.

        Args:
            index: The numbers of the records, as a `range` or an array of integers.
            epoch: The number of the epoch, for the keys.
        """
        raise NotImplementedError

    def keys_of(self, index: Index, epoch: int) -> Keys | None:
        """The keys that `fetch` would return, for a reader whose records are arrays in memory; else `None`.

        Such a reader always fetches all that it is asked for, the same in any epoch. Lanes then fetch whole
        batches at once, which saves a copy.

        Args:
            index: The numbers of the records.
            epoch: The number of the epoch.
        """
        return None

    def identity(self) -> dict[str, Any]:
        return {"length": self.total}

    def length(self) -> int | None:
        return self._deal(0).length(self.total)

    def _deal(self, epoch: int) -> Deal:
        # A shuffle gives a lane other records in each epoch already, if there are enough for every lane.
        index, count = self.context.shard
        in_turn = self.context.shuffle and self.total >= count
        return Deal(index, count) if in_turn else self.context.deal(epoch)

    def _order(self, epoch: int) -> tuple[range, Callable[[range], Index]]:
        """The places in this shard's epoch, and a function that gives the numbers of the records at some."""
        context, deal = self.context, self._deal(epoch)
        places = range(deal.length(self.total))
        if not context.shuffle:
            return places, deal.numbers
        # Lanes pass from one epoch to the next at about the same time.
        kept = 2 if context.local_lanes > 1 else 0
        make = context.shared("order", lambda: functools.lru_cache(kept)(Permutation))
        order = make(self.total, context.seed, "shuffle", epoch)
        return places, lambda some: order[deal.numbers(some)]

    def upcoming(self, epoch: int, done: int) -> Iterator[int]:
        """The numbers of the records that will be fetched next, in order, for a subclass that reads ahead.

        Args:
            epoch: The number of the epoch.
            done: How many of this shard's records have been read in it.
        """
        places, numbers_at = self._order(epoch)
        for at in range(done, len(places), BLOCK_ITEMS):
            yield from as_array(numbers_at(places[at : at + BLOCK_ITEMS])).tolist()

    def _whole_batches(self, size: int) -> int:
        """A size near `size` for a block that ends where a batch does, so that `batch` need not copy it."""
        if (rows := self.context.batch_rows) is None:
            return size
        whole = max(rows - self._given % rows, size - (self._given + size) % rows)
        return whole if whole <= self._most_items else size

    def end_reading(self) -> None:
        self._given = 0

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        places, numbers_at = self._order(epoch)
        done = state or 0
        size = self._block_items
        if self.may_defer and self.keys_of(range(0), epoch) is not None:
            for at in range(done, len(places), BLOCK_ITEMS):
                yield self._unfetched(numbers_at(places[at : at + BLOCK_ITEMS]), epoch, at)
            return
        lanes = self.context.local_lanes
        while done < len(places):
            started = time.perf_counter()
            wanted = places[done : done + self._whole_batches(size)]
            data, keys = self.fetch(numbers_at(wanted), epoch)
            count = len(data)
            seconds = time.perf_counter() - started + 1e-9
            self._given += count
            self._most_items = int(count * _BATCH_SECONDS / seconds) if isinstance(data, Columns) else 0
            scale = self.block_scale
            most_bytes = min(scale, 16) * BLOCK_BYTES / lanes
            room = min(scale * BLOCK_SECONDS / seconds, most_bytes / size_of(data), 16)
            size = max(1, min(BLOCK_ITEMS, int(count * room)))
            if done + count < len(places):  # The next epoch starts at this size, and the last block is short.
                self._block_items = size
            yield Block(data, keys, functools.partial(operator.add, done if count else done + 1))
            done += count or 1

    def _unfetched(self, index: Index, epoch: int, done: int) -> Block:
        keys = self.keys_of(index, epoch)
        assert keys is not None
        data = Unfetched(as_array(index), lambda numbers: self.fetch(numbers, epoch)[0])
        return Block(data, keys, functools.partial(operator.add, done))
