"""The `Coordinator` starts runners, stops them, and collects their errors."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, NamedTuple, Protocol, Self

import anyio

from runners.jax_settings import JaxSettings
from runners.loop import SIGNAL_SECONDS, Loop, OwnLoop, as_in_a_task

logger = logging.getLogger("runners")


class Straggler(NamedTuple):
    """A runner that was still going a grace period after it was cancelled.

    Attributes:
        name: The runner's name.
        stack: Where it was, as a traceback shows it.

    Example:
        import time
        from runners import Coordinator, ThreadRunner

        with Coordinator(grace=0.01) as coordinator:
            coordinator.start(ThreadRunner(time.sleep, 1, name="slow"))
        assert coordinator.stragglers[0].name == "slow"
    """

    name: str
    stack: str


class Buffer(Protocol):
    """An object that runners block on, such as a `Queue`. Both methods wake them; `cancel` drops items."""

    def close(self) -> None: ...

    def cancel(self) -> None: ...


class Runner:
    """One task or thread, started once by `Coordinator.start`."""

    _on_loop = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.cancelled = False
        self._coordinator: Coordinator | None = None
        self._done: anyio.Event | None = None
        self._deadline = math.inf

    def cancel(self) -> None:
        """Ask this runner alone to end, and start its grace period. Any thread may call it."""
        if not self.cancelled:
            self.cancelled = True
            if self._coordinator is not None:
                self._coordinator._start_grace(self)

    def stack(self) -> str:
        """Return the runner's current stack, formatted as a traceback."""
        raise NotImplementedError

    def _launch(self, coordinator: Coordinator) -> None:
        raise NotImplementedError

    def _interrupt(self) -> None:
        """Deliver the cancellation to the runner. Called on the event loop."""

    def _give_up(self) -> None:
        """Deal with a runner that is still going when its grace period ends."""

    def _on_stop(self, error: BaseException | None) -> None:
        """Called when the coordinator is asked to stop, with its `error` if it has one."""

    def _on_exit(self, error: BaseException | None) -> None:
        """Called once the runner has ended or been abandoned, and the coordinator has recorded `error`."""


class Coordinator:
    """Owns tasks and threads for the length of an `async with` or `with` block, and leaves none behind.

    Leaving the block cancels what still runs. The cancellation covers the runners and never the block,
    whose own exceptions pass through unwrapped. One task enters and leaves the block; any task or thread may
    call the methods. Under a plain `with`, tasks run on a loop in another thread. Every thread has the JAX
    contexts that held where the block was entered.

    The first failure stops the producers and becomes `error`; later ones are in its `others`. It is raised
    on leaving the block, unless a consumer already got it.

    Args:
        grace: The seconds that a cancelled runner has to end. After that it is logged with its stack and
            listed in `stragglers`, and a thread is abandoned.
        clean_stop: The types of exception that only request a stop when a runner raises them.

    Example:
        from runners import Coordinator, Queue, QueueRunner

        def numbers():
            yield from range(5)

        with Coordinator() as coordinator:
            queue = Queue(capacity=2)
            coordinator.start(QueueRunner(queue, [numbers]))
            assert list(queue) == [0, 1, 2, 3, 4]
    """

    def __init__(self, *, grace: float = 5.0, clean_stop: tuple[type[BaseException], ...] = ()) -> None:
        self.grace = grace
        self.error: BaseException | None = None
        self.stragglers: list[Straggler] = []
        self._clean_stop = clean_stop
        self._error_seen = False
        self._stopping = False
        self._stop_requested = False
        self._stop_callbacks: list[Callable[[], None]] = []
        self._cancelled = threading.Event()
        self._lock = threading.RLock()
        self._exits = threading.Condition(self._lock)
        self._runners: dict[Runner, None] = {}
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._threads: list[threading.Thread] = []
        self._loop: Loop | OwnLoop | None = None
        self._open = False
        self._jax_settings = JaxSettings()

    async def __aenter__(self) -> Self:
        self._enter(Loop())
        self._group = await anyio.create_task_group().__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(discard=False)
        try:
            with anyio.CancelScope(shield=True):
                while (runner := self._next_or_close()) is not None:
                    await self.join(runner)
        finally:
            self._open = False
            self._group.cancel_scope.shield = True
            await self._group.__aexit__(None, None, None)
        self._leave(raised)

    def __enter__(self) -> Self:
        self._enter(OwnLoop())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert isinstance(self._loop, OwnLoop)
        try:
            self._end(discard=False)
            while (runner := self._next_or_close()) is not None:
                self.join_blocking(runner)
        finally:
            # Runners are left only if a second Ctrl-C has ended the wait.
            self._open = False
            self._loop.close(wait=not self._runners)
        self._leave(raised)

    def _enter(self, loop: Loop | OwnLoop) -> None:
        if self._loop is not None:
            raise RuntimeError("a Coordinator is entered once")
        self._jax_settings = JaxSettings.of_this_thread()
        self._loop = loop
        self._open = True

    def _next_or_close(self) -> Runner | None:
        with self._lock:
            self._open = bool(self._runners)
            return next(iter(self._runners), None)

    def _leave(self, raised: BaseException | None) -> None:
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
    def stop_requested(self) -> bool:
        """Whether a stop was requested without an error. A failure or a cancellation does not count."""
        return self._stop_requested

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` was called, or the block is being left."""
        return self._cancelled.is_set()

    def start(self, runner: Runner | Iterable[Runner]) -> None:
        """Start work under this coordinator. Call it inside the block.

        Args:
            runner: A `TaskRunner`, a `ThreadRunner` or a `QueueRunner`.
        """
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
        """Have `cancel`, and leaving the block, wake whoever is blocked on a queue.

        Args:
            buffer: A `Queue`, or any object with its `close` and `cancel`.
        """
        with self._lock:
            self._buffers.add(buffer)
        if self.cancelled:
            buffer.cancel()

    def request_stop(self, error: BaseException | None = None) -> None:
        """Stop the producers and let the queues drain.

        Args:
            error: What the consumers get after the last item, in place of a normal end.
        """
        with self._lock:
            if error is not None and not isinstance(error, self._clean_stop):
                self._record(error)
            else:
                self._stop_requested = True
            self._stopping = True
            runners = list(self._runners)
            callbacks = list(self._stop_callbacks) if self._stop_requested else []
        for runner in runners:
            runner._on_stop(self.error)
        for callback in callbacks:
            callback()

    @contextlib.contextmanager
    def on_stop(self, callback: Callable[[], None]) -> Iterator[None]:
        """A context manager, within which a request to stop calls a function.

        Args:
            callback: What to call once `stop_requested` holds: from any thread, and perhaps more than once.
        """
        self._stop_callbacks.append(callback)
        try:
            if self._stop_requested:
                callback()
            yield
        finally:
            self._stop_callbacks.remove(callback)

    def cancel(self) -> None:
        """Cancel every runner, discard what the queues hold, and wake every blocked `put` and `get`."""
        self._end(discard=True)

    def sleep_blocking(self, seconds: float) -> bool:
        """Sleep in a thread, but wake on cancellation. Returns whether all the time passed.

        Args:
            seconds: How long to sleep.
        """
        return not self._cancelled.wait(seconds)

    async def join(self, runner: Runner | None = None) -> None:
        """Wait until a runner has ended or been abandoned.

        Args:
            runner: The runner to wait for. By default, all of them.
        """
        while True:
            with self._lock:
                if (awaited := self._awaited(runner)) is None:
                    return
                done = awaited._done = awaited._done or anyio.Event()
            await done.wait()

    def join_blocking(self, runner: Runner | None = None) -> None:
        """`join` for the thread that entered a plain `with`.

        Args:
            runner: The runner to wait for. By default, all of them.
        """
        while True:
            with self._lock:
                if (awaited := self._awaited(runner)) is None:
                    return
                if (left := awaited._deadline - time.monotonic()) > 0:
                    self._exits.wait(min(left, SIGNAL_SECONDS))
                    continue
            self._report(awaited)

    def _awaited(self, runner: Runner | None) -> Runner | None:
        if runner is None:
            return next(iter(self._runners), None)
        return runner if runner in self._runners else None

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
            # An outer cancellation must reach the runners only through `__aexit__`, which stops them in
            # order.
            with anyio.CancelScope(shield=True):
                await function(*args)

        def start() -> None:
            if self._open:
                group = self._loop.group if isinstance(self._loop, OwnLoop) else self._group
                with as_in_a_task():
                    group.start_soon(shielded, name=name)

        # trio raises Ctrl-C in whichever task is running. This sends it to the main task, as asyncio does.
        if (trio := sys.modules.get("trio.lowlevel")) is not None:
            trio.enable_ki_protection(shielded)
        assert self._loop is not None
        self._loop.call(start)

    def _start_grace(self, runner: Runner) -> None:
        if isinstance(self._loop, OwnLoop) and self.cancelled and not runner._on_loop:
            runner._deadline = time.monotonic() + self.grace  # `join_blocking` enforces this deadline.
        elif runner in self._runners:
            self._spawn(self._expire, runner)

    async def _expire(self, runner: Runner) -> None:
        runner._interrupt()
        with anyio.move_on_after(self.grace):
            await self.join(runner)
        if runner in self._runners:
            self._report(runner)

    def _report(self, runner: Runner) -> None:
        straggler = Straggler(runner.name, runner.stack())
        self.stragglers.append(straggler)
        logger.warning("%s did not stop within %g s; it is in:\n%s", runner.name, self.grace, straggler.stack)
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
            if isinstance(error, KeyboardInterrupt):
                self.cancel()
        runner._on_exit(error)
        with self._lock:
            self._runners.pop(runner, None)
            self._exits.notify_all()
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
