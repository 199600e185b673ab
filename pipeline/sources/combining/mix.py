"""The `mix` source draws items from several pipelines at random, in set proportions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.data import randomness
from pipeline.definition.context import Context
from pipeline.definition.nodes import Definition, Reader
from pipeline.definition.options import AtLeast
from pipeline.registry import register
from pipeline.sources.combining.branches import BranchCursor, Combination
from pipeline.sources.combining.interleaving import ROUND_ITEMS, CyclicCursor, Interleaver, Picks
from pipeline.sources.objects.sequences import is_sequence
from pipeline.sources.objects.source import Items, Python


@register
class Mix(Combination, kind="mix"):
    """Draw each item from one of several pipelines at random, in set proportions.

    The seed sets the draws, so the order is repeatable.

    Args:
        weights: Each pipeline's share of the items. They need not add up to 1, and are equal by default. A
            pipeline of weight 0 is never read.
        until: When an epoch ends. With `"first"`, it ends when a pipeline is drawn that has run out, so the
            proportions hold throughout; the next epoch reads on in each pipeline that is not shuffled in
            full. With `"all"`, the others go on, so every item is read.

    Example:
        web = Pipeline(["a", "b", "c"], epochs=None)
        code = Pipeline(["x", "y"], epochs=None)
        Pipeline(sources.mix([web, code], weights=[0.8, 0.2])).take(100)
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

    def leaves_rest_unread(self) -> bool:
        in_order = [each for each in self.pipelines if not each.shuffle and each.epochs is not None]
        return (
            self.until == "first" and len(self.pipelines) > 1 and bool(in_order)
        ) or super().leaves_rest_unread()

    def open(self, context: Context) -> Reader:
        return _MixReader(self, context)


def _may_stream(pipeline: Definition) -> bool:
    source = pipeline.absorbed().source
    return isinstance(source, Python) or (isinstance(source, Items) and not is_sequence(source.items))


class _MixReader(Interleaver):
    def __init__(self, source: Mix, context: Context) -> None:
        super().__init__(source, context)
        self._weights = np.array(source.weights or [1.0] * len(source.pipelines))
        self.stops_at_first_end = source.until == "first"
        # A stream does not count as shuffled here. It is shuffled only within windows, so each epoch would
        # start with the same records.
        self._shuffled = [
            (context.shuffle or pipeline.shuffle) and not (_may_stream(pipeline) and branch.length() is None)
            for pipeline, branch in zip(self.pipelines, self.branches, strict=True)
        ]
        self._cyclic: dict[int, CyclicCursor] = {}

    def cursor(
        self, epoch: int, index: int, state: Any, cleanup: contextlib.ExitStack
    ) -> BranchCursor | CyclicCursor:
        if (
            self._shuffled[index]
            or self.live
            or not self.stops_at_first_end
            or self.context.order_version == 1
        ):
            return super().cursor(epoch, index, state, cleanup)
        if index not in self._cyclic:
            self._cyclic[index] = CyclicCursor(self.openings, index, epoch, state)
        return self._cyclic[index]

    def first_open_epoch(self, epoch: int) -> int:
        return 0 if self._cyclic else epoch

    def next_epoch(self) -> Callable[[], Any] | None:
        if not self._cyclic:
            return None
        for cursor in self._cyclic.values():
            cursor.begin_epoch()
        places = {index: cursor.ready.place(0) for index, cursor in self._cyclic.items()}
        start, opened = self.start_state(), self.openings.from_now(0)

        def state() -> Any:
            at = [places[index]() if index in places else None for index in range(len(self.branches))]
            return {**start, "at": at, "opened": opened()}

        return state

    def end_reading(self) -> None:
        with contextlib.ExitStack() as closing:
            while self._cyclic:
                closing.callback(self._cyclic.popitem()[1].close)

    def length(self) -> int | None:
        return None if self.stops_at_first_end or not self._weights.all() else self.total_length()

    def schedule(self, epoch: int, round: int, taken: Sequence[int], ended: Sequence[bool]) -> Picks | None:
        weights = np.where(ended, 0, self._weights)
        if not weights.any():
            return None
        context = self.context
        # With the same draws, the shards' batches at one step would all come from the same pipelines.
        shard = context.shard if context.shard[1] > 1 and context.order_version > 1 else ()
        draws = randomness.stable(context.seed, context.name, epoch, round, *shard)
        return draws.choice(len(weights), ROUND_ITEMS, p=weights / weights.sum())
