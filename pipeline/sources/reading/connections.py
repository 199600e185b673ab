"""Reading ranges of a file's stored bytes. Whatever is read belongs to the version that was listed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from pipeline.sources.reading.versions import check_local

if TYPE_CHECKING:
    from pipeline.sources.reading.streams import DataFile


class Connection:
    """One reader's way to a file. After any fault it is closed, and may then be used again."""

    def __init__(self, file: DataFile) -> None:
        self.file = file

    def read(self, at: int, size: int) -> bytes:
        """At most `size` bytes from offset `at`, and none only at the end. Raises `FileChanged`."""
        raise NotImplementedError

    def verify(self) -> None:
        """Ask the file system whether the file is still the same, and raise `FileChanged` if it is not."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of descriptors and responses."""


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


def protocols(filesystem: Any) -> set[str]:
    protocol = type(filesystem).protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)


def connect(file: DataFile, step: int) -> Connection:
    """A remote file is fetched `step` bytes or more at a time."""
    if file.filesystem is None:
        return LocalConnection(file)
    from pipeline.sources.reading.remote import FsspecConnection, S3Connection
    from pipeline.sources.reading.web import WebConnection

    names = protocols(file.filesystem)
    kind = WebConnection if "http" in names else S3Connection if "s3" in names else FsspecConnection
    return kind(file, step)
