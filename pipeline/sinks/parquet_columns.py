"""Converts rows to Arrow arrays for Parquet, in types that widen to hold every value without loss.

Arrow's own inference is not used for mixed values: it turns booleans into numbers and text into bytes, drops
the shapes of arrays, and gives a type that depends on which value comes first.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_fixed_size_list, is_floating, is_integer, is_null, is_struct

from pipeline.data import trees
from pipeline.data.columns import Data, rows_of
from pipeline.data.exact import NanFilled, restored
from pipeline.formats.dtypes import is_narrow
from pipeline.sinks.rows import fields_of, flat_columns, is_pandas_null, simpler

MAX_DEPTH = 32
_PYTHON = {float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), type(None): pa.null()}
_TIMES = (np.datetime64, np.timedelta64)
_INFERRED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_BYTES_A_VALUE = 4


def to_arrow(data: Data) -> Any:
    """Convert rows to an Arrow struct array. Raises `ColumnError` if a field fits no column type."""
    columns = flat_columns(data)
    if columns is None:
        return _values(list(map(fields_of, rows_of(data))), "", 0)
    return struct_array(len(data), {name: _values(column, name, 1) for name, column in columns.items()})


def _values(values: Any, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ColumnError(path, f"it is nested more than {MAX_DEPTH} deep")
    try:
        if isinstance(values, np.ndarray):
            return _array(restored(values), path, depth)
        return _list(values, path, depth)
    except ColumnError:
        raise
    except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
        raise ColumnError(path, str(error)) from None


def _array(array: Any, path: str, depth: int) -> Any:
    if array.ndim > 1:
        count, size, *rest = array.shape
        values = _values(array.reshape(count * size, *rest), path, depth + 1)
        return pa.FixedSizeListArray.from_arrays(values, size) if size else list_array([0] * count, values)
    dtype = array.dtype
    if dtype.kind in "OUST":
        return _list(array.tolist(), path, depth)
    if is_narrow(dtype):
        dtype = np.dtype(np.float32)
    elif dtype.kind not in "biufmM":
        raise TypeError(f"it is of type {dtype}")
    mask = None if type(array) is np.ndarray or not np.ma.is_masked(array) else np.ma.getmaskarray(array)
    return pa.array(np.ascontiguousarray(array, dtype.newbyteorder("=")), mask=mask)


def _form(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.ndim, value.shape[1:], value.shape[:1] == (0,)
    if isinstance(value, _TIMES):
        return value.dtype.str
    return type(value), getattr(value, "tzinfo", None), type(value) is list and not value


def _list(values: list[Any], path: str, depth: int) -> Any:
    kinds = set(map(type, values))
    if not kinds:
        return pa.nulls(0)
    if NanFilled in kinds:
        return _list(list(map(restored, values)), path, depth)
    if len(kinds) == 1 and not issubclass(kinds.pop(), (np.ndarray, list, datetime.datetime, *_TIMES)):
        return _alike(values, path, depth)
    groups: dict[Any, list[int]] = {}
    for i, form in enumerate(map(_form, values)):
        groups.setdefault(form, []).append(i)
    arrays = [_alike([values[i] for i in group], path, depth) for group in groups.values()]
    if len(arrays) == 1:
        return arrays[0]
    kind = functools.reduce(functools.partial(widen, path=path), [array.type for array in arrays])
    joined = pa.concat_arrays([conform(array, kind, path) for array in arrays])
    return joined.take(np.argsort(np.concatenate(list(groups.values()))))


def _alike(values: list[Any], path: str, depth: int) -> Any:
    first = values[0]
    kind = type(first)
    if kind in _PYTHON:
        return pa.array(values, _PYTHON[kind])
    if is_pandas_null(first) or (
        kind in _TIMES and np.datetime_data(first.dtype)[0] == "generic" and np.isnat(first)
    ):
        return pa.nulls(len(values))
    if kind is int:
        if min(values) < (0 if max(values) >= 2**63 else -(2**63)) or max(values) >= 2**64:
            raise ValueError("its integers do not fit in 64 bits")
        return pa.array(values, pa.int64() if max(values) < 2**63 else pa.uint64())
    if kind is dict:
        names = dict.fromkeys(itertools.chain.from_iterable(values))
        if not all(type(name) is str for name in names):
            renamed = [{str(name): item for name, item in value.items()} for value in values]
            if sum(map(len, renamed)) < sum(map(len, values)):
                raise ValueError("two of its fields have the same name")
            return _alike(renamed, path, depth)
        fields = {
            name: _values([value.get(name) for value in values], trees.extend(path, name), depth + 1)
            for name in names
        }
        return struct_array(len(values), fields)
    if kind is list:
        items = _values(list(itertools.chain.from_iterable(values)), path, depth + 1)
        return list_array(list(map(len, values)), items)
    if isinstance(first, np.generic) or (isinstance(first, np.ndarray) and not first.ndim):
        return _array(np.array(values), path, depth)
    if isinstance(first, np.ndarray):
        lengths = list(map(len, values))
        joined = (np.concatenate if kind is np.ndarray else np.ma.concatenate)(values)
        items = _values(joined, path, depth + 1)
        if min(lengths) == max(lengths) > 0:
            return pa.FixedSizeListArray.from_arrays(items, lengths[0])
        return list_array(lengths, items)
    # Arrow would cut pandas' times to microseconds.
    if hasattr(first, "nanosecond") and any(value.nanosecond for value in values):
        return pa.array(values, pa.timestamp("ns", pa.array([first]).type.tz))
    if hasattr(first, "nanoseconds") and any(value.nanoseconds for value in values):
        return pa.array(values, pa.duration("ns"))
    if isinstance(first, _INFERRED):
        return pa.array(values)
    return _list(list(map(simpler, values)), path, depth)


class ColumnError(ValueError):
    """The values at `path` do not go into one Parquet column."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{trees.field_name(path):.200} cannot be written as Parquet: {reason}")


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or is_fixed_size_list(kind))


def members(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in kind}


def widen(old: Any, new: Any, path: str = "") -> Any:
    """Return a type that holds both `old` and `new`. It does not depend on how the values are chunked."""
    if old == new:
        return old
    if is_null(old) or is_null(new):
        return _nullable(new if is_null(old) else old)
    if is_struct(old) and is_struct(new):
        before, after, null = members(old), members(new), pa.null()
        return pa.struct(
            (name, widen(before.get(name, null), after.get(name, null), trees.extend(path, name)))
            for name in before | after
        )
    if is_list(old) and is_list(new):
        sizes = {kind.list_size if is_fixed_size_list(kind) else -1 for kind in (old, new)}
        return pa.list_(widen(old.value_type, new.value_type, path), sizes.pop() if len(sizes) == 1 else -1)
    if is_integer(old) and is_integer(new):
        common = np.promote_types(str(old), str(new))
        return pa.uint64() if common.kind == "f" else pa.from_numpy_dtype(common)
    if is_floating(old) and is_floating(new):
        return max(old, new, key=lambda kind: kind.bit_width)
    if all(is_integer(kind) or is_floating(kind) for kind in (old, new)):
        return pa.float64()
    if old.id == new.id:
        try:
            schemas = [pa.schema([("", kind)]) for kind in (old, new)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            pass
    raise ColumnError(path, f"it is {new} here but was {old} before, and a column has one type")


def _nullable(kind: Any) -> Any:
    # Many Parquet readers fail on a missing list of fixed size.
    if is_struct(kind):
        return pa.struct((name, _nullable(member)) for name, member in members(kind).items())
    return pa.list_(_nullable(kind.value_type)) if is_list(kind) else kind


def storable(kind: Any) -> Any:
    """Return `kind` with null in place of each empty struct, which Parquet cannot hold."""
    if is_struct(kind):
        fields = [(name, storable(member)) for name, member in members(kind).items()]
        return pa.struct(fields) if fields else pa.null()
    return pa.list_(storable(kind.value_type), getattr(kind, "list_size", -1)) if is_list(kind) else kind


def with_zones(
    kind: Any, zone_of: Callable[[tuple[str, ...]], str | None], path: tuple[str, ...] = ()
) -> Any:
    """Return `kind` with each naive timestamp given the time zone that `zone_of` returns for its path."""
    if is_struct(kind):
        return pa.struct(
            (name, with_zones(member, zone_of, (*path, name))) for name, member in members(kind).items()
        )
    naive = pa.types.is_timestamp(kind) and kind.tz is None
    return pa.timestamp(kind.unit, zone_of(path)) if naive else kind


def struct_array(length: int, fields: dict[str, Any], mask: Any = None) -> Any:
    if fields:
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)
    missing = None if mask is None else mask.to_numpy(zero_copy_only=False)
    return pa.array([{}] * length, pa.struct([]), mask=missing)


def list_array(lengths: Any, values: Any, mask: Any = None) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=mask)


def conform(array: Any, kind: Any, path: str = "") -> Any:
    """Cast `array` to the type `kind`. Raises `ColumnError` rather than change a value."""
    if array.type == kind:
        return array
    if is_null(array.type) or is_null(kind):
        return pa.nulls(len(array), kind)
    mask = array.is_null() if array.null_count else None
    if is_struct(kind) and is_struct(array.type):
        given = dict(zip(members(array.type), array.flatten(), strict=True))
        fields = {
            name: conform(
                given[name] if name in given else pa.nulls(len(array)), member, trees.extend(path, name)
            )
            for name, member in members(kind).items()
        }
        return struct_array(len(array), fields, mask)
    if is_list(kind) and is_list(array.type):
        values = conform(array.flatten(), kind.value_type, path)
        if is_fixed_size_list(kind):
            return pa.FixedSizeListArray.from_arrays(values, kind.list_size)
        return list_array(_lengths(array), values, mask)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise ColumnError(
            path, f"its column must be {kind}, which cannot hold all its values ({error})"
        ) from None


def value_sizes(array: Any) -> Any:
    """Roughly the bytes of each value, counted so that widening its type changes nothing."""
    kind = array.type
    if is_struct(kind):
        return sum(map(value_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if is_list(kind):
        values, lengths = array.flatten(), _lengths(array)
        if pa.types.is_primitive(values.type) and not values.null_count:
            return lengths * _BYTES_A_VALUE
        totals = np.concatenate([[0], np.cumsum(value_sizes(values))])
        return np.diff(totals[np.cumsum(lengths)], prepend=0)
    if kind in (pa.string(), pa.binary()):
        return np.asarray(pc.binary_length(array).fill_null(0), np.int64)
    if not array.null_count:
        return np.full(len(array), _BYTES_A_VALUE, np.int64)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False), np.int64) * _BYTES_A_VALUE


def _lengths(array: Any) -> np.ndarray[Any, Any]:
    return np.asarray(pc.list_value_length(array).fill_null(0), np.int64)
