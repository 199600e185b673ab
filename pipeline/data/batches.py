"""Stacking items into a batch, and taking a batch apart again."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import buffers, exact, trees
from pipeline.data.columns import Columns, Data
from pipeline.data.keys import ChildKeys, Key, Keys, RowKeys
from pipeline.errors import DataError


class Batching(NamedTuple):
    """Says that a stream's items are batches, and of what form. `Stage.batching` returns one.

    Attributes:
        size: The number of rows in a full batch, if it is known.
        mask_field: For padded batches, the boolean field that marks the real rows.
        shapes: How many shapes the batches have by design. Each costs a compilation.
        inner_mask: If each row is itself a padded batch, the mask field of that one.
        padded_to: The sizes of full batches, where there are several.
        edited: Whether a function has made the batches, so that they may have any form.

    Example:
        from pipeline.extend import Batching

        Batching(size=32, mask_field="valid")
    """

    size: int | None = None
    mask_field: str | None = None
    shapes: int = 1
    inner_mask: str | None = None
    padded_to: tuple[int, ...] = ()
    edited: bool = False


class TokenPadding(NamedTuple):
    """Says that a stage fills sequences up to a fixed length, and which fields tell their real tokens.

    Segment 0 of the field `segments` is padding. Without that field, `FIELD_length` counts the real tokens of
    each `FIELD`, along the axis of an item's array that `axes` gives for all fields or by name.
    `last_row_only` says that no other row is padded.
    """

    segments: str | None = None
    last_row_only: bool = False
    axes: int | Mapping[str, int] = 0

    def axis_of(self, name: str) -> int:
        return self.axes if isinstance(self.axes, int) else self.axes.get(name, 0)


def stack(data: Data, keys: Keys, nullable: Any = None) -> Any:
    """Stack items into one tree of arrays. Raises `DataError` unless they have the same structure and shapes.

    A field that is `None`, or that a dict lacks, is missing: NaN among numbers and NaT among times. Text,
    bytes, other objects and numbers that no one dtype holds exactly go into object arrays. The fields in
    `nullable`, a tree of a `Schema`, get the form that they have with missing cells even if there are none.
    """
    if isinstance(data, Columns):
        batch = data.tree if is_plain(data) else _finish(data.tree, "", keys)
    else:
        batch = _stack(data, "", keys)
    return batch if nullable is None else _as_nullable(batch, nullable, len(data))


def is_plain(columns: Columns) -> bool:
    """Whether every column is a plain array without objects, so that a slice is already a batch."""
    return all(type(leaf) is np.ndarray and leaf.dtype.kind != "O" for _, leaf in trees.leaves(columns.tree))


def pad(batch: Any, size: int) -> Any:
    """`batch` with its last row repeated until it has `size` rows."""

    def extend(leaf: Any) -> Any:
        if len(leaf) >= size:
            return leaf
        return np.asanyarray(leaf)[np.minimum(np.arange(size), len(leaf) - 1)]

    return trees.map_leaves(extend, batch)


def as_columns(batch: Any, key: Key) -> Columns:
    """A batch's leaves as host arrays. Raises `DataError` unless they agree on the first axis."""
    batch = trees.map_leaves(_as_array, batch)
    length, first = None, ""
    for path, leaf in trees.leaves(batch):
        if leaf.ndim == 0:
            raise DataError(f"{trees.field_name(path)} has no first axis, so this is not a batch", key=key)
        if length is None:
            length, first = len(leaf), path
        elif len(leaf) != length:
            raise DataError(f'field "{path}" has {len(leaf)} rows but field "{first}" has {length}', key=key)
    return Columns(batch, length or 0)


def real_rows(batch: Any, length: int, key: Key, batching: Batching | None) -> np.ndarray[Any, Any] | None:
    """Return a mask of the batch's rows that are not padding, or `None` if the stream is not padded."""
    if batching is None or batching.mask_field is None:
        return None
    if isinstance(batch, Mapping) and batching.mask_field in batch:
        return np.asarray(batch[batching.mask_field], bool)
    # A function has dropped the mask, but the keys still say how many rows are real.
    padded = key.members is not None and length in (batching.size, *batching.padded_to)
    return np.arange(length) < (len(key.members or ()) if padded else length)


def unstack(batch: Any, key: Key, batching: Batching | None) -> tuple[Columns, Keys]:
    """The rows of a batch and their keys, without the padding and its mask."""
    columns = as_columns(batch, key)
    real = real_rows(columns.tree, len(columns), key, batching)
    keys = key.members
    if real is not None and batching is not None:
        if isinstance(columns.tree, dict):
            columns.tree.pop(batching.mask_field, None)
        if not real.all():
            index = np.flatnonzero(real)
            columns = columns.take(index)
            if keys is not None and len(keys) != len(index):
                keys = keys.take(index) if (index < len(keys)).all() else None
    if keys is None or len(keys) != len(columns):
        keys = ChildKeys(_repeated(key, len(columns)), range(len(columns)))
    return columns, keys


def _repeated(key: Key, count: int) -> Keys:
    lines = None if key.line is None else np.full(count, key.line)
    keys: Keys = RowKeys(key.source, np.full(count, key.row), key.epoch, key.file, key.part, lines)
    for child in key.child:
        keys = ChildKeys(keys, np.full(count, child))
    return keys


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf
    if isinstance(leaf, list) and not all(isinstance(value, numbers.Number) for value in leaf):
        return exact.objects(leaf)
    return exact.as_array(leaf)


def _finish(tree: Any, path: str, keys: Keys) -> Any:
    fields = trees.children(tree)
    if fields is not None:
        values = [_finish(field, trees.extend(path, name), keys) for name, field in fields.items()]
        return trees.rebuild(tree, list(fields), values)
    if tree.ndim == 1 and tree.dtype.kind == "O":
        return _stack(exact.cells(tree), path, keys)
    return _without_mask(exact.restored(tree) if tree.ndim == 1 else tree)


def _without_mask(array: Any) -> Any:
    if type(array) is np.ndarray or not np.ma.isMaskedArray(array):
        return array
    if not array.mask.any():
        return array.data
    # Drop the dtype if all cells are missing. Rows could not show it, and both forms must give one batch.
    if (array.ndim == 1 or array.dtype.kind == "O") and array.mask.all():
        return exact.unknown(array.shape)
    return exact.filled(array)


def _as_nullable(batch: Any, nullable: Any, length: int) -> Any:
    unknown = batch is None or (
        type(batch) is exact.NanFilled and batch.original.kind == "O" and batch.ndim == 1
    )
    if isinstance(nullable, Mapping):
        node = {} if unknown else batch
        fields = trees.children(node)
        if fields is None:
            return batch
        names = [*fields, *(name for name in nullable if name not in fields and isinstance(node, Mapping))]
        values = [
            _as_nullable(fields.get(name), nullable[name], length) if name in nullable else fields[name]
            for name in names
        ]
        return trees.rebuild(node, names, values)
    if unknown:
        return exact.filled(exact.missing((length, *nullable.shape), nullable.base))
    return exact.nan_filled(batch) if type(batch) is np.ndarray and batch.dtype.kind in "biu" else batch


def _stack(values: Sequence[Any], path: str, keys: Keys) -> Any:
    first = values[0]
    kind = type(first)
    fields = None if kind is int or kind is float else trees.children(first)
    if fields is not None:
        return _stack_fields(values, 0, path, keys)
    if kind is int and (whole := exact.as_int64(values)) is not None:
        return whole
    if buffers.is_large_row(first) and (stacked := buffers.stack(values)) is not None:
        return stacked
    if kind is not str and kind is not bytes:
        try:
            array = np.array(values)
        except (ValueError, TypeError, OverflowError):
            pass
        else:
            if _is_faithful(array, values):
                return array
    return _stack_slowly(values, path, keys)


def _is_faithful(array: Any, values: Sequence[Any]) -> bool:
    """Whether NumPy cannot have changed any of `values`, or dropped a mask, in making `array` of them."""
    dtype = array.dtype
    if dtype.kind in "OUST":
        return False
    for kind in set(map(type, values)) if array.ndim > 1 else ():
        if kind is not np.ndarray and issubclass(kind, np.ndarray):
            return False
    if dtype.kind in "biuV" or dtype.itemsize < 8:
        return True
    if type(values[0]) in (int, float, list):
        return exact.is_exact(array)
    return len({getattr(value, "dtype", None) for value in values}) == 1


def _stack_fields(values: Sequence[Any], first: int, path: str, keys: Keys) -> Any:
    nodes: Sequence[Any] = values
    if set(map(type, values)) != {dict}:
        nodes = [trees.children(value) for value in values]
    names = list(nodes[first])
    try:
        if set(map(len, nodes)) != {len(names)}:
            raise KeyError
        columns = [[node[name] for node in nodes] for name in names]
    except (KeyError, TypeError):
        for i, (value, node) in enumerate(zip(values, nodes, strict=True)):
            by_name = isinstance(value, Mapping) and isinstance(values[first], Mapping)
            alike = by_name or (node is not None and node.keys() == nodes[first].keys())
            # Only a field can be missing. An item that is `None` is a function's mistake.
            if not alike and (value is not None or not path):
                raise _mismatch(values, first, i, path, keys) from None
        nodes = [node or {} for node in nodes]
        names = list({name: None for node in nodes for name in node})
        columns = [[node.get(name) for node in nodes] for name in names]
    stacked = [
        _stack(column, trees.extend(path, name), keys) for name, column in zip(names, columns, strict=True)
    ]
    return trees.rebuild(values[first], names, stacked)


def _stack_slowly(values: Sequence[Any], path: str, keys: Keys) -> Any:
    kinds = set(map(type, values))
    if kinds <= {str, bytes, type(None)} and kinds != {type(None)}:
        return exact.objects(values)
    first = next((i for i, value in enumerate(values) if value is not None), None)
    if first is None:
        return exact.unknown(len(values))
    if trees.children(values[first]) is not None:
        return _stack_fields(values, first, path, keys)
    shape = _shape(values[first])
    for i, value in enumerate(values):
        if value is None and (path or not shape):
            continue
        if trees.children(value) is not None or _shape(value) != shape or shape is None:
            raise _mismatch(values, first, i, path, keys)
    if not shape:
        return _without_mask(exact.from_cells(values))
    rows = [exact.missing(shape) if value is None else exact.as_array(value) for value in values]
    array = _without_mask(exact.concatenate([row[None] for row in rows]))
    return array.astype(object) if array.dtype.kind in "UST" else array


def _shape(value: Any) -> tuple[int, ...] | None:
    try:
        return np.shape(value) if isinstance(value, list) or hasattr(value, "shape") else ()
    except ValueError:
        return None


def _form(value: Any) -> str:
    fields = trees.children(value)
    if isinstance(value, Mapping):
        return f"has the fields {list(value)}"
    if fields is not None:
        return f"is a {type(value).__name__} of {len(fields)}"
    shape = _shape(value)
    if shape is None:
        return "is a list of lists of unequal lengths"
    return "is None" if value is None else f"is {shape}" if shape else f"is a single {type(value).__name__}"


def _mismatch(values: Sequence[Any], first: int, odd: int, path: str, keys: Keys) -> DataError:
    message = f"{trees.field_name(path)} {_form(values[odd])} in {keys[odd]}"
    if first != odd:
        message += f" but {_form(values[first]).removeprefix('is ')} in {keys[first]}"
    return DataError(message, key=keys[odd])
