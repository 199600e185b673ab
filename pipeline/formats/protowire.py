"""Protobuf's wire format, without schemas: enough for event logs and `tf.train.Example`.

A message is its encoded fields, joined. The functions named `*_field` each encode one.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5

_ONE_BYTE = [bytes([number]) for number in range(128)]
_MASK = 2**64 - 1


class WireError(DataError):
    """Bytes that are not a protobuf message, or not the expected one."""


def varint(number: int) -> bytes:
    """Encodes an int64 or a uint64."""
    if 0 <= number < 128:
        return _ONE_BYTE[number]
    if 0 <= number < 16384:
        return bytes((number & 127 | 128, number >> 7))
    if 0 <= number < 2097152:
        return bytes((number & 127 | 128, number >> 7 & 127 | 128, number >> 14))
    if not -(2**63) <= number <= _MASK:
        raise OverflowError(f"{number} does not fit in 64 bits")
    number &= _MASK
    groups = []
    while number > 127:
        groups.append(number & 127 | 128)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def int_field(number: int, value: int) -> bytes:
    return varint(number << 3 | VARINT) + varint(value)


def double_field(number: int, value: float) -> bytes:
    return varint(number << 3 | FIXED64) + struct.pack("<d", value)


def bytes_field(number: int, value: bytes) -> bytes:
    """Encodes bytes, UTF-8 text, a nested message or a packed list."""
    return varint(number << 3 | BYTES) + varint(len(value)) + value


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The unsigned number that starts at `at`, and the position after it."""
    number = shift = 0
    for byte in data[at : at + 10]:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return number & _MASK, at + shift // 7
    raise WireError(f"not a protobuf message: the number at byte {at} has no end")


def signed(number: int) -> int:
    """A decoded varint as an int64."""
    return number - 2**64 if number >> 63 else number


def fields(data: bytes) -> Iterator[tuple[int, int, Any]]:
    """Each field's number, wire type and value: an unsigned int for `VARINT`, otherwise its bytes."""
    at, end = 0, len(data)
    while at < end:
        start = at
        key = data[at]
        if key < 128:
            at += 1
        else:
            key, at = read_varint(data, at)
        wire = key & 7
        if key < 8 or wire not in (BYTES, VARINT, FIXED64, FIXED32):
            raise WireError(f"not a protobuf message: field {key >> 3} of wire type {wire} at byte {start}")
        if wire in (BYTES, VARINT):
            if at < end and (size := data[at]) < 128:
                at += 1
            else:
                size, at = read_varint(data, at)
            if wire == VARINT:
                yield key >> 3, wire, size
                continue
        else:
            size = 8 if wire == FIXED64 else 4
        if at + size > end:
            raise WireError(f"not a protobuf message: field {key >> 3} at byte {start} runs past the end")
        yield key >> 3, wire, data[at : at + size]
        at += size


class Message:
    """A decoded message, read by field number. An absent field has protobuf's default value.

    A field whose wire type does not suit the accessor counts as absent, as it does in protobuf's parsers.
    """

    __slots__ = ("_fields",)

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[tuple[int, Any]]] = {}
        for number, wire, value in fields(data):
            self._fields.setdefault(number, []).append((wire, value))

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        return signed(self._last(number, VARINT, 0))

    def float32(self, number: int) -> float:
        return float(struct.unpack("<f", self._last(number, FIXED32, bytes(4)))[0])

    def float64(self, number: int) -> float:
        return float(struct.unpack("<d", self._last(number, FIXED64, bytes(8)))[0])

    def blob(self, number: int) -> bytes:
        return bytes(self._last(number, BYTES, b""))

    def text(self, number: int) -> str:
        return self.blob(number).decode(errors="replace")

    def message(self, number: int) -> Message:
        # Protobuf merges the occurrences of a message field, and joining their bytes does just that.
        return Message(b"".join(self.blobs(number)))

    def blobs(self, number: int) -> list[bytes]:
        return [value for wire, value in self._fields.get(number, ()) if wire == BYTES]

    def messages(self, number: int) -> list[Message]:
        return [Message(data) for data in self.blobs(number)]

    def integers(self, number: int) -> list[int]:
        """A repeated int64 field, packed or not."""
        numbers: list[int] = []
        for wire, value in self._fields.get(number, ()):
            if wire == VARINT:
                numbers.append(signed(value))
            elif wire == BYTES:
                numbers += unpack_varints(value)
        return numbers

    def floats(self, number: int, dtype: str) -> NDArray[Any]:
        """A repeated float ("<f4") or double ("<f8") field, packed or not, as a read-only array."""
        width = np.dtype(dtype).itemsize
        wires = (BYTES, FIXED32 if width == 4 else FIXED64)
        data = b"".join(value for wire, value in self._fields.get(number, ()) if wire in wires)
        if len(data) % width:
            raise WireError(f"field {number} holds {len(data)} bytes, which are not {width}-byte floats")
        return np.frombuffer(data, dtype)

    def _last(self, number: int, wire: int, default: Any) -> Any:
        for found, value in reversed(self._fields.get(number, ())):
            if found == wire:
                return value
        return default


def pack_varints(numbers: Iterable[int]) -> bytes:
    """The body of a packed list of integers."""
    return b"".join(map(varint, numbers))


def unpack_varints(data: bytes) -> list[int]:
    """The int64 values in the body of a packed list."""
    if data.isascii():
        return list(data)
    numbers, at = [], 0
    while at < len(data):
        number, at = read_varint(data, at)
        numbers.append(signed(number))
    return numbers
