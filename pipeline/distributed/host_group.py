"""How the hosts of one run agree on something.

They talk over sockets of their own, through host 0. A collective on the devices would queue behind the
training steps, could not be started from a second thread, and might wait for ever for a host that has died.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgpack

from pipeline.checkpoint import stored
from pipeline.data.chunk import Stopped
from pipeline.errors import HostError, describe_exception


class Channel:
    """One sequence of exchanges among all hosts, for one thread at a time. `links` are sockets by the host at
    their other end: all the others on host 0, and host 0 elsewhere.
    """

    def __init__(self, index: int, links: Mapping[int, socket.socket]) -> None:
        self.links, self._index = dict(sorted(links.items())), index
        self._sending = threading.Lock()
        self._left = False
        self._reason: str | None = None

    @property
    def failed(self) -> bool:
        return self._reason is not None

    def exchange(self, value: Any = None) -> list[Any]:
        """Wait for every host to give a value that msgpack can hold, and return them all, in order.

        All hosts get the same answer. Once one has left, it is `Stopped`, or `HostError` if that one failed.
        """
        if self._left:
            raise HostError(self._reason) if self._reason else Stopped
        if self._index:
            self.send(True, value)
            values: list[Any] = self.receive(0)
        else:
            values = [value, *map(self.receive, self.links)]
            self.send(True, values)
        return values

    def leave(self, error: BaseException | None = None) -> None:
        """Take no further part, without waiting. The first reason stands."""
        if isinstance(error, Exception):
            own = f"host {self._index} failed: {describe_exception(error)}"
            self._end(str(error) if isinstance(error, HostError) else own)
        else:
            self._end(None)

    def send(self, staying: bool, value: Any) -> None:
        body = msgpack.packb([staying, value], default=stored.plain, unicode_errors="surrogateescape")
        with self._sending:
            for link in self.links.values():
                with contextlib.suppress(OSError):  # Receiving tells why the host has gone.
                    link.sendall(len(body).to_bytes(4, "big") + body)

    def receive(self, host: int) -> Any:
        link = self.links[host]
        try:
            body = read_exactly(link, int.from_bytes(read_exactly(link, 4), "big"))
            staying, value = msgpack.unpackb(body, strict_map_key=False, unicode_errors="surrogateescape")
        except OSError:
            staying, value = False, f"host {host} is gone: its process ended, or the network failed"
        if staying:
            return value
        self._end(value)
        raise HostError(value) if value else Stopped

    def hang_up(self) -> None:
        """Wake any thread that is reading, which closing would not."""
        for link in self.links.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for link in self.links.values():
            link.close()

    def _end(self, reason: str | None) -> None:
        if not self._left:
            self._left, self._reason = True, reason
            self.send(False, reason)


@dataclasses.dataclass
class HostGroup:
    """This host among the others. The stage that keeps them in step has `steps`, and the engine the rest."""

    index: int
    count: int
    steps: Channel
    saves: Channel
    alarms: Channel

    due: Callable[[int], bool] | None = None
    """Set by the engine on host 0: whether to checkpoint after this many steps."""

    agreed: collections.deque[int] = dataclasses.field(default_factory=collections.deque)
    """The steps after which the consumer of `to_device` is to checkpoint."""


def read_exactly(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
