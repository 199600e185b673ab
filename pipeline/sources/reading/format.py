"""A file format implements the interface in this module. `formats/__init__.py` shows how to add one."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeline.data.columns import Data
from pipeline.data.keys import Index
from pipeline.data.schema import Schema
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import ByteStream, DataFile

PIECE_RECORDS = 16384


class Cursor(NamedTuple):
    """A place between two records of a file: `row` records and `line` lines lie before it.

    `offset` is the format's own, and usually counts decompressed bytes. `Cursor()` is the start of the file.
    """

    offset: int = 0
    row: int = 0
    line: int = 0


class BadRecord(NamedTuple):
    """A record that cannot be read. It has a row number like any other, and `max_errors` decides its fate."""

    row: int
    message: str
    line: int | None = None
    ends_part: bool = False


class Piece(NamedTuple):
    """Consecutive records of a file, and the cursor `after` them.

    `rows` and `lines` hold each record's row and line number, ascending. Bad records are not in `data` but in
    `faults`. `notes` are warnings for the user.
    """

    data: Data
    rows: Index
    after: Cursor
    lines: Index | None = None
    faults: Sequence[BadRecord] = ()
    notes: Sequence[str] = ()


class NeedsOption(DataError):
    """A file cannot be read until the user sets or changes `option`."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


class Format:
    """Reads the records of files of one kind. A subclass must implement `read`, and `decode` if it is `raw`.

    The other members have defaults that are right for any format, and overriding them only makes it faster. A
    format can be pickled for a cluster's workers, and knows nothing of the run.
    """

    indexed = False
    """Whether the files have an index. Then `boundaries` reads only a header or footer, and `read` can start
    at any row, given the boundary before it with `row` changed."""

    raw = False
    """Whether pieces hold lists of undecoded records, for `decode`."""

    container: ClassVar[str | None] = None
    """`"tar"` or `"zip"`, if the files are archives of that kind. Other archives are unpacked first."""

    reader_bytes: int = 0
    """The memory that a `read` holds besides its piece, if large. It limits how many run at once."""

    piece_bytes: int = 0
    """The least size of a piece that is worth reading, if large. It is used unless a shuffle streams."""

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        """Yield the records from `start` to the end of the file, in pieces of about `size` bytes.

        Reading again from a piece's `after` must give exactly the pieces that followed it. If the rest of the
        file cannot be read, yield the good records and then raise `DataError`. Its message need not name the
        file or the row.
        """
        raise NotImplementedError

    def reopens_cheaply(self, file: DataFile) -> bool:
        """Whether calling `read_one` for each piece costs little more than one `read` of them all."""
        return file.filesystem is None and file.pipe is None and self.seeks(file)

    def read_one(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        """As `read`, for a caller that wants only the first piece."""
        return self.read(file, start, size)

    def decode(self, record: Any) -> Any:
        """Make a new item from a raw record, without changing the record. Raise `DataError` for a bad one.

        Records are held and shuffled raw, and only those of this shard are decoded.
        """
        raise NotImplementedError

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        """Cursors that `read` can start from, ascending; the last is at the end of the file."""
        with contextlib.closing(self.read(file, Cursor(), size)) as pieces:
            for piece in pieces:
                yield piece.after

    def seeks(self, file: DataFile) -> bool:
        """Whether starting from a cursor costs the same wherever it is."""
        with file.open(container=self.container) as stream:
            return stream.plain

    def schema(self, files: Sequence[DataFile]) -> Schema:
        """What is known of the records' fields before they are read."""
        return Schema()

    def identity(self) -> Mapping[str, Any]:
        """Facts that a resumed run must share with the stored one, besides the files and the options."""
        return {}

    def findings(self) -> Any:
        """See `SurveyingReader.findings`. The source's `format` gets them back as its `earlier_findings`."""
        return None

    def least_memory(self, files: Sequence[DataFile]) -> int:
        """Return a low estimate of the memory that all records take, to avoid loading what cannot fit."""
        return sum([file.size or 0 for file in files])


class RecordFormat(Format):
    """A format of one record after another. A subclass implements `records` and `decode`."""

    raw = True

    def records(self, stream: ByteStream, start: Cursor) -> Iterator[tuple[Any, int]]:
        """Yield each raw record with the offset at which the next begins. `stream` stands at `start`.

        Yield a `DataError` in place of a bad record that can be stepped over, and raise one if the rest of
        the file is lost. Fill buffers with `stream.read1`, so that records on a pipe are not held back.
        """
        raise NotImplementedError

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        data: list[Any] = []
        rows: list[int] = []
        faults: list[BadRecord] = []
        offset, row, _ = start
        failure = None
        with file.open(offset, self.container) as stream:
            try:
                for record, offset in self.records(stream, start):
                    if isinstance(record, DataError):
                        faults.append(BadRecord(row, record.message))
                    else:
                        data.append(record)
                        rows.append(row)
                    row += 1
                    held = offset - start.offset + stream.holes
                    if held >= size or row - start.row >= PIECE_RECORDS or file.pipe:
                        start = Cursor(offset, row)
                        stream.holes = 0
                        yield Piece(data, np.array(rows, np.int64), start, None, faults)
                        data, rows, faults = [], [], []
            except DataError as error:
                failure = error
        if row > start.row:
            yield Piece(data, np.array(rows, np.int64), Cursor(offset, row), None, faults)
        if failure:
            raise failure
