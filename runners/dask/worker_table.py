"""The workers of a Dask cluster as its driver knows them: which are there, and whose turn it is on each."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

POLL_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class Worker:
    """`installs` holds the Dask future for each shipment. `turns` counts the tasks under way."""

    address: str
    threads: int
    alive: bool = True
    streams: int = 0
    turns: int = 0
    reserved: bool = False
    installs: dict[int, Any] = dataclasses.field(default_factory=dict)


class WorkerTable:
    """Any thread may use it. A method that waits calls its `waiting` now and then, which may raise.

    `on_loss` is called with each worker that leaves or is abandoned.
    """

    def __init__(self, on_loss: Callable[[Worker], object]) -> None:
        self._on_loss = on_loss
        self._workers: dict[str, Worker] = {}
        self._changed = threading.Condition()

    def present(self) -> list[Worker]:
        with self._changed:
            return list(self._workers.values())

    def update(self, threads: Mapping[str, int]) -> None:
        """`threads` has the address and the number of threads of each worker that there is now."""
        with self._changed:
            for address in self._workers.keys() - threads.keys():
                self.abandon(self._workers[address])
            for address in threads.keys() - self._workers.keys():
                self._workers[address] = Worker(address, max(1, threads[address]))
                self._changed.notify_all()

    def abandon(self, worker: Worker) -> None:
        with self._changed:
            worker.alive = False
            if self._workers.get(worker.address) is worker:
                del self._workers[worker.address]
            self._on_loss(worker)

    def choose(self, waiting: Callable[[], object]) -> Worker:
        """The least busy worker, which counts one more stream until `release`."""
        with self._changed:
            while not self._workers:
                self._wait(waiting)
            worker = min(self._workers.values(), key=lambda worker: worker.streams / worker.threads)
            worker.streams += 1
            return worker

    def release(self, worker: Worker) -> None:
        with self._changed:
            worker.streams -= 1

    @contextlib.contextmanager
    def turn(self, worker: Worker, alone: bool, waiting: Callable[[], object]) -> Iterator[None]:
        """Within the block, a task may run on `worker`; with `alone`, no other does."""
        with self._changed:
            while worker.reserved:
                self._wait(waiting)
            worker.reserved = alone
            worker.turns += 1
        try:
            with self._changed:
                while alone and worker.turns > 1:
                    self._wait(waiting)
            yield
        finally:
            with self._changed:
                worker.turns -= 1
                worker.reserved = worker.reserved and not alone
                self._changed.notify_all()

    def _wait(self, waiting: Callable[[], object]) -> None:
        waiting()
        self._changed.wait(POLL_SECONDS)
