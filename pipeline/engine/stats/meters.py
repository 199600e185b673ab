"""Meters, which count and time each stage, and the frozen snapshots of them that users get."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pipeline.definition.nodes import Node
from pipeline.engine.stats.gil import GilUse, SpanTimer
from pipeline.engine.stats.mixtures import SourceStats
from runners.rate import RateUse

Status = Literal["running", "finished", "incomplete", "stopped", "failed"]
SUMMARY_FORMAT = 1
FAILED = "#failed"
"""Appended to a filter's name, the key of a position's count of items on which the filter raised.

Those items must not be reported as filtered.
"""


@dataclasses.dataclass(frozen=True)
class StageStats:
    """One stage's figures, from `run.stats().stages`.

    Counts include earlier runs of the same folder or position. Times are this run's.

    Attributes:
        kind: The stage's kind, such as "map".
        workers: How many calls of its function may run at a time.
        items_in: The items that it took.
        items_out: The items that it put out.
        filtered: The items that a `filter` or `split` removed.
        rejected: The records that it set aside.
        busy_seconds: Its time at work, summed over the workers, without its waits for the GIL while other
            stages held it.
        input_wait_seconds: The time that it waited for the stages before it.
        output_wait_seconds: The time that it waited for the stages after it.
        queued: The items that wait in the queue that it fills.
        queued_bytes: Their size.
        notes: Facts that it has stated by name, such as its "device".
        dropped: The sound records that it left out, as `last="drop"` does.

    Example:
        stats = Pipeline(range(10)).filter(lambda x: x < 3, name="small").run_sync()
        assert stats.stages["small"].filtered == 7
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
    """What sets the run's pace, and what to change. `str` gives it as one line.

    Attributes:
        stage: The name of the slowest stage, or `None` if the loop that iterates the run is slower still.
        cause: "source", "workers", "rate", "gil", "stage", "transfer", "device", "sink" or "consumer".
        busy: The share of time for which that stage's thread, or its workers, were at work.
        device_wait: The share of time for which the device waited for data, or `None` without a device.
        advice: What to change, for people to read.

    Example:
        print(Pipeline(range(1000)).map(str).run_sync().verdict)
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

    Attributes:
        name: The pipeline's name, if it has one.
        status: "running", "finished", "stopped" or "failed"; or "incomplete" if the data ended before
            training had taken its `steps`.
        seconds: The time since this run started.
        read: The records read from the source.
        written: The rows written to at least one sink.
        unrouted: The rows that no sink's `where` wanted.
        items: The items that came out of the last stage.
        total: How many items there will be at most, where that is known.
        steps: The training steps taken, with those that were skipped.
        rejected: The records set aside, in all stages.
        metrics: The last value of each logged tag.
        bottleneck: The name of the slowest stage, even if the consumer is slower still.
        stages: Each stage's `StageStats`, by its name.
        error: The text of the error that ended the run, if one did.
        verdict: What limits the run, and what to change. It is `None` until the last stage has had a turn.
        dropped: The sound records left out, in all stages.
        failed_stage: The name of the stage that failed, if one did.
        changes: Each `change` that a resume accepted, with the `step` or item after which it took effect.
        mixtures: For each `mix` by its name, the `SourceStats` of each of its pipelines by theirs.
        skipped: The ranges of training steps that left the state as it was. Each has its `first` and `last`
            step, and as its `reason`, "skip_batches" or "non_finite".

    Example:
        stats = Pipeline(range(10)).batch(4).run_sync()
        assert (stats.status, stats.read, stats.items) == ("finished", 10, 3)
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
    mixtures: Mapping[str, Mapping[str, SourceStats]] = dataclasses.field(default_factory=dict)
    skipped: Sequence[Mapping[str, Any]] = ()
    unrouted: int = 0

    def as_dict(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        lists = {"changes": list(self.changes), "skipped": list(self.skipped)}
        return {"format": SUMMARY_FORMAT, **dataclasses.asdict(self), **lists}


def redacted(stats: RunStats, redact: Callable[[str], str]) -> RunStats:
    """`stats`, with their free text passed through `redact`."""
    stages = {
        name: dataclasses.replace(stage, notes={note: redact(text) for note, text in stage.notes.items()})
        for name, stage in stats.stages.items()
    }
    name, error = stats.name and redact(stats.name), stats.error and redact(stats.error)
    return dataclasses.replace(stats, name=name, error=error, stages=stages)


class ConsumerMeter:
    """Times the run's consumer, which counts as busy from getting a chunk until it asks for the next."""

    def __init__(self) -> None:
        self.thread: int | None = None
        self.native_thread: int | None = None
        self.gil = GilUse()
        self.timer = SpanTimer()
        self.busy = self.waited = self.first_wait = self.compiling = 0.0
        self._asked = self._answered = 0.0

    @property
    def is_busy(self) -> bool:
        return self._answered > self._asked

    def ask(self) -> None:
        if self.timer.remaining:
            self.timer.end(self.gil)
        self._asked = time.perf_counter()
        if (thread := threading.get_ident()) != self.thread:
            self.thread, self.native_thread = thread, threading.get_native_id()
        self.busy += self._asked - (self._answered or self._asked)

    def answer(self) -> None:
        if self.timer.remaining:
            self.timer.end(None)
        self._answered = time.perf_counter()
        self.waited += self._answered - self._asked
        self.first_wait = self.first_wait or self.waited

    def record_compile(self, seconds: float) -> None:
        self.compiling += seconds


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Meter:
    """The live counts and times of one node. Anyone may read its fields; only its methods write them."""

    name: str
    node: Node
    upstream: Meter | None
    """The meter of the node that feeds this one."""

    items: int = 0
    busy: float = 0.0
    """Seconds of work, summed over the workers."""
    compiling: float = 0.0
    """The part of `busy` that went to JAX's compiler."""
    transfer: float = 0.0
    """Seconds for which the thread before it moved batches to the device."""
    reading: float = 0.0
    """For a source, the seconds for which each of the workers of `readers` read its files."""
    readers: Meter | None = None
    gil: GilUse = dataclasses.field(default_factory=GilUse)
    transfer_gil: GilUse = dataclasses.field(default_factory=GilUse)
    gil_wait: float = 0.0
    """The part of `busy`, `transfer` and `reading` that waited for the GIL while other stages held it."""
    input_wait: float = 0.0
    first_wait: float = 0.0
    """The part of `input_wait` before the first chunk."""
    demand_wait: float = 0.0
    """The part of `input_wait` for which training waited for the consumer to ask for a step."""
    output_wait: float = 0.0

    thread: int = 0
    """The number of the activity that pulls its chunks. Nodes with the same number share a thread."""
    awaited: bool = False
    """Whether it is a source that runs in a thread or task of its own, while the pulling thread waits."""
    live: bool = False
    """Whether it is a source whose items come from outside the pipeline, at their own pace."""
    runner: str | None = None
    """The kind of worker that calls its function, if it has one: "thread", "task", "process" or "dask"."""
    pool: str | None = None
    """A name that the stages on the same workers share, or `None` if it runs in the pulling thread."""
    workers: int = 1
    tuned: bool = False
    """Whether `workers` is chosen automatically."""
    rate_use: RateUse = dataclasses.field(default_factory=RateUse)

    notes: dict[str, str] = dataclasses.field(default_factory=dict)
    _queues: Sequence[Callable[[], tuple[int, int]]] = ()
    _load: float = 0.0
    """Busy seconds per worker."""
    _reported_busy: float = 0.0
    _results: int = 0
    _first_load: float = 0.0
    """The part of `_load` that went to the first result of each worker. `_first_results` counts those."""
    _first_results: int = 0
    _waiting_samples: int = 0
    """Samples in which the stage was waiting for a batch."""
    _idle_samples: int = 0
    """Samples in which the stage was waiting for a batch and its device had nothing to do."""

    def resume_from(self, items: int) -> None:
        """Start from a stored count, unless this run has counted already."""
        self.items = self.items or items

    def add_items(self, count: int) -> None:
        self.items += count

    def note(self, name: str, value: str) -> None:
        self.notes[name] = value

    def watch_queue(self, held: Callable[[], tuple[int, int]]) -> None:
        """Include a queue in the node's figures. `held` returns the queue's items and bytes.

        Only the last two queues are kept, since a node has at most its own and the one after it.
        """
        self._queues = [*self._queues[-1:], held]

    def mark_live(self) -> None:
        self.live = True

    def use_thread(self, number: int) -> None:
        self.thread = number

    def use_workers(self, runner: str, *, pool: str | None, tuned: bool) -> None:
        self.runner = runner
        self.pool = pool
        self.tuned = tuned

    def set_workers(self, workers: int) -> None:
        self.workers = workers

    def record_first_chunk(self, waited: float, awaited: bool) -> None:
        self.first_wait += waited
        self.awaited = awaited

    def record_chunk(self, busy: float, input_wait: float, output_wait: float) -> None:
        """Add the times of making one chunk. `output_wait` is the pause since the last was yielded."""
        if busy:  # The workers of a fused stage add to it from their own threads.
            self.busy += busy
        self.input_wait += input_wait
        self.output_wait += output_wait

    def record_calls(self, seconds: float) -> None:
        """Add the time that one worker spent on one result."""
        self.busy += seconds
        self._load += seconds / self.workers
        self._results += 1
        if self._results <= self.workers and self._results == self._first_results + 1:
            self._first_results = self._results
            self._first_load = self._load

    def record_rate_use(self, total: RateUse) -> None:
        self.rate_use = total

    def record_reading(self, seconds: float, readers: Meter) -> None:
        """Add the time for which one of the workers of a later stage read this source's files."""
        self.readers = readers
        self.reading += seconds / readers.workers

    def record_gil_wait(self, total: float) -> None:
        self.gil_wait = total

    def record_compile(self, seconds: float) -> None:
        self.compiling += seconds

    def record_transfer(self, seconds: float) -> None:
        self.transfer += seconds

    def record_demand_wait(self, seconds: float) -> None:
        self.demand_wait += seconds

    def record_waiting_sample(self, device_idle: bool) -> None:
        self._idle_samples += device_idle
        self._waiting_samples += 1

    @property
    def after_training(self) -> bool:
        """Whether this node, or one before it, trains."""
        return self.node.trains or (self.upstream is not None and self.upstream.after_training)

    def calls(self) -> int:
        """About how often its function has been called."""
        return max(self.items, self.upstream.items if self.upstream else 0)

    def idle_share(self) -> float:
        """Of the samples in which the stage waited for a batch, the share in which its device was idle."""
        return self._idle_samples / self._waiting_samples if self._waiting_samples else 1.0

    def steady_load(self) -> float:
        """Busy seconds for each worker, less the time for compiling or for slow first results."""
        later = self._results - self._first_results
        warm_up = 0.0
        if later > self._first_results:
            warm_up = self._first_load - (self._load - self._first_load) / later * self._first_results
        return self._load - max(warm_up, self.compiling / self.workers)

    def held(self) -> tuple[int, int]:
        """The items and bytes in its queues."""
        held = [queue() for queue in self._queues]
        return sum(items for items, _ in held), sum(size for _, size in held)

    def snapshot(self, counts: Mapping[str, int], rejected: int, dropped: int) -> StageStats:
        """Return the node's figures as a `StageStats`.

        For the nodes that it names, `counts` replaces the live counts, which include read-ahead.
        """
        items_out = counts.get(self.name, self.items)
        upstream = self.upstream
        items_in = counts.get(upstream.name, upstream.items) if upstream else items_out + rejected
        failed = counts.get(self.name + FAILED, rejected)
        filtered = max(0, items_in - items_out - failed) if self.node.removes_items else 0
        counted = items_in, items_out, filtered, rejected
        # `gil_wait` is an estimate that changes in steps, but a total must never fall.
        busy = max(self._reported_busy, self.busy + self.transfer + self.reading - self.gil_wait)
        self._reported_busy = busy
        times = busy, self.input_wait, self.output_wait
        return StageStats(
            self.node.kind, self.workers, *counted, *times, *self.held(), dict(self.notes), dropped
        )
