"""Finds the rows of a batch that cause a fault, by running the step with other rows in their place.

Shapes never change, so every trial uses one compiled program, and a row under trial keeps its position.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MOST_ROWS = 8  # with more bad rows than this, the cause is not in single records
_DONOR_TRIALS = 32


def batch_size(leaves: Sequence[Any]) -> int:
    """The commonest length of the leaves' first axes."""
    lengths = collections.Counter(np.shape(leaf)[0] for leaf in leaves if np.ndim(leaf))
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def find_rows(leaves: Sequence[Any], fails: Callable[[list[Any]], bool]) -> tuple[int, ...]:
    """The rows that each bring the fault about, and without which it goes away. Of equal rows, the first."""
    size = batch_size(leaves)
    columns = {
        place: np.asarray(leaf)
        for place, leaf in enumerate(leaves)
        if np.shape(leaf)[:1] == (size,) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
    seen: dict[bytes, int] = {}
    contents = (b"".join(column[row].tobytes() for column in columns.values()) for row in range(size))
    first_copy = np.array([seen.setdefault(content, row) for row, content in enumerate(contents)])
    distinct = list(seen.values())

    def fails_with(kept: Sequence[int], donors: Sequence[int]) -> bool:
        order = np.where(np.isin(first_copy, kept), np.arange(size), np.resize(donors, size))
        trial = list(leaves)
        for place, column in columns.items():
            trial[place] = column[order]
            if getattr(leaves[place], "committed", False):
                trial[place] = jax.device_put(trial[place], leaves[place].sharding)
        return fails(trial)

    donors = next((part for part in _parts(distinct) if not fails_with(part, part)), None)
    if donors is None:
        return ()
    guilty: list[int] = []
    suspects = [sorted(set(distinct) - set(donors))]
    while suspects and len(guilty) <= MOST_ROWS:
        group = suspects.pop()
        if not fails_with([*group, *donors], donors):
            continue
        if len(group) == 1:
            guilty += group
        else:
            suspects += [group[len(group) // 2 :], group[: len(group) // 2]]
    if not 0 < len(guilty) <= MOST_ROWS or fails_with(sorted(set(distinct) - set(guilty)), donors):
        return ()
    return tuple(guilty)


def _parts(rows: list[int]) -> Iterator[list[int]]:
    """Halves, then quarters and so on: a large healthy part disturbs the batch's statistics the least."""
    groups = collections.deque([rows])
    for _ in range(_DONOR_TRIALS // 2):
        if groups and len(group := groups.popleft()) > 1:
            halves = [group[: len(group) // 2], group[len(group) // 2 :]]
            groups += [half for half in halves if len(half) > 1]
            yield from halves
