"""A position or a checkpoint's record is stored as msgpack, with a format number and a checksum."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from pipeline.errors import CheckpointError

FORMAT = 2


class Damaged(CheckpointError):
    """Stored bytes that are not what was written."""


def pack(record: Mapping[str, Any]) -> bytes:
    """Encode two msgpack values: the record with its format, then its bytes' CRC-32 as a uint32."""
    body = encode({"format": FORMAT, **record})
    return body + _trailer(body)


def unpack(data: bytes, what: str) -> dict[str, Any]:
    """Decode the bytes that `pack` returned.

    Raises `Damaged` or `CheckpointError`, whose message refers to the data as `what`.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise CheckpointError(f"{what} must be the bytes that run.position() gave, not {type(data).__name__}")
    body = bytes(data[:-5])
    if not body or bytes(data[-5:]) != _trailer(body):
        raise Damaged(f"{what} is cut short, corrupt or not pipectl's: its checksum does not match")
    record: dict[str, Any] = decode(body)
    if record["format"] > FORMAT:
        raise CheckpointError(
            f"{what} has format {record['format']}, from a later pipectl; this one reads {FORMAT}"
        )
    return record


def encode(value: Any) -> bytes:
    """Encode `value` as msgpack. NumPy values become Python's, and file names need not be valid UTF-8."""
    body: bytes = msgpack.packb(value, default=_from_numpy, unicode_errors="surrogateescape")
    return body


def decode(body: bytes) -> Any:
    return msgpack.unpackb(body, strict_map_key=False, unicode_errors="surrogateescape")


def _trailer(body: bytes) -> bytes:
    return b"\xce" + zlib.crc32(body).to_bytes(4, "big")


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise CheckpointError(f"a stage's state holds a {type(value).__name__}, which a position cannot store")
