"""Cutting a text file into runs of whole records."""

from __future__ import annotations

import codecs
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.reading.coding import Coding, mostly_utf8
from pipeline.sources.reading.format import Cursor, Fault, Format
from pipeline.sources.reading.streams import DataFile

Array: TypeAlias = np.ndarray[Any, Any]

MAX_RECORD = 256 << 20


class Ends(NamedTuple):
    """Where a buffer's whole records stop, each after its line break.

    `lines` counts the line breaks up to each stop, if a record may hold some. `regular` is false if the
    records need more care than usual.
    """

    stops: Array
    lines: Array | None = None
    regular: bool = True


def line_ends(buffer: bytes, final: bool) -> Ends:
    return Ends(np.flatnonzero(np.frombuffer(buffer, np.uint8) == 10) + 1)


class Run(NamedTuple):
    """Record `i` ends at `stops[i]`, after its line break. The buffer holds nothing else."""

    buffer: bytes
    stops: Array
    rows: range | Array
    lines: range | Array
    after: Cursor
    regular: bool = True
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()

    def records(self) -> list[bytes]:
        stops = self.stops.tolist()
        return list(map(self.buffer.__getitem__, map(slice, [0, *stops], stops)))

    def as_utf8(self, coding: Coding, name: str) -> Run:
        """This run in valid UTF-8: read as Windows-1252 if it seems so, else without its bad records."""
        if self.buffer.isascii() or _is_utf8(self.buffer):
            return self
        records = self.records()
        if not coding.certain and not mostly_utf8(self.buffer):
            records = [record.decode("cp1252", "replace").encode() for record in records]
            note = f"{name}: it is not UTF-8, so it is read as Windows-1252; set encoding= to settle it"
            run = self._replace(notes=(note,))
        else:
            run = self
        good = np.array(
            [_is_utf8(record) if run is self else "\ufffd".encode() not in record for record in records]
        )
        message = "the text is not valid UTF-8; if the file has another encoding, set encoding="
        faults = tuple(Fault(int(self.rows[i]), message, int(self.lines[i])) for i in np.flatnonzero(~good))
        records = [record for record, kept in zip(records, good, strict=True) if kept]
        return run._replace(
            buffer=b"".join(records),
            stops=np.cumsum(list(map(len, records)), dtype=np.int64),
            rows=np.asarray(self.rows)[good],
            lines=np.asarray(self.lines)[good],
            faults=faults,
        )


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def read_runs(
    file: DataFile,
    coding: Coding,
    start: Cursor,
    size: int,
    *,
    ends: Callable[[bytes, bool], Ends] = line_ends,
    blank: bytes = b"",
    patience: float | None = 0,
) -> Generator[Run]:
    """The records from `start`, about `size` bytes at a time, without those made only of `blank` bytes.

    On a pipe, a run waits at most `patience` seconds for more bytes.
    """
    pending, ended, failure = b"", False, None
    with coding.open(file, start.offset) as stream:
        window = size
        while pending or not ended:
            parts, held, deadline = [pending], len(pending), 0.0
            try:
                while held < window and not ended:
                    parts.append(stream.read1(window - held))
                    held, ended = held + len(parts[-1]), not parts[-1]
                    if patience is not None:
                        deadline = deadline or time.monotonic() + patience
                        if stream.idle(max(0, deadline - time.monotonic())):
                            break
            except DataError as error:
                failure = error
            pending = b"".join(filter(None, parts))
            if start.offset == 0 and pending.startswith(codecs.BOM_UTF8):
                pending, start = pending[3:], start._replace(offset=3)
            buffer, final = pending[:window], ended and len(pending) <= window
            if coding.carriage_returns:
                buffer = buffer.replace(b"\r", b"\n")
            if final and not buffer.endswith(b"\n"):
                # DOS ends a file with Ctrl-Z.
                buffer = buffer.removesuffix(b"\x1a")
                buffer += b"\n" if buffer else b""
            found = ends(buffer, final)
            if len(found.stops):
                used = len(pending) if final else int(found.stops[-1])
                run = _number(buffer, found, start, used, blank)
                pending, start, window = pending[used:], run.after, size
                # Joining a remainder to the next read would copy every byte once more.
                if pending and stream.unread(len(pending)):
                    pending = b""
                yield run
            elif final:
                return
            elif len(buffer) >= MAX_RECORD:
                raise DataError(
                    f"the record is longer than the limit of {MAX_RECORD >> 20} MB, or never ends"
                )
            elif len(buffer) == window:
                window = min(2 * window, MAX_RECORD)
            if failure and len(pending) < window and (not len(found.stops) or b"\n" not in pending):
                raise failure


def _number(buffer: bytes, found: Ends, start: Cursor, used: int, blank: bytes) -> Run:
    stops, first = found.stops, start.line + 1
    buffer = buffer[: stops[-1]]
    lines: range | Array = range(first, first + len(stops))
    if found.lines is not None:
        lines = np.concatenate([[0], found.lines[:-1]]) + first
    last_line = start.line + (len(stops) if found.lines is None else int(found.lines[-1]))
    if blank:
        starts, octets = np.concatenate([[0], stops[:-1]]), np.frombuffer(buffer, np.uint8)
        is_blank = np.zeros(256, bool)
        is_blank[list(blank)] = True
        suspects = np.flatnonzero(is_blank[octets[starts]]).tolist()
        if dropped := [i for i in suspects if not buffer[starts[i] : stops[i]].strip(blank)]:
            kept = np.ones(len(stops), bool)
            kept[dropped] = False
            buffer = octets[np.repeat(kept, stops - starts)].tobytes()
            stops, lines = np.cumsum((stops - starts)[kept]), np.asarray(lines)[kept]
    rows = range(start.row, start.row + len(stops))
    return Run(buffer, stops, rows, lines, Cursor(start.offset + used, rows.stop, last_line), found.regular)


@dataclasses.dataclass(frozen=True)
class LineFormat(Format):
    """A format of text. With `shuffled`, runs are the same however the bytes of a pipe arrive."""

    encoding: str | None
    shuffled: bool

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[Coding, Generator[Run]]:
        raise NotImplementedError

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        return (run.after for run in self.runs(file, Cursor(), size)[1])

    def seeks(self, file: DataFile) -> bool:
        return super().seeks(file) and Coding.of(file, self.encoding).codec is None
