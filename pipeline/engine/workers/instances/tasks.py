"""The one instance of a class whose `__call__` is async. A single task builds, enters and leaves it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from pipeline.data.chunk import Stopped
from pipeline.definition.classes import leave_async_instance, start_async_instance
from pipeline.definition.context import Eager
from pipeline.engine.run_state import RunState
from pipeline.engine.workers.instances.lifetimes import Lifetimes
from pipeline.engine.workers.instances.local import clean_up_failure, start_failure
from pipeline.engine.workers.messages import StageCall
from pipeline.errors import StageError
from runners import Queue, TaskRunner


class Caller(Protocol):
    @property
    def runners(self) -> Sequence[TaskRunner]: ...


async def _start(call: StageCall, exits: contextlib.AsyncExitStack) -> Callable[..., Any]:
    try:
        instance: Callable[..., Any] = await start_async_instance(call.function, exits)
    except (Exception, SystemExit) as error:
        failure = start_failure(call, error)
        raise failure from failure.__cause__
    return instance


async def _leave(call: StageCall, exits: contextlib.AsyncExitStack, lifetimes: Lifetimes) -> None:
    try:
        await leave_async_instance(exits, lifetimes.failure)
    except (Exception, SystemExit) as error:
        lifetimes.report([clean_up_failure(call, error)])


class AsyncInstance:
    """Keeps the instance for all the tasks of a stage, and leaves it only after their calls have ended.

    A cancellation interrupts `__aenter__`. It reaches `__aexit__` only after the grace period.
    """

    def __init__(self, call: StageCall, run_state: RunState) -> None:
        self._call = call
        self._lifetimes, self._coordinator = run_state.lifetimes, run_state.coordinator
        self._callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._ready: Queue[None] = Queue()
        self._instance: Callable[..., Any] | None = None
        self._runner = TaskRunner(self._keep, name=f"pipectl {call.name} instance")
        self._activity = run_state.activities.add(self._runner.stack, self._runner.name, f"{call.name} tasks")
        self._lifetimes.start(self._runner)

    async def get(self, caller: Caller) -> Callable[..., Any] | None:
        """Wait for the instance. Raises its failure to start, and returns `None` if the run has ended."""
        self._callers.add(caller)
        await anext(self._ready, None)
        return None if self._lifetimes.ended.closed else self._instance

    async def _keep(self) -> None:
        exits = contextlib.AsyncExitStack()
        try:
            self._activity.work(self._call.name)
            self._instance = await _start(self._call, exits)
            self._activity.work(None)
            self._runner.defer_cancellation()
            self._ready.close()
            await anext(self._lifetimes.ended, None)
            for runner in [runner for caller in self._callers for runner in caller.runners]:
                runner.cancel()
                await self._coordinator.join(runner)
        except StageError as failure:
            self._ready.close(failure)
        finally:
            self._ready.close()
            self._instance = None
            with self._lifetimes.cleaning_up():
                self._activity.work(self._call.name)
                await _leave(self._call, exits, self._lifetimes)
                self._activity.work(None)


def eager_instance(call: StageCall, eager: Eager, lifetimes: Lifetimes) -> StageCall:
    """`call` with its instance, which is on the loop of an eager run until `lifetimes.inline` closes."""

    async def lifetime() -> AsyncIterator[Callable[..., Any]]:
        exits = contextlib.AsyncExitStack()
        try:
            yield await _start(call, exits)
        finally:
            await _leave(call, exits, lifetimes)

    def leave() -> None:
        with contextlib.suppress(Stopped):  # The cancellation has reached its task, which cleans up.
            next(steps, None)

    steps = eager.iterate(lifetime())
    instance = next(steps)
    lifetimes.inline.callback(leave)
    return call._replace(function=instance, is_class=False)
