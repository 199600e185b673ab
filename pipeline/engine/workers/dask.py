"""Workers that belong to a Dask cluster. A thread here sees each ticket through, however many are lost."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from pipeline.data.chunk import Chunk, Marks, Position, Stopped
from pipeline.data.position import AHEAD, COUNTS
from pipeline.definition.item_stage import ItemStage, Unset
from pipeline.definition.nodes import Reader
from pipeline.engine.context import NodeContext
from pipeline.engine.stream import Stream
from pipeline.engine.workers.calls import run_calls
from pipeline.engine.workers.dask_work import Equipment, errand, work
from pipeline.engine.workers.dispatch import Dispatcher
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.fused import FusedStages, Upstream
from pipeline.engine.workers.recovery import UNEXPLAINED_DEATHS, Recovery
from pipeline.engine.workers.results import PartialResult
from pipeline.engine.workers.supervised import ResultMessage, read_place
from pipeline.engine.workers.threads import ThreadExecutor, Work
from pipeline.errors import DataError, DefinitionError, PipelineError, StageError
from pipeline.sources.reading.remote_read import Delegable, Unread
from runners import ThreadRunner, WorkerDied
from runners.dask.cluster import Broadcast, ClusterError, DaskCluster, WorkerLost
from runners.process.pickling import NotSendable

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
        with contextlib.closing(cluster), contextlib.suppress(Stopped):
            cluster.watch(context.coordinator.sleep_blocking)

    try:
        context.coordinator.start(ThreadRunner(watch, name="pipectl cluster"))
    except BaseException:
        cluster.close()
        raise
    return cluster


class ClusterJob:
    """Some fused stages on a cluster, for a whole run. `source` is the one straight before them, if any.

    It is also the `Workers` of that source.
    """

    def __init__(
        self,
        cluster: DaskCluster,
        stages: Sequence[ItemStage],
        contexts: Sequence[NodeContext],
        source: tuple[Reader, NodeContext] | None,
    ) -> None:
        self.cluster, self.stages, self.contexts, self.source = cluster, stages, contexts, source
        self._errands = Broadcast(None)
        self._shipment: Broadcast | None = None

    @property
    def size(self) -> int:
        return max(1, self.cluster.threads)

    def stream(self, function: Callable[..., Any], *args: Any) -> Generator[Any]:
        assert self.source is not None
        context = self.source[1]
        return self.cluster.stream(
            self._errands, errand, function, *args, label=context.name, check=context.check, urgent=True
        )

    def run(self, upstream: Stream, position: Position) -> Generator[Chunk]:
        group = _ClusterGroup(self, position)
        self._shipment = self._shipment or self._pack(group)
        crew = DaskExecutor(group, self, self._shipment)
        return Dispatcher(group, crew, position.get(self.contexts[0].name)).run(upstream)

    def _pack(self, group: FusedStages) -> Broadcast:
        loader = None
        # An unordered stage's position numbers its inputs, and only reading tells which files are among them.
        if self.source is not None and isinstance(reader := self.source[0], Delegable):
            with self.contexts[0].waiting():
                loader = reader.delegate(self) if group.ordered else None
            self.source[1].note("reader", "the driver" if loader is None else "the cluster")
        try:
            return Broadcast(Equipment(group.calls, loader))
        except NotSendable as error:
            culprit = next((i for i, call in enumerate(group.calls) if not _sendable(call)), 0)
            raise self.unsendable(culprit, error) from error

    def unsendable(self, stage: int, error: NotSendable) -> PipelineError:
        advice = "Create locks, open files and connections inside the function, and install the same packages"
        message = f"its function cannot be sent to a Dask worker: {error}. {advice} on the workers"
        return self.contexts[stage].blame(StageError(message))


def _sendable(value: Any) -> bool:
    try:
        Broadcast(value)
    except NotSendable:
        return False
    return True


@dataclasses.dataclass(slots=True)
class _BeforeFault(PartialResult):
    """A piece whose next input could not be read."""

    fault: DataError | None = None


class _ClusterGroup(FusedStages):
    """Sets aside, in its turn and in the source's name, a file that a worker could not read."""

    def __init__(self, job: ClusterJob, position: Position) -> None:
        super().__init__(job.stages, job.contexts, position)
        self.calls = [call._replace(keyed=s.keyed) for call, s in zip(self.calls, job.stages, strict=True)]
        self.tuner = None
        for context in job.contexts:
            context.meter.use_workers("dask", pool=context.meter.pool, tuned=False)
        self._source = job.source and job.source[1]
        self._unreadable = 0
        self.rejecting = [*self.rejecting, *filter(None, [self._source])]

    def chunks(self, pieces: Iterable[PartialResult], upstream: Upstream) -> Iterator[Chunk]:
        for chunk in super().chunks(self._rejecting(pieces), upstream):
            if self._source and self._unreadable:
                chunk.marks = functools.partial(_fewer, chunk.marks, self._source.name, self._unreadable)
            yield chunk

    def _rejecting(self, pieces: Iterable[PartialResult]) -> Iterator[PartialResult]:
        for piece in pieces:
            yield piece
            if isinstance(piece, _BeforeFault) and piece.fault and self._source:
                self._unreadable += 1
                self._source.meter.add_items(-1)
                self._source.reject(piece.fault)


def _fewer(marks: Marks, name: str, count: int, i: int) -> Position:
    position = marks(i)
    counted = [entry for entry in (COUNTS, AHEAD) if name in position.get(entry, ())]
    return position | {entry: {**position[entry], name: position[entry][name] - count} for entry in counted}


class DaskExecutor(ThreadExecutor):
    task_seconds = 0.25

    def __init__(self, group: FusedStages, job: ClusterJob, shipment: Broadcast) -> None:
        super().__init__(group)
        self._job, self._shipment = job, shipment
        asked = [stage.workers for stage in job.stages if not isinstance(stage.workers, Unset | str)]
        self._last_loss = ""
        self._asked = max(asked, default=None)
        self._resize()

    def worker(self) -> AbstractContextManager[Work]:
        return contextlib.nullcontext(self._do)

    def submit(self, ticket: WorkItem) -> None:
        self._resize()
        super().submit(ticket)

    def _resize(self) -> None:
        size = self._job.size
        self.group.set_workers(min(self._asked or size, size))
        # With a second task waiting at each worker, none is idle while a result travels.
        self.group.workers = self._asked if self._asked and self._asked < size else 2 * size

    def _check(self) -> None:
        if self.group.cancelled or self.group.shared.coordinator.cancelled:
            raise Stopped

    def _do(self, ticket: WorkItem) -> Iterator[PartialResult]:
        group, cluster, name = self.group, self._job.cluster, self.group.calls[0].name
        if not len(ticket.chunk):
            yield from run_calls(group.calls, [], ticket.chunk.keys, ticket.skips, group)
            return
        redo, suspect, answered = Recovery(group.calls, ticket), False, False
        lane = group.shared.lanes.current()
        while True:
            lane.work(name, redo.next_key, _no_stack)
            reports = cluster.stream(
                self._shipment, work, redo.task(), label=name, check=self._check, alone=suspect
            )
            try:
                with contextlib.closing(reports):
                    for report, unreadable in reports:
                        answered = True
                        yield self._piece(redo, report, unreadable)
                        lane.work(name, redo.next_key, _no_stack)
                return
            except WorkerLost as loss:
                self._mourn(redo, loss, suspect)
                suspect = True
            except NotSendable as error:
                if redo.careful:
                    raise self._unsent(redo, error, answered) from error
                if isinstance(ticket.chunk.data, Unread):
                    redo.careful = True
                else:
                    redo.take_care()
            except ClusterError as error:
                self._check()
                raise group.contexts[0].blame(StageError(str(error))) from error.__cause__

    def _piece(self, redo: Recovery, report: ResultMessage, unreadable: dict[int, str]) -> PartialResult:
        piece = redo.accept(report)
        for failure in piece.failures:
            if isinstance(failure.error, DefinitionError) and self.group.calls[failure.stage].keyed:
                raise failure.error
        at = report.steps[0].stop
        if at not in unreadable or not any(stage == 0 for stage, *_ in report.failures):
            return piece
        fault = DataError(unreadable[at], key=redo.key((at,)))
        return _BeforeFault(piece.items, piece.keys, piece.steps, piece.seconds, piece.failures, fault=fault)

    def _unsent(self, redo: Recovery, error: NotSendable, answered: bool) -> PipelineError:
        """Each item and result has been checked, so what is left to blame is the function."""
        if not answered:
            return self._job.unsendable(0, error)
        message = f"an item or its result cannot be sent: {error}"
        return self.group.contexts[0].blame(StageError(message, key=redo.next_key()))

    def _mourn(self, redo: Recovery, loss: WorkerLost, suspect: bool) -> None:
        """A first loss says nothing of the cause. The ticket then runs alone, naming each record."""
        self._check()
        if (place := read_place(loss.board)) is not None:
            if redo.died(place, loss):
                name, key = self.group.calls[place.stage].name, redo.key(place.path)
                logger.warning('stage "%s" on %s: %s; its work is being redone', name, key, str(loss))
        elif not suspect or redo.died_between_calls():
            if self._last_loss != (text := str(loss)):
                self._last_loss = text
                logger.warning('stage "%s": %s; its work is being redone', self.group.calls[0].name, text)
        else:
            message = f"{loss}, like {UNEXPLAINED_DEATHS - 1} before it, outside the stage's function"
            raise self.group.contexts[0].blame(StageError(message, key=redo.next_key())) from loss


def _no_stack() -> str:
    return "  a task on the cluster that starts at this record; Client.call_stack() shows where it is\n"
