"""Drawing from several pipelines at random, in set proportions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal

import numpy as np

from pipeline.definition import randomness
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.definition.options import AtLeast
from pipeline.registry import register
from pipeline.sources.combining.branches import Combination
from pipeline.sources.combining.interleaving import ROUND_ITEMS, Interleaver, Picks


@register
class Mix(Combination, kind="mix"):
    """Each item comes from a pipeline drawn by `weights` (equal by default), in an order that the seed sets.

    With `until="first"` an epoch ends when a pipeline is drawn that has run out, so the proportions hold
    throughout. With `until="all"` the rest go on, so every item is read.
    A pipeline of weight 0 is never read.
    """

    _: KW_ONLY
    weights: Sequence[Annotated[float, AtLeast(0)]] | None = None
    until: Literal["first", "all"] = "first"

    def validate(self) -> None:
        super().validate()
        if self.weights is None:
            return
        if len(self.weights) != len(self.pipelines):
            raise self.refuse(
                f"has {len(self.pipelines)} pipelines but {len(self.weights)} weights", "weights"
            )
        if not 0 < sum(self.weights) < math.inf:
            raise self.refuse("weights must be finite, and at least one above 0", "weights")

    def open(self, context: Context) -> Reader:
        return _MixReader(self, context)


class _MixReader(Interleaver):
    def __init__(self, source: Mix, context: Context) -> None:
        super().__init__(source, context)
        self._weights = np.array(source.weights or [1.0] * len(source.pipelines))
        self.stops_at_first_end = source.until == "first"

    def length(self) -> int | None:
        return None if self.stops_at_first_end or not self._weights.all() else self.total_length()

    def schedule(self, epoch: int, round: int, taken: Sequence[int], ended: Sequence[bool]) -> Picks | None:
        weights = np.where(ended, 0, self._weights)
        if not weights.any():
            return None
        # Every shard makes the same draws, so that shards of equal size end together.
        draws = randomness.stable(self.context.seed, self.context.name, epoch, round)
        return draws.choice(len(weights), ROUND_ITEMS, p=weights / weights.sum())
