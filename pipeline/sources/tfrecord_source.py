"""The TFRecord source."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.context import Context
from pipeline.errors import DataError, did_you_mean
from pipeline.formats.example import decode_example, read_features
from pipeline.formats.framing import FramingError, RecordReader
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.reading.format import Cursor, Format, RecordFormat
from pipeline.sources.reading.streams import DataFile, Stream

_SURVEY_RECORDS = 100
_SURVEY_BYTES = 1 << 20


@register
class TFRecord(FileSource, kind="tfrecord"):
    """Read `tf.train.Example` or `SequenceExample` records, with their checksums verified.

    A feature of one value is that value, and any other an array, or a list of bytes. The features in `lists`
    stay arrays even with one value; by default, those that have several in one of the first hundred records.
    `fields` keeps only some features. With `raw`, an item is `{"data": bytes}`, whatever the records hold.
    """

    suffixes = (".tfrecord", ".tfrecords", ".tfrec")
    _: KW_ONLY
    fields: Sequence[str] | None = None
    lists: Sequence[str] | None = None
    raw: bool = False

    def validate(self) -> None:
        super().validate()
        if self.raw and (self.fields is not None or self.lists is not None):
            raise self.refuse("raw records have no features, so fields and lists do not apply", "raw")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        if self.raw:
            return _Records()
        return _Examples(self.fields, _lists_in(files[0]) if self.lists is None else frozenset(self.lists))


class _Records(RecordFormat):
    def records(self, stream: Stream, start: Cursor) -> Iterator[tuple[Any, int]]:
        reader = RecordReader(types.SimpleNamespace(read=stream.read1), offset=start.offset, index=start.row)
        while True:
            try:
                for payload in reader:
                    yield payload, reader.offset
                return
            except FramingError as error:
                if error.problem != "bad body":
                    foreign = error.problem == "bad header" and not error.offset
                    hint = "; is this a TFRecord file?" if foreign else ""
                    raise DataError(error.message + hint) from None
                yield error, reader.offset

    def decode(self, record: bytes) -> Any:
        return {"data": record}


@dataclasses.dataclass
class _Examples(_Records):
    fields: Sequence[str] | None
    lists: frozenset[str]

    def decode(self, record: bytes) -> Any:
        try:
            row = decode_example(record, self.lists)
        except DataError as error:
            raise DataError(f"not a valid tf.train.Example ({error}); raw=True gives its bytes") from None
        if self.fields is None:
            return row
        for name in self.fields:
            if name not in row:
                raise DataError(f'there is no feature "{name}"; {did_you_mean(name, row)}')
        return {name: row[name] for name in self.fields}


def _lists_in(file: DataFile) -> frozenset[str]:
    names: set[str] = set()
    # A bad record is reported when it is read in its turn.
    with contextlib.suppress(DataError), file.open() as stream:
        for count, (record, offset) in enumerate(_Records().records(stream, Cursor()), 1):
            with contextlib.suppress(DataError):
                features = {} if isinstance(record, DataError) else read_features(record)[0]
                names.update(
                    name for name, values in features.items() if values is not None and len(values) > 1
                )
            if count == _SURVEY_RECORDS or offset > _SURVEY_BYTES or file.pipe:
                break
    return frozenset(names)
