"""Per-item stages that run as one: which neighbours fuse, and how workers' pieces become chunks."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from pipeline.data.chunk import Chunk, Marks, Position, Stopped
from pipeline.data.keys import Key
from pipeline.data.position import LostRecords, count_in, having_read, with_counts, with_losses
from pipeline.definition.functions import is_async, keywords
from pipeline.definition.item_stage import ItemStage
from pipeline.engine.context import NodeContext
from pipeline.engine.stats.meters import FAILED
from pipeline.engine.workers.autotune import Tuner
from pipeline.engine.workers.calls import run_calls
from pipeline.engine.workers.gil_yielder import GilYielder
from pipeline.engine.workers.results import Failure, Lineage, PartialResult, StageCall
from pipeline.errors import StageError

Upstream = Callable[[int, int], Position]
"""The position before a group, given the inputs of a task that are done with and the next one's children."""


def fuses(first: ItemStage, second: ItemStage) -> bool:
    """Stages share workers only if they asked for the same ones: a stage with one worker may rely on that."""
    plain = not is_async(first.function()) and not is_async(second.function())
    same_workers = first.workers == second.workers or first.runner != "thread"
    return plain and first.ordered and second.ordered and first.runner == second.runner and same_workers


class FusedStages:
    """One reading of some fused stages. A `flat_map`'s state in a position is how many children are out."""

    def __init__(
        self, stages: Sequence[ItemStage], contexts: Sequence[NodeContext], position: Position
    ) -> None:
        self.contexts = contexts
        self.shared = contexts[0].shared
        self.calls = [_call(stage, context) for stage, context in zip(stages, contexts, strict=True)]
        self.ordered, self.runner = stages[0].ordered, stages[0].runner
        self.is_async = is_async(self.calls[0].function)
        fixed = [stage.workers for stage in stages if stage.workers != "auto"]
        self.tuner = Tuner(self.is_async, max(fixed, default=1)) if len(fixed) < len(stages) else None
        self.set_workers(self.tuner.workers if self.tuner else max(fixed))
        self.warming: set[int] = set()
        self.counts = [count_in(position, call.name) for call in self.calls]
        self.skips = {
            call.name: position[call.name] for call in self.calls if self.ordered and call.name in position
        }
        self.rejecting = [context for context in contexts if context.max_errors]
        self._failed = {
            call.name + FAILED: count_in(position, call.name + FAILED)
            for call in self.calls
            if call.action == "filter" and call.tolerant
        }
        self._one_for_one = all(call.action == "map" for call in self.calls)
        self.cancelled = self.over_budget = False
        self._trained = contexts[0].meter.after_training
        for context in contexts:
            context.meter.use_workers(
                "task" if self.is_async else self.runner,
                pool=None if self.inline else self.calls[0].name,
                tuned=self.tuner is not None,
            )

    def set_workers(self, workers: int) -> None:
        """The crew follows in its own time. Its threads that have made nothing yet are in `warming`."""
        self.workers = workers
        for context in self.contexts:
            context.meter.set_workers(workers)

    @property
    def inline(self) -> bool:
        """Whether it needs no workers, and runs in the thread of its neighbours."""
        return self.workers == 1 and self.runner == "thread" and self.ordered and not self.is_async

    def run_inline(self, chunks: Iterator[Chunk]) -> Generator[Chunk]:
        for chunk in chunks:
            pieces = run_calls(self.calls, chunk.rows(), chunk.keys, self.take_skips(len(chunk)), self)
            yield from self.chunks(map(self.account, pieces), self.in_order(chunk.marks))

    def take_skips(self, items: int) -> dict[str, int]:
        """The children to leave out of the next task. They belong to the first item after a resume."""
        skips, self.skips = self.skips, {} if items else self.skips
        return skips

    def in_order(self, marks: Marks) -> Upstream:
        name = self.calls[0].name
        return lambda done, children: {**marks(done), name: children} if children else marks(done)

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        # The metrics of the steps already taken must still reach the sinks, or no checkpoint could be saved.
        if self.cancelled or (self.shared.coordinator.cancelled and not (self._trained and self.inline)):
            raise Stopped
        self.shared.lanes.current().work(call.name, key)

    def courtesy(self) -> GilYielder:
        return self.shared.lanes.current().courtesy

    def pause(self, seconds: float) -> None:
        if not self.shared.coordinator.sleep_blocking(seconds) or self.cancelled:
            raise Stopped

    def account(self, piece: PartialResult) -> PartialResult:
        """Note a piece's time and failures as soon as it exists, since it may never be consumed."""
        for context, seconds in zip(self.contexts, piece.seconds, strict=True):
            context.meter.record_calls(seconds)
        if self.shared.timeline is not None and not self.is_async:
            self._show(piece)
        if piece.failures:
            failures = []
            for failure in piece.failures:
                error = self.contexts[failure.stage].blame(failure.error, failure.key)
                if not self.calls[failure.stage].tolerant and isinstance(error, StageError):
                    self.shared.fail(error)
                failures.append(failure._replace(error=error))
            piece.failures = failures
        return piece

    def _show(self, piece: PartialResult) -> None:
        """Only the lengths of the stages' turns are known, so they are laid out backwards from now."""
        assert self.shared.timeline is not None
        lane, end = self.shared.lanes.current(), time.perf_counter()
        for call, seconds in zip(self.calls[::-1], piece.seconds[::-1], strict=True):
            start = max(end - seconds, lane.shown_until)
            if start < end:
                self.shared.timeline.span(lane.track, call.name, "calls", start, end)
            end = start
        lane.shown_until = time.perf_counter()

    def chunks(self, pieces: Iterable[PartialResult], upstream: Upstream) -> Iterator[Chunk]:
        """One task's accounted pieces as chunks. A failure is set aside or raised after earlier items."""
        names, bases = [call.name for call in self.calls], list(self.counts)
        rest = None
        for piece in pieces:
            for stage, step in enumerate(piece.steps):
                count = bases[stage] + step.before + len(step.parents)
                self.contexts[stage].meter.add_items(count - self.counts[stage])
                self.counts[stage] = count
            losses = tuple([loss for context in self.rejecting for loss in context.losses])
            places = _Places(names, bases, piece.steps, upstream, losses, self._failed)
            yield Chunk(piece.items, piece.keys, places.after)
            end = Chunk.empty(functools.partial(places.before, len(piece.items)))
            rest = end if piece.items and not self._one_for_one and places.passes_over_inputs() else None
            if piece.failures and piece.items:
                # It keeps the items on either side of a failure from being joined into one chunk.
                yield end
            for failure in piece.failures:
                self._reject(failure)
        if rest is not None:
            yield rest

    def _reject(self, failure: Failure) -> None:
        assert isinstance(failure.error, StageError)
        cause = failure.error.__cause__
        if cause is not None and not isinstance(cause, Exception):
            raise failure.error
        self.contexts[failure.stage].reject(failure.error)
        if failure.member is None and (name := self.calls[failure.stage].name + FAILED) in self._failed:
            self._failed = {**self._failed, name: self._failed[name] + 1}


class _Places(NamedTuple):
    """The positions among a piece's items. `bases` counts each stage's outputs before the piece's task."""

    names: Sequence[str]
    bases: Sequence[int]
    steps: Sequence[Lineage]
    upstream: Upstream
    losses: tuple[LostRecords, ...]
    failed: dict[str, int]

    def after(self, i: int) -> Position:
        """Straight after `i` items, so that the counts there do not depend on where pieces end."""
        return with_losses(with_counts(self._at(len(self.steps), i, True), self.failed), self.losses)

    def before(self, i: int) -> Position:
        """Straight before item number `i`, or at the end of the piece."""
        return with_losses(with_counts(self._at(len(self.steps), i, False), self.failed), self.losses)

    def passes_over_inputs(self) -> bool:
        """Whether the piece ends with inputs that gave no output."""
        i = len(self.steps[-1].parents)
        for step in reversed(self.steps):
            if step.just_after(i) != step.locate(i):
                return True
            i = step.locate(i)[0]
        return False

    def _at(self, stages: int, i: int, early: bool) -> Position:
        """The position once the first `stages` stages have put out `i` of the piece's items."""
        if not stages:
            return self.upstream(i, 0)
        stage = stages - 1
        step, name = self.steps[stage], self.names[stage]
        done, children = step.just_after(i) if early else step.locate(i)
        if not children:
            position = self._at(stage, done, early)
        else:
            position = (
                {**self._at(stage, done, False), name: children} if stage else self.upstream(done, children)
            )
            if i:
                position = having_read(position, self._at(stage, done + 1, True))
        return with_counts(position, {name: self.bases[stage] + step.before + i})


def _call(stage: ItemStage, context: NodeContext) -> StageCall:
    function = stage.function()
    seed = context.seed if "rng" in keywords(function, 1) else None
    timeout = None if stage.timeout is None else float(stage.timeout)
    most = math.inf if isinstance(stage.max_errors, str) else stage.max_errors
    # A keyed function looks after its batch itself.
    batching = None if stage.keyed else context.batching
    return StageCall(
        context.name, stage.action, function, seed, stage.retries, timeout, most, batching=batching
    )
