"""The `tfrecord` source reads TFRecord files."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError, did_you_mean
from pipeline.formats.example import UnexpectedList, decode_example, read_features
from pipeline.formats.framing import FramingError, RecordReader
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.filesystem.data_file import ByteStream, DataFile
from pipeline.sources.formats.sampling import evenly_spaced, sampled_schema
from pipeline.sources.reading.format import Cursor, Format, RecordFormat

_SURVEY_RECORDS = 2048
_SURVEY_BYTES = 1 << 20


@register
class TFRecordSource(FileSource, kind="tfrecord"):
    """Read TFRecord files of `tf.train.Example` or `SequenceExample` records, giving a dict for each.

    Checksums are verified, and TensorFlow is not needed. A feature is either a single value in every record,
    or a list in every record: an array of numbers, or a list of bytes.

    Args:
        fields: The features to keep. By default, all. One that a record lacks is `None`.
        lists: Features to read as lists, besides those that have several values in one of the files' first
            records. Several values in any other feature are an error.
        raw: Whether to give `{"data": bytes}` for each record, without parsing it.

    Example:
        Pipeline(sources.tfrecord("data/train-*", fields=["label", "tokens"], lists=["tokens"]))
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
            return _TFRecordFormat()
        longest = _longest(files)
        # A feature that was empty in all the sampled records is read as a list too.
        lists = {*(self.lists or ()), *(name for name, length in longest.items() if length not in (1, None))}
        return _ExampleFormat(self.fields, frozenset(lists), frozenset(longest))


class _TFRecordFormat(RecordFormat):
    """Reads the records' bytes, and verifies their checksums."""

    def records(self, stream: ByteStream, start: Cursor) -> Iterator[tuple[Any, int]]:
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
class _ExampleFormat(_TFRecordFormat):
    """Parses each record as an Example. `known` are the features that the files' first records have."""

    fields: Sequence[str] | None
    lists: frozenset[str]
    known: frozenset[str]

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return sampled_schema(self, files, _SURVEY_RECORDS)

    def decode(self, record: bytes) -> Any:
        try:
            row = decode_example(record, self.lists, self.fields, strict=True)
        except UnexpectedList:
            raise
        except DataError as error:
            raise DataError(f"not a valid tf.train.Example ({error}); raw=True gives its bytes") from None
        if self.fields is None:
            return row
        for name in self.fields:
            if name not in row and name not in self.known:
                raise DataError(f'there is no feature "{name}"; {did_you_mean(name, self.known)}')
        return {name: row.get(name) for name in self.fields}


def _longest(files: Sequence[DataFile]) -> dict[str, int | None]:
    """Map each feature to the most values that it has in the first records of a few files.

    The count is `None` for a feature that held no list, not even an empty one, in any of them.
    """
    longest: dict[str, int | None] = {}
    chosen = evenly_spaced(files)
    for file in chosen:
        share = 1 if file is chosen[0] else len(chosen)
        for features in _first_features(file, _SURVEY_RECORDS // share, _SURVEY_BYTES // share):
            for name, values in features.items():
                longest[name] = (
                    longest.get(name) if values is None else max(len(values), longest.get(name) or 0)
                )
    return longest


def _first_features(file: DataFile, records: int, size: int) -> Iterator[dict[str, Any]]:
    # A bad record is reported when it is read in its turn.
    with contextlib.suppress(DataError), file.open() as stream:
        for count, (record, offset) in enumerate(_TFRecordFormat().records(stream, Cursor()), 1):
            with contextlib.suppress(DataError):
                if not isinstance(record, DataError):
                    yield read_features(record)[0]
            if count == records or offset > size or file.pipe:
                break
