"""Workers are sent a `StageCall`, and send back `PartialResult`s with their `Failure`s and `Lineage`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.columns import Data, rows_of
from pipeline.data.keys import BatchKeys, ChildKeys, Index, Key, Keys, as_array, join_keys
from pipeline.definition.pacing import Pacing
from runners import size_of
from runners.rate import Schedule


class StageCall(NamedTuple):
    """One per-item stage, reduced to what a worker needs to call its function."""

    name: str
    action: str
    function: Callable[..., Any]
    seed: int | None
    """`None` unless the function takes `rng`."""

    retries: int
    timeout: float | None
    max_errors: float
    keyed: bool
    batching: Batching | None
    """Set if the items are batches, whose padding and bad rows need care."""

    is_class: bool
    """Whether `function` takes no item, but builds the instance that does."""

    where: str
    pacing: Pacing
    schedule: Schedule | None
    """`None` if the stage has no rate and no retries, so that a call is one attempt, made at once."""

    @property
    def tolerant(self) -> bool:
        """Whether the stage goes on after a record fails."""
        return self.max_errors > 0


class BadRows(Exception):
    """A function fails on a batch because of some of its rows. `errors` has their errors, by row number.

    If `kept` is set, it numbers the other rows, `batch` holds them, and the function gave `result` for them.
    """

    def __init__(
        self,
        errors: Mapping[int, BaseException],
        kept: Index | None = None,
        result: Any = None,
        batch: Any = None,
    ) -> None:
        self.errors = errors
        self.kept = kept
        self.result = result
        self.batch = batch


SOURCE = -1
"""The stage number of a `Failure` to read a record."""


class ReadFailed(BaseException):
    """Raised in place of a call on a record that the worker could not read. No retry catches it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Failure(NamedTuple):
    """The record `key` failed with `error` on its last attempt, in stage number `stage` of a group."""

    stage: int
    key: Key
    error: BaseException
    member: int | None = None
    """The record's row number, if it is in a batch."""


def failures_of(stage: int, key: Key, error: BaseException) -> list[Failure]:
    """One failure for the item `key`, or one for each of its bad rows."""
    if isinstance(error, ReadFailed):
        return [Failure(SOURCE, key, error.error)]
    if not isinstance(error, BadRows) or key.members is None:
        return [Failure(stage, key, error)]
    return [Failure(stage, key.members[i], error.errors[i], i) for i in sorted(error.errors)]


class Lineage(NamedTuple):
    """Which input each of one stage's outputs came from. Keys and positions are worked out from it."""

    parents: Index
    """The number of each output's input."""

    children: Index | None
    """For a `flat_map`, each output's number among the children of its input."""

    stop: int
    """How many inputs are done with after the last output."""

    partial: int
    """How many children of the next input are out after the last output."""

    before: int
    """How many outputs the stage gave in earlier results of the same work item."""

    members: Mapping[int, Index] | None = None
    """For each output that is a batch whose rows have moved, the input row that each came from."""

    def keys(self, inputs: Keys) -> Keys:
        """The outputs' keys."""
        keys = inputs.take(self.parents)
        if self.children is not None:
            return ChildKeys(keys, self.children)
        if not self.members:
            return keys
        parts = [keys.take(range(i, i + 1)) for i in range(len(keys))]
        for i, index in self.members.items():
            if (members := keys[i].members) is not None:
                parts[i] = BatchKeys(members.take(index), range(1), range(len(index), len(index) + 1))
        return join_keys(parts)

    def locate(self, i: int) -> tuple[int, int]:
        """Return how far through its input the stage is once `i` outputs are consumed.

        That is the number of finished inputs, and the number of the next input's children already put out.
        """
        if i >= len(self.parents):
            return self.stop, self.partial
        return int(self.parents[i]), 0 if self.children is None else int(self.children[i])

    def just_after(self, i: int) -> tuple[int, int]:
        """Like `locate`, but stop right after output `i - 1`, before later inputs that gave no output."""
        if not 0 < i <= len(self.parents):
            return self.locate(i)
        parent = int(self.parents[i - 1])
        return (parent + 1, 0) if self.children is None else (parent, int(self.children[i - 1]) + 1)


def join_lineages(lineages: Sequence[tuple[Lineage, ...]]) -> tuple[Lineage, ...]:
    """One lineage for consecutive results of a work item, of which only the last may have failures."""
    joined = []
    for stage in range(len(lineages[0])):
        # Several results may come from one result of the stage before. `parents` counts from its start.
        steps = {
            id(each[stage]): (each[stage], stage and each[stage - 1].before - lineages[0][stage - 1].before)
            for each in lineages
        }.values()
        parents = np.concatenate([as_array(step.parents) + offset for step, offset in steps])
        last, offset = list(steps)[-1]
        children = None if last.children is None else np.concatenate([step.children for step, _ in steps])
        joined.append(Lineage(parents, children, last.stop + offset, last.partial, lineages[0][stage].before))
    return tuple(joined)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class PartialResult:
    """The output of a few milliseconds of work on a `WorkItem`, in rows or in columns."""

    data: Data
    keys: Keys
    lineage: tuple[Lineage, ...] = ()
    """An entry for each stage that the data has been through."""

    seconds: tuple[float, ...] = ()
    """Each of those stages' time since the previous result."""

    failures: Sequence[Failure] = ()
    """The records that failed straight after the last output."""

    read_seconds: float = 0.0
    """The time that the worker took to read the inputs, if it reads the source too."""

    written: Sequence[int] = ()
    """The numbers, in the work item, of the outputs whose arrays are in its `ReservedRows`."""

    _nbytes: int | None = None

    def rows(self) -> list[Any]:
        """The data as a list, which is the same list each time, so an edit to it lasts."""
        rows = self.data = rows_of(self.data)
        return rows

    def weigh(self) -> int:
        """The bytes that the data held when this was first called."""
        if self._nbytes is None:
            self._nbytes = size_of(self.data)
        return self._nbytes

    nbytes = property(weigh)
