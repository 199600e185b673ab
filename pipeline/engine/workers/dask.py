"""The executor for `runner="dask"`, and a run's connection to the cluster.

If a file source comes straight before the stages, the workers read the files too, and the driver passes on
only references to them.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from pipeline.data.chunk import Position, Stopped
from pipeline.data.unread import Delegable, Loader
from pipeline.definition.item_stage import Unset
from pipeline.engine.context import NodeContext
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.instances.local import Instances
from pipeline.engine.workers.messages import PartialResult
from pipeline.engine.workers.recovery import Recovery, RemoteExecutor, WorkInterrupted
from pipeline.engine.workers.stage_group import FusedStages, StageGroup
from pipeline.engine.workers.worker_loop import ResultMessage, close_instances, read_board, run_request
from pipeline.errors import DefinitionError, PipelineError, StageError
from runners import ThreadRunner, WorkerDied
from runners.dask.cluster import Broadcast, ClusterError, DaskCluster, WorkerLost
from runners.dask.rate import ClusterSchedule
from runners.process.pickling import NotSendable
from runners.process.remote_errors import portable_error
from runners.process.server import WorkerScope

_STALLED_SECONDS = 30.0
logger = logging.getLogger("pipeline")


def connect(target: Any, context: NodeContext) -> DaskCluster:
    """A connection to the cluster `target`, which closes when the run ends."""
    try:
        cluster = DaskCluster(target, ["pipeline"], context.check)
    except ClusterError as error:
        raise PipelineError(context.redact(str(error))) from None
    except (OSError, WorkerDied) as error:
        raise PipelineError(f"a local cluster could not be started: {error}") from error

    def watch() -> None:
        with contextlib.closing(cluster):
            with contextlib.suppress(Stopped):
                cluster.watch(context.coordinator.sleep_blocking)
            if context.coordinator.cancelled:
                context.run_state.lifetimes.wait()

    try:
        context.coordinator.start(ThreadRunner(watch, name="pipectl cluster"))
    except BaseException:
        cluster.close()
        raise
    return cluster


class ClusterJob:
    """One group of stages on a cluster, for a whole run. It sends their functions to each worker once.

    It is also the `Workers` that the group's source may read on.
    """

    def __init__(self, cluster: DaskCluster, group: StageGroup) -> None:
        self.cluster = cluster
        self.group = group
        self.loader: Loader | None = None
        self._no_state = Broadcast(None)
        self._state: Broadcast | None = None

    @property
    def size(self) -> int:
        return max(1, self.cluster.threads)

    def stream(self, function: Callable[..., Any], *args: Any) -> Generator[Any]:
        assert self.group.source is not None
        context = self.group.source[1]
        return self.cluster.stream(
            self._no_state, _call, function, *args, label=context.name, check=context.check, urgent=True
        )

    def worker_state(self, stages: FusedStages) -> Broadcast:
        """Return what each worker is sent once: the calls, and the source's loader if workers read it."""
        if self._state is not None:
            return self._state
        if (reader := self.group.delegable) is not None:
            with stages.contexts[0].waiting():
                self.loader = reader.delegate(self)
        if (source := self.group.source) is not None and isinstance(source[0], Delegable):
            source[1].note("reader", "the driver" if self.loader is None else "the cluster")
        for call in stages.calls:
            if isinstance(call.schedule, ClusterSchedule):
                self.cluster.share(call.schedule)
        try:
            self._state = Broadcast((Instances(stages.calls), self.loader))
        except NotSendable as error:
            culprit = next((i for i, call in enumerate(stages.calls) if not _sendable(call)), 0)
            raise _unsendable(stages.contexts[culprit], error) from error
        if stages.has_classes:
            name = f"pipectl {stages.calls[0].name} clean-up"
            lifetimes = stages.run_state.lifetimes
            lifetimes.start(ThreadRunner(self._clean_up_at_end, self._state, name=name))
        return self._state

    def _clean_up_at_end(self, state: Broadcast) -> None:
        context = self.group.contexts[0]
        lifetimes = context.run_state.lifetimes

        def check() -> None:
            if lifetimes.overdue:
                raise ClusterError("the grace period is over")

        next(lifetimes.ended, None)
        with lifetimes.cleaning_up():
            try:
                patience = context.coordinator.grace / 2
                cause = lifetimes.failure and portable_error(lifetimes.failure)
                for failures in self.cluster.everywhere(state, close_instances, cause, patience, check=check):
                    lifetimes.report(failures)
            except (ClusterError, NotSendable) as error:
                logger.warning(
                    'stage "%s" may not have cleaned up on every Dask worker: %s', context.name, error
                )


def _sendable(value: Any) -> bool:
    try:
        Broadcast(value)
    except NotSendable:
        return False
    return True


def _unsendable(context: NodeContext, error: NotSendable) -> PipelineError:
    advice = "Create locks, open files and connections inside the function, and install the same packages"
    message = f"its function cannot be sent to a Dask worker: {error}. {advice} on the workers"
    return context.blame(StageError(message))


class DaskExecutor(RemoteExecutor):
    """Runs work items on a cluster's workers, following the cluster's size as it changes.

    Keeping a worker's status board costs a message to the scheduler for each call. So a work item gets one
    only after it has lost a worker, and from then on it runs alone on its worker.
    """

    work_seconds = 0.25

    def __init__(self, job: ClusterJob, position: Position) -> None:
        super().__init__(FusedStages(job.group, position))
        self._job = job
        self._state = job.worker_state(self.stages)
        self.stages.read_with(job.loader)
        asked = [stage.workers for stage in job.group.stages if not isinstance(stage.workers, Unset | str)]
        self._asked = max(asked, default=None)
        self._resize()

    def _kept_threads(self) -> None:
        """The instances are on the cluster, so these threads hold none."""

    def submit(self, work: WorkItem) -> Iterator[PartialResult]:
        self._resize()
        return super().submit(work)

    def delegate(self, reader: Delegable) -> None:
        reader.delegate(self._job)

    def replace_stalled(self, waited: float) -> None:
        if waited > _STALLED_SECONDS and self.stages.stalled >= self._job.size:
            raise self.failure(
                0,
                f"all {self._job.size} of the cluster's threads wait with more output than their lanes can "
                "hold; give the cluster a thread for each lane, or yield less for each item",
            )
        super().replace_stalled(waited)

    def _resize(self) -> None:
        size = self._job.size
        self.stages.set_workers(min(self._asked or size, size))
        # With a second work item waiting at each worker, none is idle while a result travels.
        self.stages.workers = self._asked if self._asked and self._asked < size else 2 * size

    def send(self, recovery: Recovery) -> Iterator[PartialResult]:
        name, alone = self.stages.calls[0].name, recovery.interrupted
        activity = self.stages.run_state.activities.current()
        activity.work(name, recovery.next_key, _no_stack)
        replies = self._job.cluster.stream(
            self._state,
            run_request,
            recovery.request(),
            label=name,
            check=self._waiting_for_reply,
            alone=alone,
        )
        try:
            with contextlib.closing(replies):
                for message in replies:
                    yield self._accept(recovery, message)
                    activity.work(name, recovery.next_key, _no_stack)
        except WorkerLost as loss:
            raise WorkInterrupted(loss, read_board(loss.board), watched=alone) from None
        except ClusterError as error:
            self.check()
            raise self.failure(0, str(error)) from error.__cause__

    def _waiting_for_reply(self) -> None:
        self.check()
        self.stages.note_rate_wait()

    def on_not_sendable(self, recovery: Recovery, error: NotSendable) -> None:
        if recovery.check_picklable and not recovery.lineage:
            # Each item and result has been checked, and no reply came, so the function is to blame.
            raise _unsendable(self.stages.contexts[0], error) from error
        super().on_not_sendable(recovery, error)

    def _accept(self, recovery: Recovery, message: ResultMessage) -> PartialResult:
        result = recovery.accept(message)
        for failure in result.failures:
            if isinstance(failure.error, DefinitionError) and self.stages.calls[failure.stage].keyed:
                raise failure.error
        return result


def _no_stack() -> str:
    return "  a task on the cluster that starts at this record; Client.call_stack() shows where it is\n"


def _call(scope: WorkerScope, function: Callable[..., Iterable[Any]], *args: Any) -> Iterable[Any]:
    return function(*args)
