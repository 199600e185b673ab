"""Reading data that allows random access: a full shuffle, even shards and a position that is one number."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Generator, Iterator
from typing import Any

from pipeline.data import trees
from pipeline.data.chunk import Block
from pipeline.data.columns import Columns, Data
from pipeline.data.copies import IMMUTABLE, copy_item
from pipeline.data.keys import Index, Keys, as_array
from pipeline.data.randomness import Permutation
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from runners import size_of

BLOCK_ITEMS = 8192
BLOCK_BYTES = 4 << 20
BLOCK_SECONDS = 0.004


def unshared(data: Data) -> Data:
    """`data` with a copy of each mutable item or cell, which a function may then change in place.

    Arrays of numbers are left alone, because picking rows by an index array has copied them.
    """
    if isinstance(data, Columns):
        tree = trees.map_leaves(lambda leaf: copy_item(leaf) if leaf.dtype.hasobject else leaf, data.tree)
        return Columns(tree, len(data))
    return data if IMMUTABLE.issuperset(map(type, data)) else [copy_item(row) for row in data]


class IndexedReader(Reader):
    """A subclass gives `fetch`. Shards take turns through an epoch's order, so they are even to one item."""

    block_scale: float = 1
    """How many times the usual seconds a block may take, and up to 16 times the bytes, if each is costly."""

    def __init__(self, context: Context, total: int) -> None:
        self.context = context
        self.total = total
        self._block_items = 1

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        """The records at the start of `index`, in memory of their own, and their keys.

        It may return fewer than were asked for, to bound its time or to stop before a bad record. Returning
        none says that the first was set aside with `context.reject`.
        """
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        return {"length": self.total}

    def length(self) -> int | None:
        return len(self._places())

    def _places(self) -> range:
        index, count = self.context.shard
        return range(index, self.total, count)

    def _order(self, epoch: int) -> Permutation | None:
        return Permutation(self.total, self.context.seed, "shuffle", epoch) if self.context.shuffle else None

    def upcoming(self, epoch: int, done: int) -> Iterator[int]:
        """The records that `read` will fetch after the first `done`, for a subclass that reads ahead."""
        order, places = self._order(epoch), self._places()
        for at in range(done, len(places), BLOCK_ITEMS):
            wanted = places[at : at + BLOCK_ITEMS]
            yield from wanted if order is None else as_array(order[wanted]).tolist()

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        order = self._order(epoch)
        places, done, size = self._places(), state or 0, self._block_items
        while done < len(places):
            started = time.perf_counter()
            wanted = places[done : done + size]
            data, keys = self.fetch(wanted if order is None else order[wanted], epoch)
            count = len(data)
            seconds = time.perf_counter() - started + 1e-9
            scale = self.block_scale
            room = min(scale * BLOCK_SECONDS / seconds, min(scale, 16) * BLOCK_BYTES / size_of(data), 16)
            size = max(1, min(BLOCK_ITEMS, int(count * room)))
            if done + count < len(places):  # The next epoch starts at this size, and the last block is short.
                self._block_items = size
            yield Block(data, keys, functools.partial(operator.add, done if count else done + 1))
            done += count or 1
