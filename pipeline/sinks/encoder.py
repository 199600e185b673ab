"""A file format supplies an `Encoder`, which appends rows to a `Spool` and turns that into a file."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import gzip
import itertools
import shutil
import zlib
from pathlib import Path
from typing import IO, Any, ClassVar

from pipeline.data.columns import Data, rows_of
from pipeline.data.keys import Keys
from pipeline.sinks.rows import REFUSALS, flat_columns, refusal

_BLOCK = 1 << 20


@dataclasses.dataclass
class Extent:
    """How much a spool holds.

    Attributes:
        rows: The number of rows.
        size: The bytes that count towards `part_bytes`.
        length: The bytes on disk.
        digest: A checksum that depends on the rows, but not on how they were grouped.
    """

    rows: int = 0
    size: int = 0
    length: int = 0
    digest: int = 0


@dataclasses.dataclass
class Spool:
    """The rows of an unfinished file. It only grows, so truncating it gives any earlier state."""

    file: IO[bytes]
    extent: Extent = dataclasses.field(default_factory=Extent)

    def add(self, blob: bytes, rows: int = 0, size: int = 0, digested: bytes | None = None) -> None:
        """Append `blob`. If its bytes depend on the grouping, the digest is of `digested` instead."""
        self.file.write(blob)
        extent = self.extent
        extent.rows += rows
        extent.size += size
        extent.length += len(blob)
        extent.digest = zlib.crc32(blob if digested is None else digested, extent.digest)


class Encoder:
    """Encodes one run's rows in a file format. The files must not depend on how the rows were chunked."""

    direct = False
    """True if a spool is already a finished file, so that `finish` is not needed."""

    def state(self) -> Any:
        """Return what earlier rows have fixed, such as the columns, in values that msgpack can hold."""
        return None

    def restore(self, state: Any) -> None:
        """Restore the encoder from a value that `state` returned."""

    def new_fields(self, data: Data) -> list[str]:
        """The fields of the first row of `data` that only a new file could hold, after `add_fields`."""
        return []

    def add_fields(self, names: list[str]) -> None:
        raise NotImplementedError

    def append(self, spool: Spool, data: Data, keys: Keys, room: float) -> int:
        """Append the first rows of `data` to `spool`, and return how many.

        It adds at least one, and none after the row that uses up `room` bytes.
        """
        raise NotImplementedError

    def end(self, spool: Spool) -> None:
        """Add what a file must hold even if it has no rows."""

    def finish(self, spool: Path, target: Path) -> None:
        """Write the finished file that holds a spool's rows."""
        raise NotImplementedError

    def cut_point(self, spool: Path, extent: Extent) -> int | None:
        """Return the length at which truncating `spool` restores it to `extent`, or None if there is none."""
        raise NotImplementedError

    def recover(self, source: Path, finished: bool, extent: Extent, spool: Spool) -> None:
        """Fill `spool` with the first rows, up to `extent`, of another spool or of a finished file."""
        raise NotImplementedError


class RecordEncoder(Encoder):
    """A format whose file is a header and then the bytes of each row. A subclass gives `record`."""

    title: ClassVar[str]

    def __init__(self, compression: str | None) -> None:
        self._compression = compression
        self.direct = compression is None

    def header(self) -> bytes:
        return b""

    def record(self, row: Any) -> bytes:
        """One row's bytes. Raises one of `REFUSALS` if the format cannot hold it."""
        raise NotImplementedError

    def column_records(self, columns: dict[str, Any]) -> list[bytes] | None:
        """Encode rows straight from `columns`, as `record` would. Returns None if there is no fast path."""
        return None

    def records(self, data: Data, keys: Keys) -> list[bytes]:
        """Encode rows until one is refused. Raises `DataError` if the very first is."""
        if (columns := flat_columns(data)) is not None:
            # After a refusal, the rows are tried one by one to find the first that is at fault.
            with contextlib.suppress(*REFUSALS):
                if (fast := self.column_records(columns)) is not None:
                    return fast
        rows, record = rows_of(data), self.record
        records: list[bytes] = []
        try:
            for row in rows:
                records.append(record(row))
        except REFUSALS as error:
            if not records:
                raise refusal(self.title, rows[0], keys[0], error, self.probe) from None
        return records

    def probe(self, fields: dict[Any, Any]) -> object:
        """Try to encode some fields of a row, and raise as `record` would. This finds the field at fault."""
        return self.record(fields)

    def append(self, spool: Spool, data: Data, keys: Keys, room: float) -> int:
        records = self.records(data, keys)
        blob = b"".join(records)
        if len(blob) > room:
            records = records[: bisect.bisect_left(list(itertools.accumulate(map(len, records))), room) + 1]
            blob = b"".join(records)
        self.end(spool)
        spool.add(blob, len(records), len(blob))
        return len(records)

    def end(self, spool: Spool) -> None:
        if not spool.extent.length:
            spool.add(self.header())

    def finish(self, spool: Path, target: Path) -> None:
        with spool.open("rb") as plain, target.open("wb") as file, self._codec(file, "wb") as packed:
            shutil.copyfileobj(plain, packed, _BLOCK)

    def cut_point(self, spool: Path, extent: Extent) -> int | None:
        return extent.length if spool.stat().st_size >= extent.length else None

    def recover(self, source: Path, finished: bool, extent: Extent, spool: Spool) -> None:
        with source.open("rb") as file, self._codec(file, "rb") if finished else file as plain:
            while block := plain.read(min(_BLOCK, extent.length - spool.extent.length)):
                spool.add(block)

    def _codec(self, file: IO[bytes], mode: str) -> Any:
        if self._compression is None:
            return file
        if self._compression == "gzip":
            # Without a name or a time in the header, the same rows give the same bytes.
            return gzip.GzipFile("", mode, 6, file, mtime=0)
        import pyarrow as pa

        return (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd")
