"""Which of a run's checkpoints are kept: the newest, the best, and the milestones of `keep_every`.

A checkpoint's own record says why it is kept. So a resume that leaves those options out removes nothing that
an earlier run meant to keep.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Score(NamedTuple):
    """The `value` that a step's evaluation gave, for a `goal` such as "min eval/loss"."""

    goal: str
    value: float

    def beats(self, other: Score | None) -> bool:
        if other is None:
            return True
        return self.value < other.value if self.goal.startswith("min") else self.value > other.value


class Standing(NamedTuple):
    """What decides whether a checkpoint is kept once it is no longer among the newest."""

    step: int | None = None
    """It is `None` if the record is of the first release, or cannot be read."""
    is_milestone: bool = False
    score: Score | None = None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Standing:
        score = record.get("score")
        return cls(record.get("step"), record.get("milestone", False), Score(*score) if score else None)


def best_by_goal(standings: Mapping[str, Standing]) -> dict[str, str]:
    """The name of the best checkpoint for each goal, with the latest goal last. Give them oldest first.

    Of steps with equal scores, the earliest wins.
    """
    best: dict[str, str] = {}
    for name, (step, _, score) in standings.items():
        if score is not None:
            rival = best.pop(score.goal, name)
            wins = step == standings[rival].step or score.beats(standings[rival].score)
            best[score.goal] = name if wins else rival
    return best


def outdated(standings: Mapping[str, Standing], keep: int) -> list[str]:
    """The checkpoints that are not among the newest `keep`, nor kept otherwise. Give them oldest first.

    An earlier checkpoint of a step that was saved again is the first to go.
    """
    latest = {name if each.step is None else each.step: name for name, each in standings.items()}
    by_worth = sorted(standings, key=set(latest.values()).__contains__)
    milestones = {each.step: name for name, each in standings.items() if each.is_milestone}
    kept = {*by_worth[-keep:], *milestones.values(), *best_by_goal(standings).values()}
    return [name for name in standings if name not in kept]
