"""Opens the bytes of a source's file, wherever it is stored and however it is compressed.

Each layer reads from the one before: a `Connection` or a `Pipe` fetches bytes, a `RawFile` adds retries and
seeking, and a `ByteStream` decompresses. `DataFile.open` puts them together.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import io
import os
import re
import select
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

from pipeline.definition.context import Context
from pipeline.errors import DataError, StageError, describe_exception
from pipeline.sources.filesystem.requests import Retries, retrying
from pipeline.sources.filesystem.unpacking import archive_of, codec_of, decompressed, untarred, unzipped
from pipeline.sources.filesystem.versions import FileChanged, Version, check_local
from pipeline.storage.failures import is_lasting

T = TypeVar("T")

_HEAD = 512
# A compressed tar archive of a compressed file has three layers.
_MOST_LAYERS = 3
_STEP = 1 << 20
_LEAST_STEP = 4 << 10
_NO_RETRIES = Retries()
# Text and msgpack have no magic number, so these files would otherwise be read as records.
_NOT_DATA = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer, not the data; run git lfs pull",
    b"\x04\x22\x4d\x18": "compressed with LZ4, which is not read; unpack it first",
    b"\xff\x06\0\0sNaPpY": "compressed with Snappy, which is not read; unpack it first",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive, which is not read; unpack it first",
    b"Rar!\x1a\x07": "a RAR archive, which is not read; unpack it first",
}


_PIPE_REPLAY = 8 << 20


def without_secrets(text: str) -> str:
    """`text` without the passwords and queries of the URLs in it."""
    return re.sub(r"(https?://[^?\s]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/@]*:[^/@]*@", "://", text))


class Connection:
    """Reads ranges of one file's stored bytes, which always belong to the version that was listed.

    A remote one fetches at least `step` bytes at a time. After a failure it is closed, and may then be used
    again.
    """

    def __init__(self, file: DataFile, step: int = 0) -> None:
        self.file = file
        self.step = step

    def read(self, at: int, size: int) -> bytes:
        """At most `size` bytes from offset `at`, and none only at the end. Raises `FileChanged`."""
        raise NotImplementedError

    def verify(self) -> None:
        """Ask the file system whether the file is still the same, and raise `FileChanged` if it is not."""
        raise NotImplementedError

    def close(self) -> None:
        """Release descriptors and responses."""


class LocalConnection(Connection):
    _descriptor: int | None = None

    def read(self, at: int, size: int) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self.file.path, os.O_RDONLY)
        data = os.pread(self._descriptor, size, at)
        check_local(self.file.name, self.file.size, self.file.version, os.fstat(self._descriptor))
        return data

    def verify(self) -> None:
        check_local(self.file.name, self.file.size, self.file.version, os.stat(self.file.path))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Interrupted(DataError):
    """The run was asked to stop while a pipe was idle.

    This is a `DataError` so that a format still yields the whole records that it read before the stop.
    """


class Pipe:
    """Standard input or a named pipe, which can be read only once.

    The first few megabytes are kept, so that a format can look at them before it reads.
    """

    def __init__(self, descriptor: int, context: Context) -> None:
        self._descriptor = descriptor
        self._context = context
        self._kept = bytearray()
        self._taken = 0

    def ready(self, offset: int, seconds: float) -> bool:
        """Whether a read at `offset` would not block, after waiting at most `seconds` for that."""
        if offset < self._taken:
            return True
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def read(self, offset: int, size: int) -> bytes:
        if offset < len(self._kept):
            return bytes(self._kept[offset : offset + size])
        if offset != self._taken:
            raise OSError(errno.ESPIPE, "a pipe can be read only once, from start to end")
        with self._context.waiting():
            while not self.ready(offset, 0.05):
                self._context.check()
                if self._context.stopping:
                    raise Interrupted("the run is stopping")
        data = os.read(self._descriptor, size)
        if self._taken < _PIPE_REPLAY:
            self._kept += data
        self._taken += len(data)
        return data

    def close(self) -> None:
        os.close(self._descriptor)


@dataclasses.dataclass(frozen=True, slots=True)
class DataFile:
    """One file of a source. Unless it is a pipe, it can be pickled and opened in another process.

    `name` is how messages show it, and `size` its stored length, or `None` if that is unknown. `filesystem`
    is fsspec's, or `None` for a local file. Reading raises `FileChanged` unless it still has its `version`.
    `part` is its number in keys, if that is not its place among the files that are read.
    """

    name: str
    path: str
    size: int | None
    retries: Retries = _NO_RETRIES
    filesystem: Any = None
    pipe: Pipe | None = None
    version: Version = dataclasses.field(default=None, compare=False)
    connection: type[Connection] = LocalConnection
    part: int | None = None

    def open(self, offset: int = 0, container: str | None = None) -> ByteStream:
        """Open the content at byte `offset`: decompressed, and for an archive, that of the one file in it.

        `container` is a kind of archive, `"zip"` or `"tar"`, to leave packed because the caller reads it
        itself.
        """
        stored = self.open_stored()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(stored.close)
            head = stored.read(_HEAD)
            stored.seek(0)
            stream = ByteStream(stored.read, stored, plain=True)
            for _ in range(_MOST_LAYERS):
                if codec := codec_of(head, self.name):
                    pieces = decompressed(codec, types.SimpleNamespace(read=stream.read1))
                elif (archive := archive_of(head)) == "tar" != container:
                    pieces = untarred(stream, self.name)
                elif archive == "zip" != container and stream.plain and self.pipe is None:
                    pieces = unzipped(stored, self.name)
                else:
                    break
                stream = ByteStream(functools.partial(_next_piece, pieces), stored)
                head = stream.peek(_HEAD)
            for start, what in _NOT_DATA.items():
                if head.startswith(start):
                    raise DataError(f"this file is {what}")
            if stream.plain:
                stream = ByteStream(stored.read, stored, stored.seek(offset), plain=True)
            else:
                stream.skip(offset)
            cleanup.pop_all()
        return stream

    def open_stored(self, wanted: int = _STEP) -> RawFile:
        """Open the file's bytes as they are stored, as a seekable file object. Close it when done.

        A caller that will read only `wanted` bytes says so, to keep a remote file from reading far ahead.
        """
        # Without a version, a web server's file is compared by the checksums of blocks of one size.
        fixed = isinstance(self.version, dict)
        return RawFile(self, _STEP if fixed else min(max(wanted, _LEAST_STEP), _STEP))

    def read_stored(self) -> bytes:
        """Read all of the file's bytes as they are stored."""
        if self.filesystem is None and self.size:
            # Small files are read by the million, so the first try skips the retries and checks.
            connection = LocalConnection(self)
            try:
                if len(data := connection.read(0, self.size)) == self.size:
                    return data
            except OSError:
                pass
            finally:
                connection.close()
        with self.open_stored() as stored:
            return stored.readall()

    def verify(self) -> None:
        """Raise `FileChanged` if the file is seen to have changed since it was listed."""
        if self.pipe is None:
            # If the file system does not answer, the next read says so.
            with contextlib.suppress(DataError), self.open_stored() as stored:
                stored.verify()


def part_numbers(files: Sequence[DataFile]) -> Sequence[int]:
    """The number that each of a source's files has in keys."""
    return range(len(files)) if files[0].part is None else [file.part or 0 for file in files]


def _next_piece(pieces: Iterator[bytes], size: int) -> bytes:
    return next(pieces, b"")


class RawFile(io.RawIOBase):
    """A file's stored bytes, as a seekable file object.

    A read that fails is tried again on a new connection. One that keeps failing raises `DataError`.
    """

    def __init__(self, file: DataFile, step: int) -> None:
        self.file = file
        self._connection = file.connection(file, step)
        self._at = 0
        self._size = file.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == os.SEEK_END and self._size is None:
            self._at = 0
            self._size = sum(map(len, iter(lambda: self.read(_STEP), b"")))
        offset += (0, self._at, self._size or 0)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, "the file is too short")
        self._at = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        """`size` bytes, or fewer at the end; on a pipe, what has arrived."""
        file = self.file
        if size < 0:
            return self.readall()
        if file.size == 0:
            self.verify()
        if file.size is not None:
            size = min(size, file.size - self._at)
        parts = []
        while size > 0 and (part := self._attempt(self._read_some, size)):
            parts.append(part)
            self._at += len(part)
            size = 0 if file.pipe else size - len(part)
        return b"".join(parts)

    def readall(self) -> bytes:
        if self.file.size is not None:
            return self.read(self.file.size)
        return b"".join(iter(lambda: self.read(_STEP), b""))

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def verify(self) -> None:
        self._attempt(self._connection.verify)

    def close(self) -> None:
        self._connection.close()
        super().close()

    def _read_some(self, size: int) -> bytes:
        file = self.file
        data = (file.pipe or self._connection).read(self._at, size)
        if not data and file.size is not None:
            raise OSError(f"it ends after {self._at:,} of its {file.size:,} bytes")
        return data

    def _attempt(self, action: Callable[..., T], *args: Any) -> T:
        def once() -> T:
            try:
                return action(*args)
            except BaseException:
                self._connection.close()
                raise

        try:
            return retrying(once, self.file.retries)
        except (StageError, MemoryError):
            raise
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                raise MemoryError(str(error)) from error
            if isinstance(error, FileNotFoundError) and is_lasting(error):
                raise FileChanged.of(self.file.name, "has been removed") from None
            cause = without_secrets(describe_exception(error))
            raise DataError(f"the file cannot be read at byte {self._at}: {cause}") from error


class ByteStream:
    """A file's content, read forwards. `plain` says that it is not compressed, so seeking is cheap.

    A failure raises `DataError`, but only once the bytes before it have been returned. So only an empty
    result means that the file has ended. `holes` counts the zeros that a format has filled in for sparse
    data, which take memory without advancing the offset.
    """

    def __init__(
        self, read: Callable[[int], bytes], stored: RawFile, offset: int = 0, plain: bool = False
    ) -> None:
        self.stored = stored
        self.plain = plain
        self.holes = 0
        self._read = read
        self._at = offset
        self._ahead = io.BytesIO()
        self._fault: DataError | None = None

    def tell(self) -> int:
        return self._at

    def read1(self, size: int) -> bytes:
        """At most `size` bytes. On a pipe it returns what has arrived, and waits only if that is nothing."""
        data = self._ahead.read(size)
        if size and not data:
            if self._fault:
                raise self._fault
            try:
                self._ahead = io.BytesIO(self._read(min(max(size, 1 << 16), 16 * _STEP)))
            except DataError as fault:
                self._fault = fault
                raise
            data = self._ahead.read(size)
        self._at += len(data)
        return data

    def read(self, size: int, /) -> bytes:
        """`size` bytes, or fewer at the end or before a fault. Only bytes that are there take memory."""
        parts = [self.read1(size)]
        size -= len(parts[0])
        with contextlib.suppress(DataError):
            while size and parts[-1]:
                parts.append(self.read1(size))
                size -= len(parts[-1])
        return b"".join(parts)

    def peek(self, size: int) -> bytes:
        """Return up to `size` next bytes without consuming them. An error is kept for a later read.

        On a pipe, this returns only what has arrived, as `read1` does.
        """
        data = b""
        with contextlib.suppress(DataError):
            data = self.read1(size) if self.stored.file.pipe else self.read(size)
        self._ahead = io.BytesIO(data + self._ahead.read())
        self._at -= len(data)
        return data

    def skip(self, size: int) -> None:
        if self.plain and self.stored.file.pipe is None and self._at + size > self.stored.tell():
            self._ahead = io.BytesIO()
            self._at = self.stored.seek(self._at + size)
            return
        while size > 0 and (passed := self.read1(min(size, _STEP))):
            size -= len(passed)

    def unread(self, size: int) -> bool:
        """Step back `size` bytes if reading them again is cheap, and return whether that was done."""
        if not self.rereads or self._fault or self._at != self.stored.tell():
            return False
        self._at = self.stored.seek(self._at - size)
        return True

    @property
    def rereads(self) -> bool:
        """Whether `reread` is cheap, so that a huge record can be measured first and read afterwards."""
        return self.plain and not self.stored.file.filesystem and not self.stored.file.pipe

    def reread(self, offset: int, size: int) -> bytes:
        """Read again `size` bytes at `offset` of a plain file, without moving the stream."""
        with self.stored.file.open_stored() as stored:
            stored.seek(offset)
            return stored.read(size)

    def idle(self, seconds: float = 0) -> bool:
        """Whether this is a pipe on which nothing more arrives within `seconds`."""
        pipe = self.stored.file.pipe
        if pipe is None or self._ahead.tell() < len(self._ahead.getvalue()):
            return False
        return not pipe.ready(self.stored.tell(), seconds)

    def close(self) -> None:
        self.stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
