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
    nbytes = 0  # `max_pending` bounds the requests, so a queue need not size them, which is slow.

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.arrived = perf_counter()
        self.done = anyio.Event()
        self.error: BaseException | None = None
        self.output: Any = None


class DynamicBatcher:
    """Queues requests from the event loop for one thread, which takes up to `full` of the oldest at once.

    That thread times `max_wait`, so a busy loop does not delay a batch. After `close`, the requests that are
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
        """Mark the end of the calls, so that `take` returns the waiting ones without delay."""
        with self._lock:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[Request]:
        """Return the next batch, once it is full or its oldest call has waited `max_wait`.

        After `close`, an empty list means that no calls are left.
        """
        calls = self._calls
        with self._lock:
            while len(calls) < self._full and not self._closed:
                left = next(iter(calls)).arrived + self._max_wait - perf_counter() if calls else None
                if left is not None and left <= 0:
                    break
                self._changed.wait(left)
            return [calls.popitem(last=False)[0] for _ in range(min(len(calls), self._full))]
