"""Blocking work in a thread of its own."""

from __future__ import annotations

import contextvars
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from runners.coordinator import Coordinator, Runner


class ThreadRunner(Runner):
    """Calls `function(*args)` in a new thread, with a copy of the starter's context variables.

    A thread cannot be interrupted: it ends when its queues close or it sees `should_stop`, and is abandoned
    if it has not a grace period after being cancelled.
    """

    _on_loop = False

    def __init__(self, function: Callable[..., object], *args: Any, name: str | None = None) -> None:
        super().__init__(name or getattr(function, "__name__", "thread"))
        self._work: tuple[Callable[..., object], tuple[Any, ...]] | None = (function, args)
        self._thread: threading.Thread | None = None

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0) if self._thread else None
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _launch(self, coordinator: Coordinator) -> None:
        context = contextvars.copy_context()
        # A daemon, so that an abandoned thread cannot keep the process alive.
        self._thread = threading.Thread(
            target=context.run, args=(self._main, coordinator), name=self.name, daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            coordinator._exited(self, error)
            raise

    def _main(self, coordinator: Coordinator) -> None:
        assert self._work is not None
        (function, args), self._work = self._work, None
        try:
            with coordinator._jax_settings.applied():
                function(*args)
        except BaseException as error:
            coordinator._exited(self, error, self._thread)
        else:
            coordinator._exited(self, None, self._thread)

    def _give_up(self) -> None:
        assert self._coordinator is not None
        self._coordinator._exited(self, None)
