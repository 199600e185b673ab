"""Finds and opens the event files at a path or an fsspec URL."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pipeline.events.errors import EventLogError
from pipeline.formats.framing import Readable


class LogFile(NamedTuple):
    run: str
    path: str
    size: int | None


class Location:
    """One event file, or a folder with event files at any depth."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import fsspec

        self.name = os.fspath(path)
        if "://" not in self.name:
            self._files, self._root = fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))
            return
        try:
            self._files, self._root = fsspec.url_to_fs(self.name)
        except (ImportError, ValueError) as error:
            raise EventLogError(f"cannot read {self.name}: {error}") from error

    def listing(self) -> list[LogFile]:
        """The files as they are now, by run and then in the order in which they were written."""
        files, root = self._files, self._root.rstrip("/") or "/"
        try:
            files.invalidate_cache()
            # A web server calls a folder's index page a file, so the name decides where it can.
            if ("tfevents" in posixpath.basename(root) or not files.isdir(root)) and files.isfile(root):
                return [LogFile(".", root, None)]
            found = files.find(root, detail=True)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise EventLogError(f"cannot list {self.name}: {error}") from error
        return sorted(
            LogFile(
                posixpath.dirname(path).removeprefix(root).strip("/") or ".",
                path,
                None if details.get("islink") else details.get("size"),
            )
            for path, details in found.items()
            if "tfevents" in posixpath.basename(path)
        )

    def missing(self) -> EventLogError:
        if self._files.exists(self._root):
            return EventLogError(f'{self.name} holds no event files (files with "tfevents" in their names)')
        return EventLogError(f"{self.name} does not exist")

    @contextmanager
    def open(self, file: LogFile, offset: int, block_size: int) -> Iterator[Readable]:
        try:
            with self._files.open(file.path, "rb", block_size=block_size) as stream:
                if offset:
                    stream.seek(offset)
                yield stream
        # fsspec raises ValueError for a web server that cannot send part of a file.
        except (OSError, ValueError) as error:
            raise EventLogError(f"cannot read {file.path}: {error}") from error
