"""A position also records how many items each node had put out, and which records were lost.

Stages work ahead of their consumer, so nothing counts until a position that includes it has been consumed.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.data.chunk import Position
from pipeline.data.tallies import with_tallies_ahead

COUNTS = "#"
"""The entry with the number of items that each node had put out, from which a resume counts on."""

AHEAD = "#ahead"
"""The entry with the counts that exceed `COUNTS`, because a stage holds items that a resume reads again."""

LOSSES = "#losses"
"""The entry with the newest `LostRecords` of each node that has one. It is never stored."""

LANES = "#lanes"
"""In a run with lanes, the entry with the position of each of this host's lanes, by the lane's number."""

LOG = "#log"
"""In a stage's state, the entry with a log that only grows. See `checkpoint/logs.py`."""


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class LostRecords:
    """Records that a node set aside or dropped, linked to the losses before them."""

    entries: Sequence[Any]
    earlier: tuple[LostRecords, ...]
    beyond: bool = False
    """Whether `earlier` reaches past the position, so that a resume reads the newest of them again."""


def count_in(position: Position, name: str) -> int:
    return int(position.get(COUNTS, {}).get(name, 0))


def with_counts(position: Position, counts: dict[str, int]) -> Position:
    return {**position, COUNTS: {**position.get(COUNTS, {}), **counts}}


def lasting_states(position: Position) -> Position:
    """The states that hold logs. They need no input to be read again, so they outlast a live source's run."""
    return {name: state for name, state in position.items() if type(state) is dict and LOG in state}


def totals(position: Position) -> dict[str, int]:
    """How many items each node had put out, those that a later stage still holds included."""
    return {**position.get(COUNTS, {}), **position.get(AHEAD, {})}


def of_lanes(lanes: Mapping[int, Position]) -> Position:
    """The position of a host whose lanes are at these positions. Its counts are the sums of theirs."""
    counts: collections.Counter[str] = collections.Counter()
    furthest: collections.Counter[str] = collections.Counter()
    for position in lanes.values():
        counts.update(position.get(COUNTS, {}))
        furthest.update(totals(position))
    ahead = {name: count for name, count in furthest.items() if count > counts[name]}
    return {LANES: dict(lanes), COUNTS: dict(counts), AHEAD: ahead}


def with_losses(position: Position, losses: tuple[LostRecords, ...]) -> Position:
    return {**position, LOSSES: (*position.get(LOSSES, ()), *losses)} if losses else position


def having_read(position: Position, furthest: Position) -> Position:
    """Return `position` with the counts and losses of `furthest` added, as `AHEAD` and `LOSSES`.

    This is for a stage that resumes at `position`, but has already read its input as far as `furthest`.
    """
    return with_losses(_with_ahead(position, furthest), tuple(losses_in(furthest)))


def having_dropped(position: Position, furthest: Position) -> Position:
    """As `having_read`, for a stage that has ended at `position`, and dropped its input up to `furthest`.

    What earlier stages dropped in between counts as held, since a longer run gets those records back.
    """
    beyond = LostRecords((), tuple(losses_in(furthest)), beyond=True)
    return with_losses(_with_ahead(position, furthest), (beyond,))


def _with_ahead(position: Position, furthest: Position) -> Position:
    if LANES in position and LANES in furthest:  # A resume starts each lane from its own position.
        lanes = {lane: _with_ahead(at, furthest[LANES][lane]) for lane, at in position[LANES].items()}
        position = {**position, LANES: lanes}
    position = with_tallies_ahead(position, furthest)
    known = totals(position)
    ahead = {name: count for name, count in totals(furthest).items() if count > known.get(name, 0)}
    return {**position, AHEAD: {**position.get(AHEAD, {}), **ahead}} if ahead else position


def losses_in(state: Any) -> Iterator[LostRecords]:
    """The losses in a position, and in the positions of sub-pipelines that its states hold."""
    if type(state) is LostRecords:
        yield state
    elif type(state) in (dict, list, tuple):
        for part in state.values() if type(state) is dict else state:
            if type(part) is not int:
                yield from losses_in(part)


def without_losses(state: Any) -> Any:
    if type(state) is dict:
        return {name: without_losses(part) for name, part in state.items() if name != LOSSES}
    return [without_losses(part) for part in state] if type(state) in (list, tuple) else state
