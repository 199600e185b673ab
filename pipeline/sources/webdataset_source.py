"""The WebDataset source."""

from __future__ import annotations

import dataclasses
import io
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from pipeline.definition.context import Context
from pipeline.errors import DataError, describe_exception, did_you_mean
from pipeline.formats.msgpack_records import unpack_record
from pipeline.formats.npy import read_header
from pipeline.formats.tar import BLOCK, TarReader
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.reading.format import Cursor, Format, RecordFormat
from pipeline.sources.reading.streams import ByteStream, DataFile
from pipeline.sources.tar_samples import Review, sample_members

KEY_FIELD = "__key__"
MAX_SAMPLE = 2 << 30
MAX_FIELDS = 1 << 16
_MOST_HELD = 64 << 20


@register
class WebDatasetSource(FileSource, kind="webdataset"):
    """Read tar files in which neighbouring members with the same name up to the first dot are one item.

    The rest of a member's name is its field, and `__key__` the shared part. With `decode`, labels, text,
    JSON, msgpack and .npy become values; everything else, images included, stays bytes.
    `fields` keeps only some fields. `key_ends` is `"first_dot"` or `"last_dot"`, for names such as
    `22.05.png`, which are refused until it says where the shared part ends.
    """

    suffixes = (".tar", ".tgz")
    _: KW_ONLY
    fields: Sequence[str] | None = None
    decode: bool = True
    key_ends: Literal["first_dot", "last_dot"] | None = None

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        # With `fields`, a sample that was grouped wrongly lacks one. A stored run keeps its samples.
        began_with_1 = context.order_version == 1
        review = None if self.fields is not None or began_with_1 else Review.survey(files[0], self.key_ends)
        return _Samples(self.fields, self.decode, self.key_ends == "last_dot", began_with_1, review)


@dataclasses.dataclass
class _Samples(RecordFormat):
    container = "tar"
    fields: Sequence[str] | None
    decoding: bool
    last_dot: bool
    keeps_notes: bool
    review: Review | None

    def records(self, stream: ByteStream, start: Cursor) -> Iterator[tuple[Any, int]]:
        reader = TarReader(stream, start.offset, stream.skip if stream.rereads else None)
        sample: dict[str, Any] = {}
        # The places of a huge sample's members, which are read once it is known to be within the limit.
        later: dict[str, tuple[int, int]] = {}
        problem, size = "", 0
        for key, field, member in sample_members(reader, self.last_dot, self.keeps_notes):
            if key != sample.get(KEY_FIELD):
                if sample:
                    yield self._checked(sample, later, problem, stream), member.start
                sample, later, problem, size = {KEY_FIELD: key}, {}, "", 0
            wanted = self.fields is None or field in self.fields
            size += member.size * wanted
            if wanted and not member.is_file:
                problem = (
                    f"{member.name} is a link or a special file; pack with tar's -h and --hard-dereference"
                )
            elif field in sample:
                problem = f"{member.name} is in the archive twice"
            elif size > MAX_SAMPLE or len(sample) > MAX_FIELDS:
                problem = (
                    f'sample "{key}" is over the limit of {MAX_SAMPLE:,} bytes or {MAX_FIELDS:,} members'
                )
            elif size > _MOST_HELD and wanted and stream.rereads and member.regions is None:
                sample[field], later[field] = None, (reader.offset, member.size)
            else:
                sample[field] = reader.content(member) if wanted else None
                if member.regions is not None:
                    stream.holes += member.size * wanted
        if sample:
            # A reader that starts here must still find an end mark.
            yield self._checked(sample, later, problem, stream), (reader.offset // BLOCK - 1) * BLOCK

    def _checked(
        self, sample: dict[str, Any], later: dict[str, tuple[int, int]], problem: str, stream: ByteStream
    ) -> Any:
        if problem:
            return DataError(problem)
        for name, place in later.items():
            sample[name] = stream.reread(*place)
        if self.review and (fields := sample.keys() - {KEY_FIELD}) != self.review.usual:
            self.review.check(stream.stored.file, sample[KEY_FIELD], fields)
        for name in self.fields or ():
            if name not in sample:
                return DataError(
                    f'sample "{sample[KEY_FIELD]}" has no "{name}"; {did_you_mean(name, sample)}'
                )
        return sample if self.fields is None else {name: sample[name] for name in self.fields}

    def decode(self, record: dict[str, Any]) -> Any:
        item = dict(record)
        for field, data in record.items() if self.decoding else ():
            if decoder := _DECODERS.get(field.rpartition(".")[2]):
                try:
                    item[field] = decoder(data)
                except MemoryError:
                    raise
                except Exception as error:
                    raise DataError(
                        f"{record.get(KEY_FIELD, '*')}.{field} cannot be decoded "
                        f"({describe_exception(error):.200}); decode=False gives its bytes"
                    ) from None
        return item


def _array(data: bytes) -> Any:
    shape, fortran, dtype = read_header(file := io.BytesIO(data))
    if math.prod(shape) * dtype.itemsize != len(data) - file.tell():
        raise ValueError(f"it is not the size of a {dtype} array of shape {shape}")
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran else "C").copy()


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("txt", "text", "transcript"), lambda data: data.decode("utf-8-sig")),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("msgpack", "mp", "msg"), unpack_record),
    "npy": _array,
}
