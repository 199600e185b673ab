"""The process executor for stages with classes. Its workers are asked to stop, so that they can clean up."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Iterator

from pipeline.data.chunk import Stopped
from pipeline.engine.workers.instances.lifetimes import Lifetimes
from pipeline.engine.workers.messages import PartialResult, StageCall
from pipeline.engine.workers.process import ProcessExecutor, current_call
from pipeline.engine.workers.recovery import Recovery
from pipeline.engine.workers.stage_group import FusedStages
from pipeline.engine.workers.worker_loop import CurrentCall, close_instances
from pipeline.errors import PipelineError, StageError
from runners import WorkerDied
from runners.process.pickling import NotSendable
from runners.process.remote_errors import portable_error
from runners.process.worker import ProcessWorker

_WATCH_SECONDS = 0.1
logger = logging.getLogger("pipeline")


class _OwnProcess:
    """The worker process of one kept thread. `call` is that of its last stage with a class."""

    def __init__(self, call: StageCall, lifetimes: Lifetimes) -> None:
        self.worker: ProcessWorker | None = None
        self.interrupted: list[CurrentCall | None] = []
        self._call, self._lifetimes = call, lifetimes

    def check(self) -> None:
        """Raise `Stopped` once the worker has had all the time that a cancelled run can give it."""
        if self._lifetimes.overdue:
            logger.warning(
                'stage "%s": a worker process was killed before it had cleaned up', self._call.name
            )
            raise Stopped

    def close(self, cause: BaseException | None) -> list[PipelineError]:
        worker, self.worker = self.worker, None
        if worker is None:
            return []
        try:
            [failures] = worker.stream(
                close_instances, cause and portable_error(cause), 0.0, waiting=self.check
            )
            return list(failures)
        except WorkerDied as death:
            failure = StageError(
                f"{death} before it had cleaned up", stage=self._call.name, where=self._call.where
            )
            failure.__cause__ = death
            return [failure]
        except (Stopped, NotSendable):
            worker.kill()
            return []
        finally:
            worker.close()


class InstanceProcessExecutor(ProcessExecutor):
    """Each kept thread has one worker process for the whole run, and replaces it if it dies.

    When the executor closes, a busy worker stops after its current call. When the run ends, that call is
    interrupted.
    """

    def __init__(self, stages: FusedStages) -> None:
        super().__init__(stages)
        self._interval = min(self._interval, _WATCH_SECONDS)

    @property
    def _own(self) -> _OwnProcess:
        assert self._kept is not None
        call = next(call for call in reversed(self.stages.calls) if call.is_class)
        return self._kept.held(lambda: _OwnProcess(call, self.stages.run_state.lifetimes))

    def send(self, recovery: Recovery) -> Iterator[PartialResult]:
        results = super().send(recovery)
        try:
            for result in results:  # noqa: UP028 - `yield from` would close it, and so kill the worker
                yield result
        except GeneratorExit:
            if (worker := self._own.worker) is not None:
                worker.ask_to_stop()
            with contextlib.suppress(Exception, Stopped):
                collections.deque(results, 0)
            raise

    def _take(self) -> ProcessWorker | None:
        return self._own.worker

    def _install(self, worker: ProcessWorker) -> None:
        super()._install(worker)
        self._own.worker = worker

    @contextlib.contextmanager
    def _using(self, worker: ProcessWorker) -> Iterator[ProcessWorker]:
        own = self._own
        try:
            self.check()
            yield worker
        except NotSendable as error:
            if worker is own.worker and worker.idle:
                self.stages.run_state.lifetimes.report(own.close(error))
            raise
        finally:
            if worker is not own.worker or not worker.idle:
                own.worker = None if worker is own.worker else own.worker
                worker.kill()
                worker.close()

    def _watch(self, worker: ProcessWorker, recovery: Recovery) -> None:
        super()._watch(worker, recovery)
        if self._closed and not worker.idle:
            own = self._own
            if worker is not own.worker:  # It has built nothing yet.
                raise Stopped
            own.check()
            worker.ask_to_stop()
            if self.stages.run_state.lifetimes.ended.closed and own.interrupted != [
                call := current_call(worker)
            ]:
                own.interrupted = [call]
                worker.interrupt()
