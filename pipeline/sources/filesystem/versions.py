"""Detects that a file has changed since it was listed, by its version: its times, or a store's checksum."""

from __future__ import annotations

import datetime
import os
import struct
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

from pipeline.errors import StageError

Version: TypeAlias = bytes | str | dict[int, tuple[int, int]] | None
"""A local file's `local_version`, or a remote one's `remote_version`.

A file on an HTTP server that names no version has a dict, of checksums of the blocks that have been read.
"""

# The times of the last write and of the last change of any kind, the inode, and a hash of mode and owner.
_LOCAL = struct.Struct("<2Q2I")
_CHECKSUMS = ("md5Hash", "crc32c", "ETag", "etag", "blob_id", "CRC")
_TIMES = ("mtime", "created", "last_modified", "LastModified", "Last-Modified", "modify")


class FileChanged(StageError):
    """A file changed during the run. It is no `DataError`, because `max_errors` must not skip it."""

    @classmethod
    def of(cls, name: str, how: str) -> FileChanged:
        return cls(
            f'the file "{name}" {how} since the run began, so old and new data would be mixed; put the old '
            "file back and resume, or start a new run once the file is complete"
        )


def check_size(name: str, listed: int | None, found: int | None) -> None:
    if listed is not None and found is not None and found != listed:
        raise FileChanged.of(name, f"has changed from {listed:,} to {found:,} bytes")


def local_version(status: os.stat_result) -> bytes:
    access = hash((status.st_mode, status.st_uid, status.st_gid, status.st_nlink))
    return _LOCAL.pack(
        status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64, status.st_ino % 2**32, access % 2**32
    )


def check_local(name: str, size: int | None, version: Version, status: os.stat_result) -> None:
    check_size(name, size, status.st_size)
    if not isinstance(version, bytes) or (found := local_version(status)) == version:
        return
    # Inodes are not compared, because some network file systems number their files anew.
    (old_mtime, old_ctime, _, old_access), (mtime, ctime, _, access) = map(_LOCAL.unpack, (version, found))
    # A writer can put the mtime back, but not the ctime, which chmod and ln move as well.
    if mtime != old_mtime or (ctime != old_ctime and access == old_access) or not status.st_nlink:
        raise FileChanged.of(name, "has changed")


def kept_by_a_move(version: bytes | str) -> bytes | str:
    """The part of a version that `mv`, `rsync -a` or a copy within an object store leaves as it is."""
    return version[:8] if isinstance(version, bytes) else version


def kept_by_a_rename(version: bytes) -> tuple[int, int]:
    """The time of a local file's last write, and its inode."""
    mtime, _, inode, _ = _LOCAL.unpack(version)
    return mtime, inode


def wait_for_next_tick(ctime_ns: int) -> None:
    """Wait until a write would get a later time than `ctime_ns`. File systems' clocks move in steps."""
    tick = 0.011 if ctime_ns % 10**9 else 2
    if abs(age := time.time() - ctime_ns / 1e9) < tick:
        time.sleep(tick - max(age, 0))


def remote_version(details: Mapping[str, Any]) -> str | None:
    """The checksum in a file's details, or failing that its times, as lines of `key=value`."""
    keys = [key for key in _CHECKSUMS if details.get(key)][:1] or [key for key in _TIMES if details.get(key)]
    return "\n".join(f"{key}={_text(details[key])}" for key in keys) or None


def _text(value: Any) -> str:
    """Format a time or an ETag in one standard way.

    Listings, single requests and servers that compress each write the same value differently.
    """
    if isinstance(value, datetime.datetime):
        return str(value.timestamp())
    return str(value).removeprefix("W/").strip('"').removesuffix("-gzip")


def check_remote(name: str, version: Version, found: str | None) -> None:
    if isinstance(version, str) and found not in (None, version):
        old, new = (dict(line.split("=", 1) for line in str(text).split("\n")) for text in (version, found))
        if any(old[key] != new[key] for key in old.keys() & new.keys()):
            raise FileChanged.of(name, "has changed")
