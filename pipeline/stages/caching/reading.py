"""Reads the records of a disk cache, and puts their large arrays straight into items or batches.

The file is read with system calls and not through a memory map. That is as fast for large arrays, adds
nothing to the process's resident memory, and gives an error, not SIGBUS, if the file has been cut short.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pipeline.data import buffers
from pipeline.data.columns import Columns, Data
from pipeline.data.exact import Array
from pipeline.data.keys import Index, Keys, as_array
from pipeline.data.unread import Unread, Unreadable
from pipeline.errors import DataError
from pipeline.formats.msgpack_records import unpack_record
from pipeline.stages.caching.records import (
    CHECKSUM,
    INDEX_ENTRY,
    Record,
    bytes_of,
    checksum,
    checksums_of,
    columns_of,
    items_of,
    keys_of,
    put_arrays,
    slots_of,
)
from runners.cores import cores

FETCH_BYTES = 4 << 20
_SPAN_BYTES = 24
_HELD_INDEX_BYTES = 32 << 20
_PROBE_STEP = 8
_MOST_SLOTS = 1000
"""One system call fills at most 1,024 buffers."""

_Span = list[int]
"""A record's start, the end of its arrays, and its end."""


class CacheFileReader:
    """Reads the open cache file `file`, which is or was at `path`. Its index is at the bytes `index`."""

    def __init__(self, file: int, path: str, index: range) -> None:
        self._file, self._path, self._index = file, path, index
        self._helper = ThreadPoolExecutor(1, "pipectl cache reader") if cores() > 1 else None

    def close(self) -> None:
        """End the thread that helps with large batches. The file stays open."""
        if self._helper is not None:
            self._helper.shutdown()

    def fetch(self, index: Index, batch_rows: int | None, delegated: bool) -> tuple[Data, Keys]:
        """Read the records in `index`, but stop before a damaged one, or once they exceed `FETCH_BYTES`.

        If the items go straight into batches of `batch_rows`, only whole batches are left unread. A field of
        large arrays is then read into one buffer, which `batch` takes without a copy. If `delegated`, items
        that have large arrays are left for `load` to read.
        """
        numbers = as_array(index).astype(np.int64, copy=False)
        spans = self._spans(numbers, batch_rows or 1)
        packed = self._packed(spans[:1])
        if has_arrays := any(start < middle for start, middle, _ in spans):
            self._read_ahead(spans)
        if has_arrays and batch_rows and packed and (stacked := self._stacked(spans, packed[0])):
            return stacked
        packed += self._packed(spans[1:]) if packed else []
        records = [*map(unpack_record, packed)]
        if has_arrays and delegated and records:
            file = _SharedFile(os.getpid(), self._file, self._path)
            stored = zip(numbers[: len(packed)].tolist(), spans, packed, strict=False)
            return _UnreadItems(file, [*stored]), keys_of(records)
        if has_arrays and (damaged := _add_arrays(self._file, records, spans)):
            del records[damaged[0] :]
        if not records:
            raise _damaged(numbers[0], self._path)
        # The reader asks for whole batches only of columns.
        return columns_of(records, {}) if has_arrays and batch_rows else items_of(records), keys_of(records)

    def _spans(self, numbers: Array, step: int) -> list[_Span]:
        """Find the first of the records, as many as fit `FETCH_BYTES`, leaving a multiple of `step`."""
        if self._held_index is not None:
            spans = self._held_index[2 * numbers[:, None] + np.arange(3)]
        else:
            offsets = (self._index.start + numbers * INDEX_ENTRY.size).tolist()
            entries = [os.pread(self._file, _SPAN_BYTES, at).ljust(_SPAN_BYTES, b"\0") for at in offsets]
            spans = np.frombuffer(b"".join(entries), "<u8").reshape(-1, 3)
        start, middle, stop = spans.T
        sound = (start <= middle) & (middle < stop) & (stop <= self._index.start)
        count = len(spans) if sound.all() else int(sound.argmin())
        full = int((stop - start)[:count].cumsum().searchsorted(FETCH_BYTES, "right")) + 1
        return spans[: min(count, full + (len(spans) - full) % step)].tolist()  # type: ignore[no-any-return]

    @functools.cached_property
    def _held_index(self) -> Array | None:
        """The whole index, unless it is large. A damaged one is padded with entries that cannot be right."""
        size = len(self._index)
        if size > _HELD_INDEX_BYTES:
            return None
        return np.frombuffer(os.pread(self._file, size, self._index.start).ljust(size, b"\0"), "<u8")

    def _packed(self, spans: Sequence[_Span]) -> list[bytes]:
        """The msgpack of each record, up to the first that is damaged."""
        found = []
        for _, middle, stop in spans:
            if not (packed := _checked(os.pread(self._file, stop - middle, middle))):
                break
            found.append(packed)
        return found

    def _read_ahead(self, spans: Sequence[_Span]) -> None:
        """Have the disk read all the records at once, unless a sample of them is in the system's memory."""
        if not hasattr(os, "RWF_NOWAIT"):
            return
        with contextlib.suppress(OSError):
            for start, middle, _ in spans[::_PROBE_STEP]:
                os.preadv(self._file, [bytearray(1)], (start + middle) // 2, os.RWF_NOWAIT)
            return
        for start, _, stop in spans:
            os.posix_fadvise(self._file, start, stop - start, os.POSIX_FADV_WILLNEED)

    def _stacked(self, spans: Sequence[_Span], first: bytes) -> tuple[Columns, Keys] | None:
        """Read the records with one buffer for each slot of the first, whose msgpack is `first`.

        Returns `None` if one of them has other slots, or is damaged.
        """
        slots = slots_of(unpack_record(first))
        sizes = {middle - start for start, middle, _ in spans}
        if len(sizes) > 1 or len(slots) > _MOST_SLOTS:
            return None
        columns = [buffers.empty((len(spans), *slot.shape), slot.dtype) for slot in slots]
        rows = zip(*[bytes_of(column).reshape(len(spans), -1) for column in columns], strict=True)
        # Two threads take from this iterator, which is safe because that of a list runs no Python code.
        jobs = iter([*zip(itertools.count(), spans, rows)])
        records: list[Any] = [None] * len(spans)

        def read() -> None:
            for place, (start, middle, stop), targets in jobs:
                rest = bytearray(stop - middle)
                size = os.preadv(self._file, [*targets, rest], start)
                if size == stop - start and (packed := _checked(bytes(rest))):
                    record = unpack_record(packed)
                    if slots_of(record) == slots and checksums_of(record) == [*map(checksum, targets)]:
                        records[place] = record

        if len(spans) * sizes.pop() >= FETCH_BYTES:
            self._in_two_threads(read)
        else:
            read()
        if not all(records):
            return None
        return columns_of(records, dict(zip(slots, columns, strict=True))), keys_of(records)

    def _in_two_threads(self, read: Callable[[], None]) -> None:
        """Call `read` here and in a second thread, so that one copies an array while the other checks one."""
        theirs = None
        # Once the main thread has ended, an executor takes no work.
        with contextlib.suppress(RuntimeError):
            theirs = None if self._helper is None else self._helper.submit(read)
        read()
        if theirs is not None:
            theirs.result()


def _checked(stored: bytes) -> bytes:
    """The msgpack that follows its checksum in `stored`, or no bytes if that is damaged."""
    packed = stored[CHECKSUM.size :]
    return packed if packed and CHECKSUM.unpack_from(stored)[0] == checksum(packed) else b""


def _add_arrays(file: int, records: Sequence[Record], spans: Sequence[_Span]) -> list[int]:
    """Read each large array into memory of its own. Returns the places of the records that were damaged."""
    damaged = []
    for place, record in enumerate(records):
        offset = spans[place][0]
        for slot, expected in zip(slots_of(record), checksums_of(record), strict=True):
            target = bytes_of(array := np.empty(slot.shape, slot.dtype))
            if os.preadv(file, [target.data], offset) != len(target) or checksum(target) != expected:
                damaged.append(place)
            put_arrays([record], slot, [array])
            offset += len(target)
    return damaged


def _damaged(number: int, path: str) -> DataError:
    return DataError(f"record {number} of {path} is damaged; delete the file to have it rebuilt")


@dataclasses.dataclass(frozen=True)
class _SharedFile:
    """A file that `process` has open, as `descriptor`."""

    process: int
    descriptor: int
    path: str

    def open(self) -> int:
        """Open it in any process. Another run may have replaced the file at `path`, so that is tried last."""
        try:
            return os.open(f"/proc/{self.process}/fd/{self.descriptor}", os.O_RDONLY)
        except OSError:
            return os.open(self.path, os.O_RDONLY)


class _UnreadItems(Unread):
    """Items whose large arrays a worker will read. `stored` has each one's number, span and msgpack."""

    __slots__ = ("file", "stored")

    def __init__(self, file: _SharedFile, stored: list[tuple[int, _Span, bytes]]) -> None:
        super().__init__(None, len(stored))
        self.file, self.stored = file, stored

    def __reduce__(self) -> Any:
        return _UnreadItems, (self.file, self.stored)

    @property
    def nbytes(self) -> int:
        return sum([stop - start for _, (start, _, stop), _ in self.stored])

    def take(self, index: Index) -> _UnreadItems:
        return _UnreadItems(self.file, [self.stored[i] for i in as_array(index).tolist()])


def load(unread: _UnreadItems) -> list[Any]:
    """The `Loader` for what a delegated `fetch` gives."""
    if not len(unread):
        return []
    numbers, spans, packed = zip(*unread.stored, strict=True)
    records = [*map(unpack_record, packed)]
    file = unread.file.open()
    try:
        damaged = _add_arrays(file, records, spans)
    finally:
        os.close(file)
    items = items_of(records)
    for place in damaged:
        items[place] = Unreadable(_damaged(numbers[place], unread.file.path))
    return items
