"""Prints messages, log records and warnings, with control characters escaped to protect the terminal."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from pipeline.errors import PipelineWarning

logger = logging.getLogger("pipeline")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, one_line: bool = False) -> str:
    """`text` with its control characters spelt out, as in `\\x1b`."""
    if one_line:
        text = text.replace("\n", "\\n").replace("\t", "\\t")
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """Print a message to standard error. If that is closed, the run goes on without it."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(printable(text) + "\n")


def show(text: str) -> None:
    """Print a line of a command's result to standard output, whatever its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        say(f"{level}{record.getMessage()}{cause}")


@contextlib.contextmanager
def showing(verbosity: int) -> Iterator[None]:
    """Within the block, our log records and warnings are single messages on standard error."""
    handler, ordinary = _Handler(), warnings.showwarning

    def show_warning(
        message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        if not issubclass(category, PipelineWarning):
            ordinary(message, category, filename, lineno, *rest, **named)
            return
        place = f"{filename}:{lineno}: " if lineno and not filename.endswith(".py") else ""
        say(f"warning: {place}{message}")

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = show_warning
        for log in (logger, logging.getLogger("runners")):
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            stack.callback(setattr, log, "propagate", log.propagate)
            log.addHandler(handler)
            log.setLevel(logging.DEBUG if verbosity > 1 else logging.INFO)
            # A user's module that calls logging.basicConfig would otherwise have each line printed twice.
            log.propagate = False
        yield
