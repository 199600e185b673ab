"""Adapts objects of other libraries: data frames, and data sets that choose their own order."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.data.copies import derives
from pipeline.definition.context import Context
from pipeline.errors import DefinitionError


def without_table(value: Any) -> Any:
    """Convert a pandas, Polars or Arrow table or column to arrays, and return anything else as it is.

    Indexing such an object would give columns, or go by labels, where rows by position are wanted.
    """
    kind: type = type(value)
    if derives(kind, "DataFrame", "pandas"):
        _refuse_repeats(list(value.columns))
        return {name: without_table(column) for name, column in value.items()}
    if derives(kind, "Series", "pandas"):
        plain = isinstance(value.dtype, np.dtype) and value.dtype.kind != "O"
        if plain or not value.hasnans:
            return value.to_numpy()
        cells = value.astype(object).to_numpy(copy=True)
        cells[value.isna().to_numpy()] = None
        return cells
    if derives(kind, "DataFrame", "polars") or derives(kind, "Series", "polars"):
        return without_table(value.to_arrow())
    if any(derives(kind, name, "pyarrow") for name in ("Table", "RecordBatch", "Array", "ChunkedArray")):
        from pipeline.sources.formats.arrow.arrays import to_numpy

        if not hasattr(value, "columns"):
            return to_numpy(value)
        _refuse_repeats(value.column_names)
        return dict(zip(value.column_names, map(to_numpy, value.columns), strict=True))
    return value


def _refuse_repeats(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        raise DefinitionError(f'the table has several columns named "{max(names, key=names.count)}"')


def _parts(data: Any) -> list[Any]:
    """The objects that may decide the order of `data`: itself, and a loader's data set and samplers."""
    if not derives(type(data), "DataLoader", "torch"):
        return [data]
    samplers = data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)
    return [data, data.dataset, *samplers]


def set_epoch(data: Any, epoch: int, context: Context) -> Any:
    """Call any `set_epoch` method of `data`, or of its data set and samplers, and return `data`.

    In a run of one epoch nothing is called, so an epoch that the user has set is kept.
    """
    if context.order_version > 1 and context.repeats:
        for part in _parts(data):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
    return data


def has_own_order(iterable: Any) -> bool:
    """Whether the items of `iterable` may come in another order each time."""
    return any(
        hasattr(part, "set_epoch") or type(part).__name__.endswith("RandomSampler")
        for part in _parts(iterable)
    )
