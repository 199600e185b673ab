"""`Skipper`: leaves out the batches in `skip_batches`, and undoes steps that turn the state non-finite."""

from __future__ import annotations

import collections
import itertools
import logging
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.data.chunk import Position
from pipeline.data.keys import Keys
from pipeline.data.position import count_in
from pipeline.definition.context import Context
from pipeline.definition.effects import SkippedSteps
from pipeline.device.finite import FiniteChecker
from pipeline.device.non_finite_report import NonFiniteReport
from pipeline.device.options import TrainOptions
from pipeline.device.steering.step_ranges import StepRanges
from pipeline.errors import ChangedError

_LOGGED = 10
logger = logging.getLogger("pipeline")


class _WatchedStep(NamedTuple):
    """A launched step. `broken` is on the device, and has a flag for each array that it turned non-finite."""

    number: int
    broken: Any
    keys: Keys


class Skipper:
    """Keeps the list of the steps that left the state as it was, and reports their records as dropped.

    Such a step uses up its number, so step N is always batch N. The devices undo a step by themselves, and
    the host learns of it later. Any thread may call `noted_in`.
    """

    def __init__(
        self, stage: TrainOptions, paths: list[str], finite: FiniteChecker, context: Context
    ) -> None:
        self._stage = stage
        self._paths = paths
        self._finite = finite
        self._context = context
        self.listed = StepRanges.parse(stage.skip_batches)
        self._skipped: list[SkippedSteps] = []
        self._undone = 0
        self._watched: collections.deque[_WatchedStep] = collections.deque()
        self._excess: NonFiniteReport | None = None
        """The first step to be undone beyond `max_skipped`."""
        self._lock = threading.Lock()

    def check_resume(self, position: Position, checkpoint_before: Callable[[int], str | None]) -> None:
        """Refuse to go on from `position` if a batch in `skip_batches` was trained on before it."""
        name = self._context.name
        steps = count_in(position, name)
        untrained = StepRanges((each.first, each.last) for each in skipped_in(position, name))
        for first, last in self.listed:
            if (trained := untrained.next_outside(first)) <= min(last, steps):
                if earlier := checkpoint_before(trained):
                    advice = f"give a new run folder, start_from={earlier!r} and accept_changes=True"
                else:
                    advice = f"it would take a checkpoint before step {trained}, and none is left here"
                raise ChangedError(
                    f"skip_batches names batch {trained}, but the run is at step {steps} and trained on it. "
                    f"To roll back, {advice}.",
                    start_from=earlier,
                )

    def resume(self, position: Position) -> None:
        self._skipped = skipped_in(position, self._context.name)
        self._undone = sum(each.steps for each in self._skipped if each.reason == "non_finite")

    def skip(self, number: int, keys: Keys) -> None:
        """Note a batch that is `listed`. All the steps before it must have been checked."""
        with self._lock:
            self._note(number, "skip_batches", keys, f"step {number} is in skip_batches")

    def undoing(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `TrainStep.traced`, so that a non-finite state gives way to the one before.

        The result has one more output, for `watch`.
        """

        def guarded(before: list[Any], batch: Any, number: Any) -> tuple[Any, ...]:
            after, *rest = step(before, batch, number)
            changed = {
                path: new for path, old, new in zip(self._paths, before, after, strict=True) if new is not old
            }
            flags = self._finite.flags(changed)
            broken = jnp.array([flags.get(path, False) for path in self._paths], bool)
            undo = broken.any()
            kept = [
                old if new is old else _select(undo, old, new) for old, new in zip(before, after, strict=True)
            ]
            return kept, *rest, broken

        return guarded

    def watch(self, number: int, broken: Any, keys: Keys) -> None:
        """Note a launched step that the devices may undo."""
        self._watched.append(_WatchedStep(number, broken, keys))

    def _until(self, step: int) -> list[SkippedSteps]:
        """The skipped steps up to `step`. It waits for the devices to get there."""
        with self._lock:
            while self._watched and self._watched[0].number <= step and self._excess is None:
                self._settle(self._watched.popleft())
            return [each._replace(last=min(each.last, step)) for each in self._skipped if each.first <= step]

    @property
    def known(self) -> list[SkippedSteps]:
        """The skipped steps that are known without waiting."""
        return list(self._skipped)

    def noted_in(self, position: Position) -> Position:
        """`position`, with the steps that were skipped before it."""
        name = self._context.name
        skipped = self._until(count_in(position, name))
        return {**position, name: [list(each) for each in skipped]} if skipped else position

    def undone_in(self, first: int, last: int) -> set[int]:
        """Those of the launched steps from `first` to `last` that were undone. It waits for the devices."""
        return {step for each in self._until(last) for step in range(max(each.first, first), each.last + 1)}

    def check(self, step: int) -> None:
        """Raise `NumericsError` if more than `max_skipped` steps were undone up to `step`."""
        self._until(step)
        if self._excess is not None and self._excess.last <= step:
            raise self._finite.failure(self._excess)

    def _settle(self, step: _WatchedStep) -> None:
        if not (leaves := list(itertools.compress(self._paths, np.asarray(step.broken).tolist()))):
            return
        report = NonFiniteReport(step.number, step.number, leaves, self._context.hosts.count)
        if isinstance(limit := self._stage.max_skipped, int) and self._undone >= limit:
            self._excess = report
            return
        self._undone += 1
        self._note(step.number, "non_finite", step.keys, reason := f"{report}, so that step was undone")
        if self._context.hosts.index == 0:
            logger.log(logging.WARNING if self._undone <= _LOGGED else logging.INFO, "%s", reason)

    def _note(
        self, number: int, reason: Literal["skip_batches", "non_finite"], keys: Keys, message: str
    ) -> None:
        last = self._skipped[-1] if self._skipped else None
        if last is not None and (last.last, last.reason) == (number - 1, reason):
            self._skipped[-1] = last._replace(last=number)
        else:
            self._skipped.append(SkippedSteps(number, number, reason))
        self._context.drop(keys, message)


def skipped_in(position: Position, stage: str) -> list[SkippedSteps]:
    return list(itertools.starmap(SkippedSteps, position.get(stage, ())))


def _select(undo: Any, old: Any, new: Any) -> Any:
    """A step may change an array's dtype, or on a mesh with explicit axes, the sharding in its type."""
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        new = jax.reshard(new, sharding)
    return jnp.where(undo, old if old.dtype == new.dtype else old.astype(new.dtype), new)
