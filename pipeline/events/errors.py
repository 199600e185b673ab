"""The error of a log that cannot be used."""

from pipeline.errors import PipelineError


class EventLogError(PipelineError):
    """The log is closed or missing, or its disk failed or stopped answering. Its error is `__cause__`."""
