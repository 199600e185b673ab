"""Decodes a text file and cuts it into runs of whole records, for all the text formats."""

from __future__ import annotations

import codecs
import dataclasses
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pipeline.checkpoint.contents import Contents, DataChange
from pipeline.definition.declaration import Declaration
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import ByteStream, DataFile
from pipeline.sources.reading.format import BadRecord, Cursor, Format

_HEAD = 1 << 16
_COMPARED_FILES = 16
_BINARY = {
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}
# Bytes that a codec refuses become a lone surrogate, which makes their record invalid as UTF-8 too.
_MARK_ERRORS = "pipectl.mark"
codecs.register_error(_MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))

Array: TypeAlias = np.ndarray[Any, Any]

_LONG_WINDOW = 16 << 20
MAX_RECORD = 256 << 20


def check_encoding(source: Declaration, encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(encoding)
    except LookupError:
        raise source.refuse(f'encoding "{encoding}" is not one that Python knows', "encoding") from None


def _codec(name: str | None) -> str:
    return codecs.lookup(name or "utf-8").name.removesuffix("-sig")


class Encoding(Contents):
    """A source's `encoding` option, as a fact that a resume compares.

    Offsets in a position count the bytes of a file's UTF-8 form. But a run that began without the option has
    counted the stored bytes, even of a file in Windows-1252. If the option is added for a resume, the run
    goes on counting those, and so keeps its place and its order.
    """

    def __init__(self, name: str | None, files: Sequence[DataFile]) -> None:
        self.name = name
        self.codec = _codec(name)
        self.stored_offsets = self.codec == "utf-8"
        self._files = files[:_COMPARED_FILES]

    def stored(self) -> Any:
        return {"name": self.name, "stored offsets": self.stored_offsets}

    def signature(self) -> str:
        return self.codec

    def change_since(self, stored: Any) -> DataChange | None:
        if stored is None:
            self.stored_offsets = not self.codec.startswith(("utf-16", "utf-32"))
            if self.codec.startswith("utf-") or (
                self.codec == "cp1252" and not any(map(_is_utf8, self._files))
            ):
                return None
            return DataChange(f'the files were not read as "{self.name}" until now', certain=False)
        name = stored["name"] if isinstance(stored, dict) else stored
        if _codec(name) != self.codec:
            return DataChange(f'encoding was "{name}" and is now "{self.name}"', certain=True)
        self.stored_offsets |= isinstance(stored, dict) and stored["stored offsets"]
        return None

    def of(self, file: DataFile) -> FileEncoding:
        """How `file` stores its text. Raises `DataError` if it plainly is not text in this encoding."""
        head = _head(file)
        if self.name is None:
            for magic, kind in _BINARY.items():
                if head.startswith(magic):
                    raise DataError(f"this is not a text file but {kind}")
        # Zero bytes are valid UTF-8, so decoding alone would let such a file through.
        if self.codec == "utf-8" and re.match(rb"\xff\xfe|\xfe\xff|.?\0", head):
            raise DataError(
                'line 1 is not UTF-8 text; if the file was saved as "Unicode", set encoding="utf-16"'
            )
        return FileEncoding(self.codec, self.stored_offsets, b"\n" not in head and b"\r" in head[:-1])


def _head(file: DataFile) -> bytes:
    with file.open() as stream:
        return stream.read1(_HEAD)


def _is_utf8(file: DataFile) -> bool:
    """Whether the file begins with UTF-8 that is more than ASCII."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(_head(file)).isascii()
    except (UnicodeError, DataError):
        return False


@dataclasses.dataclass(frozen=True)
class FileEncoding:
    """How one file stores its text.

    With `stored_offsets`, `open` gives the bytes as they are stored; otherwise it turns them into UTF-8.
    `carriage_returns` says that lines end in a carriage return alone.
    """

    codec: str
    stored_offsets: bool
    carriage_returns: bool

    @property
    def opened_as(self) -> str:
        """The codec of the bytes that `open` gives."""
        return self.codec if self.stored_offsets else "utf-8"

    def complaint(self) -> str:
        """The error message for text that cannot be decoded."""
        if self.codec != "utf-8":
            return f"the text is not valid {self.codec}; set encoding= to the file's encoding"
        return (
            'the text is not valid UTF-8; set encoding= to the file\'s, such as "cp1252" for Western Windows'
        )

    def open(self, file: DataFile, offset: int) -> ByteStream:
        if self.stored_offsets:
            return file.open(offset)
        inner = file.open()
        decoder = codecs.getincrementaldecoder(self.codec)(_MARK_ERRORS)

        def read(size: int) -> bytes:
            while True:
                first = not inner.tell()
                data = inner.read1(min(size, _HEAD))
                try:
                    text = decoder.decode(data, not data)
                except UnicodeError as error:
                    raise DataError(f"line 1: {self.complaint()} ({error})") from None
                if text := text.removeprefix("\ufeff") if first else text:
                    return text.encode(errors="surrogatepass")
                if not data:
                    return b""

        stream = ByteStream(read, inner.stored)
        try:
            stream.skip(offset)
        except BaseException:
            stream.close()
            raise
        return stream


class Ends(NamedTuple):
    """Where the whole records in a buffer stop, each after its line break.

    `lines` counts the line breaks up to each stop, if a record may span several lines. `regular` is false if
    the format's fast parser cannot be used on the records.
    """

    stops: Array
    lines: Array | None = None
    regular: bool = True


def line_ends(buffer: bytes, final: bool) -> Ends:
    return Ends(np.flatnonzero(np.frombuffer(buffer, np.uint8, buffer.rfind(b"\n") + 1) == 10) + 1)


class LineRun(NamedTuple):
    """Consecutive whole records of a text file, in one buffer. Record `i` ends at `stops[i]`.

    `last` says that the file ends with this run, and `unterminated` that it does so without a line break.
    """

    buffer: bytes
    stops: Array
    rows: range | Array
    lines: range | Array
    after: Cursor
    regular: bool = True
    faults: tuple[BadRecord, ...] = ()
    last: bool = False
    unterminated: bool = False

    def records(self) -> list[bytes]:
        stops = self.stops.tolist()
        return list(map(self.buffer.__getitem__, map(slice, [0, *stops], stops)))

    def as_utf8(self, coding: FileEncoding) -> LineRun:
        """This run in valid UTF-8, with a fault in the place of each record that cannot be decoded."""
        codec = coding.opened_as
        if self.buffer.isascii() or (codec == "utf-8" and is_utf8(self.buffer)):
            return self
        records, faults = self.records(), []
        for i, record in enumerate(records):
            try:
                records[i] = record.decode(codec).encode()
            except UnicodeDecodeError as error:
                line = int(self.lines[i]) + record.count(b"\n", 0, error.start)
                faults.append(BadRecord(int(self.rows[i]), coding.complaint(), line))
                records[i] = b""
        good = np.array(list(map(bool, records)))
        return self._replace(
            buffer=b"".join(records),
            stops=np.cumsum(list(map(len, records)), dtype=np.int64)[good],
            rows=np.asarray(self.rows)[good],
            lines=np.asarray(self.lines)[good],
            faults=tuple(faults),
            unterminated=self.unterminated and good[-1],
        )


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def read_runs(
    file: DataFile,
    coding: FileEncoding,
    start: Cursor,
    size: int,
    *,
    ends: Callable[[bytes, bool], Ends] = line_ends,
    blank: bytes = b"",
    ignored: Sequence[bytes] = (),
    patience: float | None = 0,
    by_lines: bool = True,
) -> Generator[LineRun]:
    """Yield the records from `start`, about `size` bytes at a time. `ends` finds where records stop.

    Records made only of `blank` bytes are left out, as are the lines in `ignored`. On a pipe, a run waits at
    most `patience` seconds for more bytes, or until it is full if that is `None`. `by_lines` says that a
    record can end only at a line break.
    """
    pending = b""
    ended = False
    failure = None
    with coding.open(file, start.offset) as stream:
        window = size
        while pending or not ended:
            parts = [pending]
            held = len(pending)
            deadline = 0.0
            # A very long line is joined once, and not again each time that the window doubles.
            unbroken = by_lines and window >= _LONG_WINDOW and not _has_break(pending)
            try:
                while held < window and not ended:
                    parts.append(stream.read1(window - held))
                    held, ended = held + len(parts[-1]), not parts[-1]
                    unbroken = unbroken and not _has_break(parts[-1])
                    if unbroken and held == window:
                        window = min(2 * window, MAX_RECORD)
                    if patience is not None:
                        deadline = deadline or time.monotonic() + patience
                        if stream.idle(max(0, deadline - time.monotonic())):
                            break
            except DataError as error:
                failure = error
            if unbroken and held >= MAX_RECORD:
                raise _too_long()
            pending = b"".join(filter(None, parts))
            del parts
            if start.offset == 0 and pending.startswith(codecs.BOM_UTF8):
                pending, start = pending[3:], start._replace(offset=3)
            buffer, final = pending[:window], ended and len(pending) <= window
            if coding.carriage_returns:
                buffer = buffer.replace(b"\r", b"\n")
            unterminated = final and not buffer.removesuffix(b"\x1a").endswith((b"\n", b"\r"))
            if final and not buffer.endswith(b"\n"):
                # DOS ends a file with Ctrl-Z.
                buffer = buffer.removesuffix(b"\x1a")
                buffer += b"\n" if buffer else b""
            found = ends(buffer, final)
            if len(found.stops):
                last = final and found.stops[-1] == len(buffer)
                used = len(pending) if last else int(found.stops[-1])
                run = _number(buffer, found, start, used, blank, ignored)
                if last and len(run.stops):
                    run = run._replace(
                        last=True, unterminated=unterminated and run.lines[-1] == run.after.line
                    )
                pending = pending[used:]
                start = run.after
                window = size
                # Read the remainder again if that is cheap. Joining it to the next read would copy every byte
                # once more.
                if pending and stream.unread(len(pending)):
                    pending = b""
                    ended = False
                yield run
            elif final:
                return
            elif len(buffer) >= MAX_RECORD:
                raise _too_long()
            elif len(buffer) == window:
                window = min(2 * window, MAX_RECORD)
            if failure and len(pending) < window and (not len(found.stops) or b"\n" not in pending):
                raise failure


def _has_break(data: bytes) -> bool:
    return b"\n" in data or b"\r" in data


def _too_long() -> DataError:
    return DataError(f"the record is longer than the limit of {MAX_RECORD >> 20} MB, or never ends")


def _number(
    buffer: bytes, found: Ends, start: Cursor, used: int, blank: bytes, ignored: Sequence[bytes]
) -> LineRun:
    """Make a run of the `found` records, numbering their rows and lines and dropping the unwanted ones."""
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
        initials = octets[starts]
        suspects = np.flatnonzero(is_blank[initials]).tolist()
        dropped = [i for i in suspects if not buffer[starts[i] : stops[i]].strip(blank)]
        for line in ignored:
            if line[0] in initials or codecs.BOM_UTF8[0] in initials:
                dropped += _places(line, buffer, starts, stops)
        if dropped:
            kept = np.ones(len(stops), bool)
            kept[dropped] = False
            buffer = octets[np.repeat(kept, stops - starts)].tobytes()
            stops, lines = np.cumsum((stops - starts)[kept]), np.asarray(lines)[kept]
    rows = range(start.row, start.row + len(stops))
    return LineRun(
        buffer, stops, rows, lines, Cursor(start.offset + used, rows.stop, last_line), found.regular
    )


def _places(line: bytes, buffer: bytes, starts: Array, stops: Array) -> Iterator[int]:
    """Yield the index of each record that equals `line`, ignoring a byte-order mark left by joining files."""
    at = 0
    while (at := buffer.find(line, at)) >= 0:
        i = int(stops.searchsorted(at, "right"))
        if buffer[starts[i] : stops[i]].removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") == line:
            yield i
        at = int(stops[i])


@dataclasses.dataclass(frozen=True)
class LineFormat(Format):
    """The base of the text formats. A subclass implements `runs` and `read`.

    With `shuffled`, the runs are the same however the bytes of a pipe arrive, so the order is repeatable.
    """

    encoding: Encoding
    shuffled: bool

    @property
    def patience(self) -> float | None:
        """How long a run waits for more bytes on a pipe."""
        return None if self.shuffled else 0

    def identity(self) -> Mapping[str, Any]:
        return {} if self.encoding.name is None else {"encoding": self.encoding}

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[FileEncoding, Generator[LineRun]]:
        """The file's encoding, and its records from `start` in runs of about `size` bytes."""
        raise NotImplementedError

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        return (run.after for run in self.runs(file, Cursor(), size)[1])

    def seeks(self, file: DataFile) -> bool:
        return super().seeks(file) and self.encoding.of(file).stored_offsets
