"""The reader of a `mix` follows its weights from one period to the next, and keeps the tally of its draws."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.checkpoint.facts import Members
from pipeline.data import randomness
from pipeline.data.chunk import Block, Chunk, Position
from pipeline.data.position import count_in
from pipeline.data.tallies import TALLIES, Period, Resumed, Tally, resumed_tallies
from pipeline.definition.context import Context
from pipeline.definition.nodes import Definition
from pipeline.errors import ChangedError
from pipeline.sources.combining.branches import Combination
from pipeline.sources.combining.by_length import LengthPicker, rewound
from pipeline.sources.combining.counting import DrawCounter, EpochCounter
from pipeline.sources.combining.interleaving import (
    ROUND_ITEMS,
    Cursor,
    CyclicCursor,
    Interleaver,
    Picks,
    ReadyPicks,
)
from pipeline.sources.objects.sequences import is_sequence
from pipeline.sources.objects.source import Items, Python


class MixReader(Interleaver):
    """Draws with the `declared` periods, but first repeats the draws that a resumed position has read.

    Its `names` are those of the declared pipelines, then those of the pipelines that the run once had. A
    removed pipeline keeps its cursor, in case it comes back. Each state lists the names in its own order.
    """

    def __init__(
        self, source: Combination, context: Context, declared: Sequence[Period], until_first: bool
    ) -> None:
        super().__init__(source, context)
        self.stops_at_first_end = until_first
        self._declared = declared
        self._periods = _going_on(None, declared)
        self._drawn_before = 0
        """The draws of a run that the first release started, which kept no tally."""
        # A stream does not count as shuffled here. It is shuffled only within windows, so each epoch would
        # start with the same records.
        self._shuffled = [
            (context.shuffle or pipeline.shuffle) and not (_may_stream(pipeline) and branch.length() is None)
            for pipeline, branch in zip(self.pipelines, self.branches, strict=True)
        ]
        self._cyclic: dict[int, CyclicCursor] = {}
        self._epochs = EpochCounter(self.branches, self.pipelines)

    def identity(self) -> Mapping[str, Any]:
        return {**super().identity(), "pipelines": Members(self.labels)}

    def resume(self, resumed: Resumed) -> None:
        super().resume(resumed)
        name = self.context.name
        if (furthest := resumed.furthest.get(name)) is None:
            self._drawn_before = count_in(resumed.position, name)
            return
        removed = [label for label in furthest.sources if label not in self.labels]
        self._refuse_held(removed, resumed.start.get(name), furthest)
        self.names = [*self.labels, *removed]
        self._periods = _going_on(furthest, self._declared)
        if not self.stops_at_first_end and furthest.epoch >= self.total_epochs(resumed):
            self._refuse_added(furthest)

    def _refuse_added(self, last: Tally) -> None:
        """Refuse a weight for a pipeline that had none in the `last` tally of a mix that has ended."""
        *_, now = (each for each in self._periods if each.draw <= last.draws)
        if added := sorted(_positive(now).keys() - _positive(last.periods[-1]).keys()):
            index, count = self.context.shard
            unit = "lane" if self.context.lanes > 1 else "shard"
            place = f" in {unit} {index} of {count}" if count > 1 else ""
            raise ChangedError(
                f'pipeline "{added[0]}" cannot get a weight in "{self.context.name}" any more, because the '
                f"mix has ended{place}, so its records would not all be read. Make the change from an "
                "earlier checkpoint, or raise epochs too."
            )

    def _refuse_held(self, removed: Sequence[str], start: Tally | None, furthest: Tally) -> None:
        for label in removed:
            before = start.sources[label][0] if start and label in start.sources else 0
            if furthest.sources[label][0] > before:
                raise ChangedError(
                    f'pipeline "{label}" cannot be removed from "{self.context.name}" yet, because a later '
                    "stage, such as shuffle_buffer or pack, must read some of its records again to resume. "
                    "Keep it with a weight of 0: nothing new is then drawn from it, and it can be removed "
                    "from a later checkpoint, once those records are out."
                )

    def length(self) -> int | None:
        reads_all = all(each.weights.get(label) for each in self._periods for label in self.names)
        return self.total_length() if reads_all and not self.stops_at_first_end else None

    def open_branch(self, index: int, epoch: int, position: Position | None) -> Generator[Chunk]:
        # A removed pipeline gave none of the items that are drawn again. If it is picked, it had run out.
        if index < len(self.branches):
            yield from self._epochs.following(index, epoch, super().open_branch(index, epoch, position))

    def cursor(self, epoch: int, index: int, state: Any, cleanup: contextlib.ExitStack) -> Cursor:
        if index not in self._cyclic:
            if not (self._reads_on(index) if state is None else isinstance(state, list)):
                return super().cursor(epoch, index, state, cleanup)
            self._cyclic[index] = CyclicCursor(self.openings, index, epoch, state)
        return self._cyclic[index]

    def _reads_on(self, index: int) -> bool:
        """Whether each epoch goes on in a branch where the last one stopped."""
        if self.live or not self.stops_at_first_end or self.context.order_version == 1:
            return False
        return index < len(self.branches) and not self._shuffled[index]

    def first_open_epoch(self, epoch: int) -> int:
        return 0 if self._cyclic else epoch

    def start_state(self) -> dict[str, Any]:
        return {**super().start_state(), "names": self.names}

    def restart(self, state: Any) -> Any:
        tallies = {TALLIES: state[TALLIES]} if TALLIES in state else {}
        return super().restart(self._in_own_order(state)) | tallies

    def next_epoch(self) -> Callable[[], Any] | None:
        if not self._cyclic:
            return None
        for cursor in self._cyclic.values():
            cursor.begin_epoch()
        places = {index: cursor.ready.place(0) for index, cursor in self._cyclic.items()}
        start, opened = self.start_state(), self.openings.from_now(0)

        def state() -> Any:
            at = [places[index]() if index in places else None for index in range(len(self.names))]
            return {**start, "at": at, "opened": opened()}

        return state

    def end_reading(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._cyclic:
                closing.callback(self._cyclic.popitem()[1].close)

    def _in_own_order(self, state: dict[str, Any]) -> dict[str, Any]:
        """A stored `state`, with its lists in the order of `names`."""
        names = state.get("names", self.names)
        own = {**state, "names": self.names}
        for entry, blank in (("at", None), ("taken", 0), ("ended", False)):
            if entry in state:
                by_name = dict(zip(names, state[entry], strict=True))
                own[entry] = [by_name.get(label, blank) for label in self.names]
        own["opened"] = [[epoch, self.names.index(names[index]), at] for epoch, index, at in state["opened"]]
        return own

    def blocks(self, epoch: int, state: Any) -> Generator[Block]:
        assert self.tallies is not None
        name = self.context.name
        tally = resumed_tallies(state).get(name) or self.tallies.entries[TALLIES].get(name)
        tally = tally or Tally(self._drawn_before, epoch, tuple(self._periods[:1]), {})
        state = state and self._in_own_order(state)
        with self.cursors(epoch, state) as cursors:
            counter = DrawCounter(name, self.names, tally._replace(epoch=epoch), self._epochs, cursors)
            state = state or self.start_state()
            while state := (yield from self._follow_period(epoch, state, cursors, counter)):
                state = self._next_period(state, cursors, counter)
            self.tallies.keep({name: counter.at_end(cursors)})

    def _follow_period(
        self, epoch: int, state: dict[str, Any], cursors: Sequence[Cursor], counter: DrawCounter
    ) -> Generator[Block, None, dict[str, Any] | None]:
        """Yield blocks until the next period is due, and return the state; or `None` if the epoch ends."""
        due = self._periods[len(counter.periods) :]
        stop = due[0].draw if due and due[0].epoch <= epoch else sys.maxsize
        if counter.draws >= stop:
            return state
        with contextlib.closing(self._turns(epoch, counter.periods[-1], state, cursors)) as every:
            for picks, state_at in every:
                turns = ReadyPicks(picks[: stop - counter.draws], state_at)
                yield counter.count(turns.picks, *self.take(epoch, turns, cursors))
                if counter.draws == stop:
                    return state_at(len(turns.picks))
        return None

    def _next_period(
        self, state: dict[str, Any], cursors: Sequence[Cursor], counter: DrawCounter
    ) -> dict[str, Any]:
        """Begin the next period, and return the state that its picks start from."""
        ended = [cursor.ended for cursor in cursors]
        last = counter.periods[-1]
        going = {label: each for label, each in _positive(last).items() if not ended[self.names.index(label)]}
        counter.periods = tuple(self._periods[: len(counter.periods) + 1])
        clocks = rewound(state.get("clocks", {}), going) if last.by == counter.periods[-1].by else {}
        return {**self.start_state(), "ended": ended, "clocks": clocks}

    def _turns(
        self, epoch: int, period: Period, state: dict[str, Any], cursors: Sequence[Cursor]
    ) -> Generator[ReadyPicks]:
        context = self.context
        # With the same draws, the shards' batches at one step would all come from the same pipelines.
        shard = context.shard if context.shard[1] > 1 and context.order_version > 1 else ()
        if period.by is None:
            return self.rounds(epoch, functools.partial(self._draw, epoch, shard, period), state, cursors)
        pull = functools.partial(self.pull, epoch, cursors)
        picker = LengthPicker(period.by, _positive(period), self.names, cursors, pull)
        salt = (context.seed, context.name, epoch, *shard)
        return picker.turns(state.get("clocks", {}), salt, self.stops_at_first_end)

    def _draw(
        self,
        epoch: int,
        shard: Sequence[int],
        period: Period,
        round: int,
        taken: Sequence[int],
        ended: Sequence[bool],
    ) -> Picks | None:
        """The `Schedule` of a period. It draws in the period's own order of the pipelines."""
        indices = np.array([self.names.index(label) for label in period.weights])
        weights = np.where(np.array(ended)[indices], 0, list(period.weights.values()))
        if not weights.any():
            return None
        since = ("from", period.draw) if period.draw else ()
        draws = randomness.stable(self.context.seed, self.context.name, epoch, round, *shard, *since)
        return np.asarray(indices[draws.choice(len(weights), ROUND_ITEMS, p=weights / weights.sum())])


def _may_stream(pipeline: Definition) -> bool:
    source = pipeline.absorbed().source
    return isinstance(source, Python) or (isinstance(source, Items) and not is_sequence(source.items))


def _positive(period: Period) -> dict[str, float]:
    return {label: weight for label, weight in period.weights.items() if weight}


def _going_on(furthest: Tally | None, declared: Sequence[Period]) -> list[Period]:
    """All the periods of a run: those that have begun by the `furthest` tally, then the `declared` ones."""
    draws, epoch, begun, _ = furthest or Tally(0, 0, (), {})
    *_, current = (each for each in declared if each.draw <= draws)
    periods = list(begun)
    for each in [
        current._replace(draw=draws, epoch=epoch),
        *(each for each in declared if each.draw > draws),
    ]:
        if not periods or (each.by, _positive(each)) != (periods[-1].by, _positive(periods[-1])):
            periods.append(each)
    return periods
