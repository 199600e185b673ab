"""The owner of a group of runners: it starts them, stops them and answers for their errors."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, NamedTuple, Protocol, Self

import anyio

from runners.loop import Loop, as_in_a_task

logger = logging.getLogger("runners")


class Straggler(NamedTuple):
    """A runner that was still going a grace period after it was cancelled."""

    name: str
    stack: str


class Buffer(Protocol):
    """Something that runners block on, such as a `Queue`. Both calls wake them; `cancel` also discards."""

    def close(self) -> None: ...

    def cancel(self) -> None: ...


class Runner:
    """One task or thread, started once by `Coordinator.start`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cancelled = False
        self._coordinator: Coordinator | None = None
        self._done: anyio.Event | None = None

    def cancel(self) -> None:
        """Ask this runner alone to end, and start its grace period. Any thread may call it."""
        if not self.cancelled:
            self.cancelled = True
            if self._coordinator is not None:
                self._coordinator._spawn(self._coordinator._expire, self)

    def stack(self) -> str:
        """Where it is now, as a traceback shows it."""
        raise NotImplementedError

    def _launch(self, coordinator: Coordinator) -> None:
        raise NotImplementedError

    def _interrupt(self) -> None:
        """On the loop: deliver the cancellation."""

    def _give_up(self) -> None:
        """On the loop: the grace period is over."""

    def _on_stop(self, error: BaseException | None) -> None:
        """A stop was requested."""

    def _on_exit(self, error: BaseException | None) -> None:
        """It has ended or been abandoned, and the coordinator knows of its `error`."""


class Coordinator:
    """Runs runners for the length of an `async with` block, and leaves none behind.

    Its cancellation covers the runners, never the block, whose exceptions pass through unwrapped. Leaving the
    block cancels what still runs. A runner that outlasts its cancellation by `grace` seconds is logged with
    its stack and listed in `stragglers`; a thread is then abandoned.

    The first failure stops the producers and is `error`; later ones are in its `others`. It is raised on
    leaving the block, unless a consumer already got it. An exception of a type in `clean_stop` only requests
    a stop. One task enters and leaves the block; any task or thread may call the methods.
    """

    def __init__(self, *, grace: float = 5.0, clean_stop: tuple[type[BaseException], ...] = ()) -> None:
        self.grace = grace
        self.error: BaseException | None = None
        self.stragglers: list[Straggler] = []
        self._clean_stop = clean_stop
        self._error_seen = False
        self._stopping = False
        self._cancelled = threading.Event()
        self._lock = threading.RLock()
        self._runners: dict[Runner, None] = {}
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._threads: list[threading.Thread] = []
        self._loop: Loop | None = None
        self._open = False

    async def __aenter__(self) -> Self:
        if self._loop is not None:
            raise RuntimeError("a Coordinator is entered once")
        self._loop = Loop()
        self._group = await anyio.create_task_group().__aenter__()
        self._open = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(discard=False)
        try:
            with anyio.CancelScope(shield=True):
                await self._wait_for_runners(then_close=True)
        finally:
            self._open = False
            self._group.cancel_scope.shield = True
            await self._group.__aexit__(None, None, None)
        for thread in self._threads:
            thread.join()
        if self.error is not None and not self._error_seen and self.error is not raised:
            if raised is None:
                raise self.error
            logger.error("a runner also failed", exc_info=self.error)
            attach_error(raised, self.error)

    @property
    def should_stop(self) -> bool:
        """Whether a stop was requested, a runner failed, or the coordinator was cancelled."""
        return self._stopping

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def start(self, runner: Runner | Iterable[Runner]) -> None:
        """Start a `TaskRunner`, a `ThreadRunner` or a `QueueRunner`."""
        with self._lock:
            if not self._open:
                raise RuntimeError("runners start inside the Coordinator's `async with` block")
            runners = [runner] if isinstance(runner, Runner) else list(runner)
            for each in runners:
                if each._coordinator is not None:
                    raise RuntimeError(f"the runner {each.name} has already been started")
                each._coordinator = self
                self._runners[each] = None
        for each in runners:
            each._launch(self)
            if self.cancelled:
                each.cancel()
            elif self._stopping:
                each._on_stop(self.error)

    def attach(self, buffer: Buffer) -> None:
        """Have `cancel`, and leaving the block, wake whoever is blocked on `buffer`."""
        with self._lock:
            self._buffers.add(buffer)
        if self.cancelled:
            buffer.cancel()

    def request_stop(self, error: BaseException | None = None) -> None:
        """Stop the producers and let the queues drain. Consumers then get `error`, if one is given."""
        with self._lock:
            if error is not None and not isinstance(error, self._clean_stop):
                self._record(error)
            self._stopping = True
            runners = list(self._runners)
        for runner in runners:
            runner._on_stop(self.error)

    def cancel(self) -> None:
        """Cancel every runner, discard what the queues hold, and wake every blocked `put` and `get`."""
        self._end(discard=True)

    def sleep_blocking(self, seconds: float) -> bool:
        """Sleep in a thread, but wake on cancellation. Returns whether the whole time passed."""
        return not self._cancelled.wait(seconds)

    async def join(self) -> None:
        """Wait until every runner has ended or been abandoned."""
        await self._wait_for_runners(then_close=False)

    async def _wait_for_runners(self, then_close: bool) -> None:
        while True:
            with self._lock:
                runner = next(iter(self._runners), None)
                if runner is None:
                    self._open = self._open and not then_close
                    return
            await self._wait_for(runner)

    async def _wait_for(self, runner: Runner) -> None:
        with self._lock:
            if runner not in self._runners:
                return
            done = runner._done = runner._done or anyio.Event()
        await done.wait()

    def _end(self, discard: bool) -> None:
        with self._lock:
            self._stopping = True
            self._cancelled.set()
            runners, buffers = list(self._runners), list(self._buffers)
        for buffer in buffers:
            buffer.cancel() if discard else buffer.close()
        for runner in runners:
            runner.cancel()

    def _spawn(self, function: Callable[..., Awaitable[None]], *args: Any, name: str | None = None) -> None:
        async def shielded() -> None:
            # A cancellation around the block reaches the runners in good order, through `__aexit__`.
            with anyio.CancelScope(shield=True):
                await function(*args)

        def start() -> None:
            if self._open:
                with as_in_a_task():
                    self._group.start_soon(shielded, name=name)

        assert self._loop is not None
        self._loop.call(start)

    async def _expire(self, runner: Runner) -> None:
        runner._interrupt()
        with anyio.move_on_after(self.grace):
            await self._wait_for(runner)
        if runner in self._runners:
            straggler = Straggler(runner.name, runner.stack())
            self.stragglers.append(straggler)
            logger.warning(
                "%s did not stop within %g s; it is in:\n%s", runner.name, self.grace, straggler.stack
            )
            runner._give_up()

    def _exited(
        self, runner: Runner, error: BaseException | None, thread: threading.Thread | None = None
    ) -> None:
        if runner not in self._runners:
            return
        if isinstance(error, self._clean_stop):
            error = None
            self.request_stop()
        elif error is not None:
            if not getattr(error, "__notes__", None):
                error.add_note(f"raised in the runner {runner.name}")
            self.request_stop(error)
        runner._on_exit(error)
        with self._lock:
            self._runners.pop(runner, None)
            if thread is not None:
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            done = runner._done
        if done is not None and self._loop is not None:
            self._loop.call(done.set)

    def _record(self, error: BaseException) -> None:
        if self.error is None or self.error is error:
            # A runner that dies of the error it read from a queue has not dealt with it.
            self.error, self._error_seen = error, False
            attach_error(error, None)
        else:
            attach_error(self.error, error)

    def _saw(self, error: BaseException) -> None:
        self._error_seen = self._error_seen or error is self.error


def attach_error(first: BaseException, other: BaseException | None) -> None:
    """Add `other` to `first.others`, once, and mention it where `first` is printed."""
    with contextlib.suppress(AttributeError):
        others = vars(first).setdefault("others", [])
        if other is not None and other is not first and not any(other is known for known in others):
            others.append(other)
            if len(others) <= 3:
                first.add_note(f"also: {type(other).__name__}: {other}")
