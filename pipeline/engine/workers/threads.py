"""Workers that are threads."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from pipeline.data.chunk import Stopped
from pipeline.engine.workers.calls import run_calls
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.fused import FusedStages
from pipeline.engine.workers.results import PartialResult
from runners import Queue, QueueClosed, ThreadRunner

# Each piece wakes two other threads, which for shorter ones costs a tenth of the work.
_PIECE_SECONDS = 0.008

Work = Callable[[WorkItem], Iterator[PartialResult]]


class ThreadExecutor:
    """Long-lived threads, started as the tickets come. In a subclass, each may pass its work elsewhere."""

    task_seconds = 0.016

    def __init__(self, group: FusedStages) -> None:
        self.group = group
        self._tickets: Queue[WorkItem] = Queue(sys.maxsize)
        self._threads = 0
        self._numbers = itertools.count(1)
        self._staffing = threading.Lock()

    def worker(self) -> AbstractContextManager[Work]:
        """One thread's way of doing a ticket, for as long as the thread lives."""
        calls, watch = self.group.calls, self.group
        return contextlib.nullcontext(
            lambda ticket: run_calls(
                calls, ticket.chunk.rows(), ticket.chunk.keys, ticket.skips, watch, _PIECE_SECONDS
            )
        )

    def task_size(self, seconds_per_item: float) -> int:
        return int(self.task_seconds / (seconds_per_item + 1e-9))

    def capacity(self, task_size: int) -> int:
        return self.group.workers * task_size

    def submit(self, ticket: WorkItem) -> None:
        self._tickets.put_blocking(ticket)
        if self._threads < self.group.workers:
            with self._staffing:
                self._threads += 1
            number = next(self._numbers)
            name = f"pipectl {self.group.calls[-1].name} worker {number}"
            self.group.shared.coordinator.start(ThreadRunner(self._work, number, name=name))

    def resume(self) -> None:
        """Threads never paused for the budget: each waits for room in its own ticket."""

    def close(self) -> None:
        self._tickets.cancel()

    def _is_spare(self) -> bool:
        """Whether the calling thread must leave, now that there are to be fewer."""
        with self._staffing:
            spare = self._threads > self.group.workers
            self._threads -= spare
        return spare

    def _work(self, number: int) -> None:
        lane, warm = self.group.shared.lanes.current(), False
        with contextlib.suppress(Stopped, QueueClosed), self.worker() as work:
            for ticket in self._tickets:
                if not warm:
                    self.group.warming.add(number)
                try:
                    for piece in work(ticket):
                        lane.work(None)
                        ticket.pieces.put_blocking(ticket.made(piece))
                except Exception as error:
                    ticket.fail(error)
                if not warm:
                    self.group.warming.discard(number)
                    warm = True
                ticket.pieces.close()
                lane.work(None)
                ticket = piece = None  # type: ignore[assignment]  # An idle worker holds no data.
                if self._threads > self.group.workers and self._is_spare():
                    return
