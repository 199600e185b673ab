"""Writes and reads TensorBoard logs, without TensorFlow or TensorBoard."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from pipeline.events.decode import Event, Histogram
    from pipeline.events.errors import EventLogError
    from pipeline.events.log import EventLog
    from pipeline.events.reader import EventReader, first_event_time, read_events

__all__ = [
    "Event",
    "EventLog",
    "EventLogError",
    "EventReader",
    "Histogram",
    "first_event_time",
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
        "first_event_time": "reader",
        "read_events": "reader",
    },
)
