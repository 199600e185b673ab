"""`StepRanges`: the steps that `skip_batches` names. It needs no JAX."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator

_RANGE = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?")


class StepRanges:
    """A set of steps, made from pairs of a first and a last one. Iterating gives such pairs, in order."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._firsts: list[int] = []
        self._lasts: list[int] = []
        for first, last in sorted(ranges):
            if self._lasts and first <= self._lasts[-1] + 1:
                self._lasts[-1] = max(last, self._lasts[-1])
            else:
                self._firsts.append(first)
                self._lasts.append(last)

    @classmethod
    def parse(cls, entries: Iterable[int | str]) -> StepRanges:
        """Read numbers, and texts such as "2000-2100". Raises `ValueError` for any other entry."""
        return cls(map(_parsed, entries))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._firsts, self._lasts, strict=True)

    def __contains__(self, step: int) -> bool:
        return self.next_outside(step) != step

    def next_outside(self, step: int) -> int:
        """The first step from `step` on that is not in the set."""
        index = bisect.bisect_right(self._firsts, step)
        return max(step, self._lasts[index - 1] + 1) if index else step


def _parsed(entry: int | str) -> tuple[int, int]:
    if not (match := _RANGE.fullmatch(str(entry))):
        raise ValueError(f'has "{entry}", which is neither a number nor a range such as "2000-2100"')
    first, last = int(match[1]), int(match[2] or match[1])
    if first < 1:
        raise ValueError(f'has "{entry}", but batches are counted from 1')
    if last < first:
        raise ValueError(f'has "{entry}", which ends before it starts')
    return first, last
