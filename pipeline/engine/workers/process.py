"""Workers that are processes. A thread stands by each, to watch it and to replace it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager

from pipeline.data.chunk import Stopped
from pipeline.data.keys import Key
from pipeline.engine.stats.timeline import Track
from pipeline.engine.workers.calls import run_calls
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.fused import FusedStages
from pipeline.engine.workers.process_pool import ProcessPool
from pipeline.engine.workers.recovery import UNEXPLAINED_DEATHS, Recovery
from pipeline.engine.workers.results import PartialResult, StageCall
from pipeline.engine.workers.supervised import (
    BOARD_BYTES,
    CurrentCall,
    install,
    read_place,
    run_task,
    timed_out,
)
from pipeline.engine.workers.threads import ThreadExecutor, Work
from pipeline.errors import PipelineError, StageError
from runners import WorkerDied
from runners.jax_settings import JaxSettings
from runners.process.pickling import NotSendable
from runners.process.worker import ProcessWorker

logger = logging.getLogger("pipeline")


class _Overdue(Exception):
    def __init__(self, place: CurrentCall) -> None:
        self.place = place


class ProcessExecutor(ThreadExecutor):
    task_seconds = 0.03

    def __init__(self, group: FusedStages) -> None:
        super().__init__(group)
        self._pool = ProcessPool.join(group.contexts[0])
        self._busy: set[ProcessWorker] = set()
        self._closed = False
        self._lock = threading.Lock()
        self._interval = min([0.1, *(max(call.timeout / 4, 0.005) for call in group.calls if call.timeout)])

    def worker(self) -> AbstractContextManager[Work]:
        return contextlib.nullcontext(self._do)

    def close(self) -> None:
        super().close()
        with self._lock:
            if not self._closed:
                self._closed = True
                self._pool.leave()
                for worker in self._busy:
                    worker.kill()

    def _do(self, ticket: WorkItem) -> Iterator[PartialResult]:
        group = self.group
        if not len(ticket.chunk):
            yield from run_calls(group.calls, [], ticket.chunk.keys, ticket.skips, group)
            return
        redo = Recovery(group.calls, ticket)
        while not (yield from self._attempt(redo)):
            group.shared.lanes.current().work(None)

    def _attempt(self, redo: Recovery) -> Generator[PartialResult, None, bool]:
        """Give what is left of a ticket to one worker. Returns whether that finished it."""
        idle, pause = self._pool.take(), 0.0
        with self._using(idle or self._start()) as worker:
            lane = self.group.shared.lanes.current()
            lane.track = Track(worker.pid, self.group.calls[-1].name, f"worker process {worker.pid}")
            watch = functools.partial(self._watch, worker, redo)
            try:
                watch()
                if idle is None:
                    self._install(worker)
                for report in worker.stream(run_task, redo.task(), waiting=watch, interval=self._interval):
                    yield redo.accept(report)
            except WorkerDied as death:
                self._mourn(redo, _place(worker), death)
            except _Overdue as overdue:
                error = timed_out(self.group.calls[overdue.place.stage]).with_traceback(worker.stack())
                pause = redo.timed_out(overdue.place, error)
            except NotSendable as error:
                if redo.careful:
                    raise self._failure(0, f"an item or its result cannot be sent: {error}", redo) from error
                redo.take_care()
            else:
                return True
            worker.kill()
        self.group.pause(pause)
        return False

    def _start(self) -> ProcessWorker:
        try:
            return ProcessWorker(deferred=["pipeline"], environment=JaxSettings.current().environment())
        except OSError as error:
            raise self._failure(0, f"a worker process could not be started: {error}") from error

    @contextlib.contextmanager
    def _using(self, worker: ProcessWorker) -> Iterator[ProcessWorker]:
        """`close` kills the worker within the block, and so does leaving it with an exception."""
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
        # Together, so that what the functions share here they share there.
        if (error := _refusal(worker, self.group.calls)) is None:
            return
        culprit = 0
        if len(self.group.calls) > 1:
            with self._using(self._start()) as spare:
                refusals = (_refusal(spare, [call]) for call in self.group.calls)
                culprit, error = next((each for each in enumerate(refusals) if each[1]), (0, error))
                spare.kill()
        raise self._failure(
            culprit,
            f"its function cannot be sent to a worker process: {error}. Create locks, open files and "
            'connections inside the function, or use runner="thread"',
        ) from error

    def _watch(self, worker: ProcessWorker, redo: Recovery) -> None:
        """Tell the stall watchdog what the worker is doing, and raise if a call is past its timeout."""
        lane, place = self.group.shared.lanes.current(), _place(worker)
        stack = functools.partial(_format_stack, worker)
        if place is None:
            if lane.stage is None or lane.key is not None:
                lane.work(self.group.calls[0].name, None, stack)
        elif time.monotonic() > place.deadline:
            raise _Overdue(place)
        elif getattr(lane.key, "place", None) != place:
            lane.work(self.group.calls[place.stage].name, _KeyAt(redo, place), stack)
            lane.since -= time.monotonic() - place.since

    def _mourn(self, redo: Recovery, place: CurrentCall | None, death: WorkerDied) -> None:
        if self._closed:
            raise Stopped
        if place is None:
            if not redo.died_between_calls():
                message = f"{death} outside the stage's function, {UNEXPLAINED_DEATHS} times in a row"
                raise self._failure(0, message, redo) from death
            logger.warning('stage "%s": %s; its work is being redone', self.group.calls[0].name, str(death))
        elif redo.died(place, death):
            name, key = self.group.calls[place.stage].name, redo.key(place.path)
            logger.warning('stage "%s" on %s: %s; its work is being redone', name, key, str(death))

    def _failure(self, stage: int, message: str, redo: Recovery | None = None) -> PipelineError:
        key = None if redo is None else redo.next_key()
        return self.group.contexts[stage].blame(StageError(message, key=key))


@dataclasses.dataclass
class _KeyAt:
    redo: Recovery
    place: CurrentCall

    def __call__(self) -> Key:
        return self.redo.key(self.place.path)


def _refusal(worker: ProcessWorker, calls: Sequence[StageCall]) -> NotSendable | None:
    try:
        list(worker.stream(install, calls))
    except NotSendable as error:
        return error
    return None


def _place(worker: ProcessWorker) -> CurrentCall | None:
    # The worker may be writing; two readings that agree were not torn.
    board = worker.board(BOARD_BYTES)
    return read_place(board) if board == worker.board(BOARD_BYTES) else None


def _format_stack(worker: ProcessWorker) -> str:
    return "".join(traceback.format_tb(worker.stack()))
