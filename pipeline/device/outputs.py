"""Signs that a function's values for each row are wrong, though they can be averaged or written."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.data import trees
from pipeline.data.keys import Key
from pipeline.definition.context import Context


@dataclasses.dataclass
class _Found:
    first: Key
    rows: int = 0


class NonFinite:
    """Counts the rows in which each output of the function `name` holds a NaN or an infinity."""

    def __init__(self, context: Context, name: str) -> None:
        self._context, self._name = context, name
        self._found: dict[str, _Found] = {}
        self._warned: set[str] = set()
        self._rows = 0

    def start(self) -> None:
        self._found, self._rows = {}, 0

    def see(self, outputs: Any, rows: int, key_of: Callable[[int], Key]) -> None:
        """`outputs` are on the host, without padded rows, and with padded tokens masked."""
        self._rows += rows
        for path, values in trees.leaves(outputs):
            if path in self._warned or not jnp.issubdtype(values.dtype, jnp.inexact):
                continue
            if not (finite := np.isfinite(np.ma.filled(values, 0))).all():
                bad = np.flatnonzero(~finite.reshape(rows, -1).all(axis=1))
                if path not in self._found:
                    self._found[path] = _Found(key_of(int(bad[0])))
                self._found[path].rows += len(bad)

    def warn(self, when: str) -> None:
        """Each output is warned of once in a run. `when` says which rows have been counted."""
        while self._found:
            path = next(iter(self._found))
            found = self._found.pop(path)
            self._warned.add(path)
            self._context.warn(
                f'{self._name}\'s output "{path}" is not finite in {found.rows:,} of the {self._rows:,} rows '
                f"{when}; the first is {found.first}"
            )


def crossed(function: Callable[[Any], Any], batch: Any, outputs: Any) -> list[tuple[str, tuple[int, ...]]]:
    """The path and shape of each of `outputs` that has a second axis which grows with the batch."""
    suspects = {
        path: leaf.shape
        for path, leaf in trees.leaves(outputs)
        if leaf.shape[0] > 1 and leaf.shape[0] in leaf.shape[1:]
    }
    if not suspects:
        return []
    # A sequence may be as long as the batch by chance, but it would not grow with it.
    doubled = jax.tree.map(lambda a: jax.ShapeDtypeStruct((2 * len(a), *a.shape[1:]), a.dtype), batch)
    try:
        larger = {path: leaf.shape for path, leaf in trees.leaves(jax.eval_shape(function, doubled))}
    except Exception:  # The function is written for one batch size, so there is no telling.
        return []
    return [(path, shape) for path, shape in suspects.items() if larger.get(path, shape)[1:] != shape[1:]]


def other_padding(leaf: np.ndarray[Any, Any], real: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """`leaf` with other values in the rows that are not `real`, unless it marks them, as a mask does."""
    padding = np.setdiff1d(np.arange(len(leaf)), real)
    changed = leaf.copy()
    if agree(leaf[padding], leaf[real[-1]]):
        changed[padding] = leaf[padding] == 0
    return changed


def agree(one: Any, other: Any) -> bool:
    """Whether two trees of arrays are equal, but for the rounding that differs between calls on a GPU."""
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(
        np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
        if jnp.issubdtype(a.dtype, jnp.inexact)
        else (a == b).all()
        for a, b in pairs
    )
