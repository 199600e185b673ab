"""These are the engine's interfaces to the stages whose work outlasts a run: `train` and `write`.

Their work is committed together with the position, so the engine drives their checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pipeline.data.chunk import Chunk, Position
from pipeline.definition.nodes import Operator
from pipeline.storage.paths import Location


class StateSnapshot:
    """This host's part of a model's state after `step` steps, which further training leaves alone.

    Every host calls `write`, and then host 0 calls `complete`. Both may be called again for another draft.
    """

    step: int

    def write(self, draft: Location) -> Any:
        """Write this host's part into a checkpoint's draft, and return msgpack values for `complete`."""
        raise NotImplementedError

    def complete(self, draft: Location, written: Sequence[Any]) -> tuple[Any, Mapping[str, Any]]:
        """Given what each host's `write` returned, return the weights' description and each file's sum."""
        raise NotImplementedError


class CheckpointSchedule:
    """The engine's checkpointer, as a stage that takes steps sees it. This base never saves."""

    def wants_checkpoint(self, step: int) -> bool:
        """Whether this host wants a checkpoint after `step`. It says yes once for each period."""
        return False

    def wants_best(self, step: int, values: Mapping[str, float]) -> bool:
        """Whether to save after `step`, whose evaluation gave `values`. Every host gets the same answer."""
        return False

    def wait_for_memory(self) -> None:
        """Wait until the last snapshot has been written, so that a host never holds two."""

    def checkpoint_at(self, step: int, snapshot: StateSnapshot | None = None) -> None:
        """Save a checkpoint once the output of `step` is consumed. The stage must end a chunk there."""


class Stepping(Operator):
    """A stage that takes one step for each batch, and can choose the steps at which the run is saved."""

    _schedule = CheckpointSchedule()
    _start: Position

    def start_at(self, position: Position) -> None:
        """Note that the run starts at `position`. It is called before `run`."""
        self._start = position

    def follow(self, schedule: CheckpointSchedule) -> None:
        """Use `schedule` to decide when to save. It is called before `run`, in a run that has a folder."""
        self._schedule = schedule


class SkippedSteps(NamedTuple):
    """The steps from `first` to `last`, which left the state as it was."""

    first: int
    last: int
    reason: Literal["skip_batches", "non_finite"]

    @property
    def steps(self) -> int:
        return self.last - self.first + 1


class Training(Stepping):
    """A `train` stage. Its count in a position is its step, although a skipped batch gives no item.

    Its state in a position is the list of its `SkippedSteps`, if there are any.
    """

    step = 0
    stopped_early = False
    """Whether a callback has ended the training."""

    def check_resume(self, position: Position, checkpoint_before: Callable[[int], str | None]) -> None:
        """Raise `ChangedError` if the options ask for a past other than that of `position`.

        `checkpoint_before(step)` is the `RUN@STEP` that a run could roll back to, if there is one.
        """
        raise NotImplementedError

    def evaluates(self, tag: str) -> bool:
        """Whether an evaluation could give the metric `tag`, as far as the names of the sets can tell."""
        raise NotImplementedError

    def skipped(self, position: Position | None) -> list[SkippedSteps]:
        """The steps that were skipped before `position`, or without one, those that are known so far."""
        raise NotImplementedError

    def start_at(self, position: Position) -> None:
        """Continue the count of steps from `position`, and make the state unless `restore` has loaded it."""
        raise NotImplementedError

    def position(self) -> Position:
        """The position that goes with the current state."""
        raise NotImplementedError

    def restore(self, checkpoint: Any) -> None:
        """Load the weights of a `Checkpoint` that this run saved. Call it on all hosts, before `start_at`.

        If they are damaged, every host raises `Damaged`, and may go on to try another checkpoint.
        """
        raise NotImplementedError

    def step_on_demand(self, wait_for_demand: Callable[[], None]) -> None:
        """Call `wait_for_demand` before each step, and yield each step's metrics at once."""
        raise NotImplementedError

    def replay(self, run_dir: Location) -> None:
        """Run only as far as the fault noted in `run_dir`, and raise its cause. Call it after `start_at`."""
        raise NotImplementedError

    def state(self) -> Any:
        """A copy of the current state."""
        raise NotImplementedError

    @property
    def intact(self) -> bool:
        """Once the run has ended: whether the state is that of a whole step, and not known to be unfit."""
        raise NotImplementedError

    def final_snapshot(self) -> StateSnapshot | None:
        """The state once the run has ended, or `None` if it is unfit to keep.

        It raises the reason, if the run has not reported it yet.
        """
        raise NotImplementedError


class Output(Operator):
    """A `write` stage. Each method calls the `Writer` method of the same name on all its sinks.

    `open` calls `Sink.open`, `end` calls `end_writing`, and `due` is whether any part is due.
    """

    sound = True
    """Whether the sinks hold exactly the rows of the chunks yielded so far."""

    written = 0
    unrouted = 0
    """The rows that no sink wanted."""

    part_every: float | None = None
    """The shortest of its writers'."""

    start: Position
    """Where the run starts. The engine sets it before `run`."""

    @property
    def due(self) -> bool:
        return False

    def open(self, state: Any) -> None:
        raise NotImplementedError

    def write(self, chunk: Chunk) -> Iterator[Chunk]:
        """Write a chunk, and yield each slice of it as soon as the sinks have that."""
        raise NotImplementedError

    def end(self, failure: Exception | None) -> None:
        raise NotImplementedError

    def prepare(self, final: bool) -> Any:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def close(self, resumable: bool) -> None:
        raise NotImplementedError
