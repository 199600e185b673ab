"""`Attempts` decides when each attempt of a call may start, and whether a failure gets another."""

from __future__ import annotations

import logging
import random
from typing import Any

from pipeline.data.copies import copy_item
from pipeline.engine.workers.messages import StageCall
from pipeline.errors import unwrapped
from pipeline.storage.failures import retry_after

_LONGEST_RETRY_AFTER = 3600.0
_NOTABLE_PAUSE = 10.0
_jitter = random.SystemRandom()  # It leaves the user's generator alone, and differs in every worker.
logger = logging.getLogger("pipeline")


def backoff(call: StageCall, attempt: int) -> float:
    """Seconds to wait after failed attempt number `attempt`, counted from 0.

    They vary by up to half, so that calls that failed together do not come back together.
    """
    doubled = call.pacing.first_pause * 2.0 ** min(attempt, 64)
    return min(doubled, call.pacing.longest_pause) * _jitter.uniform(0.5, 1.5)


class Attempts:
    """The attempts of one call on `items[at]`, whether it is plain or async, and whatever its action.

    Before each, sleep for `delay()` until that is zero. Then make it in a `with` block. If it fails and is to
    be retried, the block swallows the error and puts the item back as it was, since the function may have
    edited it.
    """

    __slots__ = ("_at", "_backoff", "_call", "_intact", "_items", "_waited", "number")

    def __init__(self, call: StageCall, items: list[Any], at: int, first: int = 0) -> None:
        self.number = first
        self._call = call
        self._items, self._at = items, at
        self._intact = copy_item(items[at]) if call.retries else None
        self._backoff = 0.0
        self._waited = False

    def delay(self) -> float:
        if seconds := self._backoff:
            self._backoff = 0.0
        elif self._call.schedule is not None:
            seconds = self._call.schedule.take(self._waited)
            self._waited = seconds > 0
        return seconds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        call = self._call
        if not isinstance(error, Exception) or call.schedule is None:
            return False
        cause: Any = unwrapped(error)
        asked = min(retry_after(cause), _LONGEST_RETRY_AFTER)
        # Calls that were under way when a pause began would not have been made, so only the first is counted.
        counts = not asked or call.schedule.pause(asked)
        if counts and asked >= _NOTABLE_PAUSE:
            logger.warning('stage "%s" pauses for %.0f s, as an error\'s Retry-After asks', call.name, asked)
        if not call.retries or self.number + counts > call.retries or not call.pacing.retries_on(cause):
            return False
        self._items[self._at] = copy_item(self._intact)
        self._backoff = 0.0 if asked else backoff(call, self.number)
        self.number += counts
        return True
