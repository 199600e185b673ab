"""The loop in which a worker process answers its parent's requests."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import sys
from collections.abc import Iterator
from typing import Any

from runners.process.pickling import Encoded, NotSendable
from runners.process.remote_errors import portable_error
from runners.process.reseeding import Reseeder
from runners.process.wire import BOARD_BYTES, SLOTS, UNWANTED, MessageKind, SharedMemory, Wire

_REPLY_SLOTS = SLOTS - 1


@dataclasses.dataclass
class WorkerScope:
    """What a worker keeps between requests. Each requested function gets it as its first argument."""

    board: memoryview
    """A status board, which the parent can read at any time, even after the worker's death."""

    state: Any = None

    @property
    def unwanted(self) -> bool:
        """Whether the parent has asked for the current request to stop. The function may raise `Unwanted`."""
        return bool(self.board[UNWANTED])


class Unwanted(Exception):
    """A request ended early, because its worker was asked to stop."""


def serve(connection: int, memory: int) -> None:
    """Answer requests until the parent hangs up."""
    with socket.socket(fileno=connection) as link, contextlib.suppress(EOFError, ConnectionError):
        link.setblocking(True)
        wire = Wire(link, SharedMemory(memory))
        scope = WorkerScope(memoryview(wire.memory.map)[:BOARD_BYTES])
        reseeder = Reseeder()
        while True:
            _answer(wire, scope, reseeder)


def _answer(wire: Wire, scope: WorkerScope, reseeder: Reseeder) -> None:
    sent = 0
    for kind, message in _replies(wire, scope, reseeder):
        if sent >= _REPLY_SLOTS:
            wire.read(1)
        wire.send(kind, message, 1 + sent % _REPLY_SLOTS)
        sent += 1
    wire.send_end()
    wire.read(min(sent, _REPLY_SLOTS))


def _replies(wire: Wire, scope: WorkerScope, reseeder: Reseeder) -> Iterator[tuple[MessageKind, Encoded]]:
    try:
        _, (function, args) = wire.receive()
    except NotSendable as error:
        yield MessageKind.ERROR, wire.codec.encode(portable_error(error))
        return
    try:
        reseeder.refresh(scope.state)
        for reply in function(scope, *args):
            _flush()
            yield MessageKind.REPLY, wire.codec.encode(reply)
    except (Exception, SystemExit) as error:
        _flush()
        yield MessageKind.ERROR, wire.codec.encode(portable_error(error))


def _flush() -> None:
    """Write out what was printed, since the worker may be killed as soon as its parent has the reply."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
