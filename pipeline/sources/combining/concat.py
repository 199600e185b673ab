"""The `concat` source reads pipelines one after another."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.checkpoint.facts import fixed
from pipeline.data import randomness
from pipeline.data.chunk import Block
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.registry import register
from pipeline.sources.combining.branches import Combination
from pipeline.sources.combining.interleaving import ROUND_ITEMS, Interleaver, Picks


@register
class Concat(Combination, kind="concat"):
    """Read several pipelines one after another.

    With `shuffle=True` around it, each pipeline is shuffled and they are interleaved in proportion to what
    each has left, which shuffles the whole. If one does not know its length, they are drawn equally, with a
    warning.

    Example:
        Pipeline(sources.concat([range(3), Pipeline(range(10, 20)).take(2)]))
    """

    def validate(self) -> None:
        super().validate()
        for pipeline, label in zip(self.pipelines[:-1], self.labels(), strict=False):
            if pipeline.epochs is None and all(stage.bound() is None for stage in pipeline.stages):
                raise self.refuse(f'pipeline "{label}" never ends, so those after it would never be read')

    def open(self, context: Context) -> Reader:
        return _ConcatReader(self, context)


class _ConcatReader(Interleaver):
    def __init__(self, source: Concat, context: Context) -> None:
        super().__init__(source, context)
        self._lengths = [branch.length() for branch in self.branches] if context.shuffle else []
        if None in self._lengths and len(self._lengths) > 1:
            context.warn(
                f'pipeline "{self.labels[self._lengths.index(None)]}" does not know its length, so shuffle '
                "takes equally from each pipeline and the longest ends the epoch alone; to spread them "
                'evenly, use mix(weights=their sizes, until="all")'
            )

    def length(self) -> int | None:
        return self.total_length()

    def identity(self) -> Mapping[str, Any]:
        # The draws of a shuffle depend on the pipelines' lengths, which other options could change.
        return fixed(super().identity()) if self.context.shuffle else super().identity()

    def blocks(self, epoch: int, state: Any) -> Generator[Block]:
        schedule = functools.partial(self._schedule, epoch)
        with self.cursors(epoch, state) as cursors:
            for turns in self.rounds(epoch, schedule, state or self.start_state(), cursors):
                yield self.take(epoch, turns, cursors)[0]

    def _schedule(self, epoch: int, round: int, taken: Sequence[int], ended: Sequence[bool]) -> Picks | None:
        going = [index for index, over in enumerate(ended) if not over]
        if not going:
            return None
        if self.context.shuffle:
            draws = randomness.stable(self.context.seed, self.context.name, epoch, round)
            if None in self._lengths:
                return draws.choice(going, ROUND_ITEMS)
            left = [max(0, (length or 0) - done) for length, done in zip(self._lengths, taken, strict=True)]
            if any(left):
                return _without_replacement(left, draws)
        return np.full(ROUND_ITEMS, going[0])


def _without_replacement(left: Sequence[int], draws: np.random.RandomState) -> Picks:
    others = sum(left)
    wanted, counts = min(ROUND_ITEMS, others), []
    for mine in left:
        others -= mine
        counts.append(int(draws.hypergeometric(mine, others, wanted)) if wanted else 0)
        wanted -= counts[-1]
    return draws.permutation(np.arange(len(left)).repeat(counts))
