"""A `HostGroup` is the hosts that take part in one run, with the channels over which they agree.

The hosts talk over sockets of their own, through host 0. A collective on the devices would queue behind the
training steps, could not be started from a second thread, and might wait for ever for a host that has died.
A run on one host has a group of one, with no sockets and no thread.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.checkpoint.record import decode, encode
from pipeline.data.chunk import Stopped
from pipeline.errors import HostError, describe_exception
from runners import Coordinator, ThreadRunner

if TYPE_CHECKING:
    from socket import socket

CHANNELS = 3
_SHUT_RDWR = 2  # As in `socket`, which a run on one host does not import.


class Channel:
    """One sequence of messages among all hosts, for one thread at a time. It implements `Hosts`.

    `links` maps a host's index to the socket that leads to it. Host 0 has one for every other host, and the
    others have one for host 0. Once a host has left, a wait raises `Stopped` on all of them, or `HostError`
    if that host failed.
    """

    def __init__(self, index: int, count: int, links: Mapping[int, socket]) -> None:
        self.index = index
        self.count = count
        self.links = dict(sorted(links.items()))
        self._sending = threading.Lock()
        self._left = False
        self._reason: str | None = None

    @property
    def failed(self) -> bool:
        return self._reason is not None

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for every host to give a value that msgpack can hold, and return them all, in order."""
        if not self.links:
            return [value]
        if self._left:
            raise HostError(self._reason) if self._reason else Stopped
        if self.index:
            self.send(value)
            values: list[Any] = self.receive(0)
        else:
            values = [value, *map(self.receive, self.links)]
            self.send(values)
        return values

    def leave(self, error: BaseException | None = None) -> None:
        """Tell the other hosts, without waiting, that this one is leaving. Only the first call counts."""
        if isinstance(error, HostError):
            self._end(str(error))
        elif isinstance(error, Exception):
            self._end(f"host {self.index} failed: {describe_exception(error)}")
        else:
            self._end(None)

    def send(self, value: Any = None, *, staying: bool = True) -> None:
        body = encode([staying, value])
        with self._sending:
            for link in self.links.values():
                with contextlib.suppress(OSError):  # Receiving tells why the host has gone.
                    link.sendall(len(body).to_bytes(4, "big") + body)

    def receive(self, host: int) -> Any:
        link = self.links[host]
        try:
            size = int.from_bytes(read_exactly(link, 4), "big")
            staying, value = decode(read_exactly(link, size))
        except OSError:
            staying, value = False, f"host {host} is gone: its process ended, or the network failed"
        if staying:
            return value
        self._end(value)
        raise HostError(value) if value else Stopped

    def hang_up(self) -> None:
        """Shut the sockets down. Unlike closing them, this wakes any thread that is reading."""
        for link in self.links.values():
            with contextlib.suppress(OSError):
                link.shutdown(_SHUT_RDWR)

    def _end(self, reason: str | None) -> None:
        if self.links and not self._left:
            self._left, self._reason = True, reason
            self.send(reason, staying=False)


class HostGroup:
    """This host among those of its run: host `index` of `count`. By default it is the only one.

    There are three channels, since three threads talk independently. `all_gather` is the engine's, for
    starting, checkpoints and the summary. The second is lent to the stage that keeps the hosts in step.
    The third is read by the watcher, and carries only requests to stop and the news of a death.
    """

    def __init__(
        self, index: int = 0, count: int = 1, links: Sequence[Mapping[int, socket]] = ({},) * CHANNELS
    ) -> None:
        self.index = index
        self.count = count
        self._steps, self._engine, self._signals = (Channel(index, count, each) for each in links)
        self.lockstep_stage: str | None = None
        """The name of the stage whose arrays span the hosts, if there is one."""
        self.fault: HostError | None = None
        """The first failure of another host that this one has heard of."""
        self._watcher = contextlib.ExitStack()

    def channel_for(self, stage: str) -> Channel:
        """Return a stage's `Context.hosts`. For all but `lockstep_stage`, it has this host alone."""
        return self._steps if stage == self.lockstep_stage else Channel(0, 1, {})

    @property
    def lost(self) -> bool:
        """Whether a host is gone without having ended its run."""
        return self._signals.failed

    def all_gather(self, value: Any = None) -> list[Any]:
        """See `Channel.all_gather`."""
        return self._engine.all_gather(value)

    def note_fault(self, error: HostError) -> None:
        self.fault = self.fault or error

    def stop_others(self) -> None:
        self._signals.send()

    def watch(self, cancel: Callable[[], None]) -> None:
        """Until `close`, call `cancel` from a thread when another host asks for a stop, or is gone."""
        if self.count > 1:
            # Not the run's coordinator: a death must still be noticed while the last checkpoint is saved.
            coordinator = self._watcher.enter_context(Coordinator(grace=math.inf))
            coordinator.start(ThreadRunner(self._watch, cancel, name="pipectl hosts"))

    def _watch(self, cancel: Callable[[], None]) -> None:
        import selectors

        with selectors.DefaultSelector() as selector, contextlib.suppress(Stopped):
            for host, link in self._signals.links.items():
                selector.register(link, selectors.EVENT_READ, host)
            try:
                while True:
                    for key, _ in selector.select():
                        self._signals.receive(key.data)
                        if self.index == 0:
                            self.stop_others()
                        cancel()
            except HostError as error:
                self.note_fault(error)
                self._steps.leave(error)
                self._engine.leave(error)
                cancel()

    @contextlib.contextmanager
    def leaving(self, error: BaseException | None, started: bool) -> Iterator[None]:
        """Wrap the end of a run, and close the group afterwards. `error` is the run's failure, if it had one.

        Raises `fault`, unless this host has an error of its own to report.
        """
        if self.count == 1:
            yield
            return
        self._steps.leave(error)
        try:
            yield
        except Stopped:
            self.note_fault(HostError("another host left before its run had started"))
        except HostError as raised:
            self.note_fault(raised)
        finally:
            # Read these before closing, since the watcher mistakes the closing of its own sockets for a
            # death.
            fault, lost = self.fault, self.lost
            # A run that has started has already sent its error to the other hosts, with its summary.
            self.close(None if started else error)
        if fault is not None and not isinstance(error, HostError) and (error is None or lost):
            raise fault

    def close(self, error: BaseException | None = None) -> None:
        """Leave the group. The hosts that still wait for this one get `error`."""
        with contextlib.ExitStack() as sockets:
            for channel in (self._steps, self._engine, self._signals):
                channel.leave(error)
                channel.hang_up()
                for link in channel.links.values():
                    sockets.enter_context(link)
            self._watcher.close()


def read_exactly(link: socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
