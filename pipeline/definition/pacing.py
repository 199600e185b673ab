"""The options that say how fast a stage may call its function, and which failures it tries again."""

from __future__ import annotations

import builtins
import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.definition.functions import check_calls, function_name, is_async
from pipeline.definition.options import seconds

if TYPE_CHECKING:  # Worker processes import this module, and need no declarations.
    from pipeline.definition.declaration import Declaration

_RATE = re.compile(r"\s*([\d.]+)\s*/\s*([\d.]*)\s*([a-z]+)\s*")
_UNITS = {"second": "s", "minute": "m", "hour": "h", "day": "d"}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_GROWTH = 16


class Rate(NamedTuple):
    calls: float
    seconds: float


class Pacing(NamedTuple):
    """A stage's `rate`, `retry_on` and `backoff`, in the form that workers use."""

    rate: Rate | None = None
    retried: tuple[type[Exception], ...] = (Exception,)
    predicates: tuple[Callable[[Exception], Any], ...] = ()
    """An error that is none of the `retried` types is retried too if one of these accepts it."""

    first_pause: float = _FIRST_PAUSE
    longest_pause: float = _LONGEST_PAUSE

    def retries_on(self, error: Exception) -> bool:
        return isinstance(error, self.retried) or any(accepts(error) for accepts in self.predicates)


def pacing_of(owner: Declaration, rate: float | str | None, retry_on: Any, backoff: Any) -> Pacing:
    """Read the three options of `owner`, which have passed the checks of their types, or refuse them."""
    pacing = Pacing(None if rate is None else _rate(owner, rate))
    if retry_on == ():
        raise owner.refuse("retry_on is empty; leave it out to retry every error", "retry_on")
    if retry_on is not None:
        entries = [_resolved(owner, each) for each in (retry_on if type(retry_on) is tuple else [retry_on])]
        types = tuple(each for each in entries if isinstance(each, type))
        pacing = pacing._replace(
            retried=types, predicates=tuple(each for each in entries if each not in types)
        )
    if backoff is not None:
        pair = backoff if isinstance(backoff, Sequence) else (backoff, max(_LONGEST_PAUSE, _GROWTH * backoff))
        if pair[0] > pair[1]:
            raise owner.refuse(
                "backoff must give the first pause, and then one that is no shorter", "backoff"
            )
        pacing = pacing._replace(first_pause=pair[0], longest_pause=pair[1])
    return pacing


def _rate(owner: Declaration, given: float | str) -> Rate:
    rate = Rate(0, 1) if isinstance(given, str) else Rate(given, 1)
    if isinstance(given, str) and (match := _RATE.fullmatch(given)):
        calls, count, unit = match.groups()
        with contextlib.suppress(ValueError):
            rate = Rate(float(calls), seconds((count or "1") + _UNITS.get(unit.removesuffix("s"), unit)))
    if not 0 < rate.calls < math.inf:
        examples = "such as 20/s, 500/min or 100/10s"
        message = f"rate must be a number of calls above zero in a time, {examples}, not {given!r}"
        raise owner.refuse(message, "rate")
    return rate


def _resolved(owner: Declaration, entry: Any) -> Any:
    """An entry of `retry_on` as an exception type or a predicate."""
    found = getattr(builtins, entry, None) if isinstance(entry, str) else entry
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    if isinstance(entry, str):
        message = (
            f'retry_on has "{entry}", which is no built-in exception; give the class, in YAML as module:name'
        )
        raise owner.refuse(message, "retry_on")
    if isinstance(entry, type) or is_async(entry):
        message = f"retry_on takes subclasses of Exception and plain functions, not {function_name(entry)}"
        raise owner.refuse(message, "retry_on")
    check_calls(owner, [("retry_on", entry, ["error"])], None)
    return entry
