"""A `CallSchedule` that a process shares with its workers."""

from __future__ import annotations

import fcntl
import os
import struct
import threading
from typing import Any

from runners.process.arena import unnamed_file
from runners.rate import CallSchedule, Spacing

_FIELDS = ("paused_until", "next_turn", "due", "spaced", "paused")
_LAYOUT = struct.Struct(f"={len(_FIELDS)}d")
_FIRST = struct.Struct("=d")


class ProcessSchedule(CallSchedule):
    """Keeps its state in a file without a name. A pickled copy works in a worker that inherited `descriptor`.

    The lock is the file's, which the system releases if its holder is killed.
    """

    def __init__(self, spacing: Spacing, descriptor: int | None = None) -> None:
        super().__init__(spacing)
        self._lock = self
        self._thread_lock = threading.Lock()
        self.descriptor = unnamed_file("pipectl rate") if descriptor is None else descriptor
        if descriptor is None:
            self._store()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessSchedule, (self._spacing, self.descriptor)

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            vars(self).update(
                zip(_FIELDS, _LAYOUT.unpack(os.pread(self.descriptor, _LAYOUT.size, 0)), strict=True)
            )
        except BaseException:
            self._thread_lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._store()
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        finally:
            self._thread_lock.release()

    def _store(self) -> None:
        os.pwrite(self.descriptor, _LAYOUT.pack(*[getattr(self, name) for name in _FIELDS]), 0)

    def _pause_end(self) -> float:
        end: float = _FIRST.unpack(os.pread(self.descriptor, _FIRST.size, 0))[0]
        return end

    def close(self) -> None:
        with self._thread_lock:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)
