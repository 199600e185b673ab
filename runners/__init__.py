"""How work runs: a coordinator, bounded queues, and runners for tasks, threads, processes and devices."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from runners.coordinator import Coordinator, Straggler
    from runners.device import DeviceWorker
    from runners.process.remote_errors import RemoteError
    from runners.process.worker import WorkerDied
    from runners.queue import Queue, QueueClosed, QueueStatistics
    from runners.queue_runner import QueueRunner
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
        "RemoteError": "process.remote_errors",
        "Straggler": "coordinator",
        "TaskRunner": "task",
        "ThreadRunner": "thread",
        "WorkerDied": "process.worker",
        "size_of": "sizes",
    },
)
