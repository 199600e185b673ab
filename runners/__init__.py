"""How work runs: a coordinator, bounded queues, and runners for tasks, threads and devices."""

from runners.coordinator import Coordinator, Straggler, attach_error
from runners.queue import Queue, QueueClosed, QueueStatistics
from runners.queue_runner import QueueRunner
from runners.sizes import size_of
from runners.task import TaskRunner, consume
from runners.thread import ThreadRunner

__all__ = [
    "Coordinator",
    "Queue",
    "QueueClosed",
    "QueueRunner",
    "QueueStatistics",
    "Straggler",
    "TaskRunner",
    "ThreadRunner",
    "attach_error",
    "consume",
    "size_of",
]
