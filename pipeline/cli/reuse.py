"""Finds a function that fills the same buffer for one item after another, which workers must not share."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.definition.functions import is_async, is_async_generator

_REMEMBERED = 8
_WATCHED_CALLS = 32


class ReuseWatch:
    """`found` names the field that a call changed in an earlier result and then returned again.

    Sharing alone proves nothing, as of a constant or of windows on one array, and nor does a change
    alone, which a later stage may make. Calls must come one at a time.
    """

    def __init__(self) -> None:
        self.found: str | None = None
        self._earlier: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self._calls = 0

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its name and signature, and each of its results examined."""

        def plain(*given: Any, **named: Any) -> Any:
            before = self._before()
            result = function(*given, **named)
            return self._each(result) if inspect.isgenerator(result) else self._after(before, result)

        async def awaited(*given: Any, **named: Any) -> Any:
            before = self._before()
            return self._after(before, await function(*given, **named))

        async def yielded(*given: Any, **named: Any) -> AsyncIterator[Any]:
            before = self._before()
            async for result in function(*given, **named):
                yield self._after(before, result)
                before = self._before()

        wrapper = yielded if is_async_generator(function) else awaited if is_async(function) else plain
        return functools.wraps(function, updated=())(wrapper)

    def _each(self, results: Iterator[Any]) -> Iterator[Any]:
        before = self._before()
        for result in results:
            yield self._after(before, result)
            before = self._before()

    def _before(self) -> list[tuple[Any, Any]]:
        if self._calls >= _WATCHED_CALLS or self.found:
            return []
        return [(part, _contents(part)) for result in self._earlier for _, part in _parts(result)]

    def _after(self, before: list[tuple[Any, Any]], result: Any) -> Any:
        self._calls += 1
        for old, contents in before:
            if _changed(old, contents):
                for path, new in _parts(result):
                    arrays = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
                    if new is old or (arrays and np.may_share_memory(old, new)):
                        self.found = self.found or trees.field_name(path)
        if self._calls < _WATCHED_CALLS:
            self._earlier.append(result)
        return result


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in `value` that can change in place."""
    if isinstance(value, np.ndarray | bytearray | list | dict):
        yield path, value
    for name, child in (trees.children(value) or {}).items():
        yield from _parts(child, trees.extend(path, name))


def _contents(part: Any) -> bytes | list[Any]:
    if isinstance(part, np.ndarray | bytearray):
        return part.tobytes() if isinstance(part, np.ndarray) else bytes(part)
    return list(part.values() if isinstance(part, dict) else part)


def _changed(part: Any, contents: bytes | list[Any]) -> bool:
    now = _contents(part)
    return now != contents if isinstance(now, bytes) else [*map(id, now)] != [*map(id, contents)]
