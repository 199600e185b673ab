"""Where a CSV file's records and cells end."""

from __future__ import annotations

import dataclasses
import functools
import re

import numpy as np

from pipeline.sources.reading.lines import Array, Ends, line_ends


@dataclasses.dataclass(frozen=True)
class Quoting:
    """A cell that starts with `quote` runs to the next one that is not doubled. Elsewhere a quote is text."""

    delimiter: str
    quote: str | None

    @property
    def blank(self) -> bytes:
        """What a row without any cell is made of."""
        return b" \t\r\n" + self.delimiter.encode()

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[bytes], re.Pattern[bytes]]:
        d, q = re.escape(self.delimiter), re.escape(self.quote or "")
        space = "" if self.delimiter == " " else " *+"
        inside = f"(?:[^{q}]++|{q}{q})*+"
        cell = f"(?>{space}{q}({inside}){q}{space}(?={d}|\r*\n|\\Z)|(?!{q})([^{d}\n]*+))"
        record = f"{cell}(?:{d}{cell})*+\r*\n"
        unfinished = f"(?:{cell}{d})*+{space}{q}{inside}(?:{q}{space}\r*)?\\Z"
        return re.compile(f"{cell}({d}|\\Z)"), re.compile(record.encode()), re.compile(unfinished.encode())

    def ends(self, buffer: bytes, final: bool) -> Ends:
        """A record whose quotes are broken ends with its first line, so it cannot swallow its neighbours."""
        breaks = line_ends(buffer, final).stops
        if self.quote is None or self.quote.encode() not in buffer or not len(breaks):
            return Ends(breaks)
        octets = np.frombuffer(buffer, np.uint8, breaks[-1])
        quotes = np.flatnonzero(octets == ord(self.quote))
        edge = np.zeros(256, bool)
        edge[[ord(self.delimiter), ord(self.quote), 10, 13]] = True
        # Before the first byte comes the last, a line break.
        regular = edge[octets[quotes[0::2] - 1]].all() and edge[octets[quotes[1::2] + 1]].all()
        if regular and not (final and len(quotes) % 2):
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
            at = match.end() if match else buffer.index(b"\n", at) + 1
            stops.append(at)
        return np.array(stops, np.int64)

    def cells(self, record: str) -> list[str] | None:
        """A record's cells, or `None` if its quotes are broken."""
        record = record.rstrip("\r\n")
        if self.quote is None or self.quote not in record:
            return record.split(self.delimiter)
        cells, at = [], 0
        while match := self._patterns[0].match(record, at):
            quoted, plain, more = match.groups()
            cells.append(plain if quoted is None else quoted.replace(2 * self.quote, self.quote))
            if not more:
                return cells
            at = match.end()
        return None
