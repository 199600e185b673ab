"""Opens Parquet or Arrow files as one table, with fields from partition folders and one joined schema."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import itertools
import re
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data import exact, trees
from pipeline.data.borrowed import BorrowedColumns
from pipeline.data.columns import Columns
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.requests import retrying
from pipeline.sources.formats.arrow.arrays import dtype_of, is_list, is_number, plain_type, to_numpy
from pipeline.sources.formats.sampling import look_into
from pipeline.sources.formats.tables import (
    MAX_COLUMNS,
    Fields,
    NoSuchColumn,
    TableSource,
    WeightedColumns,
    assemble,
    needed,
    refuse_stacking,
)
from pipeline.sources.reading.format import NeedsOption

BLOCK_BYTES = 64 << 20
"""The most that a piece may take once it is decoded, unless it is one row."""

_STEP = 1 << 18
# Arrow reports some failures to allocate as errors of the file.
_NO_MEMORY = re.compile(
    r"bad_alloc|alloc of size|allocation error|cannot allocate|out of memory|launch worker", re.IGNORECASE
)

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})")

_types = pa.types
_COLUMN_BYTES = 4096
_UNITS = ("s", "ms", "us", "ns")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")

Plan = dict[str, str | list[str]]


class DamagedArrowFile(DataError):
    """Arrow cannot decode what a file holds."""


@contextlib.contextmanager
def decoding(prefix: str = "") -> Iterator[None]:
    """Turn Arrow's errors into a `DamagedArrowFile` that starts with `prefix`, except for lack of memory."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        cause = f"{str(error).strip():.500}"
        if _NO_MEMORY.search(cause):
            raise MemoryError(cause) from error
        raise DamagedArrowFile(prefix + cause) from error


def open_seekable(file: DataFile) -> Any:
    """Open a file's content for random access, in memory if it must be unpacked. Close it when done."""
    with file.open() as stream:
        if not stream.plain:
            buffer = pa.BufferOutputStream()
            while data := stream.read1(_STEP):
                buffer.write(data)
            return pa.BufferReader(buffer.getvalue())
    if file.filesystem is None:
        return retrying(lambda: pa.OSFile(file.path), file.retries)
    return file.open_stored()


class Partitions(NamedTuple):
    """The fields that folders named `NAME=VALUE` give to the files below them.

    `kinds` has each field's Arrow type, and `nulls` are the fields that some file has no value of.
    """

    kinds: dict[str, Any]
    nulls: frozenset[str]

    @classmethod
    def of(cls, files: Sequence[DataFile], given: object, as_text: Collection[str]) -> Partitions:
        """Find the fields in the files' paths, except for folders that the path `given` names in full.

        The fields in `as_text` are text even if all their values look like numbers.
        """
        found = [dict(pairs) for pairs in {tuple(_folders(file).items()): None for file in files}]
        kinds = {}
        for name in {name: None for values in found for name in values}:
            if not (
                isinstance(given, str) and re.search(f"{re.escape(name)}=[^*?[{{/]*(/|$)", _spelled(given))
            ):
                texts = (text for values in found if (text := values.get(name)) is not None)
                kinds[name] = (
                    pa.int64() if name not in as_text and all(map(_NUMBER.fullmatch, texts)) else pa.string()
                )
        return cls(kinds, frozenset(name for name in kinds for values in found if values.get(name) is None))

    def values(self, file: DataFile) -> dict[str, str | int]:
        return {
            name: int(text) if self.kinds[name] == pa.int64() else text
            for name, text in _folders(file).items()
            if name in self.kinds and text is not None
        }


def _spelled(path: str) -> str:
    return urllib.parse.unquote(path) if path.startswith(("http://", "https://")) else path


def _folders(file: DataFile) -> dict[str, str | None]:
    folders = list(itertools.takewhile(lambda folder: "=" in folder, _spelled(file.name).split("/")[-2::-1]))
    pairs = [map(urllib.parse.unquote, folder.split("=", 1)) for folder in reversed(folders)]
    return {name: None if value == _NO_VALUE else value for name, value in pairs}


class FileSchema(NamedTuple):
    """What is known of a file without reading all its rows.

    `nulls` are the dotted paths that are missing in some rows, and `empty` the columns without any value.
    `instants` are columns of timestamps that are in UTC, though their type names no zone.
    """

    name: str
    schema: Any
    nulls: Collection[str] = ()
    empty: Collection[str] = ()
    instants: Collection[str] = ()
    has_rows: bool = True


def too_many_columns(name: str) -> NeedsOption:
    return NeedsOption(
        f"{name} has more columns than the limit of {MAX_COLUMNS:,}; store many numbers as one list", "path"
    )


def may_need(source: TableSource) -> Callable[[str], bool]:
    """Return a function that says whether the options could select a column, going by its name alone."""
    if source.columns is None:
        return lambda _: True
    groups = (source.columns, *(source.stack or {}).values())
    names = {name for group in groups for name in ([group] if isinstance(group, str) else group)}
    patterns = list(filter(glob.has_magic, names))
    return lambda name: name in names or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@dataclasses.dataclass(frozen=True)
class JoinedTable:
    """The one schema of many files. Columns match by name, and each gets a type that holds all its values.

    `kinds` has the type of each column that is read, and `nulls` the dotted paths that are null somewhere.
    `unread` maps the path of each file whose schema could not be read to the reason.
    """

    fields: Fields
    plan: Plan
    kinds: dict[str, Any]
    nulls: frozenset[str]
    partitions: Partitions
    unread: dict[str, str]

    @classmethod
    def survey(
        cls,
        data_files: Sequence[DataFile],
        read_schema: Callable[[DataFile], FileSchema],
        source: TableSource,
        context: Context,
    ) -> JoinedTable:
        """Reads every file's schema. Raises `NeedsOption` if the options or the files' types do not fit."""
        fields = Fields(source.columns, source.stack)
        earlier = source.earlier_findings
        partitions = Partitions.of(data_files, source.path, earlier["text folders"] if earlier else ())
        constants = partitions.kinds
        nulls = set(partitions.nulls)
        unread: dict[str, str] = {}
        distinct: dict[Any, FileSchema] = {}
        if earlier:
            schema = pa.ipc.read_schema(pa.py_buffer(earlier["schema"]))
            distinct[None] = FileSchema("the earlier files", schema)
            nulls.update(earlier["nulls"])
        with contextlib.closing(look_into(data_files, read_schema, unread, context)) as headers:
            for header in headers:
                nulls.update(header.nulls)
                form = (
                    header.schema.remove_metadata().serialize().to_pybytes(),
                    tuple(header.empty),
                    header.has_rows,
                )
                distinct.setdefault(form, header._replace(nulls=()))
        if not distinct:
            return cls(fields, {}, {}, frozenset(), partitions, unread)
        files = list(distinct.values())
        names = dict.fromkeys(itertools.chain(*(file.schema.names for file in files), constants))
        if len(names) > MAX_COLUMNS:
            raise too_many_columns("the table that these files make")
        # Jobs often write files without rows. A column that such a file lacks does not become nullable.
        filled = [file for file in files if file.has_rows]
        plan = _plan(fields, names, filled, constants)
        kinds = _kinds(needed(plan), files, constants)
        for file in filled:
            nulls.update(_lacking({**constants, **_members(file.schema)}, kinds, ""))
        refuse_stacking(plan, [n for n, kind in kinds.items() if not is_number(kind) and kind != pa.null()])
        return cls(fields, plan, kinds, frozenset(nulls), partitions, unread)

    def findings(self) -> dict[str, Any] | None:
        """What `survey` needs to make one table of later files and these."""
        if not self.kinds:
            return None
        folders = self.partitions.kinds
        schema = pa.schema([(name, kind) for name, kind in self.kinds.items() if name not in folders])
        return {
            "schema": schema.serialize().to_pybytes(),
            "nulls": sorted(self.nulls),
            "text folders": [name for name, kind in folders.items() if kind == pa.string()],
        }

    def schema(self) -> Schema:
        single = {field: self.kinds[field] for field, source in self.plan.items() if isinstance(source, str)}
        return Schema.of_fields({name: self._schema(kind, name, False) for name, kind in single.items()})

    def _schema(self, kind: Any, path: str, nullable: bool) -> Schema:
        nullable = nullable or path in self.nulls
        if _types.is_struct(kind):
            members = _members(kind).items()
            return Schema.of_fields({n: self._schema(k, trees.extend(path, n), nullable) for n, k in members})
        return Schema(dtype_of(kind) if nullable and kind != pa.null() else None, getattr(kind, "tz", None))

    def piece_bytes(self) -> int:
        """The least size of a piece at which the fixed cost of each column no longer matters."""
        return min(_COLUMN_BYTES * len(self.kinds), BLOCK_BYTES)

    def stored(self, schema: Any) -> list[str]:
        """The columns to read from a file that has `schema`."""
        names = schema.names
        present = dict.fromkeys(names)
        if len(present) < len(names):
            for name in self.kinds:
                if len(schema.get_all_field_indices(name)) > 1:
                    raise DataError(f'several columns are named "{name}"; leave them out with columns=')
        return [name for name in self.kinds if name in present]

    def columns(self, batch: Any, constants: Mapping[str, Any]) -> Columns:
        """Convert a record batch to items. `constants` are the values of its file's partition fields."""
        leaves = self._leaves(batch, constants, views=True)
        ragged = any(leaves[name].dtype.hasobject for name in self._number_lists)
        return (BorrowedColumns if ragged else Columns)(assemble(self.plan, leaves, self.nulls), len(batch))

    def _leaves(self, batch: Any, constants: Mapping[str, Any], views: bool = False) -> dict[str, Any]:
        given = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name in self.kinds.keys() - given.keys():
            given[name] = pa.repeat(constants.get(name), len(batch))
        viewed = self._number_lists if views else ()
        return {name: to_numpy(given[name], kind, name in viewed) for name, kind in self.kinds.items()}

    @functools.cached_property
    def _number_lists(self) -> set[str]:
        return {name for name, kind in self.kinds.items() if is_list(kind) and is_number(kind.value_type)}

    def own_plan(self, schema: Any) -> Plan:
        """Return the plan that the options would give for one file read alone, with no column hidden."""
        try:
            return self.fields.plan(dict.fromkeys([*schema.names, *self.partitions.kinds]))
        except NoSuchColumn:
            return self.plan

    def weighted(self, batch: Any, constants: Mapping[str, Any], own_plan: Plan) -> Columns:
        """As `columns`, but the result reports the memory that the rows took in order version 1.

        That size decides where a shuffle's windows end, so a run that began with version 1 must keep it.
        """
        leaves = self._leaves(batch, constants)
        stored = leaves | dict(zip(batch.schema.names, map(_unjoined, batch.columns), strict=True))
        weight = Columns(assemble(own_plan, stored, self.nulls), len(batch))
        return WeightedColumns(assemble(self.plan, leaves, self.nulls), weight)


def _unjoined(column: Any) -> Any:
    """A column as order version 1 converted it: to Python's values where a struct or a list has nulls."""
    if _types.is_struct(column.type) and column.type.num_fields and not column.null_count:
        return {
            field.name: _unjoined(child) for field, child in zip(column.type, column.flatten(), strict=True)
        }
    nulls = _types.is_struct(column.type) or (is_list(column.type) and column.flatten().null_count)
    return exact.objects(column.to_pylist()) if nulls else to_numpy(column)


def _plan(
    fields: Fields, names: Collection[str], files: list[FileSchema], constants: Collection[str]
) -> Plan:
    """Map each field to its columns.

    Patterns in `stack` skip pandas' index, and an unnamed index is hidden.
    """
    unnamed = set(filter(_UNNAMED_INDEX.fullmatch, names))
    index = unnamed.union(*map(_pandas_index, files))
    plan = fields.plan(names, index)
    for file in files if len(files) > 1 else ():
        fields.check_file(plan, [*file.schema.names, *constants], index)
    groups = {field: source for field, source in plan.items() if isinstance(source, list)}
    return Fields(fields.columns, groups).plan(names, unnamed)


def _pandas_index(file: FileSchema) -> list[str]:
    try:
        return [name for name in file.schema.pandas_metadata["index_columns"] if isinstance(name, str)]
    except (TypeError, KeyError, ValueError):
        return []


def _members(kind: Any) -> dict[str, Any]:
    return {field.name: plain_type(field.type) for field in kind}


def _kinds(names: list[str], files: list[FileSchema], constants: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, dict[Any, FileSchema]] = {name: {} for name in names}
    for file in files:
        for name, kind in _members(file.schema).items():
            if name in found:
                found[name].setdefault((kind, name in file.empty), file)
    kinds = {}
    for name, types in found.items():
        # Writers give a column without values any type, such as float64 for one of text.
        telling = [(kind, file) for (kind, empty), file in types.items() if not empty]
        if not telling:
            kinds[name] = next(iter(types))[0] if types else constants[name]
            continue
        zoned = any(getattr(kind, "tz", None) for kind, _ in telling)
        kinds[name], first = pa.null(), telling[0]
        for kind, file in telling:
            if zoned and name in file.instants and _types.is_timestamp(kind) and kind.tz is None:
                kind = pa.timestamp(kind.unit, "UTC")
            if (joined := _joined(kinds[name], kind)) is None:
                raise NeedsOption(
                    f'column "{name}" is {first[0]} in {first[1].name} but {kind} in {file.name}, and no '
                    "type holds both; leave it out with columns, or read the files apart and convert it",
                    "columns",
                )
            kinds[name] = joined
    return kinds


def _joined(one: Any, other: Any) -> Any:
    """Return a type that holds the values of both plain types, or `None` if they are incompatible."""
    if one == other or _types.is_null(other):
        return one
    if _types.is_null(one):
        return other

    def both(test: Any) -> bool:
        return bool(test(one) and test(other))

    if both(is_number):
        return pa.from_numpy_dtype(exact.joined_dtype([dtype_of(one), dtype_of(other)]))
    if both(_types.is_struct):
        left, right, null = _members(one), _members(other), pa.null()
        members = {name: _joined(left.get(name, null), right.get(name, null)) for name in left | right}
        return None if any(kind is None for kind in members.values()) else pa.struct(members)
    if both(is_list):
        inner = _joined(one.value_type, other.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (one, other)}
        return None if inner is None else pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    if both(_types.is_duration):
        return pa.duration(max(one.unit, other.unit, key=_UNITS.index))
    if both(lambda kind: _types.is_timestamp(kind) or _types.is_date(kind)):
        zones = {getattr(kind, "tz", None) for kind in (one, other)}
        unit = max((getattr(kind, "unit", "ms") for kind in (one, other)), key=_UNITS.index)
        if len(zones) == 1:
            return pa.timestamp(unit, zones.pop())
        # A time without a zone names no definite instant, so it cannot be joined with one that has a zone.
        return None if None in zones else pa.timestamp(unit, "UTC")
    # These become Python's own objects, which have no width or unit.
    return one if both(_types.is_decimal) or both(_types.is_time) or both(_types.is_map) else None


def _lacking(own: Mapping[str, Any], kinds: Mapping[str, Any], path: str) -> Iterable[str]:
    """The dotted paths of `kinds` that a file with the types `own` has no values for."""
    for name, kind in kinds.items():
        mine = own.get(name, pa.null())
        if _types.is_null(mine):
            yield trees.extend(path, name)
        elif _types.is_struct(mine) and _types.is_struct(kind):
            yield from _lacking(_members(mine), _members(kind), trees.extend(path, name))
