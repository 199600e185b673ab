"""Converts dtypes to and from the names that files store. No name can stand for Python objects."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

_NUMPY = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,8}|[mM]8(\[\d{0,9}[A-Za-z]{1,2}\])?)")
_NARROW = re.compile(r"bfloat16|float[468]_e\w+|u?int[124]")


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is one of JAX's small types, such as bfloat16."""
    return dtype.type.__module__.startswith("ml_dtypes")


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name to store for `dtype`. Raises `TypeError` if `named_dtype` could not restore it."""
    name = dtype.name if is_narrow(dtype) else dtype.str
    if not (_NUMPY.fullmatch(name) or _NARROW.fullmatch(name)):
        raise TypeError(f"it is of type {dtype}")
    return name


@functools.lru_cache(maxsize=256)
def named_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype for a name from `dtype_name`. Raises `ValueError` or `TypeError` for other names."""
    if _NUMPY.fullmatch(name):
        return np.dtype(name)
    if _NARROW.fullmatch(name):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            scalar: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(scalar)
    raise ValueError(f"unknown dtype {name!r:.40}")
