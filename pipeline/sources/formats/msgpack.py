"""The `msgpack` source reads files of msgpack values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.formats.msgpack_records import split_records, unpack_record
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.filesystem.data_file import ByteStream, DataFile
from pipeline.sources.formats.sampling import sampled_schema
from pipeline.sources.reading.format import Cursor, Format, RecordFormat


@register
class MsgpackSource(FileSource, kind="msgpack"):
    """Read files of msgpack values, giving an item for each value.

    Arrays that the msgpack sink wrote keep their shape and dtype. Tuples come back as lists.

    Example:
        Pipeline(sources.msgpack("features/"), shuffle=True).batch(256)
    """

    suffixes = (".msgpack", ".mpk")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return _MsgpackFormat()


class _MsgpackFormat(RecordFormat):
    def records(self, stream: ByteStream, start: Cursor) -> Iterator[tuple[Any, int]]:
        offset = start.offset
        for record in split_records(stream.read1, offset, stream.reread if stream.rereads else None):
            offset += len(record)
            yield record, offset

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return sampled_schema(self, files)

    def decode(self, record: bytes) -> Any:
        return unpack_record(record)
