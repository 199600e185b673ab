"""Blocking work in threads: a runner, a single call, or a series of calls that must share one thread."""

from __future__ import annotations

import contextvars
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from runners.coordinator import Coordinator, Runner

T = TypeVar("T")


class ThreadRunner(Runner):
    """Calls a blocking function in a new thread, with a copy of the starter's context variables.

    A thread cannot be interrupted: it ends when its queues close or it sees `should_stop`. One that is
    still going a grace period after it was cancelled is abandoned.

    Args:
        function: What to call.
        *args: Its arguments.
        name: The name of the thread, in logs and errors. By default it is the function's.

    Example:
        from runners import Coordinator, ThreadRunner

        with Coordinator() as coordinator:
            coordinator.start(ThreadRunner(print, "hello"))
            coordinator.join_blocking()
    """

    _on_loop = False

    def __init__(self, function: Callable[..., object], *args: Any, name: str | None = None) -> None:
        super().__init__(name or getattr(function, "__name__", "thread"))
        self._work: tuple[Callable[..., object], tuple[Any, ...]] | None = (function, args)
        self._thread: threading.Thread | None = None

    def stack(self) -> str:
        """Where the thread is now, as a traceback shows it."""
        return stack_of(self._thread)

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
        super().__init__(self._call, function, args, name=name or getattr(function, "__name__", None))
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


class DedicatedThread:
    """A thread for an object that must be used from one thread only, such as a database connection.

    It runs calls from any thread, in order. It belongs to no coordinator, so that the object can be opened
    before a coordinator's runners start and closed after they have ended.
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
        return stack_of(self._thread)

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


def stack_of(thread: threading.Thread | None) -> str:
    """Where `thread` is now, as a traceback shows it. Nothing if it is not running."""
    frame = sys._current_frames().get(thread.ident or 0) if thread else None
    return "".join(traceback.format_stack(frame)) if frame else ""
