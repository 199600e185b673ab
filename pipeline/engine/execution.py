"""`Execution` does the blocking work of a run: it sets up, runs the last stage, and cleans up."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Generator
from typing import Any

from pipeline.checkpoint.forking import Fork, find_fork
from pipeline.checkpoint.identity import Identity, failed_stage
from pipeline.checkpoint.logs import StoredLogs
from pipeline.checkpoint.record import pack
from pipeline.checkpoint.resharding import Record, host_records
from pipeline.checkpoint.store import RunFolder
from pipeline.data import buffers
from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.data.position import COUNTS, losses_in, totals, with_counts, without_losses
from pipeline.definition.effects import Output, Stepping
from pipeline.definition.nodes import Definition
from pipeline.distributed.host_group import in_job
from pipeline.engine.checkpointer import Checkpointer
from pipeline.engine.plan import Plan
from pipeline.engine.rejected import RejectedRecords
from pipeline.engine.resuming import Positions, new_plan, share_of_positions, unpack_positions
from pipeline.engine.run_state import RunState
from pipeline.engine.stats.meters import RunStats, Status, redacted
from pipeline.engine.stats.mixtures import mixture_stats, only_tallies
from pipeline.engine.stats.monitor import Monitor
from pipeline.engine.stats.verdict import judge
from pipeline.errors import ChangedError, CheckpointError, HostError, StageError, describe_exception
from pipeline.events import EventLog, EventLogError
from pipeline.events.files import next_stamp
from pipeline.storage.commit_log import TakenOver
from pipeline.storage.paths import AnyPath, Location
from pipeline.storage.segments import Segments
from runners import ThreadRunner
from runners.sizes import expect_large_blocks

_LONGEST_VALUE = 200
_COUNTING_SECONDS = 0.05
_SUMMED_OVER_HOSTS = ("read", "written", "unrouted", "rejected", "dropped")
logger = logging.getLogger("pipeline")


class Execution:
    """One host's part of a run. `Run` calls `prepare`, iterates `chunks` in a thread, and calls `conclude`.

    `conclude` is called however the run ends, once all its runners have ended. It saves the last checkpoint,
    publishes the output, writes the summary, and releases whatever `prepare` acquired.
    """

    plan: Plan
    monitor: Monitor

    def __init__(
        self, definition: Definition, run_state: RunState, iterated: bool, start_from: AnyPath | None
    ) -> None:
        """A run is `iterated` if it has a consumer, rather than being run for its sinks or its model."""
        self.definition = definition
        self.run_state = run_state
        self._iterated = iterated
        self._start_from = start_from
        self.checkpoints: Checkpointer | None = None
        self.start: Position = {}
        self.reached: Callable[[], Position] = lambda: self.start
        self.ready = False
        """Whether `prepare` has succeeded."""
        self.ended = False
        """Whether the last stage has given all its output."""
        self.already_finished = False
        """Whether an earlier run in the folder has done all the work."""
        self._drained = False
        self._concluded = False
        self.summary: RunStats | None = None
        self._folder = run_state.folder
        self._next_counting = 0.0
        self._cleanup = contextlib.ExitStack()
        self._started = time.perf_counter()

    @property
    def has_effects(self) -> bool:
        """Whether the pipeline trains or writes, so that checkpoints follow it and not its consumer."""
        return self.plan.training is not None or self.plan.output is not None

    def prepare(self, position: Positions, stall: float | None) -> None:
        """Open everything, and restore the folder's newest checkpoint, or else `position`."""
        try:
            self._prepare(position, stall)
        finally:
            if self._concluded:  # It outlasted the grace period, so nobody else will release what it took.
                self._cleanup.close()
                self.run_state.hosts.close()

    def _prepare(self, position: Positions, stall: float | None) -> None:
        run_state = self.run_state
        self._join_hosts()
        expect_large_blocks()
        self._cleanup.enter_context(buffers.reusing())
        self._cleanup.enter_context(run_state.readers)
        saved = fork = None
        if self._folder is not None:
            saved = self._folder.newest_record()
            fork = find_fork(self._start_from, self._folder, saved, run_state.redact_name)
        if fork is not None:
            saved, run_state.parent = fork.record, fork.parent
        earlier = host_records(saved) if saved else unpack_positions(position)
        plan = self.plan = new_plan(run_state, self.definition, earlier)
        if plan.training is not None and earlier:
            folder = run_state.parent or self._folder
            plan.training.check_resume(
                earlier[0]["position"], folder.address_before if folder else lambda _: None
            )
        self.start = plan.beginning()
        record = self._restore(saved, [] if saved else earlier, fork)
        plan.restore_counts(self.start)
        if (output := plan.output) is not None:
            self._cleanup.callback(output.close, self._folder is not None)
            output.start = self.start
            output.open(record and record.get("sinks"))
        for part in plan.parts:
            if isinstance(part, Stepping):
                part.start_at(self.start)
        if plan.training is None and self.definition.tracing is not None and self._folder is not None:
            plan.contexts[-1].warn("trace looks into a train stage, and this pipeline has none")
        # No host starts before all have been set up, and the run has finished only if it has on all of them.
        self.already_finished = all(run_state.hosts.all_gather(self.already_finished))
        if self._folder is not None:
            self._start_saving(self._folder, resumed=record is not None)
        self._total = plan.length(at_most=True)
        self._started = time.perf_counter()
        self.ready = True
        self.monitor = Monitor(plan, self.stats, self._step, stall)
        self._cleanup.enter_context(self.monitor.observing())
        run_state.coordinator.start(ThreadRunner(self.monitor.watch, name="pipectl monitor"))
        run_state.hosts.watch(run_state.coordinator.cancel)

    def _join_hosts(self) -> None:
        if not in_job():
            return
        from pipeline.distributed.job import join

        run_state = self.run_state
        self.definition, run_state.hosts = join(
            self.definition, self._folder is not None, run_state.redact_name
        )
        if self._folder is not None:
            run_state.run_dir = self._folder.of_host(run_state.hosts.index).path

    def _restore(self, saved: Record | None, positions: list[Record], fork: Fork | None) -> Record | None:
        """Load the checkpoint or `positions` to resume from, and return the record, or `None` for a new run.

        Raises `ChangedError` if the pipeline no longer fits the record. `saved` is the folder's newest record
        from before it is locked, or that of the `fork`.
        """
        run_state, plan = self.run_state, self.plan
        source = plan.contexts[0]
        self._identity = Identity(
            plan.identity(), run_state.redact, source.name, plan.progress, run_state.accept_changes
        )
        self._cleanup.callback(self._identity.close)
        source.check()
        run_state.live = plan.live
        if plan.live:
            run_state.rejected.never_repeats()
        record = None
        if self._folder is not None:
            self.checkpoints = Checkpointer(self._folder, plan, self._identity)
            if fork is not None:
                fork.refuse_taken_output(self.definition, self._output_shards())
            # Locking a bucket stops the attempt that has it, and a fork that is refused must leave nothing.
            if run_state.hosts.broadcast(self._folder.path.remote or fork is not None):
                self.checkpoints.refuse_changes(saved, fork.name if fork else None)
            self._lock(self._folder)
            if fork is not None and run_state.hosts.index == 0:
                fork.copy_to(self._folder)
            record, self.already_finished = self.checkpoints.restore()
            self._cleanup.callback(run_state.rejected.close)
            self._open_lists(run_state.rejected, run_state.hosts.index, record)
            for host, lists in (record or {}).get("inherited", {}).items():
                with contextlib.closing(RejectedRecords(run_state.redact)) as inherited:
                    self._open_lists(inherited, host, lists)
                    run_state.rejected.inherit(host, inherited)
        if record is None and positions:
            record = share_of_positions(plan, positions)
            advice = "Open it with the pipeline that saved it."
            self._identity.check(record, "the position", record.get("failed_stage"), advice)
        if self.checkpoints is not None and not self.already_finished:
            self._identity.prepare()
        if record is not None:
            self.start = record["position"]
            run_state.rejected.restore(record)
            run_state.changed_nodes = self._identity.from_first_change([each.name for each in plan.contexts])
        return record

    def _output_shards(self) -> list[tuple[int, int]]:
        if (lanes := self.plan.lanes) is not None:
            return [(number, lanes.total) for number in lanes.numbers]
        return [self.definition.shard or (0, 1)]

    def _open_lists(self, rejected: RejectedRecords, host: int, record: Record | None) -> None:
        """Open the lists of lost records in a host's folder, as they were when `record` was saved."""
        assert self._folder is not None
        # Lost records that were listed after the checkpoint are removed from the lists, since they will be
        # read again. They stay if the source is live or the run has finished.
        listed = {} if record is None else record.get("listed")
        if record is not None and (self.plan.live or self.already_finished):
            listed = None
        stored = record and record.get("listed_in")
        folder = self._folder.of_host(host).path
        if stored and not folder.remote:
            # The folder was copied from a bucket, where the lists are only copies and may be out of date.
            for fate, state in stored.items():
                if (segments := Segments.behind(path := folder / f"{fate}.jsonl")).exist():
                    with path.replacing() as file:
                        segments.fetch(state, file)
        rejected.use_folder(folder, listed, stored, self._folder.check_owner)

    def _lock(self, folder: RunFolder) -> None:
        """Lock the run folder on host 0. The other hosts check that they see that lock in their folder."""
        hosts = self.run_state.hosts
        if hosts.index == 0:
            self._cleanup.enter_context(folder.locked())
        owner = hosts.broadcast(None if hosts.index else folder.owner())
        if hosts.index and not folder.follow(owner):
            raise CheckpointError(
                f"{folder.path} on host {hosts.index} is not host 0's run folder; the hosts need one that "
                "they share"
            )
        folder.of_host(hosts.index).path.mkdir(parents=True, exist_ok=True)

    def _start_saving(self, folder: RunFolder, resumed: bool) -> None:
        """Open the event log, and begin the periodic checkpoints."""
        assert self.checkpoints is not None
        done = self.plan.progress(self.start)
        if self.already_finished:
            logger.info("the run in %s has already finished; there is nothing to do", folder.path)
            return
        events = folder.of_host(self.run_state.hosts.index).events
        if resumed:
            logger.info("resuming after %s %d", "step" if self.plan.training else "item", done)
        elif events.exists():
            logger.info("the last run in %s left no checkpoint, so this one starts over", folder.path)
        folder.check_owner()  # Setting up may have taken long, and a late log would hide a newer one's steps.
        if self.run_state.hosts.index == 0:
            folder.remove_summary()
        stamp = None if folder.attempt is None else self._reserve_stamp(folder, events)
        self.run_state.log = EventLog(events, start_step=done + 1 if resumed else 0, stamp=stamp)
        self._cleanup.callback(self._close_log, self.run_state.log)
        self._cleanup.enter_context(self.checkpoints.saving(self.start))

    def _reserve_stamp(self, folder: RunFolder, events: Location) -> int:
        """Fix the place of this attempt's event files among the others', however late it writes them."""
        hosts = self.run_state.hosts
        try:
            earliest = hosts.gather(next_stamp(events))
        except OSError as error:
            raise CheckpointError(f"the run folder {folder.path} cannot be used: {error}") from None
        return int(hosts.broadcast(earliest and folder.reserve_stamp(max(earliest))))

    def _step(self) -> int:
        return self.plan.training.step if self.plan.training else self.plan.contexts[-1].meter.items

    def chunks(self) -> Generator[Chunk]:
        """Yield the pipeline's output as chunks of rows.

        If the run is not iterated, this does all the work and yields nothing.
        """
        if self.already_finished:
            self.ended = True
            return
        # In any other run, an item counts as done only once the consumer has asked for the next.
        done_when_made = self.has_effects or not self._iterated
        last = self.plan.contexts[-1].meter
        lifetimes = self.run_state.lifetimes
        with (
            lifetimes.inline,
            contextlib.closing(self.plan.stream(self.start)) as stream,
            lifetimes.noting_failure(),
            contextlib.suppress(Stopped),
        ):
            for chunk in stream:
                self.reached = chunk.place(len(chunk))
                if done_when_made:
                    self.consumed_soon(self.reached)
                    if self.checkpoints is not None:
                        self.checkpoints.save_if_due(last.items, self.reached)
                    elif (output := self.plan.output) is not None and output.due:
                        output.prepare(False)
                        output.commit()
                # After a cancel, training still hands on its last steps, and sinks must get them.
                if self._iterated and not self.run_state.coordinator.cancelled:
                    yield Chunk(chunk.rows(), chunk.keys, chunk.marks)
            lifetimes.finish()
            self.ended = True
        lifetimes.finish()  # After a stop.
        self._drained = not self.run_state.coordinator.cancelled

    def consumed(self, position: Position) -> None:
        """Count the records that were set aside or dropped before `position`."""
        self.run_state.rejected.count_losses(losses_in(position))

    def _count_skipped(self) -> None:
        """Count the records of all skipped steps. A consumer may leave before their chunk comes."""
        if (training := self.plan.training) is not None:
            self.run_state.rejected.count_losses(self.run_state.losses.get((training.context.name, None), ()))

    def consumed_soon(self, place: Callable[[], Position]) -> None:
        """Call `consumed(place())`, but only now and then, since working out a position takes time."""
        if self.run_state.rejected.pending and time.perf_counter() >= self._next_counting:
            self.consumed(place())
            self._next_counting = time.perf_counter() + _COUNTING_SECONDS

    def checkpoint_if_due(self, items: int, place: Callable[[], Position]) -> None:
        """Save a checkpoint if one is due, now that the consumer is done with `items` items.

        If an earlier checkpoint is still being saved, this returns without waiting for it.
        """
        if self.checkpoints and not self.checkpoints.busy:
            self.checkpoints.save_if_due(items, place)

    def encode(self, position: Position, error: BaseException | None) -> bytes:
        """`position` as the bytes that `open(position=...)` takes. `error` is the run's failure so far."""
        if self.plan.live:
            raise CheckpointError("a live source, such as a Queue or standard input, has no position")
        self.consumed(position)
        self._count_skipped()
        position = StoredLogs(self._folder).inlined(without_losses(position))
        record = {**self._identity.stored(_LONGEST_VALUE), "position": position}
        if stage := failed_stage(error):
            record["failed_stage"] = stage
        return pack({**record, **self.plan.layout(), **self.run_state.rejected.for_position()})

    def stats(
        self,
        status: Status = "running",
        position: Position | None = None,
        error: BaseException | None = None,
    ) -> RunStats:
        run_state, plan = self.run_state, self.plan
        counts = {} if position is None else {context.name: 0 for context in plan.contexts} | totals(position)
        skipped = plan.training.skipped(position) if plan.training else []
        if plan.training and (
            no_item := sum(each.steps for each in skipped if each.reason == "skip_batches")
        ):
            name = plan.training.context.name
            counts[name] = counts.get(name, plan.training.step) - no_item
        seconds = time.perf_counter() - self._started
        bottleneck, verdict = judge(list(run_state.meters.values()), run_state.consumer, seconds)
        stages = {
            name: meter.snapshot(
                counts, run_state.rejected.count(name), run_state.rejected.count(name, "dropped")
            )
            for name, meter in list(run_state.meters.items())
        }
        return RunStats(
            name=self.definition.name,
            status=status,
            seconds=seconds,
            read=stages[plan.contexts[0].name].items_out,
            written=plan.output.written if plan.output else 0,
            unrouted=plan.output.unrouted if plan.output else 0,
            items=stages[plan.contexts[-1].name].items_out,
            total=self._total,
            steps=plan.training.step if plan.training else 0,
            rejected=run_state.rejected.total(),
            metrics=dict(run_state.metrics),
            bottleneck=bottleneck,
            stages=stages,
            error=None if error is None else describe_exception(error),
            verdict=verdict,
            dropped=run_state.rejected.total("dropped"),
            failed_stage=failed_stage(error),
            changes=tuple(self._identity.changes),
            mixtures={} if plan.reader.tallies is None else mixture_stats([position or self.reached()]),
            skipped=tuple(each._asdict() for each in skipped),
        )

    def conclude(self, position: Position, ended: bool, error: BaseException | None) -> None:
        """Save and publish what was done up to `position`, write the summary, and release everything."""
        self._concluded = True
        hosts = self.run_state.hosts
        with hosts.leaving(error, started=self.ready), self._cleanup:
            if not self.ready:
                return
            # Hosts in lockstep find out at their next step, so they need no signal. A consumer that leaves
            # early stops only its own host.
            if hosts.lockstep_stage is None and (error or not (ended or self._iterated)):
                hosts.stop_others()
            position = self._last_position(position)
            if isinstance(error, ChangedError):
                # A stage has refused its input, so what came after the start cannot be resumed from.
                position = self.start
                self._identity.withdraw_changes()
            error = error or hosts.fault
            status = self._last_status(ended, error)
            try:
                self._commit(position, status, ended)
            except Exception as fault:
                status, error = "failed", error or fault
                raise
            finally:
                self._list_losses(error)
                self.summary = self.stats(status, position, error)
                self.summary = self._combined_over_hosts(self.summary, position)
                self._write_summary(self.summary)
                self.monitor.finish(self.summary)
                with contextlib.suppress(HostError):  # The watcher tells of a host that is gone.
                    hosts.all_gather()  # No host's run returns before the summary is there to read.

    def _last_position(self, consumed: Position) -> Position:
        """The position for the last checkpoint: the trainer's if it has no sink, otherwise `consumed`.

        A model may have trained on more than its consumer has seen.
        """
        self.consumed(consumed)
        if self.plan.training is None or self.plan.output is not None:
            return consumed
        trained = self.plan.training.position()
        self._count_skipped()
        if self.run_state.hosts.count > 1:
            # The stages after training may have got to other steps on each host, so their counts are lost.
            self.consumed(trained)
            return trained
        return with_counts(trained, {**consumed.get(COUNTS, {}), **trained.get(COUNTS, {})})

    def _last_status(self, ended: bool, error: BaseException | None) -> Status:
        training = self.plan.training
        if training and ended and not training.step and training.stage.bound() != 0:
            logger.warning("training took no step, because no batch reached it")
        if error:
            return "failed"
        if not ended or (self.run_state.coordinator.stop_requested and not self.already_finished):
            return "stopped"
        is_meant = self.already_finished or (training and training.stopped_early)
        if training and not is_meant and training.step < (steps := training.stage.bound() or 0):
            logger.warning(
                "the data ended after step %d of %d; give more epochs to go on", training.step, steps
            )
            return "incomplete"
        return "finished"

    def _list_losses(self, error: BaseException | None) -> None:
        """Write the final lists of rejected and dropped records.

        They include all that a failed stage had set aside, consumed or not, since those records may explain
        the failure.
        """
        rejected = self.run_state.rejected
        rejected.count_held()
        if isinstance(error, StageError):
            for (stage, _), losses in list(self.run_state.losses.items()):
                rejected.count_losses(losses if stage == error.stage else ())
        try:
            rejected.write(durable=True, last=True)
        except OSError as fault:
            logger.warning("the records set aside could not all be listed: %s", fault)

    def _commit(self, position: Position, status: Status, ended: bool) -> None:
        output = self.plan.output
        if self.checkpoints is not None and not self.already_finished:
            self.checkpoints.save_last(position, status, ended)
        elif output is not None and output.sound:
            self._publish(output, status, ended)

    def _publish(self, output: Output, status: Status, ended: bool) -> None:
        """Without a run folder, publish the output if the data ended or a stop drained the queues."""
        if ended or (status == "stopped" and self._drained):
            output.prepare(True)
            output.commit()
        elif output.written and status == "stopped":
            logger.warning("the run was left before its end and has no run_dir, so its output is discarded")

    def _combined_over_hosts(self, summary: RunStats, position: Position) -> RunStats:
        """The summary of the whole run: every host's counts added up, and the worst status."""
        hosts = self.run_state.hosts
        own = {
            name: getattr(summary, name) for name in (*_SUMMED_OVER_HOSTS, "status", "error", "failed_stage")
        }
        own["tallies"] = only_tallies(position)
        if hosts.index and self.plan.training is not None:
            own["written"] = own["unrouted"] = 0  # Only host 0's sinks are real.
        try:
            every = hosts.all_gather(own)
            repeats = self._rejected_on_several_hosts()
        except HostError as error:
            hosts.note_fault(error)
            every, repeats = [own], 0
        for index, host in enumerate(every):
            if summary.error is None and host["error"] and not host["error"].startswith("host "):
                hosts.note_fault(HostError(f"host {index} failed: {host['error']}"))
        changes: dict[str, Any] = {name: sum(host[name] for host in every) for name in _SUMMED_OVER_HOSTS}
        changes["rejected"] -= repeats
        changes["mixtures"] = mixture_stats([host["tallies"] for host in every])
        changes["failed_stage"] = next(filter(None, (host["failed_stage"] for host in every)), None)
        statuses_differ = any(host["status"] != summary.status for host in every)
        if hosts.fault is not None and (summary.error is None or hosts.lost):
            changes.update(status="failed", error=describe_exception(hosts.fault))
        elif summary.status in ("finished", "incomplete") and statuses_differ:
            changes.update(status="stopped")
        return dataclasses.replace(summary, **changes)

    def _rejected_on_several_hosts(self) -> int:
        """How often a host has counted a bad record that another has too, as in a later shuffled epoch."""
        hosts = self.run_state.hosts
        every = hosts.gather(self.run_state.rejected.identities()) if hosts.count > 1 else None
        return int(hosts.broadcast(every and sum(map(len, every)) - len(set().union(*every))) or 0)

    def _write_summary(self, summary: RunStats) -> None:
        folder = self._folder
        if folder is None or self.run_state.hosts.index:
            return
        try:
            if self.already_finished and folder.read_summary():
                folder.renew_summary()
            else:
                folder.write_summary(redacted(summary, self.run_state.redact).as_dict())
        except TakenOver:
            pass  # The summary is the newer run's to write.
        except OSError as error:
            logger.warning("the summary could not be written: %s", error)

    def _close_log(self, log: EventLog) -> None:
        # The log has reported its own fault, and a lost curve is no reason to fail a saved run.
        with contextlib.suppress(EventLogError):
            log.mark("stop", step=self._step())
            log.close()
