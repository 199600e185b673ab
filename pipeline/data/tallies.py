"""A position holds a tally for each `mix`: what it has drawn from each pipeline, and with which weights.

A stage that holds items resumes by reading them again, so the mix must repeat its draws even if its weights
have changed since. It learns how far to repeat them from the furthest tally in the position.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pipeline.data.chunk import Position

TALLIES = "#tallies"
"""In a mix's state, its tally. In a position, the last tallies of mixes whose epoch or reading has ended."""

TALLIES_AHEAD = "#tallies ahead"
"""The entry with the tallies as they were after the last item that a later stage has read."""


class Period(NamedTuple):
    """The weights of a mix, by pipeline, from one draw until the next period."""

    draw: int
    """How many items the mix had put out when the period began."""
    epoch: int
    """It begins no sooner than this epoch, so an epoch that ended at that draw ends there again."""
    by: str | None
    weights: Mapping[str, float]


class Tally(NamedTuple):
    """What a mix has drawn in one lane or shard since the run began."""

    draws: int
    epoch: int
    """The epoch of the next draw, as far as the mix knows."""
    periods: tuple[Period, ...]
    """Those that have begun."""
    sources: Mapping[str, tuple[int, int, float]]
    """The items, tokens and epochs of each pipeline that the mix has ever had."""


Tallies = dict[str, Tally]
"""By the name of the mix."""


class Resumed(NamedTuple):
    """The `position` that a lane or shard resumes from, with its resumed and its furthest tallies."""

    position: Position
    start: Tallies
    furthest: Tallies
    readings: float = 1
    """How often the pipelines around this one read it in the whole run. It is infinite if they never end."""

    @classmethod
    def at(cls, position: Position) -> Resumed:
        return cls(position, resumed_tallies(position), furthest_tallies(position))


def furthest_tallies(state: Any) -> Tallies:
    """The latest tally of each mix, at any depth of a position or a state."""
    own = [_stored(state, TALLIES), _stored(state, TALLIES_AHEAD)]
    return _chosen(max, [*own, *map(furthest_tallies, _parts(state))])


def resumed_tallies(state: Any) -> Tallies:
    """The tally that each mix starts from, in a run that resumes at a position or a state."""
    return _stored(state, TALLIES) | _chosen(min, map(resumed_tallies, _parts(state)))


def with_tallies_ahead(position: Position, furthest: Position) -> Position:
    """`position`, with the tallies of the position `furthest` as `TALLIES_AHEAD`."""
    if TALLIES not in furthest:
        return position
    ahead = _chosen(max, [_stored(position, TALLIES_AHEAD), furthest_tallies(furthest)])
    return {**position, TALLIES_AHEAD: ahead}


class KeptTallies:
    """The tallies that a reader adds to its positions, because its own state no longer has them."""

    def __init__(self) -> None:
        self.entries: Position = {TALLIES: {}}
        """What to add. It is replaced and never changed, so marks may refer to it."""

    def start_at(self, position: Position) -> None:
        self.entries = {TALLIES: _stored(position, TALLIES), TALLIES_AHEAD: _stored(position, TALLIES_AHEAD)}

    def keep(self, tallies: Tallies) -> None:
        self.entries = {**self.entries, TALLIES: _chosen(max, [self.entries[TALLIES], tallies])}

    def within(self, prefix: str) -> Tallies:
        """Those of the mixes whose names start with `prefix`."""
        return {name: tally for name, tally in self.entries[TALLIES].items() if name.startswith(prefix)}


def _stored(state: Any, entry: str) -> Tallies:
    stored = state.get(entry, {}) if type(state) is dict else {}
    return {name: tally if type(tally) is Tally else _decoded(*tally) for name, tally in stored.items()}


def _decoded(draws: int, epoch: int, periods: list[Any], sources: Mapping[str, Any]) -> Tally:
    return Tally(draws, epoch, tuple(Period(*period) for period in periods), sources)


def _parts(state: Any) -> Iterator[Any]:
    """The states within `state` that may hold tallies."""
    if type(state) is dict:
        state = [part for name, part in state.items() if name not in (TALLIES, TALLIES_AHEAD)]
    return (part for part in (state if type(state) is list else ()) if type(part) in (dict, list))


def _chosen(choose: Callable[..., Tally], candidates: Iterable[Tallies]) -> Tallies:
    chosen: Tallies = {}
    for tallies in candidates:
        for name, tally in tallies.items():
            chosen[name] = choose(tally, chosen.get(name, tally), key=_progress)
    return chosen


def _progress(tally: Tally) -> tuple[int, int, int]:
    return tally.draws, tally.epoch, len(tally.periods)
