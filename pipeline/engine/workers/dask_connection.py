"""A run's connection to a Dask cluster."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from typing import TYPE_CHECKING, Any

import runners
from pipeline.data.chunk import Stopped
from pipeline.definition.nodes import Node
from pipeline.engine.context import NodeContext
from pipeline.errors import PipelineError
from runners import ThreadRunner

if TYPE_CHECKING:
    from runners.dask.cluster import DaskCluster


class ClusterConnection:
    """Is made when the first stage needs it, and ends with the run."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.cluster: DaskCluster | None = None
        self._lock = threading.Lock()

    def get(self, stage: Node, context: NodeContext) -> DaskCluster:
        needed = ["distributed", "cryptography"] if self.target == "local" else ["distributed"]
        if missing := " ".join(name for name in needed if importlib.util.find_spec(name) is None):
            raise stage.refuse(f'runner "dask" needs the extra "dask": pip install {missing}', "runner")
        if self.target is None:
            raise stage.refuse(
                'runner "dask" needs a cluster: give --cluster ADDRESS or --cluster local, '
                "or in Python, cluster= to open, run or run_sync",
                "runner",
            )
        with self._lock, context.waiting():
            self.cluster = self.cluster or self._connect(context)
        context.note("cluster", f"{self.cluster.description}, running {self.cluster.threads} calls at a time")
        return self.cluster

    def _connect(self, context: NodeContext) -> DaskCluster:
        from runners.dask.cluster import ClusterError, DaskCluster

        try:
            cluster = DaskCluster(self.target, ["pipeline"], context.check)
        except ClusterError as error:
            raise PipelineError(context.shared.redact(str(error))) from None
        except (OSError, runners.WorkerDied) as error:
            raise PipelineError(f"a local cluster could not be started: {error}") from error

        def keep() -> None:
            with contextlib.closing(cluster), contextlib.suppress(Stopped):
                cluster.watch(context.coordinator.sleep_blocking)

        try:
            context.coordinator.start(ThreadRunner(keep, name="pipectl cluster"))
        except BaseException:
            cluster.close()
            raise
        return cluster
