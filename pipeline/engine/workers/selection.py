"""Each group of per-item stages gets its executor here: inline, threads, tasks, processes or Dask.

Tasks, processes and Dask are imported only by a run that uses them.
"""

from __future__ import annotations

import importlib.util
import logging
import threading
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from pipeline.data.chunk import Chunk, Position
from pipeline.definition.item_stage import off_cluster, on_cluster
from pipeline.definition.nodes import Stage
from pipeline.engine.context import NodeContext
from pipeline.engine.stream import Stream
from pipeline.engine.workers.dispatch import Dispatcher
from pipeline.engine.workers.executor import Executor
from pipeline.engine.workers.local import InlineExecutor, ThreadExecutor
from pipeline.engine.workers.stage_group import FusedStages, StageGroup

if TYPE_CHECKING:
    from pipeline.engine.workers.dask import ClusterJob
    from pipeline.engine.workers.lanes import SharedWorkers
    from runners.dask.cluster import DaskCluster

logger = logging.getLogger("pipeline")


class ExecutorSelector:
    """Gives stages their workers. A pipeline and its sub-pipelines share one, and so one Dask connection.

    `target` is the run's `cluster` option. The connection opens when a stage first needs it, and closes with
    the run.
    """

    def __init__(self, target: Any) -> None:
        self._target = target
        self._cluster: DaskCluster | None = None
        self._jobs: dict[StageGroup | str, ClusterJob] = {}
        self._shared: dict[tuple[str, ...], SharedWorkers] = {}
        self._lock = threading.Lock()

    def place(self, stage: Stage, context: NodeContext) -> Stage:
        """Return `stage` as this run will run it, and connect to the Dask cluster if the stage needs it.

        An eager run moves a Dask stage into this process.
        """
        if context.eager is not None or not on_cluster(stage):
            return off_cluster(stage)
        needed = ["distributed", "cryptography"] if self._target == "local" else ["distributed"]
        if missing := " ".join(name for name in needed if importlib.util.find_spec(name) is None):
            raise stage.refuse(f'runner "dask" needs the extra "dask": pip install {missing}', "runner")
        if self._target is None:
            raise stage.refuse(
                'runner "dask" needs a cluster: give --cluster ADDRESS or --cluster local, '
                "or in Python, cluster= to open, run or run_sync",
                "runner",
            )
        with self._lock, context.waiting():
            from pipeline.engine.workers.dask import connect

            cluster = self._cluster = self._cluster or connect(self._target, context)
        context.note("cluster", f"{cluster.description}, running {cluster.threads} calls at a time")
        return stage

    def warn_if_cluster_unused(self) -> None:
        if self._target is not None and self._cluster is None:
            logger.warning('the cluster is not used, because no stage runs with runner "dask"')

    def run(self, group: StageGroup, upstream: Stream, position: Position) -> Generator[Chunk]:
        """The output of `group` from `position` on."""
        context = group.contexts[0]
        if context.local_lanes > 1 and (dispatcher := self._for_lane(group, position)) is not None:
            return dispatcher.run(upstream, position.get(context.name))
        return Dispatcher(self._executor(group, position)).run(upstream, position.get(context.name))

    def _for_lane(self, group: StageGroup, position: Position) -> Dispatcher | None:
        """A dispatcher to the workers that the lanes share, or `None` if the group has no workers."""
        from pipeline.engine.workers.lanes import LaneDispatcher, SharedWorkers

        stages = FusedStages(group, position, force_inline=group.contexts[0].eager is not None)
        if stages.inline:
            return None
        names = tuple(context.name for context in group.contexts)
        workers = self._shared.get(names)
        if workers is None or workers.closed:
            workers = self._shared[names] = SharedWorkers(self._executor(group, {}))
        elif (reader := group.delegable) is not None and workers.executor.stages.loader is not None:
            workers.executor.delegate(reader)
        return LaneDispatcher(workers, stages)

    def _executor(self, group: StageGroup, position: Position) -> Executor:
        if on_cluster(group.stages[0]):
            from pipeline.engine.workers.dask import ClusterJob, DaskExecutor

            assert self._cluster is not None
            key = group.contexts[0].name if group.contexts[0].local_lanes > 1 else group
            job = self._jobs[key] = self._jobs.get(key) or ClusterJob(self._cluster, group)
            if job.group is not group and job.loader is not None and group.delegable is not None:
                group.delegable.delegate(job)
            return DaskExecutor(job, position)
        eager = group.contexts[0].eager
        stages = FusedStages(group, position, force_inline=eager is not None)
        if stages.inline:
            stages.write_in_place()
            return InlineExecutor(stages, eager)
        if stages.is_async:
            from pipeline.engine.workers.tasks import TaskExecutor

            return TaskExecutor(stages)
        if (reader := group.delegable) is not None:
            stages.read_with(reader.delegate_locally())
        if stages.runner == "process" and stages.has_classes:
            from pipeline.engine.workers.instances.processes import InstanceProcessExecutor

            return InstanceProcessExecutor(stages)
        if stages.runner == "process":
            from pipeline.engine.workers.process import ProcessExecutor

            return ProcessExecutor(stages)
        assert stages.runner == "thread", stages.runner
        stages.write_in_place()
        return ThreadExecutor(stages)
