"""The error of a log that cannot be written."""

from pipeline.errors import PipelineError


class EventLogError(PipelineError):
    """The log is closed, or its disk failed or stopped answering. A disk's own error is `__cause__`."""
