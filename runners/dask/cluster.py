"""A connection to a Dask cluster, which runs generator functions on its workers. It needs `distributed`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import itertools
import logging
import threading
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from distributed import Client, KilledWorker, Security

from runners.dask import tasks as dask_tasks
from runners.dask.local import LocalProcesses
from runners.dask.modules import own_modules
from runners.dask.rate import ClusterSchedule, keep_schedules
from runners.dask.tasks import Pickled, TaskReply
from runners.jax_settings import JaxSettings
from runners.process.pickling import Codec
from runners.process.wire import BOARD_BYTES
from runners.process.worker import WorkerDied

CONNECT_SECONDS = 10.0
WORKERS_SECONDS = 600.0
"""How long work waits while the cluster has no worker at all."""

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 2.0
_INLINE_BYTES = 1 << 20
logger = logging.getLogger("runners")


class ClusterError(Exception):
    """The cluster cannot be reached, or cannot take work."""


class WorkerLost(WorkerDied):
    """Raised when a worker leaves the cluster. If the stream ran `alone`, `board` is its last status."""

    board = bytes(BOARD_BYTES)


class Broadcast:
    """A value that goes to each worker once, as its `scope.state`. Making one raises `NotSendable`.

    Tasks that use it run with the JAX settings of the thread that made it.
    """

    _numbers = itertools.count()

    def __init__(self, state: Any) -> None:
        self.number = next(self._numbers)
        self.codec = Codec()
        self.pickled = Pickled(self.codec, state)
        self.settings = JaxSettings.current()


class DaskCluster:
    """A private connection to `target`: a scheduler's address, `"local"`, a `Client` or a Dask cluster.

    The program's own modules go to the workers, which must have the packages in `libraries` installed.
    `check` is called during every wait, and may raise. Any thread may use it, and one calls `watch`.
    """

    def __init__(self, target: Any, libraries: Sequence[str], check: Callable[[], object]) -> None:
        self._name = f"pipectl-{uuid.uuid4().hex}"
        self._check = check
        self._modules = Pickled(Codec(), own_modules(["runners", *libraries]))
        self._workers = WorkerTable(self._cancel_installs)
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
                time.sleep(_POLL_SECONDS / 4)
            self.close = cleanup.pop_all().close

    @property
    def threads(self) -> int:
        """How many calls the cluster can run at a time, as it is now."""
        return sum(worker.threads for worker in self._workers.present())

    def watch(self, sleep: Callable[[float], bool]) -> None:
        """Notice workers that come and go, until `sleep` returns false."""
        while self._failure is None and sleep(_POLL_SECONDS):
            with contextlib.suppress(ClusterError):
                self._refresh()

    def stream(
        self,
        broadcast: Broadcast,
        function: Callable[..., Iterable[Any]],
        *args: Any,
        label: str,
        check: Callable[[], object],
        alone: bool = False,
        urgent: bool = False,
    ) -> Generator[Any]:
        """Run the generator `function(scope, *args)` on the least busy worker, and yield its values.

        The worker runs at most one task ahead. With `alone`, it runs none of our other tasks meanwhile, and
        its status board is copied to the scheduler to outlive it; that is slow. Raises what the function
        raises, `NotSendable`, `WorkerLost` or `ClusterError`.
        """
        codec, name = broadcast.codec.copy(), f"{label}-{uuid.uuid4().hex}"
        request: Pickled | None = Pickled(codec, (function, args))
        worker, reply = self._choose(check), TaskReply(ended=False)
        self._posted = self._posted or alone
        try:
            while not reply.ended:
                with self._workers.running(worker, alone, lambda: self._verify(check)):
                    if request is not None and not worker.alive:
                        former, worker = worker, self._choose(check)
                        self._workers.release(former)
                        continue
                    work = self._advance(worker, broadcast, name, request, alone, urgent)
                    reply, request = self._outcome(self._start(work), worker, check), None
                    if reply.lost:
                        raise self._lose(worker, name if alone else None)
                reply.values.reverse()
                while reply.values:
                    yield reply.values.pop().open(codec)
            if reply.error is not None:
                raise reply.error.open(Codec())
        finally:
            self._workers.release(worker)
            if not reply.ended and worker.alive and self._failure is None:
                self._start(self._tell([worker.address], dask_tasks.drop, name))

    def share(self, schedule: ClusterSchedule) -> None:
        """Have the scheduler keep `schedule`, for this process and for the copies that go to workers."""
        self._ask(lambda: self._client.run_on_scheduler(keep_schedules))
        schedule.ask = lambda message: self._ask(lambda: self._client.scheduler.pipectl_schedule(**message))

    def everywhere(
        self,
        broadcast: Broadcast,
        function: Callable[..., Iterable[Any]],
        *args: Any,
        check: Callable[[], object],
    ) -> list[Any]:
        """Run `function(scope, *args)`, which yields one value, on all the workers that have `broadcast`.

        Returns the values of those that are still there.
        """
        started, values = [], []
        for worker in self._workers.present():
            if broadcast.number in worker.installs:
                codec, name = broadcast.codec.copy(), f"pipectl-{uuid.uuid4().hex}"
                work = self._advance(worker, broadcast, name, Pickled(codec, (function, args)), False, True)
                started.append((self._start(work), worker, codec))
        for future, worker, codec in started:
            reply = self._outcome(future, worker, check)
            if reply.error is not None:
                raise reply.error.open(Codec())
            values += [value.open(codec) for value in reply.values]
        return values

    def _choose(self, check: Callable[[], object]) -> _DaskWorker:
        since = time.monotonic()

        def waiting() -> None:
            waited = time.monotonic() - since
            if waited > WORKERS_SECONDS:
                raise ClusterError(f"the cluster at {self.address} has had no worker for {waited:.0f} s")
            if waited > CONNECT_SECONDS and not self._warned:
                self._warned = True
                logger.warning("the cluster at %s has no workers; waiting for one", self.address)
            self._verify(check)

        return self._workers.choose(waiting)

    def _verify(self, check: Callable[[], object]) -> None:
        check()
        if self._failure is not None:
            raise ClusterError(self._failure)

    async def _advance(
        self,
        worker: _DaskWorker,
        broadcast: Broadcast,
        name: str,
        request: Pickled | None,
        alone: bool,
        urgent: bool,
    ) -> TaskReply:
        if broadcast.number not in worker.installs:
            worker.installs[broadcast.number] = asyncio.ensure_future(self._install(worker, broadcast))
        _, reply = await asyncio.shield(worker.installs[broadcast.number])
        if reply.error is None:
            args = self._name, broadcast.number, name, await self._sent(worker, request), alone
            key = f"{name}{next(self._serial):x}"
            reply = await _result(self._submit(worker, key, dask_tasks.advance, *args, priority=int(urgent)))
        return reply  # type: ignore[no-any-return]

    async def _install(self, worker: _DaskWorker, broadcast: Broadcast) -> tuple[Any, TaskReply]:
        key = f"pipectl-install-{uuid.uuid4().hex}"
        modules, state = await self._sent(worker, self._modules), await self._sent(worker, broadcast.pickled)
        args = self._name, modules, broadcast.number, state, dict(broadcast.settings.values)
        future = self._submit(worker, key, dask_tasks.install, *args)
        return future, await _result(future)

    async def _sent(self, worker: _DaskWorker, pickled: Pickled | None) -> Any:
        """Return `pickled` as a task's argument, scattered if large so that the scheduler keeps no copy."""
        if pickled is None or pickled.nbytes < _INLINE_BYTES:
            return pickled
        self._futures.add(future := await self._client.scatter(pickled, workers=[worker.address], hash=False))
        return future

    def _submit(self, worker: _DaskWorker, key: str, function: Any, *args: Any, priority: int = 1) -> Any:
        # A task is tied to its worker, or Dask would retry one that kills workers on all the others.
        if self._failure is not None:
            raise ClusterError(self._failure)
        future = self._client.submit(function, *args, key=key, workers=[worker.address], priority=priority)
        self._futures.add(future)
        return future

    def _start(self, work: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)

    def _outcome(
        self, future: concurrent.futures.Future[TaskReply], worker: _DaskWorker, check: Callable[[], object]
    ) -> TaskReply:
        try:
            while worker.alive and not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self._verify(check)
            return future.result() if future.done() else TaskReply(lost=True)
        except Exception as error:
            self._verify(check)
            if isinstance(error, KilledWorker | concurrent.futures.CancelledError | OSError):
                return TaskReply(lost=True)
            raise ClusterError(
                f"the Dask worker {worker.address} cannot take work; does it have the same Python and "
                f"packages as this program? {type(error).__name__}: {error}"
            ) from error
        finally:
            future.cancel()

    def _lose(self, worker: _DaskWorker, stream: str | None) -> WorkerLost:
        self._workers.abandon(worker)
        error = WorkerLost(f"the Dask worker {worker.address} was lost")
        if stream is not None:
            posted = self._ask(lambda: self._client.get_metadata([self._name], default={}))
            error.board = posted.get(stream, b"").ljust(BOARD_BYTES, b"\0")
        return error

    def _cancel_installs(self, worker: _DaskWorker) -> None:
        for install in list(worker.installs.values()):
            self._client.loop.add_callback(install.cancel)

    def _ask(self, question: Callable[[], Awaitable[Any]]) -> Any:
        async def ask() -> Any:
            return await question()

        future = self._start(ask())
        try:
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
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
        self._workers.update(threads)
        return len(threads)

    async def _tell(self, addresses: list[str], function: Any, *args: Any) -> None:
        with contextlib.suppress(Exception):
            await self._client.run(function, self._name, *args, workers=addresses, on_error="ignore")

    def _disconnect(self) -> None:
        async def leave() -> None:
            # A future that is let go while the client closes makes it log a traceback.
            for future in list(self._futures):
                future.release()
            if used := [worker.address for worker in self._workers.present() if worker.installs]:
                await self._tell(used, dask_tasks.leave)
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


@dataclasses.dataclass(eq=False)
class _DaskWorker:
    """One worker of the cluster, as the driver knows it."""

    address: str
    threads: int
    alive: bool = True
    streams: int = 0
    """The number of open streams that are assigned to this worker."""

    tasks: int = 0
    """How many of our tasks are under way on it."""

    reserved: bool = False
    """True while a task has exclusive use of this worker, or is waiting for that."""

    installs: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The future that installs each `Broadcast`, by its number."""


class WorkerTable:
    """The cluster's current workers, and how busy each is. Any thread may use it.

    `on_loss` is called with each worker that leaves or is abandoned. A method that waits calls its `waiting`
    now and then, which may raise.
    """

    def __init__(self, on_loss: Callable[[_DaskWorker], object]) -> None:
        self._on_loss = on_loss
        self._workers: dict[str, _DaskWorker] = {}
        self._changed = threading.Condition()

    def present(self) -> list[_DaskWorker]:
        with self._changed:
            return list(self._workers.values())

    def update(self, threads: Mapping[str, int]) -> None:
        """Add and remove workers to match `threads`, which maps each address to its number of threads."""
        with self._changed:
            for address in self._workers.keys() - threads.keys():
                self.abandon(self._workers[address])
            for address in threads.keys() - self._workers.keys():
                self._workers[address] = _DaskWorker(address, max(1, threads[address]))
                self._changed.notify_all()

    def abandon(self, worker: _DaskWorker) -> None:
        with self._changed:
            worker.alive = False
            if self._workers.get(worker.address) is worker:
                del self._workers[worker.address]
            self._on_loss(worker)

    def choose(self, waiting: Callable[[], object]) -> _DaskWorker:
        """Assign a stream to the least busy worker, and return the worker. `release` undoes that."""
        with self._changed:
            while not self._workers:
                self._wait(waiting)
            worker = min(self._workers.values(), key=lambda worker: worker.streams / worker.threads)
            worker.streams += 1
            return worker

    def release(self, worker: _DaskWorker) -> None:
        with self._changed:
            worker.streams -= 1

    @contextlib.contextmanager
    def running(self, worker: _DaskWorker, alone: bool, waiting: Callable[[], object]) -> Iterator[None]:
        """Within the block, a task may run on `worker`; with `alone`, no other does."""
        with self._changed:
            while worker.reserved:
                self._wait(waiting)
            worker.reserved = alone
            worker.tasks += 1
        try:
            with self._changed:
                while alone and worker.tasks > 1:
                    self._wait(waiting)
            yield
        finally:
            with self._changed:
                worker.tasks -= 1
                worker.reserved = worker.reserved and not alone
                self._changed.notify_all()

    def _wait(self, waiting: Callable[[], object]) -> None:
        waiting()
        self._changed.wait(_POLL_SECONDS)
