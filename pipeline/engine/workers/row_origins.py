"""Following a batch's rows through a function that sorts, drops or repeats them, so that keys stay right.

A row is recognised by the fields that the function has passed on under their own names.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.keys import Keys

_COMPARED_VALUES = 64
"""Of a large field, such as an image, only so many values of each row are compared."""


def row_origins(batch: Any, result: Any, batching: Batching, keys: Keys, i: int) -> list[int] | None:
    """The member of batch `i` of `keys` that each real row of `result` came from.

    It is `None` if the rows are in their places, or cannot be recognised.
    """
    before, after = _fields(batch), _fields(result)
    mask = batching.mask_field
    pairs = [(before[name], after[name]) for name in after if name in before and name != mask]
    if any(old is new and getattr(old, "ndim", 0) for old, new in pairs):
        return None
    passed_on = []
    for old, new in pairs:
        if _comparable(old, new) and _may_come_from(old, new):
            old_rows, new_rows = _summaries(old, before.get(mask)), _summaries(new, after.get(mask))
            if old_rows == new_rows and len(set(old_rows)) == len(old_rows):
                return None
            if set(new_rows) <= set(old_rows):
                passed_on.append((old_rows, new_rows))
    if not passed_on:
        return None
    old_columns, new_columns = zip(*passed_on, strict=True)
    if len(set(map(len, old_columns))) > 1 or len(set(map(len, new_columns))) > 1:
        return None
    places = {row: place for place, row in enumerate(zip(*old_columns, strict=True))}
    origins = [places.get(row, -1) for row in zip(*new_columns, strict=True)]
    if not origins or -1 in origins or not len(places) == len(old_columns[0]) == len(keys[i].members or ()):
        return None
    # Once the mask is gone, only the number of keys tells the padding from the real rows.
    if mask in before and mask not in after and len(origins) == len(before[mask]) > len(places):
        origins = origins[: len(places)]
    return origins


def _fields(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    if hasattr(batch, "iloc") and hasattr(batch, "columns"):
        return {name: column.to_numpy() for name, column in batch.items()}
    return dict(enumerate(batch)) if type(batch) is tuple else {0: batch}


def _comparable(old: Any, new: Any) -> bool:
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.ndim and new.ndim):
        return False
    return bool(old.dtype == new.dtype and old.shape[1:] == new.shape[1:] and old.size and new.size)


def _may_come_from(old: Any, new: Any) -> bool:
    """A quick test, which a field that was computed anew fails as a rule: is its first row among the old?"""
    if old.dtype.kind not in "iuf":
        return True
    first = _sample(new[:1])
    return bool(((_sample(old) == first) | (first != first)).all(axis=1).any())


def _sample(column: Any) -> Any:
    rows = column.reshape(len(column), -1)
    return rows[:, :: -(-rows.shape[1] // _COMPARED_VALUES)]


def _summaries(column: Any, mask: Any) -> list[Any]:
    """Something hashable for each real row, which is equal for equal rows."""
    if column.dtype.kind in "OT":
        rows = [cell if isinstance(cell, str | bytes | int) else id(cell) for cell in column.tolist()]
    else:
        rows = [row.tobytes() for row in _sample(column)]
    return list(itertools.compress(rows, np.asarray(mask))) if np.shape(mask) == (len(rows),) else rows
