"""The tracer's exception, which can be caught without loading the tracer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.errors import StageError

if TYPE_CHECKING:
    from pipeline.tracing.blame import Blame


class NumericsError(StageError):
    """Raised when a training run's state, or the result of a checked function, holds a NaN or an infinity.

    Attributes:
        blame: Where the value came from. It is None if the cause was not looked for, or if the fault did not
            happen again in the search.
        step: The training step, or None if it is not known exactly.
        skip_batches: The value of `train`'s option with which the run can go on past the fault.
    """

    def __init__(self, message: str, blame: Blame | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.blame = blame
        self.step = step
        self.skip_batches: list[int | str] = []
