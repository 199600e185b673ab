"""Async work in a task on the coordinator's loop."""

from __future__ import annotations

import contextvars
import functools
import traceback
import types
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

import anyio

from runners.coordinator import Coordinator, Runner

T = TypeVar("T")
_TURNS = 100
_current: contextvars.ContextVar[TaskRunner | None] = contextvars.ContextVar("task runner", default=None)


class TaskRunner(Runner):
    """Awaits an async function in a new task.

    A cancellation is delivered once, so that `finally: await close()` can finish. After the grace period
    every further `await` is cancelled too.

    Args:
        function: What to await.
        *args: Its arguments.
        name: The name of the task, in logs and errors. By default it is the function's.

    Example:
        import anyio
        from runners import Coordinator, TaskRunner

        with Coordinator() as coordinator:
            coordinator.start(TaskRunner(anyio.sleep, 0.01))
            coordinator.join_blocking()
    """

    def __init__(
        self, function: Callable[..., Coroutine[Any, Any, object]], *args: Any, name: str | None = None
    ) -> None:
        super().__init__(name or getattr(function, "__name__", "task"))
        self._work: Callable[[], Any] | None = functools.partial(function, *args)
        self._coroutine: Any = None
        self._generator: Any = None
        self._scope: anyio.CancelScope | None = None
        self._cleanup: anyio.CancelScope | None = None
        self._overdue = False
        self.suspensions = 0
        self._shielded_for: set[str] = set()

    def stack(self) -> str:
        """Where the task is now, as a traceback shows it."""
        frames = []
        awaited = self._coroutine
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "ag_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "ag_await", None)
            # The object that `async for` awaits has no link to its generator, so use the saved one.
            if type(awaited).__name__.startswith("async_generator_a") and frame.f_code is consume.__code__:
                awaited = self._generator
        return "".join(traceback.StackSummary.extract(frames).format())

    def defer_cancellation(self) -> None:
        """From now on, let a cancellation reach the task only after the grace period. Call it in the task."""
        self._shield("delivered", True)

    def _launch(self, coordinator: Coordinator) -> None:
        coordinator._spawn(self._main, coordinator, name=self.name)

    async def _main(self, coordinator: Coordinator) -> None:
        assert self._work is not None
        work, self._work = self._work, None
        _current.set(self)
        failure = None
        try:
            with anyio.CancelScope() as self._scope, anyio.CancelScope() as self._cleanup:
                if not self.cancelled:
                    self._coroutine = work()
                    await self._cancelled_once(self._coroutine)
        except anyio.get_cancelled_exc_class() as error:
            if not self.cancelled:
                failure = RuntimeError(f"{self.name} was cancelled by something other than its coordinator")
                failure.__cause__ = error
        except BaseException as error:
            failure = error  # type: ignore[assignment]
        self._coroutine = None
        coordinator._exited(self, failure)

    @types.coroutine
    def _cancelled_once(self, coroutine: Coroutine[Any, Any, object]) -> Generator[Any, Any, None]:
        """Run `coroutine`, and shield it from further cancellation once it has received ours.

        trio's checkpoints raise a cancellation inside a scope of their own, which would swallow it behind
        that shield. So on trio it is held back while the code runs, and delivered at a real wait.
        """
        cancellation = anyio.get_cancelled_exc_class()
        turns = _TURNS if cancellation.__module__.startswith("trio") else 0
        resume: Callable[[Any], Any] = coroutine.send
        message: Any = None
        while True:
            try:
                request = resume(message)
            except StopIteration:
                return
            # Every trio sleep ends in an exception, whose frames would otherwise live until the next one.
            message = None
            self.suspensions += 1
            if self.cancelled:
                self._shield("running", False)
            try:
                resume, message = coroutine.send, (yield request)
            except BaseException as error:
                resume, message = coroutine.throw, error
            if self.cancelled and self._scope is not None and self._scope.cancel_called:
                # asyncio throws a cancellation in; trio sends it, wrapped in an outcome.
                if turns >= 0 and isinstance(getattr(message, "error", message), cancellation):
                    self._shield("delivered", True)
                elif turns > 0:
                    # Code that never really waits is left to trio's own rules in the end.
                    turns = turns - 1 or -1
                    self._shield("running", turns > 0)

    def _shield(self, reason: str, holds: bool) -> None:
        (self._shielded_for.add if holds else self._shielded_for.discard)(reason)
        if self._cleanup is not None:
            self._cleanup.shield = bool(self._shielded_for) and not self._overdue

    def _interrupt(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def _give_up(self) -> None:
        self._overdue = True
        self._shield("delivered", False)


async def consume(items: AsyncIterable[T], handle: Callable[[T], Awaitable[object]]) -> None:
    """Await `handle(item)` for each item, and close the generator in this task however that ends.

    In a `TaskRunner`, the generator's cleanup is safe from cancellation for the grace period.
    """
    runner, iterator = _current.get(), aiter(items)
    if runner is not None:
        runner._generator = iterator
    try:
        async for item in iterator:
            await handle(item)
    finally:
        # The generator may hold cancel scopes, so no new one can be opened around it here.
        if runner is not None:
            runner._shield("closing", True)
        try:
            if hasattr(iterator, "aclose"):
                await iterator.aclose()
        except BaseExceptionGroup as group:
            rest = group.split(GeneratorExit)[1]
            if rest is not None:
                raise rest from None
        finally:
            if runner is not None:
                runner._shield("closing", False)
