"""Tells apart the titles, the header and the data in the first rows of a CSV file."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.formats.csv_text import (
    MISSING_NUMBER,
    PANDAS_INDEX,
    has_special_character,
    is_count,
    is_wordless,
    look_of,
    name_needs_quotes,
    needs_quotes,
)
from pipeline.sources.formats.csv.numbers import is_number
from pipeline.sources.formats.csv.quoting import Quoted
from pipeline.sources.reading.format import Cursor, NeedsOption

TITLE_ROWS = 30
_NO_VALUE = frozenset([*MISSING_NUMBER, "?", "-"])
_is_year = re.compile(r"(1[89]|20)[0-9]{2}|2100").fullmatch


class CsvRow(NamedTuple):
    """One of a file's first rows. `raw` are its cells as stored, or none if its quotes are broken.

    `cells` are the same without spaces around them, and without the empty ones at the end.
    """

    record: bytes
    raw: list[str]
    cells: list[str]
    line: int
    after: Cursor


def usual(counts: list[int], widest: bool = False) -> int:
    """Return the commonest of `counts`, or with `widest`, the largest that is not a rare exception."""
    tally = collections.Counter(counts)
    if widest:
        return max(count for count in tally if tally[count] >= max(tally.values()) / 10)
    return max(tally, key=lambda count: (tally[count], count))


def columns_of(rows: Sequence[CsvRow]) -> list[list[str]]:
    """Return the cells of each column, leaving out those that stand for a missing value."""
    width = usual([len(row.cells) for row in rows], widest=True) if rows else 0
    columns = itertools.zip_longest(*[row.cells[:width] for row in rows], fillvalue="")
    return [[cell for cell in column if cell not in _NO_VALUE] for column in columns]


def numeric_columns(rows: Sequence[CsvRow]) -> dict[int, list[str]]:
    columns = enumerate(columns_of(rows[:20]))
    return {i: cells for i, cells in columns if cells and all(map(is_number, cells))}


def below(rows: Sequence[CsvRow], first: int) -> list[CsvRow]:
    """Return the rows after row number `first`, leaving out any that repeat that row."""
    return [row for row in rows[first + 1 :] if row.cells != rows[first].cells]


def is_comment(row: CsvRow) -> bool:
    return row.record.startswith((b"# ", b"##", b"```"))


def _could_name(row: CsvRow) -> bool:
    return not any(cell.endswith(":") or (is_wordless(cell) and not _is_year(cell)) for cell in row.cells)


def _is_marked(rows: Sequence[CsvRow]) -> bool:
    """Whether the first row is quoted as the CSV sink quotes a header whose names look like data."""
    top, body = rows[0].raw, [cell for row in rows[1:] for cell in row.raw]
    return (
        any(type(cell) is Quoted and not has_special_character(cell) for cell in top)
        and all(len(row.raw) == len(top) for row in rows)
        and all(cell and not is_number(cell) for cell in top if type(cell) is str)
        and (
            _ends_differ(rows[0], rows[1:])
            or not all(type(cell) is Quoted and (not cell or is_number(cell)) for cell in top + body)
        )
        and quotes_have_reasons(rows[0], rows[1:], ",")
    )


def _ends_differ(top: CsvRow, body: Sequence[CsvRow]) -> bool:
    """Whether a row of `body` ends in CRLF while `top` does not.

    The CSV sink ends a row in this way to mark it as data when its text looks like a column's name.
    """
    return not top.record.endswith(b"\r\n") and any(row.record.endswith(b"\r\n") for row in body)


def quotes_have_reasons(header: CsvRow, body: Sequence[CsvRow], delimiter: str) -> bool:
    """Whether the rows have quotes only where the CSV sink would put them."""
    names = [name for name in header.raw if type(name) is Quoted]
    cells = {cell for row in body for cell in row.raw if type(cell) is Quoted}.difference(header.raw)
    alone = len(header.raw) == 1
    return all(name_needs_quotes(name, delimiter, alone) for name in names) and all(
        needs_quotes(cell, delimiter) for cell in cells
    )


def count_titles(rows: Sequence[CsvRow]) -> int:
    """How many rows lie above the header."""
    if _is_marked(rows):
        return 0
    width = usual([len(row.cells) for row in rows[len(rows) // 2 :]])
    candidates = [
        i for i, row in enumerate(rows[:TITLE_ROWS]) if len(row.cells) >= width and _could_name(row)
    ]
    for i, row in enumerate(rows[:TITLE_ROWS]):
        header = next((other for other in candidates if other > i), None)
        others = rows[i + 1 : TITLE_ROWS]
        if len(row.cells) == 1 and any(len(other.cells) > 1 for other in others) and (width > 1 or header):
            continue
        if is_comment(row) and others and len(row.cells) != width and len(row.raw) != len(others[-1].raw):
            continue
        if header is None:
            return i
        # Words where the rows below have only numbers are names, whatever stands above them.
        names, numeric = rows[header].cells, numeric_columns(rows[header + 1 :])
        over_numbers = names != row.cells and any(
            names[place] not in _NO_VALUE and not _is_like(names[place], cells)
            for place, cells in numeric.items()
            if place < len(names)
        )
        short = len(row.cells) < width
        dated = any(map(_is_year, row.cells)) and not any(map(_is_year, names))
        doubtful = short or dated or not _could_name(row) or not all(row.cells[1:])
        if not (
            (short and len(row.raw) < width) or doubtful + _is_apart(rows[i : header + 1]) + over_numbers >= 2
        ):
            return i
    return 0


def _is_like(name: str, numbers: Sequence[str]) -> bool:
    return is_number(name) and any(map(_is_year, numbers))


def _is_apart(rows: Sequence[CsvRow]) -> bool:
    return any(b.line > a.after.line + 1 for a, b in itertools.pairwise(rows))


def find_header(rows: Sequence[CsvRow], guess: bool) -> tuple[int, bool]:
    """Return the index of the first row below the titles, and whether that row is a header.

    Raises `NeedsOption` if that is unclear, unless `guess` is set.
    """
    if _is_marked(rows):
        return 0, True
    first = count_titles(rows)
    top, body = rows[first], below(rows, first)
    verdict = is_header(top, body)
    if verdict is None and guess:
        cells = [top.cells[i] for i in numeric_columns(body) if i < len(top.cells)]
        verdict = not cells or is_count(cells) or (len(cells) > 1 and all(map(_is_year, cells)))
    if verdict is None:
        raise NeedsOption(
            f"line {top.line} could be the header or data; "
            f"set header={top.line if first else True}, or header=False, or give the names",
            "header",
        )
    if first and verdict and not guess and not numeric_columns(body) and not _are_titles(rows[:first], top):
        raise NeedsOption(
            f"the header could be line {rows[0].line}, or line {top.line} below a title; "
            f"set header={rows[0].line} or header={top.line}",
            "header",
        )
    return first, verdict


def _are_titles(titles: Sequence[CsvRow], header: CsvRow) -> bool:
    """Whether `titles`, the rows above a table of text, are surely not its header and first rows."""
    first = titles[0]
    if _is_apart([*titles, header]) or is_comment(first) or len(first.raw) == len(header.raw):
        return True
    # A column of sentences splits at its commas, and each part then starts with a space.
    prose = any(cell.startswith(" ") for cell in header.raw)
    pairs = len(titles) > 1 and len(first.cells) == 2
    return not prose and (pairs or b" " in first.record or len(first.raw) + 1 < len(header.raw))


def is_header(top: CsvRow, body: Sequence[CsvRow]) -> bool | None:
    """Whether `top` names the columns of `body`, or is a row like them; `None` if it could be either."""
    if is_count(top.cells) or has_index(top, body):
        return True
    if not body:
        return not all(map(is_number, top.cells)) or all(map(_is_year, top.cells))
    numeric = {i: cells for i, cells in numeric_columns(body).items() if i < len(top.cells)}
    if any(top.cells[i] not in _NO_VALUE and not is_number(top.cells[i]) for i in numeric):
        return True
    recurs = _recurs(top, body)
    if numeric := {i: cells for i, cells in numeric.items() if is_number(top.cells[i])}:
        return False if recurs else _are_names(top, body, numeric)
    for cell, column in zip(top.cells, columns_of(body), strict=False):
        if is_wordless(cell) and not _is_year(cell) and column and all(map(is_wordless, column)):
            return False
    return None if recurs or (_looks_alike(top, body) and not _ends_differ(top, body)) else True


def _looks_alike(top: CsvRow, body: Sequence[CsvRow]) -> bool:
    """Whether `top` has file names, ids or sentences wherever the rows below do."""
    alike = False
    for cell, column in zip(top.cells, columns_of(body[:20]), strict=False):
        looks, own = [look_of(other) for other in column], look_of(cell)
        if own is None and looks and None not in looks:
            return False
        alike |= own not in (None, "number") and 2 * looks.count(own) > len(looks)
    return alike


def _are_names(top: CsvRow, body: Sequence[CsvRow], numeric: dict[int, list[str]]) -> bool | None:
    """Whether the numbers in `top` are the names of the numeric columns below them; `None` if unclear."""
    cells = [top.cells[i] for i in numeric]
    values = [cell for column in numeric.values() for cell in column]
    worded = len(top.cells) > len(cells)
    if all(map(_is_year, cells)) and len(set(cells)) == len(cells):
        if all(map(_is_year, values)):
            return None if _step(cells) and not _step([column[0] for column in numeric.values()]) else False
        alike = any(re.fullmatch("[12][0-9]{3}", value) for value in values)
        return True if len(cells) > 1 or (worded and not alike) else None
    if not all(cell.isascii() and cell.isdigit() and len(cell) < 10 for cell in cells):
        return False
    # Ages, hours or wavelengths may be names: whole numbers that rise, unlike the rows below.
    rising = len(cells) > 1 and all(int(a) < int(b) for a, b in itertools.pairwise(cells))
    fractions = len(body) > 1 and not any(value.lstrip("-").isdigit() for value in values)
    # pandas numbers the columns of an array, and calls a lone one 0.
    if is_count(cells) and (fractions or len(cells) > 4):
        return True
    if fractions and (rising or top.cells == ["0"]):
        return None
    if worded and _step(cells) and not _step([column[0] for column in numeric.values()]):
        return None
    return False


def _step(cells: Sequence[str]) -> int:
    """The difference between each of three or more whole numbers and the next, if it is constant; else 0."""
    if len(cells) < 3 or not all(cell.isdigit() and len(cell) < 10 for cell in cells):
        return 0
    steps = {int(b) - int(a) for a, b in itertools.pairwise(cells)}
    return steps.pop() if len(steps) == 1 else 0


def _recurs(top: CsvRow, body: Sequence[CsvRow]) -> bool:
    """Whether a word of `top` appears again in its column, as a label does in a file without a header."""
    words = {
        (i, cell) for i, cell in enumerate(top.raw) if cell.strip() not in _NO_VALUE and not is_number(cell)
    }
    return any(
        (i, cell) in words and type(cell) is type(top.raw[i])
        for row in body
        for i, cell in enumerate(row.raw)
    )


def has_row_names(top: CsvRow, body: Sequence[CsvRow], delimiter: str) -> bool:
    """Whether each row starts with a label that the header has no cell for, as R's `write.table` writes."""
    labels = [row.raw[0] for row in body if len(row.raw) == len(top.raw) + 1 and row.raw[-1]]
    if not 1 < len(set(labels)) == len(body):
        return False
    quoted = all(type(cell) is Quoted for cell in top.raw + labels)
    if quoted and (delimiter in ("\t", " ") or labels[:2] == ["1", "2"]):
        return True
    # Elsewhere, the further cell may come from a comma in the label.
    return (
        delimiter in ("\t", " ")
        and not any(map(is_number, labels))
        and all(cell in _NO_VALUE or is_number(cell) for row in body for cell in row.cells[1:])
    )


def has_index(top: CsvRow, body: Sequence[CsvRow]) -> bool:
    """Whether the first column has no name and numbers the rows, as pandas and R write their index."""
    if len(top.cells) < 2 or top.cells[0] not in ("", PANDAS_INDEX) or not all(top.cells[1:]):
        return False
    if top.cells[0] and type(top.raw[0]) is Quoted and quotes_have_reasons(top, body, ","):
        return False
    labels = [row.cells[0] for row in body if row.cells]
    numbered = len(labels) > 1 and all(map(str.isdigit, labels)) and not all(map(_is_year, labels))
    return numbered and (labels[:2] == ["0", "1"] or not any(map(is_number, top.cells)))
