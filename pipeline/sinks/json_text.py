"""Python and NumPy values as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.data.exact import restored
from pipeline.sinks.rows import simpler

_REALS = frozenset({np.float16, np.float32, np.float64})
_INTEGERS = frozenset(np.dtype(code).type for code in np.typecodes["AllInteger"])


def json_value(value: Any) -> Any:
    """What stands in JSON for a value that it has no type for. Raises `TypeError` or `ValueError`."""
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
