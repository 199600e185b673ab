"""Reads and writes the record framing that TFRecord files and TensorBoard logs share.

A record is its length (u64, little-endian), the length's checksum, the payload and the payload's checksum.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import Literal, Protocol

import numpy as np
from google_crc32c import value as _crc32c

from pipeline.errors import DataError

HEADER_SIZE = 12
OVERHEAD = 16
# This is protobuf's limit on a message, so no other tool could read a longer payload.
MAX_LENGTH = 2**31 - 1

Problem = Literal["cut header", "cut body", "bad header", "bad body", "too long"]

_MASK_DELTA = 0xA282EAD8
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class FramingError(DataError):
    """A record is cut short or damaged.

    Attributes:
        problem: What is wrong with it.
        index: The record's number, from 0.
        offset: The byte at which it starts.
    """

    def __init__(
        self, message: str, problem: Problem = "bad header", index: int = 0, offset: int = 0
    ) -> None:
        super().__init__(message)
        self.problem = problem
        self.index = index
        self.offset = offset

    @property
    def cut(self) -> bool:
        """Whether the file merely ends early, as one that is still being written does."""
        return self.problem in ("cut header", "cut body")


def masked_crc(data: bytes) -> int:
    crc: int = _crc32c(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def frame(payloads: Iterable[bytes]) -> bytes:
    """Encode the payloads as consecutive records. One call for many is far faster than a call for each."""
    bodies = list(payloads)
    lengths = list(map(len, bodies))
    headers = {length: _header(length) for length in set(lengths)}
    crcs = np.fromiter(map(_crc32c, bodies), np.uint32, len(bodies))
    masked = ((crcs >> 15 | crcs << 17) + np.uint32(_MASK_DELTA)).astype("<u4")
    parts = [b""] * (3 * len(bodies))
    parts[0::3] = map(headers.__getitem__, lengths)
    parts[1::3] = bodies
    parts[2::3] = masked.view("V4").tolist()
    return b"".join(parts)


def _header(length: int) -> bytes:
    if length > MAX_LENGTH:
        raise DataError(f"a record of {length:,} bytes is over the format's limit of {MAX_LENGTH:,}")
    return _HEADER.pack(length, masked_crc(length.to_bytes(8, "little")))


class RecordReader:
    """Iterates over the checked payloads of a stream, and raises `FramingError` at the first fault.

    `offset` and `index` always describe the next record; pass them in for a stream that is already
    positioned past the start. After a "bad body" they have moved past the damaged record, so iterating
    again skips only that one. After a cut they have not moved, so iterating again picks the record up
    if the stream has grown. After a "bad header" or "too long" nothing further can be trusted.

    The stream is only read, never sought, and memory grows with the bytes that it holds, not with the
    length that a header claims.
    """

    def __init__(
        self, stream: Readable, *, offset: int = 0, index: int = 0, block_size: int = 1 << 18
    ) -> None:
        self.offset = offset
        self.index = index
        self._stream = stream
        self._block_size = block_size
        self._buffer = b""
        self._buffer_offset = offset

    def __iter__(self) -> Iterator[bytes]:
        checked_length = checked_crc = -1
        while True:
            buffer, at = self._buffer, self.offset - self._buffer_offset
            if len(buffer) - at < HEADER_SIZE:
                buffer, at = self._fill(HEADER_SIZE), 0
                if not buffer:
                    return
                if len(buffer) < HEADER_SIZE:
                    found = f"the file ends {len(buffer)} bytes into its {HEADER_SIZE}-byte header"
                    raise self._fault("cut header", f"is cut short: {found}")
            length, crc = _HEADER.unpack_from(buffer, at)
            if length != checked_length or crc != checked_crc:
                if masked_crc(buffer[at : at + 8]) != crc:
                    raise self._fault("bad header", "is corrupt: its length does not match its checksum")
                if length > MAX_LENGTH:
                    raise self._fault("too long", f"claims {length:,} bytes; the limit is {MAX_LENGTH:,}")
                checked_length, checked_crc = length, crc
            size = length + OVERHEAD
            if len(buffer) - at < size:
                buffer, at = self._fill(size), 0
                if len(buffer) < size:
                    found = f"the file ends in its body, after {len(buffer):,} of {size:,} bytes"
                    raise self._fault("cut body", f"is cut short: {found}")
            end = at + HEADER_SIZE + length
            payload = buffer[at + HEADER_SIZE : end]
            fault = None
            if masked_crc(payload) != _CHECKSUM.unpack_from(buffer, end)[0]:
                fault = self._fault("bad body", "is corrupt: its data does not match its checksum")
            self.offset += size
            self.index += 1
            if fault:
                raise fault
            yield payload

    def _fill(self, size: int) -> bytes:
        """Makes the buffer start at the next record and hold `size` bytes, or all that is left."""
        parts = [self._buffer[self.offset - self._buffer_offset :]]
        held = len(parts[0])
        try:
            while held < size and (block := self._stream.read(max(self._block_size, min(size - held, held)))):
                parts.append(block)
                held += len(block)
        finally:
            self._buffer, self._buffer_offset = b"".join(parts), self.offset
        return self._buffer

    def _fault(self, problem: Problem, text: str) -> FramingError:
        message = f"record {self.index} at byte {self.offset} {text}"
        return FramingError(message, problem, self.index, self.offset)
