"""The `numpy` source reads NumPy's .npy and .npz files."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.data import buffers, exact
from pipeline.data.chunk import Block
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import Index, Keys, RowKeys, as_array
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.errors import DataError
from pipeline.formats.npy import read_header
from pipeline.registry import register
from pipeline.sources.file_source import ChangeWatcher, FileReader, FileSource
from pipeline.sources.filesystem.data_file import DataFile, part_numbers
from pipeline.sources.filesystem.mapped_file import WIDE_BYTES, MappedFile
from pipeline.sources.filesystem.names import suffix_of
from pipeline.sources.formats.sampling import look_into
from pipeline.sources.formats.tables import WeightedColumns, matching
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.reading.format import Cursor, Format, NeedsOption, Piece
from pipeline.sources.reading.pool import PoolKeys

# Each mapped file holds a descriptor, and a process may have only so many.
_MAPPED_FILES = 128
_COMPARED_FILES = 8
_MAGIC = b"\x93NUMPY"
_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)

Form = dict[str, np.dtype[Any]]
"""The dtype of each field of a file's rows, with the field's shape."""


@register
class NumpySource(FileSource, kind="numpy"):
    """Read NumPy's .npy and .npz files, giving a dict for each row of their arrays.

    The first axis counts the items. The arrays of an .npz file, and the fields of a structured array, keep
    their own names. Up to 128 uncompressed local files are shuffled in full at any size. Nothing is
    unpickled, so arrays of Python objects are refused.

    Args:
        field: The name that a row of a plain .npy file gets in an item.
        columns: The arrays of an .npz file, or the fields of a structured array, to read, as names or
            patterns. By default, all.

    Example:
        Pipeline(sources.numpy("mnist.npz", columns=["x_train", "y_train"]), shuffle=True).batch(128)
    """

    suffixes = (".npy", ".npz")
    _: KW_ONLY
    field: str = "data"
    columns: str | Sequence[str] | None = None

    def format(self, files: Sequence[DataFile], context: Context) -> _NumpyFormat:
        if files[0].pipe:
            raise self.refuse(f"arrays are read from files, not from {files[0].name}", "path")
        format, names = _NumpyFormat(self.field, self.columns), dict[str, None]()
        # Named arrays are joined by name, so each file that may have some is looked at.
        surveyed = [files[0], *(file for file in files[1:] if self.columns or suffix_of(file.name) == ".npz")]
        forms: dict[Any, tuple[str, Form]] = {}
        found = look_into(surveyed, lambda file: (file.name, format.form(file, names)), {}, context)
        with contextlib.closing(found):
            for name, form in found:
                forms.setdefault(frozenset(form.items()), (name, form))
        if forms and self.columns is not None:
            matching(self.columns, names, "columns")
        joined = JoinedArrays.of(dict(forms.values())) if len(forms) > 1 else None
        if len(surveyed) < len(files) <= _COMPARED_FILES and context.order_version != 1:
            self._refuse_unlike(format, files, context)
        return dataclasses.replace(format, joined=joined)

    def _refuse_unlike(self, format: _NumpyFormat, files: Sequence[DataFile], context: Context) -> None:
        """Refuse files such as `x.npy` and `y.npy`, which hold further fields, not further items."""
        forms = look_into(files, lambda file: (file.name, format.form(file, {})), {}, context)
        axes = {form[self.field].ndim: name for name, form in forms if self.field in form}
        if len(axes) > 1:
            (one, name), (other, other_name), *_ = axes.items()
            raise self.refuse(
                f"{name} has {one + 1} axes but {other_name} has {other + 1}, so their rows are not of one "
                "kind; to pair them, zip a source for each, or save them in one .npz file",
                "path",
            )

    def reader(self, files: Sequence[DataFile], context: Context) -> Reader:
        if context.shuffle and len(files) <= _MAPPED_FILES:
            format = cast(_NumpyFormat, self.checked_format(files, context))
            found = [] if format.joined else files
            tables = context.shared("tables", lambda: list(filter(None, map(format.table, found))))
            forms = [table.form() for table in tables]
            if forms and forms.count(forms[0]) == len(files):
                return _ShuffledReader(self, context, tables)
        return FileReader(self, files, context)


class _StoredArray(NamedTuple):
    """An array in a file.

    Its values come next in `stream`, and `offset` is their position if uncompressed.
    """

    stream: Any
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int | None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.row_bytes

    @property
    def is_wide(self) -> bool:
        """Whether each row is one long run of bytes, which holds one field."""
        return self.row_bytes >= WIDE_BYTES and not self.fortran and self.dtype.names is None

    def starts(self, index: Index) -> np.ndarray[Any, Any]:
        """Where the rows at `index` are in the file, unless it is in Fortran's order."""
        return np.asarray((self.offset or 0) + as_array(index) * self.row_bytes)

    def over(self, buffer: Any, rows: int) -> np.ndarray[Any, Any]:
        return np.ndarray((rows, *self.shape[1:]), self.dtype, buffer, order="F" if self.fortran else "C")

    def gather(self, file: MappedFile, index: Index) -> np.ndarray[Any, Any]:
        """The rows at `index`. In Fortran's order, each column is stored whole, one after another."""
        first, width = self.offset or 0, self.dtype.itemsize
        if not self.fortran:
            return self.over(file.gather(self.starts(index), self.row_bytes), len(index))
        columns = first + np.arange(math.prod(self.shape[1:]))[:, None] * (self.shape[0] * width)
        if isinstance(index, range):
            return self.over(file.gather(columns + index.start * width, len(index) * width), len(index))
        return self.over(file.gather(columns + index * width, width), len(index))

    def blocks(self, first: int, step: int) -> Iterator[np.ndarray[Any, Any]]:
        if self.fortran:
            array = self.over(self._read(self.nbytes), self.shape[0])
            yield from (array[at : at + step] for at in range(first, len(array), step))
            return
        if self.offset is not None and isinstance(self.stream, io.IOBase):
            self.stream.seek(first * self.row_bytes, os.SEEK_CUR)
        else:
            for at in range(0, first, step):
                self._read(min(step, first - at) * self.row_bytes)
        for at in range(first, self.shape[0], step):
            count = min(step, self.shape[0] - at)
            yield np.ndarray((count, *self.shape[1:]), self.dtype, self._read(count * self.row_bytes))
        _check_end(self.stream)

    def _read(self, size: int) -> bytes:
        data: bytes = self.stream.read(size)
        if len(data) < size:
            raise EOFError(f"the array of shape {self.shape} is cut short")
        return data


def _member(stream: Any, name: str, offset: int | None, size: int | None) -> _StoredArray:
    try:
        shape, fortran, dtype = read_header(stream)
    except ValueError as error:
        raise DataError(f'"{name}" cannot be read: {error}') from error
    start = stream.tell()
    end = start + math.prod(shape) * dtype.itemsize
    if size is not None and end > size:
        raise EOFError(f"the array of shape {shape} is cut short at {size:,} bytes")
    if size is not None and end < size and offset == 0:
        stream.seek(end)
        _check_end(stream)
        stream.seek(start)
    return _StoredArray(stream, shape, fortran, dtype, None if offset is None else offset + start)


def _entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """An .npz file's arrays by name, without the folders and macOS metadata that zipping by hand adds."""
    files = (entry for entry in archive.infolist() if not entry.is_dir())
    return {e.filename.removesuffix(".npy"): e for e in files if not e.filename.startswith("__MACOSX/")}


def _check_end(stream: Any) -> None:
    if stream.read(len(_MAGIC)) == _MAGIC:
        raise DataError(
            "another array follows the first, as when np.save is called again on an open file; "
            "save each array to a file of its own"
        )


def _is_native(array: np.ndarray[Any, Any]) -> bool:
    """Whether `_native` would do no more than copy `array`."""
    dtype = array.dtype
    return dtype.kind not in "US" and dtype.names is None and dtype.isnative and array.flags.c_contiguous


def _native(array: np.ndarray[Any, Any]) -> Any:
    """Return a writable copy of `array` in native byte order, with text and bytes as Python objects."""
    if array.dtype.names:
        return {name: _native(array[name]) for name in array.dtype.names}
    return array.astype(object if array.dtype.kind in "US" else array.dtype.newbyteorder("="), order="C")


@dataclasses.dataclass(frozen=True)
class _NumpyFormat(Format):
    indexed = True
    container = "zip"
    field: str
    columns: str | Sequence[str] | None
    joined: JoinedArrays | None = None

    def form(self, file: DataFile, names: dict[str, None]) -> Form:
        """The dtype and shape of each field read from `file`. Adds all its arrays' names to `names`."""
        with self.members(file, names) as members:
            empty = self.fields({name: member.over(b"", 0) for name, member in members.items()})
        kept = {name: empty[name] for name in self._chosen(list(empty))}
        return {
            name: np.dtype((object if a.dtype.kind in "US" else a.dtype.newbyteorder("="), a.shape[1:]))
            for name, a in kept.items()
        }

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return Schema() if self.joined is None else self.joined.schema()

    @contextlib.contextmanager
    def members(
        self, file: DataFile, names: dict[str, None] | None = None
    ) -> Iterator[dict[str, _StoredArray]]:
        """Open the file's arrays, which must be equally long, by name.

        An .npy file's one array is named "".
        """
        with contextlib.ExitStack() as cleanup:
            try:
                with file.open(container="zip") as stream:
                    magic, plain = stream.read(6), stream.plain
                stored: Any = cleanup.enter_context(
                    file.open_stored() if plain else file.open(container="zip")
                )
                if magic.startswith(b"PK") and plain:
                    archive = cleanup.enter_context(zipfile.ZipFile(stored))
                    own = list(_entries(archive))
                    members = self._archive(archive, stored, cleanup)
                elif magic == _MAGIC:
                    members = {"": _member(stored, file.name, *((0, file.size) if plain else (None, None)))}
                    own = list(members[""].dtype.names or [self.field])
                else:
                    raise DataError("this is not an .npy or .npz file")
                if names is not None:
                    names.update(dict.fromkeys(own))
                lengths = {name or self.field: member.shape[:1] for name, member in members.items()}
                if len(set(lengths.values())) != 1 or () in lengths.values():
                    shapes = ", ".join(
                        f"{name or self.field} is {member.shape}" for name, member in members.items()
                    )
                    raise DataError(
                        f"the arrays need the same first axis, but {shapes or 'there are none'}; "
                        "pick some with columns="
                    )
                yield members
            except _DAMAGE as error:
                raise DataError(f"the file cannot be read as NumPy data: {error}") from error

    def _chosen(self, names: Sequence[str]) -> Sequence[str]:
        if self.columns is None:
            return names
        patterns = [self.columns] if isinstance(self.columns, str) else self.columns
        present = [pattern for pattern in patterns if pattern in names or fnmatch.filter(names, pattern)]
        return matching(present, names, "columns")

    def _archive(
        self, archive: zipfile.ZipFile, stored: Any, cleanup: contextlib.ExitStack
    ) -> dict[str, _StoredArray]:
        entries, members = _entries(archive), {}
        # A file that lacks all the chosen arrays still has rows, so open its first array to count them.
        for name in self._chosen(list(entries)) or list(entries)[:1]:
            entry, offset = entries[name], None
            if entry.compress_type == zipfile.ZIP_STORED:
                stored.seek(entry.header_offset + 26)
                offset = entry.header_offset + 30 + sum(struct.unpack("<HH", stored.read(4)))
            members[name] = _member(cleanup.enter_context(archive.open(entry)), name, offset, entry.file_size)
        return members

    def fields(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        if "" not in arrays:
            return dict(arrays)
        array = arrays[""]
        return (
            {name: array[name] for name in self._chosen(array.dtype.names) or array.dtype.names[:1]}
            if array.dtype.names
            else {self.field: array}
        )

    def table(self, file: DataFile) -> _NpyRows | None:
        """The file's rows for random access, or `None` unless it is local and uncompressed."""
        if file.filesystem is None:
            with contextlib.suppress(DataError), self.members(file) as members:
                if all(member.offset is not None for member in members.values()):
                    return _NpyRows(self, file, members)
        return None

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        with self.members(file) as members:
            step, row = _step(members, size), start.row
            if any(member.fortran for member in members.values()) and (whole := self.table(file)):
                stretches = (range(at, min(at + step, whole.length)) for at in range(row, whole.length, step))
                tables: Iterator[dict[str, Any]] = map(whole.gather, stretches)
            else:
                blocks = zip(*[member.blocks(row, step) for member in members.values()], strict=True)
                tables = (self.fields(dict(zip(members, block, strict=True))) for block in blocks)
            for table in tables:
                rows = range(row, row := row + len(next(iter(table.values()))))
                data = Columns({name: _native(a) for name, a in table.items()}, len(rows))
                yield Piece(data if self.joined is None else self.joined.columns(data), rows, Cursor(0, row))

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        with self.members(file) as members:
            length, step = next(iter(members.values())).shape[0], _step(members, size)
            if not _seeks(members):
                step = length
        return (Cursor(0, min(row + step, length)) for row in range(0, length, step or 1))

    def seeks(self, file: DataFile) -> bool:
        with self.members(file) as members:
            return _seeks(members)


def _seeks(members: Mapping[str, _StoredArray]) -> bool:
    return "" in members and members[""].offset is not None


def _step(members: Mapping[str, _StoredArray], size: int) -> int:
    return max(1, size // max(1, sum([member.row_bytes for member in members.values()])))


class _NpyRows:
    """Random access to the rows of an uncompressed local file."""

    def __init__(self, format: _NumpyFormat, file: DataFile, members: Mapping[str, _StoredArray]) -> None:
        self.file = file
        self.length = next(iter(members.values())).shape[0]
        self.nbytes = sum(member.nbytes for member in members.values())
        self._format = format
        self._members = members

    def form(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The dtype and shape of each field of a row."""
        empty = self._format.fields({name: member.over(b"", 0) for name, member in self._members.items()})
        return {name: (array.dtype, array.shape[1:]) for name, array in empty.items()}

    def gather(self, index: Index) -> dict[str, Any]:
        """The fields of some rows, read from the file."""
        arrays = {name: member.gather(self._mapped, index) for name, member in self._members.items()}
        return self._format.fields(arrays)

    def take(self, index: Index) -> dict[str, Any]:
        """As `gather`, but from a copy of all the rows in memory."""
        fields: dict[str, Any] = Columns(self._format.fields(self._loaded), self.length).take(index).tree
        return fields

    def copy_to(self, fields: Mapping[str, Any], places: Index, index: Index, loaded: bool) -> None:
        """Write the rows at `index` to `places` in `fields`, from memory if `loaded`, else from the file."""
        for name, member in self._members.items():
            if not member.is_wide:
                rows = self._loaded[name][index] if loaded else member.gather(self._mapped, index)
                for field, array in self._format.fields({name: rows}).items():
                    fields[field][places] = array
                continue
            target = fields[name or self._format.field]
            if loaded:
                for place, row in zip(places, index, strict=True):
                    target[place] = self._loaded[name][row]
            else:
                self._mapped.read_into([target[place : place + 1] for place in places], member.starts(index))

    @functools.cached_property
    def _mapped(self) -> MappedFile:
        return MappedFile(self.file)

    @functools.cached_property
    def _loaded(self) -> dict[str, np.ndarray[Any, Any]]:
        arrays = {}
        with self.file.open_stored() as stored:
            for name, member in self._members.items():
                stored.seek(member.offset or 0)
                arrays[name] = member.over(stored.read(member.nbytes), self.length)
        return arrays


class _ShuffledReader(IndexedReader):
    """A full shuffle, in the same order whether or not the rows fit `shuffle_bytes`."""

    def __init__(self, source: NumpySource, context: Context, tables: list[_NpyRows]) -> None:
        lengths = [table.length for table in tables]
        super().__init__(context, sum(lengths))
        self._source = source
        self._files = [table.file for table in tables]
        self._tables = tables
        self._form = tables[0].form()
        self._fits = sum(table.nbytes for table in tables) <= source.shuffle_bytes
        self._watch = context.shared("watch", lambda: ChangeWatcher(self._files, context))
        self._starts = np.cumsum([0, *lengths])
        self._origins = [
            (table.file.name, part, range(table.length), None)
            for table, part in zip(tables, part_numbers(self._files), strict=True)
        ]

    def identity(self) -> dict[str, Any]:
        return self._source.describe(self._files, self.context)

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        yield from super().read(epoch, state)
        self._watch.check()

    def keys_of(self, index: Index, epoch: int) -> Keys:
        if len(self._files) == 1:
            return RowKeys(self.context.name, index, epoch, *self._origins[0][:2])
        return PoolKeys(self.context.name, epoch, self._origins, self._starts, index)

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        index = as_array(index)
        if len(self._tables) == 1:
            fields = self._tables[0].take(index) if self._fits else self._tables[0].gather(index)
        else:
            fields = {
                name: buffers.empty((len(index), *shape), dtype)
                for name, (dtype, shape) in self._form.items()
            }
            owners = self._starts.searchsorted(index, "right") - 1
            for owner in np.unique(owners).tolist():
                places = np.flatnonzero(owners == owner)
                self._tables[owner].copy_to(fields, places, index[places] - self._starts[owner], self._fits)
        ready = {name: array if _is_native(array) else _native(array) for name, array in fields.items()}
        return Columns(ready, len(index)), self.keys_of(index, epoch)

    def close(self) -> None:
        self._tables = []


class JoinedArrays(NamedTuple):
    """Several files' arrays as one table. `form` has all fields, and `lacking` those that a file lacks."""

    form: Form
    lacking: frozenset[str]

    @classmethod
    def of(cls, forms: Mapping[str, Form]) -> JoinedArrays:
        """Join `forms`, keyed by file name. Raises `NeedsOption` if a field has unrelated dtypes."""
        joined: Form = {}
        first: dict[str, str] = {}
        for file, form in forms.items():
            for name, dtype in form.items():
                before, earlier = joined.get(name, dtype), first.setdefault(name, file)
                base = (
                    dtype.base if dtype.base == before.base else exact.joined_dtype([before.base, dtype.base])
                )
                if base is None:
                    raise NeedsOption(
                        f'"{name}" is {forms[earlier][name].base} in {earlier} but {dtype.base} in {file}, '
                        "and no type holds both; leave it out with columns, or read the files apart",
                        "columns",
                    )
                joined[name] = np.dtype((base, before.shape))
        return cls(joined, frozenset(name for form in forms.values() for name in joined.keys() - form.keys()))

    def schema(self) -> Schema:
        return Schema(nullable={name: self.form[name] for name in self.form if name in self.lacking} or None)

    def columns(self, stored: Columns) -> Columns:
        """Convert some rows of one file to the table's fields and dtypes."""
        fields = {}
        for name, dtype in self.form.items():
            array = stored.tree.get(name)
            if array is None:
                array = np.full(len(stored), None)
            elif isinstance(array, np.ndarray) and array.dtype != dtype.base:
                array = exact.converted(array, dtype.base)
            fields[name] = array
        return WeightedColumns(fields, stored)
