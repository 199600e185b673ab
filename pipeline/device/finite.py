"""`FiniteChecker`: fails a training run whose state gets a NaN or an infinity.

A check reads the whole state, so it is made only every so many steps. If they are small enough, the state at
the last check and the batches since are kept, and a failed check runs those steps again to find the bad one.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.definition.context import Context
from pipeline.device.inspection import Inspector
from pipeline.device.non_finite_report import NonFiniteReport
from pipeline.device.options import TrainOptions
from pipeline.device.state import Model
from pipeline.device.step import TrainStep
from pipeline.device.transfer import DeviceBatch, Shapes
from pipeline.errors import describe_exception
from pipeline.tracing.arrays import copied, is_floating, non_finite
from pipeline.tracing.errors import NumericsError

_STEPS = 100  # Steps between two checks.
_FEW_STEPS = 16  # Steps between two checks, when the cause of a NaN must be found.
_STATE_BYTES = 128 << 20  # The largest state of which a copy is kept, unless a fault must be explained.
_BATCH_BYTES = 64 << 20  # The most memory that the kept batches may take.


class _KeptStep(NamedTuple):
    number: int
    batch: DeviceBatch
    metrics: Any


class FiniteChecker:
    """Checks the state now and then, and raises `NumericsError` if it has turned non-finite.

    `failed` is then true, which keeps the state from being saved. With `on_non_finite="skip"`, each step
    checks its own result with `flags`, and only the first state is checked here.
    """

    def __init__(
        self, stage: TrainOptions, model: Model, step: TrainStep, inspector: Inspector, context: Context
    ) -> None:
        self._stage = stage
        self._model = model
        self._step = step
        self._inspector = inspector
        self._context = context
        self._infinities: dict[str, tuple[int, int]] = {}
        self._replayed: NonFiniteReport | None = None
        self._healthy_state: list[Any] | None = None
        self._kept: list[_KeptStep] = []
        self._sizes: tuple[Shapes, int] | None = None
        self._bad_metrics: set[str] = set()
        self._warned: set[str] = set()
        self._healthy = self._latest = self._due_at = self._kept_bytes = 0
        self._undoes = stage.on_non_finite == "skip"
        self.failed = False

    @property
    def _explains(self) -> bool:
        return not self._undoes and (self._inspector.checks_numerics or self._replayed is not None)

    @property
    def _enabled(self) -> bool:
        return self._stage.check_finite or self._explains

    def replay(self, report: NonFiniteReport) -> None:
        """Switch to replay: check after each step in `report`, and find the cause of a failure."""
        self._replayed = report

    @property
    def allowed_infinities(self) -> dict[str, tuple[int, int]] | None:
        """What a checkpoint keeps for `resume`: how many +inf and -inf each leaf may have."""
        return dict(self._infinities) if self._enabled else None

    def resume(self, allowed: Mapping[str, Sequence[int]] | None) -> None:
        """Allow the infinities that the run began with. If no checkpoint has noted them, `init` must run."""
        if allowed is not None:
            self._infinities = {path: (above, below) for path, (above, below) in allowed.items()}
        elif self._enabled:
            self._allow_infinities(self._model.first_arrays())

    def _allow_infinities(self, arrays: list[Any]) -> None:
        """Treat the infinities in `arrays` as deliberate. Each leaf may keep as many as it has."""
        for path, (_, above, below) in self._counts(arrays).items() if self._enabled else ():
            before = self._infinities.get(path, (0, 0))
            self._infinities[path] = max(before[0], above), max(before[1], below)

    def start(self, step: int) -> None:
        """Check the state before the first step of a run, which has already taken `step` steps."""
        self._allow_infinities(self._model.arrays)
        for path in self._bad_leaves(self._model.arrays) if self._enabled else ():
            self.failed = True
            what = f'"{path}" in the state' if path else "the state"
            raise self._stage.refuse(
                f"{what} holds a NaN from the start. For a value that is not known yet, use an "
                "infinity, or set check_finite to false"
            )
        self._latest = self._healthy = step
        if self._enabled and not self._undoes:
            self._set_healthy()
            self._due_at = step + 1

    def undoes(self, number: int) -> bool:
        """Whether the next step, `number`, is undone if it fails. A replay lets the reported one fail."""
        if self._undoes and self._replayed is not None and number >= self._replayed.first:
            self._undoes = False
            self.start(number - 1)
        return self._undoes

    def flags(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Inside jit: for each floating-point array, by its path, whether it is non-finite."""
        return {
            path: (_count(array) > np.array([0, *allowed], np.int32)).any()
            if any(allowed := self._infinities.get(path, (0, 0)))
            else ~jnp.isfinite(array).all()
            for path, array in arrays.items()
            if is_floating(array)
        }

    def record_step(self, number: int, batch: DeviceBatch, metrics: Any) -> bool:
        """Keep a launched step so that it can be run again. Return True if a check is due."""
        if not self._enabled or self._undoes:
            return False
        self._latest = number
        if self._healthy_state is not None:
            if self._sizes is None or self._sizes[0] != batch.shapes:
                leaves = jax.tree.leaves((batch.arrays, metrics))
                self._sizes = batch.shapes, sum(leaf.nbytes for leaf in leaves)
            self._kept.append(_KeptStep(number, batch._replace(host=None), metrics))
            self._kept_bytes += self._sizes[1]
            if self._kept_bytes >= _BATCH_BYTES:
                if self._explains or len(self._kept) >= _FEW_STEPS:
                    return True
                self._healthy_state = None
                self._kept = []
        return number >= self._due_at

    def check_metrics(self, metrics: Iterable[tuple[int, str, Any]]) -> None:
        """Look for non-finite values in `metrics`, each of which is a step number, a name and a value.

        If one has just turned non-finite, check the state. If that is healthy, warn once for the metric.
        """
        bad: dict[str, int] = {}
        for number, name, value in metrics:
            if not (np.isfinite(value).all() if isinstance(value, np.ndarray) else math.isfinite(value)):
                bad.setdefault(name, number)
        fresh = [name for name in bad if name not in self._bad_metrics]
        self._bad_metrics = set(bad)
        if fresh:
            self.check()
        for name in fresh:
            if name not in self._warned and self._replayed is None:
                self._warned.add(name)
                healthy = "; the state is healthy, so the run goes on" if self._enabled else ""
                self._context.warn(f'the metric "{name}" is not finite at step {bad[name]}{healthy}')

    def check(self) -> None:
        """Wait for the devices, and raise `NumericsError` unless the state is finite."""
        if not self._enabled or self._latest == self._healthy:
            return
        if leaves := self._bad_leaves(self._model.arrays):
            hosts = self._context.hosts.count
            raise self.failure(NonFiniteReport(self._healthy + 1, self._latest, leaves, hosts))
        self._set_healthy()

    def failure(self, report: NonFiniteReport) -> NumericsError:
        """Note that the run fails for `report`, and return the error to raise."""
        error = self._error(report)
        self.failed = not self._context.coordinator.cancelled
        return error

    def _counts(self, arrays: list[Any]) -> dict[str, list[int]]:
        """The numbers of NaNs, of +inf and of -inf, for each leaf that has any."""
        leaves = dict(zip(self._model.structure.paths, arrays, strict=True))
        return {path: _count(leaves[path]).tolist() for path in non_finite(leaves)}

    def _bad_leaves(self, arrays: list[Any]) -> list[str]:
        return [
            path
            for path, (nans, *infinities) in self._counts(arrays).items()
            if nans or any(map(operator.gt, infinities, self._infinities.get(path, (0, 0))))
        ]

    def _set_healthy(self) -> None:
        """Record that the state is finite now, keep a copy if there is room, and schedule the next check."""
        self._healthy = self._latest
        self._healthy_state = None
        self._kept = []
        self._kept_bytes = 0
        if self._explains or sum(array.nbytes for array in self._model.arrays) <= _STATE_BYTES:
            self._healthy_state = copied(self._model.arrays)
        self._due_at = self._healthy + (_FEW_STEPS if self._explains else _STEPS)
        if self._replayed is not None:
            self._due_at = min(self._due_at, max(self._replayed.first - 1, self._healthy + 1))
        if self._step.jit_disabled:  # Running steps again would repeat their prints and breakpoints.
            self._due_at = self._healthy + 1

    def _error(self, report: NonFiniteReport) -> NumericsError:
        """Narrow `report` to one step if possible, save it for `replay`, and find the cause if asked to."""
        context = self._context
        found = self._find_step(report.leaves)
        blame = None
        if found is not None:
            arrays, kept, leaves, repeated = found
            report = (
                report._replace(first=kept.number, last=kept.number, leaves=leaves) if repeated else report
            )
        if context.run_dir is not None and self._replayed is None and context.hosts.index == 0:
            with contextlib.suppress(OSError):  # A full disk must not hide the fault itself.
                report.save(context.run_dir)
        message = str(report)
        if self._undoes:
            message += f", which is one step more than max_skipped={self._stage.max_skipped} allows to undo"
        if self._explains:
            no_cause = "the cause was not found, since the state stayed finite when the step was run again"
            try:
                if found is not None:
                    fails = functools.partial(self._fails, kept.number, arrays)
                    deliberate = self._infinities.keys() - leaves
                    blame = self._inspector.explain(kept.number, arrays, kept.batch, deliberate, fails)
            except Exception as fault:  # The search takes more memory than the step, and a step that traces.
                no_cause = f"the search for the cause failed with {describe_exception(fault)}"
            message += f"\n{blame}" if blame else f"; {no_cause}"
        error = NumericsError(message, blame, report.last if report.first == report.last else None)
        error.stage = context.name
        error.where = self._stage.where
        error.skip_batches = [*self._stage.skip_batches, error.step or f"{report.first}-{report.last}"]
        if context.run_dir is not None:
            error.add_note(
                f"to roll back and go on, run again with train(skip_batches={error.skip_batches}) and "
                "accept_changes=True"
            )
        if not self._explains:
            replay = "" if context.run_dir is None else "pipe.replay(run_dir), or "
            stop = 'on_non_finite="stop" and ' * self._undoes
            error.add_note(f"{replay}a run with {stop}.trace(check_numerics=True) finds the cause")
        return error

    def _fails(self, number: int, arrays: list[Any], batch: Any) -> bool:
        return bool(self._bad_leaves(self._step.jitted(copied(arrays), batch, self._step.number(number))[0]))

    def _find_step(self, leaves: list[str]) -> tuple[list[Any], _KeptStep, list[str], bool] | None:
        """Run the kept steps again, to find the first that turns the state non-finite.

        Returns the state before that step, the step, the leaves that it breaks, and whether the steps up to
        it gave the same metrics as the first time.
        """
        arrays = self._healthy_state
        repeated = True
        if arrays is None:
            return None
        if len(self._kept) == 1:
            return arrays, self._kept[0], leaves, True
        for kept in self._kept:
            after, metrics, _ = self._step.jitted(
                copied(arrays), kept.batch.arrays, self._step.number(kept.number)
            )
            repeated = repeated and _bits(metrics) == _bits(kept.metrics)
            if broken := self._bad_leaves(after):
                return arrays, kept, broken, repeated
            arrays = after
        return None


@jax.jit
def _count(array: Any) -> Any:
    infinite = jnp.isinf(array)
    negative = jnp.real(array) < 0
    return jnp.stack([kind.sum() for kind in (jnp.isnan(array), infinite & ~negative, infinite & negative)])


def _bits(metrics: Any) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(metrics)]
