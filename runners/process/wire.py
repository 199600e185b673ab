"""Messages between a worker and its parent: a header on a socket, and the body in shared memory if it fits.

A body is the sizes of its buffers, its pickle, and the buffers. The parent sends one request at a time, in
slot 0. The worker's replies take turns in the other slots, and the parent frees each with one byte on the
socket.
"""

from __future__ import annotations

import contextlib
import enum
import mmap
import os
import signal
import socket
import struct
from collections.abc import Sequence
from typing import Any

from runners.process.arena import unnamed_file
from runners.process.pickling import Codec, Encoded
from runners.sizes import expect_large_blocks

BOARD_BYTES = 4096
"""The size of the status board, on which a worker shows its parent what it is doing."""

UNWANTED = BOARD_BYTES - 1
"""The one byte of the board that the parent writes. It is set if the rest of a request is not wanted."""

INTERRUPT_SIGNAL = signal.SIGTERM
"""A worker ignores it, unless the requested code has set a handler."""

SLOT_BYTES = 64 << 20
"""The largest message that a slot holds. A slot takes only as much memory as its largest one so far."""

SLOTS = 3

_HEADER = struct.Struct("=bbQQ")
_ON_SOCKET = -1
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)


def create_memory() -> int:
    """Create the file behind a `SharedMemory`, and return its descriptor.

    If the system refuses the full size, the file has room for the status board but no slots.
    """
    descriptor = unnamed_file("pipectl worker")
    try:
        os.write(descriptor, bytes(BOARD_BYTES))
    except OSError:
        os.close(descriptor)
        raise
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, BOARD_BYTES + SLOTS * SLOT_BYTES)
    return descriptor


class SharedMemory:
    """The memory that a worker shares with its parent: the status board, and then the slots for messages.

    It takes over `descriptor`. It has no name, so it cannot outlive the two processes.
    """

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


class MessageKind(enum.IntEnum):
    REQUEST = 0
    REPLY = 1
    ERROR = 2
    END = 3


class Wire:
    """One end of the connection. Its calls block, and raise `EOFError` or `OSError` if the other has gone."""

    def __init__(self, connection: socket.socket, memory: SharedMemory) -> None:
        self.connection, self.memory = connection, memory
        self.codec = Codec()
        expect_large_blocks()

    def send(self, kind: MessageKind, message: Encoded, slot: int) -> None:
        frames, buffers = message
        sizes = [len(buffer) for buffer in buffers]
        pickled = sum([memoryview(frame).nbytes for frame in frames])
        parts = [struct.pack(f"={len(sizes)}Q", *sizes), *frames, *buffers]
        fits = self.memory.write(slot, parts, 8 * len(sizes) + pickled + sum(sizes))
        self.write(_HEADER.pack(kind, slot if fits else _ON_SOCKET, len(sizes), pickled))
        if not fits:
            for part in parts:
                self.write(part)

    def send_end(self) -> None:
        self.write(_HEADER.pack(MessageKind.END, _ON_SOCKET, 0, 0))

    def receive(self) -> tuple[MessageKind, Any]:
        """The next message. Each of its arrays gets memory of its own."""
        kind, slot, count, pickled = _HEADER.unpack(self.read(_HEADER.size))
        if kind == MessageKind.END:
            return MessageKind.END, None
        if slot == _ON_SOCKET:
            sizes = struct.unpack(f"={count}Q", self.read(8 * count))
            data = self.read(pickled)
            return MessageKind(kind), self.codec.decode(data, [self.read(size) for size in sizes])
        with self.memory.view(slot) as body, body[8 * count : 8 * count + pickled] as view:
            at, buffers = 8 * count + pickled, []
            for size in struct.unpack_from(f"={count}Q", body):
                buffers.append(bytearray(body[at : at + size]))
                at += size
            return MessageKind(kind), self.codec.decode(view, buffers)

    def write(self, data: Any) -> None:
        self.connection.sendall(data, _QUIET)

    def read(self, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:
            count = self.connection.recv_into(memoryview(data)[done:], 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            done += count
        return data
