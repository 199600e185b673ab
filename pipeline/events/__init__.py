"""Writes and reads TensorBoard logs, without TensorFlow or TensorBoard."""

from pipeline.events.errors import EventLogError
from pipeline.events.graphs import Node
from pipeline.events.log import EventLog

__all__ = ["EventLog", "EventLogError", "Node"]
