"""The few questions that finding files asks of a local disk, an fsspec file system or an HTTP server."""

from __future__ import annotations

import contextlib
import os
import stat
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.definition.context import Context
from pipeline.sources.filesystem.data_file import DataFile, without_secrets
from pipeline.sources.filesystem.requests import REQUESTS, Retries, each, retrying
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


class FsspecStore(Store):
    def __init__(self, filesystem: Any, retries: Retries) -> None:
        self._filesystem = filesystem
        self._retries = retries
        self._listed: dict[str, list[DirectoryEntry]] = {}

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        from pipeline.sources.filesystem.remote import exclusive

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
        from pipeline.sources.filesystem.remote import size_and_version

        return [
            self._file(entry.path, *size_and_version(self._filesystem, entry.details)) for entry in entries
        ]

    def _file(self, path: str, size: int | None, version: Any) -> DataFile:
        name = without_secrets(self._filesystem.unstrip_protocol(path))
        return DataFile(name, path, size, self._retries, self._filesystem, None, version)


class WebStore(FsspecStore):
    """A folder is a page of links, which say nothing of their files' sizes."""

    def __init__(self, filesystem: Any, retries: Retries, context: Context) -> None:
        super().__init__(filesystem, retries)
        self._context = context

    def _describe(self, url: str) -> Any:
        from pipeline.sources.filesystem.web import describe_settled

        return retrying(lambda: describe_settled(self._filesystem, url, self._retries), self._retries)

    def lookup(self, path: str) -> DirectoryEntry | None:
        if path.endswith("/"):
            return DirectoryEntry("", path, True)
        if "*" in path.partition("?")[0]:
            return None
        try:
            found = self._describe(path)
        except FileNotFoundError:
            return None
        return DirectoryEntry(path.rpartition("/")[2], path, found.is_folder, found)

    def entries(self, folder: str, deep: bool = False) -> list[DirectoryEntry]:
        return super().entries(join(folder, ""))

    def _list(self, folder: str) -> Iterator[DirectoryEntry]:
        found, plain = {}, self.spelled(folder)
        for link in self._ask("ls", folder, detail=False):
            # Other links lead up, further down, or to the same page in another order.
            link = urllib.parse.urljoin(folder, link).partition("#")[0]
            name = self.spelled(link).removeprefix(plain).removesuffix("/")
            if "?" not in link and name and "/" not in name:
                found[name] = DirectoryEntry(name, link.removesuffix("/"), link.endswith("/"))
        return iter(found.values())

    def files(self, entries: Iterable[DirectoryEntry]) -> list[DataFile]:
        def file(entry: DirectoryEntry) -> list[DataFile]:
            found = entry.details or self._describe(entry.path)
            return [] if found.is_folder else [self._file(entry.path, found.size, found.version or {})]

        listed: Sequence[DirectoryEntry] = list(entries)
        return [found for some in each(self._context, file, listed, len(listed) > 1) for found in some]

    def is_pattern(self, path: str) -> bool:
        return any(mark in path.partition("?")[0] for mark in "*[")

    def spelled(self, path: str) -> str:
        return urllib.parse.unquote(path)


def open_url(url: str, options: Mapping[str, Any], retries: Retries, context: Context) -> tuple[Store, str]:
    """The store that `url` is in, and its path there."""
    import fsspec

    is_web = url.startswith(("http://", "https://"))
    if is_web:
        from pipeline.sources.filesystem.web import with_timeouts

        options = with_timeouts(options)
    elif url.startswith(("s3://", "s3a://")):
        # The client would otherwise keep to ten connections.
        pool = {"max_pool_connections": 4 * REQUESTS, **(options.get("config_kwargs") or {})}
        options = {**options, "config_kwargs": pool}
    filesystem, path = retrying(lambda: fsspec.core.url_to_fs(url, **options), retries)
    filesystem.invalidate_cache()
    if url.startswith("tar://") and path.partition("/")[0] != "." and filesystem.isdir("."):
        # Every name in an archive that was packed from "." starts with that.
        path = f"./{path}".removesuffix("/")
    return WebStore(filesystem, retries, context) if is_web else FsspecStore(filesystem, retries), path
