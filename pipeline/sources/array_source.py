"""The source that reads NumPy's .npy and .npz files."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np

from pipeline.definition.columns import Columns, Data
from pipeline.definition.context import Context
from pipeline.definition.keys import Index, Keys, RowKeys, as_array
from pipeline.definition.nodes import Reader
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.file_source import FileReader, FileSource
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.reading.format import Cursor, Format, Piece
from pipeline.sources.reading.locations import describe_files
from pipeline.sources.reading.pool import PoolKeys
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.fields import NoSuchColumn, matching

# Each mapped file holds a descriptor.
_MAPPED_FILES = 128
_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, struct.error)


@register
class Numpy(FileSource, kind="numpy"):
    """The rows of arrays, as dicts: an .npy file's under `field`, and an .npz file's under their own names.

    `columns` picks arrays of an .npz file, or fields of a structured array. Uncompressed local files are
    mapped into memory, so they are fully shuffled at any size. Nothing is unpickled.
    """

    suffixes = (".npy", ".npz")
    _: KW_ONLY
    field: str = "data"
    columns: str | Sequence[str] | None = None

    def format(self, files: Sequence[DataFile], context: Context) -> _Arrays:
        if files[0].pipe:
            raise self.refuse(f"arrays are read from files, not from {files[0].name}", "path")
        format = _Arrays(self.field, self.columns)
        try:
            with format.members(files[0]):
                pass
        except NoSuchColumn as error:
            raise self.refuse(error.message, "columns") from None
        except DataError:
            # Reading meets the fault again, and gives it a key.
            pass
        return format

    def reader(self, files: Sequence[DataFile], context: Context) -> Reader:
        if context.shuffle and len(files) <= _MAPPED_FILES:
            tables = list(filter(None, map(self.format(files, context).mapped, files)))
            forms = [{name: (a.dtype, a.shape[1:]) for name, a in table.items()} for table in tables]
            if forms and forms.count(forms[0]) == len(files):
                return _MappedReader(context, files, tables)
        return FileReader(self, files, context)


class _Member(NamedTuple):
    """An array whose values come next in `stream`, and at `offset` in the file unless they are compressed."""

    stream: Any
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int | None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def over(self, buffer: Any, offset: int) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, buffer, offset, order="F" if self.fortran else "C")

    def blocks(self, first: int, step: int) -> Iterator[np.ndarray[Any, Any]]:
        if self.fortran:
            array = self.over(self._read(self.shape[0] * self.row_bytes), 0)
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

    def _read(self, size: int) -> bytes:
        data: bytes = self.stream.read(size)
        if len(data) < size:
            raise EOFError(f"the array of shape {self.shape} is cut short")
        return data


def _member(stream: Any, name: str, offset: int | None, size: int | None) -> _Member:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, fortran, dtype = read(stream)
    except DataError:
        raise
    except Exception as error:
        raise ValueError(f"its header is damaged: {error}") from error
    if dtype.hasobject:
        raise DataError(
            f'"{name}" holds Python objects, which are never unpickled; save numbers or text instead'
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"its header gives the shape {shape}")
    if size is not None and stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise EOFError(f"the array of shape {shape} is cut short at {size:,} bytes")
    return _Member(stream, shape, fortran, dtype, None if offset is None else offset + stream.tell())


def _native(array: np.ndarray[Any, Any]) -> Any:
    """A writable copy in this machine's byte order, with Python's own text and bytes."""
    if array.dtype.names:
        return {name: _native(array[name]) for name in array.dtype.names}
    return array.astype(object if array.dtype.kind in "US" else array.dtype.newbyteorder("="), order="C")


@dataclasses.dataclass(frozen=True)
class _Arrays(Format):
    indexed = True
    field: str
    columns: str | Sequence[str] | None

    @contextlib.contextmanager
    def members(self, file: DataFile) -> Iterator[dict[str, _Member]]:
        """The file's arrays, which have the same length. An .npy file's is under the empty name."""
        with contextlib.ExitStack() as cleanup:
            try:
                with file.open() as stream:
                    magic, plain = stream.read(6), stream.plain
                stored: Any = cleanup.enter_context(file.open_stored() if plain else file.open())
                if magic.startswith(b"PK") and plain:
                    members = self._archive(cleanup.enter_context(zipfile.ZipFile(stored)), stored, cleanup)
                elif magic == b"\x93NUMPY":
                    members = {"": _member(stored, file.name, *((0, file.size) if plain else (None, None)))}
                    self._chosen(members[""].dtype.names or [self.field])
                else:
                    raise DataError("this is not an .npy or .npz file")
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
        return names if self.columns is None else matching(self.columns, names, "columns")

    def _archive(
        self, archive: zipfile.ZipFile, stored: Any, cleanup: contextlib.ExitStack
    ) -> dict[str, _Member]:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        members = {}
        for name in self._chosen(list(entries)):
            entry, offset = entries[name], None
            if entry.compress_type == zipfile.ZIP_STORED:
                stored.seek(entry.header_offset + 26)
                offset = entry.header_offset + 30 + sum(struct.unpack("<HH", stored.read(4)))
            members[name] = _member(cleanup.enter_context(archive.open(entry)), name, offset, entry.file_size)
        return members

    def _fields(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        if "" not in arrays:
            return dict(arrays)
        array = arrays[""]
        return (
            {name: array[name] for name in self._chosen(array.dtype.names)}
            if array.dtype.names
            else {self.field: array}
        )

    def mapped(self, file: DataFile) -> dict[str, Any] | None:
        """The file's fields as views of it, or `None` if it cannot be mapped."""
        if file.filesystem is not None:
            return None
        with contextlib.suppress(DataError), self.members(file) as members, open(file.path, "rb") as handle:
            if all(member.offset is not None for member in members.values()):
                memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
                return self._fields(
                    {name: member.over(memory, member.offset or 0) for name, member in members.items()}
                )
        return None

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        with self.members(file) as members:
            step, row = _step(members, size), start.row
            mapped = self.mapped(file) if any(member.fortran for member in members.values()) else None
            if mapped:
                length = len(next(iter(mapped.values())))
                tables = (
                    {name: a[at : at + step] for name, a in mapped.items()} for at in range(row, length, step)
                )
            else:
                blocks = zip(*[member.blocks(row, step) for member in members.values()], strict=True)
                tables = (self._fields(dict(zip(members, block, strict=True))) for block in blocks)
            for table in tables:
                rows = range(row, row := row + len(next(iter(table.values()))))
                yield Piece(
                    Columns({name: _native(a) for name, a in table.items()}, len(rows)), rows, Cursor(0, row)
                )

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        with self.members(file) as members:
            length, step = next(iter(members.values())).shape[0], _step(members, size)
            if not _seeks(members):
                step = length
        return (Cursor(0, min(row + step, length)) for row in range(0, length, step or 1))

    def seeks(self, file: DataFile) -> bool:
        with self.members(file) as members:
            return _seeks(members)


def _seeks(members: Mapping[str, _Member]) -> bool:
    return "" in members and members[""].offset is not None


def _step(members: Mapping[str, _Member], size: int) -> int:
    return max(1, size // max(1, sum([member.row_bytes for member in members.values()])))


class _MappedReader(IndexedReader):
    def __init__(self, context: Context, files: Sequence[DataFile], tables: list[dict[str, Any]]) -> None:
        lengths = [len(next(iter(table.values()))) for table in tables]
        super().__init__(context, sum(lengths))
        self._files = files
        self._tables = tables
        self._starts = np.cumsum([0, *lengths])
        self._origins = [(file.name, i, range(lengths[i]), None) for i, file in enumerate(files)]

    def identity(self) -> dict[str, Any]:
        return describe_files(self._files)

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        index = as_array(index)
        if len(self._tables) == 1:
            fields = Columns(self._tables[0], self.total).take(index).tree
            keys: Keys = RowKeys(self.context.name, index, epoch, self._files[0].name)
        else:
            fields = {
                name: np.empty((len(index), *a.shape[1:]), a.dtype) for name, a in self._tables[0].items()
            }
            owners = self._starts.searchsorted(index, "right") - 1
            for owner in np.unique(owners).tolist():
                places = np.flatnonzero(owners == owner)
                for name, array in self._tables[owner].items():
                    fields[name][places] = array[index[places] - self._starts[owner]]
            keys = PoolKeys(self.context.name, epoch, self._origins, self._starts, index)
        ready = {
            name: a if a.dtype.kind in "biufc" and a.dtype.isnative else _native(a)
            for name, a in fields.items()
        }
        return Columns(ready, len(index)), keys

    def close(self) -> None:
        self._tables = []
