"""Choosing a table's columns by name or pattern, and stacking several into one field."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import DataError, did_you_mean


class NoSuchColumn(DataError):
    """An option names a column that the file lacks."""

    def __init__(self, message: str, option: str = "columns") -> None:
        super().__init__(message)
        self.option = option


def matching(patterns: str | Sequence[str], names: Sequence[str], option: str) -> list[str]:
    """The names that each of `patterns` is or matches, in turn."""
    found = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            hint = did_you_mean(pattern, names)
            raise NoSuchColumn(
                f'{option} names "{pattern}", but there is no such column; {hint:.400}', option
            )
        found += matches
    return list(dict.fromkeys(found))


@dataclasses.dataclass(frozen=True)
class Fields:
    """The `columns` and `stack` options of a table."""

    columns: str | Sequence[str] | None
    stack: Mapping[str, str | Sequence[str]] | None

    def plan(self, names: Sequence[str]) -> dict[str, str | list[str]]:
        """Each field of an item, with the column or the list of columns that it is made of."""
        groups = {field: matching(patterns, names, "stack") for field, patterns in (self.stack or {}).items()}
        stacked = {name for group in groups.values() for name in group}
        if self.columns is None:
            single = [name for name in names if name not in stacked]
        else:
            single = matching(self.columns, names, "columns")
        for name in groups.keys() & single:
            raise NoSuchColumn(f'stack would make a field "{name}", but a column has that name', "stack")
        return {**groups, **{name: name for name in single}}


def needed(plan: Mapping[str, str | list[str]]) -> list[str]:
    groups = ([source] if isinstance(source, str) else source for source in plan.values())
    return list(dict.fromkeys(name for group in groups for name in group))


def refuse_stacking(plan: Mapping[str, str | list[str]], others: Sequence[str]) -> None:
    """Raise `NoSuchColumn` if one of `others`, the columns that are not numbers, is to be stacked."""
    for field, source in plan.items():
        for name in others if isinstance(source, list) else ():
            if name in source:
                message = f'column "{name}" cannot be stacked in "{field}": its cells are not all numbers'
                raise NoSuchColumn(message, "stack")


def assemble(plan: Mapping[str, str | list[str]], leaves: Mapping[str, Any]) -> dict[str, Any]:
    refuse_stacking(plan, [name for name, leaf in leaves.items() if not _is_numbers(leaf)])
    return {
        field: leaves[source] if isinstance(source, str) else _stacked([leaves[name] for name in source])
        for field, source in plan.items()
    }


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim == 1 and leaf.dtype.kind in "biuf"


def _stacked(leaves: list[Any]) -> Any:
    filled = [
        np.ma.filled(leaf if leaf.dtype.kind == "f" else leaf.astype(np.float64), np.nan)
        if np.ma.isMaskedArray(leaf)
        else leaf
        for leaf in leaves
    ]
    return np.ascontiguousarray(np.array(filled).T)
