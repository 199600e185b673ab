"""The first rows of a CSV file, and the delimiter and quoting that they show."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from pipeline.errors import DataError
from pipeline.formats.csv_text import could_be_rows
from pipeline.sources.reading.coding import Coding, Encoding
from pipeline.sources.reading.format import Cursor
from pipeline.sources.reading.lines import Ends, line_ends, read_runs
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.fields import NeedsOption
from pipeline.sources.tables.header import (
    TITLE_ROWS,
    CsvRow,
    below,
    count_titles,
    is_comment,
    is_header,
    numeric_columns,
)
from pipeline.sources.tables.notation import NUMBER, is_number
from pipeline.sources.tables.quoting import NO_DELIMITER, Quoted, Quoting

_SELDOM_IN_CELLS = ("\t", "::")
# In the order that settles a tie.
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
    """What the user has said about the files. `None` is to be worked out; `verbatim` cells stay as typed.

    A run that began with `version_1` counted repeated headers as rows and pandas' index as a column. It
    also guessed where a file is unclear, and goes on doing so, since it cannot resume with another option.
    """

    delimiter: str | None
    quote: str | None
    decimal: str | None
    header: bool | int | Sequence[str] | None
    verbatim: bool
    escape_formulas: bool
    version_1: bool


class Head:
    """A file's first whole lines, which begin at `start`."""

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
        """The lines, and whether they are all that there is."""
        text, filled, header = b"", 0, self._dialect.header
        # A pipe's first row is not kept waiting for the next.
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
        """Raises `NeedsOption` if the delimiter is unclear."""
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
        """The separator of a spreadsheet that took whole rows for one cell, and filled them up."""
        rows = [row for row in self.rows(quoting) if len(row.raw) != 1]
        lines = [row.record.rstrip(b"\r\n").decode(errors="replace") for row in rows]
        for mark in ",;\t" if rows and quoting.delimiter != " " else "":
            if mark in quoting.delimiter:
                continue
            if lines[0].endswith(mark) and mark not in lines[0].rstrip(mark):
                return mark
            # Below a header without any, it might be the end of a text.
            ends = [line.rpartition(quoting.delimiter)[2] for line in lines[1:]]
            padded = [end.rstrip(mark) for end in ends if end.endswith(mark)]
            if 2 * len(padded) > len(ends) and any(padded) and all(map(is_number, filter(None, padded))):
                return mark
        return ""

    def _with_stray_quotes(self, quoting: Quoting, quote: str) -> Quoting:
        """Many programs write TSV without any quoting, so its quotes are text unless it shows otherwise."""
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
        # A first sentence has a comma, and the others have none.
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


def _opening(file: DataFile, encoding: Encoding) -> tuple[Coding, Cursor]:
    """How the text is stored, and where it begins."""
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
