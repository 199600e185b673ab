"""Estimates how much memory the rows of a Parquet row group take once they are decoded.

The footer gives the size of the stored values. Text that repeats is stored once, in a dictionary or as a
shared prefix, and can take thousands of times as much.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.sources.formats.arrow.arrays import OBJECT_BYTES, is_list, row_bytes
from pipeline.sources.formats.arrow.dataset import BLOCK_BYTES

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": OBJECT_BYTES}
# Text that compresses this well may be long in a few rows and short in the others.
_UNEVEN_RATIO = 20
_MEASURED_ROWS = 64


class _Size(NamedTuple):
    """Bounds on the bytes of one column in any piece, and in any row."""

    piece: int = 0
    row: int = 0


def stored_memory(chunk: Any) -> int:
    """The memory that a column of a row group takes if none of its text repeats."""
    text = chunk.total_uncompressed_size if chunk.physical_type == "BYTE_ARRAY" else 0
    return int(_WIDTHS.get(chunk.physical_type, 8) * chunk.num_values + text)


def safe_rows(reopen: Callable[..., Any], footer: Any, group: int, chunks: dict[int, Any], step: int) -> int:
    """How many rows can be decoded at a time: at least `step`, unless so many would pass `BLOCK_BYTES`.

    `chunks` are the footer's entries for the columns to read, by number. `reopen(**options)` gives the file.
    """
    rows = footer.row_group(group).num_rows
    texts = [chunk for chunk in chunks.values() if chunk.physical_type == "BYTE_ARRAY"]
    share = BLOCK_BYTES // max(1, len(texts))
    sizes = [
        _at_most(footer.schema.column(i).length, chunk, rows, step)
        for i, chunk in chunks.items()
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY"
    ]
    coded, uneven = [], []
    for chunk in texts:
        size = _at_most(chunk.total_uncompressed_size, chunk, rows, step)
        if size.piece <= share:
            sizes.append(size)
        elif "DELTA_BYTE_ARRAY" in chunk.encodings or _is_uneven(chunk):
            uneven.append(chunk)
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            coded.append(chunk)
    if coded:
        parquet = reopen(read_dictionary=[chunk.path_in_schema for chunk in coded])
        sizes += [_by_dictionary(parquet, group, chunk, step, share) for chunk in coded]
    if uneven:
        parquet = reopen()
        sizes += [_by_decoding(parquet, group, chunk, step) for chunk in uneven]
    piece, row = sum(size.piece for size in sizes), sum(size.row for size in sizes)
    return step * BLOCK_BYTES // max(1, piece) if piece <= BLOCK_BYTES else max(1, BLOCK_BYTES // row)


def _is_uneven(chunk: Any) -> bool:
    return bool(chunk.total_uncompressed_size > max(BLOCK_BYTES, _UNEVEN_RATIO * chunk.total_compressed_size))


def _at_most(longest: int, chunk: Any, rows: int, step: int) -> _Size:
    row = longest * -(-chunk.num_values // max(1, rows))
    return _Size(row * step, row)


def _by_dictionary(parquet: Any, group: int, chunk: Any, step: int, enough: int) -> _Size:
    """Bound a column's size from its dictionary. Rows are looked at only if that bound is over `enough`."""
    rows = parquet.metadata.row_group(group).num_rows
    first = _dictionary(next(_columns(parquet, group, chunk, 1)))
    if first is None:
        return _by_decoding(parquet, group, chunk, step)
    size = _at_most(int(np.max(row_bytes(first), initial=0)), chunk, rows, step)
    if len(first) and size.piece <= enough:
        return size
    piece = row = 0
    entries = len(first)
    for column in _columns(parquet, group, chunk, step):
        sizes = np.broadcast_to(row_bytes(column), len(column))
        piece, row = max(piece, int(sizes.sum())), max(row, int(sizes.max()))
        # If the dictionary grows, Arrow is building it while reading: the writer switched to plain encoding
        # here, so the remaining values are stored in full.
        if 0 < entries < len(_dictionary(column)):
            break
        entries = len(_dictionary(column))
    return _Size(piece, row)


def _by_decoding(parquet: Any, group: int, chunk: Any, step: int) -> _Size:
    """Measure a column's size by decoding it, a few rows at a time."""
    rows = min(step, _MEASURED_ROWS)
    sizes: Sequence[int] = [column.nbytes for column in _columns(parquet, group, chunk, rows)]
    totals = [0, *itertools.accumulate(sizes)]
    span = min(len(sizes), step // rows)
    return _Size(max(map(int.__sub__, totals[span:], totals)), max(sizes) // rows)


def _columns(parquet: Any, group: int, chunk: Any, rows: int) -> Any:
    batches = parquet.iter_batches(rows, [group], [chunk.path_in_schema], use_threads=False)
    return (batch.column(0) for batch in batches)


def _dictionary(column: Any) -> Any:
    """The dictionary of the one column that is nested in `column`, or `None` if it has none."""
    if is_list(column.type):
        return _dictionary(column.values)
    if pa.types.is_struct(column.type):
        return _dictionary(column.field(0))
    return column.dictionary if pa.types.is_dictionary(column.type) else None
