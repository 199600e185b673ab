"""A `CallSchedule` for the workers of a Dask cluster. It is kept on the scheduler, and so has one clock."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from typing import Any

from distributed import get_worker
from distributed.utils import sync

from runners.rate import CallSchedule, RateUse, Schedule, Spacing

_FRESH_SECONDS = 0.05
"""Without a rate, a worker asks only this often whether the calls are paused."""

_USE_SECONDS = 0.25
_FORGET_SECONDS = 86400.0


def keep_schedules(dask_scheduler: Any) -> None:
    """On the scheduler: answer the messages of each `ClusterSchedule` from now on."""
    schedules: dict[str, CallSchedule] = {}

    def answer(key: str, spacing: list[float], method: str, arguments: list[Any]) -> Any:
        if key not in schedules:
            for name, old in list(schedules.items()):
                if max(old.due, old.paused_until) < time.monotonic() - _FORGET_SECONDS:
                    del schedules[name]
            schedules[key] = CallSchedule(Spacing(*spacing))
        result = getattr(schedules[key], method)(*arguments)
        return list(result) if method == "use" else result

    dask_scheduler.handlers.setdefault("pipectl_schedule", answer)


def _ask_from_worker(message: dict[str, Any]) -> Any:
    worker = get_worker()
    return sync(worker.loop, worker.scheduler.pipectl_schedule, **message)


class ClusterSchedule(Schedule):
    """Sends each question to the scheduler: from a task, or after `DaskCluster.share`, from the client."""

    def __init__(self, spacing: Spacing, key: str | None = None) -> None:
        self.ask: Callable[[dict[str, Any]], Any] = _ask_from_worker
        self._spacing, self._key = spacing, key or uuid.uuid4().hex
        self._open_until = self._use_until = 0.0
        self._use = RateUse()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterSchedule, (self._spacing, self._key)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self.ask(
            {"key": self._key, "spacing": [*self._spacing], "method": method, "arguments": [*arguments]}
        )

    def take(self, waited: bool) -> float:
        if time.monotonic() < self._open_until:
            return 0.0
        wait = float(self._call("take", waited))
        if not (wait or self._spacing.interval):
            self._open_until = time.monotonic() + _FRESH_SECONDS
        return wait

    def pause(self, seconds: float) -> bool:
        self._open_until = 0.0
        return bool(self._call("pause", seconds))

    def use(self) -> RateUse:
        if time.monotonic() > self._use_until:
            self._use_until = time.monotonic() + _USE_SECONDS
            self._use = RateUse(*self._call("use"))
        return self._use
