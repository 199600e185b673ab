"""Locks that keep two runs from writing to one place. They end with their process, even in a crash."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from pipeline.storage.atomic import UNSUPPORTED


class Busy(Exception):
    """Another run holds the lock."""


class Lock:
    """Takes the lock file `path`, and holds it until `close`. Raises `Busy` if another run has it.

    `enforced` is false on a file system without `flock`. There, a holder on this machine is still detected,
    but one on another machine looks the same as a dead one. So its lock is taken over, which it finds out by
    calling `lost`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        while not self._acquire():
            pass

    def _acquire(self) -> bool:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # The last holder may remove the file and its folder between any two of these steps.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            self._file = cleanup.enter_context(self._path.open("ab", buffering=0))
            handle = self._file.fileno()
            self.enforced = _take(self._path, handle)
            if os.path.samestat(os.fstat(handle), self._path.stat()):
                mark = "" if self.enforced else f" {handle} {os.urandom(8).hex()}"
                self._content = f"{os.getpid()}{mark}\n".encode()
                self._file.truncate(0)
                self._file.write(self._content)
                cleanup.pop_all()
                return True
        return False

    def lost(self) -> bool:
        """Whether another run has taken the lock over. Ask before each commit."""
        try:
            return not self.enforced and self._path.read_bytes() != self._content
        except FileNotFoundError:
            return True

    def close(self) -> None:
        self._file.close()


def owner(path: Path) -> int | None:
    """The process that holds, or last held, the lock file `path`."""
    try:
        return int(path.read_bytes().split()[0])
    except (OSError, ValueError, IndexError):
        return None


def check_free(path: Path) -> None:
    """Raise `Busy` if the lock file `path` is held."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        _take(path, file.fileno(), shared=True)


def flock(handle: int, *, shared: bool = False) -> bool:
    """Lock an open file until it is closed, or raise `Busy`. Returns whether the file system has locks."""
    import fcntl

    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Busy from None
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def _take(path: Path, handle: int, shared: bool = False) -> bool:
    if flock(handle, shared=shared):
        return True
    # The holder wrote down its descriptor of this file, which is open for as long as it holds the lock.
    with contextlib.suppress(OSError, ValueError):
        process, descriptor = map(int, path.read_bytes().split()[:2])
        if (process, descriptor) != (os.getpid(), handle) and path.samefile(
            f"/proc/{process}/fd/{descriptor}"
        ):
            raise Busy
    return False
