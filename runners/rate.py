"""A `CallSchedule` says when calls to a service may start, given its rate and the pauses that it asks for."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

_HEADROOM = 0.04
"""Calls are this much further apart than the rate needs, since some take longer than others to arrive."""

_TOLERANCE = 0.02
"""The part of the headroom within which calls may catch up after one that started late."""

_ROUNDING = 1e-6


class Spacing(NamedTuple):
    """The seconds from one call to the next, and by how many a call may come too soon after a late one."""

    interval: float = 0.0
    tolerance: float = 0.0

    @classmethod
    def of(cls, calls: float, seconds: float) -> Spacing:
        """The spacing with which no span of `seconds` has more than `calls` calls."""
        return cls(seconds / calls * (1 + _HEADROOM), _TOLERANCE * min(seconds, 1.0))


class RateUse(NamedTuple):
    """The seconds that calls have used up and that pauses have taken, and whether a call would wait now."""

    spaced: float = 0.0
    paused: float = 0.0
    holding: bool = False


class Schedule(Protocol):
    """What all the callers of one service share, wherever they run. No method waits."""

    def take(self, waited: bool) -> float:
        """Return 0 if a call may start now, and count it. Otherwise return the seconds until its turn.

        After those, ask again with `waited`, since a pause may have begun meanwhile.
        """

    def pause(self, seconds: float) -> bool:
        """Let no call start for `seconds`. Returns whether that begins a pause, or only falls in one."""

    def use(self) -> RateUse: ...


class CallSchedule(Schedule):
    """A schedule for the threads and tasks of one process. It gives out evenly spaced turns, in order."""

    def __init__(self, spacing: Spacing, clock: Callable[[], float] = time.monotonic) -> None:
        self._spacing, self._clock = spacing, clock
        self._lock: AbstractContextManager[Any] = threading.Lock()
        self.next_turn = self.due = self.paused_until = float("-inf")
        """`next_turn` follows the turns that were given out, and `due` follows the calls that did start."""
        self.spaced = self.paused = 0.0

    def take(self, waited: bool) -> float:
        interval, tolerance = self._spacing
        if not interval:
            return max(0.0, self._pause_end() - self._clock())
        with self._lock:
            now = self._clock()
            # Without `due`, calls whose turns passed while their event loop was blocked would start as one.
            earliest = max(self.paused_until, self.due - tolerance)
            if not waited or now < earliest - _ROUNDING:
                turn = max(self.next_turn, earliest, now - tolerance)
                self.next_turn = turn + interval
                if turn > now:
                    return turn - now
            self.due = max(self.due, now) + interval
            self.spaced += interval
            return 0.0

    def _pause_end(self) -> float:
        return self.paused_until

    def pause(self, seconds: float) -> bool:
        with self._lock:
            now, before = self._clock(), self.paused_until
            self.paused_until = max(before, now + seconds)
            self.paused += self.paused_until - max(before, now)
            return before <= now

    def use(self) -> RateUse:
        with self._lock:
            return RateUse(self.spaced, self.paused, max(self.next_turn, self.paused_until) > self._clock())
