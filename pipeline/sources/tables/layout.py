"""Working out how a CSV file was saved, from its first rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.formats.csv_text import is_formula, unescape
from pipeline.sources.reading.coding import Coding, Encoding
from pipeline.sources.reading.format import Cursor
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.fields import MAX_COLUMNS
from pipeline.sources.tables.head import Dialect, Head
from pipeline.sources.tables.header import (
    CsvRow,
    below,
    columns_of,
    find_header,
    has_index,
    has_row_names,
    is_comment,
    numeric_columns,
    quotes_have_reasons,
    usual,
)
from pipeline.sources.tables.notation import NUMBER, could_be_lists, is_number
from pipeline.sources.tables.quoting import TOO_WIDE, Quoted, Quoting


class CsvLayout(NamedTuple):
    """Rows begin at `start`, and usually have `width` cells: one for each of `names`, then empty ones."""

    coding: Coding
    quoting: Quoting
    start: Cursor
    names: list[str]
    width: int

    decimal: str | None = None
    """The decimal mark, if the user or the first rows show it."""

    padded: bool = False
    """Whether cells are set off by spaces."""

    ragged: bool = False
    """Whether rows leave out their last cells when those are empty."""

    indexed: bool = False
    """Whether the first column is pandas' index."""

    ignored: tuple[bytes, ...] = ()
    """Lines that are no rows wherever they stand, such as the header."""

    quotes_mark_text: bool = False
    """Whether the file has quotes only where the CSV sink would put them."""

    crlf_marks_text: bool = False
    """Whether the header ends in LF, so that a row with CRLF may be one that the CSV sink has marked."""

    escaped: bool = False
    """Whether an apostrophe before a formula is an escape."""


def find_layout(file: DataFile, encoding: Encoding, dialect: Dialect) -> CsvLayout:
    """Raises `NeedsOption` if the file can be read in two ways, and `DataError` if in none."""
    head = Head(file, encoding, dialect)
    quoting = head.quoting()
    rows, header = head.rows(quoting), dialect.header
    # pandas writes a table without columns as a pair of quotes.
    if not rows or (header is None and len(rows) == 1 and rows[0].raw == [""]):
        if type(header) is int and head.text.strip(quoting.blank):
            raise DataError(f"header={header} names a line that is past the file's last row")
        return CsvLayout(head.coding, quoting, head.start, [], 0)
    if len(rows[0].raw) > MAX_COLUMNS:
        raise DataError(f"line {rows[0].line} {TOO_WIDE}")

    first, named = 0, isinstance(header, int) and header > 0
    if header is None:
        first, named = find_header(rows, guess=dialect.version_1)
    top = rows[first]
    if isinstance(header, Sequence) and not dialect.version_1:
        named = top.cells == list(header) and not all(map(is_number, header))
    body = below(rows, first) if named else rows[first:]
    if named and not isinstance(header, Sequence) and has_row_names(top, body, quoting.delimiter):
        top = top._replace(raw=["", *top.raw], cells=["", *top.cells])
    start = top.after if named else rows[first - 1].after if first else head.start
    _check_encoding(head, start)
    if named and not top.raw:
        raise DataError(f"the header on line {top.line} has a quote that is not closed properly")

    if isinstance(header, Sequence):
        names = list(header)
    elif named:
        filled = max([len(row.cells) for row in [top, *body]])
        names = top.raw[: len(top.raw) if type(top.raw[-1]) is Quoted and len(top.raw) == 1 else filled]
    else:
        names = [""] * usual([len(row.cells) for row in body], widest=True)
    if len(names) > MAX_COLUMNS:
        raise DataError(f"line {top.line} {TOO_WIDE}")
    quoting = dataclasses.replace(quoting, header=tuple(top.raw if named else names))

    marks_text = named and quotes_have_reasons(top, body, quoting.delimiter)
    escaped = dialect.escape_formulas and marks_text and not _has_formulas([top, *body])
    if named:
        names = [name if marks_text and type(name) is Quoted else name.strip() for name in names]
    names = _distinct([unescape(name) if escaped else str(name) for name in names])
    return CsvLayout(
        head.coding,
        quoting,
        start,
        names,
        max(usual([len(row.raw) for row in body or rows]), len(names)),
        decimal=dialect.decimal or _decimal(body, quoting.delimiter, marks_text),
        padded=not dialect.verbatim and _is_padded(top, body),
        ragged=dialect.version_1
        or any(0 < len(row.raw) < len(names) and not is_comment(row) for row in body[:-1]),
        indexed=named and not dialect.version_1 and has_index(top, body),
        ignored=() if dialect.version_1 else _ignored(rows[:first], top if named else None, body),
        quotes_mark_text=marks_text,
        crlf_marks_text=marks_text and not top.record.endswith(b"\r\n"),
        escaped=escaped,
    )


def _check_encoding(head: Head, start: Cursor) -> None:
    """The titles and the header are not read as rows, so no row's fault would show a wrong encoding."""
    try:
        head.text[: start.offset - head.start.offset].decode(head.coding.opened_as)
    except UnicodeDecodeError as error:
        line = head.start.line + head.text.count(b"\n", 0, error.start) + 1
        raise DataError(f"on line {line}, {head.coding.complaint()}") from None


def _has_formulas(rows: Sequence[CsvRow]) -> bool:
    cells = {cell for row in rows for cell in row.raw if not cell[:1].isalnum()}
    return any(is_formula(cell) and not is_number(cell) for cell in cells)


def _ignored(titles: Sequence[CsvRow], header: CsvRow | None, body: Sequence[CsvRow]) -> tuple[bytes, ...]:
    """What `cat` repeats, unless a row could be the same; and the end of a Markdown block."""
    lines = [b"```"] if titles and titles[0].record.startswith(b"```") else []
    if header and not all(map(is_number, header.cells)) and (len(header.cells) > 1 or numeric_columns(body)):
        lines += [row.record.rstrip(b"\r\n") for row in [*titles, header]]
    return tuple(lines)


def _distinct(names: list[str]) -> list[str]:
    """`names`, with a number for one that is empty and a suffix for one that repeats."""
    given = set(names)
    repeats: dict[str, int] = {}
    result: dict[str, None] = {}
    for i, name in enumerate(names):
        base = candidate = name or f"column_{i}"
        while candidate in result or (candidate != name and candidate in given):
            repeats[base] = repeats.get(base, 1) + 1
            candidate = f"{base}_{repeats[base]}"
        result[candidate] = None
    return list(result)


def _is_padded(top: CsvRow, rows: Sequence[CsvRow]) -> bool:
    cells = [cell for row in rows for cell in row.raw[1:] if cell and type(cell) is str]
    spaced = [cell for cell in cells if cell[0] == " " or cell[-1] == " "]
    # Spaces around text may belong to it, but not those around a name or a number.
    shown = top.raw[1:] != top.cells[1:] or any(is_number(cell.strip()) for cell in spaced)
    return shown and 2 * len(spaced) > len(cells)


def _decimal(rows: Sequence[CsvRow], delimiter: str, marks_text: bool) -> str | None:
    """The mark that whole columns of numbers call for, or the usual one if they call for both."""
    if delimiter == ",":
        return "."
    proven = set()
    text = {i for row in rows if marks_text for i, cell in enumerate(row.raw) if type(cell) is Quoted}
    for i, cells in enumerate(columns_of(rows)):
        fits = [mark for mark in ".," if all(map(NUMBER[mark].match, cells))]
        if i in text or (delimiter != ";" and could_be_lists(cells)):
            continue
        if len(fits) == 1 and any(fits[0] in cell for cell in cells):
            proven.add(fits[0])
    return ("," if delimiter == ";" else ".") if len(proven) == 2 else next(iter(proven), None)
