"""Writes and reads TensorBoard logs, without TensorFlow or TensorBoard."""

from pipeline.events.decode import Event, Histogram
from pipeline.events.errors import EventLogError
from pipeline.events.export import csv_lines, jsonl_lines
from pipeline.events.graphs import Node
from pipeline.events.jaxpr import jaxpr_nodes
from pipeline.events.log import EventLog
from pipeline.events.reader import EventReader, first_event_time, read_events

__all__ = [
    "Event",
    "EventLog",
    "EventLogError",
    "EventReader",
    "Histogram",
    "Node",
    "csv_lines",
    "first_event_time",
    "jaxpr_nodes",
    "jsonl_lines",
    "read_events",
]
