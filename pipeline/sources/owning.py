"""Copying what a source hands over, since it may fill the same buffer again for the next item."""

from __future__ import annotations

import collections
import copy
import dataclasses
from typing import Any

import numpy as np

from pipeline.definition import trees

NUMBERS = frozenset({int, float, bool, type(None)})


def own(item: Any) -> Any:
    """`item` with its own copy of each array, tensor, bytearray, dict, list, tuple and dataclass in it."""
    kind = type(item)
    if kind in NUMBERS or kind is str or kind is bytes:
        return item
    if kind is dict:
        return {name: own(value) for name, value in item.items()}
    if isinstance(item, np.ndarray | bytearray):
        return item.copy()
    if kind is list:
        return item.copy() if trees.children(item) is None else [own(value) for value in item]
    if kind is tuple or (isinstance(item, tuple) and hasattr(item, "_make")):
        return trees.rebuild(item, (), [own(value) for value in item])
    if isinstance(item, dict):
        item = copy.copy(item)
        item.update({name: own(value) for name, value in item.items()})
    elif derives(kind, "Tensor", "torch"):
        return (item.detach() if item.requires_grad else item).clone()
    elif isinstance(item, collections.UserDict):
        item = copy.copy(item)
        item.data = own(item.data)
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(item, field.name, own(getattr(item, field.name)))
    return item


def derives(kind: type, name: str, package: str) -> bool:
    """Whether `kind` comes from the class `name` of `package`, which need not be imported to tell."""
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == package for cls in kind.__mro__)
