"""Gathering many small stretches of a local file at once."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from typing import Any

import numpy as np

from pipeline.errors import StageError
from pipeline.sources.reading.streams import DataFile

# The fewest buffers that one system call takes, on the systems that we run on.
_AT_ONCE = 1024


class MappedFile:
    """A file that is mapped into memory, but that only the kernel reads.

    A process that touches the mapping of a file that has been cut short dies of SIGBUS, whereas a system call
    fails. So the stretches are written to a scratch file, a thousand to a call, and read back from there.
    """

    def __init__(self, file: DataFile) -> None:
        self._file = file
        try:
            with open(file.path, "rb") as handle:
                self._memory = memoryview(mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            raise self._failure(error) from error

    def gather(self, offsets: np.ndarray[Any, Any], length: int) -> np.ndarray[Any, Any]:
        """The `length` bytes at each of `offsets`, one after another."""
        memory, starts = self._memory, offsets.ravel().tolist()
        gathered = np.empty(len(starts) * length, np.uint8)
        try:
            with contextlib.closing(_scratch()) as scratch:
                for at in range(0, len(starts) if length else 0, _AT_ONCE):
                    stretches = [memory[start : start + length] for start in starts[at : at + _AT_ONCE]]
                    target = gathered[at * length : (at + len(stretches)) * length]
                    written = os.pwritev(scratch.fileno(), stretches, 0)
                    if written != len(target) or os.preadv(scratch.fileno(), [target.data], 0) != written:
                        raise OSError("not all of it could be copied")
        except OSError as error:
            raise self._failure(error) from error
        self._file.verify()
        return gathered

    def _failure(self, error: Exception) -> StageError:
        self._file.verify()
        return StageError(f'the file "{self._file.name}" cannot be read through a memory map: {error}')


def _scratch() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("pipectl"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
