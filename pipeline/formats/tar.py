"""Reads the members of a tar stream (ustar, GNU or pax).

This does not use `tarfile`, for speed: with it, reading a WebDataset takes about 1.5 times the CPU for
samples of 100 KB, and 2 to 3 times for samples of 1 KB. By default `tarfile` also takes a damaged or missing
header for the end of the archive, which would lose the rest in silence.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.formats.framing import Readable

BLOCK = 512
MAX_HEADER = 1 << 20
_ZEROS = bytes(BLOCK)
_STEP = 1 << 20


class TarMember(NamedTuple):
    """A member of an archive. `kind` is tar's type flag, and `start` the offset of its first header.

    A sparse member stores only its `regions`, each an offset and a length; the rest of its `size` is zeros.
    """

    name: str
    kind: bytes
    size: int
    start: int
    regions: Sequence[tuple[int, int]] | None = None

    @property
    def is_file(self) -> bool:
        return self.kind in b"0\x007S"


class TarReader:
    """Iterates over members; `content` or `pieces` reads the current one. Raises only `DataError`.

    Archives that were joined end to end are read as one. `offset` is where `stream` stands. `skip`, if
    given, passes over bytes that are not wanted, in place of reading them.
    """

    def __init__(self, stream: Readable, offset: int = 0, skip: Callable[[int], None] | None = None) -> None:
        self.offset = offset
        self._stream = stream
        self._skip = skip
        self._end = offset

    def __iter__(self) -> Iterator[TarMember]:
        closed, start = False, self.offset
        extended: dict[bytes, bytes] = {}
        while header := self._stream.read(BLOCK):
            at = self.offset
            self.offset += len(header)
            if header == _ZEROS or (closed and not any(header)):
                closed, start = True, self.offset
                continue
            if not is_header(header):
                problem = "is cut short" if len(header) < BLOCK else "does not match its checksum"
                raise DataError(f"the tar header at byte {at} {problem}" if at else "this is not a tar file")
            closed, kind = False, header[156:157]
            described = kind not in b"xgLK"
            size = _size(header[124:136], extended.get(b"size") if described else None, at)
            self._end = self.offset + (0 if kind in b"123456" else size + -size % BLOCK)
            if described:
                prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
                name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
                name = name or (prefix and prefix + b"/") + _text(header[:100])
                member = TarMember(name.decode(errors="backslashreplace"), kind, size, start)
                if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
                    member = self._sparse(member, header, extended, at)
                yield member
                extended, start = {}, self._end
            elif size > MAX_HEADER:
                raise DataError(
                    f"the tar header at byte {at} claims {size:,} bytes; the limit is {MAX_HEADER:,}"
                )
            elif kind == b"L":
                extended[b"path"] = _text(self.body(size))
            elif kind == b"x":
                extended |= _pax(self.body(size), at)
            # The last block is read, to see that it is there.
            if self._skip and (gap := self._end - BLOCK - self.offset) > 0:
                self._skip(gap)
                self.offset += gap
            while self.offset < self._end:
                self.body(min(self._end - self.offset, _STEP))
        if not closed and self.offset:
            raise DataError(f"the tar file is cut short: it ends at byte {self.offset} without its end mark")

    def body(self, size: int) -> bytes:
        """The next `size` stored bytes."""
        data = self._stream.read(size)
        self.offset += len(data)
        if len(data) < size:
            raise DataError(f"the tar file is cut short: it ends inside a member, before byte {self._end}")
        return data

    def content(self, member: TarMember) -> bytes:
        return self.body(member.size) if member.regions is None else b"".join(self.pieces(member))

    def pieces(self, member: TarMember) -> Iterator[bytes]:
        """The content of `member`, a megabyte at a time."""
        done = 0
        regions = [(0, member.size)] if member.regions is None else member.regions
        for offset, length in [*regions, (member.size, 0)]:
            yield from (bytes(min(_STEP, offset - at)) for at in range(done, offset, _STEP))
            yield from (self.body(min(_STEP, length - at)) for at in range(0, length, _STEP))
            done = offset + length

    def _sparse(
        self, member: TarMember, header: bytes, extended: Mapping[bytes, bytes], at: int
    ) -> TarMember:
        """Return `member` with its full size and its regions, which GNU tar stores in one of three ways."""
        stored = member.size
        if member.kind == b"S":
            size, numbers = _size(header[483:495], None, at), self._map_in_headers(header, at)
        else:
            size = _size(
                b"", extended.get(b"GNU.sparse.realsize") or extended.get(b"GNU.sparse.size", b""), at
            )
            if b"GNU.sparse.major" in extended:
                before, numbers = self.offset, self._map_in_body(at)
                stored -= self.offset - before
            else:
                words = extended.get(b"GNU.sparse.map", b"").split(b",")
                numbers = [_size(b"", word, at) for word in words if word]
        regions = [region for region in zip(numbers[::2], numbers[1::2], strict=False) if region[1]]
        bounds = [*(bound for offset, length in regions for bound in (offset, offset + length)), size]
        if bounds != sorted(bounds) or sum(length for _, length in regions) != stored:
            raise DataError(f"the sparse tar member at byte {at} has a damaged map")
        return member._replace(size=size, regions=regions)

    def _map_in_headers(self, header: bytes, at: int) -> list[int]:
        fields, more = [header[386:482]], header[482]
        while more:
            block = self._map_block(at)
            self._end += BLOCK
            fields.append(block[:504])
            more = block[504]
        text = b"".join(fields)
        return [_size(text[i : i + 12], None, at) for i in range(0, len(text), 12)]

    def _map_in_body(self, at: int) -> list[int]:
        """Read a sparse map from the member's body: a count of pairs, then the numbers, one on each line."""
        blocks = [self._map_block(at)]
        count = 2 * _size(b"", blocks[0].partition(b"\n")[0], at)
        lines = blocks[0].count(b"\n")
        while lines <= count:
            blocks.append(self._map_block(at))
            lines += blocks[-1].count(b"\n")
        return [_size(b"", line, at) for line in b"".join(blocks).split(b"\n")[1 : count + 1]]

    def _map_block(self, at: int) -> bytes:
        if self.offset - at > MAX_HEADER:
            raise DataError(f"the map of the sparse tar member at byte {at} is over {MAX_HEADER:,} bytes")
        return self.body(BLOCK)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def is_header(header: bytes) -> bool:
    # Adler-32 starts with the sum of the bytes, plus one; half a header cannot overflow it.
    total = (zlib.adler32(header[:148]) & 0xFFFF) + (zlib.adler32(header[156:400]) & 0xFFFF)
    total += (zlib.adler32(header[400:]) & 0xFFFF) - 3 + 8 * ord(" ")
    return len(header) == BLOCK and _text(header[148:156]).strip().lstrip(b"0") == b"%o" % total


def _size(field: bytes, extended: bytes | None, at: int) -> int:
    """The number in a header's `field`, or the decimal one of an extended header."""
    if extended is None and field.startswith(b"\x80\0\0\0\0"):
        return int.from_bytes(field[5:])
    digits = _text(field).strip() or b"0" if extended is None else extended
    if not digits or len(digits) > 20 or digits.strip(b"01234567" if extended is None else b"0123456789"):
        raise DataError(f"the tar header at byte {at} has no valid size")
    return int(digits, 8 if extended is None else 10)


def _pax(data: bytes, at: int) -> dict[bytes, bytes]:
    values, done = {}, 0
    regions = []
    while done < len(data) and data[done]:
        digits = data[done : done + 12].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 1 < int(digits) <= len(data) - done:
            raise DataError(f"the extended tar header at byte {at} is damaged")
        key, _, value = data[done + len(digits) + 1 : done + int(digits) - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            regions.append(value)
        elif key in (b"path", b"size") or key.startswith(b"GNU.sparse"):
            values[key] = value
        done += int(digits)
    return values | ({b"GNU.sparse.map": b",".join(regions)} if regions else {})
