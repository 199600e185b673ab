"""Reading the one data file that a zip or tar archive holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.errors import DataError, StageError
from pipeline.formats.framing import Readable
from pipeline.formats.tar import TarReader, is_header
from pipeline.sources.reading.compression import as_damage
from pipeline.sources.reading.names import is_bookkeeping

_STEP = 1 << 16
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?", re.IGNORECASE)


def archive_of(head: bytes) -> str | None:
    """`"zip"` or `"tar"`, if content that starts with `head` is one."""
    return "zip" if head.startswith(b"PK\x03\x04") else "tar" if is_header(head) else None


def unzipped(stored: Any, name: str) -> Iterator[bytes]:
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
    reader, found = TarReader(stream), []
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
