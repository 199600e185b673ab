"""`BestStep` follows a run's evaluations, and says at which steps the best checkpoint must be renewed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pipeline.checkpoint.retention import Score
from pipeline.definition.effects import Training
from pipeline.definition.nodes import Checkpointing
from pipeline.errors import did_you_mean


class BestStep:
    """Carries out the option `best` of `options`. Every host has one, and gives it the same evaluations."""

    def __init__(self, options: Checkpointing, goal: str, training: Training) -> None:
        self._options = options
        self.goal = goal
        self._tag = goal.partition(" ")[2]
        self.score: Score | None = None
        """The best so far, in this run or an earlier one."""
        self._latest: tuple[int, Score] | None = None
        if not training.evaluates(self._tag):
            raise options.refuse(f'best names "{self._tag}", which train does not evaluate', "best")

    def improves(self, step: int, values: Mapping[str, float]) -> bool:
        """Note the `values` of the sets that were evaluated at `step`, and return whether it is the best."""
        if self._tag not in values:
            self._refuse_if_evaluated(values)
            return False
        score = Score(self.goal, float(values[self._tag]))
        if not math.isfinite(score.value):
            return False
        self._latest = step, score
        if improves := score.beats(self.score):
            self.score = score
        return improves

    def _refuse_if_evaluated(self, values: Mapping[str, float]) -> None:
        """Refuse a tag that its own set has not given. A lone set's tags are `eval/NAME`."""
        depth = 1 if any(tag.count("/") == 1 for tag in values) else 2
        if any(tag.split("/")[:depth] == self._tag.split("/")[:depth] for tag in values):
            hint = did_you_mean(self._tag, values)
            raise self._options.refuse(f'best names "{self._tag}", which evaluate lacks; {hint}', "best")

    def entries(self, step: int) -> dict[str, Any]:
        """What a checkpoint at `step` stores: its score, if that very step was evaluated."""
        return {"score": list(self._latest[1])} if self._latest and self._latest[0] == step else {}
