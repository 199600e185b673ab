"""The cells of a CSV column as values of its type."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data import exact
from pipeline.formats.csv_text import MISSING_NUMBER, MISSING_TEXT, unescape
from pipeline.sources.reading.lines import Array
from pipeline.sources.tables.arrays import to_numpy
from pipeline.sources.tables.grid import Grid
from pipeline.sources.tables.layout import CsvLayout
from pipeline.sources.tables.notation import Notation, matches

# A leading zero, or a plus before many digits, marks a code such as a postcode or a telephone number.
IDENTIFIER = r"^(0[0-9]|\+[0-9]{7,}$)"
TRUTH = {"true": True, "false": False}
_DECLARED_TRUTH = TRUTH | {"1": True, "0": False, "yes": True, "no": False, "t": True, "f": False}


class Column(NamedTuple):
    """`kind` is a NumPy dtype's name, "str", "json", "date", "datetime" or a `strptime` format.

    It is `None` if no value has been seen, and then each cell is a number or text on its own. A number that
    the kind cannot hold is a fault if the kind is `declared`, and otherwise keeps its own type.
    """

    kind: str | None = None
    declared: bool = False
    nullable: bool = False

    decimal: str | None = None
    """The decimal mark that its own numbers show."""

    grouped: bool = False
    """Whether its numbers may have their digits in groups."""

    codes: bool = False
    """Whether its text is short codes, of which NA is one."""

    amount: str | None = None
    """A cell such as $1.50, if it is text only because of those."""

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind in ("str", "json"):
            return np.dtype(object)
        if self.kind and (self.kind.startswith("date") or "%" in self.kind):
            return np.dtype("datetime64[D]" if self.kind == "date" else "datetime64[us]")
        return np.dtype(self.kind or "float64")

    def notation(self, layout: CsvLayout) -> Notation:
        usual = "," if layout.quoting.delimiter == ";" else "."
        return Notation(layout.decimal or self.decimal or usual, self.grouped)


class Converted(NamedTuple):
    """A column's values, and the places of the cells that are not of its kind."""

    values: Any
    misfits: Sequence[int] = ()


def missing_numbers(missing: Sequence[str] | None) -> Sequence[str]:
    """The cells that stand for no value in a column that is not text, given the user's list."""
    return MISSING_NUMBER if missing is None else ("", *missing)


def among(cells: Any, values: Sequence[str]) -> Array:
    return np.array(pc.is_in(cells, _as_arrow(tuple(values))).to_numpy(zero_copy_only=False))


@functools.lru_cache(32)
def _as_arrow(values: tuple[str, ...]) -> Any:
    return pa.array(values, pa.string())


def convert(grid: Grid, name: str, cells: Any, column: Column, missing: Sequence[str] | None) -> Converted:
    """The values of `cells`, which are the text of the column `name` in `grid`."""
    if column.kind == "str":
        return Converted(_text(grid, name, cells, column, missing))
    trimmed = pc.utf8_trim_whitespace(cells)
    absent = among(trimmed, missing_numbers(missing))
    if column.kind == "bool":
        truth, lower = _DECLARED_TRUTH if column.declared else TRUTH, pc.utf8_lower(trimmed)
        values, odd = among(lower, [word for word in truth if truth[word]]), ~among(lower, list(truth))
    elif column.kind == "json":
        values, odd = _json(trimmed.to_pylist())
    elif column.kind and column.dtype.kind == "M":
        values, odd = _times(trimmed.to_pylist(), column.kind, column.dtype)
    else:
        values, odd = _numbers(trimmed, absent, column, column.notation(grid.layout))
    odd &= ~absent
    if column.kind is None and (text := odd | grid.marked(name)).any():
        values = exact.objects(exact.cells(np.ma.MaskedArray(values, absent)))
        values[text] = _text(grid, name, cells, column, missing)[text]
        return Converted(values)
    if values.dtype.kind == "O":
        values[absent] = None
    elif absent.any():
        values = np.ma.MaskedArray(values, absent)
    return Converted(values, np.flatnonzero(odd).tolist())


def _text(grid: Grid, name: str, cells: Any, column: Column, missing: Sequence[str] | None) -> Any:
    values = to_numpy(cells)
    if grid.layout.escaped:
        for i in np.flatnonzero(pc.starts_with(cells, "'")):
            # Without double quotes, this is text in single ones.
            if "'" not in values[i].lstrip("'") or grid.quoted(name)[i]:
                values[i] = unescape(values[i])
    if missing is not None:
        values[among(cells, missing)] = None
    elif not column.declared:
        absent = among(cells, [word for word in MISSING_TEXT if word != "NA" or not column.codes])
        if absent.any():
            absent &= ~grid.quoted(name) | ((values == "") & ~grid.marked(name))
        values[absent] = None
    return values


def _numbers(cells: Any, absent: Array, column: Column, notation: Notation) -> tuple[Any, Array]:
    good = matches(cells, notation.number) & ~absent
    if not column.declared:
        good &= ~matches(cells, IDENTIFIER)
    numbers = notation.standard(pc.if_else(good, cells, "0"))
    floats = numbers.cast(pa.float64()).to_numpy()
    if np.isinf(floats).any():
        good &= ~np.isinf(floats) | matches(numbers, "[iI]")
    dtype = np.dtype(column.kind or "int64")
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = floats.astype(dtype)
        if column.declared:
            return values, ~good | (np.isinf(values) & ~np.isinf(floats))
        others = good & (abs(floats) >= exact.FLOAT64_WHOLE)
        whole = others = others & matches(numbers, Notation().whole) if others.any() else others
    else:
        whole = matches(numbers, Notation().whole)
        values, outside = cast_whole(pc.if_else(whole, numbers, "0"), dtype.name)
        others = good & (outside | ~whole)
        if column.declared:
            return values, ~good | others
    if others.any():
        values = exact.objects(values.tolist())
        for i in np.flatnonzero(others).tolist():
            values[i] = int(numbers[i].as_py().partition(".")[0]) if whole[i] else float(floats[i])
    return values, ~good


def cast_whole(numbers: Any, kind: str) -> tuple[Any, Array]:
    """Whole numbers, written as Python does, as `kind`; and which of them it cannot hold."""
    try:
        return np.array(numbers.cast(kind).to_numpy()), np.zeros(len(numbers), bool)
    except pa.ArrowInvalid:
        limits = np.iinfo(kind)
        digits = (number.partition(".")[0] for number in numbers.to_pylist())
        whole = exact.objects([int(number) if len(number) < 40 else 2**64 for number in digits])
        outside = (whole < limits.min) | (whole > limits.max)
        return np.where(outside, 0, whole).astype(kind), outside


def _json(cells: list[str]) -> tuple[Any, Array]:
    values, odd = np.full(len(cells), None, object), np.zeros(len(cells), bool)
    for i, cell in enumerate(cells):
        try:
            values[i] = json.loads(cell)
        except (ValueError, RecursionError):
            odd[i] = True
    return values, odd


def _times(cells: list[str], kind: str, dtype: np.dtype[Any]) -> tuple[Any, Array]:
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
    values = np.array([parsed[cell] for cell in cells], dtype)
    return values, np.isnat(values)
