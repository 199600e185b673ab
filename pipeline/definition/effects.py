"""These are the engine's interfaces to the stages whose work outlasts a run: `train` and `write`.

Their work is committed together with the position, so the engine drives their checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.data.chunk import Position
from pipeline.definition.nodes import Operator


class StateSnapshot(NamedTuple):
    """A copy of a model's state after `step` steps, which further training leaves alone."""

    step: int

    save: Callable[[Path], Any]
    """Writes the snapshot into a new folder, and returns the msgpack values that `Training.restore` needs."""


class CheckpointSchedule:
    """The engine's checkpointer, as a stage that takes steps sees it. This base never saves."""

    def wants_checkpoint(self, step: int) -> bool:
        """Whether this host wants a checkpoint after `step`. It says yes once for each period."""
        return False

    def checkpoint_at(self, step: int, snapshot: StateSnapshot | None = None) -> None:
        """Save a checkpoint once the output of `step` is consumed. The stage must end a chunk there."""


class Stepping(Operator):
    """A stage that takes one step for each batch, and can choose the steps at which the run is saved."""

    _schedule = CheckpointSchedule()

    def follow(self, schedule: CheckpointSchedule) -> None:
        """Use `schedule` to decide when to save. It is called before `run`, in a run that has a folder."""
        self._schedule = schedule


class Training(Stepping):
    """A `train` stage. The count of its items in a position is its step."""

    step = 0

    def start_at(self, position: Position) -> None:
        """Continue the count of steps from `position`, where the run starts."""
        raise NotImplementedError

    def position(self) -> Position:
        """The position that goes with the current state."""
        raise NotImplementedError

    def restore(self, folder: Path, description: Any) -> None:
        """Load a snapshot that this run saved. Raises `CheckpointError` if it does not fit."""
        raise NotImplementedError

    def step_on_demand(self, wait_for_demand: Callable[[], None]) -> None:
        """Call `wait_for_demand` before each step, and yield each step's metrics at once."""
        raise NotImplementedError

    def replay(self, run_dir: Path) -> None:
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

    `open` calls `Sink.open`.
    """

    sound = True
    """Whether the sinks hold exactly the rows of the chunks yielded so far."""

    written = 0

    def open(self, state: Any) -> None:
        raise NotImplementedError

    def prepare(self, final: bool) -> Any:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def close(self, resumable: bool) -> None:
        raise NotImplementedError
