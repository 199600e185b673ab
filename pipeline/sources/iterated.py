"""Reading a generator, an iterable or a `Queue`.

The state is how many items had been yielded, and the iterator's own last state before that if it has one.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import anyio

from pipeline.definition import columns
from pipeline.definition.chunk import Block
from pipeline.definition.context import Context
from pipeline.definition.keys import Key, RowKeys, as_array
from pipeline.definition.nodes import Reader
from pipeline.definition.randomness import stable
from pipeline.errors import StageError
from pipeline.sources.producer import Producer, Snapshot
from runners import Queue, QueueClosed, size_of

SHUFFLE_ITEMS = 10_000
SHUFFLE_BYTES = 256 << 20
_BLOCK = 1024

_Run = tuple[int, list[Any], list[Snapshot]]
"""The number of the first of some items, the items, and the snapshots that serve them."""


class IteratedReader(Reader):
    """`make(epoch)` gives the iterable. A shuffle permutes windows of `SHUFFLE_ITEMS` or `SHUFFLE_BYTES`."""

    drains = True

    def __init__(self, context: Context, make: Callable[[int], Any], is_async: bool) -> None:
        self._context, self._make, self._is_async = context, make, is_async
        self._had_items = False

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        start, snapshot, done = state or (0, None, 0)
        context, empty = self._context, not start
        with contextlib.closing(self._runs(epoch, start, snapshot and tuple(snapshot))) as runs:
            in_order = (self._in_order(*run, epoch) for run in runs)
            for block in self._shuffled(runs, epoch, done) if context.shuffle else in_order:
                empty = empty and not len(block.data)
                yield block
        if empty and self._had_items and not (context.stopping or self.live):
            context.warn("it gave no items when it was read again; is its iterator used up after one epoch?")
        self._had_items = not empty

    def _runs(self, epoch: int, count: int, snapshot: Snapshot | None) -> Generator[_Run]:
        context = self._context
        producer = Producer(
            context, functools.partial(self._make, epoch), self._is_async, count, snapshot, self.live
        )
        if context.eager is not None and not self.live:
            with contextlib.closing(producer):
                yield from producer.pulled(context.eager, epoch)
            return
        context.coordinator.start(producer.runner)
        with contextlib.closing(producer), context.on_stop(producer.stop):
            while True:
                key = functools.partial(Key, context.name, count, epoch)
                context.working_on(key, producer.runner.stack)
                try:
                    with context.waiting() if self.live else contextlib.nullcontext():
                        items = producer.inbox.take(context.coordinator.grace if context.stopping else None)
                except StageError as error:
                    error.key = key()
                    raise
                if items is None:
                    break
                while len(producer.snapshots) > 1 and producer.snapshots[1][0] <= count:
                    producer.snapshots.popleft()
                yield count, items, list(producer.snapshots.copy())
                count += len(items)
        if context.stopping and (rest := self._left_at_stop()):
            yield count, rest, []

    def _left_at_stop(self) -> list[Any]:
        return []

    def _mine(self, first: int, count: int) -> range:
        """Which of `count` items, numbered from `first`, are this shard's."""
        index, shards = self._context.shard
        return range((index - first) % shards, count, shards)

    def _in_order(self, first: int, items: list[Any], snapshots: list[Snapshot], epoch: int) -> Block:
        mine, total = self._mine(first, len(items)), len(items)

        def state(i: int) -> Any:
            return _state(first + (mine[i] if i < len(mine) else total), snapshots, 0)

        rows = range(first + mine.start, first + total, mine.step)
        return Block(columns.take(items, mine), RowKeys(self._context.name, rows, epoch), state)

    def _shuffled(self, runs: Iterator[_Run], epoch: int, done: int) -> Iterator[Block]:
        window: list[Any] = []
        size, start, known = 0, 0, []
        for first, items, snapshots in runs:
            for at, item in enumerate(items):
                if not window:
                    start, known = first + at, snapshots
                window.append(item)
                size += size_of(item)
                if len(window) >= SHUFFLE_ITEMS or size >= SHUFFLE_BYTES:
                    yield from self._window(window, start, known, epoch, done)
                    window, size, done = [], 0, 0
        # A window cut short by a stop is not the one that a resumed run would make.
        if window and (self.live or not self._context.stopping):
            yield from self._window(window, start, known, epoch, done)

    def _window(
        self, items: list[Any], start: int, snapshots: list[Snapshot], epoch: int, done: int
    ) -> Iterator[Block]:
        context = self._context
        order = stable(context.seed, "shuffle", epoch, start).permutation(
            as_array(self._mine(start, len(items)))
        )
        for at in range(done, len(order), _BLOCK):
            index = order[at : at + _BLOCK]
            keys = RowKeys(context.name, index + start, epoch)
            yield Block(columns.take(items, index), keys, lambda i, at=at: _state(start, snapshots, at + i))  # type: ignore[misc]


def _state(count: int, snapshots: list[Snapshot], done: int) -> Any:
    last = bisect.bisect_right(snapshots, count, key=lambda snapshot: snapshot[0])
    return [count, snapshots[last - 1] if last else None, done]


class QueueReader(IteratedReader):
    """The run takes items from the queue until it closes, and never closes it."""

    live = True

    def __init__(self, context: Context, queue: Queue[Any]) -> None:
        super().__init__(context, lambda epoch: queue, is_async=True)
        self._queue = queue

    def _left_at_stop(self) -> list[Any]:
        items = []
        with contextlib.suppress(anyio.WouldBlock, QueueClosed):
            for _ in range(len(self._queue)):
                items.append(self._queue.get_nowait())
        return items
