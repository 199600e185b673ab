"""The sinks use these functions to find a row's fields, simplify its values, and name a bad one."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.data import exact, trees
from pipeline.data.columns import Columns, Data
from pipeline.data.exact import restored
from pipeline.data.keys import Key
from pipeline.errors import DataError

VALUE_FIELD = "value"
REFUSALS = (ValueError, TypeError, OverflowError, RecursionError)
"""The exceptions that encoding raises for a value that the format cannot hold."""
_REALS = frozenset({np.float16, np.float32, np.float64})
_INTEGERS = frozenset(np.dtype(code).type for code in np.typecodes["AllInteger"])


def named(value: Any) -> dict[Any, Any] | None:
    """The fields of a mapping, a named tuple or a dataclass."""
    if type(value) is dict:
        return value
    if isinstance(value, (np.generic, np.ndarray)):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def fields_of(row: Any) -> dict[Any, Any]:
    """Return a row's fields by name. A tuple's are named by index, and a lone value is named `value`."""
    fields = named(row)
    if fields is not None:
        return fields
    return {str(i): value for i, value in enumerate(row)} if isinstance(row, tuple) else {VALUE_FIELD: row}


def flat_columns(data: Data) -> dict[str, Any] | None:
    """The arrays of `data` by name, if it is columns that are not nested."""
    if isinstance(data, Columns) and type(data.tree) is dict and data.tree:
        flat = all(type(name) is str and isinstance(leaf, np.ndarray) for name, leaf in data.tree.items())
        return data.tree if flat else None
    return None


def is_plain(column: Any, kinds: str) -> bool:
    """Return True for a plain 1-D array whose dtype is of one of `kinds`, and that `tolist` can convert."""
    plain = type(column) is np.ndarray and column.ndim == 1
    return plain and column.dtype.kind in kinds and column.dtype != np.longdouble


def is_pandas_null(value: Any) -> bool:
    """Whether `value` is pandas' `NA` or `NaT`."""
    return type(value).__name__ in ("NAType", "NaTType")


def simpler(value: Any) -> Any:
    """A dict, list, array or text that stands for `value`. Raises `TypeError` if there is none."""
    if (fields := named(value)) is not None:
        return fields
    if is_pandas_null(value):
        return None
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        return exact.restored(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple | range):
        return list(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID | decimal.Decimal):
        return str(value)
    if hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    base: Any
    for base in (str, bytes, int, float, list):
        if isinstance(value, base) and type(value) is not base:
            return base(value)
    raise TypeError(f"it is of type {getattr(value, 'dtype', type(value).__name__)}")


def refusal(kind: str, row: Any, key: Key, error: Exception, encode: Callable[[Any], object]) -> DataError:
    """Make the error for a row that `encode` refused. It names the innermost field that fails alone."""
    if isinstance(error, RecursionError):
        error = ValueError("it is nested too deeply")
    path = ""
    fields = named(row)
    seen = set()
    while fields is not None and id(row) not in seen:
        seen.add(id(row))
        for name, value in fields.items():
            try:
                encode({name: value})
            except REFUSALS:
                path, row, fields = trees.extend(path, name), value, named(value)
                break
        else:
            break
    return DataError(f"{trees.field_name(path):.200} cannot be written as {kind}: {error}", key=key)


def json_value(value: Any) -> Any:
    """Convert a value that JSON has no type for to one that it has. Raises `TypeError` or `ValueError`."""
    if type(value) in _REALS:
        return float(value)
    if type(value) in _INTEGERS:
        return int(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "M":
            times: Any = np.asarray(value)
            return np.where(np.isnat(times), np.array(None), np.datetime_as_string(times)).tolist()
        if value.dtype.kind in "mc" or value.dtype == np.longdouble:
            raise TypeError(f"it is of type {value.dtype}")
        return restored(value).tolist()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError("it holds bytes that are not UTF-8 text; use parquet or msgpack") from None
    return simpler(value)


def json_writer(allow_nan: bool) -> Callable[[Any], str]:
    """A function that gives a value as one line of JSON. Unless `allow_nan`, NaN is `null`."""
    encode = json.JSONEncoder(
        ensure_ascii=False,
        check_circular=False,
        allow_nan=allow_nan,
        separators=(",", ":"),
        default=json_value,
    ).encode

    def write(value: Any) -> str:
        try:
            return encode(value)
        except ValueError:
            return encode(_without_nan(value))

    return write


def _without_nan(value: Any) -> Any:
    if isinstance(value, float):
        if math.isinf(value):
            raise ValueError(f"JSON has no {value}; allow_nan=True writes it as Python does")
        return None if math.isnan(value) else value
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {name: _without_nan(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return _without_nan(json_value(value))
