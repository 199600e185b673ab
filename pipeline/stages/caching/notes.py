"""What a disk cache keeps beside its items: the files that were read, and the records that were left out."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import msgpack

from pipeline.checkpoint.fingerprint.paths import file_stamp
from pipeline.definition.context import LeftOut
from pipeline.errors import DataError, StageError
from pipeline.stages.caching.records import PackedKeys, pack_key

READ, LEFT_OUT = "read", "left out"
_PASSING = re.compile("Connect|Timeout|HTTP|RateLimit|Unavailable")


@dataclasses.dataclass(frozen=True)
class NotesFile:
    """A file of msgpack lists beside a cache's `draft`. Any local thread or process may add to it."""

    draft: Path

    @classmethod
    def in_folder(cls, folder: Path) -> NotesFile:
        return cls(folder.absolute() / f".{os.urandom(16).hex()}.cache.partial")

    @property
    def path(self) -> Path:
        return self.draft.with_suffix(".notes")

    def discard(self) -> None:
        """Remove the journal and the draft."""
        self.path.unlink(missing_ok=True)
        self.draft.unlink(missing_ok=True)

    def note_file(self, path: str) -> None:
        """Call it before reading the file, so that a change during the reading shows too."""
        self.add([READ, path, file_stamp(path)])

    def note_left_out(self, record: LeftOut, message: str) -> None:
        error = record.error
        key = error.key and pack_key(error.key)
        self.add([LEFT_OUT, record.fate, error.stage, key, message, may_pass(error)])

    def add(self, note: list[Any]) -> None:
        if self.draft.exists():  # Otherwise the cache is not being filled.
            with self.path.open("ab") as file:
                file.write(msgpack.packb(note, unicode_errors="surrogateescape"))


def may_pass(error: StageError) -> bool:
    """Whether the record failed through an outage, and not through a fault of its own."""
    cause = error.__cause__
    named = any(_PASSING.search(kind.__name__) for kind in type(cause).__mro__)
    is_system = isinstance(cause, OSError) and cause.errno is not None
    return named or is_system


def left_out(note: list[Any], cache: Path) -> LeftOut:
    _, fate, stage, key, message, _ = note
    if fate == "rejected":
        message += f" (when the cache was filled; delete {cache} to try again)"
    return LeftOut(fate, DataError(message, stage=stage, key=key and PackedKeys([key])[0]))
