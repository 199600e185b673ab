"""Works out from its first rows how a CSV file was saved: its delimiter, quoting and column names."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.formats.csv_text import could_be_rows, is_formula, unescape
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.csv.header import (
    TITLE_ROWS,
    CsvRow,
    below,
    columns_of,
    count_titles,
    find_header,
    has_index,
    has_row_names,
    is_comment,
    is_header,
    numeric_columns,
    quotes_have_reasons,
    usual,
)
from pipeline.sources.formats.csv.numbers import NUMBER, could_be_lists, is_number
from pipeline.sources.formats.csv.quoting import NO_DELIMITER, TOO_WIDE, Quoted, Quoting
from pipeline.sources.formats.lines import Encoding, Ends, FileEncoding, line_ends, read_runs
from pipeline.sources.formats.tables import MAX_COLUMNS
from pipeline.sources.reading.format import Cursor, NeedsOption

_SELDOM_IN_CELLS = ("\t", "::")
# The delimiters to try. If two fit equally well, the earlier is preferred.
_DELIMITERS = (*_SELDOM_IN_CELLS, ";", "|", ",")
_NO_TABLES = {
    rb"(?i)\s*<(?:!doctype html|html[ >]|\?xml )": "a web page or XML, as a failed download leaves",
    rb'\s*(?:\[\s*)?\{\s*"[^"\n]*":': "JSON, which the json and jsonl sources read",
}
_HEAD_BYTES = 1 << 17
_HEAD_ROWS = 100
_QUOTED_ROWS = 2000
_WORDS_IN_NAME = 4
_ROW_WITH_RETURN = re.compile(rb'(?:[^"\r\n]++|"[^"]*+")*+\r++[^\n]')


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The user's options that affect a file's layout. An option that is `None` is inferred from the file.

    With `verbatim`, spaces around cells are kept. `version_1` is set for a run that began with stored format
    1, which counted repeated headers as rows and pandas' index as a column, and guessed where a file is
    unclear. Such a run goes on doing so, since it cannot resume with other options.
    """

    delimiter: str | None
    quote: str | None
    decimal: str | None
    header: bool | int | Sequence[str] | None
    verbatim: bool
    escape_formulas: bool
    version_1: bool


class Head:
    """A file's first whole lines, which begin at `start`, and the guess of its delimiter and quoting."""

    def __init__(self, file: DataFile, encoding: Encoding, dialect: Dialect) -> None:
        self._dialect = dialect
        self._delimiter = dialect.delimiter
        self._first_rows: dict[Quoting, list[CsvRow]] = {}
        self.coding, self.start = _opening(file, encoding)
        self.text, self._final = self._read(file)
        for start, what in _NO_TABLES.items():
            if self._delimiter is None and re.match(start, self.text):
                raise DataError(f"this is not a table but {what}; if it is a table after all, set delimiter=")
        if hint := re.match(rb'"?sep=([^\r\n\x80-\xff])"?[,;\t]*\r?\n', self.text):
            self.text = self.text[hint.end() :]
            self.start = Cursor(self.start.offset + hint.end(), 0, 1)
            self._delimiter = self._delimiter or hint[1].decode()

    def _read(self, file: DataFile) -> tuple[bytes, bool]:
        """Read the first lines. Also returns whether they are the whole file."""
        text, filled, header = b"", 0, self._dialect.header
        # On a pipe, stop at the first row of data, so that it does not wait for later rows.
        enough = 1 if header is False or isinstance(header, Sequence) else 2
        above = header - 1 if type(header) is int else 0
        runs = read_runs(file, self.coding, self.start, _HEAD_BYTES, ends=self._line_ends, patience=0.05)
        with contextlib.closing(runs):
            try:
                for run in runs:
                    text += run.buffer
                    records = run.records()[max(0, above - run.rows[0]) :][: 2 * _HEAD_ROWS]
                    filled += sum([bool(record.strip()) for record in records])
                    wide = filled > 2 and len(text) > 8 * _HEAD_BYTES
                    if wide or filled >= (enough if file.pipe else _HEAD_ROWS):
                        return text, run.last
            except DataError:
                if not filled:
                    raise
        return text, True

    def _line_ends(self, buffer: bytes, final: bool) -> Ends:
        for mark in [self._delimiter] if self._delimiter else [*_DELIMITERS, " "]:
            Quoting(mark, self._dialect.quote).refuse_long_row(buffer)
        return line_ends(buffer, final)

    def rows(self, quoting: Quoting) -> list[CsvRow]:
        """The first rows that are not blank, from the header's line if the user gave that."""
        if quoting not in self._first_rows:
            self._first_rows[quoting] = list(itertools.islice(self._rows(quoting), _HEAD_ROWS))
        return self._first_rows[quoting]

    def _rows(self, quoting: Quoting) -> Iterator[CsvRow]:
        at, line, header = 0, self.start.line + 1, self._dialect.header
        try:
            stops = quoting.ends(self.text, self._final).stops.tolist()
        except DataError:
            stops = line_ends(self.text, self._final).stops.tolist()
        for stop in stops:
            record, at = self.text[at:stop], stop
            following = line + record.count(b"\n")
            if record.strip(quoting.blank) and not (type(header) is int and line < header):
                text = record.decode(self.coding.opened_as, "replace").lstrip("\ufeff")
                raw = quoting.cells(text) or []
                cells = [cell.strip() for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                yield CsvRow(record, raw, cells, line, Cursor(self.start.offset + stop, 0, following - 1))
            line = following

    def quoting(self) -> Quoting:
        """The delimiter and quoting that fit the first rows best. Raises `NeedsOption` if two fit equally."""
        if self._delimiter:
            return self._with(self._delimiter)
        tried = [self._with(mark) for mark in _DELIMITERS if mark.encode() in self.text]
        scores = {quoting: self._score(self.rows(quoting)) for quoting in tried}
        best = [quoting for quoting in tried if scores[quoting] == max(scores.values()) > 0]
        if len(best) > 1 and best[0].delimiter not in _SELDOM_IN_CELLS:
            shares = {quoting: _numeric_share(self.rows(quoting)) for quoting in best}
            best = [quoting for quoting in best if shares[quoting] == max(shares.values())]
            if len(best) > 1 and not self._dialect.version_1:
                one, other = best[0].delimiter, best[1].delimiter
                raise NeedsOption(f'the delimiter could be "{one}" or "{other}"; set delimiter=', "delimiter")
        spaces = Quoting(" ", self._dialect.quote)
        # Columns of numbers may be aligned by a mixture of spaces and tabs.
        if (not best or best[0].delimiter == "\t") and self._is_aligned(spaces, best[0] if best else None):
            return spaces
        return best[0] if best else Quoting(NO_DELIMITER, self._dialect.quote)

    def _with(self, delimiter: str) -> Quoting:
        """The quoting that goes with `delimiter`."""
        quoting = Quoting(delimiter, self._dialect.quote)
        if delimiter in _SELDOM_IN_CELLS and quoting.quote:
            quoting = self._with_stray_quotes(quoting, quoting.quote)
        return dataclasses.replace(quoting, padding=self._padding(quoting))

    def _padding(self, quoting: Quoting) -> str:
        """Return a second separator that the rows end in, or "" if there is none.

        A spreadsheet adds such separators when it has read each row as one cell and saves the file again.
        """
        rows = [row for row in self.rows(quoting) if len(row.raw) != 1]
        lines = [row.record.rstrip(b"\r\n").decode(errors="replace") for row in rows]
        for mark in ",;\t" if rows and quoting.delimiter != " " else "":
            if mark in quoting.delimiter:
                continue
            if lines[0].endswith(mark) and mark not in lines[0].rstrip(mark):
                return mark
            # The header does not end in the mark, so it may be part of a text. Accept it only after numbers.
            ends = [line.rpartition(quoting.delimiter)[2] for line in lines[1:]]
            padded = [end.rstrip(mark) for end in ends if end.endswith(mark)]
            if 2 * len(padded) > len(ends) and any(padded) and all(map(is_number, filter(None, padded))):
                return mark
        return ""

    def _with_stray_quotes(self, quoting: Quoting, quote: str) -> Quoting:
        """Decide whether quotes are just text, as they are in the many TSV files written without quoting."""
        most = _QUOTED_ROWS if quote.encode() in self.text else 1 + TITLE_ROWS
        rows = list(itertools.islice(self._rows(quoting), most))
        top = next((row.raw for row in rows if len(row.raw) > 1), [])
        delimiter = quoting.delimiter
        quoting = dataclasses.replace(quoting, header=tuple(top))
        words = {
            i
            for row in rows[1:]
            for i, cell in enumerate(row.raw)
            if type(cell) is str and not quoting.has_reason(cell)
        }
        stray = escapes = always = False
        for row in rows:
            if quote.encode() not in row.record:
                continue
            cells = {i: cell for i, cell in enumerate(row.raw) if type(cell) is Quoted}
            needless = {i for i, cell in cells.items() if not quoting.has_reason(cell)}
            bare = any(quote in cell for cell in row.raw if type(cell) is str)
            swallows = could_be_rows(row.record, delimiter, len(top)) or (
                len(row.raw) < len(top) == row.record.count(delimiter.encode()) + 1
            )
            if not cells or bare or swallows or needless & words:
                stray = True
            else:
                always |= bool(needless)
                escapes |= any(mark in cell for cell in cells.values() for mark in (quote, delimiter, "\n"))
        if escapes or (always and (not stray or Quoted in map(type, top))):
            return quoting
        return Quoting(delimiter, None) if stray else dataclasses.replace(quoting, stray_quotes=True)

    def _score(self, rows: Sequence[CsvRow]) -> float:
        """How well a delimiter makes a table of `rows`; 0 if it does not."""
        if not rows:
            return 0
        first = count_titles(rows) if self._dialect.header is None else 0
        top, body = rows[first], rows[first + 1 :]
        if len(top.raw) < 2:
            return 0
        fitting = sum(
            [1 if len(row.raw) == len(top.raw) else 0.6 * (len(row.cells) <= len(top.raw)) for row in body]
        )
        split = sum([len(row.raw) > 1 for row in body])
        # What looks like a title may be the name of a single column, of lists or of decimal commas.
        titled = first and not all(map(is_comment, rows[:first]))
        # This is one column of sentences, of which only the first has a comma.
        if body and not split and top.raw[1].startswith(" "):
            return 0
        if titled and (is_header(top, below(rows, first)) is False or 2 * split <= len(body)):
            return 0
        fit = (1 + fitting + split) / (1 + 2 * len(body))
        return max(
            0.01, fit - 0.01 * min(first, 10) - 0.2 * (not all(top.cells[1:])) - 0.5 * (len(top.cells) < 2)
        )

    def _is_aligned(self, spaces: Quoting, tabs: Quoting | None) -> bool:
        """Whether the rows are numbers with spaces between them. Raises `NeedsOption` if that is unclear."""
        rows = [row for row in self.rows(spaces) if not is_comment(row)]
        if not rows or len(rows[0].cells) < 2:
            return False
        if tabs is None and all(type(cell) is Quoted for cell in rows[0].raw):
            return True
        if any(len(row.cells) != len(rows[0].cells) for row in rows):
            return False
        body = rows[1:] or rows
        numbers = [cell for row in body for cell in row.cells if NUMBER["."].match(cell)]
        aligned = any(b"  " in row.record for row in rows)
        if 2 * len(numbers) < len(body) * len(rows[0].cells) and not (aligned and numeric_columns(body)):
            return False
        if tabs is not None:
            return aligned and len(self.rows(tabs)[-1].raw) < len(rows[0].cells)
        if aligned or any("." in cell for cell in numbers) or all(map(is_number, rows[0].cells)):
            return True
        if len(numbers) < len(body) * len(rows[0].cells) or self._dialect.version_1:
            return False
        if len(rows[0].cells) > _WORDS_IN_NAME and len(body) > 1:
            return True
        raise NeedsOption(
            f'line {body[0].line} could be one cell or several; set delimiter=" " to split it, or else ","',
            "delimiter",
        )


def _opening(file: DataFile, encoding: Encoding) -> tuple[FileEncoding, Cursor]:
    """Return the file's encoding, and the cursor at which its text begins, after any byte-order mark."""
    coding = encoding.of(file)
    with coding.open(file, 0) as stream:
        first = stream.read1(_HEAD_BYTES)
    # Rows that end in carriage returns may still have line feeds in their cells, or after the last one.
    if _ROW_WITH_RETURN.match(first):
        coding = dataclasses.replace(coding, carriage_returns=True)
    return coding, Cursor(3 if first.startswith(codecs.BOM_UTF8) else 0)


def _numeric_share(rows: Sequence[CsvRow]) -> float:
    cells = [cell for row in rows for cell in row.cells]
    return sum(map(is_number, cells)) / len(cells)


class CsvLayout(NamedTuple):
    """How one file was saved. Its rows begin at `start`, and usually have `width` cells.

    There is a cell for each of `names`, and any further ones are empty.
    """

    coding: FileEncoding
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
    """Lines to skip wherever they appear, such as a repeated header."""

    quotes_mark_text: bool = False
    """Whether the file has quotes only where the CSV sink would put them."""

    crlf_marks_text: bool = False
    """Whether the header ends in LF, so that a row with CRLF may be one that the CSV sink has marked."""

    escaped: bool = False
    """Whether an apostrophe before a formula is an escape."""


def find_layout(file: DataFile, encoding: Encoding, dialect: Dialect) -> CsvLayout:
    """Work out a file's layout. Raises `NeedsOption` if two readings fit, and `DataError` if none does."""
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
    """Check that the titles and the header can be decoded. Other checks cover only the records."""
    try:
        head.text[: start.offset - head.start.offset].decode(head.coding.opened_as)
    except UnicodeDecodeError as error:
        line = head.start.line + head.text.count(b"\n", 0, error.start) + 1
        raise DataError(f"on line {line}, {head.coding.complaint()}") from None


def _has_formulas(rows: Sequence[CsvRow]) -> bool:
    cells = {cell for row in rows for cell in row.raw if not cell[:1].isalnum()}
    return any(is_formula(cell) and not is_number(cell) for cell in cells)


def _ignored(titles: Sequence[CsvRow], header: CsvRow | None, body: Sequence[CsvRow]) -> tuple[bytes, ...]:
    """The lines to skip wherever they stand: titles and a header that `cat` repeats, and a Markdown fence."""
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
    """Return the decimal mark that whole columns of numbers show, or `None` if they show neither.

    If they show both, return the mark that is usual with `delimiter`. With commas between cells, it is always
    a point.
    """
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
