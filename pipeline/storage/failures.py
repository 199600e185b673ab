"""Tells a request that is worth another try from one that is not, and reads when to make it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from pipeline.errors import PipelineError

_LASTING = (
    *(FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError),
    *(ImportError, TypeError, ValueError, MemoryError, PipelineError),
)
_LONGEST_CHAIN = 8


def is_lasting(error: BaseException) -> bool:
    """Whether `error` is permanent, so that another try would meet it again."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError):
        # fsspec reports any failure to reach an HTTP server as a missing file, caused by the real one.
        return is_lasting(error.__cause__)
    for fault in (error.__cause__, error):
        # The HTTP status is `status` in aiohttp's errors, and `code` in gcsfs's.
        status = getattr(fault, "code" if type(fault).__name__ == "HttpError" else "status", None)
        if isinstance(status, int) and status >= 400:
            return status < 500 and status not in (408, 429)
    return isinstance(error, _LASTING) or type(error).__name__ == "NoCredentialsError"


def retry_after(error: BaseException) -> float:
    """The seconds to wait that `error`, or an error that led to it, asks for, or 0.

    They are its `retry_after`, or the `Retry-After` among the `headers` of the error (as in urllib and
    aiohttp) or of its `response` (as in requests and httpx).
    """
    found: Any = error
    for _ in range(_LONGEST_CHAIN):
        with contextlib.suppress(Exception):  # Any of these attributes may be a property that raises.
            if isinstance(seconds := getattr(found, "retry_after", None), int | float):
                return max(0.0, seconds)
        with contextlib.suppress(Exception):
            headers = getattr(found, "headers", None) or found.response.headers
            return max(0.0, _seconds_asked({name.lower(): value for name, value in headers.items()}))
        if (found := found.__cause__ or found.__context__) is None:
            break
    return 0.0


def _seconds_asked(headers: Mapping[str, str]) -> float:
    from email.utils import mktime_tz, parsedate_tz

    if (date := parsedate_tz(value := str(headers["retry-after"]))) is None:
        return float(value)
    # The server's own date is the better start, since its clock may differ from this machine's.
    now = parsedate_tz(headers.get("date", ""))
    return mktime_tz(date) - (time.time() if now is None else mktime_tz(now))
