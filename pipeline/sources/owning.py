"""Copying what a source hands over, since it may fill the same buffer again for the next item."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.definition import trees

NUMBERS = frozenset({int, float, bool, type(None)})


def own(item: Any) -> Any:
    """`item` with its own copy of each NumPy array, bytearray, dict, list and tuple in it."""
    kind = type(item)
    if kind in NUMBERS or kind is str:
        return item
    if kind is dict:
        return {name: own(value) for name, value in item.items()}
    if isinstance(item, np.ndarray | bytearray):
        return item.copy()
    if kind is list:
        return item.copy() if trees.children(item) is None else [own(value) for value in item]
    if kind is tuple or (isinstance(item, tuple) and hasattr(item, "_make")):
        return trees.rebuild(item, (), [own(value) for value in item])
    return item
