"""The idle worker processes of one group of stages, kept from one reading of it to the next."""

from __future__ import annotations

import threading
import time
from typing import ClassVar

from pipeline.engine.context import NodeContext
from runners import ThreadRunner
from runners.process.worker import ProcessWorker

KEEP_SECONDS = 60.0
"""Workers end with the run, or when their stages have not been read for this long."""


class ProcessPool:
    """Get one with `join`, and `leave` it when the reading ends. Any thread may use it."""

    _pools: ClassVar[dict[NodeContext, ProcessPool]] = {}
    _lock = threading.Lock()

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._idle: list[ProcessWorker] = []
        self._readings = 0
        self._left = 0.0

    @classmethod
    def join(cls, context: NodeContext) -> ProcessPool:
        with cls._lock:
            if (pool := cls._pools.get(context)) is None:
                pool = cls(context)
                context.coordinator.start(ThreadRunner(pool._keep, name=f"pipectl {context.name} processes"))
                cls._pools[context] = pool
            pool._readings += 1
        return pool

    def leave(self) -> None:
        with self._lock:
            self._readings -= 1
            self._left = time.monotonic()

    def take(self) -> ProcessWorker | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def put(self, worker: ProcessWorker) -> None:
        with self._lock:
            if self._pools.get(self._context) is self:
                self._idle.append(worker)
                return
        worker.close()

    def _keep(self) -> None:
        while True:
            running = self._context.coordinator.sleep_blocking(KEEP_SECONDS / 4)
            with self._lock:
                if not running or (not self._readings and time.monotonic() - self._left > KEEP_SECONDS):
                    del self._pools[self._context]
                    workers, self._idle = self._idle, []
                    break
        ProcessWorker.close_all(workers)
