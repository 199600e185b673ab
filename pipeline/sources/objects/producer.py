"""Runs a user's iterator in a thread or a task of its own, and passes its items to the pipeline."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import time
from collections.abc import AsyncIterable, Callable, Generator, Iterable, Iterator
from typing import Any

import anyio.lowlevel

from pipeline.checkpoint.record import pack, unpack
from pipeline.data.chunk import Stopped
from pipeline.data.copies import NUMBERS, copy_item
from pipeline.data.keys import Key
from pipeline.definition.context import Context, Eager
from pipeline.errors import StageError, describe_exception, unwrapped
from pipeline.sources.indexed import BLOCK_BYTES, BLOCK_ITEMS, BLOCK_SECONDS
from runners import Coordinator, Queue, QueueClosed, TaskRunner, ThreadRunner, size_of
from runners.task import consume

_FEWEST = 8
_END = object()

Snapshot = tuple[int, bytes]
"""A number of items, and what `get_state` returned after that many."""

_SNAPSHOT_ITEMS = 1024
_SNAPSHOT_SECONDS = 0.01
_TURN_SECONDS = 0.001


class Inbox:
    """A buffer between one producer and one reader, which takes all the items that have gathered.

    So a slow item is passed on at once, while fast ones travel in bulk. It holds a few milliseconds of items.
    Adding takes no lock: each side signals, on `arrived` or `emptied`, only when the other may be asleep.
    When the run is cancelled, `take` raises `Stopped`.
    """

    def __init__(self, coordinator: Coordinator, copies_objects: bool) -> None:
        self._copies_objects = copies_objects
        self.arrived: Queue[None] = Queue()
        self.emptied: Queue[None] = Queue()
        coordinator.attach(self.arrived)
        coordinator.attach(self.emptied)
        self._items: list[Any] = []
        self._capacity = self._next_capacity = _FEWEST
        self._added_bytes = self._taken_bytes = 0
        self.halted = self._wanted = self._blocked = False
        self._filling_since = time.perf_counter()

    def add(self, items: Iterable[Any]) -> bool:
        """Add the items as they come. Returns `False` at their end, `True` if it is `halted` or may be full.

        After `True`, the producer waits on `emptied` for as long as `is_full`.
        """
        gathered = self._items
        items = itertools.chain(items, (_END,))
        number = None
        heavy = False
        while (room := self._capacity - len(gathered)) > 0:
            # This is the hot loop: `islice` does the counting, and a run of numbers is not copied or sized.
            for item in itertools.islice(items, room):
                if type(item) is not number:
                    if item is _END:
                        return False
                    if type(item) in NUMBERS:
                        number = type(item)
                    else:
                        item = copy_item(item, self._copies_objects)
                        self._added_bytes += size_of(item)
                        heavy = self._added_bytes - self._taken_bytes > BLOCK_BYTES
                gathered.append(item)
                if self._wanted:
                    self._wanted = False
                    _ring(self.arrived)
                if self.halted or heavy:
                    return True
        return True

    def is_full(self) -> bool:
        """Whether the producer must wait. It also adapts the capacity to how quickly the inbox filled."""
        now = time.perf_counter()
        if not self._blocked:
            quick = now - self._filling_since < BLOCK_SECONDS
            self._next_capacity = (
                min(BLOCK_ITEMS, 2 * self._capacity) if quick else max(_FEWEST, self._capacity // 2)
            )
        self._blocked = True
        if self._items:
            return True
        self._blocked = False
        self._capacity = self._next_capacity
        self._filling_since = now
        return False

    def take(self, timeout: float | None) -> list[Any] | None:
        """Wait for items and return all that have gathered, or `None` at the end or after `timeout`.

        If the producer has failed, its error is raised once its items have been taken.
        """
        while True:
            self._wanted = True
            if self._items:
                break
            try:
                self.arrived.get_blocking(timeout)
            except BaseException as error:
                if self.arrived.cancelled:
                    raise Stopped from None
                if self._items:
                    break
                if isinstance(error, QueueClosed | TimeoutError):
                    return None
                raise
            if not self._items:
                return []
        self._wanted, self._taken_bytes = False, self._added_bytes
        items = self._items[:]
        del self._items[: len(items)]
        if self._blocked:
            _ring(self.emptied)
        return items

    def halt(self) -> None:
        """Make `add` return after its next item, and wake `take` at once, even if there are no items."""
        self.halted = True
        _ring(self.arrived)

    def close(self) -> None:
        self.arrived.cancel()
        self.emptied.cancel()


def _ring(bell: Queue[None]) -> None:
    if not len(bell):
        with contextlib.suppress(QueueClosed):
            bell.put_nowait(None)


class _StopIterating(BaseException):
    """Ends the producer without an error. It is no `Exception`, so that a user's code cannot catch it."""


class IteratorProducer:
    """Iterates over `make()` in its `runner`, and adds the items from number `start` on to its `inbox`.

    It gets to `start` by restoring `snapshot`, if there is one, and skipping items. `stop` keeps the items
    that have been yielded, and `close` drops them. Both close the user's generator.
    """

    def __init__(
        self,
        context: Context,
        make: Callable[[], Any],
        is_async: bool,
        start: int,
        snapshot: Snapshot | None,
        live: bool,
    ) -> None:
        self._context = context
        self._make = make
        self._start = start
        self._snapshot = snapshot
        # Objects from a queue are not copied, because one may be a request whose sender waits for a change to
        # it.
        self.inbox = Inbox(context.coordinator, copies_objects=not live)
        self._snapshots: collections.deque[Snapshot] = collections.deque([snapshot] if snapshot else [])
        name = f"pipectl {context.name}"
        self.runner = (
            TaskRunner(self._run_async, name=name) if is_async else ThreadRunner(self._run, name=name)
        )
        self._begun = False
        self._count = 0
        self._turn_ends = 0.0

    def stop(self) -> None:
        """Ask for no more items, but keep those that have been yielded."""
        self.inbox.halt()
        self.runner.cancel()
        if not self._begun:  # A task that is cancelled before its start never runs.
            self.inbox.arrived.close()

    def close(self) -> None:
        self.stop()
        self.inbox.close()

    def snapshots_from(self, count: int) -> list[Snapshot]:
        """The snapshots that can restore item number `count` or a later one. Older ones are dropped."""
        while len(self._snapshots) > 1 and self._snapshots[1][0] <= count:
            self._snapshots.popleft()
        # The producer may append meanwhile, which `copy` allows and iterating does not.
        return list(self._snapshots.copy())

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _StopIterating:
            pass
        except BaseException as error:
            if self.runner.cancelled and not isinstance(error, Exception):
                raise
            error = unwrapped(error)
            failure = StageError(describe_exception(error))
            failure.__cause__ = error
            # If nobody reads any more, the error is from the generator's cleanup, and fails the run.
            if self.inbox.arrived.closed:
                failure.stage = self._context.name
                raise failure from error
            self.inbox.arrived.close(failure)
        finally:
            self.inbox.arrived.close()

    def pulled(self, eager: Eager, epoch: int) -> Generator[tuple[int, list[Any], list[Snapshot]]]:
        """Iterate in the calling thread, for eager mode. Yields `(item's number, [item], snapshots)`."""
        context = self._context
        count = self._start
        try:
            with contextlib.ExitStack() as cleanup:
                asynchronous = isinstance(self.runner, TaskRunner)
                items = self._opened(cleanup, eager.iterate if asynchronous else iter)
                for item in itertools.islice(items, self._start - self._count, None):
                    yield count, [copy_item(item)], self.snapshots_from(count)
                    count += 1
                    if context.stopping:
                        return
        except Exception as error:
            raise StageError(describe_exception(error), key=Key(context.name, count, epoch)) from error

    def _opened(
        self, cleanup: contextlib.ExitStack, iterate: Callable[[Any], Iterator[Any]]
    ) -> Iterator[Any]:
        iterable = self._make()
        keeper = self._restored(iterable)
        iterator = iterate(iterable)
        cleanup.callback(getattr(iterator, "close", lambda: None))
        keeper = keeper or self._restored(iterator)
        if keeper is not None:
            return self._with_snapshots(iterator, keeper)
        # Use only `next`. A loop would call the iterator's `__iter__`, and many hand-written ones then start
        # again.
        return iterator if inspect.isgenerator(iterator) else map(next, itertools.repeat(iterator))

    def _begin(self) -> None:
        self._begun = True
        if self.inbox.halted:
            raise _StopIterating

    def _run(self) -> None:
        inbox = self.inbox
        with self._reporting(), contextlib.ExitStack() as cleanup:
            self._begin()
            items = self._opened(cleanup, iter)
            for _ in itertools.islice(items, self._start - self._count):
                if inbox.halted or inbox.arrived.closed:
                    return
            while not inbox.halted and inbox.add(items):
                while not inbox.halted and inbox.is_full():
                    if next(inbox.emptied, _StopIterating) is _StopIterating:
                        return

    def _with_snapshots(self, iterator: Iterator[Any], keeper: Any) -> Iterator[Any]:
        for count in itertools.count(self._count):
            self._take_snapshot(keeper, count)
            try:
                item = next(iterator)
            except StopIteration:
                return
            yield item

    def _restored(self, candidate: Any) -> Any:
        """Restore any snapshot into `candidate`, and return `candidate`.

        Returns `None` instead if it lacks `get_state` or `set_state`.
        """
        if not (hasattr(candidate, "get_state") and hasattr(candidate, "set_state")):
            return None
        if self._snapshot is not None:
            self._count = self._snapshot[0]
            candidate.set_state(unpack(self._snapshot[1], "the source's state")["state"])
        self._next_snapshot = (self._start, 0.0)
        return candidate

    def _take_snapshot(self, keeper: Any, count: int) -> None:
        at_count, at_time = self._next_snapshot
        if count >= self._start and (count >= at_count or time.perf_counter() >= at_time):
            self._snapshots.append((count, pack({"state": keeper.get_state()})))
            self._next_snapshot = (count + _SNAPSHOT_ITEMS, time.perf_counter() + _SNAPSHOT_SECONDS)

    async def _run_async(self) -> None:
        with self._reporting():
            self._begin()
            iterable: AsyncIterable[Any] = self._make()
            keeper = self._restored(iterable)

            async def add(item: Any) -> None:
                self._count += 1
                if self._count > self._start and self.inbox.add((item,)):
                    while not self.inbox.halted and self.inbox.is_full():
                        try:
                            await self.inbox.emptied.get()
                        except QueueClosed:
                            raise _StopIterating from None
                if self.inbox.halted:
                    raise _StopIterating
                if keeper is not None:
                    self._take_snapshot(keeper, self._count)
                if time.perf_counter() > self._turn_ends:
                    await anyio.lowlevel.checkpoint()
                    self._turn_ends = time.perf_counter() + _TURN_SECONDS

            await consume(iterable, add)
