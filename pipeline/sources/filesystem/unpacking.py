"""Recognises compressed files and archives by their content, and reads what is inside."""

from __future__ import annotations

import contextlib
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.errors import DataError, StageError
from pipeline.formats.framing import Readable
from pipeline.formats.tar import TarReader, is_header
from pipeline.sources.filesystem.names import is_bookkeeping

_STEP = 1 << 16

_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)


def codec_of(head: bytes, name: str) -> str | None:
    """The compression of the file `name`, whose first few hundred bytes are `head`."""
    # A record's length can look like the short magic of gzip or zlib, but what follows it does not inflate.
    with contextlib.suppress(zlib.error):
        if head.startswith(b"\x1f\x8b\x08"):
            if not name.lower().endswith(("gz", ".gzip")):
                zlib.decompressobj(31).decompress(head)
            return "gzip"
        if re.match(rb"x[\x01\x5e\x9c\xda]", head) and not head.isascii():
            inflater = zlib.decompressobj()
            inflater.decompress(head)
            return "zlib" if inflater.eof or len(head) > 256 else None
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return "zstd"
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bzip2"
    return "xz" if head.startswith(b"\xfd7zXZ\0") else None


def decompressed(codec: str, stored: Readable) -> Iterator[bytes]:
    """Yield the content of every stream in `stored`. Zeros may pad them; other bytes are a `DataError`.

    The standard library's file objects will not do: they take a damaged later stream for the end of the data.
    """
    begin = _decompressor(codec)
    data = stored.read(_STEP)
    with as_damage(f"the file's {codec} data is cut short or damaged"):
        while data:
            stream = begin()
            while not stream.eof:
                content = stream.decompress(data, _STEP)
                data = getattr(stream, "unconsumed_tail", b"")
                if content:
                    yield content
                elif not stream.eof and not data and not (data := stored.read(_STEP)):
                    raise EOFError("it ends inside a stream")
            data = stream.unused_data.lstrip(b"\0")
            while not data and (more := stored.read(_STEP)):
                data = more.lstrip(b"\0")


@contextlib.contextmanager
def as_damage(message: str) -> Iterator[None]:
    """Turn a decoder's errors into a `DataError` that starts with `message`, except for lack of memory."""
    try:
        yield
    except (StageError, MemoryError):
        raise
    except Exception as error:
        if "not enough memory" in str(error):  # zstd has one exception for everything.
            raise MemoryError(str(error)) from error
        raise DataError(f"{message}: {error}") from error


def _decompressor(codec: str) -> Callable[[], Any]:
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor
    if codec == "xz":
        import lzma

        return lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        # By default the library refuses the long windows of `zstd --long`.
        window = zstd.DecompressionParameter.window_log_max
        return lambda: zstd.ZstdDecompressor(options={window: window.bounds()[1]})
    return lambda: zlib.decompressobj(31 if codec == "gzip" else 15)


def archive_of(head: bytes) -> str | None:
    """Return `"zip"` or `"tar"` if `head` is the start of such an archive, and otherwise `None`."""
    return "zip" if head.startswith(b"PK\x03\x04") else "tar" if is_header(head) else None


def unzipped(stored: Any, name: str) -> Iterator[bytes]:
    """Yield the content of the one data file in a zip archive. More or fewer are an error."""
    import zipfile

    with as_damage("this zip archive, or Excel workbook, cannot be read"), zipfile.ZipFile(stored) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise DataError("this is an Excel workbook or another office document; export its data as CSV")
        members = [entry for entry in archive.infolist() if not entry.is_dir() and _is_data(entry.filename)]
        if len(members) != 1:
            raise _not_one("zip", name, [entry.filename for entry in members])
        with archive.open(members[0]) as member:
            yield from iter(lambda: member.read(_STEP), b"")


def untarred(stream: Readable, name: str) -> Iterator[bytes]:
    """Yield the content of the one data file in a tar archive. More or fewer are an error."""
    reader = TarReader(stream)
    found = []
    for member in reader:
        if member.is_file and _is_data(member.name):
            found.append(member.name)
            if len(found) > 1:
                break
            yield from reader.pieces(member)
    if len(found) != 1:
        raise _not_one("tar", name, found)


def _is_data(path: str) -> bool:
    steps = [step for step in path.split("/") if step != "."]
    return not any(map(is_bookkeeping, steps)) and not _NOTES.fullmatch(steps[-1])


def _not_one(kind: str, name: str, members: Sequence[str]) -> StageError:
    if not members:
        return DataError(f"this {kind} archive holds no data file")
    # No record is at fault, so it is not for `max_errors` to set aside.
    return StageError(
        f'"{name}" holds several files, such as "{members[0]}" and "{members[1]}"; say which to '
        f'read, with a name or a glob: "{kind}://{members[0]}::{name}"'
    )
