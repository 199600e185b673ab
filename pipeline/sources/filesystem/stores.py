"""This module defines the interface through which files are listed, and implements it for the local disk."""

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
    """A file or folder in a store. `details` is whatever the store needs to make a `DataFile` of it."""

    name: str
    path: str
    is_folder: bool
    details: Any = None


class Store:
    """A place that holds files. It answers simple questions, and `Listing` applies the rules."""

    is_remote = True

    def lookup(self, path: str) -> DirectoryEntry | None:
        """The file or folder at exactly `path`, or `None`."""
        raise NotImplementedError

    def entries(self, folder: str, deep: bool = False) -> Iterable[DirectoryEntry]:
        """The files and folders in `folder`. `deep` is a hint that the folders below will be listed too."""
        raise NotImplementedError

    def files(self, entries: Iterable[DirectoryEntry]) -> list[DataFile]:
        """A `DataFile` for each of `entries` that is a regular file."""
        raise NotImplementedError

    def real_path(self, folder: str) -> str:
        """`folder` with links resolved, so that a loop of links can be noticed."""
        return folder

    def is_pattern(self, path: str) -> bool:
        return any(mark in path for mark in "*?[")

    def spelled(self, path: str) -> str:
        """Return `path` with any URL escapes decoded. Globs are matched and files are sorted in this form."""
        return path


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and not folder.endswith("/") else folder + name


class LocalStore(Store):
    """The local disk. `newest` is the latest ctime among the files that it has listed."""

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
        here = join(os.getcwd(), "")
        files = []
        for _, path, _, _ in entries:
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                self.newest = max(self.newest, status.st_ctime_ns)
                whole = path if path.startswith("/") else here + path
                name = path.removeprefix(here)
                version = local_version(status)
                files.append(DataFile(name, whole, status.st_size, self._retries, None, None, version))
        return files

    def real_path(self, folder: str) -> str:
        return os.path.realpath(folder)
