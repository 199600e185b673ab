"""Reads Arrow's IPC format, as a file with an index of its record batches or as a stream of them.

A cursor's offset is `place * _PIECES + piece`, where `piece` numbers the pieces of one record batch. In a
file, `place` is the batch's number. In a stream, it is the batch's position, in units of four bytes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import struct
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import trees
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.arrow.arrays import row_bytes
from pipeline.sources.formats.arrow.dataset import (
    FileSchema,
    JoinedTable,
    decoding,
    may_need,
    open_seekable,
    too_many_columns,
)
from pipeline.sources.formats.sampling import evenly_spaced
from pipeline.sources.formats.tables import MAX_COLUMNS, TableSource
from pipeline.sources.reading.format import Cursor, Format, Piece

_PIECES = 1 << 24
_UNIT = 4
_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
# No schema of `MAX_COLUMNS` is so long, and a longer one takes seconds to parse.
_SCHEMA_BYTES = 512 * MAX_COLUMNS
_MOST_PADDING = 128
_SAMPLED_FILES = 16
_SAMPLED_BYTES = 16 << 20
_NOT_ARROW = "this is not a whole Arrow file: "


@dataclasses.dataclass(frozen=True)
class IpcFormat(Format):
    """Reads Arrow IPC files and streams as one `table`."""

    table: JoinedTable
    reader_bytes: int = 0
    piece_bytes: int = 0

    @classmethod
    def survey(cls, files: Sequence[DataFile], source: TableSource, context: Context) -> IpcFormat:
        """Reads every file's schema, and the start of a few to see which columns have missing cells.

        Raises `NeedsOption` if the options or the files' types do not fit.
        """
        sampled = {file.path for file in evenly_spaced(files, _SAMPLED_FILES)}
        wanted = may_need(source)
        largest = [0]

        def header(file: DataFile) -> FileSchema:
            nulls: set[str] = set()
            with _opened(file) as (opened, schema):
                room = _SAMPLED_BYTES // len(sampled) if file.path in sampled else 0
                batches = _batches(file, opened, schema, list(filter(wanted, schema.names)), 0)
                # The reader will meet the same failure, and report it in order.
                with contextlib.suppress(DataError):
                    while room > 0 and (found := next(batches, None)):
                        size = found[1].get_total_buffer_size()
                        nulls.update(_null_paths(found[1].to_struct_array(), ""))
                        largest.append(size)
                        room -= size + 256 * found[1].num_columns
            return FileSchema(file.name, schema, nulls)

        table = JoinedTable.survey(files, header, source, context)
        return cls(table, max(largest), table.piece_bytes())

    def findings(self) -> Any:
        return self.table.findings()

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return self.table.schema()

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        if file.path in self.table.unread:
            raise DataError(self.table.unread[file.path])
        (place, done), row = divmod(start.offset, _PIECES), start.row
        constants = self.table.partitions.values(file)
        with _opened(file) as (source, schema):
            for after, batch in _batches(file, source, schema, self.table.stored(schema), place):
                cuts = _cuts(batch, size)
                for number in range(done + 1, len(cuts)):
                    with decoding(f"the record batch at row {row} is damaged: "):
                        data = self.table.columns(batch[cuts[number - 1] : cuts[number]], constants)
                    offset = place * _PIECES + number if number + 1 < len(cuts) else after * _PIECES
                    rows = range(row, row := row + len(data))
                    yield Piece(data, rows, Cursor(offset, row))
                place, done = after, 0

    def reopens_cheaply(self, file: DataFile) -> bool:
        # Each `read_one` would read a whole record batch for one piece of it.
        return False

    def seeks(self, file: DataFile) -> bool:
        with file.open() as stream:
            if not stream.plain:
                return False
        with _opened(file) as (source, schema):
            return _is_indexed(source) or not _has_dictionary(pa.struct(schema))

    def least_memory(self, files: Sequence[DataFile]) -> int:
        return super().least_memory(files) // 2 if self.table.fields.columns is None else 0


@contextlib.contextmanager
def _opened(file: DataFile) -> Iterator[tuple[Any, Any]]:
    """Open the file, and yield a seekable file object with the file's schema."""
    with contextlib.ExitStack() as cleanup:
        with decoding(_NOT_ARROW):
            source = cleanup.enter_context(open_seekable(file))
            start = source.read(16)
            if start.startswith(b"FEA1"):
                raise DataError("this is Feather of version 1, which is not Arrow; save it as version 2")
            message = start[8:] if start.startswith(_FILE_MAGIC) else start
            length = int.from_bytes(message[4:8], "little") if message.startswith(_CONTINUATION) else 0
            if _SCHEMA_BYTES < length < source.seek(0, 2):
                raise too_many_columns(file.name)
            schema = _reader(source).schema
        if len(schema) > MAX_COLUMNS:
            raise too_many_columns(file.name)
        yield source, schema


def _is_indexed(source: Any) -> bool:
    source.seek(0)
    return bool(source.read(len(_FILE_MAGIC)) == _FILE_MAGIC)


def _reader(source: Any, **options: Any) -> Any:
    opener = pa.ipc.open_file if _is_indexed(source) else pa.ipc.open_stream
    source.seek(0)
    return opener(source, options=pa.ipc.IpcReadOptions(**options))


def _batches(file: DataFile, source: Any, schema: Any, names: list[str], place: int) -> Iterator[Any]:
    """Yield each record batch from `place`, with only the columns `names`, as `(next place, batch)`."""
    chosen = set(names)
    numbers = [i for i, name in enumerate(schema.names) if name in chosen]
    with decoding("a record batch is damaged, or the file is cut short: "):
        reader = _reader(source, included_fields=numbers, use_threads=file.filesystem is None)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            _refuse_unindexed_bytes(source)
            found: Any = ((i + 1, reader.get_batch(i)) for i in range(place, reader.num_record_batches))
        else:
            found = _streamed(reader, source, place)
        for after, batch in found:
            # Arrow trusts the offsets in a batch, and would read beyond a buffer for a damaged one.
            batch.validate(full=True)
            yield after, batch


def _refuse_unindexed_bytes(source: Any) -> None:
    """Refuse concatenated files. Arrow would read the first one's batches by the last one's index."""
    tail = source.seek(-len(_FILE_MAGIC) - 4, 2)
    start = source.seek(tail - (length := int.from_bytes(source.read(4), "little")))
    footer = source.read(length)

    def number(at: int, kind: str = "<i") -> int:
        return int(struct.unpack_from(kind, footer, at)[0])

    # The footer is a FlatBuffers table. Its third and fourth fields list the dictionaries and the batches.
    table = number(0)
    slots = table - number(table)
    ends: list[int] = []
    for slot in (8, 10):
        if slot < number(slots, "<H") and (field := number(slots + slot, "<H")):
            blocks = table + field + number(table + field)
            ends += map(sum, struct.iter_unpack("<qi4xq", footer[blocks + 4 :][: 24 * number(blocks)]))
    if ends and start - max(ends) > _MOST_PADDING:
        raise DataError("the file holds more than its index lists; store each Arrow file on its own")


def _streamed(reader: Any, source: Any, place: int) -> Iterator[Any]:
    # A batch may need a dictionary from anywhere before it.
    if place and not _has_dictionary(pa.struct(reader.schema)):
        source.seek(place * _UNIT)
    end = source.tell()
    for batch in reader:
        end = source.tell()
        if end > place * _UNIT:
            yield end // _UNIT, batch
    if source.tell() == end:
        raise DataError("the stream has no end mark, so it is cut short or its writer did not finish")
    if source.read(_UNIT).strip(b"\0"):
        raise DataError("more data follows the stream's end mark; store each stream in a file of its own")


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(i).type for i in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))


def _null_paths(column: Any, path: str) -> Iterator[str]:
    if column.null_count:
        yield path
    elif pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _null_paths(child, trees.extend(path, field.name))


def _cuts(batch: Any, size: int) -> list[int]:
    """Return the first row of each piece of about `size` decoded bytes, and lastly the batch's length."""
    sizes = sum(map(row_bytes, batch.columns))
    if not np.ndim(sizes):
        return [*range(0, len(batch), max(1, size // max(1, sizes))), len(batch)]
    pieces = (np.cumsum(sizes) - sizes) // size
    return [*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), len(batch)]
