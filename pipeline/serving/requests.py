"""`RequestSpec`: checks and converts a request to the fields, shapes and dtypes of the example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pipeline.data import exact, trees
from pipeline.device.numbers import as_numbers, narrowed
from pipeline.errors import DataError, did_you_mean


class RequestSpec:
    """The structure of `example`, or of its part at `path`. Text fields are required, but not passed on."""

    def __init__(self, example: Any, path: str = "") -> None:
        self._path = path
        self._name = f'field "{path}"' if path else "the request"
        fields = trees.children(example)
        self._parts = fields and {
            name: RequestSpec(part, trees.extend(path, name)) for name, part in fields.items()
        }
        self._like: Any = None
        if fields is None and not isinstance(example, str | bytes):
            self._like = narrowed(self._numbers(example), self._name)

    def read(self, request: Any, into: list[Any]) -> list[Any]:
        """Add the request's arrays to `into`, in the example's order. Raises `DataError` if it differs."""
        if self._parts:
            fields = request if type(request) is dict else self._fields(request)
            if fields.keys() != self._parts.keys():
                raise self._other_fields(fields, self._parts)
            for name, part in self._parts.items():
                part.read(fields[name], into)
        elif (like := self._like) is not None:
            fits = type(request) is np.ndarray and request.shape == like.shape and request.dtype == like.dtype
            # A copy, since callers may share one buffer and fill it again while this call waits.
            into.append(request.copy() if fits else self._converted(request))
        return into

    def _fields(self, request: Any) -> Mapping[Any, Any]:
        # JSON has no tuples.
        fields = dict(enumerate(request)) if isinstance(request, list) else trees.children(request)
        if fields is None:
            raise DataError(
                f"{self._name} must have the example's fields {list(self._parts or ())}, "
                f"but is {type(request).__name__}"
            )
        return fields

    def _other_fields(self, fields: Mapping[Any, Any], parts: Mapping[Any, Any]) -> DataError:
        extra = [name for name in fields if name not in parts]
        if extra:
            hint = did_you_mean(extra[0], map(str, parts))
            return DataError(f'{self._name} has the field "{extra[0]!s:.100}", unlike the example; {hint}')
        return DataError(f'{self._name} lacks the field "{next(n for n in parts if n not in fields)}"')

    def _numbers(self, value: Any) -> Any:
        array = as_numbers(value)
        # A request has no missing cells: not a `None` in a list, nor a masked value.
        if array is None or _has_nulls(value, array):
            raise DataError(f"{self._name} must be a number or an array of numbers, not {value!r:.60}")
        return np.asarray(array)

    def _converted(self, value: Any) -> Any:
        """`value` in the example's dtype. Floats may be rounded; any other change raises `DataError`."""
        array = self._numbers(value)
        shape = self._like.shape
        dtype = self._like.dtype
        if array.shape != shape:
            raise DataError(f"{self._name} has shape {array.shape}, but {shape} in the example")
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise DataError(f"{self._name} is complex, but {dtype} in the example")
        with np.errstate(all="ignore"):
            try:
                values = np.asarray(array, np.float64 if array.dtype.kind == "O" else None)
            except OverflowError:
                raise DataError(f"{self._name} holds a number that {dtype} cannot") from None
            cast = values.astype(dtype)
            lost = np.isfinite(values) != np.isfinite(cast) if _rounds(dtype) else cast != values
            if array.dtype.kind == "O":
                # Python compares a whole number with a float exactly, and NumPy does not.
                pairs = zip(array.ravel().tolist(), cast.ravel().tolist(), strict=True)
                lost |= np.reshape([type(old) is int and old != new for old, new in pairs], shape)
            elif array.dtype.kind in "iu" and _rounds(dtype):
                lost |= cast.real.astype(array.dtype) != array
        if lost.any():
            raise DataError(f"{self._name} holds {array[lost][0]}, which the example's {dtype} cannot")
        return cast


def _has_nulls(value: Any, array: Any) -> bool:
    if array.dtype.kind == "O":
        return any(cell is None for cell in array.flat)
    return array is not value and bool(np.isnan(array).any() and np.ma.is_masked(exact.as_array(value)))


def _rounds(dtype: Any) -> bool:
    return dtype.kind in "fc" or (dtype.kind == "V" and bool(jnp.issubdtype(dtype, jnp.floating)))
