"""The file behind a log: its name, and appending to it on a disk that may fill up."""

from __future__ import annotations

import io
import os
import re
import time
from pathlib import Path

from pipeline.formats.framing import OVERHEAD, frame

_STAMP = re.compile(r"events\.out\.tfevents\.(\d{10})(?!\d)")


class EventFile:
    """A new file in `folder` that always holds whole records, and at most the start of one more.

    Nothing is touched before the first `append`. A failed write loses its own records only: the rest of a
    record that it cut is kept and written first next time, so the file stays readable once there is room.
    """

    def __init__(self, folder: Path) -> None:
        self.lost = 0
        self._folder = folder
        self._stream: io.FileIO | None = None
        self._owed = b""

    def promise(self, payload: bytes) -> None:
        """Puts a record ahead of the next ones appended, and keeps it until it has been written."""
        self._owed += frame([payload])

    def append(self, payloads: list[bytes]) -> None:
        """Hands the records to the operating system, or adds those it could not to `lost` and raises."""
        data = self._owed + frame(payloads)
        written = 0
        try:
            if self._stream is None:
                self._stream = self._create()
            while written < len(data):
                written += self._stream.write(memoryview(data)[written:])
        except OSError:
            end, begun = len(self._owed), 0
            while end < written:
                end += len(payloads[begun]) + OVERHEAD
                begun += 1
            self._owed = data[written:end]
            self.lost += len(payloads) - begun
            raise
        self._owed = b""

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()

    def _create(self) -> io.FileIO:
        # Readers take a folder's files in the order of their names, so the stamp must pass every earlier
        # one, even within a second or after the clock was set back.
        self._folder.mkdir(parents=True, exist_ok=True)
        earlier = [int(match[1]) for name in os.listdir(self._folder) if (match := _STAMP.match(name))]
        stamp = max(int(time.time()), max(earlier, default=0) + 1)
        while True:
            try:
                return io.FileIO(self._folder / f"events.out.tfevents.{stamp:010d}.pipectl", "x")
            except FileExistsError:
                stamp += 1
