"""A bounded queue that tasks and threads share."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import anyio
import anyio.lowlevel

from runners.loop import SIGNAL_SECONDS, Loop
from runners.sizes import size_of

T = TypeVar("T")
_Wake = Callable[[], object]
_BLOCKED: Any = object()
_END: Any = object()

inputs: contextvars.ContextVar[set[Queue[Any]] | None] = contextvars.ContextVar("inputs", default=None)
"""The queues that the current producer has read from, which is how a coordinator knows what is upstream."""


class QueueClosed(Exception):
    """The queue takes no more items, or has none left and never will."""


@dataclasses.dataclass(frozen=True)
class QueueStatistics:
    """A queue at one moment.

    Attributes:
        items: The number of items that it holds.
        bytes: Their estimated size.
        capacity: The most items that it may hold.
        max_bytes: The most bytes that it may hold.
        waiting_to_put: The number of tasks and threads that wait for room.
        waiting_to_get: The number of those that wait for an item.
        closed: Whether it has been closed.

    Example:
        from runners import Queue

        assert Queue(capacity=8).statistics().items == 0
    """

    items: int
    bytes: int
    capacity: int
    max_bytes: int
    waiting_to_put: int
    waiting_to_get: int
    closed: bool


class Queue(Generic[T]):
    """A first-in, first-out queue with limits on its items and its bytes.

    Any task, on any loop, and any thread may use it, and may iterate it with `async for` or `for`. A `put`
    that is cancelled has added nothing, and a `get` that is cancelled has taken nothing.

    Args:
        capacity: The most items that it holds.
        max_bytes: The most bytes that it holds, as `size_of` estimates them. An empty queue admits any one
            item, however large.
        count: A function that says how many items an entry stands for, such as `len`. By default, one.

    Example:
        from runners import Queue

        queue = Queue(capacity=8)
        queue.put_blocking("a")
        queue.close()
        assert list(queue) == ["a"]
    """

    def __init__(
        self, capacity: int = 64, *, max_bytes: int = 256 << 20, count: Callable[[T], int] | None = None
    ) -> None:
        if capacity < 1 or max_bytes < 1:
            raise ValueError(f"capacity and max_bytes must be at least 1, not {capacity} and {max_bytes}")
        self._capacity, self._max_bytes = capacity, max_bytes
        self._count = count
        self._entries: collections.deque[tuple[T, int, int]] = collections.deque()
        self._items = self._bytes = 0
        self._getters: collections.deque[_Wake] = collections.deque()
        self._putters: collections.deque[_Wake] = collections.deque()
        self._lock = threading.RLock()
        self._closed = self._cancelled = False
        self._cause: BaseException | None = None
        # For the queue runner: who fills this queue, and who to tell that its cause has been raised.
        self._producers: set[Any] = set()
        self._on_raise: Callable[[BaseException], None] | None = None

    def __len__(self) -> int:
        return self._items

    def __bool__(self) -> bool:
        return True

    @property
    def closed(self) -> bool:
        """Whether the queue takes no more items."""
        return self._closed

    @property
    def cancelled(self) -> bool:
        """Whether the queue was closed by `cancel`, which discarded its items."""
        return self._cancelled

    @property
    def cause(self) -> BaseException | None:
        """The error that the queue was closed with, if any."""
        return self._cause

    def statistics(self) -> QueueStatistics:
        """What the queue holds now, and how many wait for it."""
        with self._lock:
            waiting = len(self._putters), len(self._getters)
            return QueueStatistics(
                self._items, self._bytes, self._capacity, self._max_bytes, *waiting, self._closed
            )

    def peek(self, count: int | None = None) -> list[T]:
        """The oldest items, without taking them.

        Args:
            count: How many. By default, all.
        """
        with self._lock:
            return [entry[0] for entry in itertools.islice(self._entries, count)]

    async def put(self, item: T) -> None:
        """Add an item, waiting for room. Raises `QueueClosed` if the queue is closed first.

        Args:
            item: What to add.
        """
        await self._wait(functools.partial(self._try_put, self._entry(item)), self._putters)

    def put_blocking(self, item: T, timeout: float | None = None) -> None:
        """`put` for a thread.

        Args:
            item: What to add.
            timeout: The seconds after which to raise `TimeoutError`.
        """
        self._block(functools.partial(self._try_put, self._entry(item)), self._putters, timeout)

    def put_nowait(self, item: T, *, force: bool = False) -> None:
        """`put` that raises `anyio.WouldBlock` instead of waiting.

        Args:
            item: What to add.
            force: Whether to go over the limits, and never raise `anyio.WouldBlock`.
        """
        entry = self._entry(item)
        with self._lock:
            if self._try_put(entry) is _BLOCKED:
                if not force:
                    raise anyio.WouldBlock
                self._append(entry)

    async def get(self) -> T:
        """Take the oldest item. Once the queue is closed and drained, raises its cause or `QueueClosed`."""
        return self._item(await self._wait(self._try_get, self._getters), QueueClosed)

    def get_blocking(self, timeout: float | None = None) -> T:
        """`get` for a thread.

        Args:
            timeout: The seconds after which to raise `TimeoutError`.
        """
        return self._item(self._block(self._try_get, self._getters, timeout), QueueClosed)

    def get_nowait(self) -> T:
        """`get` that raises `anyio.WouldBlock` instead of waiting."""
        with self._lock:
            item = self._try_get()
        if item is _BLOCKED:
            raise anyio.WouldBlock
        return self._item(item, QueueClosed)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return self._item(await self._wait(self._try_get, self._getters), StopAsyncIteration)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self._item(self._block(self._try_get, self._getters, None), StopIteration)

    def close(self, cause: BaseException | None = None) -> None:
        """Take no more items. Consumers get those that are left, and then the end. The first call counts.

        Args:
            cause: An error for the consumers to get in place of the end.
        """
        with self._lock:
            if not self._closed:
                self._closed, self._cause = True, cause
            for waiters in (self._getters, self._putters):
                while waiters:
                    waiters.popleft()()

    def cancel(self) -> None:
        """Close the queue and discard its items."""
        with self._lock:
            self._cancelled = True
            self._entries.clear()
            self._items = self._bytes = 0
            self.close()

    def _put_unless(self, item: T, impatient: Callable[[], bool]) -> None:
        """Put `item` like `put_blocking`, but exceed the limits once `impatient()` is true.

        `impatient` is asked whenever the put would block, including after each `_wake_putters`.
        """
        entry = self._entry(item)

        def attempt() -> Any:
            result = self._try_put(entry)
            return self._append(entry) if result is _BLOCKED and impatient() else result

        self._block(attempt, self._putters, None)

    def _wake_putters(self) -> None:
        with self._lock:
            while self._putters:
                self._putters.popleft()()

    def _entry(self, item: T) -> tuple[T, int, int]:
        return item, 1 if self._count is None else self._count(item), size_of(item)

    def _try_put(self, entry: tuple[T, int, int]) -> Any:
        if self._closed:
            raise QueueClosed("the queue is closed") from self._cause
        if self._entries and (
            self._items + entry[1] > self._capacity or self._bytes + entry[2] > self._max_bytes
        ):
            return _BLOCKED
        self._append(entry)
        if self._putters and self._items < self._capacity:
            self._putters.popleft()()
        return None

    def _append(self, entry: tuple[T, int, int]) -> None:
        self._entries.append(entry)
        self._items += entry[1]
        self._bytes += entry[2]
        if self._getters:
            self._getters.popleft()()

    def _try_get(self) -> Any:
        if (read := inputs.get()) is not None:
            read.add(self)
        if not self._entries:
            return _END if self._closed else _BLOCKED
        item, count, size = self._entries.popleft()
        self._items -= count
        self._bytes -= size
        if self._putters:
            self._putters.popleft()()
        return item

    def _item(self, item: Any, end: type[Exception]) -> T:
        if item is not _END:
            return item  # type: ignore[no-any-return]
        if self._cause is None:
            raise end("the queue is closed")
        if self._on_raise is not None:
            self._on_raise(self._cause)
        if isinstance(self._cause, StopIteration | StopAsyncIteration):
            raise RuntimeError(f"the queue's producer raised {self._cause!r}") from self._cause
        raise self._cause

    async def _wait(self, attempt: Callable[[], Any], waiters: collections.deque[_Wake]) -> Any:
        # The queue changes only after the last await, so a cancellation can never take an item with it.
        await anyio.lowlevel.checkpoint()
        while True:
            with self._lock:
                result = attempt()
                if result is not _BLOCKED:
                    return result
                event = anyio.Event()
                wake = functools.partial(Loop().call, event.set)
                waiters.append(wake)
            try:
                await event.wait()
            except BaseException:
                self._withdraw(wake, waiters)
                raise

    def _block(
        self, attempt: Callable[[], Any], waiters: collections.deque[_Wake], timeout: float | None
    ) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        longest = (
            SIGNAL_SECONDS if threading.current_thread() is threading.main_thread() else threading.TIMEOUT_MAX
        )
        while True:
            with self._lock:
                result = attempt()
                if result is not _BLOCKED:
                    return result
                signal = threading.Lock()
                signal.acquire()
                waiters.append(signal.release)
            try:
                while not signal.acquire(timeout=max(0, min(longest, deadline - time.monotonic()))):
                    if time.monotonic() >= deadline:
                        raise TimeoutError(f"the queue was not ready within {timeout} s")
            except BaseException:
                self._withdraw(signal.release, waiters)
                raise

    def _withdraw(self, wake: _Wake, waiters: collections.deque[_Wake]) -> None:
        with self._lock:
            if wake in waiters:
                waiters.remove(wake)
            elif waiters:  # This waiter was woken and will not act on it, so the next one must.
                waiters.popleft()()
