"""A Dask cluster on this machine alone, in processes that cannot outlive this one."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from runners.cores import cores
from runners.process import ProcessWorker, WorkerDied
from runners.process_server import WorkerScope

_HOST = "127.0.0.1"
# Left to itself, Dask listens on every interface, and probes an outside address to name this machine.
_LOOPBACK: dict[str, Any] = {"host": _HOST, "protocol": "tcp://", "dashboard_address": f"{_HOST}:0"}


class LocalProcesses:
    """A scheduler, and `size` workers, by default one a core. A worker that dies is replaced.

    Dask's own way of starting workers would run this program's script again, and change its environment.
    """

    def __init__(self, size: int | None = None, threads: int = 1) -> None:
        self.size = size or cores()
        self._threads = threads
        self._known = threading.Event()
        self._folder = tempfile.mkdtemp(prefix="pipectl-cluster-")
        self._processes: list[ProcessWorker] = []
        self._keepers: list[threading.Thread] = []
        self._closed = False
        self._lock = threading.Lock()

    def start(self, check: Callable[[], object]) -> str:
        """The scheduler's address. `check` is called while it starts, and may raise."""
        scheduler, *workers = [self._spawn() for _ in range(1 + self.size)]
        address: list[str] = []
        try:
            for worker in workers:
                keeper = threading.Thread(target=self._keep, args=(worker, address), name="pipectl cluster")
                keeper.daemon = True
                keeper.start()
                self._keepers.append(keeper)
            address += scheduler.stream(_schedule, self._folder, waiting=check)
        finally:
            self._known.set()
        return address[0]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in reversed(self._processes):
            process.kill()
        for keeper in self._keepers:
            keeper.join()
        ProcessWorker.close_all(self._processes)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self) -> ProcessWorker:
        with self._lock:
            if self._closed:
                raise WorkerDied("the cluster has been closed")
            self._processes.append(ProcessWorker(environment={"TMPDIR": self._folder}))
            return self._processes[-1]

    def _keep(self, worker: ProcessWorker, address: list[str]) -> None:
        with contextlib.suppress(WorkerDied, OSError):
            list(worker.stream(_prepare))
            self._known.wait()
            while address:
                joined = False
                with contextlib.suppress(WorkerDied):
                    for _ in worker.stream(_work, address[0], self._threads, interval=1):
                        joined = True
                worker.close()
                if not joined:
                    return
                worker = self._spawn()


def _prepare(scope: WorkerScope) -> tuple[()]:
    import distributed

    # The run reports a lost worker itself, with the stage and the record.
    logging.getLogger(distributed.__name__).setLevel(logging.CRITICAL)
    return ()


def _schedule(scope: WorkerScope, folder: str) -> Iterator[str]:
    from distributed import LocalCluster

    _prepare(scope)
    scope.state = LocalCluster(
        n_workers=0,
        silence_logs=logging.CRITICAL,
        scheduler_kwargs={"dashboard": False, "local_directory": folder},
        **_LOOPBACK,
    )
    yield scope.state.scheduler_address


def _work(scope: WorkerScope, address: str, threads: int) -> Iterator[None]:
    import asyncio

    from distributed import Worker

    async def join() -> Worker:
        return await Worker(address, nthreads=threads, memory_limit=0, dashboard=False, **_LOOPBACK)  # type: ignore[no-any-return]

    _prepare(scope)
    with asyncio.Runner() as loop:
        worker = loop.run(join())
        yield None
        loop.run(worker.finished())
