"""Counts the items, tokens and epochs that a `mix` takes from each of its pipelines."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.chunk import Block, Chunk, Position
from pipeline.data.columns import Columns, Data
from pipeline.data.tallies import TALLIES, Period, Tally
from pipeline.definition.context import Branch
from pipeline.definition.nodes import Definition
from pipeline.sources.combining.branches import epoch_step
from pipeline.sources.combining.by_length import TOKENS, lengths_of
from pipeline.sources.combining.interleaving import Cursor, Picks


class EpochCounter:
    """How often each branch has been through its source: in the readings that have ended, and in this one."""

    def __init__(self, branches: Sequence[Branch], pipelines: Sequence[Definition]) -> None:
        self._branches = branches
        self._pipelines = pipelines
        self._counters: dict[int, Callable[[Position, int], float]] = {}
        self.earlier: Mapping[int, float] = {}
        """The epochs of the readings that have ended. It is replaced and never changed."""

    def start_at(self, totals: Sequence[float], epoch: int, places: Sequence[Any]) -> None:
        """Count on from `totals`, which include the readings whose cursors are at `places`."""
        self.earlier = {
            index: max(0.0, total - self.in_reading(index, epoch, place))
            for index, (total, place) in enumerate(zip(totals, places, strict=True))
        }

    def in_reading(self, index: int, epoch: int, place: Any) -> float:
        """The epochs of the reading in which a branch's cursor is at `place`, in the mix's `epoch`."""
        if isinstance(place, list):
            epoch, *_, place = place
        if not isinstance(place, dict) or index >= len(self._branches):
            return 0.0
        return self._counter(index)(place, epoch * epoch_step(self._pipelines[index]))

    def _counter(self, index: int) -> Callable[[Position, int], float]:
        if index not in self._counters:
            self._counters[index] = self._branches[index].epoch_counter()
        return self._counters[index]

    def following(self, index: int, epoch: int, chunks: Generator[Chunk]) -> Generator[Chunk]:
        """Yield the `chunks` of one reading of a branch, and count it when it ends."""
        self._counter(index)  # It may read files, which marks must not.
        end: Callable[[], Any] = dict
        with contextlib.closing(chunks):
            for chunk in chunks:
                end = chunk.place(len(chunk))
                yield chunk
        self.earlier = {**self.earlier, index: self.earlier[index] + self.in_reading(index, epoch, end())}


class _Counts(NamedTuple):
    """What a mix had drawn before a block. The lists and `epochs` are by branch."""

    draws: int
    periods: tuple[Period, ...]
    items: list[int]
    tokens: list[int]
    epochs: Mapping[int, float]


class DrawCounter:
    """Counts on from a `tally` during one epoch of the mix `name`, whose pipelines have these `labels`."""

    def __init__(
        self, name: str, labels: Sequence[str], tally: Tally, epochs: EpochCounter, cursors: Sequence[Cursor]
    ) -> None:
        self.draws = tally.draws
        self.periods = tally.periods
        self._name = name
        self._labels = labels
        self._epoch = tally.epoch
        self._epochs = epochs
        items, tokens, passes = zip(*(tally.sources.get(label, (0, 0, 0.0)) for label in labels), strict=True)
        self._items = list(items)
        self._tokens = list(tokens)
        epochs.start_at(passes, self._epoch, _places(cursors))

    def count(self, picks: Picks, block: Block, parts: Mapping[int, Chunk]) -> Block:
        """Count the items of `block`, and return it with the tally in its states."""
        field = self.periods[-1].by
        lengths = {
            index: lengths_of(part.data, field or TOKENS)
            for index, part in parts.items()
            if field or _has_tokens(part.data)
        }
        before, state_at = self._counts(), block.state
        self.draws += len(picks)
        for index, part in parts.items():
            self._items[index] += len(part)
        for index, each in lengths.items():
            self._tokens[index] += int(each.sum())

        def state(i: int) -> dict[str, Any]:
            own = state_at(i)
            tally = self._tally(before, picks[:i], lengths, own["at"])
            return {**own, "names": self._labels, TALLIES: {self._name: tally}}

        return Block(block.data, block.keys, state)

    def at_end(self, cursors: Sequence[Cursor]) -> Tally:
        """The tally once the epoch is over."""
        return self._tally(self._counts(), np.arange(0), {}, _places(cursors))._replace(epoch=self._epoch + 1)

    def _counts(self) -> _Counts:
        return _Counts(self.draws, self.periods, list(self._items), list(self._tokens), self._epochs.earlier)

    def _tally(
        self, before: _Counts, picks: Picks, lengths: Mapping[int, Picks], places: Sequence[Any]
    ) -> Tally:
        """The tally after further `picks`. Their `lengths` and the cursors' `places` are by branch."""
        sources = {}
        for index, count in enumerate(np.bincount(picks, minlength=len(self._labels)).tolist()):
            tokens = int(lengths[index][:count].sum()) if index in lengths else 0
            sources[self._labels[index]] = (
                before.items[index] + count,
                before.tokens[index] + tokens,
                before.epochs[index] + self._epochs.in_reading(index, self._epoch, places[index]),
            )
        return Tally(before.draws + len(picks), self._epoch, before.periods, sources)


def _places(cursors: Sequence[Cursor]) -> list[Any]:
    return [cursor.ready.marks(0) for cursor in cursors]


def _has_tokens(data: Data) -> bool:
    fields = data.tree if isinstance(data, Columns) else data[0]
    return type(fields) is dict and TOKENS in fields
