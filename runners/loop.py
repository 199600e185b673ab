"""Reaching an event loop from another thread without waiting for it."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any

import anyio.lowlevel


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
        """Call `function` on the loop: at once from its own thread, else soon. A closed loop drops the
        call.
        """
        if threading.get_ident() == self._thread:
            function(*args)
        else:
            with contextlib.suppress(RuntimeError):
                self._schedule(self._context.copy().run, function, *args)
