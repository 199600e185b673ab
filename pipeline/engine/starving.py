"""Fails an endless lane whose filter keeps nothing, since every batch would wait for that lane for ever."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator

from pipeline.data.chunk import Chunk
from pipeline.definition.nodes import Definition
from pipeline.errors import DataError

# Chance could empty many short epochs, so at least this many records must have gone by too.
_LEAST_RECORDS = 10_000


@dataclasses.dataclass(slots=True, eq=False)
class SourceProgress:
    """The records and whole epochs that a source has read in this run, and the same of its `inner` ones."""

    records: int = 0
    epochs: int = 0
    inner: list[SourceProgress] = dataclasses.field(default_factory=list)

    def innermost(self) -> Iterator[SourceProgress]:
        if not self.inner:
            yield self
        for each in self.inner:
            yield from each.innermost()


class EmptyEpochs:
    """Tells an endless source that has no items from one whose lane got none of them in some epochs."""

    def __init__(self, source: SourceProgress, lanes: int) -> None:
        self._source = source
        self._lanes = lanes
        self._count = 0
        self._records_before = 0

    def show_no_items(self, empty: bool) -> bool:
        """Count an epoch that has ended, and return whether the latest ones show that no item will come."""
        if not empty:
            self._count = 0
            return False
        records = sum(each.records for each in self._source.innermost())
        if not self._count:
            self._records_before = records
        self._count += 1
        # In each round of `lanes` epochs, a lane misses a given record with a chance of at most 1/e.
        rounds = 30 if records - self._records_before < _LEAST_RECORDS else 2
        return self._lanes == 1 or self._count > rounds * self._lanes


def is_endless(pipeline: Definition) -> bool:
    """Whether `pipeline` repeats some of its records without a limit."""
    if any(stage.bound() is not None for stage in pipeline.stages):
        return False
    return pipeline.epochs is None or any(map(is_endless, pipeline.source.inputs()))


def unless_starved(
    start: Callable[[], Generator[Chunk]], source: SourceProgress, lane: int, lanes: int
) -> Generator[Chunk]:
    """The chunks of stages that filter `source`. It fails once they have kept nothing of any record.

    That is when every source that is being read has gone through enough epochs to show this lane all of it.
    """
    before: dict[SourceProgress, tuple[int, int]] = {}
    patience = due = _LEAST_RECORDS
    with contextlib.closing(start()) as chunks:
        for chunk in chunks:
            if len(chunk):
                before, patience = {}, _LEAST_RECORDS
            elif not before or source.records >= due:
                epochs = [each.epochs - was for each, (read, was) in before.items() if each.records > read]
                if min(epochs, default=0) > 2 * lanes:
                    raise DataError(
                        f"no record of lane {lane} of {lanes} was kept in {min(epochs) - 1} whole epochs, so "
                        "its rows of a batch would never come; keep more records, or use fewer lanes"
                    )
                before = {each: (each.records, each.epochs) for each in source.innermost()}
                due, patience = source.records + patience, 2 * patience
            yield chunk
