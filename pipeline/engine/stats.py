"""Counts and times for each stage, and the frozen snapshots that users get."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

Status = Literal["running", "finished", "stopped", "failed"]
SUMMARY_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class StageStats:
    """One stage. Counts include earlier runs of the same folder or position; times are this run's.

    `busy_seconds` is summed over the workers. `input_wait_seconds` went to waiting for the stages before it,
    and `output_wait_seconds` to waiting for those after it. `queued` items wait in the queue that it fills.
    """

    kind: str
    workers: int
    items_in: int
    items_out: int
    filtered: int
    rejected: int
    busy_seconds: float
    input_wait_seconds: float
    output_wait_seconds: float
    queued: int
    queued_bytes: int
    notes: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class RunStats:
    """A run at one moment, or its summary at the end.

    `read` counts source records, `written` rows, and `items` what came out of the last stage, of `total`
    where that is known. `metrics` has the last value of each tag. `bottleneck` names the stage whose workers
    were busiest.
    """

    name: str | None
    status: Status
    seconds: float
    read: int
    written: int
    items: int
    total: int | None
    steps: int
    rejected: int
    metrics: Mapping[str, float]
    bottleneck: str | None
    stages: Mapping[str, StageStats]
    error: str | None

    def as_dict(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        stages = {name: {**vars(stage), "notes": dict(stage.notes)} for name, stage in self.stages.items()}
        return {"format": SUMMARY_FORMAT, **vars(self), "metrics": dict(self.metrics), "stages": stages}


class Meter:
    """The live figures of one node. `upstream` is the node that feeds it.

    `queues` give the items and bytes in its own buffer and in the one after it, so two at most.
    """

    def __init__(self, name: str, kind: str, upstream: Meter | None) -> None:
        self.name, self.kind, self.upstream = name, kind, upstream
        self.workers = 1
        self.items = 0
        self.busy = self.input_wait = self.output_wait = 0.0
        self.queues: list[Callable[[], tuple[int, int]]] = []
        self.notes: dict[str, str] = {}

    def snapshot(self, counts: Mapping[str, int], rejected: int) -> StageStats:
        """`counts` replaces the live counts, which include read-ahead, for the nodes that it names."""
        items_out = counts.get(self.name, self.items)
        upstream = self.upstream
        items_in = counts.get(upstream.name, upstream.items) if upstream else items_out + rejected
        filtered = max(0, items_in - items_out - rejected) if self.kind == "filter" else 0
        times = self.busy, self.input_wait, self.output_wait
        held = [queue() for queue in self.queues]
        queued = sum(items for items, _ in held), sum(size for _, size in held)
        return StageStats(
            self.kind,
            self.workers,
            items_in,
            items_out,
            filtered,
            rejected,
            *times,
            *queued,
            dict(self.notes),
        )


def bottleneck(stages: Mapping[str, StageStats]) -> str | None:
    busy = {name: stage.busy_seconds / stage.workers for name, stage in stages.items() if stage.busy_seconds}
    return max(busy, key=busy.__getitem__, default=None)
