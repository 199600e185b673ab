"""Reaching an event loop from another thread without waiting for it."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import anyio.lowlevel

SIGNAL_SECONDS = 0.2
"""The longest that the main thread sleeps at a time, since a signal to another thread cannot wake it."""


class Loop:
    """The running asyncio or trio loop.

    `anyio.from_thread` blocks until the loop has run the call, which would tie every worker to a busy loop.
    """

    def __init__(self) -> None:
        native: Any = anyio.lowlevel.current_token().native_token
        self._schedule = getattr(native, "call_soon_threadsafe", None) or native.run_sync_soon
        self._thread = threading.get_ident()
        self._context = contextvars.copy_context()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function` on the loop: at once from its own thread, else soon. A closed loop drops it."""
        if threading.get_ident() == self._thread:
            function(*args)
        else:
            with contextlib.suppress(RuntimeError):
                self._schedule(self._context.copy().run, function, *args)


@contextlib.contextmanager
def as_in_a_task() -> Iterator[None]:
    """Let anyio find the loop from one of its plain callbacks.

    Where sniffio is installed anyio asks it, and it recognises asyncio only inside a task.
    """
    found = getattr(sys.modules.get("sniffio"), "thread_local", None)
    if found is None or found.name is not None:
        yield
        return
    found.name = "asyncio"
    try:
        yield
    finally:
        found.name = None
