"""Standard input and named pipes, which can be read only once."""

from __future__ import annotations

import errno
import os
import select

from pipeline.definition.context import Context
from pipeline.errors import DataError

_PIPE_REPLAY = 8 << 20


class Interrupted(DataError):
    """The run was asked to stop while a pipe was idle. As at any fault, whole records are handed on."""


class Pipe:
    """Bytes that arrive once. The first few megabytes are kept, so that a format can look before it reads."""

    def __init__(self, descriptor: int, context: Context) -> None:
        self._descriptor = descriptor
        self._context = context
        self._kept = bytearray()
        self._taken = 0

    def ready(self, offset: int, seconds: float) -> bool:
        """Whether a read at `offset` would not block, after waiting at most `seconds` for that."""
        if offset < self._taken:
            return True
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def read(self, offset: int, size: int) -> bytes:
        if offset < len(self._kept):
            return bytes(self._kept[offset : offset + size])
        if offset != self._taken:
            raise OSError(errno.ESPIPE, "a pipe can be read only once, from start to end")
        with self._context.waiting():
            while not self.ready(offset, 0.05):
                self._context.check()
                if self._context.stopping:
                    raise Interrupted("the run is stopping")
        data = os.read(self._descriptor, size)
        if self._taken < _PIPE_REPLAY:
            self._kept += data
        self._taken += len(data)
        return data

    def close(self) -> None:
        os.close(self._descriptor)
