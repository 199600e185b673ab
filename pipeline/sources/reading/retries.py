"""Trying a request again after a fault that may pass."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_FIRST_PAUSE = 0.1
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ImportError, TypeError)


def retrying(action: Callable[[], T], retries: int) -> T:
    """The result of `action`, which is tried again after faults that may pass, with growing pauses."""
    for attempt in range(retries):
        try:
            return action()
        except Exception as error:
            if _lasts(error):
                raise
        time.sleep(min(_FIRST_PAUSE * 2**attempt, 2))
    return action()


def _lasts(error: BaseException) -> bool:
    # fsspec reports any failure to reach an HTTP server as a missing file, with the real one as its cause.
    status = getattr(error.__cause__, "status", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return status < 500 and status not in (408, 429)
    return isinstance(error, _LASTING) and not isinstance(error.__cause__, ConnectionError | TimeoutError)
