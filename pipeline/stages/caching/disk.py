"""A cache in one file, named by the fingerprint of what made it.

The file is `MAGIC` and the version (u32); the records; an index of where each record starts, and where the
last one ends (u64 each); the number of records (u64); and `MAGIC` again. A record is its CRC-32C (u32) and
its msgpack bytes. Numbers are little-endian. It is written under another name, and renamed once it is
complete and durable.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
import msgpack

from pipeline.definition.columns import Data, rows_of
from pipeline.definition.keys import Index, Keys, as_array
from pipeline.errors import DataError, StageError
from pipeline.stages.caching.records import Encoder, PackedKeys, decode
from pipeline.storage.atomic import replacing
from pipeline.storage.locks import Busy, flock
from pipeline.storage.paths import local_path

MAGIC = b"pipectl cache\n"
VERSION = 1
_HEAD = MAGIC + struct.pack("<I", VERSION)
_FOOT = struct.Struct(f"<Q{len(MAGIC)}s")
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<2Q")
_FETCH_BYTES = 4 << 20


class DiskStore:
    """`length` is `None` until the file is there. Memory does not grow with the number of records."""

    def __init__(self, folder: str | os.PathLike[str], facts: Mapping[str, Any]) -> None:
        described = msgpack.packb([VERSION, sorted(facts.items())], unicode_errors="surrogateescape")
        self._path = local_path(folder, "a cache") / f"{hashlib.sha256(described).hexdigest()[:32]}.cache"
        self.length: int | None = None
        self._file = -1
        self._index_at = 0
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._open()

    def _open(self) -> None:
        self._file = os.open(self._path, os.O_RDONLY)
        size = os.fstat(self._file).st_size - _FOOT.size
        count, magic = _FOOT.unpack(os.pread(self._file, _FOOT.size, size)) if size > 0 else (0, b"")
        self._index_at = size - (count + 1) * _OFFSET.size
        if magic == MAGIC and self._index_at >= len(_HEAD) and os.pread(self._file, len(_HEAD), 0) == _HEAD:
            self.length = count
        else:
            # A copy that was cut short, say. It is as good as absent, and the next filling replaces it.
            self.close()

    @contextlib.contextmanager
    def filling(self) -> Iterator[Callable[[Data, Keys], None]]:
        folder, encoder = self._path.parent, Encoder()
        with contextlib.ExitStack() as locked, contextlib.ExitStack() as cleanup:
            with self._writing():
                folder.mkdir(parents=True, exist_ok=True)
                _remove_abandoned(folder)
                file = cleanup.enter_context(replacing(self._path, durable=True))
                # The lock tells other runs that this file is in use, until it has been renamed.
                locked.callback(os.close, handle := os.dup(file.fileno()))
                flock(handle)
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
                index.write(_OFFSET.pack(file.tell()))
                index.seek(0)
                shutil.copyfileobj(index, file)
                file.write(_FOOT.pack(count, MAGIC))
                cleanup.close()
        self._open()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StageError(f"cannot write the cache in {self._path.parent}: {error.strerror}") from error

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
                    f"record {number} of {self._path} is damaged; delete the file to have it rebuilt"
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


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed runs left. A file is locked before it is written, so an empty one may be in use."""
    for path in folder.glob(f"*{'[0-9a-f]' * 32}.*.partial"):
        with contextlib.suppress(OSError, Busy), open(path, "rb+") as file:
            if os.fstat(file.fileno()).st_size and flock(file.fileno()):
                path.unlink()
