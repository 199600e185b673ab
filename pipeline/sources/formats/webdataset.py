"""The `webdataset` source groups a tar file's members into samples, and refuses ambiguous groups."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np

from pipeline.definition.context import Context
from pipeline.errors import DataError, StageError, describe_exception, did_you_mean
from pipeline.formats.msgpack_records import unpack_record
from pipeline.formats.npy import read_header
from pipeline.formats.tar import BLOCK, TarMember, TarReader
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.filesystem.data_file import ByteStream, DataFile
from pipeline.sources.filesystem.names import COMPRESSION_SUFFIXES
from pipeline.sources.reading.format import Cursor, Format, RecordFormat

KEY_FIELD = "__key__"
MAX_SAMPLE = 2 << 30
MAX_FIELDS = 1 << 16
_MOST_HELD = 64 << 20

_SURVEY_BYTES = 4 << 20
_SURVEY_SAMPLES = 100_000
_REMEMBERED_SAMPLES = 1_000_000
_LABELS = frozenset({"cls", "cls2", "class", "txt", "text", "transcript", "json", "jsn", "xml"})
_IMAGES = frozenset({"jpg", "jpeg", "png", "webp"})
_ABOUT = re.compile(r"(README|LICEN[CS]E)\.(md|txt|rst)")
_COMPARED_SAMPLES = 10_000

Sample = tuple[str, frozenset[str]]
"""A sample's key and fields."""


@register
class WebDatasetSource(FileSource, kind="webdataset"):
    """Read tar files in which neighbouring members with the same name, up to its first dot, are one item.

    `cats/7.jpg` and `cats/7.cls` give `{"__key__": "cats/7", "jpg": b"...", "cls": 3}`.

    Args:
        fields: The fields to keep. By default, all, and `__key__`. A sample that lacks one is a bad record.
        decode: Whether labels, text, JSON, msgpack and .npy members become values. Everything else, images
            included, stays bytes.
        key_ends: `"first_dot"` or `"last_dot"`: where the shared part of a name ends. Names such as
            `22.05.png` are refused until this or `fields` is set.

    Example:
        Pipeline(sources.webdataset("shards/train-{000..127}.tar", fields=["jpg", "cls"]), shuffle=True)
    """

    suffixes = (".tar", ".tgz")
    _: KW_ONLY
    fields: Sequence[str] | None = None
    decode: bool = True
    key_ends: Literal["first_dot", "last_dot"] | None = None

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        # With `fields` no check is needed, because a sample that was grouped wrongly lacks one of them.
        # A run that began with stored format 1 must keep the samples that it had.
        began_with_1 = context.order_version == 1
        grouping = (
            None if self.fields is not None or began_with_1 else GroupingCheck.survey(files[0], self.key_ends)
        )
        return _WebDatasetFormat(
            self.fields, self.decode, self.key_ends == "last_dot", began_with_1, grouping
        )


@dataclasses.dataclass
class _WebDatasetFormat(RecordFormat):
    container = "tar"
    fields: Sequence[str] | None
    decoding: bool
    last_dot: bool
    keeps_notes: bool
    grouping: GroupingCheck | None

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
        if self.grouping and (fields := sample.keys() - {KEY_FIELD}) != self.grouping.usual:
            self.grouping.check(stream.stored.file, sample[KEY_FIELD], fields)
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


def sample_members(
    reader: TarReader, last_dot: bool, keeps_notes: bool = False
) -> Iterator[tuple[str, str, TarMember]]:
    """Yield the sample's key, the field's name and the member, for each member that belongs to a sample."""
    for member in reader:
        folder, slash, name = member.name.rpartition("/")
        if _ABOUT.fullmatch(name) and not keeps_notes:
            continue
        stem, _, field = name.rpartition(".") if last_dot else name.partition(".")
        # Folders, hidden files, files without a suffix and archives' own notes belong to no sample.
        if member.kind != b"5" and stem and field and name[0] != "." and not _is_note(member.name):
            yield folder + slash + stem, field.lower(), member


def _is_note(path: str) -> bool:
    top = path.removeprefix("./").partition("/")[0]
    return top == "__MACOSX" or (top.startswith("__") and top.endswith("__"))


def _samples(stream: ByteStream, last_dot: bool) -> Iterator[Sample]:
    # The reader will meet the same failure, and report it in order.
    with contextlib.suppress(DataError):
        members = sample_members(TarReader(stream, skip=stream.skip), last_dot)
        for key, group in itertools.groupby(members, lambda member: member[0]):
            yield key, frozenset(field for _, field, _ in group)


class _AdjacencyCheck:
    """Refuses an archive in which the members of one sample are not next to each other."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._fields: dict[str, frozenset[str]] = {}
        self._lone: dict[str, Sample] = {}
        self._first_lone: dict[bool, Sample] = {}
        self._all_lone = True

    def add(self, key: str, fields: frozenset[str]) -> None:
        if len(self._fields) >= _REMEMBERED_SAMPLES:
            self._fields.clear()
            self._lone.clear()
        if fields.isdisjoint(earlier := self._fields.setdefault(key, fields)):
            raise self._apart(
                (key, earlier), (key, fields), "not next to each other; pack with tar --sort=name"
            )
        if len(fields) == 1:
            other = self._lone.setdefault(key.rpartition("/")[2], (key, fields))
            if (other[1] <= _LABELS) != (fields <= _LABELS):
                raise self._apart(other, (key, fields), "in different folders; pack them side by side")
        self._all_lone &= len(fields) == 1
        if self._all_lone and ((is_class := fields == {"cls"}) or fields <= _IMAGES):
            self._first_lone.setdefault(is_class, (key, fields))
            if other_kind := self._first_lone.get(not is_class):
                raise self._apart(
                    other_kind, (key, fields), "named differently; give a label its image's name"
                )

    def _apart(self, first: Sample, second: Sample, how: str) -> StageError:
        names = " and ".join(f'"{key}.{min(fields)}"' for key, fields in (first, second))
        return StageError(
            f"in {self._file.name}, {names} would be two items, because they are {how}, or name the members "
            "that every item has in fields="
        )


@dataclasses.dataclass
class GroupingCheck:
    """Refuses samples whose members may have been grouped wrongly.

    `usual` are the fields of most samples, and a sample that has just those is not checked. `parts` are the
    words between two dots that several samples share, such as `left` in `7.left.png`. It is `None` if
    `key_ends` has settled what the dots mean.
    """

    last_dot: bool
    parts: frozenset[str] | None
    usual: frozenset[str] = frozenset()
    _orders: dict[str, _AdjacencyCheck | None] = dataclasses.field(default_factory=dict)
    _halves: dict[tuple[str, bool], tuple[str, str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def survey(cls, file: DataFile, key_ends: str | None) -> GroupingCheck:
        """Learn the usual fields from the start of `file`, and check the samples there."""
        grouping = cls(key_ends == "last_dot", None if key_ends else frozenset())
        if file.pipe:
            return grouping
        order, kinds = _AdjacencyCheck(file), collections.Counter[frozenset[str]]()
        with contextlib.suppress(DataError), file.open(container="tar") as stream:
            # If samples have one member each, the archive may be sorted by suffix, so look further.
            cheap = stream.plain and file.filesystem is None
            farthest = (file.size or 0) if cheap else 8 * _SURVEY_BYTES
            for count, (key, fields) in enumerate(_samples(stream, grouping.last_dot), 1):
                order.add(key, fields)
                grouping._compare(file, key, fields)
                kinds[fields] += 1
                limit = farthest if len(fields) == 1 else _SURVEY_BYTES
                if count >= _SURVEY_SAMPLES or (count > 2 and stream.tell() > limit):
                    break
        if grouping.parts is not None:
            counts = collections.Counter[str]()
            for fields, count in kinds.items():
                counts.update(dict.fromkeys(_by_part(fields), count))
            grouping.parts = frozenset(p for p, count in counts.items() if count > 1 and not p[:1].isdigit())
        usual = max(kinds, key=lambda fields: (kinds[fields], len(fields)), default=frozenset())
        grouping.usual = frozenset() if grouping._doubtful(usual) else usual
        return grouping

    def check(self, file: DataFile, key: str, fields: Collection[str]) -> None:
        """Check a sample whose fields are not the `usual` ones. Raises `StageError`."""
        if field := self._doubtful(fields):
            raise StageError(
                f'in {file.name}, the name "{key}.{field}" has several dots, so its sample may be "{key}" or '
                f'"{key}.{field.rpartition(".")[0]}"; set key_ends="first_dot" or key_ends="last_dot"'
            )
        self._compare(file, key, fields)
        if file.pipe:
            order = self._orders[file.path] = self._orders.get(file.path) or _AdjacencyCheck(file)
            order.add(key, frozenset(fields))
        elif file.path not in self._orders and not (self.usual and self.usual.issubset(fields)):
            order = _AdjacencyCheck(file)
            with contextlib.suppress(DataError), file.open(container="tar") as stream:
                for sample in _samples(stream, self.last_dot):
                    order.add(*sample)
            self._orders[file.path] = None

    def _compare(self, file: DataFile, key: str, fields: Collection[str]) -> None:
        """Refuses a sample whose labels are in one archive, and whose data is in another."""
        labels = _LABELS.issuperset(fields)
        if labels or _LABELS.isdisjoint(fields):
            if (other := self._halves.get((key, not labels))) and other[0] != file.name:
                raise StageError(
                    f'"{key}.{other[1]}" in {other[0]} and "{key}.{min(fields)}" in {file.name} would be two '
                    "items; pack a sample's members into one archive, or read the archives apart"
                )
            if len(self._halves) < _COMPARED_SAMPLES:
                self._halves[key, labels] = file.name, min(fields)

    def _doubtful(self, fields: Collection[str]) -> str | None:
        """Return a field whose start may belong to the key, as `05` may in `22.05.png`, or `None`."""
        if self.parts is None:
            return None
        groups = _by_part(fields)
        for part, members in groups.items():
            numbers_files = "" not in groups and any(map(str.isdigit, part))
            if part and part not in self.parts and (len(members) > 1 or numbers_files):
                return min(members)
        return None


def _by_part(fields: Iterable[str]) -> dict[str, list[str]]:
    """Group the fields by the text before their suffix. An ending such as `.json.gz` counts as one suffix."""
    groups: dict[str, list[str]] = {}
    for field in fields:
        stem, suffix = os.path.splitext(field)
        groups.setdefault((stem if suffix in COMPRESSION_SUFFIXES else field).rpartition(".")[0], []).append(
            field
        )
    return groups
