"""Encodes and decodes `tf.train.Example`, without TensorFlow.

An Example holds only flat lists of int64, float32 or bytes. So the original dtypes and shapes, called the
notes, go in field 1000, which other readers skip. The field holds the msgpack list `[version, {name: [dtype,
shape]}]`. A single int64, float32 or bytes value needs no note. The dtype of text is "str" and of bytes
"bytes", and the shape of a single value is nil.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Container, Mapping
from typing import Any

import msgpack
import numpy as np

from pipeline.errors import DataError
from pipeline.formats.dtypes import dtype_name, is_narrow, named_dtype
from pipeline.formats.protowire import BYTES, MessageParser, WireError, bytes_field, pack_varints, varint

VERSION = 1
_NOTES = 1000
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_SHORT = 48
# Up to these sizes, a float holds every whole number.
_FLOAT32_WHOLE = 2**24
_FLOAT64_WHOLE = 2**53
_PYTHON_DTYPES = frozenset({np.dtype(np.int64), np.dtype(bool)})
_SHIFTS = np.arange(10, dtype=np.uint64) * np.uint64(7)
# A SequenceExample, which is an Example with one more field. A map is read as a list, to keep its order.
_MESSAGES = {
    "Example": {"features": (1, "Features"), "sequences": (2, "Sequences"), "notes": (_NOTES, "bytes")},
    "Features": {"entries": (1, "repeated NamedFeature")},
    "Sequences": {"entries": (1, "repeated NamedSequence")},
    "NamedFeature": {"name": (1, "bytes"), "feature": (2, "Feature")},
    "NamedSequence": {"name": (1, "bytes"), "sequence": (2, "Sequence")},
    "Sequence": {"steps": (1, "repeated Feature")},
    "Feature": {
        "blobs": (_BYTES_LIST, "oneof Blobs"),
        "floats": (_FLOAT_LIST, "oneof Floats"),
        "integers": (_INT64_LIST, "oneof Integers"),
    },
    "Blobs": {"values": (1, "repeated bytes")},
    "Integers": {"values": (1, "repeated int64")},
}
# Nearly every writer packs its floats, and NumPy takes their bytes many times faster than their values.
_PACKED_PARSER = MessageParser(**_MESSAGES, Floats={"packed": (1, "repeated bytes")})
_GENERAL_PARSER = MessageParser(**_MESSAGES, Floats={"values": (1, "repeated float")})


class _NotPacked(Exception):
    """A list of floats needs the general parser."""


class UnexpectedList(DataError):
    """A feature that is read as one value has several."""


def encode_example(row: Mapping[str, Any], simpler: Callable[[Any], Any]) -> bytes:
    """Encode `row` as an Example. Raises `TypeError`, `ValueError` or `OverflowError` if that is impossible.

    `simpler` is called to convert a value of an unsupported type to a supported one.
    """
    entries: list[bytes] = []
    notes = {}
    for name, value in row.items():
        kind, body, note = _encode(value, simpler)
        entries += (_entry_start(name, kind, len(body)), body)
        if note:
            notes[name] = note
    return bytes_field(1, b"".join(entries)) + bytes_field(_NOTES, msgpack.packb([VERSION, notes]))


@functools.lru_cache(maxsize=4096)
def _entry_start(name: str, kind: int, size: int) -> bytes:
    """Encode the start of a feature: everything before the `size` bytes that hold its values."""

    def wrapped(number: int, start: bytes) -> bytes:
        return varint(number << 3 | BYTES) + varint(len(start) + size) + start

    start = wrapped(1, b"") if size and kind != _BYTES_LIST else b""
    return wrapped(1, bytes_field(1, name.encode()) + wrapped(2, wrapped(kind, start) if kind else b""))


def _encode(value: Any, simpler: Callable[[Any], Any]) -> tuple[int, bytes, Any]:
    if value is None:
        return 0, b"", None
    if type(value) is int:
        if not -(2**63) <= value < 2**63:
            raise OverflowError("it is an integer that does not fit in int64")
        return _INT64_LIST, varint(value), None
    if isinstance(value, np.float32) or (isinstance(value, float) and abs(value) <= _FLOAT32_WHOLE):
        return _FLOAT_LIST, struct.pack("<f", value), None
    if isinstance(value, np.signedinteger) and value.dtype.kind == "i":
        return _INT64_LIST, varint(int(value)), None if value.itemsize == 8 else (value.dtype.str, None)
    if isinstance(value, bytes):
        return _BYTES_LIST, bytes_field(1, value), None
    if isinstance(value, str):
        return _BYTES_LIST, bytes_field(1, value.encode()), ("str", None)
    if isinstance(value, float):
        return _FLOAT_LIST, _encode_array(np.asarray(value))[1], None
    if isinstance(value, bool | np.generic):
        kind, body, dtype = _encode_array(np.asarray(value))
        return kind, body, (dtype, None)
    if isinstance(value, dict):
        raise TypeError("it is an empty mapping")
    if not isinstance(value, np.ndarray | list):
        return _encode(simpler(value), simpler)
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError("it is an array with missing cells")
    array = _as_array(value) if isinstance(value, list) or value.dtype.kind in "OUST" else np.asarray(value)
    kind, body, dtype = _encode_array(array)
    return kind, body, (dtype, array.shape)


def _as_array(value: Any) -> np.ndarray[Any, Any]:
    cells = np.array(value, dtype=object)
    kinds = set(map(type, cells.ravel()))
    if kinds and any(all(issubclass(kind, base) for kind in kinds) for base in (str, bytes)):
        return cells
    if not all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        raise TypeError("a list must hold only numbers, only text or only bytes, in rows of equal length")
    array = np.array(
        value.tolist() if isinstance(value, np.ndarray) else value, np.int64 if kinds <= {int} else None
    )
    if array.dtype.kind in "fO" and not kinds <= {float}:
        for cell in cells.ravel():
            if isinstance(cell, int | np.integer) and float(np.float32(cell)) != int(cell):
                raise _rounded(cell)
    return array


def _rounded(number: Any) -> ValueError:
    return ValueError(
        f"the format's float32 would round the whole number {int(number)}; give it as an integer to keep "
        "it, or as float32 to accept that"
    )


def _encode_array(array: np.ndarray[Any, Any]) -> tuple[int, bytes, str]:
    dtype, flat = array.dtype, array.ravel()
    if dtype.kind == "O" and isinstance(flat[0], str | bytes):
        text = isinstance(flat[0], str)
        body = b"".join([bytes_field(1, item.encode() if text else item) for item in flat])
        return _BYTES_LIST, body, "str" if text else "bytes"
    if dtype.kind in "biumM":
        return _INT64_LIST, _pack_integers(flat.astype(np.int64)), dtype_name(dtype)
    if dtype.kind != "f" and not is_narrow(dtype):
        raise TypeError(f"it is of type {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        single = flat.astype("<f4")
    if dtype.itemsize > 4 and (large := abs(flat) > _FLOAT32_WHOLE).any():
        before, after = flat[large], single[large]
        if (np.isinf(after) != np.isinf(before)).any():
            raise OverflowError("it holds a number too large for float32")
        for number in before[
            (before != after) & (before == np.floor(before)) & (abs(before) <= _FLOAT64_WHOLE)
        ]:
            raise _rounded(number)
    return _FLOAT_LIST, single.tobytes(), dtype_name(dtype) if dtype.itemsize < 4 else "<f4"


def _pack_integers(values: np.ndarray[Any, Any]) -> bytes:
    if len(values) < _SHORT:
        return pack_varints(values.tolist())
    unsigned = values.view(np.uint64)
    width = max(1, -(-int(unsigned.max()).bit_length() // 7))
    rest = unsigned[:, None] >> _SHIFTS[:width]
    groups = (rest & np.uint64(127)).astype(np.uint8) | (rest > 127).astype(np.uint8) << 7
    used = rest > 0
    used[:, 0] = True
    return bytes(groups[used])


def decode_example(
    data: bytes, lists: Container[str] = (), names: Container[str] | None = None, strict: bool = False
) -> dict[str, Any]:
    """Decode the features of an Example or a SequenceExample, or only those in `names`.

    Without a note of its shape, a feature of one value becomes that value, unless it is in `lists`. Any other
    feature becomes an array, or a list of bytes. With `strict`, a record without notes has lists only in the
    features in `lists`: another feature is `None` if it is empty, and raises `UnexpectedList` if it has
    several values. Every error is a `DataError`.
    """
    features, notes = read_features(data)
    row = {}
    for name, values in features.items():
        if names is not None and name not in names:
            continue
        if notes is not None and name in notes:
            row[name] = _restore(name, values, notes[name])
        elif type(values) is tuple:
            row[name] = list(values)
        elif values is None or (notes is None and name in lists):
            row[name] = values
        elif len(values) == 1:
            row[name] = _lone(values)
        elif not strict or notes is not None:
            row[name] = values
        elif len(values):
            raise UnexpectedList(
                f'feature "{name}" has {len(values)} values here, but no more than one in the first records; '
                f'give lists=["{name}"] to read it as a list in every record'
            )
        else:
            row[name] = None
    return row


def read_features(data: bytes) -> tuple[dict[str, Any], Mapping[str, Any] | None]:
    """Each feature's values (for a sequence, a tuple of its steps' values), and any notes."""
    try:
        features, notes = _read(_PACKED_PARSER.parse(data))
    except _NotPacked:
        features, notes = _read(_GENERAL_PARSER.parse(data))
    if data and not features and notes is None and data[0] not in b"\x0a\x12":
        raise WireError("it has no features")
    return features, notes


def _read(example: Any) -> tuple[dict[str, Any], Mapping[str, Any] | None]:
    _refuse_mistyped(example, example.features)
    features = {}
    for entry in example.features.entries:
        name = _name(entry)
        values = features[name] = _values(entry.feature)
        if values is None or not name:
            _refuse_mistyped(entry, entry.feature)
    if example.HasField("sequences"):
        _refuse_mistyped(example.sequences, *(entry.sequence for entry in example.sequences.entries))
        for entry in example.sequences.entries:
            if (name := _name(entry)) in features:
                raise DataError(f'"{name}" is both a feature and a feature list')
            features[name] = tuple(map(_values, entry.sequence.steps))
    return features, _notes(example.notes) if example.HasField("notes") else None


def _refuse_mistyped(*messages: Any) -> None:
    """Raise `WireError` if a known field of one of `messages` was stored with another type.

    protobuf skips such a field, so without this check any other message could pass for an empty Example.
    """
    for message in messages:
        for skipped in _unknown_fields()(message):
            if skipped.field_number in message.DESCRIPTOR.fields_by_number and skipped.field_number != _NOTES:
                raise WireError("it is a protobuf message of another kind")


@functools.cache
def _unknown_fields() -> Any:
    from google.protobuf.unknown_fields import UnknownFieldSet

    return UnknownFieldSet


def _name(entry: Any) -> str:
    try:
        return str(entry.name, "utf-8")
    except UnicodeDecodeError:
        raise WireError(f"a feature's name is not UTF-8: {entry.name[:40]!r}") from None


def _values(feature: Any) -> Any:
    """Return a feature's values as an array of numbers or a list of bytes, or `None` if it has no list."""
    kind = feature.WhichOneof("kind")
    if kind == "integers":
        values = feature.integers.values
        # NumPy takes a short list faster than it takes protobuf's own container.
        return np.array(values[:] if len(values) < _SHORT else values, np.int64)
    if kind == "floats":
        return _floats(feature.floats)
    return kind and feature.blobs.values[:]


def _floats(floats: Any) -> np.ndarray[Any, Any]:
    if not hasattr(floats, "packed"):
        return np.array(floats.values, np.float32)
    data = b"".join(floats.packed[:])
    if len(data) % 4 or _unknown_fields()(floats):
        raise _NotPacked
    return np.frombuffer(data, "<f4").copy()


def _lone(values: Any) -> Any:
    return values[0] if type(values) is list or values.dtype not in _PYTHON_DTYPES else values.item()


@functools.lru_cache(maxsize=64)
def _notes(data: bytes) -> Mapping[str, Any]:
    try:
        version, notes = msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError):
        version, notes = VERSION, None
    if version != VERSION:
        raise DataError(f"its notes have version {version!r:.20}, but this release reads version {VERSION}")
    if type(notes) is not dict:
        raise DataError("its notes of shapes and dtypes are damaged")
    return notes


def _restore(name: str, values: Any, note: Any) -> Any:
    try:
        dtype, shape = note
        if shape is not None and not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"the shape is {shape!r:.80}")
        if math.prod(shape or ()) != len(values) or (dtype in ("str", "bytes")) != (type(values) is list):
            raise ValueError(f"it holds {len(values)} values")
        if type(values) is list:
            values = [item.decode() for item in values] if dtype == "str" else values
            return values[0] if shape is None else np.array(values, object).reshape(shape or ()).tolist()
        target = named_dtype(dtype)
        if target.kind in "SUc" or (values.dtype.kind == "i") != (
            target.kind in "biumM" and not is_narrow(target)
        ):
            raise ValueError(f"it holds {values.dtype}")
        if target.kind in "iu":
            values = values.astype(target, copy=False)
        elif target != values.dtype:
            with np.errstate(all="ignore"):
                values = values.astype(target)
        return _lone(values) if shape is None else values.reshape(shape)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise DataError(f'feature "{name}" does not fit its noted dtype and shape: {error}') from None
