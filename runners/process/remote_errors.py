"""Exceptions that cross between processes with their tracebacks and causes, whether or not they pickle."""

from __future__ import annotations

import contextlib
import re
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

from runners.process.pickling import round_trip

Frame = tuple[str, int, str]
"""A file, a line and a function's name."""

COPIES_PREFIX = "pipectl-modules-"
"""The prefix of a folder that holds copies of another machine's modules, under their own paths."""

_COPY = re.compile(rf".*/{COPIES_PREFIX}\w+(?=/)")
_LONGEST_CHAIN = 8


class RemoteError(Exception):
    """Raised in place of a worker's exception that could not be rebuilt outside its process.

    Its message has the original's type and text, and it keeps the original's traceback and causes.
    """


class _Recipe:
    """An object that is unpickled as the result of `function(*args)`."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def portable_error(error: BaseException, _depth: int = _LONGEST_CHAIN) -> Any:
    """Return an object that always pickles, and unpickles as `error` with its traceback and causes."""
    frames = [
        (_COPY.sub("", frame.f_code.co_filename), line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    explicit = error.__suppress_context__
    earlier = error.__cause__ if explicit else error.__context__
    chain = portable_error(earlier, _depth - 1) if earlier is not None and _depth else None
    return _Recipe(_restore, _body(error), frames, chain, explicit)


def _body(error: BaseException) -> Any:
    # Pickle calls the class with `args`, which fails or garbles the text if `__init__` takes something else.
    for make in (lambda: error, lambda: _without_init(error)):
        with contextlib.suppress(Exception):
            copy = round_trip(body := make())
            if type(copy) is type(error) and (body is not error or str(copy) == str(error)):
                str(copy)
                return body
    return RemoteError("".join(traceback.format_exception_only(error)).strip())


def _without_init(error: BaseException) -> _Recipe:
    state = {name: _or_text(value) for name, value in vars(error).items()}
    return _Recipe(_assemble, type(error), tuple(map(_or_text, error.args)), state)


def _or_text(value: Any) -> Any:
    try:
        round_trip(value)
    except Exception:
        return repr(value)
    return value


def _assemble(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(state)
    return error


def _restore(
    error: BaseException, frames: Sequence[Frame], earlier: BaseException | None, explicit: bool
) -> BaseException:
    # A frozen dataclass refuses plain assignment.
    BaseException.__setattr__(error, "__cause__" if explicit else "__context__", earlier)
    return error.with_traceback(traceback_of(frames))


def _blank() -> Iterator[None]:
    yield


def traceback_of(frames: Sequence[Frame]) -> types.TracebackType | None:
    """A real traceback through `frames`, outermost first, which every tool can show. It has no variables."""
    result = None
    for file, line, name in reversed(frames):
        code = _blank.__code__.replace(co_filename=file, co_name=name, co_qualname=name, co_firstlineno=line)
        result = types.TracebackType(result, types.FunctionType(code, {})().gi_frame, 0, line)
    return result
