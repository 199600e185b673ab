"""Braces in a path: ranges such as `{000..127}`, and lists such as `{train,val}`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

MAX_NAMES = 1_000_000
_GROUP = re.compile(r"\{(\d{1,99}\.\.\d{1,99}|[^{},]*,[^{}]*)\}")


def count_names(path: str) -> int:
    """How many names `path` stands for, without making them."""
    return math.prod(
        group.count(",") + 1 if "," in group else (numbers := _range(group)[0]).stop - numbers.start
        for group in _GROUP.findall(path)
    )


def expand(path: str) -> Iterator[str]:
    parts = _GROUP.split(path)
    choices = [_choices(part) if i % 2 else [part] for i, part in enumerate(parts)]
    return map("".join, itertools.product(*choices))


def _choices(group: str) -> list[str]:
    if "," in group:
        return group.split(",")
    numbers, width = _range(group)
    return [str(number).zfill(width) for number in numbers]


def _range(group: str) -> tuple[range, int]:
    first, last = sorted(group.split(".."), key=int)
    return range(int(first), int(last) + 1), len(first)
