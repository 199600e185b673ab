"""`BucketPath` is a location in an object store, which is reached through fsspec."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from pipeline.errors import describe_exception
from pipeline.storage.failures import is_lasting
from pipeline.storage.temporary import temporary_folder

T = TypeVar("T")
R = TypeVar("R")

BLOCK_BYTES = 32 << 20
"""A larger file travels in pieces of this size."""
_RETRY_SECONDS = 30.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 4.0
REQUESTS = 8
_MOST_PIECES = 9000  # S3 takes 10,000.


class ObjectStore:
    """The file system of a URL, which is connected to at its first use, in each process."""

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        self._protocol = protocol
        self._options = dict(options)

    def __reduce__(self) -> Any:
        return ObjectStore, (self._protocol, self._options)

    @functools.cached_property
    def filesystem(self) -> Any:
        import fsspec

        # Other machines write here too, so no listing may be remembered.
        return fsspec.filesystem(self._protocol, **{**self._options, "use_listings_cache": False})


class BucketPath:
    """An object, or the objects whose names begin with a folder's. See `LocalPath` for the methods.

    A request that fails for a passing reason is tried again for half a minute. Every failure is an `OSError`.
    A write is durable once it returns.
    """

    remote = True

    def __init__(self, url: str, store: ObjectStore) -> None:
        self.url = url
        self._store = store

    def __str__(self) -> str:
        return re.sub(r"://[^/@]*:[^/@]*@", "://", self.url)

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BucketPath) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __truediv__(self, name: str | os.PathLike[str]) -> BucketPath:
        return BucketPath(f"{self.url}/{os.fspath(name)}", self._store)

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> BucketPath:
        return self if self.url.count("/") == 2 else BucketPath(posixpath.dirname(self.url), self._store)

    def with_name(self, name: str) -> BucketPath:
        return self.parent / name

    def absolute(self) -> BucketPath:
        return self

    resolve = absolute

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing, since a folder exists for as long as it holds an object."""

    def _request(self, call: Callable[[Any, str], T]) -> T:
        """Return `call(filesystem, path)`, which must be safe to repeat."""
        deadline, pause = time.monotonic() + _RETRY_SECONDS, _FIRST_PAUSE
        while True:
            try:
                return call(self._store.filesystem, self.url)
            except Exception as error:
                if not _is_passing(error) or time.monotonic() >= deadline:
                    raise self._failure(error) from error
            time.sleep(pause * (1 + os.urandom(1)[0] / 255) / 2)  # Hosts should not all return at once.
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _failure(self, error: Exception) -> OSError:
        if isinstance(error, FileNotFoundError):
            reason = "No such bucket" if "bucket does not exist" in str(error) else "No such file or bucket"
            return FileNotFoundError(errno.ENOENT, reason, str(self))
        message = f"{self}: {describe_exception(error)}".replace(self.url, str(self))
        if isinstance(error, FileExistsError) or _status(error) == 412:
            return FileExistsError(message)
        return PermissionError(message) if _is_denied(error) else OSError(message)

    def _info(self) -> dict[str, Any]:
        try:
            return dict(self._request(lambda fs, path: fs.info(path)))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_dir(self) -> bool:
        return self._info().get("type") == "directory"

    def is_file(self) -> bool:
        return self._info().get("type") == "file"

    def size(self) -> int:
        if (info := self._info()).get("type") != "file":
            raise self._failure(FileNotFoundError())
        return int(info["size"])

    def _below(self, listing: Callable[[Any, str], Iterable[Mapping[str, Any]]]) -> dict[str, int]:
        try:
            entries = self._request(lambda fs, path: list(listing(fs, path)))
        except FileNotFoundError:
            return {}
        prefix = self._store.filesystem._strip_protocol(self.url).rstrip("/") + "/"
        # Some tools mark a folder with an empty object whose name ends in a slash.
        found = (each for each in entries if each["name"].startswith(prefix) and each["name"][-1] != "/")
        return dict(sorted((each["name"].removeprefix(prefix), int(each["size"] or 0)) for each in found))

    def names(self) -> list[str]:
        return list(self._below(lambda fs, path: fs.ls(path, detail=True)))

    def sizes(self) -> dict[str, int]:
        return self._below(lambda fs, path: fs.find(path, detail=True).values())

    def read_bytes(self) -> bytes:
        # With a range it is one request, which sees one version of the object.
        return self._read(0, None)

    def read_range(self, start: int, stop: int) -> bytes:
        return self._read(start, stop) if start < stop else b""

    def _read(self, start: int, stop: int | None) -> bytes:
        def read(filesystem: Any, path: str) -> bytes:
            try:
                return bytes(filesystem.cat_file(path, start=start, end=stop))
            except Exception as error:
                if _status(error) == 416:  # The file ends before `start`.
                    return b""
                raise

        return self._request(read)

    def read_into(self, buffer: Any, start: int = 0) -> int:
        target = _bytes_of(buffer)

        def fill(at: int) -> int:
            piece = self.read_range(start + at, start + min(at + BLOCK_BYTES // 4, len(target)))
            target[at : at + len(piece)] = piece
            return len(piece)

        return sum(in_parallel(fill, range(0, len(target), BLOCK_BYTES // 4)))

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(_ObjectReader(self), 1 << 20)

    def put(self, *buffers: Any, durable: bool = False) -> None:
        views = [*map(_bytes_of, buffers)]
        pieces = [view[at : at + BLOCK_BYTES] for view in views for at in range(0, len(view), BLOCK_BYTES)]
        self._send(lambda: pieces, sum(map(len, views)))

    def write_bytes(self, data: bytes) -> None:
        self.put(data)

    def upload(self, source: Path) -> None:
        """Write the bytes of the local file `source` as this object."""
        with source.open("rb") as file:
            self._send_file(file)

    @contextlib.contextmanager
    def replacing(self, *, durable: bool = False) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            with open(file.fileno(), "wb", closefd=False) as writer:
                yield writer
            self._send_file(file)

    def _send_file(self, file: IO[bytes]) -> None:
        def pieces() -> Iterator[bytes]:
            file.seek(0)
            return iter(functools.partial(file.read, BLOCK_BYTES), b"")

        self._send(pieces, file.seek(0, os.SEEK_END))

    def _send(self, pieces: Callable[[], Iterable[Any]], size: int) -> None:
        def send(filesystem: Any, path: str) -> None:
            if size <= BLOCK_BYTES:
                filesystem.pipe_file(path, b"".join(pieces()))
                return
            blocks = -(-size // (BLOCK_BYTES * _MOST_PIECES))
            file = filesystem.open(path, "wb", block_size=blocks * BLOCK_BYTES)
            try:
                for piece in pieces():
                    file.write(piece)
            except BaseException:
                # Closing the file would publish the pieces so far as if they were all.
                file.closed = True
                with contextlib.suppress(Exception):
                    file.discard()
                raise
            file.close()

        self._request(send)

    def create(self, data: bytes) -> bool:
        try:
            self._request(lambda fs, path: fs.pipe_file(path, data, mode="create"))
        except FileExistsError:
            # An earlier try of this same request may have arrived, and only its reply been lost.
            with contextlib.suppress(FileNotFoundError):
                return self.read_bytes() == data
            return False
        return True

    def copy_to(self, target: BucketPath) -> None:
        """Copy this object within its store, without downloading it."""
        self._request(lambda fs, path: fs.cp_file(path, target.url))

    def download(self, file: IO[bytes], check: Callable[[], object] = bool) -> None:
        """Write this object's bytes to the empty `file`. `check` is called between pieces, and may raise."""
        while True:
            version, size = self._version(), self.size()
            piece = bytearray(min(size, 2 * BLOCK_BYTES))
            for start in range(0, size, 2 * BLOCK_BYTES):
                check()
                view = memoryview(piece)[: size - start]
                file.write(view[: self.read_into(view, start)])
            if self._version() == version:
                return
            # The object was replaced meanwhile, so the pieces may be of two versions.
            file.seek(0)
            file.truncate()

    def _version(self) -> list[Any]:
        info = self._info()
        return [info.get(name) for name in ("size", "ETag", "etag", "generation")]

    def unlink(self, missing_ok: Literal[True]) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda fs, path: fs.rm_file(path))

    def remove_tree(self) -> None:
        with contextlib.suppress(OSError):
            in_parallel(lambda name: (self / name).unlink(missing_ok=True), self.sizes())

    @contextlib.contextmanager
    def local_copy(self) -> Iterator[Path]:
        with temporary_folder() as scratch:
            copy = scratch / self.name

            def fetch(name: str) -> None:
                if ".." in name.split("/") or name.startswith("/"):
                    raise OSError(f"{self} holds an object whose name leads out of it: {name}")
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                with (copy / name).open("wb") as file:
                    (self / name if name else self).download(file)

            in_parallel(fetch, self.sizes() or [""])
            yield copy


class _ObjectReader(io.RawIOBase):
    def __init__(self, path: BucketPath) -> None:
        self._path = path
        self._size = path.size()
        self._at = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = self._path.read_into(memoryview(buffer)[: max(0, self._size - self._at)], self._at)
        self._at += count
        return count

    def readall(self) -> bytes:
        start, self._at = self._at, self._size
        return self._path.read_range(start, self._size)


def in_parallel(request: Callable[[T], R], items: Iterable[T], threads: int = REQUESTS) -> list[R]:
    """Call `request` for each item, several at a time, and list the results."""
    items = list(items)
    if len(items) < 2:
        return [*map(request, items)]
    with ThreadPoolExecutor(threads, "pipectl request") as pool:
        try:
            results = pool.map(request, items)
        except RuntimeError:  # The main thread has ended, after which an executor takes no work.
            results = map(request, items)
        return list(results)


def _bytes_of(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of s3fs or gcsfs."""
    response = getattr(error.__cause__ or error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    return code if isinstance(code := getattr(error, "code", None), int) else None


def _is_denied(error: Exception) -> bool:
    # gcsfs raises a plain `OSError` for a 403.
    return isinstance(error, PermissionError) or (
        type(error) is OSError and str(error).startswith("Forbidden")
    )


def _is_passing(error: Exception) -> bool:
    status = _status(error)
    if status == 409:  # Two conditional writes met, and neither may have won.
        return True
    refused = isinstance(error, FileExistsError | NotImplementedError) or status in (400, 405, 412, 501)
    return not (refused or _is_denied(error) or is_lasting(error))
