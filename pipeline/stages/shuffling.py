"""`shuffle_buffer`: shuffles a stream through a buffer of bounded size."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.data import columns, exact, randomness, trees
from pipeline.data.chunk import Chunk, Marks, join_chunks
from pipeline.data.columns import Columns, Data, rows_of
from pipeline.data.exact import objects
from pipeline.data.keys import NO_KEYS
from pipeline.definition.context import Context
from pipeline.definition.nodes import Lane, Stage
from pipeline.definition.options import Size
from pipeline.registry import register
from pipeline.stages.window import Holding, Numbers, Window
from runners import size_of

_ROUNDS_PER_BUFFER = 4
_OLDEST_IN_BUFFERS = 4
_CHUNK_ITEMS = 8192
_CHUNK_BYTES = 4 << 20
_GOLDEN = 0x9E3779B97F4A7C15
# NumPy converts a scalar for each operation, which would cost more than a small buffer's arithmetic.
_MULTIPLIERS = [np.array(each, np.uint64) for each in (_GOLDEN, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_SHIFTS = [np.array(each, np.uint64) for each in (30, 27, 31, 1)]
Array = np.ndarray[Any, Any]
_SCALAR_BYTES = 8
_SCALARS = frozenset({int, float, bool, type(None)})


@register
class ShuffleBuffer(Stage, kind="shuffle_buffer"):
    """Keep up to `size` items, and let a random one out for each that comes in.

    Use it where the source cannot be shuffled, as after `flat_map` or `pack`; otherwise prefer the pipeline's
    `shuffle`. The order depends only on the input, the seed, the shard and the stage's name. A resume refills
    the buffer by running the earlier stages again, on up to about 4.5 times `size` items.

    Args:
        size: The most items in the buffer. An input that fits comes out in a uniformly random order.
            Lanes share it out, and `max_bytes` too.
        max_bytes: The buffer also counts as full once it holds this much data, and then warns.

    Example:
        Pipeline(range(1000)).shuffle_buffer(100)
    """

    keeps_fields = True
    size: Size
    _: KW_ONLY
    max_bytes: Size = 1 << 30

    def in_lane(self, lane: Lane) -> Stage:
        max_bytes = -(-self.max_bytes // lane.total)
        return dataclasses.replace(self, size=lane.buffer(self.size), max_bytes=max_bytes)

    def length(self, upstream: int) -> int:
        return upstream

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        yield from _Reservoir(self, Window(chunks, state, context), context).run()


class _Reservoir:
    """One run of `shuffle_buffer`, which works in rounds.

    In each round, the full buffer picks a quarter of its items, and emits one of them for each new input.
    Picking them together lets NumPy do the work, and emitting them one for one keeps the output as steady as
    the input. A lane's rounds are small, so what it emits for one chunk of input leaves as one chunk.
    """

    def __init__(self, stage: ShuffleBuffer, window: Window, context: Context) -> None:
        self._stage = stage
        self._window = window
        self._context = context
        self._slots = Slots(stage.size)
        self._salt: int | None = None
        self._round = 0
        # The items that are not leaving, in pieces of three rows: number, slot and weight.
        self._staying: list[Numbers] = []
        self._count = self._bytes = 0
        self._leaving: Numbers = np.empty((3, 0), np.int64)
        self._oldest = 0
        self._gone = 0
        self._piece = 1
        # The items of the next chunk, without keys, and their numbers.
        self._released: list[Chunk] = []
        self._released_numbers: list[Numbers] = []

    def run(self) -> Iterator[Chunk]:
        window = self._window
        for data, numbers in window.refill():
            self._keep(data, numbers, weigh(data))
        if window.notes:
            self._salt, self._round, owed = window.notes
            if owed:
                self._pick(owed)
        while True:
            yield from self._fill()
            yield from self._release(self._leaving.shape[1])
            if not self._count:
                break
            self._round += 1
            self._pick(None)
        yield from self._flush()
        yield from window.finish(Holding(window.read, (), [self._salt, self._round, 0]))

    def _fill(self) -> Iterator[Chunk]:
        stage, window = self._stage, self._window
        while self._count < stage.size:
            if self._bytes >= stage.max_bytes:
                self._context.warn(
                    f"the buffer reaches max_bytes={stage.max_bytes} before it holds {stage.size} items, so "
                    "it mixes less; raise max_bytes, or shuffle before the items grow"
                )
                return
            if window.would_wait:
                yield from self._flush()
            data = window.peek()
            if data is None:
                return
            weights = weigh(columns.take(data, range(min(len(data), stage.size - self._count))))
            count = min(len(weights), int(weights.cumsum().searchsorted(stage.max_bytes - self._bytes)) + 1)
            yield from self._release(count)
            numbers = np.arange(window.read, window.read + count)
            self._keep(columns.take(data, range(count)), numbers, weights[:count])
            window.advance(count)

    def _keep(self, data: Data, numbers: Numbers, weights: Numbers) -> None:
        self._staying.append(np.array([numbers, self._slots.put(data), weights]))
        self._count += len(numbers)
        self._bytes += int(weights.sum())

    def _pick(self, count: int | None) -> None:
        """Start a round, or with `count`, resume one that still has that many items to let out.

        An item's rank depends only on the round and its number, so a position need not store the ranks.
        """
        window, context = self._window, self._context
        held = np.concatenate(self._staying, axis=1)
        numbers, read = held[0], window.read
        self._oldest = int(numbers[0])
        if self._salt is None:
            # A sub-pipeline starts afresh in each outer epoch, but must not repeat its order.
            epoch = window.key(self._oldest).epoch
            draws = randomness.stable(context.seed, context.name, context.shard[0], epoch)
            self._salt = int.from_bytes(draws.bytes(8), "little")
        ranks = _ranks(numbers, self._salt, self._round)
        overdue = int(numbers.searchsorted(read - _OLDEST_IN_BUFFERS * self._stage.size))
        count = count or max(1, overdue, len(numbers) // _ROUNDS_PER_BUFFER)
        urgency = np.concatenate([np.full(overdue, -1), ranks[overdue:]]) if overdue else ranks
        chosen = urgency.argpartition(count - 1)[:count]
        stays = np.ones(len(numbers), bool)
        stays[chosen] = False
        staying = held.compress(stays, axis=1)
        leaving = held.take(chosen[ranks[chosen].argsort()], axis=1)

        weight = int(leaving[2].sum())
        self._staying = [staying]
        self._count -= count
        self._bytes -= weight
        self._piece = max(1, min(_CHUNK_ITEMS, _CHUNK_BYTES * count // (weight + 1)))
        notes = self._salt, self._round
        self._marks = window.marks(
            lambda i: Holding(read, np.concatenate([staying[0], leaving[0, i:]]), [*notes, count - i])
        )
        self._leaving, self._gone = leaving, 0

    def _release(self, most: int) -> Iterator[Chunk]:
        stop = min(self._leaving.shape[1], self._gone + most)
        while (start := self._gone) < stop:
            self._gone = min(stop, start + self._piece)
            numbers, slots, _ = self._leaving[:, start : self._gone]
            if sum(map(len, self._released_numbers)) + len(numbers) > self._piece:
                yield from self._flush()
            self._released.append(Chunk(self._slots.pop(slots), NO_KEYS, _from(self._marks, start)))
            self._released_numbers.append(numbers)
            if self._context.local_lanes == 1:
                yield from self._flush()

    def _flush(self) -> Iterator[Chunk]:
        if self._released:
            yield self._released_chunk()

    def _released_chunk(self) -> Chunk:
        chunk = join_chunks(self._released)
        chunk.keys = self._window.keys(np.concatenate(self._released_numbers))
        self._released, self._released_numbers = [], []
        self._window.forget(self._oldest)
        return chunk


def _from(marks: Marks, start: int) -> Marks:
    return lambda i: marks(start + i)


def _ranks(numbers: Numbers, salt: int, round: int) -> Numbers:
    """A random, non-negative rank for each number, from a stretch of SplitMix64 that the round selects."""
    mixed = numbers.view(np.uint64) * _MULTIPLIERS[0]
    mixed += np.uint64(((round << 32) * _GOLDEN + salt) % 2**64)
    mixed ^= mixed >> _SHIFTS[0]
    mixed *= _MULTIPLIERS[1]
    mixed ^= mixed >> _SHIFTS[1]
    mixed *= _MULTIPLIERS[2]
    mixed ^= mixed >> _SHIFTS[2]
    mixed >>= _SHIFTS[3]
    return mixed.view(np.int64)


class Slots:
    """Stores up to `limit` items, added and removed in any order. Each is copied once in and once out.

    It is allocated as needed, and the items stay in columns while their fields match.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._store = Columns(objects([]), 0)
        self._layout: list[Any] | None = None
        self._free: Array = np.arange(0)

    def put(self, data: Data) -> Array:
        """Store the items, and return their slots."""
        layout = _layout(data)
        if not len(self._store) and isinstance(data, Columns):
            self._store, self._layout = data.take(np.arange(0)), layout
        elif self._layout is not None and layout != self._layout:
            self._hold_rows()
        if len(self._free) < len(data):
            self._grow(len(data) - len(self._free))
        slots, self._free = self._free[: len(data)], self._free[len(data) :]
        if self._layout is None or not isinstance(data, Columns):
            self._store.tree[slots] = objects(rows_of(data))
            return slots
        incoming = (leaf for _, leaf in trees.leaves(data.tree))

        def write(stored: Array) -> Array:
            leaf = next(incoming)
            stored = _masked_like(leaf, stored)
            stored[slots] = leaf
            return stored

        self._store.tree = trees.map_leaves(write, self._store.tree)
        return slots

    def pop(self, slots: Array) -> Data:
        """Take out the items in `slots`."""
        taken = self._store.take(slots)
        self._free = np.concatenate([self._free, slots])
        for _, leaf in trees.leaves(self._store.tree):
            if leaf.dtype.kind == "O":
                leaf[slots] = None
        return taken if self._layout is not None else taken.rows()

    def _hold_rows(self) -> None:
        used = np.setdiff1d(np.arange(len(self._store)), self._free)
        rows = np.empty(len(self._store), object)
        rows[used] = objects(self._store.take(used).rows())
        self._store, self._layout = Columns(rows, len(rows)), None

    def _grow(self, least: int) -> None:
        old = len(self._store)
        new = max(old + least, min(2 * old, self._limit))

        def longer(leaf: Array) -> Array:
            grown = np.empty_like(np.ma.getdata(leaf), order="C", shape=(new, *leaf.shape[1:]))
            grown = _masked_like(leaf, grown)
            grown[:old] = leaf
            return grown

        self._store = Columns(trees.map_leaves(longer, self._store.tree), new)
        self._free = np.concatenate([self._free, np.arange(old, new)])


def _masked_like(leaf: Array, store: Array) -> Array:
    """Return `store` as a masked array if `leaf` is one, so that it can hold the missing cells."""
    masked = isinstance(leaf, np.ma.MaskedArray) and not isinstance(store, np.ma.MaskedArray)
    return store.view(np.ma.MaskedArray) if masked else store


def _layout(data: Data) -> list[Any] | None:
    if not isinstance(data, Columns):
        return None
    return [type(data.tree), *((path, exact.form(leaf)) for path, leaf in trees.leaves(data.tree))]


def weigh(data: Data) -> np.ndarray[Any, Any]:
    """Return the bytes of data in each item. The result is the same for rows as for columns.

    `max_bytes` affects the order of the output, so the sizes must not depend on how items are chunked.
    """
    if not isinstance(data, Columns):
        return np.fromiter(map(_weight, data), np.int64, len(data))
    total = np.zeros(len(data), np.int64)
    for _, leaf in trees.leaves(data.tree):
        if leaf.dtype.kind not in "biufcmM":
            total += weigh(Columns(leaf, len(data)).rows())
        else:
            total += _SCALAR_BYTES if leaf.ndim == 1 else leaf[:1].nbytes
    return total


def _weight(item: Any) -> int:
    kind = type(item)
    if kind in _SCALARS:
        return _SCALAR_BYTES
    if kind is dict:
        return sum(map(_weight, item.values()))
    if isinstance(item, str | bytes):
        return len(item)
    if isinstance(item, np.generic):
        return _SCALAR_BYTES
    if isinstance(item, np.ndarray) and item.dtype.kind != "O":
        return item.nbytes
    fields = trees.children(item)
    return size_of(item) if fields is None else sum(map(_weight, fields.values()))
