"""The records of a disk cache: how an item and its key become bytes, and come back with the same types.

An item's large arrays are kept out of its msgpack, so that they can be read straight into their own memory.
"""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import google_crc32c
import msgpack
import numpy as np

from pipeline.data import buffers
from pipeline.data.columns import Columns
from pipeline.data.exact import Array, NanFilled, objects
from pipeline.data.keys import Index, Key, Keys, as_array
from pipeline.errors import DataError
from pipeline.formats.dtypes import dtype_name, named_dtype
from pipeline.formats.msgpack_records import MAX_RECORD, record_packer

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
# msgpack has one kind of list, so a list that stands for something else starts with one of these.
_TUPLE = msgpack.ExtType(1, b"")
_OBJECT_ARRAY = msgpack.ExtType(2, b"")
_NAN_FILLED = msgpack.ExtType(3, b"")
_FILE_NAMES = "surrogateescape"

CHECKSUM = struct.Struct("<I")
INDEX_ENTRY = struct.Struct("<2Q")

checksum: Callable[[bytes | Array], int] = google_crc32c.value

Record = list[Any]
"""A record's msgpack: `[key, item, tagged]`, and if it has large arrays, their slots and checksums."""

_Path = tuple[str | int, ...]


class ArraySlot(NamedTuple):
    """The place of a large array in a stored item: the keys and indexes that lead to it, and its form."""

    path: _Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ItemEncoder:
    """Encodes an item and its key so that the item comes back with the same types."""

    def __init__(self) -> None:
        self._pack = record_packer(lambda value: value)
        self._tagged = False
        self._large: dict[_Path, Array] = {}

    def encode(self, item: Any, key: Key) -> tuple[list[Array], bytes]:
        """Return the bytes of each large array, and the msgpack that holds the rest.

        Raises `DataError` if the item would not be read back unchanged.
        """
        self._tagged = False
        large = self._large = {}
        try:
            fields = [pack_key(key), self._plain(item, ()), self._tagged]
            arrays = [bytes_of(np.ascontiguousarray(array)) for array in large.values()]
            if arrays:
                slots = [[path, dtype_name(array.dtype), array.shape] for path, array in large.items()]
                fields += [self._pack(slots), [*map(checksum, arrays)]]
            return arrays, self._pack(fields)
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"a disk cache cannot hold a value of this item: {error}. It holds numbers, text, bytes and "
                "NumPy arrays in dicts, lists and tuples",
                key=key,
            ) from None

    def _plain(self, value: Any, path: _Path | None) -> Any:
        """`value` as msgpack can hold it. Large arrays are taken out, unless `path` is `None`."""
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.generic):
            return value
        if path is not None and buffers.is_large_row(value) and value.nbytes <= MAX_RECORD:
            self._large[path] = value
            return None
        if kind is np.ndarray and value.dtype.kind not in "OT":
            return value
        if kind is list:
            return value if _PLAIN.issuperset(map(type, value)) else self._plain_list(value, path, [])
        if kind is dict or isinstance(value, Mapping):
            if not _PLAIN.issuperset(map(type, value)):
                raise TypeError("a dict has a key that is neither text nor a number")
            return {
                name: field if type(field) in _PLAIN else self._plain(field, _extend(path, name))
                for name, field in value.items()
            }
        self._tagged = True
        if kind is tuple:
            return self._plain_list(value, path, [_TUPLE])
        if kind is np.ndarray:
            return [_OBJECT_ARRAY, value.shape, self._plain(value.ravel().tolist(), None)]
        if kind is NanFilled:
            return [_NAN_FILLED, np.asarray(value), value.original.str]
        raise TypeError(f"it is of type {kind.__name__}")

    def _plain_list(self, values: Sequence[Any], path: _Path | None, tags: list[Any]) -> list[Any]:
        return tags + [self._plain(value, _extend(path, i)) for i, value in enumerate(values, len(tags))]


def _extend(path: _Path | None, name: Any) -> _Path | None:
    return (*path, name) if path is not None and type(name) in (str, int) else None


def bytes_of(array: Array) -> Array:
    """A view of the bytes of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def slots_of(record: Record) -> tuple[ArraySlot, ...]:
    """Where the record's large arrays go, in the order in which they are stored."""
    return _slots(record[3]) if len(record) > 3 else ()


def checksums_of(record: Record) -> Sequence[int]:
    return record[4] if len(record) > 3 else ()


def put_arrays(records: Sequence[Record], slot: ArraySlot, arrays: Sequence[Array]) -> None:
    """Put each array in the same slot of its record."""
    holders: Sequence[Any] = records
    place: str | int = 1
    for name in slot.path:
        holders, place = [holder[place] for holder in holders], name
    for holder, array in zip(holders, arrays, strict=True):
        holder[place] = array


def items_of(records: Sequence[Record]) -> list[Any]:
    """What `records` hold, once each slot has its array."""
    return [_untag(record[1]) if record[2] else record[1] for record in records]


def columns_of(records: Sequence[Record], stacked: Mapping[ArraySlot, Array]) -> Columns:
    """What `records` hold, with the arrays of their empty slots in the rows of `stacked`.

    `batch` makes of a column of objects just what it makes of a list.
    """
    items = [record[1] for record in records]
    # A slot's path is `(name,)` for a field, and `()` for an item that is an array.
    arrays = {slot.path: array for slot, array in stacked.items()}
    if () in arrays:
        return Columns(arrays[()], len(items))
    flat = set(map(len, arrays)) == {1} and set(map(type, items)) == {dict}
    if flat and not any(record[2] for record in records) and len({*map(tuple, items)}) == 1:
        fields = zip(items[0], zip(*map(dict.values, items), strict=True), strict=True)
        tree = {name: arrays[name,] if (name,) in arrays else objects(cells) for name, cells in fields}
        return Columns(tree, len(items))
    for slot, array in stacked.items():
        put_arrays(records, slot, buffers.split_rows(array))
    return Columns(objects(items_of(records)), len(items))


def keys_of(records: Sequence[Record]) -> Keys:
    return PackedKeys([record[0] for record in records])


@functools.lru_cache(maxsize=256)
def _slots(packed: bytes) -> tuple[ArraySlot, ...]:
    slots = msgpack.unpackb(packed, use_list=False)
    return tuple(ArraySlot(path, named_dtype(name), shape) for path, name, shape in slots)


def _untag(value: Any) -> Any:
    if type(value) is dict:
        return {name: _untag(field) for name, field in value.items()}
    if type(value) is not list or _PLAIN.issuperset(map(type, value)):
        return value
    if type(value[0]) is not msgpack.ExtType:
        return [*map(_untag, value)]
    if value[0] == _TUPLE:
        return tuple(map(_untag, value[1:]))
    if value[0] == _NAN_FILLED:
        return NanFilled.of(value[1], value[2])
    return objects(_untag(value[2])).reshape(value[1])


def pack_key(key: Key) -> bytes:
    members = key.members and [*map(pack_key, key.members)]
    fields = [key.source, key.row, key.epoch, key.file, key.part, key.child, key.line, members]
    return msgpack.packb(fields, unicode_errors=_FILE_NAMES, buf_size=256)  # type: ignore[no-any-return]


@dataclasses.dataclass(slots=True, eq=False)
class PackedKeys(Keys):
    """Keys that are decoded only when one is asked for."""

    packed: list[bytes]

    def __len__(self) -> int:
        return len(self.packed)

    def __getitem__(self, i: int) -> Key:
        *fields, members = msgpack.unpackb(self.packed[i], use_list=False, unicode_errors=_FILE_NAMES)
        return Key(*fields, members=members and PackedKeys(list(members)))  # type: ignore[misc]

    def take(self, index: Index) -> Keys:
        return PackedKeys([self.packed[i] for i in as_array(index).tolist()])
