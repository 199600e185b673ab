"""Storage in which items come and go in any order, each copied once on the way in and once on the way out."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.data import exact, trees
from pipeline.data.columns import Columns, Data, objects, rows_of

Array = np.ndarray[Any, Any]


class Slots:
    """Room for up to `limit` items, allocated as needed. They stay in columns while their fields match."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._store = Columns(objects([]), 0)
        self._layout: list[Any] | None = None
        self._free: Array = np.arange(0)

    def put(self, data: Data) -> Array:
        """Store the items, and return their slots."""
        layout = _layout(data)
        if not len(self._store) and isinstance(data, Columns):
            self._store, self._layout = data.take(np.arange(0)), layout
        elif self._layout is not None and layout != self._layout:
            self._hold_rows()
        if len(self._free) < len(data):
            self._grow(len(data) - len(self._free))
        slots, self._free = self._free[: len(data)], self._free[len(data) :]
        if self._layout is None or not isinstance(data, Columns):
            self._store.tree[slots] = objects(rows_of(data))
            return slots
        incoming = (leaf for _, leaf in trees.leaves(data.tree))

        def write(stored: Array) -> Array:
            leaf = next(incoming)
            stored = _masked_like(leaf, stored)
            stored[slots] = leaf
            return stored

        self._store.tree = trees.map_leaves(write, self._store.tree)
        return slots

    def pop(self, slots: Array) -> Data:
        """Take out the items in `slots`."""
        taken = self._store.take(slots)
        self._free = np.concatenate([self._free, slots])
        for _, leaf in trees.leaves(self._store.tree):
            if leaf.dtype.kind == "O":
                leaf[slots] = None
        return taken if self._layout is not None else taken.rows()

    def _hold_rows(self) -> None:
        used = np.setdiff1d(np.arange(len(self._store)), self._free)
        rows = np.empty(len(self._store), object)
        rows[used] = objects(self._store.take(used).rows())
        self._store, self._layout = Columns(rows, len(rows)), None

    def _grow(self, least: int) -> None:
        old = len(self._store)
        new = max(old + least, min(2 * old, self._limit))

        def longer(leaf: Array) -> Array:
            grown = np.empty_like(np.ma.getdata(leaf), order="C", shape=(new, *leaf.shape[1:]))
            grown = _masked_like(leaf, grown)
            grown[:old] = leaf
            return grown

        self._store = Columns(trees.map_leaves(longer, self._store.tree), new)
        self._free = np.concatenate([self._free, np.arange(old, new)])


def _masked_like(leaf: Array, store: Array) -> Array:
    """`store`, able to hold the missing cells of `leaf`."""
    masked = isinstance(leaf, np.ma.MaskedArray) and not isinstance(store, np.ma.MaskedArray)
    return store.view(np.ma.MaskedArray) if masked else store


def _layout(data: Data) -> list[Any] | None:
    if not isinstance(data, Columns):
        return None
    return [type(data.tree), *((path, exact.form(leaf)) for path, leaf in trees.leaves(data.tree))]
