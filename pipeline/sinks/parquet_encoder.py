"""Writes Parquet files from a spool of Arrow batches.

A Parquet file has one schema and cannot be appended to, so it is written only when all its rows are known.
"""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.columns import Data, take
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sinks.encoder import Encoder, Extent, Spool
from pipeline.sinks.parquet_columns import (
    ColumnError,
    conform,
    members,
    storable,
    to_arrow,
    value_sizes,
    widen,
    with_zones,
)
from pipeline.sinks.rows import VALUE_FIELD

GROUP_ROWS = 1 << 17
GROUP_BYTES = 32 << 20
_LOOSE_ARRAYS = 128
_SEGMENT = struct.Struct("<QQ")


class ParquetEncoder(Encoder):
    """Spools rows as Arrow batches, and writes them as Parquet when the file is complete.

    Each segment of the spool is its row count and its length (two u64), then an Arrow stream of one batch.
    """

    def __init__(self, compression: str, context: Context) -> None:
        self._compression = compression
        self._context = context
        self._type: Any = None
        self._finished_type: Any = None

    def state(self) -> list[bytes | None]:
        types = (self._type, self._finished_type)
        return [None if kind is None else pa.schema(kind).serialize().to_pybytes() for kind in types]

    def restore(self, state: list[bytes | None]) -> None:
        self._type, self._finished_type = (
            None if blob is None else pa.struct(pa.ipc.read_schema(pa.py_buffer(blob))) for blob in state
        )

    def append(self, spool: Spool, data: Data, keys: Keys, room: float) -> int:
        if not spool.extent.rows:
            self._finished_type = self._type

        def fault(count: int) -> ColumnError | None:
            try:
                self._convert(take(data, range(count)), spool)
            except ColumnError as error:
                return error
            return None

        try:
            array = self._convert(data, spool)
        except ColumnError:
            good = bisect.bisect_left(range(1, len(data)), True, key=lambda count: fault(count) is not None)
            if not good:
                raise DataError(str(fault(1)), key=keys[0]) from None
            array = self._convert(take(data, range(good)), spool)
        sizes = value_sizes(array)
        count = int(np.searchsorted(np.cumsum(sizes), room)) + 1
        if count < len(array):
            # The rows of the next part must not widen this one.
            array = self._convert(take(data, range(count)), spool)
        self._type = array.type
        _add(spool, array, sizes[:count])
        return len(array)

    def _convert(self, data: Data, spool: Spool) -> Any:
        array = to_arrow(data)
        if self._type is None or array.type == self._type:
            return array
        kind = widen(self._type, array.type)
        array = conform(array, kind)
        before, after = members(self._type), members(kind)
        changed = pa.struct(
            (name, after[name]) for name, old in before.items() if old not in (after[name], pa.null())
        )
        if len(changed):
            # Check the earlier values now, while the error can still name the row that widens them.
            spool.file.flush()
            for earlier in _segments(Path(spool.file.name)):
                conform(earlier, changed)
        return array

    def finish(self, spool: Path, target: Path) -> None:
        kind = pa.struct([]) if self._type is None else self._type
        if self._finished_type not in (None, kind):
            before = members(self._finished_type)
            name, now = next((name, now) for name, now in members(kind).items() if before.get(name) != now)
            self._context.warn(
                f'field "{name}" is {before.get(name, "absent")} in earlier parts and {now} in later ones; '
                "all values are written, but a reader that uses one part's schema for all may miss some"
            )
        # Rows are counted by their columns, so rows without fields need one.
        kind = storable(kind) if len(kind) else pa.struct([(VALUE_FIELD, pa.null())])
        kind = with_zones(kind, lambda path: self._context.schema().zone(path))
        arrays = (conform(array, kind) for array in _segments(spool))
        with (
            target.open("wb") as file,
            pq.ParquetWriter(file, pa.schema(kind), compression=self._compression) as writer,
        ):
            for group in _row_groups(arrays):
                writer.write_batch(pa.RecordBatch.from_struct_array(group), row_group_size=GROUP_ROWS)

    def cut_point(self, spool: Path, extent: Extent) -> int | None:
        rows = end = 0
        with spool.open("rb") as file:
            while rows < extent.rows and len(header := file.read(_SEGMENT.size)) == _SEGMENT.size:
                count, length = _SEGMENT.unpack(header)
                rows += count
                end = file.seek(length, 1)
        return end if rows == extent.rows and end <= spool.stat().st_size else None

    def recover(self, source: Path, finished: bool, extent: Extent, spool: Spool) -> None:
        for array in _stored(source) if finished else _segments(source):
            # Later rows may have widened the file.
            array = conform(array[: extent.rows - spool.extent.rows], self._type)
            _add(spool, pa.concat_arrays([array]), value_sizes(array))
            if spool.extent.rows == extent.rows:
                return


def _add(spool: Spool, array: Any, sizes: np.ndarray[Any, Any]) -> None:
    batch, stream = pa.record_batch([array], ["row"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    blob = stream.getvalue()
    spool.add(_SEGMENT.pack(len(array), len(blob)), digested=b"")
    spool.add(blob, len(array), int(sizes.sum()), sizes.astype("<i8").tobytes())


def _segments(spool: Path) -> Iterator[Any]:
    with spool.open("rb") as file:
        while len(header := file.read(_SEGMENT.size)) == _SEGMENT.size:
            yield pa.ipc.open_stream(file.read(_SEGMENT.unpack(header)[1])).read_next_batch().column(0)


def _stored(path: Path) -> Iterator[Any]:
    """The rows of a finished Parquet file."""
    with path.open("rb") as file, pq.ParquetFile(file) as parquet:
        for group in range(parquet.num_row_groups):
            for batch in parquet.read_row_group(group, use_threads=False).to_batches():
                yield batch.to_struct_array()


def _row_groups(arrays: Iterator[Any]) -> Iterator[Any]:
    """The rows of `arrays`, regrouped at boundaries that depend only on the rows."""
    packed: list[Any] = []
    loose: list[Any] = []
    rows = size = 0
    for array in arrays:
        sizes = value_sizes(array)
        while len(array):
            totals = np.cumsum(sizes)
            count = min(len(array), GROUP_ROWS - rows, int(np.searchsorted(totals, GROUP_BYTES - size)) + 1)
            loose.append(array[:count])
            rows += count
            size += int(totals[count - 1])
            array, sizes = array[count:], sizes[count:]
            if rows == GROUP_ROWS or size >= GROUP_BYTES:
                yield pa.concat_arrays(packed + loose)
                packed, loose, rows, size = [], [], 0, 0
            elif len(loose) == _LOOSE_ARRAYS:
                # Merge small arrays, since each takes far more memory than its values.
                packed, loose = [*packed, pa.concat_arrays(loose)], []
    if rows:
        yield pa.concat_arrays(packed + loose)
