"""Reading a sequence in memory: a range, list, array, dict of arrays, or anything with a length and an
index.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.definition import columns, trees
from pipeline.definition.columns import Columns, Data
from pipeline.definition.context import Context
from pipeline.definition.keys import Index, Keys, RowKeys, as_array, pick
from pipeline.errors import DefinitionError, StageError, describe_exception
from pipeline.sources.indexed import BLOCK_SECONDS, IndexedReader
from pipeline.sources.owning import own

_SAMPLED = 8


def is_sequence(value: Any) -> bool:
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return indexed and not _derives(value, "IterableDataset", "torch") and not isinstance(value, str | bytes)


def read_sequence(value: Any, context: Context) -> IndexedReader:
    if _derives(value, "DataFrame", "pandas"):
        value = {name: column.to_numpy() for name, column in value.items()}
    if isinstance(value, np.ndarray | Mapping):
        return _ColumnsReader(context, value)
    if isinstance(value, list | tuple):
        return _ListReader(context, list(value))
    if isinstance(value, range) and max(abs(value.start), abs(value.stop)) < 2**62:
        return _RangeReader(context, value)
    return _DataSetReader(context, value)


def _derives(value: Any, name: str, package: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith(package) for cls in type(value).__mro__)


class _SequenceReader(IndexedReader):
    def __init__(self, context: Context, items: Any) -> None:
        super().__init__(context, len(items))
        self.items = items

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        data = self._take(index, epoch)
        return data, RowKeys(self.context.name, index[: len(data)], epoch)

    def _take(self, index: Index, epoch: int) -> Data:
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """A few evenly spaced items stand for the contents."""
        sample = self._take(np.linspace(0, self.total - 1, min(self.total, _SAMPLED)).astype(int), 0)
        return {**super().identity(), "contents": columns.rows_of(sample)}


class _RangeReader(_SequenceReader):
    def _take(self, index: Index, epoch: int) -> Data:
        return Columns(as_array(pick(self.items, index)), len(index))


class _ListReader(_SequenceReader):
    def _take(self, index: Index, epoch: int) -> Data:
        return columns.take(self.items, index)


class _ColumnsReader(_SequenceReader):
    def __init__(self, context: Context, value: Any) -> None:
        tree = _as_columns(value, "")
        lengths = {path: len(leaf) for path, leaf in trees.leaves(tree)}
        if len(set(lengths.values())) > 1:
            raise DefinitionError(f"the source's fields differ in length: {lengths}")
        super().__init__(context, Columns(tree, next(iter(lengths.values()), 0)))

    def _take(self, index: Index, epoch: int) -> Data:
        # An array index copies, so that a function which changes a batch in place leaves the source alone.
        return self.items.take(as_array(index))  # type: ignore[no-any-return]


def _as_columns(value: Any, path: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_columns(field, trees.extend(path, name)) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return columns.objects(value)
    array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    if array.ndim == 0:
        raise DefinitionError(
            f"{trees.field_name(path)} of the source must be an array or a list, not {value!r:.60}"
        )
    return array


class _DataSetReader(_SequenceReader):
    """Calls the user's `__getitem__`, which may be slow, fail, or reuse a buffer."""

    def __init__(self, context: Context, items: Any) -> None:
        super().__init__(context, items)
        # Grain's filter leaves None in the place of what it removed.
        self._has_holes = _derives(items, "MapDataset", "grain")
        self._failed: tuple[int, int, Exception] | None = None

    def identity(self) -> dict[str, Any]:
        return {"length": self.total, "type": type(self.items).__name__}

    def _take(self, index: Index, epoch: int) -> Data:
        rows: list[Any] = []
        keys, deadline = RowKeys(self.context.name, index, epoch), time.perf_counter() + BLOCK_SECONDS
        failed, self._failed = self._failed, None
        if failed is None or failed[:2] != (epoch, index[0]):
            self.context.working_on(lambda: keys[len(rows)])
            failed = self._fill(rows, index, epoch, deadline)
        if failed is not None and rows:
            self._failed = failed
        elif failed is not None:
            error = StageError(describe_exception(failed[2]), key=keys[0])
            error.__cause__ = failed[2]
            self.context.reject(error)
        return rows

    def _fill(
        self, rows: list[Any], index: Index, epoch: int, deadline: float
    ) -> tuple[int, int, Exception] | None:
        for i in index if isinstance(index, range) else index.tolist():
            try:
                item = self.items[i]
            except Exception as error:
                return epoch, i, error
            if item is None and self._has_holes:
                break
            rows.append(own(item))
            if time.perf_counter() > deadline:
                break
        return None
