"""A cache in one file, named by the fingerprint of what made it.

The file is `MAGIC` and the version (u32); the records; an index of where each record starts, and where the
last one ends (u64 each); the notes; the number of records and the start of the index (u64 each), and the
notes' CRC-32 (u32); and `MAGIC` again. A record is its CRC-32C (u32) and its msgpack bytes. Numbers are
little-endian. It is written under another name, and renamed once it is complete and durable.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import google_crc32c
import msgpack

from pipeline.data.columns import Data, rows_of
from pipeline.data.keys import Index, Keys, as_array
from pipeline.errors import DataError, StageError
from pipeline.stages.caching.notes import NotesFile
from pipeline.stages.caching.records import CacheRecordEncoder, PackedKeys, decode
from pipeline.storage.atomic import commit
from pipeline.storage.locks import Busy, flock

MAGIC = b"pipectl cache\n"
VERSION = 2
_HEAD = MAGIC + struct.pack("<I", VERSION)
_FOOT = struct.Struct(f"<2QI{len(MAGIC)}s")
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<2Q")
_FETCH_BYTES = 4 << 20


class DiskStore:
    """`length` is `None` until the file is there. Memory does not grow with the number of records."""

    def __init__(self, path: Path, journal: NotesFile) -> None:
        self.path = path
        self._journal = journal
        self.length: int | None = None
        self._file = -1
        self._index_at = 0
        self._notes = range(0)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._open(os.open(path, os.O_RDONLY))

    def _open(self, file: int) -> None:
        self._file = file
        size = os.fstat(file).st_size - _FOOT.size
        foot = os.pread(file, _FOOT.size, size) if size > 0 else bytes(_FOOT.size)
        count, self._index_at, expected, magic = _FOOT.unpack(foot)
        self._notes = range(self._index_at + (count + 1) * _OFFSET.size, size, _FETCH_BYTES)
        is_ours = magic == MAGIC and os.pread(file, len(_HEAD), 0) == _HEAD and self._notes.start <= size
        if (
            is_ours
            and functools.reduce(lambda crc, piece: zlib.crc32(piece, crc), self._note_bytes(), 0) == expected
        ):
            self.length = count
        else:
            # A copy that was cut short, say. It is as good as absent, and the next filling replaces it.
            self.close()

    def _note_bytes(self) -> Iterator[bytes]:
        for start in self._notes:
            yield os.pread(self._file, min(_FETCH_BYTES, self._notes.stop - start), start)

    def notes(self) -> Iterator[list[Any]]:
        """What the journal held when the filling ended."""
        unpacker = msgpack.Unpacker(unicode_errors="surrogateescape")
        for piece in self._note_bytes():
            unpacker.feed(piece)
            yield from unpacker

    @contextlib.contextmanager
    def filling(self) -> Iterator[Callable[[Data, Keys], None]]:
        folder, encoder = self.path.parent, CacheRecordEncoder()
        journal = self._journal
        with contextlib.ExitStack() as cleanup:
            with self._writing():
                folder.mkdir(parents=True, exist_ok=True)
                _remove_abandoned(folder)
                file = journal.draft.open("x+b")
                cleanup.callback(_close_draft, file)
                cleanup.callback(journal.discard)
                # The lock tells other runs that this file is in use.
                flock(file.fileno())
                index = cleanup.enter_context(tempfile.TemporaryFile(dir=folder))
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
                with journal.path.open("a+b") as notes:
                    notes.seek(0)
                    while piece := notes.read(_FETCH_BYTES):
                        checksum = zlib.crc32(piece, checksum)
                        file.write(piece)
                file.write(_FOOT.pack(count, index_at, checksum, MAGIC))
                file.flush()
                commit(journal.draft, self.path)
            # Not by its name: another run may replace it at once, with a file that lacks other records.
            self._open(os.dup(file.fileno()))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StageError(f"cannot write the cache in {self.path.parent}: {error.strerror}") from error

    def fetch(self, index: Index) -> tuple[Data, Keys]:
        """The records at the start of `index`: at least one, and no more once they are large."""
        items, keys, room = [], [], _FETCH_BYTES
        for number in as_array(index).tolist():
            span = os.pread(self._file, _SPAN.size, self._index_at + number * _OFFSET.size)
            start, stop = _SPAN.unpack(span) if len(span) == _SPAN.size else (0, 0)
            stored = os.pread(self._file, stop - start, start) if start < stop <= self._index_at else b""
            record = stored[4:]
            if stored[:4] != _checksum(record):
                raise DataError(
                    f"record {number} of {self.path} is damaged; delete the file to have it rebuilt"
                )
            item, key = decode(record)
            items.append(item)
            keys.append(key)
            room -= len(record)
            if room < 0:
                break
        return items, PackedKeys(keys)

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file, self.length = -1, None


def _checksum(record: bytes) -> bytes:
    return int(google_crc32c.value(record)).to_bytes(4, "little")


def _close_draft(file: IO[bytes]) -> None:
    """On a full disk, closing would fail again to write what is in the buffer."""
    with contextlib.suppress(OSError):
        file.close()


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed runs left. A file is locked before it is written, so an empty one may be in use."""
    for path in folder.glob(f"*{'[0-9a-f]' * 32}.*.partial"):
        with contextlib.suppress(OSError, Busy), open(path, "rb+") as file:
            if os.fstat(file.fileno()).st_size and flock(file.fileno()):
                NotesFile(path).discard()
