"""A table that is laid out for picking rows at random."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.data import exact, trees
from pipeline.data.columns import Columns, Data

_CACHED_BYTES = 1 << 18


class Packed:
    """Numeric columns of one dtype lie side by side, so a row costs one cache miss, not one a column."""

    def __init__(self, layout: Any, parts: list[dict[str, Any]], lengths: list[int]) -> None:
        self._layout = layout
        self._paths = list(parts[0])
        self._length = sum(lengths)
        groups: dict[Any, list[str]] = {}
        for path, first in parts[0].items():
            alike = all(type(part[path]) is np.ndarray and part[path].dtype == first.dtype for part in parts)
            if alike and first.ndim == 1 and first.dtype.kind in "biuf":
                groups.setdefault(first.dtype, []).append(path)
        # Each part's arrays are let go as they are copied, so the table is never in memory twice.
        self._matrices = [
            (paths, self._matrix(dtype, paths, parts, lengths)) for dtype, paths in groups.items()
        ]
        self._others = {
            path: exact.concatenate([part.pop(path) for part in parts]) for path in list(parts[0])
        }

    @classmethod
    def of(cls, parts: list[Data]) -> Packed | None:
        """`parts` as one table, emptying the list; `None` unless they are tables with the same fields."""
        tables = [part for part in parts if isinstance(part, Columns)]
        if not tables or len(tables) < len(parts):
            return None
        fields = [dict(trees.leaves(table.tree)) for table in tables]
        shapes = [{path: leaf.shape[1:] for path, leaf in field.items()} for field in fields]
        # A column named "a.b" has the same path as the field b of a column a.
        if shapes.count(shapes[0]) < len(shapes) or len(shapes[0]) < len(list(trees.leaves(tables[0].tree))):
            return None
        layout, lengths = trees.map_leaves(lambda _: None, tables[0].tree), list(map(len, tables))
        del tables, parts[:]
        return cls(layout, fields, lengths)

    def __len__(self) -> int:
        return self._length

    def take(self, index: np.ndarray[Any, Any]) -> Columns:
        leaves = Columns(self._others, self._length).take(index).tree
        for paths, matrix in self._matrices:
            leaves.update(zip(paths, np.ascontiguousarray(matrix.take(index, axis=0).T), strict=True))
        ordered = map(leaves.__getitem__, self._paths)
        return Columns(trees.map_leaves(lambda _: next(ordered), self._layout), len(index))

    def _matrix(self, dtype: Any, paths: list[str], parts: list[dict[str, Any]], lengths: list[int]) -> Any:
        matrix = np.empty((self._length, len(paths)), dtype)
        step, done = max(512, _CACHED_BYTES // (len(paths) * dtype.itemsize)), 0
        for part, length in zip(parts, lengths, strict=True):
            leaves, rows = [part.pop(path) for path in paths], matrix[done : done + length]
            for at in range(0, length, step):
                rows[at : at + step] = np.array([leaf[at : at + step] for leaf in leaves]).T
            done += length
        return matrix
