"""Running a user's iterator, in a thread or on the loop, and leaving its items in an inbox."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import time
from collections.abc import AsyncIterable, Callable, Generator, Iterator
from typing import Any

import anyio.lowlevel

from pipeline.checkpoint import stored
from pipeline.data.copies import copy_item
from pipeline.data.keys import Key
from pipeline.definition.context import Context
from pipeline.definition.eager import Eager
from pipeline.errors import StageError, describe_exception, unwrapped
from pipeline.sources.inbox import Inbox
from runners import QueueClosed, TaskRunner, ThreadRunner
from runners.task import consume

Snapshot = tuple[int, bytes]
"""A number of items, and what `get_state` returned after that many."""

_SNAPSHOT_ITEMS = 1024
_SNAPSHOT_SECONDS = 0.01
_TURN_SECONDS = 0.001


class _StopIterating(BaseException):
    pass


class IteratorProducer:
    """Adds the items of `make()` from number `start` on, getting there from `snapshot` or from the first."""

    def __init__(
        self,
        context: Context,
        make: Callable[[], Any],
        is_async: bool,
        start: int,
        snapshot: Snapshot | None,
        live: bool,
    ) -> None:
        self._context, self._make, self._start, self._snapshot = context, make, start, snapshot
        # An object in a queue may be a request, whose sender waits for a change to it.
        self.inbox = Inbox(context.coordinator, copies_objects=not live)
        self.snapshots: collections.deque[Snapshot] = collections.deque([snapshot] if snapshot else [])
        name = f"pipectl {context.name}"
        self.runner = (
            TaskRunner(self._run_async, name=name) if is_async else ThreadRunner(self._run, name=name)
        )
        self._begun = False
        self._count, self._turn_ends = 0, 0.0

    def stop(self) -> None:
        """Ask for no more items, but keep those that have been yielded."""
        self.inbox.halt()
        self.runner.cancel()
        if not self._begun:  # A task that is cancelled before its start never runs.
            self.inbox.arrived.close()

    def close(self) -> None:
        self.stop()
        self.inbox.close()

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
            # With nobody reading, it comes from the generator's own cleanup.
            if self.inbox.arrived.closed:
                failure.stage = self._context.name
                raise failure from error
            self.inbox.arrived.close(failure)
        finally:
            self.inbox.arrived.close()

    def pulled(self, eager: Eager, epoch: int) -> Generator[tuple[int, list[Any], list[Snapshot]]]:
        """In place of `runner`: each item with its number and snapshots, made by the thread that asks."""
        context, count = self._context, self._start
        try:
            with contextlib.ExitStack() as cleanup:
                asynchronous = isinstance(self.runner, TaskRunner)
                items = self._opened(cleanup, eager.iterate if asynchronous else iter)
                for item in itertools.islice(items, self._start - self._count, None):
                    while len(self.snapshots) > 1 and self.snapshots[1][0] <= count:
                        self.snapshots.popleft()
                    yield count, [copy_item(item)], list(self.snapshots)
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
        # Each loop over it would call its `__iter__`, which in many hand-written ones starts again.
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
        """`candidate` if it keeps its own state, which is then set to the snapshot."""
        if not (hasattr(candidate, "get_state") and hasattr(candidate, "set_state")):
            return None
        if self._snapshot is not None:
            self._count = self._snapshot[0]
            candidate.set_state(stored.unpack(self._snapshot[1], "the source's state")["state"])
        self._next_snapshot = (self._start, 0.0)
        return candidate

    def _take_snapshot(self, keeper: Any, count: int) -> None:
        at_count, at_time = self._next_snapshot
        if count >= self._start and (count >= at_count or time.perf_counter() >= at_time):
            self.snapshots.append((count, stored.pack({"state": keeper.get_state()})))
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
