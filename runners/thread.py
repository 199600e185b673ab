"""Blocking work in a thread of its own."""

from __future__ import annotations

import contextvars
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from runners.coordinator import Coordinator, Runner

T = TypeVar("T")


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


class Abandoned(Exception):
    """A call of `to_thread` was still going a grace period after its coordinator was cancelled."""


async def to_thread(
    coordinator: Coordinator, function: Callable[..., T], *args: Any, name: str | None = None
) -> T:
    """Call `function(*args)` in a thread of `coordinator`, and return its result or raise its error.

    The error is the caller's alone, and stops no other runner. If the caller is cancelled the call goes on,
    but unlike with `anyio.to_thread`, the coordinator waits for it at its exit.
    """
    coordinator.start(call := _Call(function, args, name))
    await coordinator.join(call)
    return call.result()


def to_thread_blocking(
    coordinator: Coordinator, function: Callable[..., T], *args: Any, name: str | None = None
) -> T:
    """`to_thread` for the thread that entered a plain `with`, which stays free to take a Ctrl-C."""
    coordinator.start(call := _Call(function, args, name))
    coordinator.join_blocking(call)
    return call.result()


class _Call(ThreadRunner, Generic[T]):
    _value: T

    def __init__(self, function: Callable[..., T], args: tuple[Any, ...], name: str | None) -> None:
        super().__init__(self._call, function, args, name=name)
        self._error: BaseException | None = Abandoned(f"{self.name} did not stop in time")

    def _call(self, function: Callable[..., T], args: tuple[Any, ...]) -> None:
        try:
            self._value = function(*args)
            self._error = None
        except BaseException as error:
            self._error = error

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value
