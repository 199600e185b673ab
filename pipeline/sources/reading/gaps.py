"""Missing cells in a column that was not known to have any.

A masked column of whole numbers gives batches of floats. Were only some of a column's blocks masked, the mask
would spread to whichever items they are joined with, and a batch's dtype would follow the sizes of chunks.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.definition import trees
from pipeline.definition.columns import Columns, Data


class _Stray(np.ma.MaskedArray):
    """Items taken from it are masked only if one of them is missing, as in a batch made of rows."""

    def __getitem__(self, index: Any) -> Any:
        taken = super().__getitem__(index)
        return taken.data if isinstance(taken, _Stray) and not taken.mask.any() else taken


def stray(column: Any) -> Any:
    """`column`, an array or a dict of them, whose missing cells affect only the batches that hold them."""
    return trees.map_leaves(lambda leaf: leaf.view(_Stray) if _turns_to_floats(leaf) else leaf, column)


def settled(data: Data) -> Data:
    """Undo `stray`, for data that will be joined with all the rest, so that every batch is alike."""
    if not isinstance(data, Columns):
        return data
    tree = trees.map_leaves(
        lambda leaf: leaf.view(np.ma.MaskedArray) if isinstance(leaf, _Stray) else leaf, data.tree
    )
    return Columns(tree, len(data))


def _turns_to_floats(leaf: Any) -> bool:
    return isinstance(leaf, np.ma.MaskedArray) and leaf.dtype.kind in "biu"
