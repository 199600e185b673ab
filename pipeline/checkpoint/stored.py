"""The stored form of positions and checkpoints."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np

from pipeline.errors import CheckpointError

FORMAT = 2


class Damaged(CheckpointError):
    """Stored bytes that are not what was written."""


class Saved(NamedTuple):
    """An intact checkpoint."""

    folder: Path
    record: dict[str, Any]


def pack(record: Mapping[str, Any]) -> bytes:
    """Two msgpack values: the record with its format, then the CRC-32 of the record's bytes as a uint32."""
    body: bytes = msgpack.packb({"format": FORMAT, **record}, default=plain, unicode_errors="surrogateescape")
    return body + _trailer(body)


def unpack(data: bytes, what: str) -> dict[str, Any]:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise CheckpointError(f"{what} must be the bytes that run.position() gave, not {type(data).__name__}")
    body = bytes(data[:-5])
    if not body or bytes(data[-5:]) != _trailer(body):
        raise Damaged(f"{what} is cut short, corrupt or not pipectl's: its checksum does not match")
    record: dict[str, Any] = msgpack.unpackb(body, strict_map_key=False, unicode_errors="surrogateescape")
    if record["format"] > FORMAT:
        raise CheckpointError(
            f"{what} has format {record['format']}, from a later pipectl; this one reads {FORMAT}"
        )
    return record


def numbered(checkpoints: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first."""
    found = [path for path in checkpoints.iterdir() if path.name.isdigit()] if checkpoints.is_dir() else []
    return sorted(found, key=lambda path: int(path.name))


def started_with(run_dir: Path | None, position: bytes | None) -> int | None:
    """The order version of the run that is being resumed, or `None` for a new one.

    Sources need it as they open, which is before a checkpoint can be checked and restored.
    """
    for folder in reversed(numbered(run_dir / "checkpoints")) if run_dir else ():
        with contextlib.suppress(CheckpointError, OSError):
            return int(unpack((folder / "checkpoint.msgpack").read_bytes(), "it").get("started_with", 1))
    return None if position is None else int(unpack(position, "the position").get("started_with", 1))


def load_checkpoint(folder: Path) -> Saved:
    """Raises `Damaged` unless every file of the checkpoint is as it was written."""
    try:
        record = unpack((folder / "checkpoint.msgpack").read_bytes(), f"the checkpoint {folder}")
        for name, expected in record["files"].items():
            if _checksum(folder / name) != expected:
                raise Damaged(f"the checkpoint {folder} is corrupt: {name} is not as it was written")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged(f"the checkpoint {folder} is torn: {error.filename} is missing") from None
    return Saved(folder, record)


def checksums(folder: Path) -> dict[str, int]:
    return {
        path.relative_to(folder).as_posix(): _checksum(path) for path in folder.rglob("*") if path.is_file()
    }


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def _trailer(body: bytes) -> bytes:
    return b"\xce" + zlib.crc32(body).to_bytes(4, "big")


def plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise CheckpointError(f"a stage's state holds a {type(value).__name__}, which a position cannot store")
