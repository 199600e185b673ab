"""The tracer's exception, which can be caught without loading the tracer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.errors import StageError

if TYPE_CHECKING:
    from pipeline.tracing.blame import Blame


class NumericsError(StageError):
    """A checked function's result, or a training run's state, is not finite.

    `blame` is None if the cause was not looked for, or a second run did not repeat the fault. `step` is None
    if it is not known exactly.
    """

    def __init__(self, message: str, blame: Blame | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.blame = blame
        self.step = step
