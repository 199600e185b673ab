"""Handing files to Arrow's readers, and telling a damaged file from a lack of memory."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.errors import DataError
from pipeline.sources.reading.retries import retrying
from pipeline.sources.reading.streams import DataFile

BLOCK_BYTES = 64 << 20
"""The most that a piece may take once it is decoded, unless it is one row."""

_STEP = 1 << 18
# Arrow reports some failures to allocate as errors of the file.
_NO_MEMORY = re.compile(
    r"bad_alloc|alloc of size|allocation error|cannot allocate|out of memory|launch worker", re.IGNORECASE
)


class DamagedArrowFile(DataError):
    """Arrow cannot decode what a file holds."""


@contextlib.contextmanager
def decoding(prefix: str = "") -> Iterator[None]:
    """Raise Arrow's errors as `DamagedArrowFile`, after `prefix`, unless they are for lack of memory."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        cause = f"{str(error).strip():.500}"
        if _NO_MEMORY.search(cause):
            raise MemoryError(cause) from error
        raise DamagedArrowFile(prefix + cause) from error


def open_seekable(file: DataFile) -> Any:
    """A file's content, which can be read at any place. Close it when done."""
    with file.open() as stream:
        if not stream.plain:
            buffer = pa.BufferOutputStream()
            while data := stream.read1(_STEP):
                buffer.write(data)
            return pa.BufferReader(buffer.getvalue())
    if file.filesystem is None:
        return retrying(lambda: pa.OSFile(file.path), file.retries)
    return file.open_stored()
