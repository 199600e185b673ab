"""An item and its key as bytes, such that the item comes back with the same types."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from pipeline.data.columns import objects
from pipeline.data.exact import NanFilled
from pipeline.data.keys import Index, Key, Keys, as_array
from pipeline.errors import DataError
from pipeline.formats.msgpack_records import record_packer, unpack_record

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
# msgpack has one kind of list, so a list that stands for something else starts with one of these.
_TUPLE = msgpack.ExtType(1, b"")
_OBJECT_ARRAY = msgpack.ExtType(2, b"")
_NAN_FILLED = msgpack.ExtType(3, b"")
_FILE_NAMES = "surrogateescape"


class CacheRecordEncoder:
    def __init__(self) -> None:
        self._pack = record_packer(lambda value: value)
        self._tagged = False

    def encode(self, item: Any, key: Key) -> bytes:
        """Raises `DataError` for an item that would not come back as it is."""
        self._tagged = False
        try:
            plain = self._plain(item)
            return self._pack([pack_key(key), self._tagged, plain])
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"a disk cache cannot hold a value of this item: {error}. It holds numbers, text, bytes and "
                "NumPy arrays in dicts, lists and tuples",
                key=key,
            ) from None

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.generic):
            return value
        if kind is np.ndarray and value.dtype.kind not in "OT":
            return value
        if kind is list:
            return value if _PLAIN.issuperset(map(type, value)) else [*map(self._plain, value)]
        if kind is dict or isinstance(value, Mapping):
            if not _PLAIN.issuperset(map(type, value)):
                raise TypeError("a dict has a key that is neither text nor a number")
            return {name: self._plain(field) for name, field in value.items()}
        self._tagged = True
        if kind is tuple:
            return [_TUPLE, *map(self._plain, value)]
        if kind is np.ndarray:
            return [_OBJECT_ARRAY, value.shape, self._plain(value.ravel().tolist())]
        if kind is NanFilled:
            return [_NAN_FILLED, np.asarray(value), value.original.str]
        raise TypeError(f"it is of type {kind.__name__}")


def decode(record: bytes) -> tuple[Any, bytes]:
    """The item, and its key in the form that `PackedKeys` holds."""
    key, tagged, item = unpack_record(record)
    return _untag(item) if tagged else item, key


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
