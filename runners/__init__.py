"""How work runs: a coordinator, bounded queues, and runners for tasks, threads, processes and devices."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from runners.coordinator import Coordinator, Straggler
    from runners.device import DeviceWorker
    from runners.process import WorkerDied
    from runners.queue import Queue, QueueClosed, QueueStatistics
    from runners.queue_runner import QueueRunner
    from runners.remote_errors import RemoteError
    from runners.sizes import size_of
    from runners.task import TaskRunner
    from runners.thread import ThreadRunner

__all__ = [
    "Coordinator",
    "DeviceWorker",
    "Queue",
    "QueueClosed",
    "QueueRunner",
    "QueueStatistics",
    "RemoteError",
    "Straggler",
    "TaskRunner",
    "ThreadRunner",
    "WorkerDied",
    "size_of",
]

export_lazily(
    __name__,
    {
        "Coordinator": "coordinator",
        "DeviceWorker": "device",
        "Queue": "queue",
        "QueueClosed": "queue",
        "QueueRunner": "queue_runner",
        "QueueStatistics": "queue",
        "RemoteError": "remote_errors",
        "Straggler": "coordinator",
        "TaskRunner": "task",
        "ThreadRunner": "thread",
        "WorkerDied": "process",
        "size_of": "sizes",
    },
)
