"""Threads that outlast their executors, so that an instance is built, called and left in one thread."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from pipeline.engine.run_state import RunState
from pipeline.errors import PipelineError
from runners import Queue, ThreadRunner


class Held(Protocol):
    def close(self, failure: BaseException | None, /) -> Iterable[PipelineError]:
        """Clean up after the run's `failure`, if it has one, and return the errors of doing so."""


class Borrower(Protocol):
    @property
    def threads_in_use(self) -> int: ...


H = TypeVar("H", bound=Held)


class KeptThreads:
    """Lends threads to the executors of one group. Each thread holds its instances until the run ends."""

    def __init__(self, run_state: RunState, stage: str) -> None:
        self._run_state, self._stage = run_state, stage
        self._jobs: Queue[Callable[[], None]] = Queue(sys.maxsize)
        self._borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()
        self._threads = 0
        self._local = threading.local()
        self._lock = threading.Lock()
        run_state.lifetimes.close_at_end(self._jobs)

    def lend(self, borrower: Borrower, job: Callable[[], None]) -> None:
        """Run `job` in a thread. One that is still on its way back from a closed executor is waited for."""
        if self._run_state.lifetimes.ended.closed:
            self._jobs.close()
        self._jobs.put_blocking(job)
        with self._lock:
            self._borrowers.add(borrower)
            if self._threads < sum(each.threads_in_use for each in self._borrowers):
                self._threads += 1
                name = f"pipectl {self._stage} worker {self._threads}"
                self._run_state.lifetimes.start(ThreadRunner(self._serve, name=name))

    def held(self, make: Callable[[], H]) -> H:
        """What the calling thread holds, which it makes the first time."""
        if not hasattr(self._local, "held"):
            self._local.held = make()
        held: H = self._local.held
        return held

    def _serve(self) -> None:
        lifetimes, activity = self._run_state.lifetimes, self._run_state.activities.current()
        job: Any
        try:
            for job in self._jobs:
                job()
                job = None  # It refers to its executor.
                activity.work(None)
        finally:
            with lifetimes.cleaning_up():
                if hasattr(self._local, "held"):
                    activity.work(self._stage)
                    lifetimes.report(self._local.held.close(lifetimes.failure))
                    activity.work(None)
