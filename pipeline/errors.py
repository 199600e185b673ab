"""The exceptions and the warning that pipectl raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class PipelineError(Exception):
    """The base of every error that pipectl raises."""


class DefinitionError(PipelineError):
    """The pipeline cannot run as it is declared.

    Attributes:
        message: What is wrong.
        where: The file and line of the declaration.
        option: The option at fault, if it is one.
    """

    def __init__(self, message: str, *, where: str | None = None, option: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.option = option

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.where else self.message


class HostError(PipelineError):
    """In a run on several hosts, another host has failed or is gone."""


class CheckpointError(PipelineError):
    """A position, checkpoint or run folder cannot be used by this pipeline."""


class ChangedError(CheckpointError):
    """The pipeline differs from the one that was saved.

    Attributes:
        acceptable: Whether a run may accept that.
        start_from: The checkpoint that a new run could start from instead, if the change is to past steps.
    """

    def __init__(self, message: str, *, acceptable: bool = False, start_from: str | None = None) -> None:
        super().__init__(message)
        self.acceptable = acceptable
        self.start_from = start_from


class StageError(PipelineError):
    """A stage failed. The user's exception, if there was one, is `__cause__`.

    Code that raises one may leave out `stage` and `where`: the engine fills them in.

    Attributes:
        message: What went wrong.
        stage: The stage's name.
        key: The `Key` of the record that it was working on, if there is one.
        where: The file and line that declared the stage.
        others: The failures of the same run that came later in the data.
    """

    def __init__(
        self, message: str, *, stage: str | None = None, key: Any = None, where: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.stage = stage
        self.key = key
        self.where = where
        self.others: list[BaseException] = []

    def __str__(self) -> str:
        if self.stage is None:
            return self.message if self.key is None else f"{self.key}: {self.message}"
        declared = f" ({self.where})" if self.where else ""
        record = "" if self.key is None else f" on {self.key}"
        return f'stage "{self.stage}"{declared} failed{record}: {self.message}'


class DataError(StageError):
    """A `StageError` for a record or a file that is not what its format, or the stage, requires."""


class Overloaded(PipelineError):
    """A served model has as many unanswered calls as it may. Nothing was done, so the call can be retried."""


class PipelineWarning(UserWarning):
    """Something that the run survives but that its owner should know."""


def unwrapped(error: BaseException) -> BaseException:
    """The one exception inside a task group's wrapping, or `error` itself."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def describe_exception(error: BaseException) -> str:
    """An exception's type and text, as the end of a traceback gives them. Ours need no type."""
    text = str(error)
    if isinstance(error, PipelineError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def first_few(names: Sequence[str], shown: int) -> str:
    """A list for a message, cut short as in "a, b and 3 more"."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    import difflib

    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    if nearest:
        return f'did you mean "{nearest[0]}"?'
    return f"expected one of: {', '.join(names)}" if names else "none is expected here"
