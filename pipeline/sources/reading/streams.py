"""A file's bytes, wherever it is stored and however it is compressed."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import os
import re
from collections.abc import Callable
from typing import Any, Self

from pipeline.errors import DataError, describe_exception
from pipeline.sources.reading.compression import codec_of, decompressor
from pipeline.sources.reading.pipes import Interrupted, Pipe
from pipeline.sources.reading.retries import retrying

_STEP = 1 << 20


def without_secrets(text: str) -> str:
    """`text` without the passwords and queries of the URLs in it."""
    return re.sub(r"(https?://[^?\s]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/@]*:[^/@]*@", "://", text))


@dataclasses.dataclass(frozen=True, slots=True)
class DataFile:
    """One file of a source. Unless it is a pipe, it can be pickled and opened in another process.

    `name` is how messages show it, and `size` its stored length, or `None` if that is unknown. `filesystem`
    is fsspec's, or `None` for a local file.
    """

    name: str
    path: str
    size: int | None
    retries: int = 0
    filesystem: Any = None
    pipe: Pipe | None = None

    def open(self, offset: int = 0) -> Stream:
        """Its content from byte `offset`, decompressed if it is gzip, zstd, bzip2 or xz."""
        stored = self.open_stored()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(stored.close)
            codec = codec_of(stored.read(512), self.name)
            if codec is None:
                stored.seek(offset)
                stream = Stream(stored.read, stored, offset, plain=True)
            else:
                stored.seek(0)
                stream = Stream(decompressor(codec, stored), stored)
                stream.skip(offset)
            cleanup.pop_all()
        return stream

    def open_stored(self) -> Stored:
        """Its bytes as they are stored, with `seek`. Close it when done."""
        return Stored(self)


class Stored(io.RawIOBase):
    """A read that fails is tried again on a new connection; one that keeps failing raises `DataError`."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.ranges = file.size is not None
        self._handle: Any = None
        self._at = self._handle_at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        offset += (0, self._at, self.file.size or 0)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, "the file is too short")
        self._at = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        file = self.file
        if size < 0:
            return self.readall()
        if file.size is not None:
            size = min(size, file.size - self._at)
        if size <= 0:
            return b""
        try:
            data = (
                file.pipe.read(self._at, size)
                if file.pipe
                else retrying(lambda: self._try(size), file.retries)
            )
        except Interrupted:
            raise
        except Exception as error:
            cause = without_secrets(describe_exception(error))
            raise DataError(f"the file cannot be read at byte {self._at}: {cause}") from error
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        file = self.file
        if file.size and not self._at and file.pipe is None:
            # After a fault, `read` retries and names the cause.
            with contextlib.suppress(Exception):
                if len(data := _at_once(file, file.size)) == file.size:
                    self._at = file.size
                    return data
        return b"".join(iter(lambda: self.read(self.file.size or _STEP), b""))

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.close()

    def _try(self, size: int) -> bytes:
        try:
            return self._fetch(size)
        except ValueError as error:
            self._disconnect()
            if not self.ranges or "range requests" not in str(error):
                raise
            self.ranges = False
            return self._try(size)
        except BaseException:
            self._disconnect()
            raise

    def _fetch(self, size: int) -> bytes:
        if not self.ranges and self._handle_at > self._at:
            self._disconnect()
        if self._handle is None:
            self._connect()
        if self.ranges:
            self._handle.seek(self._at)
            self._handle_at = self._at
        while self._handle_at < self._at and (
            passed := self._handle.read(min(_STEP, self._at - self._handle_at))
        ):
            self._handle_at += len(passed)
        data: bytes = self._handle.read(size)
        while self.file.size is not None and len(data) < size:
            more = self._handle.read(size - len(data))
            if not more:
                raise OSError(f"it ends after {self._at + len(data):,} of its {self.file.size:,} bytes")
            data += more
        self._handle_at += len(data)
        return data

    def _connect(self) -> None:
        file, self._handle_at = self.file, 0
        if file.filesystem is None:
            self._handle = open(file.path, "rb", buffering=0)  # noqa: SIM115
            size = os.fstat(self._handle.fileno()).st_size
            if size != file.size:
                raise OSError(f"it has changed from {file.size:,} to {size:,} bytes since the run began")
        else:
            self._handle = file.filesystem.open(file.path, "rb", block_size=_STEP if self.ranges else 0)


def _at_once(file: DataFile, size: int) -> bytes:
    """A whole file in the fewest requests or system calls, each of which means a wait for the GIL too."""
    if file.filesystem:
        return bytes(file.filesystem.cat_file(file.path, start=0, end=size))
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        return os.read(descriptor, size + 1)  # The extra byte shows a file that has grown.
    finally:
        os.close(descriptor)


class Stream:
    """A file's content, read forwards. `plain` says that opening it at any offset is cheap.

    A fault raises `DataError`, but only once the bytes before it have been returned. So only an empty result
    means that the file has ended.
    """

    def __init__(
        self, read: Callable[[int], bytes], stored: Stored, offset: int = 0, plain: bool = False
    ) -> None:
        self.stored = stored
        self.plain = plain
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

    def skip(self, size: int) -> None:
        while size > 0 and (passed := self.read1(min(size, _STEP))):
            size -= len(passed)

    def unread(self, size: int) -> bool:
        """Step back `size` bytes if reading them again costs next to nothing, and say whether it does."""
        file = self.stored.file
        if not self.plain or file.filesystem or file.pipe or self._fault or self._at != self.stored.tell():
            return False
        self._at = self.stored.seek(self._at - size)
        return True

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
