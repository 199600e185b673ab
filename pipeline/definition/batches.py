"""Stacking items into a batch, and taking a batch apart again."""

from __future__ import annotations

import contextlib
import numbers
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.definition import trees
from pipeline.definition.columns import Columns, Data, objects
from pipeline.definition.keys import ChildKeys, Key, Keys, RowKeys
from pipeline.errors import DataError

_NUMERIC = "biufc"


class Batching(NamedTuple):
    """Says that a stream's items are batches: of `size` rows when full, and padded if there is a mask.

    `shapes` is how many shapes they have by design, each of which costs a compilation. If each row is itself
    a padded batch, `inner_mask` is the mask of that one. `padded_to` lists the sizes of full batches.
    `edited` says that a function has made the batches, so that they may have any form.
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
    each `FIELD`. `last_row_only` says that no other row is padded.
    """

    segments: str | None = None
    last_row_only: bool = False


def stack(data: Data, keys: Keys) -> Any:
    """One tree of arrays from items of the same structure and shapes. Raises `DataError` otherwise.

    `None` among numbers becomes NaN. Text, bytes and other objects go into object arrays.
    """
    if isinstance(data, Columns):
        return data.tree if is_plain(data) else _finish(data.tree, "", keys)
    return _stack(data, "", keys)


def is_plain(columns: Columns) -> bool:
    """Whether any slice of `columns` is a batch as it stands."""
    return all(type(leaf) is np.ndarray and leaf.dtype.kind != "O" for _, leaf in trees.leaves(columns.tree))


def pad(batch: Any, size: int) -> Any:
    """`batch` with its last row repeated until it has `size` rows."""

    def extend(leaf: Any) -> Any:
        if len(leaf) >= size:
            return leaf
        return np.concatenate([leaf, np.repeat(np.asarray(leaf[-1:]), size - len(leaf), axis=0)])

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
    """Which of a batch's rows are not padding, or `None` if the stream is not padded."""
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
            keys = keys.take(index) if keys and (index < len(keys)).all() else None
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
        return objects(leaf)
    return np.asarray(leaf)


def _finish(tree: Any, path: str, keys: Keys) -> Any:
    fields = trees.children(tree)
    if fields is not None:
        values = [_finish(field, trees.extend(path, name), keys) for name, field in fields.items()]
        return trees.rebuild(tree, list(fields), values)
    if tree.dtype.kind == "O":
        return _stack(tree.tolist(), path, keys) if tree.ndim == 1 else tree
    if type(tree) is np.ndarray or not np.ma.isMaskedArray(tree):
        return tree
    if tree.dtype.kind not in _NUMERIC:
        return _stack(Columns(tree, len(tree)).rows(), path, keys)
    if tree.dtype.kind in "iu":
        _refuse_rounding(tree.filled(0), path, keys)
    floats: Any = tree if tree.dtype.kind in "fc" else tree.astype(np.float64)
    return floats.filled(np.nan)


def _stack(values: Sequence[Any], path: str, keys: Keys) -> Any:
    first = values[0]
    kind = type(first)
    fields = None if kind is int or kind is float else trees.children(first)
    if fields is not None:
        return _stack_fields(values, fields, path, keys)
    if kind is int:
        # NumPy takes more than twice as long, since it first goes through them all to choose a dtype.
        with contextlib.suppress(struct.error, TypeError):
            whole = np.empty(len(values), np.int64)
            struct.pack_into(f"{len(values)}q", whole.data, 0, *values)
            return whole
    if kind is not str and kind is not bytes:
        try:
            array = np.array(values)
        except (ValueError, TypeError):
            pass
        else:
            # Integers beyond int64 make NumPy choose floats, which would round them.
            if array.dtype.kind not in "OUS" and not (kind is int and array.dtype.kind == "f"):
                return array
    return _stack_slowly(values, path, keys)


def _stack_fields(values: Sequence[Any], fields: Mapping[Any, Any], path: str, keys: Keys) -> Any:
    nodes: Sequence[Any] = values
    if set(map(type, values)) != {dict}:
        nodes = [trees.children(value) for value in values]
    try:
        if set(map(len, nodes)) != {len(fields)}:
            raise KeyError
        columns = [[node[name] for node in nodes] for name in fields]
    except (KeyError, TypeError):
        i = next(i for i, node in enumerate(nodes) if node is None or node.keys() != fields.keys())
        raise _mismatch(values, 0, i, path, keys) from None
    stacked = [
        _stack(column, trees.extend(path, name), keys) for name, column in zip(fields, columns, strict=True)
    ]
    return trees.rebuild(values[0], list(fields), stacked)


def _stack_slowly(values: Sequence[Any], path: str, keys: Keys) -> Any:
    if set(map(type, values)) <= {str, bytes}:
        return objects(values)
    present = [i for i, value in enumerate(values) if value is not None]
    if all(isinstance(values[i], numbers.Number | np.bool_) for i in present):
        if all(type(value) is int for value in values):
            return objects(values)
        if len(present) < len(values):
            whole = [value if isinstance(value, numbers.Integral) else 0 for value in values]
            _refuse_rounding(objects(whole), path, keys)
        dtype = np.array([values[i] for i in present]).dtype
        if dtype.kind not in _NUMERIC:
            return objects(values)
        return np.array([np.nan if v is None else v for v in values], dtype if dtype.kind in "fc" else float)
    first = present[0]
    shape = _shape(values[first])
    for i, value in enumerate(values):
        if trees.children(value) is not None or _shape(value) != shape or shape is None:
            raise _mismatch(values, first, i, path, keys)
    if not shape:
        return objects(values)
    cells = np.array(values, dtype=object)
    if cells.size == 0:
        return cells
    owners = keys.take(np.repeat(np.arange(len(values)), cells.size // len(values)))
    flat = _stack(cells.ravel().tolist(), path, owners)
    return flat.reshape(cells.shape) if isinstance(flat, np.ndarray) else cells


def _refuse_rounding(whole: np.ndarray[Any, Any], path: str, keys: Keys) -> None:
    if whole.dtype.itemsize < 8:
        return
    for place in np.argwhere((whole > 2**53) | (whole < -(2**53)))[:1]:
        raise DataError(
            f"{trees.field_name(path)} has missing cells, so its batch is floats with NaN, which would round "
            f"{whole[tuple(place)]}; read the field as text, or fill the missing cells first",
            key=keys[place[0]],
        )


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
