"""Exactly-once output to files, for any format.

Part `k` starts as `k.spool` in a hidden folder of the run's own, becomes the finished file `k.ready` there,
and is renamed into place once a checkpoint covers it. Any one of the three is enough to put the part back as
it was at an earlier checkpoint. No published file is removed before the output is complete.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.data.columns import Data, take
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Writer
from pipeline.errors import CheckpointError, StageError
from pipeline.sinks.encoder import Encoder, Extent, Spool
from pipeline.storage.atomic import commit, move, sync
from pipeline.storage.locks import Lock, check_free
from pipeline.storage.paths import local_path

_STAGING = ".pipectl"
_SHARD = r"(?:-(\d{5,})-of-(\d{5,}))?"
VERSION = 1
_CHECKPOINTED = "checkpointed"


class OutputLocation:
    """Where a sink's files go: their names, the hidden folder where they wait, and the lock on both.

    It is one file, or one shard's part files in a folder. `suffix` is that of the parts, such as `.jsonl.gz`.
    """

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
        """List the files that this output would replace or be confused with, but not other shards' parts."""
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
        """Lock the output until `unlock` or the end of the process. Raises `Busy`.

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
        """Whether another run has taken the output over, on a file system without locks."""
        return self._lock is not None and self._lock.lost()

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            with contextlib.closing(lock), contextlib.suppress(OSError):
                if not lock.lost():
                    (self.staging / "lock").unlink()
                    self.staging.rmdir()

    def sweep(self, work: Path, unless: str | None = None) -> None:
        """Remove the staging folders other than `work`, except those that hold a file named `unless`."""
        for folder in self.staging.iterdir():
            if folder != work and folder.is_dir() and not (unless and (folder / unless).exists()):
                shutil.rmtree(folder)


@contextlib.contextmanager
def naming_disk_errors(location: str) -> Iterator[None]:
    """Turn a fault of the disk into an error that names the output."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise StageError(f"cannot write {location}: {cause}") from error


def check_version(state: Any, location: str) -> None:
    if state["version"] != VERSION:
        raise CheckpointError(
            f"the checkpoint's record of {location} has version {state['version']}, "
            f"but this release reads version {VERSION}"
        )


class FileWriter(Writer):
    """Writes a sink's rows to a `location` that is already locked. Call `start` or `resume` first.

    `close` unlocks the location, and keeps the unpublished rows only if a checkpoint may refer to them.
    """

    def __init__(
        self,
        location: OutputLocation,
        encoder: Encoder,
        context: Context,
        part_rows: int | None,
        part_bytes: int | None,
    ) -> None:
        self._location = location
        self._encoder = encoder
        self._context = context
        self._most_rows = part_rows or math.inf
        self._most_bytes = part_bytes or math.inf
        self._work = location.staging / os.urandom(8).hex()
        self._sizes: list[int] = []
        self._extent = Extent()
        self._spool: Spool | None = None
        self._replacing = False
        # None until the output ends. Then the size of the last part, or -1 if it was empty and not written.
        self._last: int | None = None
        # How many finished parts a checkpoint covers, and how many of those are in place.
        self._covered = 0
        self._published = 0
        self._ending = False
        self._failure: BaseException | None = None

    def start(self, replacing: bool) -> None:
        """Begin anew. If `replacing`, nothing is published until all is ready."""
        self._replacing = replacing
        self._location.sweep(self._work, unless=_CHECKPOINTED)

    def resume(self, state: Any) -> None:
        check_version(state, self._location.shown)
        self._work = self._location.staging / state["run"]
        self._sizes = list(state["sizes"])
        self._extent = Extent(*state["open"])
        self._replacing = state["replacing"]
        self._last = state["last"]
        self._encoder.restore(state["format"])
        if self._last is not None and not self._work.exists():
            # The run has finished. A change to its output since then matters only if it writes more.
            if problem := self._changed(self._finished_sizes()):
                self._context.warn(f"this run has already written its output, but {problem}")
        elif self._last is None or self._staged("spool").exists() or self._changed(self._finished_sizes()):
            self._rewind()
        else:
            self._discard(len(self._finished_sizes()))

    def write(self, data: Data, keys: Keys) -> None:
        with self._working():
            if len(data) and self._last is not None:
                self._rewind()
            done = 0
            while done < len(data):
                extent = self._extent
                rest = range(done, int(min(len(data), done + self._most_rows - extent.rows)))
                room = self._most_bytes - extent.size
                done += self._encoder.append(self._open(), take(data, rest), keys.take(rest), room)
                if extent.rows >= self._most_rows or extent.size >= self._most_bytes:
                    self._sizes.append(self._seal())
                    self._extent = Extent()

    def prepare(self, final: bool) -> Any:
        with self._working():
            if self._location.lost():
                raise StageError(f"cannot write {self._location.shown}: another run has taken it over")
            if self._last is None:
                self._work.mkdir(exist_ok=True)
                if final:
                    self._last = self._seal() if self._extent.rows or not self._sizes else -1
                elif self._spool is not None:
                    self._spool.file.flush()
                    sync(self._staged("spool"))
                if self._context.run_dir is not None:
                    (self._work / _CHECKPOINTED).touch()
                    for folder in (self._work, self._location.staging, self._location.folder):
                        sync(folder)
        self._ending = self._last is not None
        self._covered = len(self._finished_sizes()) if self._ending or not self._replacing else 0
        return {
            "version": VERSION,
            "run": self._work.name,
            "sizes": list(self._sizes),
            "open": list(dataclasses.astuple(self._extent)),
            "last": self._last,
            "replacing": self._replacing,
            "format": self._encoder.state(),
        }

    def commit(self) -> None:
        location = self._location
        if not self._work.exists() or not (self._ending or self._published < self._covered):
            return
        with naming_disk_errors(location.shown):
            location.sweep(self._work)
            for index in range(self._published, self._covered):
                if (ready := self._staged("ready", index)).exists():
                    move(ready, location.file(index))
            self._published = self._covered
            if self._ending:
                for surplus in set(location.existing()) - set(map(location.file, range(self._covered))):
                    surplus.unlink(missing_ok=True)
            sync(location.folder)
            if self._ending:
                shutil.rmtree(self._work)

    def close(self, resumable: bool) -> None:
        if self._spool is not None:
            # What a checkpoint refers to is on disk already, so a full disk loses nothing here.
            with contextlib.suppress(OSError):
                self._spool.file.close()
        if not resumable or not (self._work / _CHECKPOINTED).exists():
            shutil.rmtree(self._work, ignore_errors=True)
        self._location.unlock()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        # After a failure the spool may hold a part of a chunk, which no position describes.
        if self._failure is not None:
            raise self._failure
        try:
            with naming_disk_errors(self._location.shown):
                yield
        except BaseException as error:
            self._failure = error
            raise

    def _staged(self, stage: str, index: int | None = None) -> Path:
        return self._work / f"{len(self._sizes) if index is None else index}.{stage}"

    def _finished(self, index: int) -> Path:
        ready = self._staged("ready", index)
        return ready if ready.exists() else self._location.file(index)

    def _finished_sizes(self) -> list[int]:
        return self._sizes if self._last is None or self._last < 0 else [*self._sizes, self._last]

    def _open(self) -> Spool:
        if self._spool is None:
            self._work.mkdir(exist_ok=True)
            self._spool = Spool(self._staged("spool").open("ab"), self._extent)
        return self._spool

    def _seal(self) -> int:
        """Turn the open part into a finished file, and return its size."""
        spool = self._open()
        path, ready = self._staged("spool"), self._staged("ready")
        self._encoder.end(spool)
        spool.file.close()
        self._spool = None
        draft = path if self._encoder.direct else self._staged("draft")
        if draft != path:
            self._encoder.finish(path, draft)
        commit(draft, ready)
        if draft != path:
            path.unlink()
        return ready.stat().st_size

    def _changed(self, sizes: list[int]) -> str | None:
        """Describe the first finished part that is missing or lacks its size in `sizes`, or return None."""
        for index, size in enumerate(sizes):
            path = self._finished(index)
            if not path.exists():
                return f"{path} is missing"
            if path.stat().st_size != size:
                return f"{path} has been changed"
        return None

    def _rewind(self) -> None:
        """Make the open part a spool again, as it was at the checkpoint, and forget what came after."""
        if problem := self._changed(self._sizes):
            raise self._cannot_resume(problem)
        path = self._staged("spool")
        extent = self._extent
        if not extent.length:
            path.unlink(missing_ok=True)
        elif path.exists() and (length := self._encoder.cut_point(path, extent)) is not None:
            os.truncate(path, length)
            extent.length = length
        else:
            self._recover(path)
        self._work.mkdir(exist_ok=True)
        (self._work / _CHECKPOINTED).touch()
        self._discard(len(self._sizes), keep=path)
        self._last = None
        self._ending = False

    def _recover(self, path: Path) -> None:
        """Rebuild the spool at `path` from the first rows of a longer spool, or of the finished part."""
        source = path if path.exists() else self._finished(len(self._sizes))
        if not source.exists():
            raise self._cannot_resume(f"the unfinished rows in {self._work} are missing")
        # The draft is outside the run's folder, whose presence says that there is something to publish.
        draft = self._location.staging / "draft"
        try:
            with draft.open("wb") as file:
                spool = Spool(file)
                try:
                    self._encoder.recover(source, source != path, self._extent, spool)
                except (OSError, ValueError, EOFError, zlib.error) as error:
                    if getattr(error, "errno", None):
                        raise
                    raise self._cannot_resume(f"{source} cannot be read ({error})") from error
            if spool.extent.digest != self._extent.digest:
                raise self._cannot_resume(f"{source} has been changed")
            self._work.mkdir(exist_ok=True)
            commit(draft, path)
        finally:
            draft.unlink(missing_ok=True)
        self._extent.length = spool.extent.length

    def _discard(self, first: int, keep: Path | None = None) -> None:
        """Remove the staged files, except `keep` and the finished parts before number `first`."""
        for path in self._work.glob("*.*"):
            if path != keep and (path.suffix != ".ready" or int(path.stem) >= first):
                path.unlink()

    def _cannot_resume(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"cannot go on writing {self._location.shown}: {problem} since the checkpoint; "
            "put it back, or start again with a new run folder and overwrite=True"
        )
