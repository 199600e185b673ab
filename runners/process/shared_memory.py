"""The memory that a worker shares with its parent. It has no name, so it cannot outlive them."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Sequence
from typing import Any

BOARD_BYTES = 4096
SLOT_BYTES = 64 << 20
"""The largest message that a slot holds. A slot takes only as much memory as its largest one so far."""

SLOTS = 3


def create_memory() -> int:
    """A descriptor for `SharedMemory`. If the system refuses the full size, there is a board but no slots."""
    try:
        descriptor = os.memfd_create("pipectl worker")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.write(descriptor, bytes(BOARD_BYTES))
    except OSError:
        os.close(descriptor)
        raise
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, BOARD_BYTES + SLOTS * SLOT_BYTES)
    return descriptor


class SharedMemory:
    """A small board, at the start of `map`, and slots for messages. It takes over `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.map = mmap.mmap(descriptor, 0)
        self._reserved = [0] * SLOTS

    def write(self, slot: int, parts: Sequence[Any], size: int) -> bool:
        """Lay `parts`, of `size` bytes in all, end to end in `slot`. Returns whether there was room."""
        at = BOARD_BYTES + slot * SLOT_BYTES
        if size > SLOT_BYTES or at + size > len(self.map):
            return False
        if size > self._reserved[slot] and hasattr(os, "posix_fallocate"):
            try:
                # Touching a page that the system cannot supply would be a SIGBUS.
                os.posix_fallocate(self._descriptor, at, size)
            except OSError:
                return False
            self._reserved[slot] = size
        self.map.seek(at)
        for part in parts:
            self.map.write(part)
        return True

    def view(self, slot: int) -> memoryview:
        at = BOARD_BYTES + slot * SLOT_BYTES
        return memoryview(self.map)[at : at + SLOT_BYTES]

    def close(self) -> None:
        self.map.close()
        os.close(self._descriptor)
