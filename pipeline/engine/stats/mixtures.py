"""Works out each pipeline's share of a `mix` from the tallies in positions."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.data.chunk import Position
from pipeline.data.position import LANES
from pipeline.data.tallies import TALLIES, Tally, furthest_tallies
from pipeline.events import EventLog, EventLogError


@dataclasses.dataclass(frozen=True)
class SourceStats:
    """What a `mix` has drawn from one of its pipelines, from `run.stats().mixtures`.

    Counts include earlier runs of the same folder or position, and items that later stages still hold.

    Attributes:
        weight: Its share of the weights at the last draw, from 0 to 1.
        items: The items drawn from it.
        share: Its share of the mix's items, from 0 to 1.
        tokens: The total length of those items in the field that `by` names, or else in a field "tokens". It
            is `None` if the mix's items have no such field.
        token_share: Its share of that length, or `None`.
        epochs: How many times its source has been read. If the source does not know its length, only whole
            epochs count, and during the first it is `None`.

    Example:
        web = Pipeline(range(90), name="web")
        code = Pipeline(range(10), name="code")
        stats = Pipeline(sources.mix([web, code], until="all")).run_sync()
        assert stats.mixtures["mix"]["code"].share == 0.1
    """

    weight: float
    items: int
    share: float
    tokens: int | None
    token_share: float | None
    epochs: float | None


Mixtures = Mapping[str, Mapping[str, SourceStats]]
"""By the name of the mix, then by that of the pipeline."""


def _lanes_of(position: Position) -> Mapping[int, Position]:
    return dict(position.get(LANES, {0: position}))


def only_tallies(position: Position) -> Position:
    """The part of a host's `position` that `mixture_stats` needs."""
    lanes = _lanes_of(position).items()
    return {LANES: {number: {TALLIES: furthest_tallies(lane)} for number, lane in lanes if TALLIES in lane}}


def mixture_stats(positions: Sequence[Position]) -> Mixtures:
    """The figures of the hosts that are at these `positions`, added up."""
    by_mix: dict[str, list[Tally]] = {}
    for lane in (lane for position in positions for lane in _lanes_of(position).values()):
        for name, tally in furthest_tallies(lane).items():
            by_mix.setdefault(name, []).append(tally)
    return {name: _of_one_mix(tallies) for name, tallies in sorted(by_mix.items())}


def _of_one_mix(tallies: Sequence[Tally]) -> dict[str, SourceStats]:
    weights = max(tallies, key=lambda tally: len(tally.periods)).periods[-1].weights
    sums: dict[str, Any] = {}
    for tally in tallies:
        for label, counts in tally.sources.items():
            sums[label] = [a + b for a, b in zip(sums.get(label, (0, 0, 0.0)), counts, strict=True)]
    all_items, all_tokens, _ = map(sum, zip(*sums.values(), strict=True))
    return {
        label: SourceStats(
            weight=weights.get(label, 0.0) / sum(weights.values()),
            items=items,
            share=items / (all_items or 1),
            tokens=tokens if all_tokens else None,
            token_share=tokens / all_tokens if all_tokens else None,
            epochs=round(epochs / len(tallies), 6) if epochs or not items else None,
        )
        for label, (items, tokens, epochs) in sums.items()
    }


def log_mixtures(log: EventLog, mixtures: Mixtures, step: int) -> None:
    with contextlib.suppress(EventLogError):  # The user may have closed `run.log`.
        for name, sources in mixtures.items():
            for label, stats in sources.items():
                for figure in ("weight", "share", "token_share", "epochs"):
                    if (value := getattr(stats, figure)) is not None:
                        log.scalar(f"mixture/{name}/{label}/{figure}", value, step=step)
