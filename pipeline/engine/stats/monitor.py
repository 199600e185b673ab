"""The monitor is a runner that writes the stages' figures to the event log, and reports stalls."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence

from pipeline.definition.declaration import PACKAGE_FOLDER
from pipeline.engine.plan import Plan
from pipeline.engine.stats.activity import Activity
from pipeline.engine.stats.devices import follow_devices, noting_compiles
from pipeline.engine.stats.meters import Meter, RunStats
from pipeline.engine.stats.mixtures import log_mixtures
from pipeline.engine.stats.reporting import reporter_for
from pipeline.engine.stats.sampler import GilSampler
from pipeline.engine.stats.status import figures_between
from pipeline.events import EventLogError
from pipeline.events.graphs import GraphNode

_TICK, _IDLE_TICK = 0.047, 0.47
_FIRST_INTERVAL, _INTERVAL = 0.25, 1.0
_STALLS_SHOWN = 3
logger = logging.getLogger("pipeline")


class Monitor:
    """Samples a run's meters up to twenty times a second. Its `watch` ends when the run is cancelled.

    `stats` gives a snapshot of the run, and `step` the step to log it at. A call that is stuck is reported
    after `stall` seconds, and again each time that its age doubles.
    """

    def __init__(
        self, plan: Plan, stats: Callable[[], RunStats], step: Callable[[], int], stall: float | None
    ) -> None:
        run_state = self._run_state = plan.run_state
        self._stats, self._step, self._stall = stats, step, stall
        self._logged, self._logged_step = stats(), step()
        self._reported: dict[tuple[int, float], float] = {}
        self._graph = _graph(list(run_state.meters.values()))
        self._reporter = reporter_for(plan, stats, self._graph)
        self._sampler = GilSampler(run_state.meters, run_state.consumer)
        self._devices = [(run_state.meters[op.context.name], op.worker) for op in plan.operators if op.worker]
        if plan.live and not any(node.inputs for node in self._graph if node.name == plan.contexts[0].name):
            plan.contexts[0].meter.mark_live()
        if run_state.timeline is not None:
            run_state.timeline.stages = [context.name for context in plan.contexts]

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Start the log and the status file, and time JAX within the block. Enter it before stages run."""
        run_state = self._run_state
        if run_state.log is not None:
            run_state.log.graph(self._graph)
        self._reporter.start()
        if run_state.timeline is not None:
            for meter, worker in self._devices:
                follow_devices(run_state.timeline, run_state.coordinator, worker, meter)
        with noting_compiles(run_state):
            yield

    def watch(self) -> None:
        started = time.perf_counter()
        due, asleep = started + _FIRST_INTERVAL, started
        tick = shortest = min(_TICK, (self._stall or _INTERVAL) / 4)
        longest = min(_IDLE_TICK, (self._stall or math.inf) / 4)
        while self._run_state.coordinator.sleep_blocking(tick):
            now = time.perf_counter()
            self._sample(now - asleep - tick)
            tick = min(2 * tick, longest) if self._is_idle() else shortest
            if now >= due:
                due = now + min(_INTERVAL, max(_FIRST_INTERVAL, (now - started) / 10))
                if self._run_state.log is not None:
                    stats = self._stats()
                    self._log_stages(stats)
                    self._reporter.update(stats)
            if self._stall is not None and (self._stall < 4 * _INTERVAL or now >= due - tick):
                self._report_stalls(self._stall)
            asleep = time.perf_counter()

    def finish(self, summary: RunStats) -> None:
        """Leave the last figures and the timeline in the run's folder."""
        self._log_stages(dataclasses.replace(self._stats(), mixtures=summary.mixtures))
        self._reporter.finish(summary)

    def _is_idle(self) -> bool:
        """Whether the work is all in other processes, so that samples show nothing and only cost time."""
        run_state = self._run_state
        if self._sampler.found_work or self._devices or run_state.timeline is not None:
            return False
        return any(meter.runner in ("process", "dask") for meter in list(run_state.meters.values()))

    def _sample(self, lateness: float) -> None:
        run_state = self._run_state
        meters = list(run_state.meters.values())
        activities = run_state.activities.all()
        if run_state.eager is None:
            self._sampler.sample(activities, lateness)
        for meter, worker in self._devices:
            if meter.node.trains and any(each.waits_in == meter.name for each in activities):
                meter.record_waiting_sample(worker.idle)
        if run_state.timeline is not None:
            for meter in meters:
                items, size = meter.held()
                run_state.timeline.level(f"{meter.name} queue depth", items)
                run_state.timeline.level(f"{meter.name} bytes held", size)
                run_state.timeline.level(f"{meter.name} workers", meter.workers * meter.tuned)

    def _log_stages(self, now: RunStats) -> None:
        """Log each stage's rates and shares of time since they were last logged, at most once per step."""
        log, step = self._run_state.log, self._step()
        if log is None or step <= self._logged_step:
            return
        before, self._logged, self._logged_step = self._logged, now, step
        with contextlib.suppress(EventLogError):  # The user may have closed `run.log`.
            for name, figures in figures_between(before, now).items():
                for figure, value in figures.items():
                    log.scalar(f"pipeline/{name}/{figure}", value, step=step)
        if self._run_state.hosts.count == 1:  # Several hosts log theirs together, with each checkpoint.
            log_mixtures(log, now.mixtures, step)

    def _report_stalls(self, stall: float) -> None:
        now = time.perf_counter()
        working = [each for each in self._run_state.activities.all() if each.stage]
        stuck = [each for each in working if now - max(each.since, each.moved) >= stall]
        reported = {}
        for activity in sorted(stuck, key=lambda activity: activity.since)[:_STALLS_SHOWN]:
            call, age = (id(activity), activity.since), now - activity.since
            reported[call] = self._reported.get(call, 0.0)
            if age >= 2 * reported[call]:
                reported[call] = age
                logger.warning("%s", _describe(activity, age))
        self._reported = reported


def _graph(meters: Sequence[Meter]) -> list[GraphNode]:
    """The pipeline and its sub-pipelines as a graph. In `meters`, a sub-pipeline comes before its reader."""
    inputs = {meter.name: [meter.upstream.name] if meter.upstream else [] for meter in meters}
    read = {name for names in inputs.values() for name in names}
    for at, meter in enumerate(meters[:-1]):
        if meter.name not in read:
            later = meters[at + 1 :]
            reader = next((each for each in later if meter.name.startswith(f"{each.name}/")), later[0])
            inputs[reader.name].append(meter.name)
    return [GraphNode(meter.name, meter.node.kind, inputs[meter.name]) for meter in meters]


def _describe(activity: Activity, age: float) -> str:
    record = ""
    # The thread may move on while its activity is being read.
    with contextlib.suppress(LookupError, AttributeError):
        record = f" on {activity.key()}" if activity.key else ""
    frames = re.split(r"(?m)^(?=  File )", activity.stack())
    ours = [i for i, frame in enumerate(frames) if PACKAGE_FOLDER in frame.partition("\n")[0]]
    stack = "".join(frames[ours[-1] + 1 :] if ours else frames) or "".join(frames[-3:])
    return f'stage "{activity.stage}" has been stuck{record} for {age:.1f} s, in:\n{stack.rstrip()}'
