"""`concat` and `mix` share this reader, which takes each item from the branch that a schedule names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeline.data import columns, trees
from pipeline.data.chunk import Block, Chunk, Marks
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import Keys, join_keys
from pipeline.definition.context import Context
from pipeline.sources.combining.branches import BranchCursor, BranchReader, Combination, Openings

Picks = np.ndarray[Any, Any]
Schedule = Callable[[int, Sequence[int], Sequence[bool]], Picks | None]
"""Gives the index of the branch for each item of a round, or `None` if the epoch is over.

Its arguments are the round's number, each branch's picks in earlier rounds, and which branches have run out.
A pick of a branch that has run out is skipped.
"""

ROUND_ITEMS = 8192


class ReadyPicks(NamedTuple):
    """The branches of the next items, all of which are ready. Take those before asking for more picks."""

    picks: Picks
    state: Callable[[int], dict[str, Any]]
    """Gives the entries of a state from which the picks go on after the first `i`."""


class Interleaver(BranchReader):
    """Reads branches in the order that a `Schedule` gives, whatever the size of their chunks.

    An epoch is scheduled in rounds of `ROUND_ITEMS`, so that a resume draws only the round that it is in.
    """

    stops_at_first_end = False

    def __init__(self, source: Combination, context: Context) -> None:
        super().__init__(source, context)
        self.openings = Openings(self)
        self.names = self.labels
        """The label of each cursor."""

    def cursor(self, epoch: int, index: int, state: Any, cleanup: contextlib.ExitStack) -> Cursor:
        """The cursor of branch `index` for one epoch. `cleanup` runs at the epoch's end."""
        opener = functools.partial(self.openings.open, epoch, index)
        return cleanup.enter_context(contextlib.closing(BranchCursor(opener, state)))

    def first_open_epoch(self, epoch: int) -> int:
        """The earliest epoch in which a branch may still be opened."""
        return epoch

    def start_state(self) -> dict[str, Any]:
        count = len(self.names)
        return {"round": 0, "taken": [0] * count, "ended": [False] * count, "done": 0, "at": [None] * count}

    def restart(self, state: Any) -> Any:
        return {**self.start_state(), "at": super().restart(state["at"]), "opened": []}

    @contextlib.contextmanager
    def cursors(self, epoch: int, state: Any) -> Iterator[list[Cursor]]:
        """The branches' cursors for an epoch that starts from `state`."""
        if state:
            self.openings.restore(state["opened"])
        places = (state or self.start_state())["at"]
        with contextlib.ExitStack() as cleanup:
            yield [self.cursor(epoch, index, at, cleanup) for index, at in enumerate(places)]

    def pull(self, epoch: int, cursors: Sequence[Cursor], index: int) -> bool:
        """Make sure that a branch has an item ready, and return `False` if it has ended instead."""
        cursor = cursors[index]
        fresh = cursor.fresh
        if (pulled := cursor.pull()) and fresh:
            self.openings.note(epoch, index, cursor.ready.marks)
        return pulled

    def rounds(
        self, epoch: int, schedule: Schedule, state: Mapping[str, Any], cursors: Sequence[Cursor]
    ) -> Generator[ReadyPicks]:
        """Yield the picks of `schedule`, from `state` to the end of the epoch."""
        round, taken, ended, done = (state[name] for name in ("round", "taken", "ended", "done"))
        while (picks := schedule(round, taken, ended)) is not None:
            start = {"round": round, "taken": taken, "ended": ended}
            if not (yield from self._play(epoch, picks, done, cursors, start)):
                return
            round, done = round + 1, 0
            taken = (np.bincount(picks, minlength=len(cursors)) + taken).tolist()
            ended = [cursor.ended for cursor in cursors]

    def _play(
        self, epoch: int, picks: Picks, done: int, cursors: Sequence[Cursor], start: dict[str, Any]
    ) -> Generator[ReadyPicks, None, bool]:
        """Yield the round's picks from number `done`, and return whether the epoch goes on."""
        turns = [np.flatnonzero(picks == index) for index in range(len(cursors))]
        while done < len(picks):
            if not self.pull(epoch, cursors, int(picks[done])) and self.stops_at_first_end:
                return False
            stop = len(picks)
            for mine, cursor in zip(turns, cursors, strict=True):
                if self.stops_at_first_end or not cursor.ended:
                    unready = int(mine.searchsorted(done)) + len(cursor.ready)
                    stop = min(stop, int(mine[unready])) if unready < len(mine) else stop
            places = np.arange(done, stop + 1)
            if any(cursor.ended for cursor in cursors):
                going = np.array([not cursor.ended for cursor in cursors])
                places = places[np.append(going[picks[done:stop]], True)]
            yield ReadyPicks(picks[places[:-1]], functools.partial(_place_in_round, start, places))
            done = stop
        return True

    def take(
        self, epoch: int, turns: ReadyPicks, cursors: Sequence[Cursor]
    ) -> tuple[Block, dict[int, Chunk]]:
        """Take the picked items. Returns their block, and the items of each branch that has some in it."""
        marks = [cursor.ready.marks for cursor in cursors]
        opened = self.openings.from_now(self.first_open_epoch(epoch))
        counts = np.bincount(turns.picks, minlength=len(cursors)).tolist()
        parts = {index: cursors[index].take(count) for index, count in enumerate(counts) if count}
        state = functools.partial(_state, turns, marks, opened)
        return Block(*_interleaved(turns.picks, list(parts.values())), state), parts


def _interleaved(picks: Picks, parts: Sequence[Chunk]) -> tuple[Data, Keys]:
    data, keys = columns.join([part.data for part in parts]), join_keys([part.keys for part in parts])
    if isinstance(data, Columns):
        # Which branches share a block depends on timing, so text always becomes Python objects, as it is in
        # rows.
        data = Columns(trees.map_leaves(_text_as_objects, data.tree), len(data))
    if len(parts) < 2:
        return data, keys
    order = np.empty(len(picks), np.int64)
    # Small integers are sorted by radix, which takes a fraction of the time.
    order[picks.astype(np.min_scalar_type(picks.max())).argsort(kind="stable")] = np.arange(len(picks))
    return columns.take(data, order), keys.take(order)


def _text_as_objects(leaf: Any) -> Any:
    return leaf.astype(object) if leaf.dtype.kind in "UST" else leaf


def _place_in_round(start: dict[str, Any], places: Picks, i: int) -> dict[str, Any]:
    return {**start, "done": int(places[i])}


def _state(turns: ReadyPicks, marks: list[Marks], opened: Callable[[], Any], i: int) -> dict[str, Any]:
    counts = np.bincount(turns.picks[:i], minlength=len(marks)).tolist()
    at = [mark(count) for mark, count in zip(marks, counts, strict=True)]
    return {**turns.state(i), "at": at, "opened": opened()}


class CyclicCursor:
    """A cursor that stays open between the epochs of a `mix`, and starts its branch again when that ends.

    So each epoch goes on where the last one stopped. The cursor has `ended` once it is back where the epoch
    began. One pass through the branch is a lap, whose number is also the epoch in its keys. A state is `[lap,
    items taken in that lap, (lap, items taken) at the epoch's start, the branch's position]`.
    """

    fresh = False

    def __init__(self, openings: Openings, index: int, first_lap: int, state: Any) -> None:
        self._openings = openings
        self._index = index
        lap, done, start, position = state or (first_lap, 0, (first_lap, 0), None)
        self._lap: int = lap
        self._done: int = done
        self._start = tuple(start)
        self._cursor = self._open(position)
        self.ended = False

    def _open(self, position: Any) -> BranchCursor:
        return BranchCursor(functools.partial(self._openings.open, self._lap, self._index), position)

    def begin_epoch(self) -> None:
        self._start = (self._lap, self._done)
        self.ended = False

    @property
    def ready(self) -> Chunk:
        ready, lap, done, start = self._cursor.ready, self._lap, self._done, self._start
        if lap > start[0]:
            ready = ready.slice(0, start[1] - done)
        marks = ready.marks
        return Chunk(ready.data, ready.keys, lambda i: [lap, done + i, start, marks(i)])  # type: ignore[arg-type,return-value]

    def pull(self) -> bool:
        while not self.ended:
            wrapped, fresh = self._lap > self._start[0], self._cursor.fresh
            if wrapped and self._done >= self._start[1]:
                self.ended = True
            elif self._cursor.pull():
                if fresh:
                    self._openings.note(self._lap, self._index, self._cursor.ready.marks)
                break
            elif wrapped:
                self.ended = True
            else:
                self._lap += 1
                self._done = 0
                self._cursor = self._open(None)
        return not self.ended

    def take(self, count: int) -> Chunk:
        self._done += count
        return self._cursor.take(count)

    def close(self) -> None:
        self._cursor.close()


Cursor: TypeAlias = BranchCursor | CyclicCursor
