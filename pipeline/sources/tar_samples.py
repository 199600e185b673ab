"""Which members of a tar archive make one WebDataset sample, and when their names leave that in doubt."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator

from pipeline.errors import DataError, StageError
from pipeline.formats.tar import TarMember, TarReader
from pipeline.sources.reading.compression import COMPRESSION_SUFFIXES
from pipeline.sources.reading.streams import ByteStream, DataFile

_SURVEY_BYTES = 4 << 20
_SURVEY_SAMPLES = 100_000
_REMEMBERED_SAMPLES = 1_000_000
_LABELS = frozenset({"cls", "cls2", "class", "txt", "text", "transcript", "json", "jsn", "xml"})
_IMAGES = frozenset({"jpg", "jpeg", "png", "webp"})
_ABOUT = re.compile(r"(README|LICEN[CS]E)\.(md|txt|rst)")
_COMPARED_SAMPLES = 10_000

Sample = tuple[str, frozenset[str]]
"""A sample's key and fields."""


def sample_members(
    reader: TarReader, last_dot: bool, keeps_notes: bool = False
) -> Iterator[tuple[str, str, TarMember]]:
    """The members that belong to samples, each after its sample's key and its field."""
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
    # Reading meets a fault again, in its place among the records.
    with contextlib.suppress(DataError):
        members = sample_members(TarReader(stream, skip=stream.skip), last_dot)
        for key, group in itertools.groupby(members, lambda member: member[0]):
            yield key, frozenset(field for _, field, _ in group)


class _Order:
    """Refuses an archive in which the members of one sample lie apart."""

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
class Review:
    """Refuses samples that may have been grouped wrongly. A sample like those of the survey costs nothing.

    `usual` are the fields of most samples, and `parts` the words between two dots, such as `left` in
    `7.left.png`, that several samples share. Without `parts`, the user has said what the dots mean.
    """

    last_dot: bool
    parts: frozenset[str] | None
    usual: frozenset[str] = frozenset()
    _orders: dict[str, _Order | None] = dataclasses.field(default_factory=dict)
    _halves: dict[tuple[str, bool], tuple[str, str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def survey(cls, file: DataFile, key_ends: str | None) -> Review:
        """Looks at the start of the first archive."""
        review = cls(key_ends == "last_dot", None if key_ends else frozenset())
        if file.pipe:
            return review
        order, kinds = _Order(file), collections.Counter[frozenset[str]]()
        with contextlib.suppress(DataError), file.open(container="tar") as stream:
            # Lone members may be the first of several runs, one for each suffix.
            cheap = stream.plain and file.filesystem is None
            farthest = (file.size or 0) if cheap else 8 * _SURVEY_BYTES
            for count, (key, fields) in enumerate(_samples(stream, review.last_dot), 1):
                order.add(key, fields)
                review._compare(file, key, fields)
                kinds[fields] += 1
                limit = farthest if len(fields) == 1 else _SURVEY_BYTES
                if count >= _SURVEY_SAMPLES or (count > 2 and stream.tell() > limit):
                    break
        if review.parts is not None:
            counts = collections.Counter[str]()
            for fields, count in kinds.items():
                counts.update(dict.fromkeys(_by_part(fields), count))
            review.parts = frozenset(p for p, count in counts.items() if count > 1 and not p[:1].isdigit())
        usual = max(kinds, key=lambda fields: (kinds[fields], len(fields)), default=frozenset())
        review.usual = frozenset() if review._doubtful(usual) else usual
        return review

    def check(self, file: DataFile, key: str, fields: Collection[str]) -> None:
        """For a sample whose fields are not the `usual` ones."""
        if field := self._doubtful(fields):
            raise StageError(
                f'in {file.name}, the name "{key}.{field}" has several dots, so its sample may be "{key}" or '
                f'"{key}.{field.rpartition(".")[0]}"; set key_ends="first_dot" or key_ends="last_dot"'
            )
        self._compare(file, key, fields)
        if file.pipe:
            order = self._orders[file.path] = self._orders.get(file.path) or _Order(file)
            order.add(key, frozenset(fields))
        elif file.path not in self._orders and not (self.usual and self.usual.issubset(fields)):
            order = _Order(file)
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
        """A field whose start may belong to the key: it has members of its own, or it numbers lone files."""
        if self.parts is None:
            return None
        groups = _by_part(fields)
        for part, members in groups.items():
            numbers_files = "" not in groups and any(map(str.isdigit, part))
            if part and part not in self.parts and (len(members) > 1 or numbers_files):
                return min(members)
        return None


def _by_part(fields: Iterable[str]) -> dict[str, list[str]]:
    """The fields by what comes before their suffix. A compression's suffix goes with the one before it."""
    groups: dict[str, list[str]] = {}
    for field in fields:
        stem, suffix = os.path.splitext(field)
        groups.setdefault((stem if suffix in COMPRESSION_SUFFIXES else field).rpartition(".")[0], []).append(
            field
        )
    return groups
