"""Parses protobuf messages with the `protobuf` library, and encodes them without it.

The library takes five times as long to encode a logged scalar, and up to three times as long for a
`tf.train.Example`. It would also add 30 ms of importing to the start of every run that keeps a log.
A message is its encoded fields, joined, and each function named `*_field` encodes one.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.errors import DataError

VARINT, FIXED64, BYTES = 0, 1, 2

_ONE_BYTE = [bytes([number]) for number in range(128)]
_MASK = 2**64 - 1


class WireError(DataError):
    """Bytes that are not a protobuf message, or not the expected one."""


class MessageParser:
    """Parses one kind of message, without generated code. It imports `protobuf` on first use.

    Each keyword describes a message as `{field: (number, type)}`, and the first is the one to parse. A type
    is written as in a `.proto` file, after "repeated" or "oneof" if need be. Other fields are skipped.
    """

    def __init__(self, **messages: Mapping[str, tuple[int, str]]) -> None:
        self._messages = messages

    def parse(self, data: bytes) -> Any:
        """The message in `data`. Raises `WireError`."""
        parse, malformed = self._library
        try:
            return parse(data)
        except malformed:
            raise WireError("not a protobuf message") from None

    @functools.cached_property
    def _library(self) -> tuple[Any, type[Exception]]:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
        from google.protobuf.message import DecodeError

        file = descriptor_pb2.FileDescriptorProto(name="pipectl.proto")
        for name, fields in self._messages.items():
            message = file.message_type.add(name=name)
            for field_name, (number, declared) in fields.items():
                label, _, kind = declared.rpartition(" ")
                field = message.field.add(name=field_name, number=number)
                field.label = field.LABEL_REPEATED if label == "repeated" else field.LABEL_OPTIONAL
                if label == "oneof":
                    field.oneof_index = 0
                if kind in self._messages:
                    field.type_name = kind
                else:
                    field.type = getattr(field, f"TYPE_{kind.upper()}")
            if any(field.HasField("oneof_index") for field in message.field):
                message.oneof_decl.add(name="kind")
        classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
        return classes[file.message_type[0].name].FromString, DecodeError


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


def pack_varints(numbers: Iterable[int]) -> bytes:
    """The body of a packed list of integers."""
    return b"".join(map(varint, numbers))
