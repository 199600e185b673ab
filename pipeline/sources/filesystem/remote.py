"""Lists and reads files through fsspec, with a faster way to read from S3."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec

from pipeline.sources.filesystem.data_file import Connection, DataFile, without_secrets
from pipeline.sources.filesystem.requests import POLL_SECONDS, REQUESTS, Retries, retrying
from pipeline.sources.filesystem.stores import DirectoryEntry, Store, join
from pipeline.sources.filesystem.versions import check_remote, check_size, remote_version

T = TypeVar("T")

# fsspec shows no progress within a request, so a stall is known only by how long all of it takes.
_REQUEST_SECONDS = 60
_SLOWEST_RATE = 100_000
_MOST_STEPS = 8
_THREAD_SAFE = {"file", "memory", "hf", "hdfs", "webhdfs", "github"}
_LOCKS: dict[type, threading.RLock] = {}


class FsspecStore(Store):
    """The fsspec file system of `url`. `path` is the URL's path within it."""

    def __init__(self, url: str, options: Mapping[str, Any], retries: Retries) -> None:
        if url.startswith(("s3://", "s3a://")):
            # The client would otherwise keep to ten connections.
            pool = {"max_pool_connections": 4 * REQUESTS, **(options.get("config_kwargs") or {})}
            options = {**options, "config_kwargs": pool}
        filesystem, path = retrying(lambda: fsspec.core.url_to_fs(url, **options), retries)
        filesystem.invalidate_cache()
        if url.startswith("tar://") and path.partition("/")[0] != "." and filesystem.isdir("."):
            # Every name in an archive that was packed from "." starts with that.
            path = f"./{path}".removesuffix("/")
        self.path: str = path
        self._filesystem = filesystem
        self._connection: type[Connection] = (
            S3Connection if "s3" in _protocols(filesystem) else FsspecConnection
        )
        self._retries = retries
        self._listed: dict[str, list[DirectoryEntry]] = {}

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        with exclusive(self._filesystem):
            return retrying(lambda: getattr(self._filesystem, method)(path, **options), self._retries)

    def lookup(self, path: str) -> DirectoryEntry | None:
        try:
            details = self._ask("info", path)
        except FileNotFoundError as error:
            if getattr(error.__cause__, "status", 404) != 404 or isinstance(error.__cause__, ConnectionError):
                raise
            return None
        # Some tools mark a folder with an empty object of its name.
        may_mark = self._filesystem.async_impl and details.get("size") == 0
        is_folder = details["type"] == "directory" or bool(may_mark and self.entries(path, deep=True))
        return DirectoryEntry(path.rpartition("/")[2], path, is_folder, details)

    def entries(self, folder: str, deep: bool = False) -> list[DirectoryEntry]:
        if folder not in self._listed:
            self._listed[folder] = []
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                # An object store lists everything below a prefix in far fewer requests than folder by folder.
                if deep and self._filesystem.async_impl:
                    self._list_tree(folder)
                else:
                    self._listed[folder] = list(self._list(folder))
        return self._listed[folder]

    def _list(self, folder: str) -> Iterator[DirectoryEntry]:
        for details in self._ask("ls", folder, detail=True):
            path = details["name"].rstrip("/")
            # An object whose name ends in a slash only marks its folder.
            if path != folder.rstrip("/"):
                is_folder = details["type"] == "directory" or path != details["name"]
                yield DirectoryEntry(path.rpartition("/")[2], path, is_folder, details)

    def _list_tree(self, folder: str) -> None:
        tree: dict[str, list[DirectoryEntry]] = {folder: []}
        for path, details in self._ask("find", folder, detail=True).items():
            if details["type"] == "directory" or path.endswith("/") or not path.startswith(join(folder, "")):
                continue
            is_folder, known = False, False
            while not known:
                parent, _, name = path.rpartition("/")
                parent = parent if len(parent) > len(folder) else folder
                known = parent in tree
                tree.setdefault(parent, []).append(DirectoryEntry(name, path, is_folder, details))
                path, is_folder = parent, True
        for parent, inside in tree.items():
            self._listed[parent] = [
                entry
                for entry in inside
                if entry.is_folder or entry.path not in tree or entry.details["size"]
            ]

    def files(self, entries: Iterable[DirectoryEntry]) -> list[DataFile]:
        return [
            self._file(entry.path, *size_and_version(self._filesystem, entry.details)) for entry in entries
        ]

    def _file(self, path: str, size: int | None, version: Any) -> DataFile:
        name = without_secrets(self._filesystem.unstrip_protocol(path))
        return DataFile(name, path, size, self._retries, self._filesystem, None, version, self._connection)


def _protocols(filesystem: Any) -> set[str]:
    protocol = type(filesystem).protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


def exclusive(filesystem: Any) -> contextlib.AbstractContextManager[Any]:
    """A lock around a file system that may not be thread-safe, as `tar` is not; otherwise a null context."""
    while (inner := getattr(filesystem, "fs", None)) is not None and hasattr(inner, "async_impl"):
        filesystem = inner
    if filesystem.async_impl or _protocols(filesystem) & _THREAD_SAFE:
        return contextlib.nullcontext()
    return _LOCKS.setdefault(type(filesystem), threading.RLock())


def wait_for(request: Coroutine[Any, Any, T], filesystem: Any, retries: Retries) -> T:
    """Run `request` on fsspec's event loop and return its result. Cancelling the run cancels the request."""
    future = asyncio.run_coroutine_threadsafe(request, filesystem.loop)
    try:
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
            retries.check()
        return future.result()
    finally:
        future.cancel()


def size_and_version(filesystem: Any, details: Mapping[str, Any]) -> tuple[int | None, str | None]:
    """A file's size and version, from the `details` that fsspec's `info` or `ls` gave."""
    # Google's store unpacks such an object as it sends it, so neither its size nor a range applies.
    size = None if details.get("contentEncoding") == "gzip" else details.get("size")
    lines = [remote_version(details), _archive_version(getattr(filesystem, "fo", None))]
    return size, "\n".join(filter(None, lines)) or None


def _archive_version(archive: Any) -> str | None:
    """The version of the archive that a file is in. The member's own details would not show a rewrite."""
    if hasattr(archive, "details"):
        return f"archive={remote_version(archive.details)!r}"
    with contextlib.suppress(OSError, AttributeError):
        return f"archive={os.fstat(archive.fileno()).st_mtime_ns}"
    return None


class BufferedConnection(Connection):
    """Keeps the block that it fetched last, so that small reads do not each cost a request."""

    _start = 0
    _block = b""

    def fetch(self, at: int, size: int) -> tuple[int, bytes]:
        """Fetch a block that holds byte `at`, unless the file ends before that. Returns `(offset, block)`."""
        raise NotImplementedError

    def read(self, at: int, size: int) -> bytes:
        if not 0 <= at - self._start < len(self._block):
            ahead = self.step
            if at == self._start + len(self._block):
                ahead = min(max(ahead, 2 * len(self._block)), _MOST_STEPS * self.step)
            wanted = max(size, ahead)
            if self.file.size is not None:
                wanted = min(wanted, self.file.size - at)
            self._start, self._block = self.fetch(at, wanted)
        return self._block[at - self._start : at - self._start + size]


class FsspecConnection(BufferedConnection):
    """Reads from any fsspec file system, and asks for the file's version after each block."""

    _handle: Any = None
    _whole: bytes | None = None

    def fetch(self, at: int, size: int) -> tuple[int, bytes]:
        try:
            with exclusive(self.file.filesystem):
                fetched = self._fetch(at, size)
        except Exception:
            # A file that has shrunk gives errors of many kinds.
            with contextlib.suppress(OSError):
                self.verify()
            raise
        self.verify()
        return fetched

    def _fetch(self, at: int, size: int) -> tuple[int, bytes]:
        file, filesystem = self.file, self.file.filesystem
        if file.size is None:
            if self._whole is None:
                self._whole = bytes(filesystem.cat_file(file.path))
            return 0, self._whole
        if _is_async(filesystem):
            return at, bytes(self._await(filesystem._cat_file(file.path, start=at, end=at + size), size))
        if self._handle is None:
            self._handle = filesystem.open(file.path, "rb")
        self._handle.seek(at)
        return at, self._handle.read(size)

    def _await(self, request: Coroutine[Any, Any, T], size: int = 0) -> T:
        limited = asyncio.wait_for(request, _REQUEST_SECONDS + size / _SLOWEST_RATE)
        return wait_for(limited, self.file.filesystem, self.file.retries)

    def verify(self) -> None:
        file, filesystem = self.file, self.file.filesystem
        with exclusive(filesystem):
            filesystem.invalidate_cache(file.path)
            if _is_async(filesystem):
                details = self._await(filesystem._info(file.path))
            else:
                details = filesystem.info(file.path)
            size, version = size_and_version(filesystem, details)
        check_size(file.name, file.size, size)
        check_remote(file.name, file.version, version)

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            with exclusive(self.file.filesystem):
                handle.close()


def _is_async(filesystem: Any) -> bool:
    """Whether `filesystem` has usable coroutine methods, which fsspec names with a leading underscore."""
    return bool(type(filesystem).async_impl) and not hasattr(filesystem, "fs")


class S3Connection(FsspecConnection):
    """Reads from S3.

    Each response names the file's version, so a block needs no second request to check it.
    """

    def fetch(self, at: int, size: int) -> tuple[int, bytes]:
        try:
            return at, wait_for(self._get(at, size), self.file.filesystem, self.file.retries)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                self.verify()
            raise

    async def _get(self, at: int, size: int) -> bytes:
        file, filesystem = self.file, self.file.filesystem
        bucket, key, version = filesystem.split_path(file.path)
        options = {**filesystem.req_kw, **({"VersionId": version} if version else {})}
        response = await filesystem._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=f"bytes={at}-{at + size - 1}", **options
        )
        try:
            total = response.get("ContentRange", "").rpartition("/")[2]
            check_size(file.name, file.size, int(total) if total.isdigit() else None)
            check_remote(file.name, file.version, remote_version({"ETag": response.get("ETag")}))
            return bytes(await response["Body"].read())
        finally:
            response["Body"].close()
