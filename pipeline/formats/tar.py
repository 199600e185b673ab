"""The members of a tar stream (ustar, GNU or pax).

The standard library's reader takes a damaged or missing header for the end of the archive, which would lose
the rest in silence.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.formats.framing import Readable

BLOCK = 512
MAX_HEADER = 1 << 20
_ZEROS = bytes(BLOCK)
_STEP = 1 << 20


class Member(NamedTuple):
    """`kind` is tar's type flag, and `start` the offset of the first header that describes the member."""

    name: str
    kind: bytes
    size: int
    start: int


class TarReader:
    """Iterates over members; `body` reads the current one. Raises only `DataError`.

    Archives that were joined end to end are read as one. `offset` is where `stream` stands.
    """

    def __init__(self, stream: Readable, offset: int = 0) -> None:
        self.offset = offset
        self._stream = stream
        self._end = offset

    def __iter__(self) -> Iterator[Member]:
        closed, start = False, self.offset
        extended: dict[bytes, bytes] = {}
        while header := self._stream.read(BLOCK):
            at = self.offset
            self.offset += len(header)
            if header == _ZEROS or (closed and not any(header)):
                closed, start = True, self.offset
                continue
            if len(header) < BLOCK or not _is_header(header):
                problem = "is cut short" if len(header) < BLOCK else "does not match its checksum"
                raise DataError(f"the tar header at byte {at} {problem}" if at else "this is not a tar file")
            closed, kind = False, header[156:157]
            described = kind not in b"xgLK"
            size = _size(header, extended.get(b"size") if described else None, at)
            self._end = self.offset + (0 if kind in b"123456" else size + -size % BLOCK)
            if described:
                prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
                name = extended.get(b"path") or (prefix and prefix + b"/") + _text(header[:100])
                sparse = any(key.startswith(b"GNU.sparse") for key in extended)
                yield Member(name.decode(errors="backslashreplace"), b"S" if sparse else kind, size, start)
                extended, start = {}, self._end
            elif size > MAX_HEADER:
                raise DataError(
                    f"the tar header at byte {at} claims {size:,} bytes; the limit is {MAX_HEADER:,}"
                )
            elif kind == b"L":
                extended[b"path"] = _text(self.body(size))
            elif kind == b"x":
                extended |= _pax(self.body(size), at)
            while self.offset < self._end:
                self.body(min(self._end - self.offset, _STEP))
        if not closed and self.offset:
            raise DataError(f"the tar file is cut short: it ends at byte {self.offset} without its end mark")

    def body(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.offset += len(data)
        if len(data) < size:
            raise DataError(f"the tar file is cut short: it ends at byte {self.offset}, inside a member")
        return data


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _is_header(header: bytes) -> bool:
    # Adler-32 starts with the sum of the bytes, plus one; half a header cannot overflow it.
    total = (zlib.adler32(header[:148]) & 0xFFFF) + (zlib.adler32(header[156:400]) & 0xFFFF)
    total += (zlib.adler32(header[400:]) & 0xFFFF) - 3 + 8 * ord(" ")
    return _text(header[148:156]).strip().lstrip(b"0") == b"%o" % total


def _size(header: bytes, extended: bytes | None, at: int) -> int:
    if extended is None and header[124:129] == b"\x80\0\0\0\0":
        return int.from_bytes(header[129:136])
    digits = _text(header[124:136]).strip() or b"0" if extended is None else extended
    if not digits or len(digits) > 20 or digits.strip(b"01234567" if extended is None else b"0123456789"):
        raise DataError(f"the tar header at byte {at} has no valid size")
    return int(digits, 8 if extended is None else 10)


def _pax(data: bytes, at: int) -> dict[bytes, bytes]:
    values, done = {}, 0
    while done < len(data) and data[done]:
        digits = data[done : done + 12].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 1 < int(digits) <= len(data) - done:
            raise DataError(f"the extended tar header at byte {at} is damaged")
        key, _, value = data[done + len(digits) + 1 : done + int(digits) - 1].partition(b"=")
        if key in (b"path", b"size") or key.startswith(b"GNU.sparse"):
            values[b"path" if key == b"GNU.sparse.name" else key] = value
        done += int(digits)
    return values
