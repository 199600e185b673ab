"""Recognises how a CSV column's numbers are written: their decimal mark, and whether digits are grouped."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from pipeline.formats.csv_text import GROUPING_SPACES
from pipeline.sources.formats.lines import Array

_SIGN = "[+\u2212-]?"
_FEW = 300


def matches(cells: Any, pattern: str) -> Array:
    """Return a mask of the `cells`, an Arrow array of text, that contain the regular expression `pattern`."""
    # Arrow compiles the pattern anew at each call, which adds up over hundreds of short columns.
    if len(cells) < _FEW:
        return np.array(list(map(bool, map(re.compile(pattern).search, cells.to_pylist()))), bool)
    return np.array(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False))


class Notation(NamedTuple):
    """Patterns for numbers with the mark `decimal`. If `grouped`, thousands may be set apart."""

    decimal: str = "."
    grouped: bool = False

    @property
    def other(self) -> str:
        return "," if self.decimal == "." else "."

    @property
    def _digits(self) -> str:
        groups = f"|[1-9][0-9]{{0,2}}(?:[{self.other}{GROUPING_SPACES}][0-9]{{3}})+"
        return f"(?:[0-9]+{groups if self.grouped else ''})"

    @property
    def number(self) -> str:
        digits = f"(?:{self._digits}(?:[{self.decimal}][0-9]*)?|[{self.decimal}][0-9]+)"
        return f"^{_SIGN}(?:{digits}(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))$"

    @property
    def integer(self) -> str:
        return f"^{_SIGN}{self._digits}$"

    @property
    def whole(self) -> str:
        """The pattern of a whole number, which matches 12.0 as well as 12."""
        return f"^{_SIGN}{self._digits}(?:[{self.decimal}]0*)?$"

    def standard(self, numbers: Any) -> Any:
        """Rewrite `numbers`, which are valid in this notation, as Python would write them."""
        if not matches(numbers, "[^0-9eE.-]" if self.decimal == "." else "[^0-9eE-]").any():
            return numbers
        numbers = pc.replace_substring_regex(numbers, f"^[+]|[{self.other}{GROUPING_SPACES}]", "")
        return pc.replace_substring(pc.replace_substring(numbers, "\u2212", "-"), ",", ".")


NUMBER = {mark: re.compile(Notation(mark, grouped=True).number) for mark in ".,"}


def is_number(cell: str) -> bool:
    """Whether `cell` is a number in any notation."""
    return bool(NUMBER["."].match(cell) or NUMBER[","].match(cell))


def could_be_lists(cells: Iterable[str]) -> bool:
    """Whether `cells` are mostly whole numbers, and otherwise rising pairs such as the labels 8,20."""
    lists = [cell.split(",") for cell in cells]
    pairs = [parts for parts in lists if len(parts) > 1]
    return 0 < 2 * len(pairs) <= len(lists) and all(
        all(re.fullmatch("0|[1-9][0-9]{0,8}", part) for part in parts) and int(parts[0]) < int(parts[1])
        for parts in pairs
    )


def shows_grouping(numbers: Any, decimal: str, stated: bool) -> bool:
    """Whether a column's own `numbers` prove that their groups of three are thousands.

    Lists of ids (101 205) and IP addresses have such groups too. `stated` says that the user gave `decimal`.
    """
    notation = Notation(decimal)
    grouped = numbers.filter(~matches(numbers, notation.number))
    if not len(grouped):
        return False
    if matches(numbers, f"[{decimal}]").any() or matches(grouped, f"[{GROUPING_SPACES.strip(' ')}]").any():
        return True
    if matches(numbers, r"^[0-9]{1,3}(\.[0-9]{3}){3}$").all():
        return False
    mark = f"[{notation.other}]"
    # Only a number looks like 1,234,567 or 12 050: a short first group, and then either several more groups
    # or one with a leading zero.
    telling = f"^{_SIGN}[0-9]{{1,2}}(?:{mark}[0-9]{{3}}{mark}|(?: [0-9]{{3}})* 0)"
    return bool(matches(grouped, mark if stated else telling).any())
