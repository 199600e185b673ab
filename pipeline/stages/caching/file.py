"""The file of a disk cache: its layout, and how items, keys and notes are stored in it.

The file is `MAGIC` and the version (u32); the records; an index of where each record starts, and where the
last one ends (u64 each); the notes; the number of records and the start of the index (u64 each), and the
notes' CRC-32 (u32); and `MAGIC` again. A record is its CRC-32C (u32) and its msgpack bytes. Numbers are
little-endian. The notes list the files that were read and the records that were left out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import google_crc32c
import msgpack
import numpy as np

from pipeline.checkpoint.fingerprint.paths import file_stamp
from pipeline.data.columns import Data, rows_of
from pipeline.data.exact import NanFilled, objects
from pipeline.data.keys import Index, Key, Keys, as_array
from pipeline.definition.context import LeftOut
from pipeline.errors import DataError, StageError
from pipeline.formats.msgpack_records import record_packer, unpack_record
from pipeline.storage.atomic import commit
from pipeline.storage.locks import Busy, flock

MAGIC = b"pipectl cache\n"
VERSION = 2
_HEAD = MAGIC + struct.pack("<I", VERSION)
_FOOT = struct.Struct(f"<2QI{len(MAGIC)}s")
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<2Q")
_FETCH_BYTES = 4 << 20
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
# msgpack has one kind of list, so a list that stands for something else starts with one of these.
_TUPLE = msgpack.ExtType(1, b"")
_OBJECT_ARRAY = msgpack.ExtType(2, b"")
_NAN_FILLED = msgpack.ExtType(3, b"")
_FILE_NAMES = "surrogateescape"
READ, LEFT_OUT = "read", "left out"
_TEMPORARY_ERRORS = re.compile("Connect|Timeout|HTTP|RateLimit|Unavailable")


class CacheFile:
    """Reads and fills one cache file in `folder`, in memory that does not grow with the number of records.

    The file is written under another name, and renamed once it is complete and durable. `length` is `None`
    while there is no such file.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.new_notes = NotesFile(folder.absolute() / f".{os.urandom(16).hex()}.cache.partial")
        self.length: int | None = None
        self._file = -1
        self._index_at = 0
        self._notes = range(0)

    def open(self, name: str) -> None:
        """Use the file of this name, which need not exist yet."""
        self.path = self.folder / name
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._open(os.open(self.path, os.O_RDONLY))

    def _open(self, file: int) -> None:
        self._file = file
        size = os.fstat(file).st_size - _FOOT.size
        foot = os.pread(file, _FOOT.size, size) if size > 0 else bytes(_FOOT.size)
        count, self._index_at, expected, magic = _FOOT.unpack(foot)
        self._notes = range(self._index_at + (count + 1) * _OFFSET.size, size, _FETCH_BYTES)
        is_ours = magic == MAGIC and os.pread(file, len(_HEAD), 0) == _HEAD and self._notes.start <= size
        checksum = 0
        for piece in self._note_bytes() if is_ours else ():
            checksum = zlib.crc32(piece, checksum)
        if is_ours and checksum == expected:
            self.length = count
        else:
            # A damaged file, such as a copy that was cut short, counts as absent and will be replaced.
            self.close()

    def _note_bytes(self) -> Iterator[bytes]:
        for start in self._notes:
            yield os.pread(self._file, min(_FETCH_BYTES, self._notes.stop - start), start)

    def notes(self) -> Iterator[list[Any]]:
        """The notes that were made while the file was filled."""
        unpacker = msgpack.Unpacker(unicode_errors="surrogateescape")
        for piece in self._note_bytes():
            unpacker.feed(piece)
            yield from unpacker

    @contextlib.contextmanager
    def filling(self) -> Iterator[Callable[[Data, Keys], None]]:
        """Gives a function that adds items. The file is published if the block ends without an error."""
        encoder = _ItemEncoder()
        notes = self.new_notes
        with contextlib.ExitStack() as cleanup:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                _remove_abandoned(self.folder)
                file = notes.draft.open("x+b")
                cleanup.callback(_close_draft, file)
                cleanup.callback(notes.discard)
                # The lock tells other runs that this file is in use.
                flock(file.fileno())
                index = cleanup.enter_context(tempfile.TemporaryFile(dir=self.folder))
                file.write(_HEAD)
                file.flush()

            def add(data: Data, keys: Keys) -> None:
                records = [*map(encoder.encode, rows_of(data), keys)]
                starts = itertools.accumulate(
                    [4 + len(record) for record in records[:-1]], initial=file.tell()
                )
                with self._writing():
                    index.write(b"".join(map(_OFFSET.pack, starts)))
                    for record in records:
                        file.write(_checksum(record))
                        file.write(record)

            yield add
            with self._writing():
                count = index.tell() // _OFFSET.size
                index.write(_OFFSET.pack(index_at := file.tell()))
                index.seek(0)
                shutil.copyfileobj(index, file)
                checksum = 0
                with notes.path.open("a+b") as noted:
                    noted.seek(0)
                    while piece := noted.read(_FETCH_BYTES):
                        checksum = zlib.crc32(piece, checksum)
                        file.write(piece)
                file.write(_FOOT.pack(count, index_at, checksum, MAGIC))
                file.flush()
                commit(notes.draft, self.path)
            # Reuse the descriptor instead of opening the path, since another run may at once replace the file
            # with one that lacks different records.
            self._open(os.dup(file.fileno()))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StageError(f"cannot write the cache in {self.folder}: {error.strerror}") from error

    def fetch(self, index: Index) -> tuple[Data, Keys]:
        """Read the records in `index`, in order, stopping early once they exceed `_FETCH_BYTES`."""
        items = []
        keys = []
        room = _FETCH_BYTES
        for number in as_array(index).tolist():
            span = os.pread(self._file, _SPAN.size, self._index_at + number * _OFFSET.size)
            start, stop = _SPAN.unpack(span) if len(span) == _SPAN.size else (0, 0)
            stored = os.pread(self._file, stop - start, start) if start < stop <= self._index_at else b""
            record = stored[4:]
            if stored[:4] != _checksum(record):
                raise DataError(
                    f"record {number} of {self.path} is damaged; delete the file to have it rebuilt"
                )
            item, key = _decode(record)
            items.append(item)
            keys.append(key)
            room -= len(record)
            if room < 0:
                break
        return items, _PackedKeys(keys)

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file = -1
        self.length = None


def _checksum(record: bytes) -> bytes:
    return int(google_crc32c.value(record)).to_bytes(4, "little")


def _close_draft(file: IO[bytes]) -> None:
    """Close `file` and ignore errors, since on a full disk the flush of its buffer would fail again."""
    with contextlib.suppress(OSError):
        file.close()


def _remove_abandoned(folder: Path) -> None:
    """Remove the partial cache files that killed runs left behind.

    An empty one is kept, since its writer may have created it and not yet locked it.
    """
    for path in folder.glob(f"*{'[0-9a-f]' * 32}.*.partial"):
        with contextlib.suppress(OSError, Busy), open(path, "rb+") as file:
            if os.fstat(file.fileno()).st_size and flock(file.fileno()):
                NotesFile(path).discard()


class _ItemEncoder:
    """Encodes an item and its key so that the item comes back with the same types."""

    def __init__(self) -> None:
        self._pack = record_packer(lambda value: value)
        self._tagged = False

    def encode(self, item: Any, key: Key) -> bytes:
        """Return the bytes of a record. Raises `DataError` if the item would not be read back unchanged."""
        self._tagged = False
        try:
            plain = self._plain(item)
            return self._pack([_pack_key(key), self._tagged, plain])
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"a disk cache cannot hold a value of this item: {error}. It holds numbers, text, bytes and "
                "NumPy arrays in dicts, lists and tuples",
                key=key,
            ) from None

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.generic):
            return value
        if kind is np.ndarray and value.dtype.kind not in "OT":
            return value
        if kind is list:
            return value if _PLAIN.issuperset(map(type, value)) else [*map(self._plain, value)]
        if kind is dict or isinstance(value, Mapping):
            if not _PLAIN.issuperset(map(type, value)):
                raise TypeError("a dict has a key that is neither text nor a number")
            return {name: self._plain(field) for name, field in value.items()}
        self._tagged = True
        if kind is tuple:
            return [_TUPLE, *map(self._plain, value)]
        if kind is np.ndarray:
            return [_OBJECT_ARRAY, value.shape, self._plain(value.ravel().tolist())]
        if kind is NanFilled:
            return [_NAN_FILLED, np.asarray(value), value.original.str]
        raise TypeError(f"it is of type {kind.__name__}")


def _decode(record: bytes) -> tuple[Any, bytes]:
    """The item, and its key in the form that `_PackedKeys` holds."""
    key, tagged, item = unpack_record(record)
    return _untag(item) if tagged else item, key


def _untag(value: Any) -> Any:
    if type(value) is dict:
        return {name: _untag(field) for name, field in value.items()}
    if type(value) is not list or _PLAIN.issuperset(map(type, value)):
        return value
    if type(value[0]) is not msgpack.ExtType:
        return [*map(_untag, value)]
    if value[0] == _TUPLE:
        return tuple(map(_untag, value[1:]))
    if value[0] == _NAN_FILLED:
        return NanFilled.of(value[1], value[2])
    return objects(_untag(value[2])).reshape(value[1])


def _pack_key(key: Key) -> bytes:
    members = key.members and [*map(_pack_key, key.members)]
    fields = [key.source, key.row, key.epoch, key.file, key.part, key.child, key.line, members]
    return msgpack.packb(fields, unicode_errors=_FILE_NAMES, buf_size=256)  # type: ignore[no-any-return]


@dataclasses.dataclass(slots=True, eq=False)
class _PackedKeys(Keys):
    """Keys that are decoded only when one is asked for."""

    packed: list[bytes]

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, i: int) -> Key:
        *fields, members = msgpack.unpackb(self.packed[i], use_list=False, unicode_errors=_FILE_NAMES)
        return Key(*fields, members=members and _PackedKeys(list(members)))  # type: ignore[misc]

    def take(self, index: Index) -> Keys:
        return _PackedKeys([self.packed[i] for i in as_array(index).tolist()])


@dataclasses.dataclass(frozen=True)
class NotesFile:
    """The notes of a cache that is being filled, as msgpack lists in a file beside its `draft`.

    Any thread or process on this machine may add to it.
    """

    draft: Path

    @property
    def path(self) -> Path:
        return self.draft.with_suffix(".notes")

    def discard(self) -> None:
        """Remove the notes and the draft."""
        self.path.unlink(missing_ok=True)
        self.draft.unlink(missing_ok=True)

    def note_file(self, path: str) -> None:
        """Record a file's stamp. Call this before reading it, so that a change during the read is seen."""
        self.add([READ, path, file_stamp(path)])

    def note_left_out(self, record: LeftOut, message: str) -> None:
        error = record.error
        key = error.key and _pack_key(error.key)
        self.add([LEFT_OUT, record.fate, error.stage, key, message, _is_temporary(error)])

    def add(self, note: list[Any]) -> None:
        if self.draft.exists():  # Otherwise the cache is not being filled.
            with self.path.open("ab") as file:
                file.write(msgpack.packb(note, unicode_errors="surrogateescape"))


def _is_temporary(error: StageError) -> bool:
    """Whether the record failed through an outage, and not through a fault of its own."""
    cause = error.__cause__
    named = any(_TEMPORARY_ERRORS.search(kind.__name__) for kind in type(cause).__mro__)
    is_system = isinstance(cause, OSError) and cause.errno is not None
    return named or is_system


def left_out(note: list[Any], cache: Path) -> LeftOut:
    """The left-out record that a note describes."""
    _, fate, stage, key, message, _ = note
    if fate == "rejected":
        message += f" (when the cache was filled; delete {cache} to try again)"
    return LeftOut(fate, DataError(message, stage=stage, key=key and _PackedKeys([key])[0]))
