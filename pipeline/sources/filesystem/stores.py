"""The few questions that finding files asks of a local disk, an fsspec file system or an HTTP server."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.requests import Retries
from pipeline.sources.filesystem.versions import local_version


class DirectoryEntry(NamedTuple):
    """A file or folder. `details` are the store's own."""

    name: str
    path: str
    is_folder: bool
    details: Any = None


class Store:
    is_remote = True

    def lookup(self, path: str) -> DirectoryEntry | None:
        """What is at exactly `path`, if anything is."""
        raise NotImplementedError

    def entries(self, folder: str, deep: bool = False) -> Iterable[DirectoryEntry]:
        """What is in `folder`. `deep` says that the folders below it will be asked for as well."""
        raise NotImplementedError

    def files(self, entries: Iterable[DirectoryEntry]) -> list[DataFile]:
        raise NotImplementedError

    def real_path(self, folder: str) -> str:
        """The same for all the paths that lead to one folder."""
        return folder

    def is_pattern(self, path: str) -> bool:
        return any(mark in path for mark in "*?[")

    def spelled(self, path: str) -> str:
        """`path` with its names as the user wrote them."""
        return path


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and not folder.endswith("/") else folder + name


class LocalStore(Store):
    """`newest` is the latest ctime of the files that it has given."""

    is_remote = False

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self.newest = 0

    def lookup(self, path: str) -> DirectoryEntry | None:
        return (
            DirectoryEntry(os.path.basename(path), path, os.path.isdir(path))
            if os.path.exists(path)
            else None
        )

    def entries(self, folder: str, deep: bool = False) -> Iterator[DirectoryEntry]:
        prefix = join(folder, "")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder or ".") as found:
            for entry in found:
                yield DirectoryEntry(entry.name, prefix + entry.name, entry.is_dir())

    def files(self, entries: Iterable[DirectoryEntry]) -> list[DataFile]:
        here, files = join(os.getcwd(), ""), []
        for _, path, _, _ in entries:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                self.newest = max(self.newest, status.st_ctime_ns)
                whole = path if path.startswith("/") else here + path
                name, version = path.removeprefix(here), local_version(status)
                files.append(DataFile(name, whole, status.st_size, self._retries, None, None, version))
        return files

    def real_path(self, folder: str) -> str:
        return os.path.realpath(folder)
