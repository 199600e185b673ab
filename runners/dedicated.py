"""A thread for an object that must be used from one thread only, such as a database connection."""

from __future__ import annotations

import contextvars
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class DedicatedThread:
    """Runs calls from any thread in one of its own, in order. It belongs to no coordinator, so that the
    object can be opened before a coordinator's runners start and closed after they have ended.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]] = queue.SimpleQueue()
        self._busy = False
        # A daemon, so that a call that hangs cannot keep the process alive.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._serve,), name=name, daemon=True
        )
        self._thread.start()

    def call(self, function: Callable[[], T]) -> T:
        """Wait for `function()`, and return its result or raise its error."""
        self._calls.put((function, result := Future[T](), False))
        return result.result()

    def close(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` and end the thread. If an earlier call is stuck, that happens whenever it ends."""
        stuck = self._busy
        self._calls.put((cleanup, result := Future[object](), True))
        if not stuck:
            self._thread.join()
            result.result()

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _serve(self) -> None:
        last = False
        while not last:
            function, result, last = self._calls.get()
            self._busy = True
            try:
                value = function()
            except BaseException as error:
                self._busy = False
                result.set_exception(error)
            else:
                self._busy = False
                result.set_result(value)
            del function, result  # An idle thread holds no data.
