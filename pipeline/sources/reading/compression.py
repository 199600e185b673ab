"""Recognising compressed bytes by their content, and decompressing them."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Callable
from typing import Any

from pipeline.errors import DataError

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def codec_of(head: bytes, name: str) -> str | None:
    """The compression of the file `name`, whose first few hundred bytes are `head`."""
    if head.startswith(b"\x1f\x8b\x08"):
        # A record's length can look like gzip's magic, but what follows it does not inflate.
        with contextlib.suppress(zlib.error):
            if not name.lower().endswith(("gz", ".gzip")):
                zlib.decompressobj(31).decompress(head)
            return "gzip"
    if head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return "zstd"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    return "xz" if head.startswith(b"\xfd7zXZ\0") else None


def decompressor(codec: str, stored: io.RawIOBase) -> Callable[[int], bytes]:
    """A function that reads on in the content of `stored`, and raises only `DataError`."""
    inflate: Callable[[int], bytes]
    if codec == "zstd":
        import pyarrow

        inflate = pyarrow.CompressedInputStream(stored, "zstd").read
    else:
        import bz2
        import gzip
        import lzma

        opener: Any = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}[codec]
        inflate = opener(stored).read1

    def read(size: int) -> bytes:
        try:
            return inflate(min(size, 1 << 16))
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"the file's {codec} data is cut short or damaged: {error}") from error

    return read
