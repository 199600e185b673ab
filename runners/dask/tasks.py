"""What runs on a Dask worker. A generator stays there between tasks, and each task takes it a little on."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from distributed import get_worker
from distributed.utils import sync

from runners.dask.shipping import Modules, Mount
from runners.jax_settings import JaxSettings
from runners.process.pickling import Codec, NotSendable
from runners.process.remote_errors import portable_error
from runners.process.reseeding import Reseeder
from runners.process.server import WorkerScope
from runners.process.shared_memory import BOARD_BYTES

_TURN_SECONDS = 0.25
_TURN_BYTES = 16 << 20
_ORPHAN_SECONDS = 1.0


class Parcel:
    """A value that Dask carries without looking into it, so the scheduler needs none of its classes."""

    def __init__(self, codec: Codec, value: Any) -> None:
        frames, buffers = codec.encode(value)
        self._data, self._buffers = b"".join(frames), list(map(bytes, buffers))
        self.nbytes = len(self._data) + sum(map(len, self._buffers))

    def open(self, codec: Codec) -> Any:
        return codec.decode(self._data, list(map(bytearray, self._buffers)))


@dataclasses.dataclass
class Turn:
    """What a task gives back. `lost` says that the worker has been restarted, and knows nothing of it."""

    values: list[Parcel] = dataclasses.field(default_factory=list)
    error: Parcel | None = None
    ended: bool = True
    lost: bool = False


@dataclasses.dataclass
class _Visit:
    """All that one connection has on one worker. It lasts while the result of one of `keys` is wanted."""

    mount: Mount
    keys: list[Any] = dataclasses.field(default_factory=list)
    states: dict[int, tuple[Codec, Any, JaxSettings, Reseeder]] = dataclasses.field(default_factory=dict)
    streams: dict[str, tuple[Codec, Iterator[Any]]] = dataclasses.field(default_factory=dict)
    over: threading.Event = dataclasses.field(default_factory=threading.Event)


_visits: dict[tuple[str, str], _Visit] = {}
_lock = threading.RLock()


class _PublicBoard(bytearray):
    """Is copied to the scheduler whenever an item is assigned, so that it outlives the worker."""

    def __init__(self, place: list[str]) -> None:
        super().__init__(BOARD_BYTES)
        self._place, self._worker = place, get_worker()

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        content = bytes(self).rstrip(b"\0")
        sync(self._worker.loop, self._worker.scheduler.set_metadata, keys=self._place, value=content)


def install(connection: str, modules: Parcel, number: int, state: Parcel, jax_values: dict[str, Any]) -> Turn:
    """Keep `state` until `leave`, or until the result of this task is no longer wanted."""
    worker, codec = get_worker(), Codec()
    settings = JaxSettings(jax_values)
    with _lock:
        if (visit := _visits.get((connection, worker.id))) is None:
            shipped: Modules = modules.open(Codec())
            visit = _visits[connection, worker.id] = _Visit(Mount(shipped))
            threading.Thread(target=_outlive, args=(visit, connection, worker), daemon=True).start()
        visit.keys.append(worker.get_current_task())
        try:
            with settings.applied():
                visit.states[number] = codec, state.open(codec), settings, Reseeder(visit.mount.in_driver)
        except NotSendable as error:
            return Turn(error=Parcel(Codec(), portable_error(error)))
    return Turn()


def _outlive(visit: _Visit, connection: str, worker: Any) -> None:
    # The scheduler frees a client's results when it goes, even if it was killed.
    while not visit.over.wait(_ORPHAN_SECONDS):
        if not any(key in worker.state.tasks for key in visit.keys):
            leave(connection, worker)


def leave(connection: str, dask_worker: Any) -> None:
    with _lock:
        if (visit := _visits.pop((connection, dask_worker.id), None)) is not None:
            visit.over.set()
            visit.states.clear()
            visit.streams.clear()
            visit.mount.close()


def drop(connection: str, stream: str, dask_worker: Any) -> None:
    if (visit := _visits.get((connection, dask_worker.id))) is not None:
        visit.streams.pop(stream, None)


def advance(connection: str, number: int, stream: str, request: Parcel | None, public: bool) -> Turn:
    """The next values of `stream`, which `request` starts."""
    visit = _visits.get((connection, get_worker().id))
    if visit is None or number not in visit.states or (request is None and stream not in visit.streams):
        return Turn(lost=True)
    turn = Turn()
    try:
        codec, state, settings, reseeder = visit.states[number]
        with settings.applied():
            if request is not None:
                board: Any = _PublicBoard([connection, stream]) if public else bytearray(BOARD_BYTES)
                codec = codec.copy()
                function: Callable[..., Any]
                function, args = request.open(codec)
                reseeder.refresh(state)
                visit.streams[stream] = codec, iter(function(WorkerScope(board, state), *args))
            codec, values = visit.streams[stream]
            room, deadline = _TURN_BYTES, time.monotonic() + _TURN_SECONDS
            for value in values:
                turn.values.append(Parcel(codec, value))
                room -= turn.values[-1].nbytes
                if room <= 0 or time.monotonic() > deadline or stream not in visit.streams:
                    turn.ended = False
                    break
    except (Exception, SystemExit) as error:
        turn.error = Parcel(Codec(), portable_error(error))
    if turn.ended:
        visit.streams.pop(stream, None)
    if sys.stdout is not None:
        sys.stdout.flush()
    return turn
