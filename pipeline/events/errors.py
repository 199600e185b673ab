"""The error of a log that cannot be used."""

from pipeline.errors import PipelineError


class EventLogError(PipelineError):
    """The log is closed or missing, or its disk stopped answering, or failed with `__cause__`."""
