"""Lets other threads call into an event loop: the caller's, or one that a coordinator starts."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from runners.jax_settings import JaxSettings

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

SIGNAL_SECONDS = 0.2
"""The longest that the main thread sleeps at a time, since a signal to another thread cannot wake it."""


class Loop:
    """A handle on the running asyncio or trio loop, which any thread can call without waiting.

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


class OwnLoop:
    """An event loop in a thread of its own, for a coordinator that was entered with a plain `with`.

    It starts at the first call, so a program with no async work pays nothing for it.
    """

    group: TaskGroup

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: Loop | None = None
        self._early: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._closed = False
        self._thread: threading.Thread | None = None
        self._jax_settings = JaxSettings.of_this_thread()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        with self._lock:
            if self._loop is None:
                self._early.append((function, args))
                if self._thread is None and not self._closed:
                    self._thread = threading.Thread(target=self._run, name="pipectl loop", daemon=True)
                    self._thread.start()
                return
        self._loop.call(function, *args)

    def _run(self) -> None:
        with self._jax_settings.applied():
            anyio.run(self._serve)

    async def _serve(self) -> None:
        self._closing = anyio.Event()
        async with anyio.create_task_group() as self.group:
            with self._lock:
                self._loop = Loop()
            for function, args in self._early:
                function(*args)
            self._early.clear()
            await self._closing.wait()

    def close(self, wait: bool) -> None:
        """Let the loop end once its tasks have finished. With `wait`, block until it has."""
        with self._lock:
            self._closed = True
            self.call(lambda: self._closing.set())
        if wait and self._thread is not None:
            self._thread.join()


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
