"""The checkpoint store: the layout of a run folder, and how checkpoints are added to it and found in it.

A run folder holds:

    lock                         held by the run that writes here
    checkpoints/000001/          appears whole or not at all; the highest number is the newest
        checkpoint.msgpack       the record: position, identity, sinks' states, checksums of the other files
        model/                   the weights, if the pipeline trains
    checkpoints/.000002/         being written or removed
    checkpoints/000003.damaged/  set aside by a resume
    summary.json                 how the last run ended
    events/                      the event log
    hosts/1/                     the logs of a host other than host 0

The statistics, the tracer and the lists of rejected records each keep files of their own beside these.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.checkpoint.record import Damaged, pack, unpack
from pipeline.errors import CheckpointError, PipelineWarning
from pipeline.storage import atomic, locks
from pipeline.storage.paths import local_path

_LOCK = "lock"
_CHECKPOINTS = "checkpoints"
_RECORD = "checkpoint.msgpack"
_WEIGHTS = "model"
logger = logging.getLogger("pipeline")


class Checkpoint(NamedTuple):
    """A checkpoint whose files are all as they were written."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> Checkpoint:
        """Reads every file, and raises `Damaged` if one is missing or has changed."""
        try:
            record = _read_record(folder)
            for name, expected in record["files"].items():
                if _checksum(folder / name) != expected:
                    raise Damaged(f"the checkpoint {folder} is corrupt: {name} is not as it was written")
        except (FileNotFoundError, NotADirectoryError) as error:
            raise Damaged(f"the checkpoint {folder} is torn: {error.filename} is missing") from None
        return cls(folder, record)

    @property
    def has_weights(self) -> bool:
        return self.record["model"] is not None

    @property
    def weights(self) -> tuple[Path, Any]:
        """The folder that the weights were saved into, and the description that saving them returned."""
        return self.folder / _WEIGHTS, self.record["model"]

    @property
    def weights_checksum(self) -> int:
        return zlib.crc32(repr(sorted(self.record["files"].items())).encode())

    @property
    def step(self) -> int:
        """The count of items out of the train stage, which is the one that has `steps`, whatever its name."""
        counts, identity = self.record["position"].get("#", {}), self.record["identity"]
        return next((count for name, count in counts.items() if f"{name}.steps.limit" in identity), 0)


class RunFolder:
    """A run's folder. Anyone may read it, but only a run that has it `locked` may change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.events = path / "events"
        self._checkpoints = path / _CHECKPOINTS
        self._summary = path / "summary.json"
        self._lock: locks.Lock | None = None

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> RunFolder:
        folder = local_path(path, "a run folder")
        if not folder.is_dir():
            raise CheckpointError(f"the run folder {folder} does not exist")
        return cls(folder)

    def of_host(self, index: int) -> RunFolder:
        """Return the folder for the logs of host `index`. For host 0, that is this folder itself."""
        return RunFolder(self.path / "hosts" / str(index)) if index else self

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder during the block, or until the process ends. Unfinished checkpoints are removed."""
        try:
            self._checkpoints.mkdir(parents=True, exist_ok=True)
            self._lock = locks.Lock(self.path / _LOCK)
        except OSError as error:
            raise CheckpointError(f"the run folder {self.path} cannot be used: {error}") from None
        except locks.Busy:
            raise CheckpointError(
                f"the run folder {self.path} is in use by another run (process {self.owner() or '?'})"
            ) from None
        with contextlib.closing(self._lock):
            if not self._lock.enforced:
                logger.warning(
                    "%s cannot be locked, so a run on another machine could take it over", self.path
                )
            atomic.remove_unfinished_folders(self._checkpoints)
            yield

    def owner(self) -> int | None:
        """The process that holds, or last held, the lock."""
        return locks.owner(self.path / _LOCK)

    def checkpoint_folders(self) -> list[Path]:
        """Return the checkpoints' folders, oldest first, whether they are intact or not."""
        found = self._checkpoints.iterdir() if self._checkpoints.is_dir() else ()
        return sorted((path for path in found if path.name.isdigit()), key=lambda path: int(path.name))

    def checkpoint_named(self, name: str, record: dict[str, Any]) -> Checkpoint:
        """The checkpoint that another host has found and checked."""
        return Checkpoint(self._checkpoints / name, record)

    def newest_record(self) -> dict[str, Any] | None:
        """The newest record that can be read. It is quick, since no other file is checked."""
        for folder in reversed(self.checkpoint_folders()):
            with contextlib.suppress(CheckpointError, OSError):
                return _read_record(folder)
        return None

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint, with a warning for each damaged one. It changes nothing."""
        return next(_intact(self.checkpoint_folders(), _warn_of_damage), None)

    def newest_weights(self) -> Checkpoint:
        """The newest intact checkpoint of a trained model. `path` may also be one checkpoint's folder."""
        folders = [self.path] if (self.path / _RECORD).exists() else self.checkpoint_folders()
        for checkpoint in _intact(folders, _warn_of_damage):
            if checkpoint.has_weights:
                unfinished = "" if checkpoint.record["finished"] else ", saved when that run had not finished"
                logger.info("restoring step %d from %s%s", checkpoint.step, checkpoint.folder, unfinished)
                return checkpoint
        raise CheckpointError(f"{self.path} holds no checkpoint of a trained model")

    def recover(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, and rename any newer, damaged ones to `N.damaged`."""
        folders = self.checkpoint_folders()
        damaged: dict[Path, Damaged] = {}
        checkpoint = next(_intact(folders, damaged.__setitem__), None)
        # Older checkpoints have been removed, so starting over would silently lose the work that they held.
        if damaged and checkpoint is None and int(folders[0].name) > 1:
            raise CheckpointError(f"no checkpoint in {self._checkpoints} is intact: {damaged[folders[-1]]}")
        instead = f"checkpoint {checkpoint.folder.name}" if checkpoint else "the start"
        for folder, fault in damaged.items():
            warnings.warn(f"{fault}; going back to {instead}", PipelineWarning, stacklevel=1)
            atomic.remove_folder(folder.with_suffix(".damaged"))
            atomic.move(folder, folder.with_suffix(".damaged"))
        return checkpoint

    def save(self, record: Mapping[str, Any], save_weights: Callable[[Path], Any] | None, keep: int) -> None:
        """Add a checkpoint, then remove all but the newest `keep`. A failure leaves the others intact."""
        if self._lock is not None and self._lock.lost():
            raise CheckpointError(f"another run has taken over the run folder {self.path}")
        earlier = self.checkpoint_folders()
        number = int(earlier[-1].name) + 1 if earlier else 1
        try:
            with atomic.new_folder(self._checkpoints / f"{number:06d}") as draft:
                description = save_weights and save_weights(draft / _WEIGHTS)
                files = (path for path in draft.rglob("*") if path.is_file())
                checksums = {path.relative_to(draft).as_posix(): _checksum(path) for path in files}
                (draft / _RECORD).write_bytes(pack({**record, "model": description, "files": checksums}))
        except Exception as error:
            raise CheckpointError(
                f"a checkpoint could not be saved in {self._checkpoints}: {error}"
            ) from error
        for old in earlier[: max(0, len(earlier) + 1 - keep)]:
            atomic.remove_folder(old)

    def read_summary(self) -> dict[str, Any] | None:
        """How the last run here ended, or `None` if it was killed or is still going."""
        try:
            summary: dict[str, Any] = json.loads(self._summary.read_bytes())
        except (OSError, ValueError):
            return None
        return summary

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        metrics = {tag: value if math.isfinite(value) else None for tag, value in summary["metrics"].items()}
        with atomic.replacing(self._summary, durable=True) as file:
            file.write(json.dumps({**summary, "metrics": metrics}, indent=2).encode() + b"\n")

    def remove_summary(self) -> None:
        self._summary.unlink(missing_ok=True)


def is_run_folder(files: Collection[str], folders: Collection[str]) -> bool:
    """Whether a folder with these entries is a run's."""
    return _LOCK in files and _CHECKPOINTS in folders


def _intact(folders: list[Path], on_damaged: Callable[[Path, Damaged], None]) -> Iterator[Checkpoint]:
    """The intact checkpoints among `folders`, newest first."""
    for folder in reversed(folders):
        try:
            yield Checkpoint.load(folder)
        except Damaged as fault:
            on_damaged(folder, fault)


def _warn_of_damage(folder: Path, fault: Damaged) -> None:
    warnings.warn(f"{fault}; trying the one before", PipelineWarning, stacklevel=1)


def _read_record(folder: Path) -> dict[str, Any]:
    return unpack((folder / _RECORD).read_bytes(), f"the checkpoint {folder}")


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value
