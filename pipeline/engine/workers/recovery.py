"""The process and Dask executors share this code, which recovers the work of a worker that has died.

A work item goes on in another worker from the last result that arrived, so no item is lost or repeated.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.data.chunk import Chunk, Stopped
from pipeline.data.columns import rows_of
from pipeline.data.keys import Key, RowKeys
from pipeline.data.unread import Unread
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.local import ThreadExecutor
from pipeline.engine.workers.messages import Failure, Lineage, PartialResult, StageCall
from pipeline.engine.workers.retries import backoff
from pipeline.engine.workers.worker_loop import (
    GIVEN_UP,
    CurrentCall,
    RecordLimits,
    RecordPath,
    ResultMessage,
    WorkProgress,
    WorkRequest,
    paths_of,
)
from pipeline.errors import PipelineError, StageError
from runners.process.pickling import NotSendable, round_trip

DEATHS = 3
"""A record fails once this many workers have died on it, or as many as it has attempts if that is more."""

UNEXPLAINED_DEATHS = 5
"""The stage fails once this many workers in a row have died outside any call, with no progress in between."""

logger = logging.getLogger("pipeline")


class WorkInterrupted(Exception):
    """A worker died with `error` during `call`, or between calls. A `TimeoutError` means that it was killed.

    If it was not `watched`, its status board is lost, so nothing is known of the cause.
    """

    def __init__(self, error: Exception, call: CurrentCall | None, watched: bool = True) -> None:
        self.error = error
        self.call = call
        self.watched = watched


class RemoteExecutor(ThreadExecutor):
    """Each thread of the pool sends a work item to a worker, and to others until one finishes it.

    A subclass gives `send`.
    """

    _last_loss = ""

    def send(self, recovery: Recovery) -> Iterator[PartialResult]:
        """Run `recovery.request()` on one worker. May raise `WorkInterrupted` or `NotSendable`."""
        raise NotImplementedError

    def execute(self, work: WorkItem) -> Iterator[PartialResult]:
        if not len(work.chunk):
            work.chunk = Chunk([], work.chunk.keys, work.chunk.marks)
            yield from super().execute(work)
            return
        recovery = Recovery(self.stages.calls, work)
        while True:
            try:
                yield from self.send(recovery)
                return
            except WorkInterrupted as interruption:
                self.on_worker_lost(recovery, interruption)
            except NotSendable as error:
                self.on_not_sendable(recovery, error)
            self.stages.run_state.activities.current().work(None)

    def check(self) -> None:
        if self.stages.cancelled or self.stages.run_state.coordinator.cancelled:
            raise Stopped

    def on_worker_lost(self, recovery: Recovery, interruption: WorkInterrupted) -> None:
        """Charge the loss to the record that caused it, if any. Raises if no other worker is worth trying."""
        self.check()
        error, call, calls = interruption.error, interruption.call, self.stages.calls
        recovery.interrupted = True
        if call is not None and isinstance(error, TimeoutError):
            self.stages.pause(recovery.timed_out(call, error))
        elif call is not None:
            if recovery.died(call, error):
                name, key = calls[call.stage].name, recovery.key(call.path)
                logger.warning('stage "%s" on %s: %s; its work is being redone', name, key, str(error))
        elif interruption.watched and not recovery.died_between_calls():
            message = f"{error} outside the stage's function, {UNEXPLAINED_DEATHS} times in a row"
            raise self.failure(0, message, recovery.next_key()) from error
        elif interruption.watched or str(error) != self._last_loss:
            # An unwatched worker may have had several work items, and one warning is enough for them all.
            self._last_loss = str(error)
            logger.warning('stage "%s": %s; its work is being redone', calls[0].name, str(error))

    def on_not_sendable(self, recovery: Recovery, error: NotSendable) -> None:
        """Make the next try look for items that cannot be pickled. Raises if the last try did so."""
        if recovery.check_picklable:
            message = f"an item or its result cannot be sent: {error}"
            raise self.failure(0, message, recovery.next_key()) from error
        recovery.check_picklable = True
        if not isinstance(recovery.data, Unread):
            recovery.give_up_unpicklable_inputs()

    def failure(self, stage: int, message: str, key: Key | None = None) -> PipelineError:
        return self.stages.contexts[stage].blame(StageError(message, key=key))


class Recovery:
    """The progress of one work item, and the crashes and timeouts that each of its records has caused."""

    def __init__(self, calls: Sequence[StageCall], work: WorkItem) -> None:
        self.data = work.chunk.data
        self.check_picklable = False
        self.interrupted = False
        self.lineage: Sequence[Lineage] = ()
        """The lineage of the last result that arrived."""
        self._calls = calls
        self._keys, self._rows = work.chunk.keys, work.rows
        self._start = WorkProgress(0, [0] * len(calls), work.skips)
        self._limits: dict[tuple[int, RecordPath], RecordLimits] = {}
        self._errors: dict[tuple[int, RecordPath], BaseException] = {}
        self._deaths: dict[tuple[int, RecordPath], tuple[int, int]] = {}
        self._unexplained: tuple[int, WorkProgress | None] = 0, None

    def request(self) -> WorkRequest:
        """Return the request that has a worker do the rest of the work item."""
        # A worker needs keys only to make random numbers, for a function that takes them, or for batches.
        wanted = any(call.seed is not None or call.keyed or call.batching for call in self._calls)
        keys = self._keys.compact() if wanted else RowKeys("", range(len(self._keys)))
        # After a death every result is sent at once, so that a worker that cannot last long still gets on.
        joins = self._rows is not None and not self.interrupted
        return WorkRequest(
            self.data, keys, self._progress(), self._limits, self.check_picklable, self._rows, joins
        )

    def accept(self, message: ResultMessage) -> PartialResult:
        """Note the progress in a worker's message, and return it as a `PartialResult` with keys."""
        self.lineage = message.lineage
        keys = [self._keys]
        for step in message.lineage:
            keys.append(step.keys(keys[-1]))
        failures = []
        for owner, error, member in message.failures:
            stage = max(owner, 0)
            at = message.lineage[stage].stop
            key = keys[stage][at]
            if member is not None and key.members is not None:
                key = key.members[member]
            else:
                [path] = paths_of(message.lineage[:stage], np.array([at]))
                error = self._errors.pop((stage, path), error)
                # The progress so far ends just before this record, which must not get a second chance.
                self._limits[stage, path] = GIVEN_UP
            if error is not None:
                failures.append(Failure(owner, key, error, member))
        return PartialResult(
            message.data,
            keys[-1],
            message.lineage,
            message.seconds,
            failures,
            message.read_seconds,
            message.written,
        )

    def key(self, path: RecordPath) -> Key:
        key = self._keys[path[0]]
        return dataclasses.replace(key, child=(*key.child, *path[1:]), members=None) if path[1:] else key

    def next_key(self) -> Key:
        """Return the key of the first unfinished input."""
        return self._keys[min(self._progress().first, len(self._keys) - 1)]

    def died(self, call: CurrentCall, error: Exception) -> bool:
        """Count a worker's death during `call`, and return whether the record gets another try."""
        stage, record = self._calls[call.stage], (call.stage, call.path)
        deaths, child = self._deaths.get(record, (0, 0))
        if call.child > child and self._progress().skips.get(stage.name, 0) > child:
            deaths = 0  # A long flat_map has got past the point of the last death.
        self._deaths[record] = deaths + 1, call.child
        if deaths + 1 < max(DEATHS, stage.retries + 1):
            return True
        error.args = (f"{error}; {deaths + 1} workers have died on this record",)
        self._give_up(call, error)
        return False

    def died_between_calls(self) -> bool:
        """Count a worker's death outside any call, and return whether another worker is worth trying."""
        deaths, then = self._unexplained
        now = self._progress()
        self._unexplained = deaths + 1 if then == now else 1, now
        return self._unexplained[0] < UNEXPLAINED_DEATHS

    def timed_out(self, call: CurrentCall, error: Exception) -> float:
        """Note that a worker was killed because `call` took too long, and return the seconds to back off."""
        stage = self._calls[call.stage]
        if call.attempt >= stage.retries or not stage.pacing.retries_on(error):
            self._give_up(call, error)
            return 0.0
        record = call.stage, call.path
        self._limits[record] = self._limits.get(record, RecordLimits())._replace(
            first_attempt=call.attempt + 1
        )
        return backoff(stage, call.attempt)

    def give_up_unpicklable_inputs(self) -> None:
        self.data = rows = list(rows_of(self.data))
        for i, row in enumerate(rows):
            try:
                round_trip(row)
            except NotSendable as error:
                rows[i] = None
                self._limits[0, (i,)] = GIVEN_UP
                self._errors[0, (i,)] = NotSendable(f"the item cannot be sent to a worker process: {error}")

    def _give_up(self, call: CurrentCall, error: Exception) -> None:
        # The children before the fatal one still come out, as they do before an exception.
        self._limits[call.stage, call.path] = RecordLimits(call.attempt, call.child)
        self._errors[call.stage, call.path] = error

    def _progress(self) -> WorkProgress:
        if not self.lineage:
            return self._start
        i = len(self.lineage[-1].parents)
        before, skips = [], {}
        for call, step in zip(reversed(self._calls), reversed(self.lineage), strict=True):
            before.append(step.before + i)
            i, skips[call.name] = step.locate(i)
        return WorkProgress(i, before[::-1], skips)
