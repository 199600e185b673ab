"""Keeps copies of the records of a source that cannot be read again, in case a stage sets one aside.

A block's copies are held by its keys and its marks, so they go once no stage has any of its items. A shuffle
buffer holds keys for much longer than it holds items, so the oldest copies also go once there are too many.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.copies import copy_item
from pipeline.data.keys import Index, Key, Keys
from pipeline.formats.msgpack_records import record_packer

KEPT_BYTES = 1 << 30


class _Copies:
    def __init__(self, chunk: Chunk) -> None:
        self.items = [copy_item(item) for item in chunk.rows()]
        self.nbytes = chunk.nbytes
        self._keys = chunk.keys

    @functools.cached_property
    def places(self) -> dict[tuple[Any, ...], int]:
        return {key.record: i for i, key in enumerate(self._keys)}


class _HoldingKeys(Keys):
    """`keys` that keep `copies` alive in this process."""

    __slots__ = ("_copies", "_keys")

    def __init__(self, keys: Keys, copies: _Copies | None) -> None:
        self._keys = keys
        self._copies = copies

    def __reduce__(self) -> Any:
        return _HoldingKeys, (self._keys, None)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, i: int) -> Key:
        return self._keys[i]

    def take(self, index: Index) -> Keys:
        return _HoldingKeys(self._keys.take(index), self._copies)

    def compact(self) -> Keys:
        return _HoldingKeys(self._keys.compact(), self._copies)

    def hashes(self) -> np.ndarray[Any, Any]:
        return self._keys.hashes()


class KeptRecords:
    """The copies of one source's records that are on their way through the stages. Any thread may use it.

    `live` says that no later run reads these records again.
    """

    def __init__(self, live: bool) -> None:
        self.live = live
        self._blocks = weakref.WeakValueDictionary[int, _Copies]()
        self._numbers = itertools.count()
        self._added_bytes = 0
        self._lock = threading.Lock()

    def keeping(self, read: Callable[[], Generator[Chunk]]) -> Generator[Chunk]:
        """Yield the chunks of `read`, and keep their records."""
        with contextlib.closing(read()) as chunks:
            for chunk in chunks:
                copies = _Copies(chunk)
                with self._lock:
                    self._add(copies)
                marks = functools.partial(_position, chunk.marks, copies)
                yield Chunk(chunk.data, _HoldingKeys(chunk.keys, copies), marks)

    def _add(self, copies: _Copies) -> None:
        self._blocks[next(self._numbers)] = copies
        self._added_bytes += copies.nbytes
        if self._added_bytes > KEPT_BYTES // 16:
            self._added_bytes = newer = 0
            for number, block in reversed(list(self._blocks.items())):
                if newer > KEPT_BYTES:
                    del self._blocks[number]
                    block.items = []
                newer += block.nbytes

    def encoded(self, key: Key) -> str | None:
        """The source's record behind `key` as msgpack in base64, or `None` if that cannot be had."""
        from pipeline.sinks.rows import REFUSALS, simpler

        with self._lock:
            blocks = [(copies, copies.items) for copies in self._blocks.values()]
        for copies, items in blocks:
            if (place := copies.places.get((key.source, key.part, key.row))) is not None:
                with contextlib.suppress(*REFUSALS):
                    return base64.b64encode(record_packer(simpler)(items[place])).decode()
        return None


def _position(marks: Marks, held: _Copies, i: int) -> Position:
    return marks(i)
