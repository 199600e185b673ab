"""Reads and writes files of consecutive msgpack values, with an extension type for arrays.

The extension's data is a version byte, the length of the header (u16, little-endian), the header, which is
the msgpack list `[dtype, shape]`, and the values in C order. The shape of a NumPy scalar is nil.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np

from pipeline.errors import DataError
from pipeline.formats.dtypes import dtype_name, named_dtype

ARRAY_TYPE = 78
VERSION = 1
MAX_RECORD = 1 << 30
MAX_DEPTH = 1024
_PREFIX = struct.Struct("<BH")
_BLOCK = 1 << 18
_MOST_HELD = 64 << 20
# The header of any longer value ends in a length of four bytes.
_SHORT_VALUE = 1 << 17


def record_packer(simpler: Callable[[Any], Any]) -> Callable[[Any], bytes]:
    """Return a function that encodes a record. It calls `simpler` to convert values of unsupported types."""

    def convert(value: Any) -> Any:
        if isinstance(value, int):
            raise OverflowError("it is an integer that does not fit in 64 bits")
        if type(value) is not np.ndarray and not isinstance(value, np.generic):
            value = simpler(value)
            if not isinstance(value, np.ndarray):
                return value
        if type(value) in (np.int64, np.bool_) or value.dtype.kind in "OT":
            return value.tolist()
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            return value.tolist()
        header = _header(value.dtype, value.shape if isinstance(value, np.ndarray) else None)
        if value.nbytes > MAX_RECORD:
            raise _too_long(value.nbytes)
        return msgpack.ExtType(ARRAY_TYPE, header + np.asarray(value).tobytes())

    packer = msgpack.Packer(default=convert)

    def pack(record: Any) -> bytes:
        data: bytes = packer.pack(record)
        if len(data) > MAX_RECORD:
            raise _too_long(len(data))
        return data

    return pack


def _too_long(size: int) -> ValueError:
    return ValueError(f"it takes {size:,} bytes, and the limit for a record is {MAX_RECORD:,}")


@functools.lru_cache(maxsize=256)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> bytes:
    header: bytes = msgpack.packb([dtype_name(dtype), shape])
    return _PREFIX.pack(VERSION, len(header)) + header


@functools.lru_cache(maxsize=256)
def _layout(header: bytes) -> tuple[np.dtype[Any], tuple[int, ...] | None, int]:
    name, shape = msgpack.unpackb(header, use_list=False)
    if shape is not None and not (type(shape) is tuple and all(type(n) is int and n >= 0 for n in shape)):
        raise ValueError(f"an array has the shape {shape!r:.80}")
    dtype = named_dtype(name)
    return dtype, shape, math.prod(shape or ()) * dtype.itemsize


def _extension(code: int, data: bytes) -> Any:
    if code != ARRAY_TYPE:
        return msgpack.ExtType(code, data)
    version, length = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise ValueError(f"an array has version {version}, but this release reads version {VERSION}")
    start = _PREFIX.size + length
    dtype, shape, size = _layout(data[_PREFIX.size : start])
    if len(data) - start != size:
        raise ValueError(
            f"an array of {dtype} and shape {shape} has {len(data) - start:,} bytes, not {size:,}"
        )
    values = np.frombuffer(data, dtype, offset=start)
    if dtype.kind == "U" and size and values.view(dtype.str[0] + "u4").max() > 0x10FFFF:
        raise ValueError("an array of text holds something that is not a character")
    return values[0] if shape is None else values.reshape(shape).copy()


def unpack_record(data: bytes) -> Any:
    """Decode one record that `split_records` gave. Raises only `DataError`."""
    try:
        return msgpack.unpackb(data, ext_hook=_extension, strict_map_key=False)
    except (ValueError, TypeError, OverflowError, struct.error) as error:
        raise DataError(f"not a valid msgpack record: {str(error) or type(error).__name__}") from None


def split_records(
    read: Callable[[int], bytes], offset: int = 0, reread: Callable[[int, int], bytes] | None = None
) -> Iterator[bytes]:
    """Yield the encoded bytes of each value in a stream. Nothing more can be read after a `DataError`.

    `read` reads the stream, which stands at `offset`. Values are not decoded here, so memory grows with the
    bytes that are present, not with the sizes that headers claim. Given `reread(offset, size)`, a huge record
    is first scanned without being kept, and is read again once it is known to be within the limit.
    """
    scanner = msgpack.Unpacker(max_buffer_size=MAX_RECORD + _BLOCK)
    earlier: list[bytes] = []
    before = length = b""
    start = base = 0
    too_long = f"is longer than the limit of {MAX_RECORD:,} bytes"

    def fault(text: str) -> DataError:
        return DataError(f"the record at byte {offset + start} {text}")

    while block := read(_BLOCK):
        scanner.feed(block)
        while True:
            try:
                scanner.skip()
            except msgpack.OutOfData:
                break
            except msgpack.StackError:
                raise fault(f"is nested more than {MAX_DEPTH} deep") from None
            except ValueError:
                raise fault("is not msgpack") from None
            end = scanner.tell()
            record = block[max(start - base, 0) : end - base]
            if start < base:
                if end - start > MAX_RECORD:
                    raise fault(too_long)
                record = (
                    reread(offset + start, end - start)
                    if reread and not earlier
                    else b"".join([*earlier, record])
                )
                earlier = []
            yield record
            start = end
        if rest := block[max(start - base, 0) :]:
            earlier.append(rest)
        # The scanner stops after the header of an incomplete value, and would buffer all of that value. So
        # the length in that header is checked against the limit first.
        waits_at = scanner.tell()
        if waits_at > base:
            at = waits_at - base
            length = (before + block[max(at - 4, 0) : at])[-4:] if waits_at > start else b""
        base, before = base + len(block), (before + block[-4:])[-4:]
        claimed = waits_at + int.from_bytes(length) if base - waits_at > _SHORT_VALUE else 0
        if max(base, claimed) - start > MAX_RECORD:
            raise fault(too_long)
        if reread and base - start > _MOST_HELD:
            earlier.clear()
    if start < base:
        raise fault(f"is cut short: the file ends {base - start:,} bytes into it")
