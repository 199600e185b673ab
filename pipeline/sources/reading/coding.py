"""Reading a text file as UTF-8, whichever encoding the user says that it has."""

from __future__ import annotations

import codecs
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from pipeline.checkpoint.contents import Contents, DataChange
from pipeline.definition.declaration import Declaration
from pipeline.errors import DataError
from pipeline.sources.reading.streams import ByteStream, DataFile

_HEAD = 1 << 16
_COMPARED_FILES = 16
_BINARY = {
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}
# Bytes that a codec refuses become a lone surrogate, which makes their record invalid as UTF-8 too.
_MARK_ERRORS = "pipectl.mark"
codecs.register_error(_MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))


def check_encoding(source: Declaration, encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(encoding)
    except LookupError:
        raise source.refuse(f'encoding "{encoding}" is not one that Python knows', "encoding") from None


def _codec(name: str | None) -> str:
    return codecs.lookup(name or "utf-8").name.removesuffix("-sig")


class Encoding(Contents):
    """A source's `encoding` option, which is also a fact of its identity, since a run may add it later.

    Offsets count the bytes of a file's UTF-8 form. But a run that began without the option has counted the
    stored bytes of a file such as Windows-1252. It goes on doing so, and so keeps its place and its order.
    """

    def __init__(self, name: str | None, files: Sequence[DataFile]) -> None:
        self.name = name
        self.codec = _codec(name)
        self.stored_offsets = self.codec == "utf-8"
        self._files = files[:_COMPARED_FILES]

    def stored(self) -> Any:
        return {"name": self.name, "stored offsets": self.stored_offsets}

    def signature(self) -> str:
        return self.codec

    def change_since(self, stored: Any) -> DataChange | None:
        if stored is None:
            self.stored_offsets = not self.codec.startswith(("utf-16", "utf-32"))
            if self.codec.startswith("utf-") or (
                self.codec == "cp1252" and not any(map(_is_utf8, self._files))
            ):
                return None
            return DataChange(f'the files were not read as "{self.name}" until now', certain=False)
        name = stored["name"] if isinstance(stored, dict) else stored
        if _codec(name) != self.codec:
            return DataChange(f'encoding was "{name}" and is now "{self.name}"', certain=True)
        self.stored_offsets |= isinstance(stored, dict) and stored["stored offsets"]
        return None

    def of(self, file: DataFile) -> Coding:
        """Raises `DataError` for a file that plainly is not text in this encoding."""
        head = _head(file)
        if self.name is None:
            for magic, kind in _BINARY.items():
                if head.startswith(magic):
                    raise DataError(f"this is not a text file but {kind}")
        # Zero bytes are valid UTF-8, so decoding alone would let such a file through.
        if self.codec == "utf-8" and re.match(rb"\xff\xfe|\xfe\xff|.?\0", head):
            raise DataError(
                'line 1 is not UTF-8 text; if the file was saved as "Unicode", set encoding="utf-16"'
            )
        return Coding(self.codec, self.stored_offsets, b"\n" not in head and b"\r" in head[:-1])


def _head(file: DataFile) -> bytes:
    with file.open() as stream:
        return stream.read1(_HEAD)


def _is_utf8(file: DataFile) -> bool:
    """Whether the file begins with UTF-8 that is more than ASCII."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(_head(file)).isascii()
    except (UnicodeError, DataError):
        return False


@dataclasses.dataclass(frozen=True)
class Coding:
    """How one file stores its text.

    With `stored_offsets`, `open` gives the bytes as they are stored, and otherwise turns them into UTF-8.
    `carriage_returns` says that its lines end in those.
    """

    codec: str
    stored_offsets: bool
    carriage_returns: bool

    @property
    def opened_as(self) -> str:
        """The codec of the bytes that `open` gives."""
        return self.codec if self.stored_offsets else "utf-8"

    def complaint(self) -> str:
        """What to say of text that cannot be decoded."""
        if self.codec != "utf-8":
            return f"the text is not valid {self.codec}; set encoding= to the file's encoding"
        return (
            'the text is not valid UTF-8; set encoding= to the file\'s, such as "cp1252" for Western Windows'
        )

    def open(self, file: DataFile, offset: int) -> ByteStream:
        if self.stored_offsets:
            return file.open(offset)
        inner = file.open()
        decoder = codecs.getincrementaldecoder(self.codec)(_MARK_ERRORS)

        def read(size: int) -> bytes:
            while True:
                first = not inner.tell()
                data = inner.read1(min(size, _HEAD))
                try:
                    text = decoder.decode(data, not data)
                except UnicodeError as error:
                    raise DataError(f"line 1: {self.complaint()} ({error})") from None
                if text := text.removeprefix("\ufeff") if first else text:
                    return text.encode(errors="surrogatepass")
                if not data:
                    return b""

        stream = ByteStream(read, inner.stored)
        try:
            stream.skip(offset)
        except BaseException:
            stream.close()
            raise
        return stream
