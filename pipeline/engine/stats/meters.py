"""Counts and times for each stage, and the frozen snapshots that users get."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Status = Literal["running", "finished", "incomplete", "stopped", "failed"]
SUMMARY_FORMAT = 1
FAILED = "#failed"
"""After a filter's name, a position's count of the items that it failed on, which were not filtered."""


@dataclasses.dataclass(frozen=True)
class StageStats:
    """One stage. Counts include earlier runs of the same folder or position; times are this run's.

    `busy_seconds` is summed over the workers. `input_wait_seconds` went to waiting for the stages before it,
    and `output_wait_seconds` to waiting for those after it. `queued` items wait in the queue that it fills.
    `filtered` counts the items that a `filter` or `split` removed, `rejected` the records that were set
    aside, and `dropped` those that `last="drop"` left out.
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
    dropped: int = 0


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What sets the run's pace. `str` gives it as one line.

    `stage` is `None` if the consumer does. `cause` is "source", "workers", "gil", "stage", "transfer",
    "device", "sink" or "consumer". `busy` is the share of time for which that thread, or those workers, were
    at work, and `device_wait` the share for which the device waited for data, or `None` without a device.
    """

    stage: str | None
    cause: str
    busy: float
    device_wait: float | None
    advice: str

    def __str__(self) -> str:
        waited = "" if self.device_wait is None else f", device waiting for data {self.device_wait:.0%}"
        return f"bottleneck: {self.stage or 'the consumer'} (busy {self.busy:.0%}{waited}): {self.advice}"


@dataclasses.dataclass(frozen=True)
class RunStats:
    """A run at one moment, or its summary at the end.

    `read` counts source records, `written` rows, and `items` what came out of the last stage, of `total`
    where that is known. `metrics` has the last value of each tag. `bottleneck` names the slowest stage, and
    `verdict` says whether it or the consumer limits the run, and what to change. `changes` lists each
    `change` that a resume went on with, and the `step` or item after which it took effect.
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
    verdict: Verdict | None = None
    dropped: int = 0
    failed_stage: str | None = None
    changes: Sequence[Mapping[str, Any]] = ()

    def as_dict(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        stages = {name: {**vars(stage), "notes": dict(stage.notes)} for name, stage in self.stages.items()}
        verdict = self.verdict and dataclasses.asdict(self.verdict)
        nested = {
            "metrics": dict(self.metrics),
            "stages": stages,
            "verdict": verdict,
            "changes": list(self.changes),
        }
        return {"format": SUMMARY_FORMAT, **vars(self), **nested}


def redacted(stats: RunStats, redact: Callable[[str], str]) -> RunStats:
    """`stats`, with their free text passed through `redact`."""
    stages = {
        name: dataclasses.replace(stage, notes={note: redact(text) for note, text in stage.notes.items()})
        for name, stage in stats.stages.items()
    }
    name, error = stats.name and redact(stats.name), stats.error and redact(stats.error)
    return dataclasses.replace(stats, name=name, error=error, stages=stages)


class Consumer:
    """The times of whoever iterates the run. It is busy from getting a chunk until asking for the next."""

    def __init__(self) -> None:
        self.thread: int | None = None
        self.busy = self.waited = self.first_wait = self.compiling = 0.0
        self._asked = self._answered = 0.0

    def ask(self) -> None:
        self._asked, self.thread = time.perf_counter(), threading.get_ident()
        self.busy += self._asked - (self._answered or self._asked)

    def answer(self) -> None:
        self._answered = time.perf_counter()
        self.waited += self._answered - self._asked
        self.first_wait = self.first_wait or self.waited


class Meter:
    """The live figures of one node. `upstream` is the node that feeds it.

    `queues` give the items and bytes in its own buffer and in the one after it, so two at most.

    It runs in lane number `thread`, or if it calls a function by a `runner`, perhaps in the workers of
    `crew`, whose number may be `tuned`. `load` is `busy` for one of them. A source may be `live`, or run
    `elsewhere` while its reader waits. `transfer` is the work of the thread that feeds a device. `compiling`
    is part of `busy`; `first_wait`, and `gated` for the consumer's asking, are parts of `input_wait`. The
    monitor has `found_waiting` it for a batch so many times, and of those, `found_idle` its device.
    """

    def __init__(self, name: str, kind: str, upstream: Meter | None) -> None:
        self.name, self.kind, self.upstream = name, kind, upstream
        self.workers = 1
        self.items = 0
        self.busy = self.input_wait = self.output_wait = 0.0
        self.queues: list[Callable[[], tuple[int, int]]] = []
        self.notes: dict[str, str] = {}
        self.thread = self.found_waiting = self.found_idle = self.pieces = self.first_pieces = 0
        self.runner: str | None = None
        self.crew: str | None = None
        self.tuned = self.live = self.elsewhere = self.last = False
        self.load = self.first_load = self.transfer = self.compiling = self.first_wait = self.gated = 0.0

    def calls(self) -> int:
        return max(self.items, self.upstream.items if self.upstream else 0)

    def steady_load(self) -> float:
        """`load` without compiling, or as if the workers' first pieces had cost what the others did."""
        later, warm_up = self.pieces - self.first_pieces, 0.0
        if later > self.first_pieces:
            warm_up = self.first_load - (self.load - self.first_load) / later * self.first_pieces
        return self.load - max(warm_up, self.compiling / self.workers)

    def held(self) -> tuple[int, int]:
        """The items and bytes in its queues."""
        held = [queue() for queue in self.queues]
        return sum(items for items, _ in held), sum(size for _, size in held)

    def snapshot(self, counts: Mapping[str, int], rejected: int, dropped: int) -> StageStats:
        """`counts` replaces the live counts, which include read-ahead, for the nodes that it names."""
        items_out = counts.get(self.name, self.items)
        upstream = self.upstream
        items_in = counts.get(upstream.name, upstream.items) if upstream else items_out + rejected
        failed = counts.get(self.name + FAILED, rejected)
        filtered = max(0, items_in - items_out - failed) if self.kind in ("filter", "split") else 0
        times = self.busy + self.transfer, self.input_wait, self.output_wait
        return StageStats(
            self.kind,
            self.workers,
            items_in,
            items_out,
            filtered,
            rejected,
            *times,
            *self.held(),
            dict(self.notes),
            dropped,
        )
