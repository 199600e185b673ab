"""Noticing a change to files whose records are already in memory."""

from __future__ import annotations

import time
from collections.abc import Sequence

from pipeline.definition.context import Context
from pipeline.sources.reading.ahead import each
from pipeline.sources.reading.streams import DataFile

_FREE_SECONDS = 0.001


class ChangeWatcher:
    """Epochs from memory can be very short, so a check is left out soon after a costly one."""

    def __init__(self, files: Sequence[DataFile], context: Context) -> None:
        self._files = files
        self._context = context
        self._due = 0.0

    def check(self) -> None:
        """Raises `FileChanged`."""
        if (began := time.monotonic()) >= self._due:
            remote = len(self._files) > 1 and self._files[0].filesystem is not None
            each(self._context, DataFile.verify, self._files, remote)
            self._due = began + 20 * (time.monotonic() - began - _FREE_SECONDS)
