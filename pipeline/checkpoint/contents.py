"""This module tells whether a source's data has changed, without reading it at every start."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np

from pipeline.checkpoint.fingerprint.libraries import is_sampled, mapped_file
from pipeline.checkpoint.fingerprint.project import Project
from pipeline.checkpoint.fingerprint.walker import Policy, Walker
from pipeline.data import trees
from pipeline.data.exact import as_int64

_MSGPACK_INT64 = np.dtype([("tag", "u1"), ("value", ">i8")])
_KEPT_BYTES = 64
"""Items that pack to less are kept packed, and their checksums are worked out only for a position."""


class DataChange(NamedTuple):
    """How data differs from what a run began with. Unless it is `certain`, the data may be only a copy."""

    message: str
    certain: bool
    is_growth: bool = False
    """Whether there is only more data, which the source can go on to. A finished run then runs again."""


class Contents:
    """A fact that stands for a source's data, and is worked out only when needed, since that is costly.

    Its methods may block, and are thread-safe.
    """

    def prepare(self) -> None:
        """Begin, in the background, the work that `stored` needs. A run that will save itself calls it."""

    def stored(self) -> Any:
        """Return the msgpack values that a position or checkpoint stores. A later call may add detail."""
        raise NotImplementedError

    def change_since(self, stored: Any) -> DataChange | None:
        """Return how the data has changed since an earlier `stored()`, or `None` if it is the same."""
        raise NotImplementedError

    def signature(self) -> str:
        """A quick digest that differs whenever the data does. It may differ for a copy too."""
        raise NotImplementedError


class InMemory(Contents):
    """The contents of a list or of arrays. They are read only if the run is saved, or its position asked."""

    def __init__(self, data: Any) -> None:
        self.data = data

    @functools.cached_property
    def _digest(self) -> bytes:
        return Walker(Policy.ITEMS, Project([])).add(self.data).digest()

    @functools.cached_property
    def _times(self) -> list[float]:
        """The modification times of the mapped files that are too large for the digest to cover."""
        arrays = [] if type(self.data) is list else [leaf for _, leaf in trees.leaves(self.data)]
        return [os.path.getmtime(mapped_file(array) or "") // 1 for array in arrays if is_sampled(array)]

    def prepare(self) -> None:
        self.stored()

    def stored(self) -> list[Any]:
        return [self._digest, *self._times]

    def change_since(self, stored: Any) -> DataChange | None:
        if stored[0] != self._digest:
            return DataChange("it has other values, or another order", certain=True)
        if stored[1:] != self._times:
            return DataChange(
                "a large mapped file has another time, so it was copied or edited", certain=False
            )
        return None


class RunningChecksum:
    """The CRC-32 of a stream of items. It does not depend on how they are grouped."""

    def __init__(self) -> None:
        self._value = 0
        self._walker = Walker(Policy.ITEMS, Project([]))
        self._packer = msgpack.Packer(default=self._described, unicode_errors="surrogatepass")

    def add(self, items: list[Any]) -> Callable[[int], int]:
        """Add `items`. Returns a function from `n` to the checksum after the first `n` of them.

        Its answers do not change if a later stage edits the items.
        """
        body = memoryview(self._packed(items))
        before, self._value = self._value, zlib.crc32(body, self._value)
        after, total = self._value, len(items)
        if len(body) > _KEPT_BYTES * total:
            return _checksums(before, body, total).__getitem__
        return lambda count: after if count == total else _checksums(before, body, count)[-1]

    def _packed(self, items: list[Any]) -> Any:
        """The items in msgpack, end to end. An integer always takes nine bytes, which is quicker to make."""
        if (whole := as_int64(items)) is not None:
            packed = np.empty(len(items), _MSGPACK_INT64)
            packed["tag"], packed["value"] = 0xD3, whole
            return packed.tobytes()
        if len(items) == 1 or not any(hasattr(kind, "__index__") for kind in set(map(type, items))):
            # It fails for an item that contains itself, or is too deep.
            with contextlib.suppress(ValueError, RecursionError):
                list_header = 1 if len(items) < 16 else 3 if len(items) < 1 << 16 else 5
                return memoryview(self._packer.pack(items))[list_header:]
        if len(items) == 1:
            return self._packer.pack(self._described(items[0]))
        return b"".join(self._packed([item]) for item in items)

    def _described(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return [value.dtype.char, value.shape, zlib.crc32(np.ascontiguousarray(value).data)]
        if issubclass(type(value), np.number):
            return value.tobytes()
        return self._walker.add(value).digest()


def _checksums(before: int, body: memoryview, count: int) -> list[int]:
    """The checksum after none, one, ... and `count` of the items that are packed in `body`."""
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(body)
    checksums = [before]
    for _ in range(count):
        start = unpacker.tell()
        unpacker.skip()
        checksums.append(zlib.crc32(body[start : unpacker.tell()], checksums[-1]))
    return checksums
