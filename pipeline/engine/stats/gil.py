"""`GilProbe` finds out whether a stage's threads hold the GIL while they compute.

Times alone cannot tell: one busy thread looks the same either way, and several on a loaded machine look as if
they took turns. So the monitor keeps the GIL for a moment, and sees whether their CPU clocks go on.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import time
import weakref
from collections.abc import Iterable
from functools import partial

from pipeline.engine.stats.activity import Activity

_SETTLE_MICROSECONDS, _HOLD_MICROSECONDS = 100, 300
_LATE_SECONDS = 0.002
_FEWEST_PROBES, _EAGER_PROBES = 4, 20
_INTERVAL = 1.0


class _Evidence:
    """What the probes of one stage have found."""

    probes: int = 0
    late: int = 0
    """Probes for which the monitor had to wait for the GIL."""
    last: float = 0.0
    """The time of the latest probe."""
    seconds: float = 0.0
    """The time between probes, in which the stage ran as usual."""
    cpu: float = 0.0
    """The CPU time that it used in those `seconds`."""
    held: float = 0.0
    """The time for which the probes kept the GIL."""
    free: float = 0.0
    """The CPU time that the stage used while the probes kept the GIL."""


class GilProbe:
    """Collects evidence for each stage, from short probes by the monitor's thread."""

    def __init__(self) -> None:
        self._evidence: dict[str, _Evidence] = collections.defaultdict(_Evidence)
        self._seen: weakref.WeakKeyDictionary[Activity, tuple[float, float]] = weakref.WeakKeyDictionary()

    def holds_gil(self, stage: str) -> bool:
        """Whether the stage's threads use the CPU, but stand still while another thread has the GIL."""
        found = self._evidence.get(stage)
        if found is None or found.probes < _FEWEST_PROBES or not found.seconds:
            return False
        cores = found.cpu / found.seconds
        return cores > 0.1 and found.late > found.probes / 3 and found.free / found.held < 0.25 * cores

    def due(self, stage: str) -> bool:
        """Whether to probe the stage now: at every sample at first, then once a second."""
        found = self._evidence[stage]
        return found.probes < _EAGER_PROBES or time.perf_counter() > found.last + _INTERVAL

    def probe(self, stage: str, activities: Iterable[Activity], lateness: float) -> None:
        """Probe the threads that are in `stage`. The caller has just woken, `lateness` seconds late."""
        import ctypes

        clocks = {each: each.clock for each in activities if each.stage == stage and each.clock is not None}
        if not clocks:
            return
        # Unlike `time.sleep`, a call through `PyDLL` keeps the GIL.
        hold, found = ctypes.PyDLL(None).usleep, self._evidence[stage]
        readings = [time.perf_counter, *clocks.values()]
        steps = [partial(hold, _SETTLE_MICROSECONDS), *readings, partial(hold, _HOLD_MICROSECONDS), *readings]
        with contextlib.suppress(OSError):  # A thread has ended.
            # With no bytecode between the steps, no other thread can take the GIL however long they last.
            results: list[float] = list(map(operator.call, steps))  # type: ignore[arg-type]
            (_, started, *before), (_, now, *after) = results[: len(steps) // 2], results[len(steps) // 2 :]
            found.probes += 1
            found.late += lateness > _LATE_SECONDS
            found.held += now - started
            found.free += sum(after) - sum(before)
            cores = 0.0
            for activity, cpu in zip(clocks, after, strict=True):
                then, earlier = self._seen.get(activity, (0.0, cpu))
                cores += (cpu - earlier) / (now - then)
                self._seen[activity] = now, cpu
            if cores:
                found.seconds += now - found.last
                found.cpu += cores * (now - found.last)
            found.last = now
