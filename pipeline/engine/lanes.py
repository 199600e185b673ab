"""What each thread and task is doing now, for the time statistics and the stall watchdog."""

from __future__ import annotations

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from pipeline.definition.keys import Key


class Lane:
    """One thread or task. It has been in `stage` since `since`; with no stage, it is idle or waiting.

    `spent` is the time within the current stage's turn that went to other stages or to waiting. Entering the
    lane marks a wait.
    """

    def __init__(self, stack: Callable[[], str]) -> None:
        self.stack = self._own_stack = stack
        self.stage: str | None = None
        self.key: Callable[[], Key] | None = None
        self.since = 0.0
        self.spent = 0.0
        self._paused: str | None = None

    def work(
        self, stage: str | None, key: Callable[[], Key] | None = None, stack: Callable[[], str] | None = None
    ) -> None:
        self.stage, self.key, self.since = stage, key, time.perf_counter()
        self.stack = stack or self._own_stack

    def __enter__(self) -> None:
        self._paused, self.stage, self.since = self.stage, None, time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        now = time.perf_counter()
        self.spent += now - self.since
        self.stage, self.since = self._paused, now


class Lanes:
    """The lanes of one run. A lane goes when its thread, or whoever added it, does."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._all: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._lock = threading.Lock()

    def current(self) -> Lane:
        """The calling thread's lane."""
        try:
            return self._local.lane  # type: ignore[no-any-return]
        except AttributeError:
            thread = threading.get_ident()
            lane = self._local.lane = self.add(lambda: _stack_of(thread))
            return lane

    def add(self, stack: Callable[[], str]) -> Lane:
        lane = Lane(stack)
        with self._lock:
            self._all.add(lane)
        return lane

    def all(self) -> list[Lane]:
        with self._lock:
            return list(self._all)


def _stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "".join(traceback.format_stack(frame)) if frame else ""
