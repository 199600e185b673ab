"""The blocking side of a run: setting up, the last thread of the pipeline, and winding up."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Generator
from pathlib import Path

from pipeline.checkpoint import stored
from pipeline.checkpoint.identity import Identity
from pipeline.checkpoint.resumption import Resumption, failed_stage
from pipeline.checkpoint.store import RunFolder
from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.data.position import COUNTS, count_in, losses_in, totals, with_counts, without_losses
from pipeline.definition.effects import Output
from pipeline.definition.nodes import Definition
from pipeline.engine.checkpointer import Checkpointer
from pipeline.engine.plan import Plan
from pipeline.engine.run_state import RunState
from pipeline.engine.stats.meters import RunStats, Status, redacted
from pipeline.engine.stats.monitor import Monitor
from pipeline.engine.stats.verdict import judge
from pipeline.errors import CheckpointError, StageError, describe_exception
from pipeline.events import EventLog, EventLogError
from runners import Coordinator, ThreadRunner
from runners.sizes import expect_large_blocks

_LONGEST_VALUE = 200
_COUNTING_SECONDS = 0.05
logger = logging.getLogger("pipeline")


class Execution:
    """`prepare`, then `chunks` in a thread, then in any case `conclude`, once all runners have ended."""

    plan: Plan
    monitor: Monitor

    def __init__(
        self,
        definition: Definition,
        coordinator: Coordinator,
        run_dir: Path | None,
        timeline: bool,
        accept_changes: bool,
    ) -> None:
        self.definition = definition
        self.shared = RunState(coordinator, run_dir, definition, timeline)
        self.shared.accept_changes = accept_changes
        self.checkpoints: Checkpointer | None = None
        self.start: Position = {}
        self.reached: Callable[[], Position] = lambda: self.start
        self.ready = self.ended = self.drained = self._concluded = False
        self.summary: RunStats | None = None
        self._folder: RunFolder | None = None
        self._next_counting = 0.0
        self._cleanup = contextlib.ExitStack()
        self._started = time.perf_counter()

    @property
    def has_effects(self) -> bool:
        """Whether the pipeline trains or writes, so that checkpoints follow it and not its consumer."""
        return self.plan.training is not None or self.plan.output is not None

    @property
    def already_finished(self) -> bool:
        return self.checkpoints is not None and self.checkpoints.finished

    def prepare(self, position: bytes | None, stall: float | None) -> None:
        try:
            self._prepare(position, stall)
        finally:
            if self._concluded:  # It outlasted the grace period, so nobody else will release what it took.
                self._cleanup.close()

    def _prepare(self, position: bytes | None, stall: float | None) -> None:
        shared = self.shared
        expect_large_blocks()
        self._cleanup.callback(self._close_readers)
        shared.started_with = stored.started_with(self._checkpoints_home(), position) or shared.started_with
        plan = self.plan = Plan(shared, self.definition)
        identity, record = Identity(plan.identity(), shared.redact), None
        self._cleanup.callback(identity.close)
        self._resumption = Resumption(identity, plan.contexts[0].name, self.progress, shared.accept_changes)
        plan.contexts[0].check()
        if plan.live:
            shared.ledger.never_repeats()
        if shared.run_dir is not None:
            self.checkpoints = self._open_checkpoints(shared.run_dir)
            record = self.checkpoints.restore()
            # What was listed after the checkpoint will be read again, unless nothing can or will be.
            listed = {} if record is None else record.get("listed")
            if record is not None and (plan.live or self.already_finished):
                listed = None
            shared.ledger.use_folder(shared.run_dir, listed)
        if record is None and position is not None:
            record = stored.unpack(position, "the position")
            advice = "Open it with the pipeline that saved it."
            self._resumption.check(record, "the position", record.get("failed_stage"), advice)
        if self.checkpoints is not None and not self.already_finished:
            identity.prepare()
        if record is not None:
            self.start = record["position"]
            shared.ledger.restore(record)
        plan.restore_counts(self.start)
        if (output := plan.output) is not None:
            self._cleanup.callback(output.close, self._folder is not None)
            output.open(record and record.get("sinks"))
        if (training := plan.training) is not None:
            training.step = self.progress(self.start)
            training.due = self.checkpoints.due if self.checkpoints else None
        elif self.definition.tracing is not None and self._folder is not None:
            plan.contexts[-1].warn("trace looks into a train stage, and this pipeline has none")
        self._agree_to_start()
        if self._folder is not None:
            self._open_folder(self._folder, resumed=record is not None)
        self._total, self._started, self.ready = plan.length(at_most=True), time.perf_counter(), True
        self.monitor = Monitor(plan, self.stats, self._step, stall)
        self._cleanup.enter_context(self.monitor.observing())
        shared.coordinator.start(ThreadRunner(self.monitor.watch, name="pipectl monitor"))

    def _checkpoints_home(self) -> Path | None:
        return self.shared.run_dir

    def _open_checkpoints(self, run_dir: Path) -> Checkpointer:
        self._folder = self._cleanup.enter_context(contextlib.closing(RunFolder(run_dir)))
        return Checkpointer(self._folder, self.plan, self._resumption, self.progress)

    def _agree_to_start(self) -> None:
        """Everything has been opened and restored. One host has nobody to wait for."""

    def _open_folder(self, folder: RunFolder, resumed: bool) -> None:
        assert self.checkpoints is not None and self.shared.run_dir is not None
        done = self.progress(self.start)
        if self.already_finished:
            logger.info("the run in %s has already finished; there is nothing to do", folder.path)
        else:
            if resumed:
                logger.info("resuming after %s %d", "step" if self.plan.training else "item", done)
            elif (self.shared.run_dir / "events").exists():
                logger.info("the last run in %s left no checkpoint, so this one starts over", folder.path)
            folder.summary.unlink(missing_ok=True)
            self.shared.log = EventLog(self.shared.run_dir / "events", start_step=done + 1 if resumed else 0)
            self._cleanup.callback(self._close_log, self.shared.log)
        self._cleanup.callback(self.checkpoints.close)

    def progress(self, position: Position) -> int:
        """The steps taken at `position`, or for a pipeline that does not train, the items put out."""
        training = self.plan.training
        return count_in(position, training.context.name if training else self.plan.contexts[-1].name)

    def _step(self) -> int:
        return self.plan.training.step if self.plan.training else self.plan.contexts[-1].meter.items

    def chunks(self, wanted: bool) -> Generator[Chunk]:
        """The pipeline's output as rows, or if it is not `wanted`, nothing until it has all been made."""
        if self.already_finished:
            self.ended = True
            return
        saves = self.checkpoints if self.has_effects or not wanted else None
        last = self.plan.contexts[-1].meter
        with contextlib.closing(self.plan.stream(self.start)) as stream, contextlib.suppress(Stopped):
            for chunk in stream:
                self.reached = chunk.place(len(chunk))
                if self.has_effects or not wanted:
                    self.consumed_soon(self.reached)
                if saves is not None:
                    self._save_if_due(saves, last.items)
                # After a cancel, training still hands on its last steps, and sinks must get them.
                if wanted and not self.shared.coordinator.cancelled:
                    yield Chunk(chunk.rows(), chunk.keys, chunk.marks)
            self.ended = True
        self.drained = not self.shared.coordinator.cancelled

    def consumed(self, position: Position) -> None:
        """Count the records that were set aside or dropped before `position`."""
        self.shared.ledger.count_losses(losses_in(position))

    def consumed_soon(self, place: Callable[[], Position]) -> None:
        """`consumed`, but only now and then, since working out a position takes time."""
        if self.shared.ledger.pending and time.perf_counter() >= self._next_counting:
            self.consumed(place())
            self._next_counting = time.perf_counter() + _COUNTING_SECONDS

    def checkpoint_if_due(self, items: int, place: Callable[[], Position]) -> None:
        """For a consumer that is done with `items` items. It never waits for an earlier checkpoint."""
        if self.checkpoints and not self.checkpoints.busy and self.checkpoints.due(items):
            self.checkpoints.save_periodic(place())

    def _save_if_due(self, checkpoints: Checkpointer, items: int) -> None:
        training = self.plan.training
        if training is None:
            if checkpoints.due(items):
                checkpoints.save_periodic(self.reached())
        elif (snapshot := training.snapshot) and self.progress(position := self.reached()) == snapshot.step:
            training.snapshot = None
            checkpoints.save_periodic(position, snapshot)

    def trained_position(self) -> Position:
        """The position that goes with the model's current state."""
        training = self.plan.training
        assert training is not None
        if training.reached is None:
            return self.start
        step, position = training.reached
        return with_counts(position(), {training.context.name: step})

    def encode(self, position: Position, error: BaseException | None) -> bytes:
        if self.plan.live:
            raise CheckpointError("a live source, such as a Queue or standard input, has no position")
        self.consumed(position)
        record = {**self._resumption.stored(_LONGEST_VALUE), "position": without_losses(position)}
        if stage := failed_stage(error):
            record["failed_stage"] = stage
        return stored.pack(
            {**record, "started_with": self.shared.started_with, **self.shared.ledger.for_position()}
        )

    def stats(
        self,
        status: Status = "running",
        position: Position | None = None,
        error: BaseException | None = None,
    ) -> RunStats:
        shared, plan = self.shared, self.plan
        counts = {} if position is None else {context.name: 0 for context in plan.contexts} | totals(position)
        stages = {
            name: meter.snapshot(counts, shared.ledger.count(name), shared.ledger.count(name, "dropped"))
            for name, meter in list(shared.meters.items())
        }
        seconds = time.perf_counter() - self._started
        bottleneck, verdict = judge(
            list(shared.meters.values()), shared.consumer, seconds, shared.gil.holds_gil
        )
        return RunStats(
            name=self.definition.name,
            status=status,
            seconds=seconds,
            read=stages[plan.contexts[0].name].items_out,
            written=plan.output.written if plan.output else 0,
            items=stages[plan.contexts[-1].name].items_out,
            total=self._total,
            steps=plan.training.step if plan.training else 0,
            rejected=sum(stage.rejected for stage in stages.values()),
            metrics=dict(shared.metrics),
            bottleneck=bottleneck,
            stages=stages,
            error=None if error is None else describe_exception(error),
            verdict=verdict,
            dropped=sum(stage.dropped for stage in stages.values()),
            failed_stage=failed_stage(error),
            changes=tuple(self._resumption.changes),
        )

    def conclude(self, position: Position, ended: bool, error: BaseException | None) -> None:
        """Save and publish what was done up to `position`, write the summary, and release everything."""
        self._concluded = True
        with self._cleanup:
            if not self.ready:
                return
            self.consumed(position)
            training = self.plan.training
            if training and not self.plan.output:
                trained = self.trained_position()
                position = with_counts(trained, {**position.get(COUNTS, {}), **trained.get(COUNTS, {})})
            if training and ended and not training.step and training.stage.bound() != 0:
                logger.warning("training took no step, because no batch reached it")
            stopping = self.shared.coordinator.stop_requested and not self.already_finished
            status: Status = "failed" if error else "finished" if ended and not stopping else "stopped"
            if status == "finished" and training and training.step < (steps := training.stage.bound() or 0):
                status = "incomplete"
                logger.warning(
                    "the data ended after step %d of %d; give more epochs to go on", training.step, steps
                )
            try:
                self._commit(position, status, ended)
            except Exception as fault:
                status, error = "failed", error or fault
                raise
            finally:
                self._list_losses(error)
                self.summary = self.stats(status, position, error)
                self._write_summary(self.summary)
                self.monitor.finish(self.summary)

    def _list_losses(self, error: BaseException | None) -> None:
        """A stage that failed shows the records that it had set aside, since they may be why."""
        ledger = self.shared.ledger
        ledger.count_held()
        if isinstance(error, StageError):
            ledger.count_losses(self.shared.losses.get(error.stage or "", ()))
        try:
            ledger.write()
        except OSError as fault:
            logger.warning("the records set aside could not all be listed: %s", fault)

    def _commit(self, position: Position, status: Status, ended: bool) -> None:
        output = self.plan.output
        if output is not None and not output.sound:
            return
        if self.checkpoints is not None and not self.checkpoints.finished:
            self._save_last(self.checkpoints, position, status, ended)
        elif output is not None:
            self._publish(output, status, ended)

    def _publish(self, output: Output, status: Status, ended: bool) -> None:
        """With no run to come that could finish the output, a stop that drained publishes it too."""
        if ended or (status == "stopped" and self.drained):
            output.prepare(True)
            output.commit()
        elif output.written and status == "stopped":
            logger.warning("the run was left before its end and has no run_dir, so its output is discarded")

    def _save_last(self, checkpoints: Checkpointer, position: Position, status: Status, ended: bool) -> None:
        training, snapshot = self.plan.training, None
        if training is not None:
            snapshot = training.final_snapshot()
            if snapshot is None or snapshot.step != self.progress(position):
                if status == "stopped" and training.step > self.progress(self.start):
                    logger.warning("the run stopped in the middle of a step, so the last checkpoint stands")
                return
        # A run that failed before doing anything must not bind its folder to the mistake.
        done = self.progress(position) != self.progress(self.start)
        source = self.plan.contexts[0].name
        read = training is None and count_in(position, source) != count_in(self.start, source)
        if ended or done or read:
            checkpoints.save_last(position, snapshot, finished=status == "finished", publish=ended)

    def _write_summary(self, summary: RunStats) -> None:
        if self._folder is None or (self.already_finished and self._folder.summary.exists()):
            return
        try:
            self._folder.write_summary(redacted(summary, self.shared.redact).as_dict())
        except OSError as error:
            logger.warning("the summary could not be written: %s", error)

    def _close_log(self, log: EventLog) -> None:
        # The log has reported its own fault, and a lost curve is no reason to fail a saved run.
        with contextlib.suppress(EventLogError):
            log.mark("stop", step=self._step())
            log.close()

    def _close_readers(self) -> None:
        with contextlib.ExitStack() as closing:
            for reader in self.shared.readers:
                closing.callback(reader.close)
