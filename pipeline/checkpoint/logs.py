"""State that is too large to write at every checkpoint, but only grows, such as the set that `unique` keeps.

A stage appends to an `AppendLog`, and puts a `LogPrefix` under `LOG` in its state. A checkpoint adds the new
bytes to the run folder and names them, while the position of `run.position()` holds them all.
"""

from __future__ import annotations

import dataclasses
import io
import os
import zlib
from collections.abc import Callable
from typing import Any

from pipeline.checkpoint.record import Damaged
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.data.position import LOG
from pipeline.errors import CheckpointError
from pipeline.storage.atomic import sync
from pipeline.storage.bucket import BLOCK_BYTES
from pipeline.storage.local import LocalPath
from pipeline.storage.paths import Location
from pipeline.storage.segments import Segments

_FOLDER = "seen"


class AppendLog:
    """Bytes that a stage appends to `data`. Another thread may save a prefix of them meanwhile."""

    def __init__(self, data: bytes | memoryview = b"") -> None:
        self.data = bytearray(data)
        self._name = os.urandom(8).hex()
        self._segments: Segments | None = None
        self._saved = self._checksum = 0

    @classmethod
    def load(cls, stored: Any, run_dir: Location | None) -> AppendLog:
        """The log that a position has under `LOG`, to append to. `run_dir` has the position's checkpoint."""
        if not isinstance(stored, dict):
            return cls(bytes(stored))
        if run_dir is None:
            raise CheckpointError("the values that unique has seen are in the run folder, so it is needed")
        folder, length = run_dir / _FOLDER / stored["name"], stored["length"]
        segments, file = Segments(folder), io.BytesIO()
        try:
            segments.fetch(stored["segments"], file, length)
        except OSError as error:
            raise CheckpointError(f"{folder} cannot be read: {error}") from None
        log = cls(file.getbuffer())
        if len(log.data) != length or zlib.crc32(log.data) != stored["checksum"]:
            raise CheckpointError(
                f"the values that unique has seen are missing from {folder}, or have been changed; put them "
                "back, or start again with a new run folder"
            )
        segments.follow(stored["segments"], length)
        log._name, log._segments = stored["name"], segments
        log._saved, log._checksum = length, stored["checksum"]
        return log

    def save(self, run_dir: Location, length: int) -> dict[str, Any]:
        """Make the first `length` bytes durable, and return what `load` needs."""
        folder = run_dir / _FOLDER / self._name
        segments = self._segments = self._segments or Segments(folder)
        while self._saved < length:
            block = self.data[self._saved : min(length, self._saved + BLOCK_BYTES)]
            segments.add(block)
            is_first = not self._saved
            self._saved, self._checksum = self._saved + len(block), zlib.crc32(block, self._checksum)
            if is_first and isinstance(folder, LocalPath):
                sync(folder.parent)
                sync(folder.parent.parent)
        checksum = self._checksum if length == self._saved else zlib.crc32(self.data[:length])
        return {"name": self._name, "segments": segments.state, "length": length, "checksum": checksum}


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class LogPrefix:
    """The first `length` bytes of a log."""

    log: AppendLog
    length: int

    def __bytes__(self) -> bytes:
        return bytes(self.log.data[: self.length])


class StoredLogs:
    """The logs in a run's `folder`, or of a run that has none."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self._alone: set[str] = set()
        """The logs in the folder, when the last sweep found none but those of the newest checkpoint."""

    def inlined(self, position: Any) -> Any:
        """`position` with the bytes of its logs in it, so that it needs no folder."""
        path = None if self._folder is None else self._folder.path
        return _replaced(
            position, lambda log: bytes(AppendLog.load(log, path).data if type(log) is dict else log)
        )

    def saved(self, position: Any) -> Any:
        """Save what is new in the logs of `position`, and return it as a checkpoint stores it."""
        assert self._folder is not None
        path = self._folder.path
        return _replaced(position, lambda at: at.log.save(path, at.length) if type(at) is LogPrefix else at)

    def sweep(self, newest: Any) -> None:
        """Remove the logs that no checkpoint names, now that the record `newest` is committed."""
        folder, current = self._folder, _names(newest)
        if folder is None or not current or current == self._alone:
            return
        files = list((folder.path / _FOLDER).sizes())
        if not (old := {file.partition("/")[0] for file in files} - current):
            self._alone = current
            return
        try:
            for each in folder.checkpoint_folders():
                old -= _names(Checkpoint.load(each, lambda _: None).record)
        except Damaged:
            return  # There is no telling which logs that one needs.
        folder.check_owner()
        for name in old:
            (folder.path / _FOLDER / name).remove_tree()


def _replaced(state: Any, change: Callable[[Any], Any]) -> Any:
    if type(state) is dict:
        return {
            name: change(part) if name == LOG else _replaced(part, change) for name, part in state.items()
        }
    return [_replaced(part, change) for part in state] if type(state) is list else state


def _names(record: Any) -> set[str]:
    logs: list[Any] = []
    _replaced([each["position"] for each in (record, *record.get("hosts", ()))], logs.append)
    return {log["name"] for log in logs if type(log) is dict}
