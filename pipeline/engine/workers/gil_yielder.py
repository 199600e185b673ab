"""Workers let the caller's event loop have the GIL as soon as it wants it. Python would make it wait 5 ms.

A worker must sleep to hand the GIL over, which is wasted on a loop that is idle. But a loop that wakes uses a
little CPU time before it comes to wait for the GIL, so its thread's CPU clock tells when.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable

Clock = Callable[[], float]

_LOOK_SECONDS = 0.0001
_TURN_SECONDS = 0.0003
_LONGEST_TURN_SECONDS = 0.001


def thread_clock() -> Clock | None:
    """The calling thread's CPU clock, which any thread may read, if the system has one."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return None
    return functools.partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


class GilYielder:
    """Lets the caller's event loop take the GIL between two items. Each worker thread has one.

    `loop` is the CPU clock of the loop's thread, or `None` if there is no such loop. Call `offer` once the
    time is past `due`.
    """

    def __init__(self, loop: Clock | None) -> None:
        self._loop = loop or float
        self._seen = 0.0
        self.due = math.inf if loop is None else 0.0

    def offer(self, now: float) -> None:
        """Sleep for a moment if the loop has run since the last offer."""
        if (used := self._loop()) == self._seen:
            self.due = now + _LOOK_SECONDS
            return
        # Noted before the sleep: a loop that runs during it may be waiting again by its end.
        self._seen = used
        time.sleep(0)
        back = time.perf_counter()
        # The worker now keeps the GIL about as long as the loop just did, or a busy loop would starve it.
        self.due = back + min(max(_TURN_SECONDS, back - now), _LONGEST_TURN_SECONDS)
