"""Where a sink's files go: their names, the hidden folder where they wait, and the lock on both."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

from pipeline.storage.locks import Lock, check_free
from pipeline.storage.paths import local_path

_STAGING = ".pipectl"
_SHARD = r"(?:-(\d{5,})-of-(\d{5,}))?"


class OutputLocation:
    """One file, or one shard's part files in a folder. `suffix` is that of parts, such as `.jsonl.gz`."""

    def __init__(self, path: str, suffix: str, shard: tuple[int, int]) -> None:
        self.shown = path
        self._path = local_path(path, "the output").resolve()
        self.single = bool(Path(path).suffix) and not path.endswith(os.sep) and not self._path.is_dir()
        self.folder = self._path.parent if self.single else self._path
        self._suffix = suffix
        self._shard = shard
        self._stem = "part" if shard[1] == 1 else f"part-{shard[0]:05}-of-{shard[1]:05}"
        self._format = "." + suffix.split(".")[1]
        name = self._path.name if self.single else self._stem + self._format
        self.staging = self.folder / f".{name}{_STAGING}"
        self._lock: Lock | None = None

    def file(self, index: int) -> Path:
        return self._path if self.single else self.folder / f"{self._stem}-{index:05}{self._suffix}"

    def existing(self) -> list[Path]:
        """The files that this output would replace or be confused with. Other shards' parts are not."""
        if self.single:
            return [self._path] if self._path.exists() else []
        pattern = re.compile(rf"part{_SHARD}-\d{{5,}}{re.escape(self._format)}(?:\.gz|\.zst)?")
        return self._overlapping(pattern)

    def _overlapping(self, pattern: re.Pattern[str]) -> list[Path]:
        index, count = self._shard
        return [
            self.folder / match[0]
            for match in map(pattern.fullmatch, sorted(os.listdir(self.folder)))
            if match and (int(match[2] or 1) != count or int(match[1] or 0) == index)
        ]

    def lock(self) -> bool:
        """Take the place until `unlock` or the end of the process. Raises `Busy`.

        Returns whether the file system has locks, which some of those on clusters do not.
        """
        self._lock = Lock(self.staging / "lock")
        if not self.single:
            for other in self._overlapping(
                re.compile(rf"\.part{_SHARD}{re.escape(self._format + _STAGING)}")
            ):
                if other != self.staging:
                    check_free(other / "lock")
        return self._lock.enforced

    def lost(self) -> bool:
        """Whether another run has taken the place over, on a file system without locks."""
        return self._lock is not None and self._lock.lost()

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.closing(lock), contextlib.suppress(OSError):
                if not lock.lost():
                    (self.staging / "lock").unlink()
                    self.staging.rmdir()

    def sweep(self, own: Path, unless: str | None = None) -> None:
        """Remove what other runs left waiting, except the folders that hold a file named `unless`."""
        for folder in self.staging.iterdir():
            if folder != own and folder.is_dir() and not (unless and (folder / unless).exists()):
                shutil.rmtree(folder)
