"""Splits a run of CSV rows into columns: with Arrow if the run is regular, and otherwise cell by cell."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.sources.formats.csv.layout import CsvLayout
from pipeline.sources.formats.csv.quoting import NO_DELIMITER, TOO_WIDE, Quoted
from pipeline.sources.formats.lines import Array, LineRun
from pipeline.sources.formats.tables import MAX_COLUMNS

_BLOCK_BYTES = 1 << 19
# Arrow takes many kilobytes for each column that it converts at once.
_COLUMNS_AT_ONCE = 10_000


class Grid:
    """A run of records, in UTF-8, split into the columns `names`. Names that the file lacks are left out.

    `problems` maps the index of each bad row to what is wrong with it. The cells of those rows are empty.
    """

    def __init__(self, run: LineRun, layout: CsvLayout, names: Sequence[str]) -> None:
        self.run = run
        self.layout = layout
        self.problems: dict[int, str] = {}
        self._quoted: dict[str, Array] = {}
        self._places = {name: i for i, name in enumerate(layout.names)}
        self.names = [name for name in names if name in self._places]
        self._quote = (layout.quoting.quote or "").encode()
        self._has_quotes = bool(self._quote) and self._quote in run.buffer

    def numbers(
        self, types: Mapping[str, str], missing: Sequence[str], decimal: str
    ) -> dict[str, Any] | None:
        """The columns, with those in `types` parsed as numbers by Arrow; `None` if it might misread one."""
        if _has_codes(self.run.buffer, self.layout):
            return None
        return self._by_arrow(self.run.buffer, types, missing, decimal)

    @functools.cached_property
    def text(self) -> dict[str, Any]:
        if (columns := self._by_arrow(self.run.buffer)) is not None:
            return columns
        rows, places = self._rows, self._places
        return {
            name: self._tidy(pa.array([row[places[name]] for row in rows], pa.string()))
            for name in self.names
        }

    def quoted(self, name: str) -> Array:
        """Which cells of a column stood in quotes."""
        if name not in self._quoted:
            self._quoted[name] = self._find_quoted(name)
        return self._quoted[name]

    def marked(self, name: str) -> Array:
        """Which cells of a column are quoted to mark them as text, as the CSV sink does with `"12"`."""
        quoted = self.quoted(name) if self.layout.quotes_mark_text else np.zeros(len(self.run.rows), bool)
        if not quoted.any():
            return quoted
        split = np.array(pc.match_substring(self.text[name], self.layout.quoting.delimiter))
        return np.array(quoted & (~split | self._marked_rows))

    def _find_quoted(self, name: str) -> Array:
        if not self._has_quotes:
            return np.zeros(len(self.run.rows), bool)
        if self._with_quotes is None:
            found = np.array([type(row[self._places[name]]) is Quoted for row in self._rows], bool)
        else:
            found = np.array(pc.starts_with(self._with_quotes[name], self._quote.decode()))
        if self._places[name] == 0:
            # A row of missing cells is written with a pair of quotes, since readers skip a blank one.
            empty = self._quote * 2 + self.layout.quoting.delimiter.encode() * (self.layout.width - 1)
            starts = np.concatenate([[0], self.run.stops[:-1]])
            for i in np.flatnonzero(found & (self.run.stops - starts <= len(empty) + 2) & ~self._marked_rows):
                found[i] = self.run.buffer[starts[i] : self.run.stops[i]].rstrip(b"\r\n") != empty
        return found

    @functools.cached_property
    def _marked_rows(self) -> Array:
        """The rows that the CSV sink has ended with CRLF, to say that all their quoted cells are text."""
        octets = np.frombuffer(self.run.buffer, np.uint8)
        return np.array((octets[self.run.stops - 2] == ord("\r")) & self.layout.crlf_marks_text)

    @functools.cached_property
    def _with_quotes(self) -> dict[str, Any] | None:
        # Tripling each quote keeps it in the parsed cell: one opens or closes the cell, and the other two are
        # an escaped quote.
        return self._by_arrow(self.run.buffer.replace(self._quote, 3 * self._quote))

    @functools.cached_property
    def _rows(self) -> list[list[str]]:
        width, rows = len(self.layout.names), []
        for i, record in enumerate(self.run.records()):
            row = self.layout.quoting.cells(record.decode())
            if problem := self._problem(row, record, last=i == len(self.run.rows) - 1):
                self.problems[i] = problem
            row = [] if row is None or problem else row
            rows.append(row + [""] * (width - len(row)))
        return rows

    def _problem(self, row: list[str] | None, record: bytes, last: bool) -> str | None:
        width = len(self.layout.names)
        if row is None:
            return (
                "a quoted cell is not closed, or text follows its closing quote; "
                "if quotes are just text in this file, set quote=None"
            )
        if len(row) == width:
            return None
        if len(row) > MAX_COLUMNS:
            return f"the row {TOO_WIDE}"
        count = f"the row has {len(row)} cells, but there are {width} columns"
        if any(map(str.strip, row[width:])):
            return f"{count}; a cell that holds the delimiter needs quotes"
        if len(row) < width and last and self.run.unterminated and not self.layout.ragged:
            return f"the file is cut short: {count}, and no line break follows"
        if len(row) < width and record.startswith(b"# ") and not self.layout.ragged:
            return f"{count}, and seems to be a comment; delete it, or set it aside by max_errors"
        if len(row) < width and self.layout.quoting.delimiter == " " and b"  " in record:
            return f"{count}, and spaces do not show which are missing; write NA for those"
        return None

    def _by_arrow(
        self,
        buffer: bytes,
        types: Mapping[str, str] | None = None,
        missing: Sequence[str] = (),
        decimal: str = ".",
    ) -> dict[str, Any] | None:
        run, layout, types = self.run, self.layout, types or {}
        delimiter = layout.quoting.delimiter
        if (
            not run.regular
            or not len(run.rows)
            or layout.quoting.padding
            or buffer.startswith(codecs.BOM_UTF8)
        ):
            return None
        if delimiter == " " and not self._has_quotes:
            buffer = re.sub(rb"(?m)^ | (?=\r*$)", b"", re.sub(rb"[ \t]{2,}|\t", b" ", buffer))
        elif len(delimiter) > 1:
            buffer, delimiter = buffer.replace(delimiter.encode(), NO_DELIMITER.encode()), NO_DELIMITER
        spare = [f"\0{i}" for i in range(len(layout.names), layout.width)]
        longest = 3 * int(np.diff(run.stops, prepend=0).max())
        reading = pyarrow.csv.ReadOptions(
            column_names=layout.names + spare,
            block_size=max(_BLOCK_BYTES, 64 * min(longest, 1 << 20), longest + 1),
            use_threads=len(buffer) > _BLOCK_BYTES,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=delimiter, quote_char=layout.quoting.quote or False, newlines_in_values=self._has_quotes
        )
        owned = _owned(buffer)
        wanted = self.names + spare
        columns: dict[str, Any] = {}
        for at in range(0, len(wanted), _COLUMNS_AT_ONCE):
            names = wanted[at : at + _COLUMNS_AT_ONCE]
            converting = pyarrow.csv.ConvertOptions(
                column_types={name: types.get(name, "string") for name in names},
                include_columns=names,
                null_values=missing,
                decimal_point=decimal,
                check_utf8=False,
            )
            try:
                table = pyarrow.csv.read_csv(pa.BufferReader(owned), reading, parsing, converting)
            except pa.ArrowInvalid:
                return None
            if len(table) != len(run.rows):
                return None
            columns.update(zip(names, table.columns, strict=True))
        if any(pc.max(pc.binary_length(columns[name])).as_py() for name in spare):
            return None
        return {
            name: columns[name] if name in types else self._tidy(columns[name].combine_chunks())
            for name in self.names
        }

    def _tidy(self, cells: Any) -> Any:
        return pc.utf8_trim(cells, " ") if self.layout.padded else cells


def _has_codes(buffer: bytes, layout: CsvLayout) -> bool:
    """Whether a cell may start like 08123 or 0x1F, which Arrow would read as a number."""
    octets = np.frombuffer(buffer, np.uint8)
    if buffer[:1] == b"0" and buffer[1:2].isalnum():
        return True
    first, last = ord(layout.quoting.delimiter[0]), ord(layout.quoting.delimiter[-1])
    # Search in slices that stay in the processor's cache. Line breaks, spaces and quotes all have codes up to
    # that of the apostrophe, so one comparison finds them.
    for at in range(0, len(octets), 1 << 17):
        some = octets[at : at + (1 << 17) + 2]
        before, after = some[:-2], some[2:]
        found = before == last
        found |= before <= ord("'")
        found &= some[1:-1] == ord("0")
        found &= after >= ord("0")
        if found.any() and (after[found] != first).any():
            return True
    return False


def _owned(data: bytes) -> Any:
    # Copy the data into Arrow's own memory. Its threads may release a buffer late, and releasing one of
    # Python's needs the interpreter, which may be exiting.
    buffer = pa.allocate_buffer(len(data))
    np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(data, np.uint8)
    return buffer
