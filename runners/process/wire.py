"""Messages between a worker and its parent: a header on a socket, and the body in shared memory if it fits.

A body is the sizes of its buffers, its pickle, and the buffers. The parent sends one request at a time, in
slot 0. The worker's replies take turns in the other slots, and the parent frees each with one byte on the
socket.
"""

from __future__ import annotations

import enum
import socket
import struct
from typing import Any

from runners.process.pickling import Codec, Encoded
from runners.process.shared_memory import SharedMemory
from runners.sizes import expect_large_blocks

_HEADER = struct.Struct("=bbQQ")
_ON_SOCKET = -1
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)


class MessageKind(enum.IntEnum):
    REQUEST = 0
    REPLY = 1
    ERROR = 2
    END = 3


class Wire:
    """One end. Its calls block, and raise `EOFError` or `OSError` once the other end has gone."""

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
