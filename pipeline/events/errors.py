"""The error of a log that cannot be used."""

from pipeline.errors import PipelineError


class EventLogError(PipelineError):
    """An event log is closed or missing, or its disk failed or stopped answering.

    If the disk failed, `__cause__` is the system's error.
    """
