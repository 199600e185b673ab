"""The list of the files that an incremental source has met, and how it is stored in a run folder.

A list is written once, as `files/RANDOM`, by the run that finds new files. Checkpoints hold only its name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.checkpoint.record import pack, unpack
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.definition.context import OwnedFolder
from pipeline.errors import CheckpointError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.versions import kept_by_a_move
from pipeline.storage.paths import Location

FACT = "#increments"
"""The fact of a source's identity that names its list."""

_FOLDER = "files"
_BLOCK_BYTES = 4 << 20


class KnownFile(NamedTuple):
    """A file as it was when it was found. `part` is its number in keys, and `digest` that of its bytes."""

    part: int
    size: int | None
    version: bytes | str | None
    digest: bytes | None = None

    @classmethod
    def of(cls, part: int, file: DataFile, digest: bytes | None = None) -> KnownFile:
        return cls(part, file.size, file.version if isinstance(file.version, bytes | str) else None, digest)

    def change_in(self, file: DataFile, check: Callable[[], None]) -> str | None:
        """How `file` differs from this one. It is read only if it has the same size and another version."""
        if file.size != self.size and None not in (file.size, self.size):
            return f"has changed from {self.size:,} to {file.size:,} bytes"
        if self.version is None or file.version == self.version:
            return None
        if self.digest is not None:
            return None if digest_of(file, check) == self.digest else "has changed"
        moved = isinstance(file.version, bytes | str) and kept_by_a_move(file.version)
        return None if moved == kept_by_a_move(self.version) else "has been written again or copied"


def digest_of(file: DataFile, check: Callable[[], None]) -> bytes:
    digest = hashlib.sha256()
    with file.open_stored() as stored:
        while block := stored.read(min(_BLOCK_BYTES, file.size or _BLOCK_BYTES)):
            check()
            digest.update(block)
    return digest.digest()[:12]


class Increment(NamedTuple):
    """The files that one run found to be new, by their `parts`. They are read as a data set of their own.

    `findings` are its reader's, and `start` is the reader's state to start from.
    """

    number: int
    parts: list[int]
    findings: Any = None
    start: Any = None


@dataclasses.dataclass
class FileHistory:
    """All the `files` that a source has met, by their paths below a folder whose digest is `root`.

    A file has been read unless it is in one of the `increments` that the position has not passed. `findings`
    are those of the newest increment, and the next one gets `next_number`.
    """

    root: bytes = b""
    files: dict[str, KnownFile] = dataclasses.field(default_factory=dict)
    increments: list[Increment] = dataclasses.field(default_factory=list)
    next_number: int = 0
    findings: Any = None

    @classmethod
    def load(cls, run_dir: Location, name: str) -> FileHistory:
        path = run_dir / _FOLDER / os.path.basename(name)
        try:
            stored = unpack(path.read_bytes(), f"the list of files {path}")
        except OSError as error:
            raise CheckpointError(
                f"{path} cannot be read, so there is no telling which files are new: {error}"
            ) from None
        files = {name: KnownFile(*known) for name, known in stored["files"].items()}
        increments = [Increment(*each) for each in stored["increments"]]
        return cls(stored["root"], files, increments, stored["next_number"], stored["findings"])

    def save(self, run_dir: Location) -> str:
        """Store this list under a name that no other attempt uses, and return that name."""
        name = os.urandom(8).hex()
        try:
            (run_dir / _FOLDER / name).put(pack(vars(self)), durable=True)
        except OSError as error:
            raise CheckpointError(f"the list of files cannot be saved in {run_dir}: {error}") from None
        return name

    def add(self, parts: list[int], findings: Any = None, start: Any = None) -> None:
        self.increments.append(Increment(self.next_number, parts, findings, start))
        self.next_number += 1


def list_named_in(record: Mapping[str, Any], source: str) -> str | None:
    """The name of the list that goes with a checkpoint's `record`, if its `source` is incremental."""
    name = record["identity"].get(f"{source}.{FACT}")
    return name if isinstance(name, str) else None


def remove_unused_lists(folder: OwnedFolder, source: str) -> None:
    """Remove the lists that no checkpoint names. If a checkpoint cannot be read, all stay."""
    lists = folder.path / _FOLDER
    with contextlib.suppress(OSError, CheckpointError):
        unused = set(lists.names())
        for checkpoint in RunFolder(folder.path).checkpoint_folders():
            unused -= {list_named_in(Checkpoint.load(checkpoint, lambda _: None).record, source)}
        folder.check_owner()
        for name in unused:
            (lists / name).unlink(missing_ok=True)
