"""The WebDataset source."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.definition.context import Context
from pipeline.errors import DataError, describe_exception, did_you_mean
from pipeline.formats.msgpack_records import unpack_record
from pipeline.formats.tar import BLOCK, TarReader
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.reading.format import Cursor, Format, RecordFormat
from pipeline.sources.reading.streams import DataFile, Stream

KEY_FIELD = "__key__"
MAX_SAMPLE = 2 << 30
MAX_FIELDS = 1 << 16
_SURVEY_BYTES = 1 << 20


@register
class WebDataset(FileSource, kind="webdataset"):
    """Read tar files in which neighbouring members with the same name up to the first dot are one item.

    The rest of a member's name is its field, and `__key__` the shared part. With `decode`, labels, text,
    JSON, msgpack and .npy become values; everything else, images included, stays bytes.
    `fields` keeps only some fields.
    """

    suffixes = (".tar", ".tgz")
    _: KW_ONLY
    fields: Sequence[str] | None = None
    decode: bool = True

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        samples = _Samples(self.fields, self.decode)
        if self.fields is None and not files[0].pipe and (key := _stray(samples, files[0])):
            context.warn(
                f'{files[0].name}: the members of sample "{key}" do not seem to be next to each other, so '
                "items lack fields; pack with tar --sort=name, or set fields="
            )
        return samples


def _stray(samples: _Samples, file: DataFile) -> str | None:
    """An early sample that comes twice, or is a label alone while another is content alone."""
    records: Any = []
    # Reading meets a fault again, in its place among the records.
    with (
        contextlib.suppress(DataError),
        contextlib.closing(samples.read(file, Cursor(), _SURVEY_BYTES)) as pieces,
    ):
        records = next((piece.data for piece in pieces), [])
    keys = collections.Counter(record[KEY_FIELD] for record in records)
    labels, unlabelled = [], False
    for record in records:
        decoded = [field.rpartition(".")[2] in _DECODERS for field in record.keys() - {KEY_FIELD}]
        labels += [record[KEY_FIELD]] if all(decoded) else []
        unlabelled |= not any(decoded)
    strays: list[str] = [key for key, count in keys.items() if count > 1] + (labels if unlabelled else [])
    return next(iter(strays), None)


@dataclasses.dataclass
class _Samples(RecordFormat):
    fields: Sequence[str] | None
    decoding: bool

    def records(self, stream: Stream, start: Cursor) -> Iterator[tuple[Any, int]]:
        reader = TarReader(stream, start.offset)
        sample: dict[str, Any] = {}
        problem, size = "", 0
        for member in reader:
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            # Folders, hidden files, files without a suffix and archives' own notes belong to no sample.
            if member.kind == b"5" or not stem or not field or _is_note(member.name):
                continue
            key, field = folder + slash + stem, field.lower()
            if key != sample.get(KEY_FIELD):
                if sample:
                    yield self._checked(sample, problem), member.start
                sample, problem, size = {KEY_FIELD: key}, "", 0
            wanted = self.fields is None or field in self.fields
            size += member.size * wanted
            if wanted and member.kind not in b"0\x007":
                problem = (
                    f"{member.name} is a link or a special file; pack with tar's -h and --hard-dereference"
                )
            elif field in sample:
                problem = f"{member.name} is in the archive twice"
            elif size > MAX_SAMPLE or len(sample) > MAX_FIELDS:
                problem = (
                    f'sample "{key}" is over the limit of {MAX_SAMPLE:,} bytes or {MAX_FIELDS:,} members'
                )
            else:
                sample[field] = reader.body(member.size) if wanted else None
        if sample:
            # A reader that starts here must still find an end mark.
            yield self._checked(sample, problem), (reader.offset // BLOCK - 1) * BLOCK

    def _checked(self, sample: dict[str, Any], problem: str) -> Any:
        if problem:
            return DataError(problem)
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
                # NumPy's parser of headers raises many kinds.
                except Exception as error:
                    raise DataError(
                        f"{record.get(KEY_FIELD, '*')}.{field} cannot be decoded "
                        f"({describe_exception(error):.200}); decode=False gives its bytes"
                    ) from None
        return item


def _is_note(path: str) -> bool:
    top = path.removeprefix("./").partition("/")[0]
    return top == "__MACOSX" or (top.startswith("__") and top.endswith("__"))


def _array(data: bytes) -> Any:
    npy, file = np.lib.format, io.BytesIO(data)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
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
