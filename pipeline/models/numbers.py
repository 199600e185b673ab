"""Host values as arrays that a device can hold without changing them."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from pipeline.definition.keys import Key
from pipeline.errors import DataError


def as_numbers(leaf: Any) -> Any:
    """`leaf` as an array that a device can hold, or `None` for text and other objects."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, str | bytes):
        return None
    try:
        array = np.asarray(leaf)
    except ValueError:
        return None
    if array.dtype.kind == "O":
        return array if array.size and all(type(value) is int for value in array.flat) else None
    # bfloat16 and its kin are of kind V, without fields.
    numeric = array.dtype.kind in "biufc" or (array.dtype.kind == "V" and not array.dtype.names)
    return array if numeric else None


def narrowed(array: Any, what: str, key: Key | None = None) -> Any:
    """`array` in the dtype that JAX will give it. Raises `DataError` for an integer that would wrap."""
    if isinstance(array, jax.Array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(
        np.int64 if array.dtype.kind == "O" else array.dtype.newbyteorder("=")
    )
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            values = np.atleast_1d(array)
            place = tuple(np.argwhere((values < limits.min) | (values > limits.max))[0])
            if key is not None and key.members is not None and place[0] < len(key.members):
                key = key.members[place[0]]
            raise DataError(
                f"{what} holds {values[place]}, which would wrap in the device's {dtype}; "
                "keep it on the host as text, convert it, or set JAX_ENABLE_X64=1",
                key=key,
            )
    return array.astype(dtype)
