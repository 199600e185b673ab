"""Converts host values to the dtypes of a device, and refuses those that the conversion would corrupt."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from pipeline.data import exact
from pipeline.data.keys import Key
from pipeline.errors import DataError

_REMEDY = "convert it, or set JAX_ENABLE_X64=1"


def as_numbers(leaf: Any) -> Any:
    """`leaf` as an array that a device can hold, or `None` for text and other objects."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, str | bytes):
        return None
    try:
        array = exact.filled(exact.as_array(leaf))
    except ValueError:
        return None
    if array.dtype.kind == "O":
        # Integers that fit no dtype come in an object array, which must not be mistaken for text.
        numbers = all(isinstance(cell, int | float | np.number | None) for cell in array.flat)
        return array if numbers and any(isinstance(cell, int | np.integer) for cell in array.flat) else None
    # bfloat16 and similar dtypes have kind V, but unlike structured dtypes they have no fields.
    numeric = array.dtype.kind in "biufc" or (array.dtype.kind == "V" and not array.dtype.names)
    return array if numeric else None


def narrowed(array: Any, what: str, key: Key | None = None) -> Any:
    """Cast `array` to the dtype that JAX will give it on the device.

    Raises `DataError` if a whole number would change, or a finite one become infinite.
    """
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind == "O":
        array = _without_objects(array, what, key)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    values = np.asarray(array)
    if dtype == values.dtype:
        return values
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if values.size and (values.min() < limits.min or values.max() > limits.max):
            problem = f"would wrap in the device's {dtype}; keep it on the host as text, {_REMEDY}"
            raise _refusal(values, exact.misfits(values, dtype), what, problem, key)
        return values.astype(dtype)
    try:
        with np.errstate(over="raise"):
            cast = values.astype(dtype)
    except FloatingPointError:
        with np.errstate(over="ignore"):
            wrong = np.isfinite(values) & ~np.isfinite(values.astype(dtype))
        problem = f"would become infinite in the device's {dtype}; scale it, {_REMEDY}"
        raise _refusal(values, wrong, what, problem, key) from None
    if type(array) is exact.NanFilled and (wrong := abs(cast - values) > 0).any():
        whole = exact.restored(array)
        if whole.dtype.kind != "f":
            problem = (
                f"would be rounded, since a field with missing cells is {dtype} on the device; fill those "
                f"and make it integers, leave the field out with select, {_REMEDY}"
            )
            raise _refusal(whole, wrong, what, problem, key)
    return cast


def _without_objects(array: Any, what: str, key: Key | None) -> Any:
    """Convert an object array of numbers to a numeric dtype. Raises `DataError` if none holds them all."""
    cells = array.ravel().tolist()
    numbers = exact.filled(exact.from_cells(cells))
    if numbers.dtype.kind == "O":
        sizes = [abs(int(cell)) if isinstance(cell, int | np.integer) else 0 for cell in cells]
        largest = (np.array(sizes, object) == max(sizes)).reshape(array.shape)
        problem = (
            "would wrap or be rounded on the device; keep the field on the host as text, or leave it out"
        )
        raise _refusal(array, largest, what, problem, key)
    return numbers.reshape(array.shape)


def _refusal(values: Any, wrong: Any, what: str, problem: str, key: Key | None) -> DataError:
    """Make the error for the first value that `wrong` marks. Given a batch's key, it names the record."""
    place = tuple(np.argwhere(np.atleast_1d(wrong))[0])
    if key is not None and key.members is not None and place[0] < len(key.members):
        key = key.members[place[0]]
    return DataError(f"{what} holds {np.atleast_1d(values)[place]}, which {problem}", key=key)
