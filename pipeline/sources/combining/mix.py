"""The `mix` source draws items from several pipelines, in set proportions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Literal, TypeAlias

from pipeline.data.tallies import Period
from pipeline.definition.context import Context
from pipeline.definition.nodes import Lane, Reader
from pipeline.definition.options import AtLeast, Count, Role
from pipeline.errors import did_you_mean
from pipeline.registry import register
from pipeline.sources.combining.branches import Combination
from pipeline.sources.combining.mix_reader import MixReader

Weight: TypeAlias = Annotated[float, AtLeast(0)]
Weights: TypeAlias = Sequence[Weight] | Mapping[str, Weight]


@register
class Mix(Combination, kind="mix"):
    """Draw each item from one of several pipelines at random, in set proportions.

    The seed sets the draws, so the order is repeatable. A resume that accepts changes may have other weights,
    and may add or remove pipelines that have names. No record is then lost or repeated.

    Args:
        weights: Each pipeline's share, as a list or by the pipelines' names. They need not add up to 1, and
            are equal by default. A pipeline of weight 0 is never read.
        schedule: The weights from each number of draws on, such as `{0: [9, 1], 10_000: [1, 1]}`. A draw is
            one item of the mix, counted over the whole run; lanes share the numbers out. A pipeline that an
            entry does not name has weight 0 there.
        by: A field, such as `"tokens"`. The weights are then shares of its total length, and not of the
            items.
        until: When an epoch ends. With `"first"`, it ends when a pipeline is drawn that has run out, so the
            proportions hold throughout; the next epoch reads on in each pipeline that is not shuffled in
            full. With `"all"`, the others go on, so every item is read.

    Example:
        web = Pipeline(["a", "b", "c"], epochs=None, name="web")
        code = Pipeline(["x", "y"], epochs=None, name="code")
        Pipeline(sources.mix([web, code], weights={"web": 4, "code": 1})).take(100)
    """

    keeps_tally: ClassVar[bool] = True
    _: KW_ONLY
    weights: Annotated[Weights | None, Role.CHANGEABLE] = None
    schedule: Annotated[Mapping[Count, Weights] | None, Role.CHANGEABLE] = None
    by: Annotated[str | None, Role.CHANGEABLE] = None
    until: Literal["first", "all"] = "first"

    def validate(self) -> None:
        super().validate()
        if self.schedule is not None and (0 in self.schedule) == (self.weights is not None):
            raise self.refuse(
                "give the first weights once: either as weights, or in the schedule at 0", "schedule"
            )
        entries = self._entries()
        for draw, weights in entries.items():
            self._check(weights, draw)
        for label in self.labels():
            if all(isinstance(each, Mapping) and label not in each for each in entries.values()):
                raise self.refuse(
                    f'pipeline "{label}" has no weight; give it one, or 0 if it is not to be read',
                    "schedule" if self.schedule else "weights",
                )

    def _entries(self) -> dict[int, Weights]:
        first = [1.0] * len(self.pipelines) if self.weights is None else self.weights
        return dict(sorted({0: first, **(self.schedule or {})}.items()))

    def _check(self, weights: Weights, draw: int) -> None:
        labels = self.labels()
        option = "schedule" if draw in (self.schedule or ()) else "weights"
        place = f" in the schedule at {draw}" if option == "schedule" else ""
        if isinstance(weights, Mapping):
            for name in (name for name in weights if name not in labels):
                hint = did_you_mean(name, labels)
                if not all(each.name for each in self.pipelines):
                    hint += ' (a pipeline gets its name from its option "name")'
                raise self.refuse(f'the weights{place} name "{name}", which is no pipeline; {hint}', option)
        elif len(weights) != len(labels):
            raise self.refuse(f"has {len(labels)} pipelines but {len(weights)} weights{place}", option)
        if not 0 < sum(self._by_label(weights).values()) < math.inf:
            raise self.refuse(f"weights{place} must be finite, and at least one above 0", option)

    def _by_label(self, weights: Weights) -> dict[str, float]:
        if isinstance(weights, Mapping):
            return {label: weights.get(label, 0.0) for label in self.labels()}
        return dict(zip(self.labels(), weights, strict=True))

    def leaves_rest_unread(self) -> bool:
        in_order = [each for each in self.pipelines if not each.shuffle and each.epochs is not None]
        return (
            self.until == "first" and len(self.pipelines) > 1 and bool(in_order)
        ) or super().leaves_rest_unread()

    def open(self, context: Context) -> Reader:
        lane = Lane(*context.shard) if context.lanes > 1 else Lane(0, 1)
        starts = {lane.share(draw): weights for draw, weights in self._entries().items()}
        periods = [Period(draw, 0, self.by, self._by_label(weights)) for draw, weights in starts.items()]
        reader = MixReader(self, context, periods, until_first=self.until == "first")
        if self.by is not None and reader.batching is not None:
            raise self.refuse("by counts the length of single items; put batch after the mix", "by")
        return reader
