"""A run's folder: its lock, its summary, and its checkpoints, each of which appears whole or not at all."""

from __future__ import annotations

import json
import logging
import math
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.checkpoint.stored import Damaged, Saved, checksums, load_checkpoint, numbered, pack
from pipeline.definition.effects import StateSnapshot
from pipeline.errors import CheckpointError, PipelineWarning
from pipeline.storage.atomic import commit, replacing
from pipeline.storage.locks import Busy, Lock, owner

logger = logging.getLogger("pipeline")


class RunFolder:
    """Holds the folder's lock from its making until `close`. The system drops the lock if the process
    dies. Of several hosts, only the one that writes takes the `lock`.
    """

    def __init__(self, path: Path, *, lock: bool = True) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.summary = path / "summary.json"
        self._lock: Lock | None = None
        if not lock:
            return
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(path / "lock")
        except OSError as error:
            raise CheckpointError(f"the run folder {path} cannot be used: {error}") from None
        except Busy:
            raise CheckpointError(
                f"the run folder {path} is in use by another run (process {self.owner() or '?'})"
            ) from None
        if not self._lock.enforced:
            logger.warning("%s cannot be locked, so a run on another machine could take it over", path)
        for leftover in self.checkpoints.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def owner(self) -> int | None:
        """The process that has, or last had, the folder."""
        return owner(self.path / "lock")

    def latest(self) -> Saved | None:
        """The newest checkpoint that is intact. Damaged ones are renamed to `N.damaged`, with a warning."""
        folders, faults, saved = numbered(self.checkpoints), [], None
        for folder in reversed(folders):
            try:
                saved = load_checkpoint(folder)
                break
            except Damaged as fault:
                faults.append((folder, fault))
        if faults and saved is None and int(folders[0].name) > 1:
            raise CheckpointError(f"no checkpoint in {self.checkpoints} is intact: {faults[0][1]}")
        for folder, reason in faults:
            instead = f"checkpoint {saved.folder.name}" if saved else "the start"
            warnings.warn(f"{reason}; going back to {instead}", PipelineWarning, stacklevel=1)
            shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
            folder.rename(folder.with_suffix(".damaged"))
        return saved

    def save(self, record: Mapping[str, Any], snapshot: StateSnapshot | None, keep: int) -> None:
        """Add a checkpoint, then remove all but the newest `keep`. A failure leaves the others intact."""
        if self._lock is not None and self._lock.lost():
            raise CheckpointError(f"another run has taken over the run folder {self.path}")
        earlier = numbered(self.checkpoints)
        name = f"{int(earlier[-1].name) + 1 if earlier else 1:06d}"
        staged = self.checkpoints / f".{name}"
        try:
            staged.mkdir()
            model = snapshot and snapshot.save(staged / "model")
            (staged / "checkpoint.msgpack").write_bytes(
                pack({**record, "model": model, "files": checksums(staged)})
            )
            commit(staged, self.checkpoints / name)
        except Exception as error:
            shutil.rmtree(staged, ignore_errors=True)
            raise CheckpointError(
                f"a checkpoint could not be saved in {self.checkpoints}: {error}"
            ) from error
        for old in earlier[: max(0, len(earlier) + 1 - keep)]:
            # Renamed first, so that a crash cannot leave half of one under its number.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}")), ignore_errors=True)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        metrics = {tag: value if math.isfinite(value) else None for tag, value in summary["metrics"].items()}
        with replacing(self.summary, durable=True) as file:
            file.write(json.dumps({**summary, "metrics": metrics}, indent=2).encode() + b"\n")
