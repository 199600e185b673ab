"""Expands the braces in a path: ranges such as `{000..127}`, and lists such as `{train,val}`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator

MAX_NAMES = 1_000_000
_GROUP = re.compile(r"\{(\d{1,99}\.\.\d{1,99}|[^{},]*,[^{}]*)\}")
# A list of suffixes, as in `*.{jpg,png}`. That is one glob: its matches are sorted together, and a suffix may
# match no file.
_SUFFIXES = re.compile(r"(?<=\*)(?:\.\{[\w.]+(?:,[\w.]+)+\}|\{\.[\w.]+(?:,\.[\w.]+)+\})$")


def count_names(path: str) -> int:
    """How many names `path` stands for, without making them."""
    return math.prod(
        group.count(",") + 1 if "," in group else (numbers := _range(group)[0]).stop - numbers.start
        for group in _GROUP.findall(_SUFFIXES.sub("", path))
    )


def expand(path: str) -> Iterator[str]:
    """The names that `path` stands for. A glob's list of suffixes is left to `each_suffix`."""
    start = _SUFFIXES.sub("", path)
    return (name + path[len(start) :] for name in _names(start))


def each_suffix(pattern: str) -> list[str]:
    found = _SUFFIXES.search(pattern)
    return [pattern[: found.start()] + suffix for suffix in _names(found[0])] if found else [pattern]


def _names(path: str) -> Iterator[str]:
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
