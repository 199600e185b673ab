"""The bytes of data in each item, for limits that decide the output and so must not be estimates."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.columns import Columns, Data
from runners import size_of

_SCALAR_BYTES = 8
_SCALARS = frozenset({int, float, bool, type(None)})


def weigh(data: Data) -> np.ndarray[Any, Any]:
    """Each item's bytes: the same as a row or in columns, and whatever its neighbours are."""
    if not isinstance(data, Columns):
        return np.fromiter(map(_weight, data), np.int64, len(data))
    total = np.zeros(len(data), np.int64)
    for _, leaf in trees.leaves(data.tree):
        if leaf.dtype.kind not in "biufcmM":
            total += weigh(Columns(leaf, len(data)).rows())
        else:
            total += _SCALAR_BYTES if leaf.ndim == 1 else leaf[:1].nbytes
    return total


def _weight(item: Any) -> int:
    kind = type(item)
    if kind in _SCALARS:
        return _SCALAR_BYTES
    if kind is dict:
        return sum(map(_weight, item.values()))
    if isinstance(item, str | bytes):
        return len(item)
    if isinstance(item, np.generic):
        return _SCALAR_BYTES
    if isinstance(item, np.ndarray) and item.dtype.kind != "O":
        return item.nbytes
    fields = trees.children(item)
    return size_of(item) if fields is None else sum(map(_weight, fields.values()))
