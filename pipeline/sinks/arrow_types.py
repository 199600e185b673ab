"""Arrow types that grow to hold the values met so far, and arrays converted to them without loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_fixed_size_list, is_floating, is_integer, is_null, is_struct

from pipeline.data import trees

_BYTES_A_VALUE = 4


class Unfit(ValueError):
    """The values at `path` do not go into one Parquet column."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{trees.field_name(path):.200} cannot be written as Parquet: {reason}")


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or is_fixed_size_list(kind))


def members(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in kind}


def widen(old: Any, new: Any, path: str = "") -> Any:
    """The type for values of both types. The result does not depend on how a column's values are grouped."""
    if old == new:
        return old
    if is_null(old) or is_null(new):
        return _nullable(new if is_null(old) else old)
    if is_struct(old) and is_struct(new):
        before, after, null = members(old), members(new), pa.null()
        return pa.struct(
            (name, widen(before.get(name, null), after.get(name, null), trees.extend(path, name)))
            for name in before | after
        )
    if is_list(old) and is_list(new):
        sizes = {kind.list_size if is_fixed_size_list(kind) else -1 for kind in (old, new)}
        return pa.list_(widen(old.value_type, new.value_type, path), sizes.pop() if len(sizes) == 1 else -1)
    if is_integer(old) and is_integer(new):
        common = np.promote_types(str(old), str(new))
        return pa.uint64() if common.kind == "f" else pa.from_numpy_dtype(common)
    if is_floating(old) and is_floating(new):
        return max(old, new, key=lambda kind: kind.bit_width)
    if all(is_integer(kind) or is_floating(kind) for kind in (old, new)):
        return pa.float64()
    if old.id == new.id:
        try:
            schemas = [pa.schema([("", kind)]) for kind in (old, new)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            pass
    raise Unfit(path, f"it is {new} here but was {old} before, and a column has one type")


def _nullable(kind: Any) -> Any:
    # Many Parquet readers fail on a missing list of fixed size.
    if is_struct(kind):
        return pa.struct((name, _nullable(member)) for name, member in members(kind).items())
    return pa.list_(_nullable(kind.value_type)) if is_list(kind) else kind


def storable(kind: Any) -> Any:
    """`kind` without the structs of no fields that Parquet cannot hold."""
    if is_struct(kind):
        fields = [(name, storable(member)) for name, member in members(kind).items()]
        return pa.struct(fields) if fields else pa.null()
    return pa.list_(storable(kind.value_type), getattr(kind, "list_size", -1)) if is_list(kind) else kind


def with_zones(
    kind: Any, zone_of: Callable[[tuple[str, ...]], str | None], path: tuple[str, ...] = ()
) -> Any:
    """`kind`, with the zones that `zone_of` knows, by path, for the timestamps that have none."""
    if is_struct(kind):
        return pa.struct(
            (name, with_zones(member, zone_of, (*path, name))) for name, member in members(kind).items()
        )
    naive = pa.types.is_timestamp(kind) and kind.tz is None
    return pa.timestamp(kind.unit, zone_of(path)) if naive else kind


def struct_array(length: int, fields: dict[str, Any], mask: Any = None) -> Any:
    if fields:
        return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=mask)
    missing = None if mask is None else mask.to_numpy(zero_copy_only=False)
    return pa.array([{}] * length, pa.struct([]), mask=missing)


def list_array(lengths: Any, values: Any, mask: Any = None) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=mask)


def conform(array: Any, kind: Any, path: str = "") -> Any:
    """`array` as `kind`. Raises `Unfit` rather than change a value."""
    if array.type == kind:
        return array
    if is_null(array.type) or is_null(kind):
        return pa.nulls(len(array), kind)
    mask = array.is_null() if array.null_count else None
    if is_struct(kind) and is_struct(array.type):
        given = dict(zip(members(array.type), array.flatten(), strict=True))
        fields = {
            name: conform(
                given[name] if name in given else pa.nulls(len(array)), member, trees.extend(path, name)
            )
            for name, member in members(kind).items()
        }
        return struct_array(len(array), fields, mask)
    if is_list(kind) and is_list(array.type):
        values = conform(array.flatten(), kind.value_type, path)
        if is_fixed_size_list(kind):
            return pa.FixedSizeListArray.from_arrays(values, kind.list_size)
        return list_array(_lengths(array), values, mask)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise Unfit(path, f"its column must be {kind}, which cannot hold all its values ({error})") from None


def weights(array: Any) -> Any:
    """Roughly the bytes of each value, counted so that widening its type changes nothing."""
    kind = array.type
    if is_struct(kind):
        return sum(map(weights, array.flatten()), np.zeros(len(array), np.int64))
    if is_list(kind):
        values, lengths = array.flatten(), _lengths(array)
        if pa.types.is_primitive(values.type) and not values.null_count:
            return lengths * _BYTES_A_VALUE
        totals = np.concatenate([[0], np.cumsum(weights(values))])
        return np.diff(totals[np.cumsum(lengths)], prepend=0)
    if kind in (pa.string(), pa.binary()):
        return np.asarray(pc.binary_length(array).fill_null(0), np.int64)
    if not array.null_count:
        return np.full(len(array), _BYTES_A_VALUE, np.int64)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False), np.int64) * _BYTES_A_VALUE


def _lengths(array: Any) -> np.ndarray[Any, Any]:
    return np.asarray(pc.list_value_length(array).fill_null(0), np.int64)
