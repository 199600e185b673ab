"""The executor for `runner="process"`. A thread watches each worker process, and replaces it if it dies."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pipeline.data import buffers
from pipeline.data.chunk import Stopped
from pipeline.data.keys import Key
from pipeline.data.unread import Loader
from pipeline.engine.context import NodeContext
from pipeline.engine.stats.timeline import Track
from pipeline.engine.workers.calls import timed_out
from pipeline.engine.workers.messages import PartialResult, StageCall
from pipeline.engine.workers.recovery import Recovery, RemoteExecutor, WorkInterrupted
from pipeline.engine.workers.stage_group import FusedStages
from pipeline.engine.workers.worker_loop import (
    BOARD_BYTES,
    JOINED_SECONDS,
    CurrentCall,
    install,
    read_board,
    run_request,
)
from runners import ThreadRunner, WorkerDied
from runners.jax_settings import JaxSettings
from runners.process.pickling import NotSendable
from runners.process.rate import ProcessSchedule
from runners.process.worker import ProcessWorker

KEEP_SECONDS = 60.0
"""Idle workers end with the run, or when their stages have not been read for this long."""

_IN_PLACE_SECONDS = 0.4


class ProcessExecutor(RemoteExecutor):
    """Runs work items in worker processes, one at a time in each. Closing it kills those that are busy."""

    work_seconds = 0.03

    def __init__(self, stages: FusedStages) -> None:
        super().__init__(stages)
        self._pool = _IdleProcesses.join(stages.contexts[0], stages.feeds_batches)
        if self._pool.arena is not None:
            stages.write_in_place(self._pool.arena)
        self._busy: set[ProcessWorker] = set()
        self._closed = False
        self._lock = threading.Lock()
        timeouts = [max(call.timeout / 4, 0.005) for call in stages.calls if call.timeout]
        self._interval = min([0.1, *timeouts]) if timeouts or stages.allocator is None else JOINED_SECONDS

    def work_size(self, seconds_per_item: float) -> int:
        # A batch waits for its last row anyway, and each work item costs the driver about a millisecond.
        allocator = self.stages.allocator
        if allocator is not None and allocator.row_bytes and self.stages.ordered:
            return int(_IN_PLACE_SECONDS / (seconds_per_item + 1e-9))
        return super().work_size(seconds_per_item)

    def close(self) -> None:
        super().close()
        with self._lock:
            if not self._closed:
                self._closed = True
                self._pool.leave()
                for worker in self._busy:
                    worker.kill()

    def send(self, recovery: Recovery) -> Iterator[PartialResult]:
        idle = self._take()
        with self._using(idle or self._start()) as worker:
            activity = self.stages.run_state.activities.current()
            activity.track = Track(worker.pid, self.stages.calls[-1].name, f"worker process {worker.pid}")
            watch = functools.partial(self._watch, worker, recovery)
            try:
                watch()
                if idle is None:
                    self._install(worker)
                messages = worker.stream(
                    run_request, recovery.request(), waiting=watch, interval=self._interval
                )
                yield from map(recovery.accept, messages)
            except WorkerDied as death:
                raise WorkInterrupted(death, current_call(worker)) from None

    def _take(self) -> ProcessWorker | None:
        return self._pool.take()

    def _start(self) -> ProcessWorker:
        environment = JaxSettings.current().environment()
        schedules = [call.schedule for call in self.stages.calls]
        files = [each.descriptor for each in schedules if isinstance(each, ProcessSchedule)]
        try:
            return ProcessWorker(
                deferred=["pipeline"], environment=environment, arena=self._pool.arena, inherited=files
            )
        except OSError as error:
            raise self.failure(0, f"a worker process could not be started: {error}") from error

    @contextlib.contextmanager
    def _using(self, worker: ProcessWorker) -> Iterator[ProcessWorker]:
        """Mark `worker` as busy during the block, and then return it to the idle pool.

        If the block raises or the worker has been killed, it is shut down instead.
        """
        sound = False
        try:
            with self._lock:
                if self._closed:
                    raise Stopped
                self._busy.add(worker)
            yield worker
            sound = True
        finally:
            with self._lock:
                self._busy.discard(worker)
            if sound and not worker.killed:
                self._pool.put(worker)
            else:
                worker.kill()
                worker.close()

    def _install(self, worker: ProcessWorker) -> None:
        # The functions go in one pickle, so that an object that they share is also shared in the worker.
        if (error := _try_install(worker, self.stages.calls, self.stages.loader)) is None:
            return
        culprit = 0
        if len(self.stages.calls) > 1:
            with self._using(self._start()) as spare:
                errors = (_try_install(spare, [call], None) for call in self.stages.calls)
                culprit, error = next((each for each in enumerate(errors) if each[1]), (0, error))
                spare.kill()
        raise self.failure(
            culprit,
            f"its function cannot be sent to a worker process: {error}. Create locks, open files and "
            'connections inside the function, or use runner="thread"',
        ) from error

    def _watch(self, worker: ProcessWorker, recovery: Recovery) -> None:
        """Tell the stall watchdog what the worker is doing, and raise if a call is past its timeout."""
        activity, calls = self.stages.run_state.activities.current(), self.stages.calls
        call = current_call(worker)
        stack = functools.partial(_format_stack, worker)
        if call is None:
            if activity.stage is None or activity.key is not None:
                activity.work(calls[0].name, None, stack)
            self.stages.note_rate_wait()
        elif time.monotonic() > call.deadline:
            raise WorkInterrupted(timed_out(calls[call.stage]).with_traceback(worker.stack()), call)
        elif getattr(activity.key, "call", None) != call:
            activity.work(calls[call.stage].name, _KeyOfCall(recovery, call), stack)
            activity.since -= time.monotonic() - call.since


@dataclasses.dataclass
class _KeyOfCall:
    recovery: Recovery
    call: CurrentCall

    def __call__(self) -> Key:
        return self.recovery.key(self.call.path)


def _try_install(
    worker: ProcessWorker, calls: Sequence[StageCall], loader: Loader | None
) -> NotSendable | None:
    try:
        list(worker.stream(install, calls, loader))
    except NotSendable as error:
        return error
    return None


def current_call(worker: ProcessWorker) -> CurrentCall | None:
    # The worker may be writing; two readings that agree were not torn.
    board = worker.board(BOARD_BYTES)
    return read_board(board) if board == worker.board(BOARD_BYTES) else None


def _format_stack(worker: ProcessWorker) -> str:
    return "".join(traceback.format_tb(worker.stack()))


class _IdleProcesses:
    """The idle workers of one group of stages, kept from one reading to the next.

    Get it with `join`, and `leave` it when the reading ends. Any thread may use it.
    """

    _pools: ClassVar[dict[NodeContext, _IdleProcesses]] = {}
    _lock = threading.Lock()

    def __init__(self, context: NodeContext, shares: bool) -> None:
        self._context = context
        self.arena = buffers.shared_arena() if shares else None
        """The memory that these workers write batches to, if they do."""
        self._idle: list[ProcessWorker] = []
        self._readings = 0
        self._left = 0.0

    @classmethod
    def join(cls, context: NodeContext, shares: bool) -> _IdleProcesses:
        with cls._lock:
            if (pool := cls._pools.get(context)) is None:
                pool = cls(context, shares)
                context.coordinator.start(ThreadRunner(pool._keep, name=f"pipectl {context.name} processes"))
                cls._pools[context] = pool
            pool._readings += 1
        return pool

    def leave(self) -> None:
        with self._lock:
            self._readings -= 1
            self._left = time.monotonic()

    def take(self) -> ProcessWorker | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def put(self, worker: ProcessWorker) -> None:
        with self._lock:
            if self._pools.get(self._context) is self:
                self._idle.append(worker)
                return
        worker.close()

    def _keep(self) -> None:
        while True:
            running = self._context.coordinator.sleep_blocking(KEEP_SECONDS / 4)
            with self._lock:
                if not running or (not self._readings and time.monotonic() - self._left > KEEP_SECONDS):
                    del self._pools[self._context]
                    workers, self._idle = self._idle, []
                    break
        ProcessWorker.close_all(workers)
