"""`Trainer`: the training loop of the `train` stage."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from pipeline.checkpoint.store import Checkpoint
from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.data.keys import Key
from pipeline.data.position import count_in, with_counts
from pipeline.definition.context import ChunkQueue, Context
from pipeline.definition.effects import SkippedSteps, StateSnapshot, Training
from pipeline.definition.functions import function_name
from pipeline.device.evaluate import Evaluation
from pipeline.device.failures import call_model, describe_arrays
from pipeline.device.feeding.global_batches import GlobalBatches
from pipeline.device.finite import FiniteChecker
from pipeline.device.inspection import Inspector
from pipeline.device.metrics import FETCH_SECONDS, PendingMetrics, TakenStep, as_chunk
from pipeline.device.non_finite_report import NonFiniteReport
from pipeline.device.options import Restore, TrainOptions
from pipeline.device.padding.training import PaddingGuard
from pipeline.device.state import Model
from pipeline.device.steering.callbacks import Callbacks
from pipeline.device.steering.hyperparameters import Hyperparameters
from pipeline.device.steering.skipping import Skipper, skipped_in
from pipeline.device.step import TrainStep
from pipeline.device.transfer import DeviceBatch, Placer, RecompileMonitor
from pipeline.device.weights.writing import HostSnapshot
from pipeline.distributed.lockstep import Lockstep
from pipeline.distributed.step_queue import AgreedStep, StepQueue
from pipeline.errors import ChangedError, CheckpointError, DefinitionError, PipelineError, StageError
from pipeline.storage.paths import Location
from pipeline.tracing.arrays import copied


class Trainer(Training):
    """Runs the jitted step on each batch, and yields each step's metrics.

    Steps are launched ahead of the devices, and their metrics are fetched later, many at a time, so that the
    devices never wait for Python. After a stop or a failure, the steps already taken are still yielded, so
    the sinks, the position and the state end at the same step.
    """

    stage: TrainOptions

    def __init__(self, stage: TrainOptions, context: Context) -> None:
        super().__init__(stage, context)
        model = self._model = Model(stage, context.seed, context.hosts, empty=True, resumes=context.resumes)
        self._hyperparameters = Hyperparameters(stage, model)
        self._lockstep = Lockstep(context)
        self.worker = model.placement.worker
        context.note("device", str(self.worker))
        self._step = TrainStep(stage, model, context.seed)
        self._placer = Placer(model.placement, context.batching, context.shard[1])
        self._recompiles = RecompileMonitor(context.warn, function_name(stage.step), context.batching)
        self._padding = PaddingGuard(stage, model, self._step, context)
        self._evaluation = Evaluation(stage, model, context, self._step.compiler_options)
        self._inspector = Inspector(model, self._step, context)
        self._finite = FiniteChecker(stage, model, self._step, self._inspector, context)
        self._skipper = Skipper(stage, model.structure.paths, self._finite, context)
        self._undoing = self._step.jit(self._skipper.undoing)
        self._callbacks = Callbacks(stage, self.state, context)
        self._last_step = stage.steps
        self._lock = threading.Lock()
        self._reached: Callable[[], Position] = lambda: self._start
        self._pending = PendingMetrics(context)
        self._learnt_padding = False
        self._wait_for_demand: Callable[[], None] | None = None
        self._is_demanded = False
        """Whether the consumer has asked for an item that it has not got, as while batches are skipped."""
        self._spare: dict[Any, Any] | None = {}
        """The memory that one snapshot leaves to the next, while steps are taken."""
        restores_all = stage.restore is not None and not Restore.of(stage.restore).is_partial
        self._restored = stage.state is not None or restores_all

    def identity(self) -> dict[str, Any]:
        return {"#restore": self._model.origin, **self._model.code(self.context.name)}

    def check(self, batch: Any) -> str:
        """Trace one step without running it, and describe the state and the metrics."""
        self._fill()
        placed = self._placer.place(batch, Key(self.context.name, 0))
        self._recompiles.check(placed.shapes)
        arguments = self._model.arrays, placed.arrays, np.uint32(1)
        with self._model.context():
            _, metrics, _ = call_model(lambda: jax.eval_shape(self._step.traced, *arguments), None, batch)
            self._padding.check(placed)
            self._finite.start(self.step)
        size = sum(array.size for array in self._model.arrays)
        text = f"a state of {size:,} values; metrics {describe_arrays(metrics)}"
        return "; ".join([text, *self._evaluation.check()])

    def check_resume(self, position: Position, checkpoint_before: Callable[[int], str | None]) -> None:
        self._skipper.check_resume(position, checkpoint_before)
        steps, taken = self.stage.steps, count_in(position, self.context.name)
        if steps is not None and steps < taken:
            earlier = checkpoint_before(steps + 1)
            advice = f", or roll back with a new run folder and start_from={earlier!r}" if earlier else ""
            raise ChangedError(
                f"steps is {steps}, but the run is at step {taken}. Give at least that many{advice}.",
                start_from=earlier,
            )

    def evaluates(self, tag: str) -> bool:
        return any(tag.startswith(f"{start}/") for start in self.stage.evaluations)

    def skipped(self, position: Position | None) -> list[SkippedSteps]:
        return self._skipper.known if position is None else skipped_in(position, self.context.name)

    def start_at(self, position: Position) -> None:
        self._start = position
        self.step = count_in(position, self.context.name)
        self._skipper.resume(position)
        self._fill()
        with self._model.context():
            self._hyperparameters.start(self.context.follows_change)

    def _fill(self) -> None:
        """Make the first state, unless a checkpoint has been loaded."""
        if not self._model.is_filled:
            try:
                with self._model.context():
                    call_model(self._model.fill, None)
            except StageError as error:
                error.stage, error.where = self.context.name, self.stage.where
                raise

    def position(self) -> Position:
        return self._reached()

    def _place(self, upstream: Callable[[], Position]) -> Callable[[], Position]:
        """The position of the current step, at which the input is at `upstream()`."""
        step = self.step
        return lambda: self._skipper.noted_in(with_counts(upstream(), {self.context.name: step}))

    def step_on_demand(self, wait_for_demand: Callable[[], None]) -> None:
        self._wait_for_demand = wait_for_demand

    def state(self) -> Any:
        with self._lock, self._model.context():
            return self._model.structure.build(copied(self._model.arrays))

    @property
    def intact(self) -> bool:
        # The lock is still held only if the training thread had to be abandoned in the middle of a step.
        torn = self._lock.locked() or any(array.is_deleted() for array in self._model.arrays)
        return not (torn or self._finite.failed or self._learnt_padding)

    def final_snapshot(self) -> StateSnapshot | None:
        if not self.intact:
            return None
        with self._model.context():
            self._check_state()
            return self._snapshot()

    def _check_state(self) -> None:
        """Wait for the devices, and raise `NumericsError` if the run must not go on from this state."""
        call_model(lambda: self._skipper.check(self.step), None)
        call_model(self._finite.check, None)

    def replay(self, run_dir: Location) -> None:
        report = NonFiniteReport.load(run_dir)
        if report is None:
            raise CheckpointError(f"there is nothing to replay: no state turned non-finite in {run_dir}")
        if self.step >= report.last:
            raise CheckpointError(
                f"there is nothing to replay: the state turned non-finite {report.when}, but the run in"
                f" {run_dir} has since got to step {self.step}"
            )
        self._last_step = report.last
        self._evaluation.turn_off()
        self._callbacks.turn_off()
        self._finite.replay(report)

    def restore(self, checkpoint: Checkpoint) -> None:
        _, description = checkpoint.weights
        with self._model.context():
            self._finite.resume(description.get("infinities"))
            self._model.resume(checkpoint)
        self._restored = True
        self._hyperparameters.resume(description.get("scalars"))
        self._evaluation.resume(description["evaluated"])

    def _snapshot(self) -> StateSnapshot:
        """Copy this host's part of the state to its memory, once the last snapshot has been written."""
        self._schedule.wait_for_memory()
        model = self._model
        notes = {
            "evaluated": self._evaluation.last,
            "infinities": self._finite.allowed_infinities,
            "scalars": self._hyperparameters.noted,
        }
        arrays = dict(zip(model.structure.paths, model.arrays, strict=True))
        return call_model(lambda: HostSnapshot(self.step, model.like(), arrays, notes, self._spare), None)  # type: ignore[no-any-return]

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        with self._lockstep.taking_part():
            yield from self._model.placement.within(self._run(chunks))

    def _run(self, chunks: Iterator[Chunk]) -> Generator[Chunk]:
        if self.step and not self._restored:
            raise CheckpointError(
                f"the position is after step {self.step}, but the model would start again from init; "
                "give train the state that goes with it, which is run.state, or use a run folder"
            )
        try:
            self._callbacks.start(self._model.arrays)
            yield from self._train(chunks)
            self._lockstep.all_gather()
            self._check_state()
            yield from self._fetch(0)
            self._evaluate(final=True)
            self.stopped_early |= self._callbacks.call(self.step).stop
        except GeneratorExit:
            self._fetch(0, ending=True)
            raise
        except BaseException:
            yield from self._fetch(0, ending=True)
            raise
        finally:
            self._spare = None
            self._inspector.flush()
            if self.context.hosts.count == 1:
                self._call_back_last()
        yield Chunk.empty(self._reached)

    def _train(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        self._finite.start(self.step)
        if self._evaluate():
            yield from self._call_back(save=True)
        self._number = self._step.number(self.step + 1)
        with self._placer.prefetch(chunks, self.context) as batches:
            if self.context.hosts.count == 1:
                yield from self._train_alone(batches)
                return
            placement, wants_checkpoint = self._model.placement, self._schedule.wants_checkpoint
            joiner = GlobalBatches(placement, self.context, wants_checkpoint, self._padding.uses_mask)
            steps = StepQueue(batches, joiner.rules, self.context, self._start, self.step)
            with steps.running(before_halt=self._call_back_last):
                yield from steps.catching_up(self._train_in_lockstep(steps, joiner))

    @property
    def _goes_on(self) -> bool:
        return not self.stopped_early and (self._last_step is None or self.step < self._last_step)

    def _train_alone(self, batches: ChunkQueue) -> Generator[Chunk]:
        while self._goes_on:
            try:
                chunk = batches.get(FETCH_SECONDS if self._pending or self._callbacks.waiting else None)
            except TimeoutError:  # The batch is slow to come, so hand the metrics on meanwhile.
                yield from self._fetch(0)
                yield from self._call_back()
                continue
            if chunk is None:
                return
            if not len(chunk):
                self._reached = self._place(chunk.place(0))
                continue
            self._admit(chunk)
            if self.step + 1 in self._skipper.listed:
                yield from self._skip(chunk, None)
            else:
                yield from self._advance(chunk, None)

    def _train_in_lockstep(self, steps: StepQueue, joiner: GlobalBatches) -> Generator[Chunk]:
        """Take the steps that the hosts agree on. What ends this host must go through `steps.stop`."""
        while self._goes_on:
            if (step := steps.peek()) is None:
                self._reached = self._place(steps.last_position())
                self._reached = self._place(joiner.drop_unused(steps))
                return
            if not steps.stopping:
                try:
                    self._admit(step.chunk)
                except (Stopped, PipelineError) as error:
                    steps.stop(error)
            steps.begin()
            if self.step + 1 in self._skipper.listed:
                yield from self._skip(step.chunk, step)
                continue
            chunk = joiner.make(step, self.step + 1)
            try:
                self._padding.check(chunk.rows()[0])
            except (
                DefinitionError
            ) as error:  # Another host may have launched the step, and waits for this one.
                self._learnt_padding = True
                steps.stop(error)
            yield from self._advance(chunk, step)

    def _admit(self, chunk: Chunk) -> None:
        """Wait until the consumer wants the next step, and check this host's batch for it."""
        if self._wait_for_demand is not None and not self._is_demanded:
            self._wait_for_demand()
            self._is_demanded = True
        self.context.check()
        for batch in chunk.rows():
            if batch.arrays is not None:
                self._padding.check(batch)

    def _skip(self, chunk: Chunk, agreed: AgreedStep | None) -> Iterator[Chunk]:
        """Use up the next step's number, and do what is due after it. A host may have no batch for it."""
        yield from self._call_back()
        if self.stopped_early:
            return
        yield from self._fetch(0)
        self._skipper.skip(self.step + 1, chunk.keys)
        self.step += 1
        self._reached = self._place(chunk.place(len(chunk)))
        self._number = self._step.number(self.step + 1)
        yield from self._do_what_is_due(agreed)
        yield Chunk.empty(self._reached)

    def _advance(self, chunk: Chunk, agreed: AgreedStep | None) -> Iterator[Chunk]:
        """Take a step and do what is due after it. Several hosts have `agreed` on that beforehand.

        That includes when to fetch the metrics, since one that is not finite starts a check of the state.
        """
        batch: DeviceBatch = chunk.rows()[0]
        launched = self._launch(batch) if self._callbacks.overlap else None
        if self._callbacks.waiting:
            yield from self._call_back()
            if self.stopped_early:
                return
        before = self._place(chunk.place(0))
        with self._lock:
            self._model.arrays, metrics, self._number, *broken = launched or self._launch(batch)
            self.step += 1
            if broken:
                self._skipper.watch(self.step, broken[0], (agreed.chunk if agreed else chunk).keys)
            self._reached = self._place(chunk.place(1))
        self._pending.add(taken := TakenStep(self.step, metrics, chunk.keys, before, self._reached))
        self._callbacks.add_step(taken)
        if self._finite.record_step(self.step, batch, metrics):
            self._check_state()
        yield from self._do_what_is_due(agreed)
        if agreed.fetch if agreed else self._pending.due:
            yield from self._fetch(1)
        if self._wait_for_demand is not None:
            self._is_demanded = False
            yield as_chunk([taken])
        call_model(self._model.placement.worker.throttle, None)

    def _launch(self, batch: DeviceBatch) -> Any:
        """Launch the next step, and return its outputs. It uses the state up, unless callbacks overlap it."""
        model, number = self._model, self.step + 1
        self.context.working_on(lambda: batch.key)
        self._recompiles.check(batch.shapes if self.context.hosts.count == 1 else batch.global_shapes)
        call_model(lambda: self._inspector.before_step(number, batch.arrays), batch.key, batch.host)
        jitted = self._undoing if self._finite.undoes(number) else self._step.jitted
        arrays = call_model(lambda: copied(model.arrays), None) if self._callbacks.overlap else model.arrays
        arguments = jitted, arrays, batch.arrays, self._number
        launch = functools.partial(model.placement.worker.launch, *arguments, token=operator.itemgetter(2))
        return call_model(launch, batch.key, batch.host)

    def _do_what_is_due(self, agreed: AgreedStep | None) -> Iterable[Chunk]:
        """Evaluate and save, if that is due after the current step."""
        saves = agreed.save if agreed else self._schedule.wants_checkpoint(self.step)
        if saves or self._evaluation.due(self.step):
            self._check_state()
            saves = self._evaluate(final=not self._goes_on) or saves
        # The callbacks come first, since a resume does not call them for the steps before its checkpoint.
        return self._call_back(save=True) if saves else ()

    def _evaluate(self, *, final: bool = False) -> bool:
        """Evaluate the sets that are due, and return whether the result calls for a checkpoint."""
        means = self._evaluation.run(self.step, final=final)
        self._callbacks.add_evaluation(means)
        return bool(means) and self._schedule.wants_best(self.step, means)

    def _call_back(self, *, save: bool = False) -> Iterator[Chunk]:
        """Call the callbacks that wait for the current step. Then save it, if they ask or if `save`."""
        requests = self._callbacks.call(self.step)
        self.stopped_early |= requests.stop
        # After a stop, the last checkpoint follows. It also says that the run has finished.
        if (save or requests.save) and not requests.stop:
            self._check_state()
            if not self._learnt_padding:
                self._inspector.flush()
                self._schedule.checkpoint_at(self.step, self._snapshot())
            yield from self._fetch(0)
            yield Chunk.empty(self._reached)

    def _call_back_last(self) -> None:
        """After a stop or a failure, call the callbacks for the step that the last checkpoint will have."""
        if self._callbacks.waiting and self.intact:
            self._lockstep.all_gather()
            self._callbacks.call(self.step)

    def _fetch(self, leave: int, *, ending: bool = False) -> list[Chunk]:
        """Log and check the metrics of all pending steps but the last `leave`.

        Returns the chunks to yield, which are none if each step was already yielded on demand.
        """
        steps, values = self._pending.fetch(leave)
        if not steps:
            return []
        undone = self._skipper.undone_in(steps[0].number, steps[-1].number)
        if not ending:
            self._skipper.check(steps[-1].number)
            call_model(
                lambda: self._finite.check_metrics(each for each in values if each[0] not in undone), None
            )
        return [] if self._wait_for_demand is not None else [as_chunk(steps)]
