"""Decodes a few rows from the middle of a Parquet row group.

Arrow can only read a row group from its start. So this module finds the pages that hold the rows, from their
headers, and gives them to Arrow as if they were the row group's first pages.
"""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DICTIONARY_ENCODINGS = (2, 8)
_HEADER_BYTES = (256, 1 << 16)


class Unreachable(Exception):
    """The pages are not laid out as expected. Reading the row group from its top says what is wrong."""


class Pages:
    """An index of one column's pages in a row group. It reads their headers only as far as needed."""

    def __init__(self, chunk: Any) -> None:
        self.start: int = chunk.data_page_offset
        if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < self.start:
            self.start = chunk.dictionary_page_offset
        self._end = self.start + chunk.total_compressed_size
        self._rows = [0]
        self._offsets = [self.start]
        self._coded: list[bool] = []

    def first_row(self, file: Any, row: int) -> int:
        """The first row of the page that holds `row`."""
        while self._rows[-1] <= row:
            self._find_next(file)
        return self._rows[bisect.bisect_right(self._rows, row) - 1]

    def holding(self, file: Any, rows: range) -> bytes:
        """Read the stored pages that hold `rows`, preceded by the dictionary page if they use it."""
        while self._rows[-1] < rows.stop:
            self._find_next(file)
        first = bisect.bisect_right(self._rows, rows.start) - 1
        stop = bisect.bisect_left(self._rows, rows.stop)
        data: bytes = file.read_at(self._offsets[stop] - self._offsets[first], self._offsets[first])
        if any(self._coded[first:stop]):
            data = file.read_at(self._offsets[0] - self.start, self.start) + data
        return data

    def _find_next(self, file: Any) -> None:
        at = self._offsets[-1]
        try:
            header, length = _header(file, at)
            kind, after = header[1], at + length + header[3]
            if not at + length <= after <= self._end:
                raise Unreachable
            if kind == _DICTIONARY and at == self.start:
                self._offsets[0] = after
                return
            details = header[{_DATA: 5, _DATA_V2: 8}[kind]]
            count, encoding = range(details[1]), details[2 if kind == _DATA else 4]
        except (KeyError, TypeError):
            raise Unreachable from None
        self._rows.append(self._rows[-1] + len(count))
        self._offsets.append(after)
        self._coded.append(encoding in _DICTIONARY_ENCODINGS)


def read_rows(
    file: Any, reopen: Callable[[Any], Any], group: int, columns: Mapping[str, Pages], rows: range, most: int
) -> Any:
    """Read `rows` of a row group as a record batch.

    `reopen` opens a Parquet reader on a file object that takes the place of `file`. Only one column's decoder
    is in memory at a time, and it decodes no more than `most` rows at once.
    """
    excerpt, arrays = _Excerpt(file.size()), []
    with reopen(excerpt) as parquet:
        total = parquet.metadata.row_group(group).num_rows
        for name, pages in columns.items():
            first = pages.first_row(file, rows.start)
            size = min(most, rows.stop - first)
            starts = range(first, rows.stop, size)
            excerpt.show(pages.start, pages.holding(file, range(first, min(total, starts[-1] + size))))
            batches, kept = parquet.iter_batches(size, [group], [name], use_threads=False), []
            for start in starts:
                batch = next(batches, None)
                if batch is None or len(batch) != min(size, total - start) or batch.schema.names != [name]:
                    raise Unreachable
                if start + size > rows.start:
                    kept.append(batch.column(0)[max(0, rows.start - start) : rows.stop - start])
            arrays.append(kept[0] if len(kept) == 1 else pa.concat_arrays(kept))
    return pa.record_batch(arrays, list(columns))


class _Excerpt(io.RawIOBase):
    """A file object of `size` bytes, in which only the bytes last passed to `show` can be read."""

    def __init__(self, size: int) -> None:
        self._size, self._at = size, 0
        self.show(0, b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def show(self, offset: int, data: bytes) -> None:
        self._offset, self._data = offset, data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start = self._at - self._offset
        data = self._data[start : start + size] if start >= 0 else b""
        self._at += len(data)
        return data


def _header(file: Any, at: int) -> tuple[dict[int, Any], int]:
    for size in _HEADER_BYTES:
        try:
            return _struct(file.read_at(size, at), 0)
        except (IndexError, RecursionError):
            continue
    raise Unreachable


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Parse a struct in Thrift's compact encoding.

    Returns its integer and struct fields by number, and the offset of its end.
    """
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        number, kind, at = number + (tag >> 4), tag & 15, at + 1
        if tag < 16 or kind not in (1, 2, 4, 5, 6, 8, 12):
            raise Unreachable
        if kind == 12:
            fields[number], at = _struct(data, at)
        elif kind > 2:
            value = shift = 0
            while (byte := data[at]) > 127:
                value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
            value, at = value | byte << shift, at + 1
            if kind == 8:
                at += value
            else:
                fields[number] = (value >> 1) ^ -(value & 1)
    return fields, at + 1
