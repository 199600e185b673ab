"""Stages whose work outlasts the run, and so commits together with the position: training and output."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Protocol

from pipeline.data.chunk import Chunk, Position
from pipeline.definition.nodes import Operator


class StateSnapshot(Protocol):
    """A model's state after `step` steps, safe from further training."""

    step: int

    def save(self, folder: Path) -> Any:
        """Write it into a new folder, and return the msgpack values that `Training.restore` needs."""


class Training(Operator):
    """What the engine needs of a `train` stage. The count of its items in a position is its step."""

    step = 0

    reached: tuple[int, Callable[[], Position]] | None = None
    """The steps taken and the position upstream that goes with them, once any input has been read."""

    snapshot: StateSnapshot | None = None
    """Set when `due` said so. A chunk then ends at that step, and the engine takes the snapshot from here."""

    due: Callable[[int], bool] | None = None
    """Set by the engine: whether to checkpoint after this step."""

    def step_on_demand(self, wait_for_demand: Callable[[], None]) -> None:
        """Call `wait_for_demand` before each step, and yield each step's metrics at once."""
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

    def replay(self, run_dir: Path) -> None:
        """After any `restore`: run only as far as the fault noted in `run_dir`, and raise its cause."""
        raise NotImplementedError

    def restore(self, folder: Path, description: Any, step: int) -> None:
        """Go on from a saved snapshot. Raises `CheckpointError` if it does not fit."""
        raise NotImplementedError


class Output(Operator):
    """What the engine needs of a `write` stage. The calls are those of `Writer`, for all its sinks."""

    sound = True
    """Whether the sinks hold exactly the rows of the chunks yielded so far."""

    written = 0

    def open(self, state: Any) -> None:
        raise NotImplementedError

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        raise NotImplementedError

    def prepare(self, final: bool) -> Any:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def close(self, resumable: bool) -> None:
        raise NotImplementedError
