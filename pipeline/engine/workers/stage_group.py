"""Neighbouring per-item stages fuse into one loop. This module groups them, and works out their positions."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pipeline.data.chunk import Chunk, Marks, Position, Stopped
from pipeline.data.keys import Key, Keys
from pipeline.data.position import AHEAD, COUNTS, LostRecords, count_in, having_read, with_counts, with_losses
from pipeline.data.unread import Delegable, Loader
from pipeline.definition.functions import is_async, keywords
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Reader
from pipeline.engine.context import NodeContext
from pipeline.engine.stats.meters import FAILED
from pipeline.engine.workers.autotune import Tuner
from pipeline.engine.workers.batch_rows import BatchParts, RowAllocator
from pipeline.engine.workers.calls import WorkerLink
from pipeline.engine.workers.gil_yielder import GilYielder
from pipeline.engine.workers.messages import SOURCE, Failure, Lineage, PartialResult, StageCall
from pipeline.engine.workers.schedules import schedule_of
from pipeline.errors import DataError, StageError

if TYPE_CHECKING:
    from runners.process.arena import Arena

_PARENT = "#parent"
logger = logging.getLogger("pipeline")
_POLL_SECONDS = 0.1

Upstream = Callable[[int, int], Position]
"""A function that gives the position in a group's input.

It takes how many inputs of a work item are finished, and how many children of the next have been put out.
"""


def fuses(first: ItemStage, second: ItemStage) -> bool:
    """Whether two neighbours run in one loop.

    Stages in threads must ask for the same number of workers, since a function that was given one worker may
    not be thread-safe.
    """
    plain = not is_async(first.function()) and not is_async(second.function())
    same_workers = first.workers == second.workers or first.runner != "thread"
    return plain and first.ordered and second.ordered and first.runner == second.runner and same_workers


@dataclasses.dataclass(eq=False, repr=False)
class StageGroup:
    """Neighbouring per-item stages that fuse, as the plan holds them for the whole run."""

    stages: list[ItemStage]
    contexts: list[NodeContext]
    source: tuple[Reader, NodeContext] | None
    """The source, if it comes straight before the first stage."""
    batch_part: tuple[BatchParts, int] = dataclasses.field(default_factory=lambda: (BatchParts(), 0))
    """The batches that the outputs may be written into, and which part of each is this lane's."""

    @property
    def delegable(self) -> Delegable | None:
        """The source's reader, if it may leave the reading to these stages' workers."""
        # An unordered stage's position refers to inputs by number, and which files count as inputs is known
        # only once they have been read.
        reader = self.source and self.source[0]
        return reader if isinstance(reader, Delegable) and self.stages[0].ordered else None


class FusedStages(WorkerLink):
    """The state of a `StageGroup` during one pass over its input: counts, failures and number of workers.

    It is also the `WorkerLink` of workers in this process. A `flat_map`'s state in a position is how many
    children of its current input are out, and beside that is a hash of that input's key.
    """

    def __init__(self, group: StageGroup, position: Position, force_inline: bool = False) -> None:
        stages, contexts = group.stages, group.contexts
        self.contexts = contexts
        self.run_state = contexts[0].run_state
        self.calls = [_call(stage, context) for stage, context in zip(stages, contexts, strict=True)]
        pairs = zip(contexts, self.calls, strict=True)
        self._schedules = [(context.meter, call.schedule) for context, call in pairs if call.schedule]
        self.ordered = stages[0].ordered
        self.runner = stages[0].runner
        self.is_async = is_async(stages[0].function())
        self.has_classes = any(call.is_class for call in self.calls)
        fixed = [stage.workers for stage in stages if stage.workers != "auto"]
        least = 1 if force_inline else max(fixed, default=1)
        tuned = len(fixed) < len(stages) and not force_inline and self.runner != "dask"
        self.tuner = Tuner(self.is_async, least) if tuned else None
        self.set_workers(self.tuner.workers if self.tuner else least)
        plain = self.runner == "thread" and self.ordered and not self.is_async
        # An instance needs one thread for the whole run, which only a worker or the last thread is.
        plain = plain and (contexts[0].meter.after_training or not self.has_classes)
        self.inline = force_inline or (plain and self.workers == 1)
        """Whether the stages have no workers, and run in the thread of their neighbours."""
        self.warming: set[int] = set()
        """The numbers of the threads that are still on their first work item."""
        self.stalled = 0
        """How many workers wait for a lane that is not being read. They do not count among `workers`."""
        self.counts = [count_in(position, call.name) for call in self.calls]
        self.skips = {
            call.name: position[call.name] for call in self.calls if self.ordered and call.name in position
        }
        self._parents = {
            stage: position[call.name + _PARENT]
            for stage, call in enumerate(self.calls)
            if call.name + _PARENT in position and contexts[stage].follows_change
        }
        self.rejecting = [context for context in contexts if context.max_errors]
        self._source = group.source and group.source[1]
        self._unreadable = 0
        self.allocator: RowAllocator | None = None
        self._arena: Arena | None = None
        self._batch_part = group.batch_part
        self._batch_rows = contexts[-1].batch_rows if contexts[-1].batching is None else None
        self._failed = {
            call.name + FAILED: count_in(position, call.name + FAILED)
            for call in self.calls
            if call.action == "filter" and call.tolerant
        }
        self._one_for_one = all(call.action == "map" for call in self.calls)
        self.cancelled = self.over_budget = False
        self._after_training = contexts[0].meter.after_training and self.inline
        for context in contexts:
            context.meter.use_workers(
                "task" if self.is_async else self.runner,
                pool=None if self.inline else self.calls[0].name,
                tuned=self.tuner is not None,
            )

    @property
    def feeds_batches(self) -> bool:
        """Whether the outputs are single items that go straight into a `batch`."""
        return self._batch_rows is not None

    def write_in_place(self, arena: Arena | None = None) -> None:
        """Have the workers write large arrays to their batches, if `batch` comes next."""
        if self._batch_rows is not None:
            expands = any(call.action == "flat_map" for call in self.calls)
            self.allocator = RowAllocator(self._batch_rows, expands, arena, *self._batch_part)
            self._arena = arena

    def share_workers_of(self, shared: FusedStages) -> None:
        """Make these the stages of one lane, whose work is done by the workers of `shared`."""
        self.tuner, self.warming = shared.tuner, shared.warming
        if self.tuner is not None:
            self.set_workers(self.tuner.workers)
        self.read_with(shared.loader)
        if shared.allocator is not None:
            self.write_in_place(shared._arena)

    def read_with(self, loader: Loader | None) -> None:
        """If there is a `loader`, say that the source yields references, which the workers read with it."""
        self.loader = loader
        if loader is not None and self._source is not None:
            self.rejecting.append(self._source)

    def _context(self, stage: int) -> NodeContext:
        return self._source if stage == SOURCE and self._source else self.contexts[stage]

    def set_workers(self, workers: int) -> None:
        """Set how many workers there are to be. The executor starts or ends them as it goes."""
        self.workers = workers
        for context in self.contexts:
            context.meter.set_workers(workers)

    def take_skips(self, items: int) -> dict[str, int]:
        """Return how many children each `flat_map` must skip in the next work item, which has `items` inputs.

        Only the first input after a resume has any: those that were put out before the checkpoint.
        """
        skips, self.skips = self.skips, {} if items else self.skips
        return skips

    def in_order(self, marks: Marks) -> Upstream:
        """The `Upstream` of a work item with `marks`, for stages that keep the order."""
        name = self.calls[0].name
        return lambda done, children: {**marks(done), name: children} if children else marks(done)

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        # The metrics of the steps already taken must still reach the sinks, or no checkpoint could be saved.
        if self.cancelled or (self.run_state.coordinator.cancelled and not self._after_training):
            raise Stopped
        self.run_state.activities.current().work(call.name, key)

    def begin_reading(self) -> None:
        """Say that the calling worker thread starts on a work item, by reading its files if it has any."""
        if self.loader is not None:
            self._context(SOURCE).working_on(None)

    def gil_yielder(self) -> GilYielder:
        return self.run_state.activities.current().gil_yielder

    def pause(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        self.run_state.activities.current().moved = end  # It has not stalled.
        while (left := end - time.perf_counter()) > 0:
            if not self.run_state.coordinator.sleep_blocking(min(left, _POLL_SECONDS)) or self.cancelled:
                raise Stopped

    def note_rate_wait(self) -> None:
        """Say that the calling thread's remote worker has not stalled, if it may be waiting for its turn."""
        if any(schedule.use().holding for _, schedule in self._schedules):
            self.run_state.activities.current().moved = time.perf_counter()

    def account(self, result: PartialResult) -> PartialResult:
        """Note a result's time and failures as soon as it exists, since it may never be consumed."""
        for context, seconds in zip(self.contexts, result.seconds, strict=True):
            context.meter.record_calls(seconds)
        for meter, schedule in self._schedules:
            meter.record_rate_use(schedule.use())
        if result.read_seconds:
            self._context(SOURCE).meter.record_reading(result.read_seconds, self.contexts[0].meter)
        if self.run_state.timeline is not None and not self.is_async:
            self._show(result)
        if result.failures:
            failures = []
            for failure in result.failures:
                error = self._context(failure.stage).blame(failure.error, failure.key)
                tolerant = failure.stage == SOURCE or self.calls[failure.stage].tolerant
                if not tolerant and isinstance(error, StageError):
                    self.run_state.fail(error)
                failures.append(failure._replace(error=error))
            result.failures = failures
        return result

    def _show(self, result: PartialResult) -> None:
        """Add the stages' times to the timeline. Only their lengths are known, so the last ends now."""
        activity = self.run_state.activities.current()
        end = time.perf_counter()
        for call, seconds in zip(self.calls[::-1], result.seconds[::-1], strict=True):
            start = max(end - seconds, activity.shown_until)
            if start < end:
                activity.show(call.name, "calls", start, end)
            end = start
        activity.shown_until = time.perf_counter()

    def _check_parents(self, inputs: Keys, result: PartialResult) -> None:
        """After a change, make sure that each `flat_map` skips the children of the record it had begun."""
        for stage in sorted(self._parents):
            if not len(keys := _inputs_of(stage, inputs, result.lineage)):
                continue
            context = self.contexts[stage]
            if self._parents.pop(stage) != _hash_of(keys, 0):
                context.input_changed("the record that it had begun no longer reaches it")
            logger.warning(
                '"%s" had put out part of %s before the change, and goes on with the next child by number',
                context.name,
                keys[0],
            )

    def chunks(self, results: Iterable[PartialResult], upstream: Upstream, inputs: Keys) -> Iterator[Chunk]:
        """Yield a work item's results as chunks. A failure is rejected or raised after earlier items.

        `inputs` are the keys of the work item's inputs.
        """
        names = [call.name for call in self.calls]
        bases = list(self.counts)
        rest = None
        for result in results:
            if self._parents:
                self._check_parents(inputs, result)
            for stage, step in enumerate(result.lineage):
                count = bases[stage] + step.before + len(step.parents)
                self.contexts[stage].meter.add_items(count - self.counts[stage])
                self.counts[stage] = count
            losses = self._losses()
            before = upstream
            if self._unreadable:
                before = functools.partial(_fewer, upstream, self._context(SOURCE).name, self._unreadable)
            positions = _ResultPositions(names, bases, result.lineage, before, losses, self._failed, inputs)
            yield Chunk(result.data, result.keys, positions.after)
            end = Chunk.empty(functools.partial(positions.before, len(result.data)))
            rest = (
                end if len(result.data) and not self._one_for_one and positions.passes_over_inputs() else None
            )
            if result.failures and len(result.data):
                # It keeps the items on either side of a failure from being joined into one chunk.
                yield end
            for failure in result.failures:
                self._reject(failure)
        if rest is not None:
            yield rest

    def at_end(self, upstream: Position) -> Position:
        """The position once all the output is out, given the position after the last input."""
        counts = {call.name: count for call, count in zip(self.calls, self.counts, strict=True)}
        return with_losses(with_counts(upstream, counts | self._failed), self._losses())

    def _losses(self) -> tuple[LostRecords, ...]:
        return tuple([loss for context in self.rejecting for loss in context.losses])

    def _reject(self, failure: Failure) -> None:
        assert isinstance(failure.error, StageError)
        cause = failure.error.__cause__
        if cause is not None and not isinstance(cause, Exception):
            raise failure.error
        context = self._context(failure.stage)
        if failure.stage == SOURCE:
            context.meter.add_items(-1)
            self._unreadable += 1
            if not isinstance(failure.error, DataError):
                raise failure.error
        context.reject(failure.error)
        if failure.member is None and (name := context.name + FAILED) in self._failed:
            self._failed = {**self._failed, name: self._failed[name] + 1}


def _inputs_of(stage: int, inputs: Keys, lineage: Sequence[Lineage]) -> Keys:
    """The keys of a stage's inputs in a result, given those of the first stage."""
    for step in lineage[:stage]:
        inputs = step.keys(inputs)
    return inputs


def _hash_of(keys: Keys, i: int) -> int:
    return int(keys.take(range(i, i + 1)).hashes()[0]) & 0xFFFFFFFF


def _fewer(upstream: Upstream, name: str, count: int, done: int, children: int) -> Position:
    """A position of `upstream`, less `count` references from the source `name` that could not be read."""
    position = upstream(done, children)
    counted = [entry for entry in (COUNTS, AHEAD) if name in position.get(entry, ())]
    return position | {entry: {**position[entry], name: position[entry][name] - count} for entry in counted}


class _ResultPositions(NamedTuple):
    """Works out the position at each item of a result.

    `bases` counts each stage's outputs before the result's work item.
    """

    names: Sequence[str]
    bases: Sequence[int]
    lineage: Sequence[Lineage]
    upstream: Upstream
    losses: tuple[LostRecords, ...]
    failed: dict[str, int]
    inputs: Keys

    def after(self, i: int) -> Position:
        """The position just after the first `i` outputs, before any later inputs that gave no output."""
        return with_losses(with_counts(self._at(len(self.lineage), i, True), self.failed), self.losses)

    def before(self, i: int) -> Position:
        """The position just before output number `i`, or the result's end if there is no such output."""
        return with_losses(with_counts(self._at(len(self.lineage), i, False), self.failed), self.losses)

    def passes_over_inputs(self) -> bool:
        """Whether the result ends with inputs that gave no output."""
        i = len(self.lineage[-1].parents)
        for step in reversed(self.lineage):
            if step.just_after(i) != step.locate(i):
                return True
            i = step.locate(i)[0]
        return False

    def _at(self, stages: int, i: int, early: bool) -> Position:
        """The position once the first `stages` stages have put out `i` of the result's items."""
        if not stages:
            return self.upstream(i, 0)
        stage = stages - 1
        step, name = self.lineage[stage], self.names[stage]
        done, children = step.just_after(i) if early else step.locate(i)
        if not children:
            position = self._at(stage, done, early)
        else:
            position = (
                {**self._at(stage, done, False), name: children} if stage else self.upstream(done, children)
            )
            if done < len(keys := _inputs_of(stage, self.inputs, self.lineage)):
                position = {**position, name + _PARENT: _hash_of(keys, done)}
            if i:
                position = having_read(position, self._at(stage, done + 1, True))
        return with_counts(position, {name: self.bases[stage] + step.before + i})


def _call(stage: ItemStage, context: NodeContext) -> StageCall:
    function = stage.function()
    seed = context.seed if "rng" in keywords(function, 1) else None
    timeout = None if stage.timeout is None else float(stage.timeout)
    max_errors = math.inf if isinstance(stage.max_errors, str) else stage.max_errors
    # A keyed function looks after its batch itself.
    batching = None if stage.keyed else context.batching
    factory = stage.factory()
    return StageCall(
        name=context.name,
        action=stage.action,
        function=factory or function,
        seed=seed,
        retries=stage.retries,
        timeout=timeout,
        max_errors=max_errors,
        keyed=stage.keyed,
        batching=batching,
        is_class=factory is not None,
        where=stage.where,
        pacing=stage.pacing(),
        schedule=schedule_of(stage, context),
    )
