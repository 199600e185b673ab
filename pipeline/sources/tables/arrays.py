"""Arrow's columns as NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.definition.columns import objects

_types = pa.types


def to_numpy(column: Any, nullable: bool = False) -> Any:
    """A writable leaf of `Columns`, or a dict of them for a struct.

    Numbers are masked if some are missing, or if `nullable` says that others of the column are. Lists of
    numbers become arrays: one with a further axis if they have the same length.
    """
    if isinstance(column, pa.ChunkedArray):
        if _is_number(column.type) and not column.null_count and not nullable and column.num_chunks:
            return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks])
        column = column.combine_chunks()
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count and len(column):
        return np.array(column.to_numpy_ndarray())
    if isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.UuidType):
        return to_numpy(column.storage, nullable)
    if _types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode(), nullable)
    if _is_number(kind):
        return _numbers(column, nullable)
    if _types.is_timestamp(kind) or _types.is_date(kind) or _types.is_duration(kind):
        values = np.array(column.to_numpy(zero_copy_only=False))
        return np.ma.MaskedArray(values, np.isnat(values)) if column.null_count else values
    if _types.is_struct(kind) and kind.num_fields and not column.null_count:
        return {field.name: to_numpy(child) for field, child in zip(kind, column.flatten(), strict=True)}
    if _is_list(kind) and (lists := _lists(column)) is not None:
        return lists
    if _types.is_string(kind) or _types.is_large_string(kind) or _types.is_binary(kind):
        return np.array(column.to_numpy(zero_copy_only=False))
    return objects(column.to_pylist())


def _is_number(kind: Any) -> bool:
    return bool(_types.is_integer(kind) or _types.is_floating(kind) or _types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    return bool(_types.is_list(kind) or _types.is_large_list(kind) or _types.is_fixed_size_list(kind))


def _numbers(column: Any, nullable: bool) -> Any:
    if not column.null_count:
        values = np.array(column.to_numpy(zero_copy_only=False))
        return np.ma.MaskedArray(values, False) if nullable and values.dtype.kind != "f" else values
    missing = column.is_null().to_numpy(zero_copy_only=False)
    present = column.drop_null().to_numpy(zero_copy_only=False)
    values = np.zeros(len(column), present.dtype)
    values[~missing] = present
    return np.ma.MaskedArray(values, missing)


def _lists(column: Any) -> Any:
    """Lists of numbers, at any depth, as arrays; `None` if they hold anything else or have gaps."""
    inner = column.flatten()
    if inner.null_count or not (_is_number(inner.type) or _is_list(inner.type)):
        return None
    values = _numbers(inner, False) if _is_number(inner.type) else _lists(inner)
    if values is None or values.dtype.kind == "O":
        return None
    lengths = column.value_lengths().fill_null(0).to_numpy()
    if len(column) and not column.null_count and (lengths == lengths[0]).all():
        return values.reshape(len(column), int(lengths[0]), *values.shape[1:])
    stops = np.cumsum(lengths, dtype=np.int64).tolist()
    cells = objects([values[start:stop].copy() for start, stop in zip([0, *stops], stops, strict=False)])
    cells[column.is_null().to_numpy(zero_copy_only=False)] = None
    return cells
