"""Reports an exception as one message, with a traceback only if it leads into the user's code."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import sys
import sysconfig
import traceback

import runners
from pipeline.cli.messages import logger, say
from pipeline.config.tree import pinpoint
from pipeline.definition.declaration import PACKAGE_FOLDER
from pipeline.errors import DefinitionError, PipelineError, describe_exception

FAILED, USAGE, CLOSED_PIPE = 1, 2, 128 + signal.SIGPIPE
_OURS = (PACKAGE_FOLDER, os.path.dirname(runners.__file__) + os.sep, "<frozen importlib")
_LIBRARIES = ("anyio", "cloudpickle", "fsspec", "jax", "jaxlib", "msgpack", "numpy", "orbax", "pyarrow")
_OTHERS_SHOWN = 5


class UsageError(PipelineError):
    """The command cannot do what its arguments ask."""


def report(error: BaseException) -> int:
    """Show `error`, and return the exit status that it calls for."""
    left = _reader_left(error)
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if left:
        return CLOSED_PIPE
    if logger.isEnabledFor(logging.DEBUG):
        say("".join(traceback.format_exception(error)).rstrip())
    elif lines := _users_traceback(error):
        say(lines)
    say(f"error: {_text(error)}")
    others = getattr(error, "others", [])
    for other in others[:_OTHERS_SHOWN]:
        say(f"also: {_text(other)}")
    if len(others) > _OTHERS_SHOWN:
        say(f"and {len(others) - _OTHERS_SHOWN} more")
    if not isinstance(error, PipelineError | OSError) and not logger.isEnabledFor(logging.DEBUG):
        say("this error was unexpected; run again with -vv to see the whole traceback")
    return USAGE if isinstance(error, DefinitionError | UsageError) else FAILED


def _reader_left(error: BaseException) -> bool:
    """Whether `error` is a broken pipe on standard output, as when `head` has read enough."""
    if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, BrokenPipeError):
        with contextlib.suppress(OSError, ValueError):
            poll = select.poll()
            poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
            return bool(poll.poll(0))
    return False


def _text(error: BaseException) -> str:
    if isinstance(error, DefinitionError):
        pinpoint(error)
    return str(error) if isinstance(error, PipelineError) else describe_exception(error)


def _users_traceback(error: BaseException) -> str:
    shown = error.__cause__ if isinstance(error, PipelineError) else error
    if shown is None:
        return ""
    summary = traceback.TracebackException.from_exception(shown)
    if not (_trim(summary) or isinstance(shown, SyntaxError)):
        return ""
    return "".join(summary.format()).rstrip()


def _trim(summary: traceback.TracebackException) -> bool:
    """Keep the frames from the first of the user's, without ours. Returns whether any are left."""
    frames = [frame for frame in summary.stack if not frame.filename.startswith(_OURS)]
    first = next((i for i, frame in enumerate(frames) if _is_users(frame.filename)), len(frames))
    summary.stack = traceback.StackSummary.from_list(frames[first:])
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(summary, link)) is not None and not _trim(earlier):
            setattr(summary, link, None)
    members = [_trim(member) for member in summary.exceptions or ()]
    return bool(summary.stack or summary.__cause__ or summary.__context__ or any(members))


def _is_users(path: str) -> bool:
    _, installed, package = path.rpartition(f"-packages{os.sep}")
    if installed:
        return package.partition(os.sep)[0] not in _LIBRARIES
    return os.path.isabs(path) and not path.startswith(sysconfig.get_path("stdlib") + os.sep)
