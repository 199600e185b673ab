"""Finds where a CSV file's records and cells end."""

from __future__ import annotations

import dataclasses
import functools
import re

import numpy as np

from pipeline.errors import DataError
from pipeline.formats.csv_text import could_be_rows, needs_quotes
from pipeline.sources.formats.lines import Array, Ends, line_ends
from pipeline.sources.formats.tables import MAX_COLUMNS

NO_DELIMITER = "\x1f"
TOO_WIDE = f"has more cells than the limit of {MAX_COLUMNS:,} columns"
_LONG_LINE = 4 << 20


class Quoted(str):
    """A cell that stood in quotes."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Quoting:
    """The rules that split a file into records and cells.

    A cell that starts with `quote` runs to the next quote that is not doubled. Anywhere else a quote is text.
    A `delimiter` of one space stands for any run of spaces and tabs. `padding` is a second separator, which
    rows may end with. `header` holds the first row's cells, once they are known. With `stray_quotes`, a row's
    quotes are text unless a program that writes CSV could have put them there.
    """

    delimiter: str
    quote: str | None
    padding: str = ""
    header: tuple[str, ...] = ()
    stray_quotes: bool = False

    @property
    def blank(self) -> bytes:
        """The bytes that a blank row may consist of."""
        return f" \t\r\n{self.delimiter}{self.padding}".encode()

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[bytes], re.Pattern[bytes]]:
        d, q = re.escape(self.delimiter), re.escape(self.quote or "")
        space = "" if self.delimiter == " " else " *+"
        end = f"{re.escape(self.padding)}*+\r*\n" if self.padding else "\r*\n"
        inside = f"(?:[^{q}]++|{q}{q})*+"
        bare = f"[^{d}\n]*+" if len(self.delimiter) == 1 else f"(?:(?!{d})[^\n])*+"
        cell = f"(?>{space}{q}({inside}){q}{space}(?={d}|{end}|\\Z)|(?!{q})({bare}))"
        record = f"{cell}(?:{d}{cell})*+{end}"
        unfinished = f"(?:{cell}{d})*+{space}{q}{inside}(?:{q}{space}\r*)?\\Z"
        return re.compile(f"{cell}({d}|\\Z)"), re.compile(record.encode()), re.compile(unfinished.encode())

    @functools.cached_property
    def _word(self) -> re.Pattern[str]:
        q = re.escape(self.quote or NO_DELIMITER)
        return re.compile(f"{q}((?:[^{q}]++|{q}{q})*+){q}(?![^ \t])|([^ \t]+)")

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.header)

    def has_reason(self, cell: str) -> bool:
        """Whether a program that quotes only where it must would have quoted `cell`."""
        return needs_quotes(cell, self.delimiter) or cell in self._names

    def refuse_long_row(self, buffer: bytes) -> None:
        """Raise `DataError` if `buffer` begins with a row of too many cells, before it is read whole."""
        if len(buffer) >= _LONG_LINE and buffer.find(b"\n", 0, _LONG_LINE) < 0:
            start = buffer[:_LONG_LINE]
            bare = b"x".join(start.split(self.quote.encode())[::2]) if self.quote else start
            if (
                len(bare.split()) if self.delimiter == " " else bare.count(self.delimiter.encode())
            ) > MAX_COLUMNS:
                raise DataError(f"a row {TOO_WIDE}")

    def ends(self, buffer: bytes, final: bool) -> Ends:
        """Find where the records in `buffer` end.

        A record with broken quotes ends with its first line, so that it does not swallow the records after
        it.
        """
        self.refuse_long_row(buffer)
        first = buffer.find(b"\n") + 1
        if self.quote and not final and first and len(buffer) - first >= _LONG_LINE:
            # A quote that the first line leaves open, and that nothing closes, needs no look at the rest.
            unclosed = buffer.find(self.quote.encode(), first) < 0
            if unclosed and not len(self.ends(buffer[:first], final).stops):
                return Ends(np.zeros(0, np.int64))
        breaks = line_ends(buffer, final).stops
        if self.quote is None or self.quote.encode() not in buffer or not len(breaks):
            return Ends(breaks)
        octets = np.frombuffer(buffer, np.uint8, breaks[-1])
        quotes = np.flatnonzero(octets == ord(self.quote))
        edge = np.zeros(256, bool)
        edge[[ord(self.delimiter[0]), ord(self.quote), 10, 13]] = True
        # For a quote at offset 0, the index -1 reads the last byte, which is a line break as required.
        regular = bool(edge[octets[quotes[0::2] - 1]].all() and edge[octets[quotes[1::2] + 1]].all())
        if regular and self.stray_quotes:
            quoted = {cell.decode(errors="replace") for cell in buffer.split(self.quote.encode())[1::2]}
            regular = all("\n" not in cell and self.has_reason(cell) for cell in quoted)
        if regular and len(self.delimiter) == 1 and not (final and len(quotes) % 2):
            outside = np.flatnonzero(quotes.searchsorted(breaks) % 2 == 0)
            return Ends(breaks[outside], outside + 1)
        stops = self._walk(buffer[: breaks[-1]], final)
        return Ends(stops, breaks.searchsorted(stops) + 1, regular=False)

    def _walk(self, buffer: bytes, final: bool) -> Array:
        _, record, unfinished = self._patterns
        stops, at = [], 0
        while at < len(buffer):
            if not final and unfinished.match(buffer, at):
                break
            match = record.match(buffer, at)
            if match and not (
                self.stray_quotes and could_be_rows(match[0], self.delimiter, len(self.header))
            ):
                at = match.end()
            else:
                at = buffer.index(b"\n", at) + 1
            stops.append(at)
        return np.array(stops, np.int64)

    def cells(self, record: str) -> list[str] | None:
        """A record's cells, or `None` if its quotes are broken. It stops at one more than `MAX_COLUMNS`."""
        record = record.rstrip("\r\n").rstrip(self.padding)
        if self.delimiter == " ":
            return self._words(record)
        cells = self._split(record)
        if self.stray_quotes and "\n" not in record and self._has_stray_quotes(record, cells):
            return record.split(self.delimiter, MAX_COLUMNS)
        return cells

    def _has_stray_quotes(self, record: str, cells: list[str] | None) -> bool:
        """Whether a line's quotes are just text: they are broken or needless, or hide a needed delimiter."""
        if cells is None or len(cells) < record.count(self.delimiter) + 1 == len(self.header):
            return True
        return any(type(cell) is Quoted and not self.has_reason(cell) for cell in cells)

    def _words(self, record: str) -> list[str] | None:
        found = zip(self._word.finditer(record), range(MAX_COLUMNS + 1), strict=False)
        words = [self._cell(*match.groups()) for match, _ in found]
        # Between single spaces, a cell may be empty.
        if (
            len(words) != len(self.header)
            and (cells := self._split(record))
            and len(cells) == len(self.header)
        ):
            return cells
        return None if any(type(word) is str and word[0] == self.quote for word in words) else words

    def _split(self, record: str) -> list[str] | None:
        if self.quote is None or self.quote not in record:
            return record.split(self.delimiter, MAX_COLUMNS)
        cells, at = [], 0
        while match := self._patterns[0].match(record, at):
            quoted, bare, more = match.groups()
            cells.append(self._cell(quoted, bare))
            if not more or len(cells) > MAX_COLUMNS:
                return cells
            at = match.end()
        return None

    def _cell(self, quoted: str | None, bare: str) -> str:
        quote = self.quote or ""
        return bare if quoted is None else Quoted(quoted.replace(2 * quote, quote))
