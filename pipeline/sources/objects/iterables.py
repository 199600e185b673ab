"""Reads a generator, an iterable or a `Queue`.

A state is a list of four: the number of items yielded; the iterator's last snapshot before that, if it has
`get_state`; how many items of a shuffled window are done; and a count of items with their checksum, by which
a resume checks that the iterator gives the same ones again.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import anyio

from pipeline.checkpoint.contents import RunningChecksum
from pipeline.checkpoint.fingerprint.code import Code
from pipeline.data import columns
from pipeline.data.chunk import Block
from pipeline.data.keys import Key, RowKeys, as_array, pick
from pipeline.data.randomness import stable
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.errors import CheckpointError, DataError, StageError
from pipeline.sources.objects.producer import IteratorProducer, Snapshot
from runners import Queue, QueueClosed, size_of

SHUFFLE_ITEMS = 10_000
SHUFFLE_BYTES = 256 << 20
_BLOCK = 1024

_ADVICE = (
    "A resume calls it again and skips the items that are done, so it must give the same ones each time: "
    "draw from its parameter rng, sort what it lists, or give it get_state and set_state. Start over, in "
    "another run folder if it has one."
)


@dataclasses.dataclass
class _YieldedItems:
    """Consecutive items, the number of the `first`, and the snapshots that can restore them.

    `checksum(n)` covers the epoch's first `n` items. An iterator with snapshots needs none.
    """

    first: int
    items: list[Any]
    snapshots: list[Snapshot]
    checksum: Callable[[int], list[int]] | None = None


class IteratedReader(Reader):
    """Reads the iterable that `make(epoch)` gives. A resume iterates again, and skips what is done.

    A shuffle permutes windows of `SHUFFLE_ITEMS` or `SHUFFLE_BYTES`. At a stop, the items that have been
    yielded are still handed on.
    """

    drains = True

    def __init__(
        self, context: Context, make: Callable[[int], Any], is_async: bool, items: Any = None
    ) -> None:
        self._context = context
        self._make = make
        self._is_async = is_async
        self._items = items
        self._had_items = False

    def identity(self) -> dict[str, Any]:
        return {} if self._items is None else {"#iterable": Code(self._context.name, {"items": self._items})}

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        start, snapshot, done, *rest = state or (0, None, 0)
        expected = rest[0] if rest else None  # Format 1 had no checksum.
        context = self._context
        empty = not start
        first = snapshot[0] if snapshot else 0
        with contextlib.closing(self._runs(epoch, first, snapshot and tuple(snapshot))) as every:
            runs = every if self.live else self._checked(every, first, start, expected)
            in_order = (self._in_order(run, epoch) for run in runs)
            for block in self._shuffled(runs, epoch, done, expected) if context.shuffle else in_order:
                empty = empty and not len(block.data)
                yield block
        if empty and self._had_items and not (context.stopping or self.live):
            raise DataError(
                "it gave no items when it was read again; its function must make a new iterator each time"
            )
        self._had_items = not empty

    def _checked(
        self, runs: Iterator[_YieldedItems], count: int, start: int, expected: Any
    ) -> Iterator[_YieldedItems]:
        """The items from `start` on. Raises `CheckpointError` if the replay is not as `expected`."""
        running = None if count else RunningChecksum()
        needed = expected[0] if expected else start
        for run in runs:
            count = run.first + len(run.items)
            running = None if run.snapshots else running
            if running is not None:
                run.checksum = functools.partial(_checksum, run.first, running.add(run.items))
                if expected and run.first < needed <= count and run.checksum(needed) != list(expected):
                    raise self._other_items(needed)
            if run.first >= start:
                yield run
            elif count > start:
                yield dataclasses.replace(run, first=start, items=run.items[start - run.first :])
        if count < needed and not self._context.stopping:
            raise CheckpointError(
                f'the source "{self._context.name}" gave {count} items, but had given {needed} when the '
                f"position was saved. {_ADVICE}"
            )

    def _other_items(self, count: int) -> CheckpointError:
        return CheckpointError(
            f'the source "{self._context.name}" does not give the {count} items that it gave before the '
            f"position was saved. {_ADVICE}"
        )

    def _runs(self, epoch: int, count: int, snapshot: Snapshot | None) -> Generator[_YieldedItems]:
        context = self._context
        producer = IteratorProducer(
            context, functools.partial(self._make, epoch), self._is_async, count, snapshot, self.live
        )
        if context.eager is not None and not self.live:
            with (
                contextlib.closing(producer),
                contextlib.closing(producer.pulled(context.eager, epoch)) as pulled,
            ):
                yield from itertools.starmap(_YieldedItems, pulled)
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
                yield _YieldedItems(count, items, producer.snapshots_from(count))
                count += len(items)
        if context.stopping and (rest := self._left_at_stop()):
            yield _YieldedItems(count, rest, [])

    def _left_at_stop(self) -> list[Any]:
        return []

    def _in_order(self, run: _YieldedItems, epoch: int) -> Block:
        first = run.first
        snapshots = run.snapshots
        checksum = run.checksum
        total = len(run.items)
        mine = self._context.deal(epoch).among(first, total)

        def state(i: int) -> Any:
            count = first + (int(mine[i]) if i < len(mine) else total)
            return _state(count, snapshots, checksum and checksum(count), 0, 0)

        rows = pick(range(first, first + total), mine)
        return Block(columns.take(run.items, mine), RowKeys(self._context.name, rows, epoch), state)

    def _shuffled(
        self, runs: Iterator[_YieldedItems], epoch: int, done: int, expected: Any
    ) -> Iterator[Block]:
        window, size = _YieldedItems(0, [], []), 0
        for run in runs:
            for at, item in enumerate(run.items):
                if not window.items:
                    window = _YieldedItems(run.first + at, [], run.snapshots)
                window.items.append(item)
                window.checksum = run.checksum
                size += size_of(item)
                if len(window.items) >= SHUFFLE_ITEMS or size >= SHUFFLE_BYTES:
                    yield from self._window(window, epoch, done, expected)
                    window, size, done = _YieldedItems(0, [], []), 0, 0
        # Drop a window that a stop cut short, because a resumed run would shuffle a fuller one.
        if window.items and (self.live or not self._context.stopping):
            yield from self._window(window, epoch, done, expected)

    def _window(self, window: _YieldedItems, epoch: int, done: int, expected: Any) -> Iterator[Block]:
        context = self._context
        start = window.first
        end = window.first + len(window.items)
        if done and expected and expected[0] != end:  # More items would be shuffled in another order.
            raise self._other_items(expected[0])
        state = functools.partial(_state, start, window.snapshots, window.checksum and window.checksum(end))
        order = stable(context.seed, "shuffle", epoch, start).permutation(
            as_array(context.deal(epoch).among(start, len(window.items)))
        )
        for at in range(done, len(order), _BLOCK):
            index = order[at : at + _BLOCK]
            keys = RowKeys(context.name, index + start, epoch)
            yield Block(columns.take(window.items, index), keys, functools.partial(state, at))


def _checksum(first: int, after: Callable[[int], int], count: int) -> list[int]:
    return [count, after(count - first)]


def _state(count: int, snapshots: list[Snapshot], checksum: list[int] | None, before: int, i: int) -> Any:
    last = bisect.bisect_right(snapshots, count, key=lambda snapshot: snapshot[0])
    return [count, snapshots[last - 1] if last else None, before + i, checksum]


class QueueReader(IteratedReader):
    """Takes items from a queue until someone else closes it. At a stop, it takes those that are waiting."""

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
