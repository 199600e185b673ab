"""Generator functions run on the workers of a Dask cluster. Importing this needs `distributed`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from typing import Any

from distributed import Client, KilledWorker, Security

from runners.dask import tasks as dask_tasks
from runners.dask.local import LocalProcesses
from runners.dask.shipping import own_modules
from runners.dask.tasks import Parcel, Turn
from runners.dask.worker_table import POLL_SECONDS, Worker, WorkerTable
from runners.jax_settings import JaxSettings
from runners.process.pickling import Codec
from runners.process.shared_memory import BOARD_BYTES
from runners.process.worker import WorkerDied

CONNECT_SECONDS = 10.0
WORKERS_SECONDS = 600.0
"""How long work waits while the cluster has no worker at all."""

_CLOSE_SECONDS = 2.0
_INLINE_BYTES = 1 << 20
logger = logging.getLogger("runners")


class ClusterError(Exception):
    """The cluster cannot be reached, or cannot take work."""


class WorkerLost(WorkerDied):
    """A worker has left the cluster. `board` is what it last posted, for a stream that ran `alone`."""

    board = bytes(BOARD_BYTES)


class Broadcast:
    """A value that goes to each worker once, as its `scope.state`. Making one raises `NotSendable`.

    The work on it has the JAX settings of the thread that made it.
    """

    _numbers = itertools.count()

    def __init__(self, state: Any) -> None:
        self.number, self.codec = next(self._numbers), Codec()
        self.parcel = Parcel(self.codec, state)
        self.settings = JaxSettings.current()


class DaskCluster:
    """A connection of its own to `target`: a scheduler's address, `"local"`, a `Client` or a Dask cluster.

    The program's own modules go to the workers, which must have the packages in `libraries` installed.
    `check` is called during every wait, and may raise. Any thread may use it, and one calls `watch`.
    """

    def __init__(self, target: Any, libraries: Sequence[str], check: Callable[[], object]) -> None:
        self._name, self._check = f"pipectl-{uuid.uuid4().hex}", check
        self._modules = Parcel(Codec(), own_modules(["runners", *libraries]))
        self._roster = WorkerTable(self._cancel_installs)
        self._failure: str | None = None
        self._warned = self._posted = False
        self._futures: weakref.WeakSet[Any] = weakref.WeakSet()
        self._serial = itertools.count()
        with contextlib.ExitStack() as cleanup:
            if target == "local":
                # Whoever reaches a Dask port can run code as this user, so the run makes a key of its own.
                security = Security.temporary()
                local = cleanup.enter_context(contextlib.closing(LocalProcesses(security=security)))
                self.address, least = local.start(check), local.size
                self.description = f"{self.address.replace('tls:', 'tcp:')} over TLS, open to this run only"
            else:
                self.address, security = _address_of(target)
                self.description, least = self.address, 0
            try:
                self._client: Any = Client(
                    self.address, timeout=CONNECT_SECONDS, security=security, set_as_default=False
                )
            except Exception as error:
                raise ClusterError(f"no Dask scheduler answers at {self.address}: {error}") from None
            cleanup.callback(self._disconnect)
            deadline = time.monotonic() + 60
            while self._refresh() < least and time.monotonic() < deadline:
                check()
                time.sleep(POLL_SECONDS / 4)
            self.close = cleanup.pop_all().close

    @property
    def threads(self) -> int:
        """How many calls the cluster can run at a time, as it is now."""
        return sum(worker.threads for worker in self._roster.present())

    def watch(self, sleep: Callable[[float], bool]) -> None:
        """Notice workers that come and go, until `sleep` returns false."""
        while self._failure is None and sleep(POLL_SECONDS):
            with contextlib.suppress(ClusterError):
                self._refresh()

    def stream(
        self,
        shipment: Broadcast,
        function: Callable[..., Iterable[Any]],
        *args: Any,
        label: str,
        check: Callable[[], object],
        alone: bool = False,
        urgent: bool = False,
    ) -> Generator[Any]:
        """What `function(scope, *args)` yields on the least busy worker, which runs one turn ahead at most.

        With `alone`, the worker does nothing else of ours meanwhile, and its board survives it; that is slow.
        Raises what the function raises, `NotSendable`, `WorkerLost` or `ClusterError`.
        """
        codec, name = shipment.codec.copy(), f"{label}-{uuid.uuid4().hex}"
        request: Parcel | None = Parcel(codec, (function, args))
        worker, turn = self._choose(check), Turn(ended=False)
        self._posted = self._posted or alone
        try:
            while not turn.ended:
                with self._roster.turn(worker, alone, lambda: self._verify(check)):
                    if request is not None and not worker.alive:
                        former, worker = worker, self._choose(check)
                        self._roster.release(former)
                        continue
                    work = self._advance(worker, shipment, name, request, alone, urgent)
                    turn, request = self._outcome(work, worker, check), None
                    if turn.lost:
                        raise self._lose(worker, name if alone else None)
                turn.values.reverse()
                while turn.values:
                    yield turn.values.pop().open(codec)
            if turn.error is not None:
                raise turn.error.open(Codec())
        finally:
            self._roster.release(worker)
            if not turn.ended and worker.alive and self._failure is None:
                self._start(self._tell([worker.address], dask_tasks.drop, name))

    def _choose(self, check: Callable[[], object]) -> Worker:
        since = time.monotonic()

        def waiting() -> None:
            waited = time.monotonic() - since
            if waited > WORKERS_SECONDS:
                raise ClusterError(f"the cluster at {self.address} has had no worker for {waited:.0f} s")
            if waited > CONNECT_SECONDS and not self._warned:
                self._warned = True
                logger.warning("the cluster at %s has no workers; waiting for one", self.address)
            self._verify(check)

        return self._roster.choose(waiting)

    def _verify(self, check: Callable[[], object]) -> None:
        check()
        if self._failure is not None:
            raise ClusterError(self._failure)

    async def _advance(
        self,
        worker: Worker,
        shipment: Broadcast,
        name: str,
        request: Parcel | None,
        alone: bool,
        urgent: bool,
    ) -> Turn:
        if shipment.number not in worker.installs:
            worker.installs[shipment.number] = asyncio.ensure_future(self._install(worker, shipment))
        _, turn = await asyncio.shield(worker.installs[shipment.number])
        if turn.error is None:
            args = self._name, shipment.number, name, await self._sent(worker, request), alone
            key = f"{name}{next(self._serial):x}"
            turn = await _result(self._submit(worker, key, dask_tasks.advance, *args, priority=int(urgent)))
        return turn  # type: ignore[no-any-return]

    async def _install(self, worker: Worker, shipment: Broadcast) -> tuple[Any, Turn]:
        key = f"pipectl-install-{uuid.uuid4().hex}"
        modules, state = await self._sent(worker, self._modules), await self._sent(worker, shipment.parcel)
        args = self._name, modules, shipment.number, state, dict(shipment.settings.values)
        future = self._submit(worker, key, dask_tasks.install, *args)
        return future, await _result(future)

    async def _sent(self, worker: Worker, parcel: Parcel | None) -> Any:
        """The scheduler keeps a task's arguments, so large ones are only passed through it."""
        if parcel is None or parcel.nbytes < _INLINE_BYTES:
            return parcel
        self._futures.add(future := await self._client.scatter(parcel, workers=[worker.address], hash=False))
        return future

    def _submit(self, worker: Worker, key: str, function: Any, *args: Any, priority: int = 1) -> Any:
        # A task is tied to its worker, or Dask would take a deadly one round the cluster by itself.
        if self._failure is not None:
            raise ClusterError(self._failure)
        future = self._client.submit(function, *args, key=key, workers=[worker.address], priority=priority)
        self._futures.add(future)
        return future

    def _start(self, work: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

    def _outcome(self, work: Awaitable[Turn], worker: Worker, check: Callable[[], object]) -> Turn:
        future = self._start(work)
        try:
            while worker.alive and not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._verify(check)
            return future.result() if future.done() else Turn(lost=True)
        except Exception as error:
            self._verify(check)
            if isinstance(error, KilledWorker | concurrent.futures.CancelledError | OSError):
                return Turn(lost=True)
            raise ClusterError(
                f"the Dask worker {worker.address} cannot take work; does it have the same Python and "
                f"packages as this program? {type(error).__name__}: {error}"
            ) from error
        finally:
            future.cancel()

    def _lose(self, worker: Worker, stream: str | None) -> WorkerLost:
        self._roster.abandon(worker)
        error = WorkerLost(f"the Dask worker {worker.address} was lost")
        if stream is not None:
            posted = self._ask(lambda: self._client.get_metadata([self._name], default={}))
            error.board = posted.get(stream, b"").ljust(BOARD_BYTES, b"\0")
        return error

    def _cancel_installs(self, worker: Worker) -> None:
        for install in list(worker.installs.values()):
            self._client.loop.add_callback(install.cancel)

    def _ask(self, question: Callable[[], Awaitable[Any]]) -> Any:
        async def ask() -> Any:
            return await question()

        future = self._start(ask())
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._check()
                if self._client.status != "running":
                    raise ConnectionError("the connection was closed")
            return future.result()
        except Exception as error:
            self._failure = f"the Dask scheduler at {self.address} was lost: {error}"
            raise ClusterError(self._failure) from None
        finally:
            future.cancel()

    def _refresh(self) -> int:
        threads = self._ask(self._client.nthreads)
        self._roster.update(threads)
        return len(threads)

    async def _tell(self, addresses: list[str], function: Any, *args: Any) -> None:
        with contextlib.suppress(Exception):
            await self._client.run(function, self._name, *args, workers=addresses, on_error="ignore")

    def _disconnect(self) -> None:
        async def leave() -> None:
            # A future that is let go while the client closes makes it log a traceback.
            for future in list(self._futures):
                future.release()
            if visited := [worker.address for worker in self._roster.present() if worker.installs]:
                await self._tell(visited, dask_tasks.leave)
            if self._posted:
                await self._client.set_metadata(self._name, {})
            await asyncio.sleep(0)

        if self._failure is None:
            self._failure = "the connection to the cluster has been closed"
            concurrent.futures.wait([future := self._start(leave())], _CLOSE_SECONDS)
            future.cancel()
        with contextlib.suppress(OSError):
            self._client.close(timeout=_CLOSE_SECONDS)


async def _result(future: Any) -> Any:
    # Dask logs a stray exception if its wait is cancelled, so the wait is ended by releasing the future.
    waiting = asyncio.ensure_future(future)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        return await asyncio.shield(waiting)
    except asyncio.CancelledError:
        future.release()
        raise


def _address_of(target: Any) -> tuple[str, Any]:
    address = target
    if isinstance(target, Client):
        if target.scheduler is None or target.status != "running":
            raise ClusterError(f"the Client is {target.status}")
        address = target.scheduler.address
    elif not isinstance(target, str):
        address = getattr(target, "scheduler_address", None)
    elif target.startswith("inproc:"):
        raise ClusterError(f"{target} is known only inside its own process; give its Client")
    if not isinstance(address, str) or not address.strip():
        raise ClusterError(f'a cluster is an address, "local" or a Client, not {target!r:.60}')
    return address, getattr(target, "security", None)
