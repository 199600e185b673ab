"""`DynamicBatcher`: gathers concurrent requests into batches, by size and by time."""

from __future__ import annotations

import collections
import threading
from time import perf_counter
from typing import Any

import anyio


class Request:
    """One call of a server. `output` or `error` is in place by the time that `done` is set."""

    __slots__ = ("arrays", "arrived", "done", "error", "output")

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.arrived = perf_counter()
        self.done = anyio.Event()
        self.error: BaseException | None = None
        self.output: Any = None


class DynamicBatcher:
    """The event loop adds requests, and one thread takes them, oldest first and up to `full` at a time.

    The thread keeps the time, so a busy loop does not hold a batch back. After `close`, the requests that are
    waiting are handed out at once.
    """

    def __init__(self, full: int, max_wait: float) -> None:
        self._full = full
        self._max_wait = max_wait
        self._calls: collections.OrderedDict[Request, None] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._closed = False

    def add(self, call: Request) -> None:
        with self._lock:
            self._calls[call] = None
            if len(self._calls) in (1, self._full):
                self._changed.notify()

    def withdraw(self, call: Request) -> None:
        """Forget `call`, if it has not been taken."""
        with self._lock:
            self._calls.pop(call, None)

    def close(self) -> None:
        """No more calls will come, so those that are here wait no longer."""
        with self._lock:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Request]:
        """Block until a batch is full or its oldest call has waited `max_wait`. Empty at the end."""
        calls = self._calls
        with self._lock:
            while len(calls) < self._full and not self._closed:
                left = next(iter(calls)).arrived + self._max_wait - perf_counter() if calls else None
                if left is not None and left <= 0:
                    break
                self._changed.wait(left)
            return [calls.popitem(last=False)[0] for _ in range(min(len(calls), self._full))]
