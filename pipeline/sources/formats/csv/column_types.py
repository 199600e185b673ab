"""Infers the type of a CSV column from samples, and converts cells to that type."""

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
from pipeline.data.exact import FLOAT64_WHOLE
from pipeline.formats.csv_text import AMOUNT, MISSING_NUMBER, MISSING_TEXT, unescape
from pipeline.sources.formats.arrow.arrays import to_numpy
from pipeline.sources.formats.csv.grid import Grid
from pipeline.sources.formats.csv.layout import CsvLayout
from pipeline.sources.formats.csv.numbers import NUMBER, Notation, could_be_lists, matches, shows_grouping
from pipeline.sources.formats.lines import Array
from pipeline.sources.reading.format import NeedsOption

# A leading zero, or a plus before many digits, marks a code such as a postcode or a telephone number.
IDENTIFIER = r"^(0[0-9]|\+[0-9]{7,}$)"
TRUTH = {"true": True, "false": False}
_DECLARED_TRUTH = TRUTH | {"1": True, "0": False, "yes": True, "no": False, "t": True, "f": False}

_PLAIN_NUMBER = r"^-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?$"
# A mark for no value, or a number as accountants, laboratories or other countries write it.
_SURELY_NO_TEXT = (
    "^(?:[?.*_\u2013\u2014-]+|[(][0-9.,]+[)]|[0-9.,]+-|[<>~] ?[0-9.,]+|[\uff0c-\uff19]+|-?[0-9]+[.,][0-9]+)$"
)
# A code that may stand among numbers, such as a chromosome, a house number, 3+, a version or a list.
_CODE = (
    "^(?:[A-Z]{1,2}|[A-Za-z]+[0-9][0-9.]*|[0-9]+[A-Za-z+]|[0-9]+(?:[.,][0-9]+){2,}|[0-9]+(?:[ /;|-][0-9]+)+)$"
)


class Column(NamedTuple):
    """A column's type. `kind` is a NumPy name, "str", "json", "date", "datetime" or a `strptime` format.

    It is `None` if no value has been seen; each cell is then a number or text on its own. A number that the
    kind cannot hold makes a bad record if the user `declared` the kind, and otherwise keeps its own type.
    """

    kind: str | None = None
    declared: bool = False
    nullable: bool = False

    decimal: str | None = None
    """The decimal mark, if the column's own numbers show which it is."""

    grouped: bool = False
    """Whether the numbers may have thousands separators."""

    codes: bool = False
    """Whether the column holds short codes, such as countries, so that NA is a value and not missing."""

    amount: str | None = None
    """An example of a cell with a unit, such as $1.50, if only such cells make the column text."""

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind in ("str", "json"):
            return np.dtype(object)
        if self.kind and (self.kind.startswith("date") or "%" in self.kind):
            return np.dtype("datetime64[D]" if self.kind == "date" else "datetime64[us]")
        return np.dtype(self.kind or "float64")

    def continued_by(self, later: Column | None) -> Column:
        """The column of files that come after this one's, where by itself it would be `later`, or unclear."""
        if later is None or not later.kind:
            return self
        nullable = self.nullable or later.nullable
        if self.dtype.kind not in "iuf" or later.dtype.kind not in "iuf":
            return self._replace(nullable=nullable, codes=self.codes or later.codes)
        kind = later.kind if later.dtype.kind == "f" else self.kind
        return Column(kind, False, nullable, later.decimal or self.decimal, self.grouped or later.grouped)

    def notation(self, layout: CsvLayout) -> Notation:
        usual = "," if layout.quoting.delimiter == ";" else "."
        return Notation(layout.decimal or self.decimal or usual, self.grouped)


class Converted(NamedTuple):
    """A column's values, and in `misfits` the indexes of the cells that do not fit its type."""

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
    """Convert `cells`, which are the text of the column `name` in `grid`, to the type of `column`."""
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
    """Parse text of whole numbers, in Python's notation, as the dtype `kind`.

    Returns the values, and a mask of those that are out of its range.
    """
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


class Sample(NamedTuple):
    """Some cells of a column, from one file. `quoted` and `marked` are as in `Grid`."""

    file: str
    lines: range | Array
    delimiter: str
    decimal: str | None
    cells: Any
    quoted: Array
    marked: Array

    @classmethod
    def of(cls, file: str, grid: Grid, name: str) -> Sample:
        layout = grid.layout
        cells, quoted, marked = grid.text[name], grid.quoted(name), grid.marked(name)
        lines = np.asarray(grid.run.lines)
        if grid.problems:
            good = np.ones(len(cells), bool)
            good[list(grid.problems)] = False
            cells, quoted, marked, lines = cells.filter(good), quoted[good], marked[good], lines[good]
        return cls(file, lines, layout.quoting.delimiter, layout.decimal, cells, quoted, marked)


class Inference(NamedTuple):
    """Infers columns' types. `missing` and `decimal` are the user's options.

    With `guess`, which is for a run that began with stored format 1, an unclear column is not refused.
    """

    missing: Sequence[str] | None
    decimal: str | None
    guess: bool

    def column(self, name: str, samples: Sequence[Sample], declared: str | None) -> Column:
        """The type that holds all of `samples`. Raises `NeedsOption` if the decimal mark is unclear."""
        dialects: dict[Any, list[Sample]] = {}
        for sample in samples:
            dialects.setdefault((sample.delimiter, sample.decimal), []).append(sample)
        if declared is not None and not declared.startswith(("int", "uint", "float")):
            nulls = any(among(sample.cells, missing_numbers(self.missing)).any() for sample in samples)
            return Column(declared, declared=True, nullable=nulls)
        guesses = [self._guess(name, alike, declared is not None) for alike in dialects.values()]
        kinds = {guess.kind for guess in guesses} - {None}
        if len(kinds) > 1:
            numbers = kinds <= {"int64", "uint64", "float64"}
            kinds = {"float64" if "float64" in kinds else "uint64"} if numbers else {"str"}
        return Column(
            declared or next(iter(kinds), None),
            declared=declared is not None,
            nullable=any(guess.nullable for guess in guesses),
            decimal=next((guess.decimal for guess in guesses if guess.decimal), None),
            grouped=any(guess.grouped for guess in guesses),
            codes=any(guess.codes for guess in guesses),
            amount=next((guess.amount for guess in guesses if guess.amount), None),
        )

    def _guess(self, name: str, samples: Sequence[Sample], numeric: bool) -> Column:
        cells = pc.utf8_trim_whitespace(pa.concat_arrays([sample.cells for sample in samples]))
        distinct = cells.unique()
        absent = among(distinct, missing_numbers(self.missing))
        present = distinct.filter(~absent)
        column = Column(nullable=bool(absent.any()))
        if not numeric and _is_quoted_text(cells, samples, bool(len(present))):
            return _as_text_column(column, present)
        if not len(present):
            return (
                column
                if self.missing or among(distinct, MISSING_TEXT).all()
                else column._replace(kind="float64")
            )
        # Most columns are plain numbers, which one pattern can show.
        if samples[0].decimal == "." and matches(present, _PLAIN_NUMBER).all():
            whole = matches(present, "^[-0-9]+$").all()
            return column._replace(kind="int64" if whole else "float64", decimal=None if whole else ".")
        if not numeric and matches(present, IDENTIFIER).any():
            return _as_text_column(column, present)
        column = self._numbers(name, samples, cells, present, column, numeric)
        if column.kind == "str" and among(pc.utf8_lower(present), list(TRUTH)).all():
            return column._replace(kind="bool", codes=False)
        return column

    def _numbers(
        self, name: str, samples: Sequence[Sample], cells: Any, present: Any, column: Column, declared: bool
    ) -> Column:
        decimal, doubt = self._decimal(cells, present, samples[0])
        if doubt is not None and self.guess:
            usual = samples[0].decimal or (decimal if samples[0].delimiter == ";" else ".")
            if NUMBER[usual].match(doubt):
                return self._replace(decimal=usual)._numbers(name, samples, cells, present, column, declared)
        fitting = present.filter(matches(present, Notation(decimal, grouped=True).number))
        notation = Notation(decimal, declared or shows_grouping(fitting, decimal, stated=bool(self.decimal)))
        good = matches(present, notation.number)
        strict = not self.guess and good.any()
        if not (declared or good.all() or (strict and _are_strays(present.filter(~good), cells))):
            amounts = present.filter(~good)
            amount = amounts[0].as_py() if matches(amounts, f"^(?:{AMOUNT})$").all() else None
            return _as_text_column(column, present)._replace(amount=amount)
        if doubt is not None:
            raise _unclear(name, doubt, samples)
        kind = _number_kind(present.filter(good), notation)
        shown = decimal if matches(fitting, "[.,]").any() else None
        return column._replace(kind=kind, decimal=shown, grouped=notation.grouped)

    def _decimal(self, cells: Any, present: Any, sample: Sample) -> tuple[str, str | None]:
        """Return a column's decimal mark, and an ambiguous cell if the mark is a guess, or else `None`."""
        if self.decimal:
            return self.decimal, None
        marked = present.filter(matches(present, "[.,]"))
        point, comma = (matches(marked, Notation(mark, grouped=True).number) for mark in ".,")
        if (point != comma).any():
            own = "." if point.sum() >= comma.sum() else ","
            fractions = marked.filter((point != comma) & matches(marked, f"^[^{own}]*[{own}][0-9eE+-]*$"))
            # Among commas, or in a file whose other numbers have points, 1,5 may as well be a list.
            doubt = sample.decimal not in (None, own) or (
                sample.decimal is None and sample.delimiter != ";" and could_be_lists(cells.to_pylist())
            )
            return own, fractions[0].as_py() if len(fractions) and doubt else None
        if not point.any():
            return sample.decimal or ".", None
        both = marked.filter(point)
        expected = sample.decimal or (None if sample.delimiter == ";" else ".")
        unclear = both.filter(matches(both, {None: "[.,]", ".": ",", ",": "[.]"}[expected]))
        if len(unclear):
            return ("," if "," in unclear[0].as_py() else "."), unclear[0].as_py()
        return expected or ".", None


def _is_quoted_text(cells: Any, samples: Sequence[Sample], has_values: bool) -> bool:
    quoted = np.concatenate([sample.quoted for sample in samples])
    if not quoted.any():
        return False
    if any(sample.marked.any() for sample in samples):
        bare = cells.filter(~quoted).unique()
        return not (matches(bare, Notation().number).any() or among(bare, list(TRUTH)).any())
    return not has_values and bool(among(cells.filter(quoted), MISSING_TEXT[1:]).any())


def _as_text_column(column: Column, present: Any) -> Column:
    words = present.filter(~among(present, ["YES", "TRUE", "FALSE", "MALE"]))
    codes = 2 * matches(words, "^[A-Z]{2,5}$").sum() > len(present)
    return column._replace(kind="str", codes=bool(codes))


def _are_strays(odd: Any, cells: Any) -> bool:
    """Whether the non-numbers `odd` are mistakes in a numeric column, rather than a sign that it is text."""
    if matches(odd, _SURELY_NO_TEXT).all():
        return True
    if len(odd) > 3:
        return False
    places = among(cells, odd.to_pylist())
    # A lone code right under the header is more likely a unit.
    return bool(places.mean() < 0.4 and not (matches(odd, _CODE).all() and places[1:].any()))


def _number_kind(numbers: Any, notation: Notation) -> str:
    if not matches(numbers, notation.whole).all():
        return "float64"
    integers = matches(numbers, notation.integer).all()
    for kind in ("int64", "uint64"):
        values, outside = cast_whole(notation.standard(numbers), kind)
        if not outside.any():
            # A column of whole numbers, some written like 1.0, is float only if that rounds none of them.
            small = (
                int(values.min(initial=0)) >= -FLOAT64_WHOLE and int(values.max(initial=0)) <= FLOAT64_WHOLE
            )
            return "float64" if small and not integers else kind
    return "str" if integers else "float64"


def _unclear(name: str, cell: str, samples: Sequence[Sample]) -> NeedsOption:
    found = ((sample, pc.index(pc.utf8_trim_whitespace(sample.cells), cell).as_py()) for sample in samples)
    sample, place = next((sample, place) for sample, place in found if place >= 0)
    return NeedsOption(
        f'column "{name}" holds {cell!r:.60} on line {sample.lines[place]} of {sample.file}, which can be '
        'read in two ways; set decimal="." or decimal=",", or make the column "str" in types=',
        "decimal",
    )
