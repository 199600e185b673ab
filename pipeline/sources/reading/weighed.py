"""Keeping the order of a streamed shuffle apart from the way in which files are joined."""

from __future__ import annotations

from typing import Any

from pipeline.data.columns import Columns
from pipeline.data.keys import Index


class Weighed(Columns):
    """A piece's items, which count as the memory of `weight`: the same rows as their file stores them.

    The windows of a streamed shuffle go by that memory. If a filled, widened or hidden column changed it, a
    stored position would stand for other records.
    """

    __slots__ = ("_weight",)

    def __init__(self, tree: Any, weight: Columns) -> None:
        super().__init__(tree, len(weight))
        self._weight = weight

    @property
    def nbytes(self) -> int:
        return self._weight.nbytes

    def take(self, index: Index) -> Columns:
        taken = super().take(index)
        return Weighed(taken.tree, self._weight.take(index)) if isinstance(index, range) else taken
