"""The `Checkpointer` decides when a run is saved, and commits its position, model and output together."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from pipeline.checkpoint.history import PositionHistory
from pipeline.checkpoint.identity import Identity
from pipeline.checkpoint.logs import StoredLogs
from pipeline.checkpoint.record import Damaged
from pipeline.checkpoint.retention import Score
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.data.chunk import Position
from pipeline.data.position import count_in, losses_in, without_losses
from pipeline.definition.effects import CheckpointSchedule, StateSnapshot, Stepping
from pipeline.definition.nodes import Checkpointing
from pipeline.engine.best_step import BestStep
from pipeline.engine.plan import Plan
from pipeline.engine.resuming import share_of_checkpoint
from pipeline.engine.stats.meters import Status
from pipeline.engine.stats.mixtures import log_mixtures, mixture_stats
from pipeline.errors import CheckpointError
from pipeline.events import EventLogError
from pipeline.storage.commit_log import TakenOver
from runners import Coordinator, Queue, ThreadRunner

_LONGEST_VALUE = 1 << 16
_OF_CHECKPOINT = ("format", "model", "files", "sizes")
_Record = dict[str, Any]
logger = logging.getLogger("pipeline")


class Checkpointer(CheckpointSchedule):
    """Saves and restores a run. Sinks make their rows durable, the checkpoint appears, and the sinks publish.

    Each save is one exchange among the hosts, called a round: each host sends its record and writes its part
    of the weights, and host 0 commits them as one checkpoint. A host that has ended keeps taking part in
    rounds until all have ended. If a stage keeps the hosts in lockstep, their records must be of the same
    step; otherwise any records go together.

    Periodic rounds run in a thread. A stop does not interrupt one: `save_last` waits for it.
    """

    def __init__(self, folder: RunFolder, plan: Plan, identity: Identity) -> None:
        self._folder = folder
        self._plan = plan
        self._run_state = plan.run_state
        self._hosts = plan.run_state.hosts
        self._identity = identity
        self._logs = StoredLogs(folder)
        self._options = plan.definition.checkpointing or Checkpointing()
        self._in_lockstep = self._hosts.lockstep_stage is not None
        self._is_timed = not isinstance(self._options.every, int)
        self._start: Position = {}
        self._last_time = time.monotonic()
        self._last_count = 0
        self._snapshot: StateSnapshot | None = None
        self._requested_steps: collections.deque[int] = collections.deque()
        self._saved_record: _Record | None = None
        self._all_ended = False
        self._saves: Queue[tuple[Callable[[], None], Future[None]]] = Queue()
        self._saving: Future[None] | None = None
        self._best = self._best_step()
        self._history = PositionHistory(folder) if plan.training is not None and not plan.live else None

    def _best_step(self) -> BestStep | None:
        options, training = self._options, self._plan.training
        for option in ("best", "keep_every"):
            if training is None and getattr(options, option) is not None:
                raise options.refuse(f"{option} keeps steps of training, and there is no train stage", option)
        return BestStep(options, options.best, training) if options.best and training else None

    def restore(self) -> tuple[_Record | None, bool]:
        """Put the model back as it was at the newest checkpoint.

        Returns this host's record in that checkpoint, and whether the run has already done all its work.
        """
        damaged: dict[str, Damaged] = {}
        while (checkpoint := self._newest(damaged)) is not None:
            try:
                return self._restore(checkpoint)
            except Damaged as fault:  # The weights are checked as they are read, so this comes late.
                damaged[checkpoint.folder.name] = fault
                self._identity.changes = []
                self._saved_record = None
        return None, False

    def refuse_changes(self, newest: _Record | None, forked: str | None) -> None:
        """Raise on all hosts if `restore` would refuse host 0's `newest` record. It needs no lock.

        `forked` is the address of the record's checkpoint, if that is another run's.
        """
        what = f"the checkpoint {forked}" if forked else f"the checkpoint in {self._folder.path}"
        record = share_of_checkpoint(self._plan, newest, what)
        if record is not None and forked:
            advice = (
                f"Undo the change, or take only the weights, with the train stage's option restore={forked}."
            )
            self._identity.allowed_changes(
                record, what, None, advice if record["model"] else "Undo the change."
            )
        elif record is not None:
            self._identity.allowed_changes(record, *self._terms_of_check(record))
            self._plan.restore_mixes(record["position"])
        self._hosts.all_gather()

    def _terms_of_check(self, record: _Record) -> tuple[str, str | None, str]:
        """The record's name, the stage that failed and the advice, as `Identity.check` takes them."""
        path = self._folder.path
        advice = "Undo the change, or use another run folder"
        if self._plan.training is not None and record["model"] is not None:
            advice += f"; there, the train stage's option restore={path} starts from these weights"
        # A failure need not save a checkpoint, so only the summary tells of it.
        failed_stage = (self._folder.read_summary() or {}).get("failed_stage")
        return f"the checkpoint in {path}", failed_stage, f"{advice}."

    def _restore(self, checkpoint: Checkpoint) -> tuple[_Record, bool]:
        record, training = checkpoint.record, self._plan.training
        grew = self._identity.check(record, *self._terms_of_check(record))
        self._plan.restore_mixes(record["position"])  # A refusal need not wait for the weights to load.
        if training is not None:
            training.restore(checkpoint)
        self._run_state.metrics.update(record["metrics"])
        self._last_count = self._plan.progress(record["position"])
        # A live source has new items, however its last reading ended.
        return record, record["finished"] and not grew and not self._plan.live

    def _newest(self, damaged: dict[str, Damaged]) -> Checkpoint | None:
        """This host's part of the newest checkpoint that is not among the `damaged`, which are set aside."""

        def verify(checkpoint: Checkpoint) -> None:
            if checkpoint.folder.name in damaged:
                raise damaged[checkpoint.folder.name]

        hosts = self._hosts
        checkpoint = self._folder.recover(verify) if hosts.index == 0 else None
        what = f"the checkpoint in {self._folder.path}"
        record = share_of_checkpoint(self._plan, checkpoint and checkpoint.record, what)
        if record is None:
            return None
        # A host that has ended keeps its record, which may be of an earlier format.
        self._saved_record = {name: value for name, value in record.items() if name not in _OF_CHECKPOINT}
        return self._folder.checkpoint_named(hosts.broadcast(checkpoint and checkpoint.folder.name), record)

    @contextlib.contextmanager
    def saving(self, start: Position) -> Iterator[None]:
        """Run the checkpoint thread during the block, for a run that begins at the position `start`.

        Leaving the block waits for the saves that are under way.
        """
        self._start = start
        if self._best is not None:
            stored = None if self._hosts.index else self._folder.best_score(self._best.goal)
            stored = self._hosts.broadcast(stored)
            self._best.score = Score(*stored) if stored else None
        for part in self._plan.parts:
            if isinstance(part, Stepping):
                part.follow(self)
        # Not the run's coordinator, which would abandon a slow save at the end of its grace period.
        with Coordinator(grace=math.inf) as coordinator:
            coordinator.attach(self._saves)
            coordinator.start(ThreadRunner(self._save_queued, name="pipectl checkpoint"))
            self._begin_history()
            yield

    def _begin_history(self) -> None:
        """Keep the position that this attempt starts at. The digests of its data must not delay a step."""
        if self._history is None:
            return
        step, progress = self._plan.progress(self._start), self._progress_entries(self._start)
        if self._hosts.index == 0:
            with self._folder.saving():
                self._history.begin(step)

        def keep() -> None:
            if records := self._hosts.gather({**self._identity.stored(_LONGEST_VALUE), **progress}):
                self._keep_position(step, records)

        self._in_background(keep)

    def _keep_position(self, step: int, records: Sequence[_Record]) -> None:
        if self._history is not None:
            try:
                self._history.keep(step, records)
            except OSError as error:
                logger.warning("the position after step %d could not be kept: %s", step, error)

    def wants_checkpoint(self, step: int) -> bool:
        """Whether to save at `step`. In lockstep, only host 0 decides.

        Without training, only an interval of time triggers a checkpoint here.
        """
        if self._in_lockstep and self._hosts.index:
            return False
        is_due = (self._plan.training is not None or self._is_timed) and self._period_has_passed(step)
        return is_due or self._is_milestone(step)

    def _is_milestone(self, step: int) -> bool:
        return self._options.keep_every is not None and step > 0 and step % self._options.keep_every == 0

    def wants_best(self, step: int, values: Mapping[str, float]) -> bool:
        return self._best is not None and self._best.improves(step, values)

    def wait_for_memory(self) -> None:
        self._snapshot = None
        if (saving := self._saving) is not None:
            saving.exception()

    def checkpoint_at(self, step: int, snapshot: StateSnapshot | None = None) -> None:
        if snapshot is not None:
            self._snapshot = snapshot
        else:
            # `to_device` counts its steps from where this run began.
            self._requested_steps.append(self._plan.progress(self._start) + step)

    def save_if_due(self, count: int, place: Callable[[], Position]) -> None:
        """Save if it is time to, now that `count` items are consumed and the position is `place()`."""
        if self._plan.training is not None:
            if (snapshot := self._snapshot) and self._plan.progress(position := place()) == snapshot.step:
                self._snapshot = None
                if snapshot.step != self._final_step:  # `save_last` follows, and says that it has finished.
                    self._save_periodic(position, snapshot)
        elif self._in_lockstep and self._is_timed:
            if self._requested_steps and count >= self._requested_steps[0]:
                self._requested_steps.popleft()
                self._save_periodic(place(), None)
        elif self._period_has_passed(count) or self._is_time_to_publish():
            self._save_periodic(place(), None)

    @functools.cached_property
    def _final_step(self) -> int | None:
        """The step at which training will end, if that is known beforehand and on every host."""
        plan, training = self._plan, self._plan.training
        assert training is not None
        if self._hosts.count == 1 and plan.lanes is None and plan.definition.stages[-1] is training.stage:
            return plan.length(at_most=True)
        return training.stage.bound()

    def _is_time_to_publish(self) -> bool:
        """Whether a sink's `part_every` calls for a checkpoint."""
        output = self._plan.output
        if output is None or output.part_every is None or self._in_lockstep:
            return False
        # A host waits in a round for the others, so they all go by the clock, whether they have rows or not.
        return (
            output.due if self._hosts.count == 1 else time.monotonic() - self._last_time >= output.part_every
        )

    @property
    def busy(self) -> bool:
        """Whether a new save must be put off because the previous one is still running.

        It is never true in lockstep, since those hosts must all save at the step that they agreed on.
        """
        return not self._in_lockstep and self._saving is not None and not self._saving.done()

    def _period_has_passed(self, count: int) -> bool:
        every = self._options.every
        if isinstance(every, int):
            passed = count // every > self._last_count // every
        else:
            passed = time.monotonic() - self._last_time >= float(every) and not self.busy
        if passed:
            self._last_time = time.monotonic()
            self._last_count = count
        return passed

    def _save_periodic(self, position: Position, snapshot: StateSnapshot | None) -> None:
        """Save in the background, unless sinks must wait for it."""
        output = self._plan.output
        # The consumer of `to_device` must not wait for another host, so its rounds queue up.
        may_queue = self._in_lockstep and self._plan.training is None and output is None
        if not may_queue or (self._saving is not None and self._saving.done()):
            self._wait_for_save()
        record = self._record(position, output and output.prepare(False), finished=False)
        self._in_background(functools.partial(self._save_or_warn, record, snapshot))
        if output is not None:
            self._wait_for_save()

    def _in_background(self, save: Callable[[], None]) -> None:
        self._saves.put_nowait((save, done := Future[None]()), force=True)
        self._saving = done  # Not before it is queued, or a Ctrl-C could leave a wait that never ends.

    def _save_queued(self) -> None:
        for save, done in self._saves:
            error = None
            try:
                save()
            except BaseException as raised:
                error = raised
            del save  # It holds a copy of this host's share of the state, and the next may follow at once.
            if error is None:
                done.set_result(None)
            else:
                done.set_exception(error)

    def _save_or_warn(self, record: _Record, snapshot: StateSnapshot | None) -> None:
        try:
            saved = self._round(record, snapshot, ending=False)
        except TakenOver:
            raise
        except CheckpointError as error:
            logger.warning("%s; the run goes on, and the last checkpoint stands", error)
        else:
            if saved and self._plan.output is not None:
                self._plan.output.commit()

    def _wait_for_save(self) -> None:
        if (saving := self._saving) is not None:
            # It is forgotten only once it is over, since this thread may be abandoned while it waits.
            error = saving.exception()
            self._saving = None
            if error is not None:
                raise error

    def save_last(self, position: Position, status: Status, ended: bool) -> None:
        """Save the last checkpoint, once every runner of the pipeline has ended.

        Nothing is saved if the sinks do not hold exactly the rows yielded so far, or if the model's step
        differs from that of `position` or between hosts.
        """
        fit = self._agree_if_fit()
        try:
            if fit:
                self._save_last(position, status, ended)
        finally:
            self._wait_for_other_hosts()

    def _agree_if_fit(self) -> bool:
        training, output = self._plan.training, self._plan.output
        sound = output is None or output.sound
        if training is None or self._hosts.count == 1:
            return sound
        # The last check of the state takes collectives, so it is made by all hosts or by none.
        self._wait_for_other_hosts()
        self._all_ended = False
        steps = set(self._hosts.all_gather(training.step if sound and training.intact else None))
        return steps == {training.step}

    def _save_last(self, position: Position, status: Status, ended: bool) -> None:
        training, output, start = self._plan.training, self._plan.output, self._start
        snapshot = None
        if training is not None:
            snapshot = training.final_snapshot()
            if snapshot is None or snapshot.step != self._plan.progress(position):
                if status == "stopped" and training.step > self._plan.progress(start):
                    logger.warning("the run stopped in the middle of a step, so the last checkpoint stands")
                return
        # A run that failed before doing anything saves nothing, or the corrected pipeline would be refused as
        # a different one.
        advanced = self._plan.progress(position) != self._plan.progress(start)
        source = self._plan.contexts[0].name
        has_read = training is None and count_in(position, source) != count_in(start, source)
        if ended or advanced or has_read:
            self._wait_for_save()
            if snapshot and not ended and (self._saved_record or {}).get("step") == snapshot.step:
                return  # The run was stopped at a step that it has just saved.
            record = self._record(position, output and output.prepare(ended), status == "finished")
            saved = False
            while not saved and not self._all_ended:
                saved = self._round(record, snapshot, ending=True)
            if saved and output is not None:
                output.commit()

    def _wait_for_other_hosts(self) -> None:
        if self._hosts.count > 1:
            self._wait_for_save()
            while not self._all_ended:
                self._round(None, None, ending=True)

    def _record(self, position: Position, sinks: Any, finished: bool) -> _Record:
        step = self._plan.progress(position)
        return {
            "step": step,
            **({"milestone": True} if self._is_milestone(step) else {}),
            **(self._best.entries(step) if self._best else {}),
            **self._identity.stored(_LONGEST_VALUE),
            **self._progress_entries(position),
            "sinks": sinks,
            "metrics": dict(self._run_state.metrics),
            "finished": finished,
        }

    def _progress_entries(self, position: Position) -> _Record:
        """The entries of a record that say how far the data has been read."""
        self._run_state.rejected.count_losses(losses_in(position))
        return {
            "position": without_losses(self._plan.restart(position)),
            **self._plan.layout(),
            **self._run_state.rejected.for_checkpoint(),
        }

    def _round(self, record: _Record | None, snapshot: StateSnapshot | None, *, ending: bool) -> bool:
        """Take part in one round, and return whether it saved a checkpoint.

        Without a new `record`, this host gives the one that it saved last.
        """
        hosts = self._hosts
        if record is not None:
            record = self._flush_logs(record)
        own = record or self._saved_record or self._record(self._start, None, finished=False)
        offers = hosts.gather([own, record is not None, ending]) or ()
        records = tuple(each for each, _, _ in offers)
        saves, self._all_ended = hosts.broadcast(offers and self._decide(*zip(*offers, strict=True)))
        self._last_time = time.monotonic()
        if not saves:
            return False
        if (error := self._write(records, snapshot)) is not None:
            if ending and not self._all_ended and not isinstance(error, TakenOver):
                return False  # A later round will try again.
            raise error
        self._saved_record = own
        return True

    def _decide(
        self, records: tuple[_Record, ...], are_new: tuple[bool, ...], endings: tuple[bool, ...]
    ) -> tuple[bool, bool]:
        """On host 0: whether the hosts' records make a new checkpoint, and whether all hosts have ended."""
        saves = any(are_new)
        if saves and (stage := self._hosts.lockstep_stage) is not None:
            saves = all(are_new) and len({count_in(each["position"], stage) for each in records}) == 1
            if not saves and all(endings):
                logger.warning("the hosts did not end at the same step, so the last checkpoint stands")
        return saves, all(endings)

    def _flush_logs(self, record: _Record) -> _Record:
        """Write the stages' logs, the lists of lost records and the event log, before `record` is saved.

        A resumed run never logs again what happened before its checkpoint. Returns the record to store.
        """
        try:
            failure = "the records set aside cannot be listed"
            self._run_state.rejected.write(durable=True)
            failure = "the values that unique has seen cannot be saved"
            record = {**record, "position": self._logs.saved(record["position"])}
        except OSError as error:
            if self._hosts.count > 1:
                raise  # The run cannot go on, since the other hosts are waiting in this round.
            raise CheckpointError(f"{failure} in {self._folder.path}: {error}") from error
        if (log := self._run_state.log) is not None:
            with contextlib.suppress(EventLogError):
                log.flush()
        return record

    def _write(self, records: tuple[_Record, ...], snapshot: StateSnapshot | None) -> CheckpointError | None:
        """Have every host write its part of the weights, and host 0 commit them with the records.

        If any of that fails, nothing is committed, and the error is returned on every host.
        """
        hosts, folder = self._hosts, self._folder
        draft, error = _attempt(folder.new_draft) if hosts.index == 0 else (None, None)
        written = None
        if snapshot is not None and (draft := hosts.broadcast(draft)) is not None:
            written = hosts.gather(self._write_part(draft, snapshot))
        if hosts.index == 0 and draft is not None:
            _, error = _attempt(lambda: self._commit(draft, records, snapshot, written or []))
        failure = hosts.broadcast(error and [str(error), isinstance(error, TakenOver)])
        return error or (failure and (TakenOver if failure[1] else CheckpointError)(failure[0]))

    def _write_part(self, draft: str, snapshot: StateSnapshot) -> tuple[Any, str | None]:
        """Return what the snapshot has written, or else why it could not."""
        try:
            return snapshot.write(self._folder.draft(draft)), None
        except Exception as error:
            return None, f"on host {self._hosts.index}: {error}" if self._hosts.count > 1 else str(error)

    def _commit(
        self, draft: str, records: tuple[_Record, ...], snapshot: StateSnapshot | None, written: list[Any]
    ) -> None:
        first, *others = records
        record = {**first, "hosts": others} if others else first
        with self._folder.saving(draft):
            if failures := [failure for _, failure in written if failure is not None]:
                self._folder.check_owner()  # The run that takes a folder over removes its drafts.
                raise CheckpointError(failures[0])
            parts = [part for part, _ in written]
            model, files = snapshot.complete(self._folder.draft(draft), parts) if snapshot else (None, {})
        self._folder.commit(draft, {**record, "model": model}, files, self._options.keep)
        count = self._plan.progress(record["position"])
        self._keep_position(count, records)
        if self._plan.training is None:  # The kept positions of a run that trains need their logs.
            with contextlib.suppress(OSError, CheckpointError):  # The next checkpoint tries again.
                self._logs.sweep(record)
        if (log := self._run_state.log) is not None:
            log.mark("checkpoint", step=count)
            if others:  # Only here does one host know what all of them have drawn.
                log_mixtures(log, mixture_stats([each["position"] for each in records]), count)
        logger.debug("saved a checkpoint at %d", count)


def _attempt(work: Callable[[], Any]) -> tuple[Any, CheckpointError | None]:
    try:
        return work(), None
    except CheckpointError as error:
        return None, error
