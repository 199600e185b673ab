"""The rows of a file that is not complete yet."""

from __future__ import annotations

import dataclasses
import zlib
from typing import IO


@dataclasses.dataclass
class Extent:
    """How much a spool holds.

    `size` is what counts towards `part_bytes`, `length` the bytes on disk, and `digest` a checksum that
    depends on the rows but not on how they were grouped.
    """

    rows: int = 0
    size: int = 0
    length: int = 0
    digest: int = 0


@dataclasses.dataclass
class Spool:
    """A file that only grows, so that cutting it gives any of its earlier states."""

    file: IO[bytes]
    extent: Extent = dataclasses.field(default_factory=Extent)

    def add(self, blob: bytes, rows: int = 0, size: int = 0, witness: bytes | None = None) -> None:
        """Append `blob`. `witness` stands in for it in the digest, if its bytes depend on the grouping."""
        self.file.write(blob)
        extent = self.extent
        extent.rows += rows
        extent.size += size
        extent.length += len(blob)
        extent.digest = zlib.crc32(blob if witness is None else witness, extent.digest)
