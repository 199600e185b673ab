"""How a text file is encoded, and reading it as UTF-8."""

from __future__ import annotations

import codecs
import dataclasses

from pipeline.definition.declaration import Declaration
from pipeline.errors import DataError
from pipeline.sources.reading.streams import DataFile, Stream

_HEAD = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"PK\x03\x04": "a zip archive, such as an Excel workbook or an .npz file",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
}


def check_encoding(source: Declaration, encoding: str | None) -> None:
    try:
        if encoding is not None:
            "a".encode(encoding)
    except LookupError:
        raise source.refuse(f'encoding "{encoding}" is not one that Python knows', "encoding") from None


@dataclasses.dataclass(frozen=True)
class Coding:
    """How a file stores its text.

    `codec` is `None` for UTF-8, or what may yet turn out to be Windows-1252 unless `certain`. Offsets into a
    file with a codec count the bytes of its UTF-8 form.
    """

    codec: str | None
    certain: bool
    carriage_returns: bool = False

    @classmethod
    def of(cls, file: DataFile, encoding: str | None) -> Coding:
        with file.open() as stream:
            head = stream.read1(_HEAD)
        codec = next((name for mark, name in _MARKS if head.startswith(mark)), None)
        if encoding is not None:
            named = codecs.lookup(encoding).name
            if named in ("utf-8", "utf-8-sig"):
                codec = None
            # "utf-16-le" would keep a byte-order mark as text.
            elif codec is None or not named.startswith(codec):
                codec = named
        elif codec is None:
            for magic, kind in _BINARY.items():
                if head.startswith(magic):
                    raise DataError(f"this is not a text file but {kind}")
            even, odd = head[0::2].count(0), head[1::2].count(0)
            if max(even, odd) > len(head) / 4 + min(even, odd):
                codec = "utf-16-le" if odd > even else "utf-16-be"
        certain = bool(encoding or codec) or head.startswith(codecs.BOM_UTF8) or mostly_utf8(head)
        return cls(codec, certain, b"\n" not in head and b"\r" in head[:-1])

    def open(self, file: DataFile, offset: int) -> Stream:
        if self.codec is None:
            return file.open(offset)
        inner, decoder = file.open(), codecs.getincrementaldecoder(self.codec)()

        def read(size: int) -> bytes:
            while True:
                data = inner.read1(min(size, _HEAD))
                try:
                    text = decoder.decode(data, not data).encode()
                except UnicodeError as error:
                    raise DataError(f"the file is not valid {self.codec}: {error}; set encoding=") from None
                if text or not data:
                    return text

        stream = Stream(read, inner.stored)
        try:
            stream.skip(offset)
        except BaseException:
            stream.close()
            raise
        return stream


def mostly_utf8(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")
