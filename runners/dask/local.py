"""A Dask cluster on this machine alone, in processes that cannot outlive this one."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from runners.cores import cores
from runners.process.server import WorkerScope
from runners.process.worker import ProcessWorker, WorkerDied

if TYPE_CHECKING:
    from distributed import Security


class _WithoutHttp:
    """A mixin that turns off Dask's HTTP server, whose logs and metrics no certificate would protect."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class LocalProcesses:
    """A scheduler, and `size` workers, by default one a core. A worker that dies is replaced.

    Dask's own way of starting workers would run this program's script again, and change its environment.
    With `security`, only a client that has its certificate is admitted; without, any user of this machine is.
    """

    def __init__(self, size: int | None = None, threads: int = 1, security: Security | None = None) -> None:
        self.size = size or cores()
        self._threads = threads
        # Left to itself, Dask listens on every interface, and probes an outside address to name this machine.
        self._options: dict[str, Any] = {
            "host": "127.0.0.1",
            "port": 0,
            "protocol": "tls" if security else "tcp",
            "security": security,
            "dashboard": False,
        }
        self._known = threading.Event()
        self._folder = tempfile.mkdtemp(prefix="pipectl-cluster-")
        self._processes: list[ProcessWorker] = []
        self._keepers: list[threading.Thread] = []
        self._closed = False
        self._lock = threading.Lock()

    def start(self, check: Callable[[], object]) -> str:
        """Start the cluster and return its address. `check` is called meanwhile, and may raise."""
        scheduler, *workers = [self._spawn() for _ in range(1 + self.size)]
        address: list[str] = []
        try:
            for worker in workers:
                keeper = threading.Thread(target=self._keep, args=(worker, address), name="pipectl cluster")
                keeper.daemon = True
                keeper.start()
                self._keepers.append(keeper)
            address += scheduler.stream(_schedule, self._folder, self._options, waiting=check)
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
                    for _ in worker.stream(_work, address[0], self._threads, self._options, interval=1):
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


def _schedule(scope: WorkerScope, folder: str, options: dict[str, Any]) -> Iterator[str]:
    from distributed import Scheduler, SpecCluster

    class LocalScheduler(_WithoutHttp, Scheduler):
        pass

    _prepare(scope)
    scheduler = {"cls": LocalScheduler, "options": {**options, "local_directory": folder}}
    scope.state = SpecCluster(
        scheduler=scheduler, security=options["security"], silence_logs=logging.CRITICAL
    )
    yield scope.state.scheduler_address


def _work(scope: WorkerScope, address: str, threads: int, options: dict[str, Any]) -> Iterator[None]:
    import asyncio

    from distributed import Worker

    class LocalWorker(_WithoutHttp, Worker):
        pass

    async def join() -> Worker:
        return await LocalWorker(address, nthreads=threads, memory_limit=0, **options)  # type: ignore[no-any-return]

    _prepare(scope)
    with asyncio.Runner() as loop:
        worker = loop.run(join())
        yield None
        loop.run(worker.finished())
