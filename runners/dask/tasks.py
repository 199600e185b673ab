"""The tasks that run on a Dask worker. A generator stays there, and each task takes its next few values."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distributed import get_worker
from distributed.utils import sync

from runners.dask.modules import Modules, Mount
from runners.jax_settings import JaxSettings
from runners.process.pickling import Codec, NotSendable
from runners.process.remote_errors import portable_error
from runners.process.reseeding import Reseeder
from runners.process.server import WorkerScope
from runners.process.wire import BOARD_BYTES, UNWANTED

_TASK_SECONDS = 0.25
_TASK_BYTES = 16 << 20
_ORPHAN_SECONDS = 1.0


class Pickled:
    """A value that Dask carries without looking into it, so the scheduler needs none of its classes."""

    def __init__(self, codec: Codec, value: Any) -> None:
        frames, buffers = codec.encode(value)
        self._data, self._buffers = b"".join(frames), list(map(bytes, buffers))
        self.nbytes = len(self._data) + sum(map(len, self._buffers))

    def open(self, codec: Codec) -> Any:
        return codec.decode(self._data, list(map(bytearray, self._buffers)))


@dataclasses.dataclass
class TaskReply:
    """What a task gives back. With `lost`, the worker has been restarted and no longer has the generator."""

    values: list[Pickled] = dataclasses.field(default_factory=list)
    error: Pickled | None = None
    ended: bool = True
    lost: bool = False


@dataclasses.dataclass
class _Session:
    """What one connection keeps on one worker. It lasts while the scheduler holds one of the tasks `keys`."""

    mount: Mount
    keys: list[Any] = dataclasses.field(default_factory=list)
    states: dict[int, tuple[Codec, Any, JaxSettings, Reseeder]] = dataclasses.field(default_factory=dict)
    streams: dict[str, tuple[Codec, Iterator[Any], bytearray]] = dataclasses.field(default_factory=dict)
    over: threading.Event = dataclasses.field(default_factory=threading.Event)


_sessions: dict[tuple[str, str], _Session] = {}
_lock = threading.RLock()


class _PublicBoard(bytearray):
    """A status board that is copied to the scheduler on each assignment, so that it outlives the worker."""

    def __init__(self, place: list[str]) -> None:
        super().__init__(BOARD_BYTES)
        self._place, self._worker = place, get_worker()

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        content = bytes(self).rstrip(b"\0")
        sync(self._worker.loop, self._worker.scheduler.set_metadata, keys=self._place, value=content)


def install(
    connection: str, modules: Pickled, number: int, state: Pickled, jax_values: dict[str, Any]
) -> TaskReply:
    """Store `state` on this worker, until `leave` is called or the client releases this task's result."""
    worker, codec = get_worker(), Codec()
    settings = JaxSettings(jax_values)
    with _lock:
        if (session := _sessions.get((connection, worker.id))) is None:
            shipped: Modules = modules.open(Codec())
            session = _sessions[connection, worker.id] = _Session(Mount(shipped))
            threading.Thread(target=_end_if_orphaned, args=(session, connection, worker), daemon=True).start()
        session.keys.append(worker.get_current_task())
        try:
            with settings.applied():
                session.states[number] = codec, state.open(codec), settings, Reseeder(session.mount.in_driver)
        except NotSendable as error:
            return TaskReply(error=Pickled(Codec(), portable_error(error)))
    return TaskReply()


def _end_if_orphaned(session: _Session, connection: str, worker: Any) -> None:
    # The scheduler frees a client's results when it goes, even if it was killed.
    while not session.over.wait(_ORPHAN_SECONDS):
        if not any(key in worker.state.tasks for key in session.keys):
            leave(connection, worker)


def leave(connection: str, dask_worker: Any) -> None:
    """End the connection's session on this worker."""
    with _lock:
        if (session := _sessions.pop((connection, dask_worker.id), None)) is not None:
            session.over.set()
            session.states.clear()
            for stream in list(session.streams):
                _discard(session, stream)
            session.mount.close()


def drop(connection: str, stream: str, dask_worker: Any) -> None:
    """Discard a generator that was not read to its end."""
    if (session := _sessions.get((connection, dask_worker.id))) is not None:
        _discard(session, stream)


def _discard(session: _Session, stream: str) -> None:
    if (entry := session.streams.pop(stream, None)) is not None:
        bytearray.__setitem__(entry[2], UNWANTED, 1)  # A `_PublicBoard` would call the scheduler.


def advance(connection: str, number: int, stream: str, request: Pickled | None, public: bool) -> TaskReply:
    """Return the next few values of the generator `stream`. If `request` is given, start it first."""
    session = _sessions.get((connection, get_worker().id))
    if session is None or number not in session.states or (request is None and stream not in session.streams):
        return TaskReply(lost=True)
    reply = TaskReply()
    try:
        codec, state, settings, reseeder = session.states[number]
        with settings.applied():
            if request is not None:
                board: Any = _PublicBoard([connection, stream]) if public else bytearray(BOARD_BYTES)
                codec = codec.copy()
                function: Callable[..., Any]
                function, args = request.open(codec)
                reseeder.refresh(state)
                session.streams[stream] = codec, iter(function(WorkerScope(board, state), *args)), board
            codec, values, _ = session.streams[stream]
            room, deadline = _TASK_BYTES, time.monotonic() + _TASK_SECONDS
            for value in values:
                reply.values.append(Pickled(codec, value))
                room -= reply.values[-1].nbytes
                if room <= 0 or time.monotonic() > deadline or stream not in session.streams:
                    reply.ended = False
                    break
    except (Exception, SystemExit) as error:
        reply.error = Pickled(Codec(), portable_error(error))
    if reply.ended:
        session.streams.pop(stream, None)
    if sys.stdout is not None:
        sys.stdout.flush()
    return reply
