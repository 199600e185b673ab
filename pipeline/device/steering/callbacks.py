"""`Callbacks` calls the user's functions with a `StepEvent` after each training step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.data import trees
from pipeline.definition.context import Context
from pipeline.definition.functions import function_name
from pipeline.device.metrics import TakenStep, fetched, tag_of
from pipeline.device.options import TrainOptions
from pipeline.distributed.lockstep import Lockstep
from pipeline.errors import PipelineError, StageError, describe_exception

_STATE_BYTES = 256 << 20  # The largest share of the state of which a device holds two, to stay busy.


class StepEvent:
    """What a callback of `train` is given. Its methods work only until the callback returns.

    Attributes:
        step: The number of the step that has just been taken, counted from 1 across resumes.
        metrics: That step's metrics by tag, such as "train/loss", and those of any evaluation after it, such
            as "eval/loss". Each is a Python number or a NumPy array.

    Example:
        def stop_when_good(event):
            if event.metrics["train/loss"] < 0.1:
                event.stop()

        Pipeline(range(64)).batch(8).train(
            lambda w, batch, key: (w / 2, {"loss": w}), state=1.0, callbacks=[stop_when_good]
        )
    """

    step: int
    metrics: Mapping[str, Any]

    def __init__(self, _step: int, _metrics: Mapping[str, Any], _call: _OpenCall) -> None:
        self.step = _step
        self.metrics = _metrics
        self._call = _call

    def __repr__(self) -> str:
        return f"StepEvent(step={self.step}, metrics={self.metrics})"

    def state(self) -> Any:
        """Return a copy of the state after this step, on its devices. Further steps leave it valid."""
        return self._open("state").state()

    def save(self) -> None:
        """Save a checkpoint of this step, once all the callbacks have returned."""
        self._open("save").saves = True

    def stop(self) -> None:
        """Finish training with this step, as if it were the last of `steps`."""
        self._open("stop").stops = True

    def _open(self, method: str) -> _OpenCall:
        if self._call.has_returned:
            raise PipelineError(
                f"event.{method}() works only inside the callback, and that of step {self.step} has returned"
            )
        return self._call


class _OpenCall:
    """What the callbacks of one step can reach, and what they have asked for."""

    def __init__(self, state: Callable[[], Any]) -> None:
        self.state = state
        self.saves = self.stops = self.has_returned = False


class Requests(NamedTuple):
    """What the callbacks of any host have asked for."""

    save: bool = False
    stop: bool = False


class Callbacks:
    """Holds the latest step's metrics until `call`, which must come before the state moves on.

    If `overlap` is true, the next step is to be launched first, on a copy of the state. The devices then
    work while the callbacks run, and the callbacks still see the state of their own step.
    """

    def __init__(self, stage: TrainOptions, state: Callable[[], Any], context: Context) -> None:
        self._functions = stage.callbacks
        self._state = state
        self._context = context
        self._lockstep = Lockstep(context)
        self._enabled = self.overlap = False
        self.waiting = False
        """Whether there is something to tell the callbacks."""
        self._latest: TakenStep | None = None
        self._evaluated: dict[str, float] = {}

    def turn_off(self) -> None:
        self._functions = ()

    def start(self, arrays: list[Any]) -> None:
        """Turn the callbacks on. Every host calls it, and those that have none keep step with the others."""
        self._enabled = any(self._lockstep.all_gather(bool(self._functions)))
        size = sum(math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize for each in arrays)
        self.overlap = self._enabled and size <= _STATE_BYTES

    def add_step(self, step: TakenStep) -> None:
        self._latest = step
        self.waiting = self._enabled

    def add_evaluation(self, means: Mapping[str, float]) -> None:
        if self._enabled and means:
            self._evaluated.update(means)
            self.waiting = True

    def _take_metrics(self, step: int) -> dict[str, Any]:
        """The metrics of `step`, if this run has taken it, and those of evaluations not yet told of."""
        metrics = {}
        if self._latest is not None and self._latest.number == step and self._latest.metrics:
            (trained,) = fetched([self._latest.metrics])
            metrics = {tag_of(path): value for path, value in trees.leaves(trained)}
        evaluated, self._evaluated = self._evaluated, {}
        return metrics | evaluated

    def call(self, step: int) -> Requests:
        """Call the callbacks if they are `waiting`. All hosts do so together, and get the same answer."""
        if not self.waiting:
            return Requests()
        self.waiting = False
        metrics = self._take_metrics(step)
        call = _OpenCall(self._state)
        try:
            for function in self._functions:
                try:
                    function(StepEvent(step, dict(metrics), call))
                except Exception as error:
                    name = function_name(function)
                    raise StageError(
                        f"the callback {name} failed after step {step}: {describe_exception(error)}"
                    ) from error
        finally:
            call.has_returned = True
        if call.saves and self._context.run_dir is None:
            self._context.warn("event.save() saves nothing, since the run has no run_dir")
        saves, stops = zip(*self._lockstep.all_gather([call.saves, call.stops]), strict=True)
        return Requests(any(saves) and self._context.run_dir is not None, any(stops))
