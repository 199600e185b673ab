"""Rows or columns as one Arrow array of structs.

Arrow's own inference is not used for mixed values: it turns booleans into numbers and text into bytes, drops
the shapes of arrays, and gives a type that depends on which value comes first.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import trees
from pipeline.data.columns import Data, rows_of
from pipeline.data.exact import NanFilled, restored
from pipeline.formats.dtypes import is_narrow
from pipeline.sinks.arrow_types import Unfit, conform, list_array, struct_array, widen
from pipeline.sinks.rows import fields_of, flat_columns, is_gap, simpler

MAX_DEPTH = 32
_PYTHON = {float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), type(None): pa.null()}
_TIMES = (np.datetime64, np.timedelta64)
_INFERRED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def to_arrow(data: Data) -> Any:
    """Raises `Unfit`."""
    columns = flat_columns(data)
    if columns is None:
        return _values(list(map(fields_of, rows_of(data))), "", 0)
    return struct_array(len(data), {name: _values(column, name, 1) for name, column in columns.items()})


def _values(values: Any, path: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise Unfit(path, f"it is nested more than {MAX_DEPTH} deep")
    try:
        if isinstance(values, np.ndarray):
            return _array(restored(values), path, depth)
        return _list(values, path, depth)
    except Unfit:
        raise
    except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
        raise Unfit(path, str(error)) from None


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
    if is_gap(first) or (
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
