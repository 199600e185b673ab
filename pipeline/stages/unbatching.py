"""`unbatch`: splits a batch into rows, in whatever form a function left it: arrays, lists or a table."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from pipeline.data import batches, trees
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Marks, Position
from pipeline.data.columns import Columns
from pipeline.data.copies import derives
from pipeline.data.exact import objects
from pipeline.data.keys import Key, Keys
from pipeline.data.position import having_read
from pipeline.definition.context import Context
from pipeline.definition.nodes import Stage
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.objects.adapters import without_table

_CHECKSUMS = 1 << 32
_TABLES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch"))


@register
class Unbatch(Stage, kind="unbatch"):
    """Split each batch into its rows, without its padding. The rows get their own keys back.

    Example:
        Pipeline(range(10)).batch(4).map(np.sqrt).unbatch()
    """

    keeps_fields = True

    def batching(self, upstream: Batching | None) -> None:
        return None

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        """Yield the rows of each batch.

        `state` is how many of the first rows were already yielded, and the checksum of their keys. They may
        now be in several batches, if those have become smaller.
        """
        skip, checksum = state if isinstance(state, list) else (state or 0, None)
        for chunk in chunks:
            if not len(chunk):
                owed = [skip, checksum] if skip else 0
                yield chunk.with_state(context.name, lambda _, owed=owed: owed)  # type: ignore[misc]
            for i, batch in enumerate(chunk.rows()):
                data, keys = batch_rows(batch, chunk.keys[i], context.batching)
                skipped = min(skip, len(data))
                skip -= skipped
                if skipped and checksum is not None:
                    checksum = (checksum - _checksum(keys, skipped)) % _CHECKSUMS
                    if checksum and not skip:
                        context.input_changed("the batch that it had begun now starts with other rows")
                if not skip:
                    marks = _row_marks(context.name, chunk.marks, i, keys)
                    yield Chunk(data, keys, marks).slice(skipped, len(data))


def _row_marks(name: str, marks: Marks, batch: int, keys: Keys) -> Marks:
    def position(i: int) -> Position:
        if i == len(keys):
            return marks(batch + 1)
        return having_read({**marks(batch), name: [i, _checksum(keys, i)] if i else 0}, marks(batch + 1))

    return position


def _checksum(keys: Keys, count: int) -> int:
    return int(keys.take(range(count)).hashes().sum()) % _CHECKSUMS


def is_one_row(batch: Any) -> bool:
    """Whether a function has reduced the batch to single values, such as its mean."""
    return not any(map(_is_column, _fields(batch)))


def is_table(kind: type) -> bool:
    return any(derives(kind, name, library) for library, name in _TABLES)


def batch_rows(batch: Any, key: Key, batching: Batching | None) -> tuple[Columns, Keys]:
    """Split a batch into its real rows and their keys. A field with a single value goes in every row."""
    batch = _as_arrays(batch)
    if not is_one_row(batch):
        batch = _as_columns(batch, "", _count_rows(batch, key, batching), key, batching)
    return batches.unstack(batch, key, batching)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | range) or bool(getattr(value, "shape", ())) or _is_arrow(value)


def _is_arrow(value: Any) -> bool:
    return type(value).__module__.startswith("pyarrow") and hasattr(value, "slice")


def _branches(node: Any) -> Any:
    """Like `trees.children`, but a list may be a column, so it is not entered."""
    return None if isinstance(node, list) else trees.children(node)


def _fields(node: Any) -> Iterator[Any]:
    if (branches := _branches(node)) is None:
        yield node
    else:
        for branch in branches.values():
            yield from _fields(branch)


def _as_arrays(node: Any) -> Any:
    """`node` with arrays in the place of the tables and columns of other libraries."""
    if isinstance(node, np.ndarray):
        return {name: np.asarray(node[name]) for name in node.dtype.names} if node.dtype.names else node
    if (branches := _branches(node)) is not None:
        return trees.rebuild(node, list(branches), [_as_arrays(branch) for branch in branches.values()])
    if derives(type(node), "DataFrame", "pandas"):
        # A named index is data, such as the groups of a `groupby`.
        named = [name for name in node.index.names if name is not None and name not in node.columns]
        node = node.reset_index(named) if named else node
    return list(node) if isinstance(node, range) else without_table(node)


def _stacked_rows(values: list[Any]) -> int | None:
    """Return the row count if `values` looks like a list that `batch` stacked by element, else None."""
    if trees.children(values) is None:
        return None
    firsts = {getattr(leaf, "shape", ())[:1] for _, leaf in trees.leaves(values)}
    return next(iter(firsts.pop()), None) if len(firsts) == 1 else None


def _count_rows(batch: Any, key: Key, batching: Batching | None) -> int:
    """The number of rows. A list of arrays may hold one array for each row, or one for each column."""
    columns = list(filter(_is_column, _fields(batch)))
    for column in columns:
        if not isinstance(column, list) or _stacked_rows(column) is None:
            return len(column)
    stacked = _stacked_rows(columns[0]) or 0
    if batching is None or not batching.edited:
        return stacked
    usual = (len(key.members or ()), *((batching.size, *batching.padded_to) if batching.mask_field else ()))
    return stacked if stacked in usual else len(columns[0])


def _as_columns(node: Any, path: str, rows: int, key: Key, batching: Batching | None) -> Any:
    if type(node) is tuple and len(node) == rows > 0 and path and is_one_row(node):
        raise DataError(
            f"{trees.field_name(path)} is a tuple of {rows}, in a batch of {rows}, so it could be a "
            "column or a constant; return list(value) for a column, or repeat it for each row",
            key=key,
        )
    branches = _branches(node)
    if isinstance(node, list):
        if _stacked_rows(node) != rows:
            return objects(node)
        if len(node) == rows > 1 and batching is not None and batching.edited:
            raise DataError(
                f"{trees.field_name(path)} is a list of {rows} arrays of {rows}, in a batch of {rows}, so "
                "either axis could be the rows; return np.stack(...) of it for an array a row, or a tuple "
                "for an array a column",
                key=key,
            )
        branches = trees.children(node)
    if branches is not None:
        columns = [
            _as_columns(branch, trees.extend(path, name), rows, key, batching)
            for name, branch in branches.items()
        ]
        return trees.rebuild(node, list(branches), columns)
    if _is_column(node):
        return node
    return np.repeat(np.asarray(node), rows) if hasattr(node, "dtype") else objects([node] * rows)
