"""The records that were set aside: counted once each, and listed in `rejected.jsonl`."""

from __future__ import annotations

import collections
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from pipeline.errors import CheckpointError, StageError
from pipeline.storage.atomic import sync

FORMAT = 1
_LOGGED = 3
logger = logging.getLogger("pipeline")


class Ledger:
    """Keeps a short digest of each record set aside, by stage, so that epochs and resumes count it once."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._path: Path | None = None
        self._records: dict[str, set[str]] = collections.defaultdict(set)
        self._limited: set[str] = set()
        self._lock = threading.Lock()
        self._salt = b""

    def never_repeats(self) -> None:
        """The source is live: each run numbers its rows from 0, yet none is a record met before."""
        self._salt = os.urandom(8)

    def use_file(self, path: Path) -> None:
        """Append to `path` from now on, and count what earlier runs put there."""
        self._path = path
        if not path.exists():
            return
        with path.open("r+b") as file:
            whole = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # Cut by a crash; the record will be met again.
                    break
                whole += len(line)
                try:
                    entry = json.loads(line)
                    self._records[entry["stage"]].add(entry["id"])
                except (ValueError, KeyError, TypeError):
                    raise CheckpointError(f"{path} line {number} is not a rejected record") from None
            file.truncate(whole)

    def add(self, error: StageError, limit: int | str) -> bool:
        """Set the record aside, and say whether `limit` allowed it."""
        stage, key = error.stage or "", error.key
        identity = repr(key.record) if key is not None else error.message
        digest = hashlib.blake2b(
            identity.encode(errors="replace"), digest_size=8, salt=self._salt
        ).hexdigest()
        with self._lock:
            records = self._records[stage]
            if digest in records and limit != 0:
                return True
            if isinstance(limit, int):
                if len(records) >= limit:
                    return False
                self._limited.add(stage)
            records.add(digest)
            if self._path is not None:
                self._append(self._path, digest, error)
        logger.log(logging.WARNING if len(records) <= _LOGGED else logging.DEBUG, "set aside: %s", error)
        return True

    def _append(self, path: Path, digest: str, error: StageError) -> None:
        key = error.key
        place = key and {
            "source": key.source,
            "file": key.file and self._redact(key.file),
            "row": key.row,
            "line": key.line,
            "epoch": key.epoch,
            "child": key.child,
        }
        entry = {"format": FORMAT, "id": digest, "stage": error.stage, "key": place}
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**entry, "error": self._redact(error.message)}) + "\n")

    def sync(self) -> None:
        """Make the file durable, before a checkpoint moves past its records."""
        if self._path is not None and self._path.exists():
            sync(self._path)

    def count(self, stage: str) -> int:
        return len(self._records.get(stage, ()))

    def state(self) -> dict[str, list[str]]:
        """For a position: the records of stages with a limit, which keeps the list short."""
        with self._lock:
            return {stage: sorted(self._records[stage]) for stage in sorted(self._limited)}

    def restore(self, state: Mapping[str, list[str]]) -> None:
        for stage, digests in state.items():
            self._records[stage].update(digests)
            self._limited.add(stage)
