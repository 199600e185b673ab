"""A thread that logs each stage's figures and says when the run has stalled."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Callable

from pipeline.definition.declaration import PACKAGE_FOLDER
from pipeline.engine.lanes import Lane
from pipeline.engine.shared import Shared
from pipeline.engine.stats import RunStats

_INTERVAL = 1.0
_STALLS_SHOWN = 3
logger = logging.getLogger("pipeline")


class Monitor:
    """`step` gives the step to log at. A call that takes `stall` seconds is reported, and again as its age
    doubles.
    """

    def __init__(
        self, shared: Shared, stats: Callable[[], RunStats], step: Callable[[], int], stall: float | None
    ) -> None:
        self._shared, self._stats, self._step, self._stall = shared, stats, step, stall
        self._logged, self._logged_step = stats(), step()
        self._reported: dict[tuple[int, float], float] = {}

    def watch(self) -> None:
        tick = (
            min(_INTERVAL, (self._stall or _INTERVAL) / 4) if self._stall and self._stall < 4 else _INTERVAL
        )
        while self._shared.coordinator.sleep_blocking(tick):
            self.log_stages()
            if self._stall is not None:
                self._report_stalls(self._stall)

    def log_stages(self) -> None:
        """Rates and shares of time since the last call that logged. One step gets one value."""
        log, step = self._shared.log, self._step()
        if log is None or step <= self._logged_step:
            return
        before, now = self._logged, self._stats()
        self._logged, self._logged_step = now, step
        seconds = max(now.seconds - before.seconds, 1e-9)
        for name, stage in now.stages.items():
            if (old := before.stages.get(name)) is None:
                continue
            figures = {
                "items_per_second": max(0, stage.items_out - old.items_out) / seconds,
                "queue_depth": stage.queued,
                "busy": (stage.busy_seconds - old.busy_seconds) / seconds / stage.workers,
                "input_wait": (stage.input_wait_seconds - old.input_wait_seconds) / seconds,
                "output_wait": (stage.output_wait_seconds - old.output_wait_seconds) / seconds,
            }
            for figure, value in figures.items():
                log.scalar(f"pipeline/{name}/{figure}", value, step=step)

    def _report_stalls(self, stall: float) -> None:
        now = time.perf_counter()
        stuck = [lane for lane in self._shared.lanes.all() if lane.stage and now - lane.since >= stall]
        reported = {}
        for lane in sorted(stuck, key=lambda lane: lane.since)[:_STALLS_SHOWN]:
            call, age = (id(lane), lane.since), now - lane.since
            reported[call] = self._reported.get(call, 0.0)
            if age >= 2 * reported[call]:
                reported[call] = age
                logger.warning("%s", _describe(lane, age))
        self._reported = reported


def _describe(lane: Lane, age: float) -> str:
    record = ""
    # The lane's owner may move on while it is being read.
    with contextlib.suppress(LookupError, AttributeError):
        record = f" on {lane.key()}" if lane.key else ""
    frames = re.split(r"(?m)^(?=  File )", lane.stack())
    ours = [i for i, frame in enumerate(frames) if PACKAGE_FOLDER in frame.partition("\n")[0]]
    stack = "".join(frames[ours[-1] + 1 :] if ours else frames) or "".join(frames[-3:])
    return f'stage "{lane.stage}" has been stuck{record} for {age:.1f} s, in:\n{stack.rstrip()}'
