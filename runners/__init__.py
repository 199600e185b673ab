"""How work runs: a coordinator, bounded queues, and runners for tasks, threads, processes and devices."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from runners.coordinator import Coordinator, Straggler, attach_error
    from runners.device import DeviceWorker
    from runners.pickling import NotSendable, round_trip
    from runners.process import ProcessWorker, WorkerDied
    from runners.process_server import WorkerScope
    from runners.queue import Queue, QueueClosed, QueueStatistics
    from runners.queue_runner import QueueRunner
    from runners.remote_errors import RemoteError, portable_error
    from runners.sizes import size_of
    from runners.task import TaskRunner, consume
    from runners.thread import ThreadRunner

__all__ = [
    "Coordinator",
    "DeviceWorker",
    "NotSendable",
    "ProcessWorker",
    "Queue",
    "QueueClosed",
    "QueueRunner",
    "QueueStatistics",
    "RemoteError",
    "Straggler",
    "TaskRunner",
    "ThreadRunner",
    "WorkerDied",
    "WorkerScope",
    "attach_error",
    "consume",
    "portable_error",
    "round_trip",
    "size_of",
]

export_lazily(
    __name__,
    {
        "Coordinator": "coordinator",
        "DeviceWorker": "device",
        "NotSendable": "pickling",
        "ProcessWorker": "process",
        "Queue": "queue",
        "QueueClosed": "queue",
        "QueueRunner": "queue_runner",
        "QueueStatistics": "queue",
        "RemoteError": "remote_errors",
        "Straggler": "coordinator",
        "TaskRunner": "task",
        "ThreadRunner": "thread",
        "WorkerDied": "process",
        "WorkerScope": "process_server",
        "attach_error": "coordinator",
        "consume": "task",
        "portable_error": "remote_errors",
        "round_trip": "pickling",
        "size_of": "sizes",
    },
)
