"""Writes and reads TensorBoard logs, without TensorFlow or TensorBoard."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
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

export_lazily(
    __name__,
    {
        "Event": "decode",
        "EventLog": "log",
        "EventLogError": "errors",
        "EventReader": "reader",
        "Histogram": "decode",
        "Node": "graphs",
        "csv_lines": "export",
        "first_event_time": "reader",
        "jaxpr_nodes": "jaxpr",
        "jsonl_lines": "export",
        "read_events": "reader",
    },
)
