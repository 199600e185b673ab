"""An event loop in a thread of its own, for a coordinator that was entered with a plain `with`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio

from runners.jax_settings import JaxSettings
from runners.loop import Loop
from runners.queue import Queue

if TYPE_CHECKING:
    from anyio.abc import TaskGroup


class OwnLoop:
    """It starts at the first call, so a program with no async work pays nothing for it."""

    group: TaskGroup

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: Loop | None = None
        self._early: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._closing: Queue[None] = Queue()
        self._thread: threading.Thread | None = None
        self._jax_settings = JaxSettings.of_this_thread()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        with self._lock:
            if self._loop is None:
                self._early.append((function, args))
                if self._thread is None and not self._closing.closed:
                    self._thread = threading.Thread(target=self._run, name="pipectl loop", daemon=True)
                    self._thread.start()
                return
        self._loop.call(function, *args)

    def _run(self) -> None:
        with self._jax_settings.applied():
            anyio.run(self._serve)

    async def _serve(self) -> None:
        async with anyio.create_task_group() as self.group:
            with self._lock:
                self._loop = Loop()
            for function, args in self._early:
                function(*args)
            self._early.clear()
            async for _ in self._closing:
                pass

    def close(self, wait: bool) -> None:
        """The loop ends once its tasks have."""
        with self._lock:
            self._closing.close()
        if wait and self._thread is not None:
            self._thread.join()
