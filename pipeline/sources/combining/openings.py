"""Keeping the order of branches that are opened after a position, for the stages that resume from it.

A stage that holds items resumes from an earlier position than the consumer's, and needs its input in the same
order again. A branch whose order follows timing records that order in its own positions. If it was not yet
open at the earlier position, nothing there would refer to the record, so the position lists where such
branches started.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any

from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.journal import Journal
from pipeline.sources.combining.branches import BranchReader, follows_timing


class Openings:
    def __init__(self, reader: BranchReader) -> None:
        self._reader = reader
        self._timed = [any(map(follows_timing, pipeline.nodes())) for pipeline in reader.pipelines]
        self._journal = Journal()
        self._restored: dict[tuple[int, int], Position] = {}

    def restore(self, opened: Sequence[Any]) -> None:
        """Take back what the result of `from_now` returned in an earlier run."""
        self._restored = {(epoch, index): position for epoch, index, position in opened}

    def open(self, epoch: int, index: int, position: Position | None) -> Generator[Chunk]:
        """The chunks of one branch in one epoch."""
        return self._reader.open_branch(index, epoch, position or self._restored.get((epoch, index)))

    def note(self, epoch: int, index: int, marks: Marks) -> None:
        """Give the marks of a branch's first items, before any position that refers to the branch is made."""
        if self._timed[index]:
            self._journal.record((epoch, index, marks))
            # The journal keeps its last entry alive, and marks keep every later choice of their branch.
            self._journal.record(None)

    def from_now(self, epoch: int) -> Callable[[], list[Any]]:
        """A function that gives the starts of the branches opened between now and its call."""
        journal, entry, restored = self._journal, self._journal.last, self._restored

        def opened() -> list[Any]:
            starts = {(at, index): marks(0) for at, index, marks in filter(None, journal.since(entry))}
            return [[*key, start] for key, start in {**restored, **starts}.items() if key[0] >= epoch]

        return opened
