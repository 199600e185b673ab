"""Selects columns by name or pattern and stacks them, for all the sources that read tables."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.data import exact
from pipeline.data.columns import Columns
from pipeline.data.keys import Index
from pipeline.errors import did_you_mean
from pipeline.sources.file_source import FileSource
from pipeline.sources.reading.format import NeedsOption

MAX_COLUMNS = 100_000
_HINTED_NAMES = 2000


class TableSource(FileSource):
    """A source whose files have named columns.

    Args:
        columns: The columns to read, as names or as patterns such as `"pixel_*"`, whose matches come in the
            file's order. By default, all.
        stack: Fields that each hold several numeric columns as one array, as `{field: names or pattern}`.
            Those columns are then no fields of their own, unless `columns` names them.
    """

    _: KW_ONLY
    columns: str | Sequence[str] | None = None
    stack: Mapping[str, str | Sequence[str]] | None = None

    def validate(self) -> None:
        if self.columns is not None and not self.columns and not self.stack:
            raise self.refuse("columns is empty, so the items would be too", "columns")
        for field, names in (self.stack or {}).items():
            if not names:
                raise self.refuse(f'stack gives no columns for "{field}"', "stack")


class NoSuchColumn(NeedsOption):
    """An option names a column that the files lack."""

    def __init__(self, message: str, option: str = "columns") -> None:
        super().__init__(message, option)


def matching(
    patterns: str | Iterable[str], names: Collection[str], option: str, hidden: Collection[str] = ()
) -> list[str]:
    """The names that match each of `patterns` in turn. A `hidden` name matches only when spelled out.

    Raises `NoSuchColumn`, which points to `option`, for a pattern that matches nothing.
    """
    known, found = dict.fromkeys(names), []
    for pattern in _listed(patterns):
        matches = [pattern] if pattern in known else _matches(pattern, known, hidden)
        if not matches:
            hint = did_you_mean(pattern, itertools.islice(known, _HINTED_NAMES))
            raise NoSuchColumn(
                f'{option} names "{pattern}", but there is no such column; {hint:.400}', option
            )
        found += matches
    return list(dict.fromkeys(found))


def _listed(patterns: str | Iterable[str]) -> Iterable[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _matches(pattern: str, names: Iterable[str], hidden: Collection[str]) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern) and name not in hidden]


@dataclasses.dataclass(frozen=True)
class Fields:
    """The `columns` and `stack` options of a table."""

    columns: str | Sequence[str] | None
    stack: Mapping[str, str | Sequence[str]] | None

    def plan(self, names: Collection[str], hidden: Collection[str] = ()) -> dict[str, str | list[str]]:
        """Map each field of an item to the column, or the list of stacked columns, that it is made of.

        `names` are the columns of all the files. The `hidden` ones, such as pandas' index, are read only if
        an option spells out their name.
        """
        groups = {
            field: matching(patterns, names, "stack", hidden)
            for field, patterns in (self.stack or {}).items()
        }
        if self.columns is None:
            taken = {*hidden, *itertools.chain(*groups.values())}
            single = [name for name in names if name not in taken]
        else:
            single = matching(self.columns, names, "columns", hidden)
        for name in groups.keys() & single:
            raise NoSuchColumn(f'stack would make a field "{name}", but a column has that name', "stack")
        return {**groups, **{name: name for name in single}}

    def check_file(
        self, plan: Mapping[str, str | list[str]], names: Collection[str], hidden: Collection[str] = ()
    ) -> None:
        """Raise `NoSuchColumn` if a pattern of `stack` matches other columns in a file than in `plan`."""
        for field, patterns in (self.stack or {}).items():
            planned = set(plan[field])
            for pattern in [pattern for pattern in _listed(patterns) if pattern not in planned]:
                in_file = set(_matches(pattern, names, hidden))
                for name in sorted(in_file.symmetric_difference(_matches(pattern, planned, hidden)))[:1]:
                    raise NoSuchColumn(
                        f'"{pattern}" in stack matches column "{name}", which only some of the files have; '
                        "list the columns by name, and one that a file lacks is missing there",
                        "stack",
                    )


def needed(plan: Mapping[str, str | list[str]]) -> list[str]:
    """The columns that must be read to make the fields of `plan`."""
    groups = ([source] if isinstance(source, str) else source for source in plan.values())
    return list(dict.fromkeys(name for group in groups for name in group))


def refuse_stacking(plan: Mapping[str, str | list[str]], others: Sequence[str]) -> None:
    """Raise `NoSuchColumn` if one of `others`, the columns that are not numbers, is to be stacked."""
    refused = set(others)
    for field, source in plan.items():
        for name in source if isinstance(source, list) else ():
            if name in refused:
                message = f'column "{name}" cannot be stacked in "{field}": its cells are not all numbers'
                raise NoSuchColumn(message, "stack")


def assemble(
    plan: Mapping[str, str | list[str]], leaves: Mapping[str, Any], nullable: Collection[str] = ()
) -> dict[str, Any]:
    """Make the fields of `plan` from the columns' arrays. `nullable` names those known to have nulls."""
    stacked = [name for source in plan.values() if isinstance(source, list) for name in source]
    refuse_stacking(plan, [name for name in stacked if not _is_numbers(leaves[name])])
    return {
        field: leaves[source]
        if isinstance(source, str)
        else _stacked([leaves[name] for name in source], any(name in nullable for name in source))
        for field, source in plan.items()
    }


def _is_numbers(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray) or leaf.ndim != 1:
        return False
    if leaf.dtype.kind == "O":
        return all(cell is None or isinstance(cell, int | float | np.number) for cell in leaf.tolist())
    return leaf.dtype.kind in "biuf"


def _stacked(leaves: list[Any], nullable: bool) -> Any:
    """Stack the columns `leaves` into an array for each row.

    A row's dtype does not depend on which other rows are read with it.
    """
    dtype = exact.joined_dtype(list({leaf.dtype for leaf in leaves}))
    others = (leaf for leaf in leaves if leaf.dtype != dtype)
    if dtype is not None and not any(exact.misfits(leaf, dtype).any() for leaf in others):
        matrix: Any = np.ascontiguousarray(np.array(leaves, dtype).T)
        if nulls := any(type(leaf) is not np.ndarray for leaf in leaves):
            matrix = np.ma.MaskedArray(matrix, np.array(list(map(np.ma.getmaskarray, leaves))).T.copy())
        matrix = _with_nan(matrix, nullable)
        if matrix.dtype.kind != "O" and (nullable or not nulls or dtype.kind == "f"):
            return matrix
    rows = map(exact.from_cells, zip(*map(exact.cells, leaves), strict=True))
    return exact.objects([_with_nan(row, nullable) for row in rows])


def _with_nan(values: Any, nullable: bool) -> Any:
    if values.dtype.kind == "O" and np.ma.getmaskarray(values).all():
        return exact.unknown(values.shape)
    return exact.nan_filled(values) if nullable and values.dtype.kind in "biu" else exact.filled(values)


class WeightedColumns(Columns):
    """Columns whose `nbytes` is that of `weight`, which holds the same rows as their own file stores them.

    A streamed shuffle fills its windows up to a number of bytes. Joining files may add, widen or hide
    columns. If that changed the rows' size, the windows would change, and a stored position would refer to
    other records.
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
        return WeightedColumns(taken.tree, self._weight.take(index)) if isinstance(index, range) else taken
