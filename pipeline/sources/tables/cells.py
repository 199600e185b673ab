"""The types of a CSV file's columns, and its cells as values of those types."""

from __future__ import annotations

import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.definition.columns import Columns, objects
from pipeline.sources.tables.arrays import to_numpy

MISSING_TEXT = ("", "NA", "N/A", "#N/A")
MISSING_NUMBER = (*MISSING_TEXT, "n/a", "na", "NaN", "nan", "NAN", "null", "NULL", "None", "<NA>", "\\N")

_SPACES = " \u00a0\u202f'\u2019"
_SIGN = "[+\u2212-]?"
# A leading zero, or a plus before many digits, marks a code such as a postcode or a telephone number.
IDENTIFIER = r"^(0[0-9]|\+[0-9]{7,}$)"
_FEW = 300
_AMOUNT = f"^-?(?:[$€£¥][ -]?[0-9][0-9.,]*|[0-9][0-9.,{_SPACES}]*[$€£¥%])$"
_TRUTH = {"true": True, "false": False}
_DECLARED_TRUTH = _TRUTH | {"1": True, "0": False, "yes": True, "no": False, "t": True, "f": False}


def whole_pattern(decimal: str) -> str:
    """Matches digits, which may be in groups of three."""
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}]"
    return f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"


def number_pattern(decimal: str) -> str:
    digits = f"(?:{whole_pattern(decimal)}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return f"^{_SIGN}(?:{digits}(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))$"


class Column(NamedTuple):
    """`kind` is a NumPy dtype's name, "str", "date", "datetime" or a `strptime` format; `None` if unknown.

    A cell that does not fit is a fault if the kind is `declared`, and otherwise keeps its own type.
    """

    kind: str | None = None
    declared: bool = False
    nullable: bool = False


class Converted(NamedTuple):
    """A column's values, and the places of the cells that are not of its kind."""

    values: Any
    misfits: Sequence[int] = ()


def _matches(cells: Any, pattern: str) -> np.ndarray[Any, Any]:
    # Arrow compiles the pattern anew at each call, which adds up over hundreds of short columns.
    if len(cells) < _FEW:
        return np.array(list(map(bool, map(re.compile(pattern).search, cells.to_pylist()))), bool)
    return np.array(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False))


def _among(cells: Any, values: Sequence[str]) -> np.ndarray[Any, Any]:
    return np.array(pc.is_in(cells, pa.array(values, pa.string())).to_numpy(zero_copy_only=False))


@dataclasses.dataclass(frozen=True)
class Cells:
    """Reads Arrow arrays of text. `missing` is the user's list of the cells that stand for no value."""

    decimal: str
    missing: Sequence[str] | None

    @property
    def missing_numbers(self) -> Sequence[str]:
        return MISSING_NUMBER if self.missing is None else ("", *self.missing)

    def infer(self, cells: Any) -> tuple[Column, str | None]:
        """The column that holds all of `cells`, and if that is nearly numbers, a cell in the way."""
        distinct = pc.utf8_trim_whitespace(cells.unique())
        absent = _among(distinct, self.missing_numbers)
        present, nullable = distinct.filter(~absent), bool(absent.any())
        if not len(present):
            return Column(None if _among(distinct, MISSING_TEXT).all() or self.missing else "float64"), None
        if _among(pc.utf8_lower(present), list(_TRUTH)).all():
            return Column("bool", nullable=nullable), None
        numeric = _matches(present, number_pattern(self.decimal))
        if _matches(present, IDENTIFIER).any():
            return Column("str"), None
        if not numeric.all():
            odd = present.filter(~numeric)
            few = len(odd) <= 3 and numeric.any() and _among(cells, odd.to_pylist()).mean() < 0.4
            other = number_pattern("," if self.decimal == "." else ".")
            nearly = few or _matches(odd, _AMOUNT).all() or (numeric.any() and _matches(odd, other).all())
            return Column("str"), odd[0].as_py() if nearly else None
        if not self._are_whole(present).all():
            return Column("float64"), None
        return Column("str" if self._cast(present, "int64")[1].any() else "int64", nullable=nullable), None

    def convert(self, cells: Any, column: Column) -> Converted:
        kind = column.kind or self.infer(cells)[0].kind or "float64"
        if kind == "str":
            values = to_numpy(cells)
            if self.missing is not None or not column.declared:
                values[_among(cells, MISSING_TEXT if self.missing is None else self.missing)] = None
            return Converted(values)
        trimmed = pc.utf8_trim_whitespace(cells)
        absent = _among(trimmed, self.missing_numbers)
        if kind == "bool":
            truth, lower = _DECLARED_TRUTH if column.declared else _TRUTH, pc.utf8_lower(trimmed)
            values, odd = _among(lower, [word for word in truth if truth[word]]), ~_among(lower, list(truth))
        elif kind.startswith("date") or "%" in kind:
            values, odd = _times(trimmed.to_pylist(), kind)
        else:
            values, odd = self._numbers(trimmed, absent, kind, column.declared)
        odd &= ~absent
        if absent.any() or (column.nullable and values.dtype.kind in "biu"):
            values = np.ma.MaskedArray(values, absent)
        misfits = np.flatnonzero(odd).tolist()
        if misfits and not column.declared:
            values = objects(Columns(values, len(values)).rows())
            values[misfits] = objects(cells.take(misfits).to_pylist())
        return Converted(values, misfits)

    def _are_whole(self, cells: Any) -> np.ndarray[Any, Any]:
        return _matches(cells, f"^{_SIGN}{whole_pattern(self.decimal)}$")

    def _numbers(self, cells: Any, absent: Any, kind: str, declared: bool) -> tuple[Any, Any]:
        good = _matches(cells, number_pattern(self.decimal)) & ~absent
        if not declared:
            good &= ~_matches(cells, IDENTIFIER)
        if np.dtype(kind).kind != "f":
            if declared:
                cells = pc.replace_substring_regex(cells, f"[{self.decimal}]0*$", "")
                good &= self._are_whole(cells)
            elif not self._are_whole(cells)[good].all():
                kind = "float64"
        values, outside = self._cast(pc.if_else(good, cells, "0"), kind)
        return values, ~good | outside

    def _cast(self, cells: Any, kind: str) -> tuple[Any, Any]:
        """Well-formed numbers as `kind`, and which of them it cannot hold."""
        if _matches(cells, "[^0-9eE.-]" if self.decimal == "." else "[^0-9eE-]").any():
            grouping = "," if self.decimal == "." else "."
            cells = pc.replace_substring_regex(cells, f"^[+]|[{grouping}{_SPACES}]", "")
            cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), ",", ".")
        if np.dtype(kind).kind == "f":
            exact = cells.cast(pa.float64()).to_numpy()
            with np.errstate(over="ignore"):
                values = exact.astype(kind)
            return values, np.isinf(values) & ~np.isinf(exact)
        try:
            return np.array(cells.cast(kind).to_numpy()), np.zeros(len(cells), bool)
        except pa.ArrowInvalid:
            limits = np.iinfo(kind)
            whole = objects([int(cell) if len(cell) < 40 else 2**64 for cell in cells.to_pylist()])
            outside = (whole < limits.min) | (whole > limits.max)
            return np.where(outside, 0, whole).astype(kind), outside


def _times(cells: list[str], kind: str) -> tuple[Any, Any]:
    def parse(cell: str) -> Any:
        try:
            if kind == "date":
                return datetime.date.fromisoformat(cell)
            time = (
                datetime.datetime.strptime(cell, kind)
                if "%" in kind
                else datetime.datetime.fromisoformat(cell)
            )
            return time.astimezone(datetime.UTC).replace(tzinfo=None) if time.tzinfo else time
        except (ValueError, OverflowError):
            return None

    parsed = {cell: parse(cell) for cell in set(cells)}
    values = np.array(
        [parsed[cell] for cell in cells], "datetime64[D]" if kind == "date" else "datetime64[us]"
    )
    return values, np.isnat(values)
