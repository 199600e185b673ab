"""`Lifetimes` keeps a run's instances from one pass to the next, and ends them all with the run."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from pipeline.errors import PipelineError
from runners import Coordinator, Queue
from runners.coordinator import Runner

T = TypeVar("T")

_POLL_SECONDS = 0.05
_SHARE_OF_GRACE = 0.8
"""Remote clean-up is given up this early, so that the thread that waits for it is not abandoned."""


class Closable(Protocol):
    def close(self) -> None: ...


class Lifetimes:
    """The runners that hold a run's instances. Each cleans up once `ended` is closed.

    That happens in `finish` when the data has ended or drained, and otherwise when the run is cancelled.
    A failure to clean up fails the run either way.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self.ended: Queue[None] = Queue()
        """Stays empty. Threads and tasks iterate it to wait for the end."""
        self.inline = contextlib.ExitStack()
        """Cleans up the instances that have no worker. Only the thread of the last stage uses it."""
        self.failure: BaseException | None = None
        """The error that is ending the run, which the instances are told of. Set it before they end."""
        self._coordinator = coordinator
        self._kept: dict[Hashable, Any] = {}
        self._executors: weakref.WeakSet[Closable] = weakref.WeakSet()
        self._failures: list[PipelineError] = []
        self._alive = self._cleaning = 0
        self._deadline = math.inf
        self._changed = threading.Condition()
        coordinator.attach(self)

    def kept(self, name: Hashable, make: Callable[[], T]) -> T:
        """What `make`, which must not block, gave for `name` the first time. Lanes and epochs share it."""
        with self._changed:
            if name not in self._kept:
                self._kept[name] = make()
            return self._kept[name]  # type: ignore[no-any-return]

    def close_at_end(self, executor: Closable) -> None:
        with self._changed:
            self._executors.add(executor)

    def start(self, runner: Runner) -> None:
        """Start a runner that holds instances. It must end with a `cleaning_up` block."""
        with self._changed:
            self._alive += 1
        self._coordinator.start(runner)

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        with self._changed:
            self._cleaning += 1
        try:
            yield
        finally:
            with self._changed:
                self._cleaning -= 1
                self._alive -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
            raise

    def report(self, failures: Iterable[PipelineError]) -> None:
        for failure in failures:
            self._failures.append(failure)
            self._coordinator.request_stop(failure)

    @property
    def overdue(self) -> bool:
        """Whether the run was cancelled so long ago that a remote worker's clean-up must be given up."""
        return time.monotonic() > self._deadline

    def finish(self) -> None:
        """End every instance, and raise the first failure to clean up. Call it in the last stage's thread.

        Clean-up may take any time, but a call that is still under way gets only the grace period.
        """
        if not (self._kept or self._alive):
            return
        self.failure = self.failure or self._coordinator.error
        self._end()
        self.inline.close()
        deadline = time.monotonic() + self._coordinator.grace
        self._wait(lambda: self._coordinator.cancelled or not (self._cleaning or time.monotonic() < deadline))
        if self._failures and not self._coordinator.cancelled:
            raise self._failures[0]

    def wait(self) -> None:
        """Wait until the instances of a cancelled run have been cleaned up, or are overdue."""
        self._wait(lambda: self.overdue)

    def _wait(self, give_up: Callable[[], bool]) -> None:
        with self._changed:
            while self._alive and not give_up():
                self._changed.wait(_POLL_SECONDS)

    def cancel(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _SHARE_OF_GRACE * self._coordinator.grace)
        self._end()

    close = cancel

    def _end(self) -> None:
        with self._changed:
            executors = list(self._executors)
        for executor in executors:
            executor.close()
        self.ended.close()
