"""The base class of `bucket` and `pack`, which finds the sequences in a chunk of items."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import exact
from pipeline.data.batches import TokenPadding
from pipeline.data.borrowed import BorrowedColumns, read_only_tree
from pipeline.data.columns import Columns, Data, rows_of
from pipeline.data.copies import IMMUTABLE
from pipeline.definition.nodes import Stage
from pipeline.definition.options import Size
from pipeline.errors import DataError, did_you_mean

Array = np.ndarray[Any, Any]

BARE_FIELD = "tokens"
_LONG_LIST = 32
_DTYPE = operator.attrgetter("dtype")
_NDIM = operator.attrgetter("ndim")


class TokenColumns(NamedTuple):
    """Consecutive items that have the same fields, of which the same ones are sequences.

    Attributes:
        fields: The names of all the fields, in the items' order.
        arrays: For each field that is a sequence, the array of each item. They must not be changed.
        lengths: The lengths of `arrays`.
        others: The items' other fields.
        forms: Each sequence's name, dtype and further axes, if those are the same in all the items.
    """

    fields: Sequence[str]
    arrays: dict[str, list[Array]]
    lengths: dict[str, list[int]]
    others: Data
    forms: list[Any] | None


class SequenceStage(Stage):
    """A stage that gathers sequences of different lengths into arrays of a fixed shape.

    Args:
        fields: The fields that hold the sequences. By default, every list or array of numbers. An item that
            is itself a sequence is read as `{"tokens": item}`.
        pad_value: What to pad with: a mapping by field, such as `{"labels": -100}`, or one number. One number
            is used for the tokens only, and masks, weights and positions beside them get 0.
    """

    _: KW_ONLY
    fields: str | Sequence[str] | None = None
    pad_value: int | float | Mapping[str, int | float] = 0
    window: Size | None = None

    def validate(self) -> None:
        if self.fields is not None and not self.fields:
            raise self.refuse("fields must name at least one field", "fields")

    def named_fields(self) -> Collection[str] | None:
        """The fields that hold the sequences, or `None` if those are found by their values."""
        return [self.fields] if isinstance(self.fields, str) else self.fields

    def sequence_axes(self) -> int | Mapping[str, int]:
        """The axis along which the sequences run, for all fields or by name."""
        return 0

    def axis_of(self, name: str) -> int:
        return TokenPadding(axes=self.sequence_axes()).axis_of(name)

    def sequences(self, data: Data) -> Iterator[TokenColumns]:
        """Yield the sequences of all the items, in as few groups as their fields allow.

        Each array has the axis of its sequence first. A bad item raises `DataError`, after the items before
        it have been yielded.
        """
        if isinstance(data, Columns) and (whole := self._of_columns(data)) is not None:
            yield whole
            return
        alike: list[tuple[dict[str, Array], Mapping[str, Any]]] = []
        layout = None
        named, moves = self.named_fields(), self.sequence_axes() != 0
        for row in rows_of(data):
            try:
                found, item = self._of_item(row, named)
                if moves:
                    found = {name: self._axis_first(name, array) for name, array in found.items()}
            except DataError:
                yield from _joined(alike)
                raise
            if (own := (*found, None, *item)) != layout:
                yield from _joined(alike)
                alike, layout = [], own
            alike.append((found, item))
        yield from _joined(alike)

    def _of_columns(self, data: Columns) -> TokenColumns | None:
        """The sequences of `data`, or `None` unless whole columns show that all items are like the first."""
        tree = read_only_tree(data)
        named = self.named_fields()
        found, first = self._of_item(Columns(tree, len(data)).take(range(1)).rows()[0], named)
        if any(map(self.axis_of, found)):
            return None
        tree = {BARE_FIELD: tree} if isinstance(tree, np.ndarray) else tree
        if type(tree) is not dict or not all(type(tree.get(name)) is np.ndarray for name in found):
            return None
        others = {name: column for name, column in tree.items() if name not in found}
        if named is None and any(map(_may_hold_sequences, others.values())):
            return None
        kind = BorrowedColumns if isinstance(data, BorrowedColumns) else Columns
        arrays = {name: exact.cells(tree[name]) for name in found}
        if (forms := _forms(arrays)) is None:
            return None
        return TokenColumns(list(first), arrays, _lengths(arrays), kind(others, len(data)), forms)

    def _axis_first(self, name: str, array: Array) -> Array:
        axis = self.axis_of(name)
        if not -array.ndim <= axis < array.ndim:
            raise DataError(
                f'field "{name}" has the shape {array.shape}, so it has no axis {axis}; give axis a mapping '
                "by field, or -1 for the last axis of each"
            )
        return np.moveaxis(array, axis, 0) if axis % array.ndim else array

    def _of_item(
        self, item: Any, named: Collection[str] | None
    ) -> tuple[dict[str, Array], Mapping[str, Any]]:
        """The item's sequences by name, and the whole item as a dict."""
        if type(item) is not dict and not isinstance(item, Mapping):
            if _as_sequence(item) is None:
                raise DataError(f"the item must be a dict or a sequence of numbers, but {_describe(item)}")
            item = {BARE_FIELD: item}
        if named is None:
            found = {
                name: array for name, value in item.items() if (array := _as_sequence(value)) is not None
            }
            if not found:
                missing = "".join(f'; "{name}" is missing' for name, value in item.items() if value is None)
                raise DataError(f"none of the fields {list(item)} is a list or an array of numbers{missing}")
            return found, item
        found = {}
        for name in named:
            if name not in item:
                raise DataError(f'there is no field "{name}"; {did_you_mean(name, map(str, item))}')
            if (array := _as_sequence(item[name])) is None:
                raise DataError(f'field "{name}" must be a sequence of numbers, but {_describe(item[name])}')
            found[name] = array
        return found, item


def _joined(alike: list[tuple[dict[str, Array], Mapping[str, Any]]]) -> Iterator[TokenColumns]:
    if alike:
        names, fields = alike[0]
        others: list[dict[str, Any]] = [{}] * len(alike)
        if rest := [name for name in fields if name not in names]:
            others = [{name: item[name] for name in rest} for _, item in alike]
        arrays = {name: [found[name] for found, _ in alike] for name in names}
        yield TokenColumns(list(fields), arrays, _lengths(arrays), others, _forms(arrays))


def _lengths(fields: dict[str, list[Array]]) -> dict[str, list[int]]:
    return {name: list(map(len, arrays)) for name, arrays in fields.items()}


def _forms(fields: dict[str, list[Any]]) -> list[Any] | None:
    """`TokenColumns.forms`, or `None` unless the values of each field are plain arrays, and alike."""
    for arrays in fields.values():
        if set(map(type, arrays)) != {np.ndarray} or len(set(map(_DTYPE, arrays))) > 1:
            return None
        axes = set(map(_NDIM, arrays))
        if len(axes) > 1 or (axes != {1} and len({array.shape[1:] for array in arrays}) > 1):
            return None
    return [(name, arrays[0].dtype, arrays[0].shape[1:]) for name, arrays in fields.items()]


def _may_hold_sequences(column: Any) -> bool:
    if not isinstance(column, np.ndarray):
        return not isinstance(column, dict)
    return column.ndim > 1 or (column.dtype.kind == "O" and not IMMUTABLE.issuperset(map(type, column)))


def _as_int64(values: list[Any]) -> Array | None:
    """Convert a long list of Python's integers, in two thirds of the time that NumPy takes."""
    if len(values) >= _LONG_LIST and type(values[0]) is type(values[len(values) // 2]) is int:
        whole = exact.as_int64(values)
        # A NumPy scalar among them has a say in the dtype, and shows in the type of the sum.
        with contextlib.suppress(TypeError):
            if whole is not None and type(sum(values, 0.0)) is float:
                return whole
    return None


def _as_sequence(value: Any) -> Array | None:
    if type(value) is list and (whole := _as_int64(value)) is not None:
        return whole
    if type(value) is not np.ndarray:
        if not isinstance(value, list) and not getattr(value, "shape", ()):
            return None
        try:
            # NumPy would make floats of an empty list.
            empty = not len(value)
            value = np.asarray(value, getattr(value, "dtype", np.int64)) if empty else exact.as_array(value)
        except ValueError:
            return None
        value = exact.filled(value)
    return value if value.ndim and value.dtype.kind not in "OUST" else None


def _describe(value: Any) -> str:
    if isinstance(value, str | bytes):
        return "it is text; turn it into tokens with a map first"
    if isinstance(value, list | np.ndarray) and np.ndim(np.asarray(value, object)):
        return "it holds something else, rows of unequal lengths, or numbers that no one dtype holds exactly"
    return "it is None" if value is None else f"it is of type {type(value).__name__}"
