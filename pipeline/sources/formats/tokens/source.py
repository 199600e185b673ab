"""The options of the `tokens` source, and how it finds its files and their indexes."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.definition.options import Count, Role, Size
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.file_source import PathSource
from pipeline.sources.filesystem.byte_ranges import ByteRanges
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.listing import BadLocation, NotFound
from pipeline.sources.filesystem.locations import FileFinder
from pipeline.sources.filesystem.names import has_suffix
from pipeline.sources.filesystem.requests import each
from pipeline.sources.formats.tokens.headers import TokenFile, inspect
from pipeline.sources.formats.tokens.reader import TokenReader, Windows

_INDEX = ".idx"
# A location's path ends before a URL's query, or before the archive that it is in.
_END = r"(?=$|::|(?<=\w)\?\w+=)"
_PAIRED_SUFFIX = re.compile(rf"\.(?:bin|idx)(\*?){_END}")


@register
class Tokens(PathSource, kind="tokens"):
    """Read files of token ids, giving `{"tokens": ids}` for each window or document. The ids are int32.

    A file is a plain run of ids, as nanoGPT, OLMo and datatrove write it; a shard of llm.c; a .npy array of
    one axis; or Megatron's .bin file with its .idx beside it, which `path` may name by their prefix. A
    shuffle is a full one at any size.

    Args:
        length: The number of tokens in a window. No window reaches from one file into the next. Leave it out
            to read the documents of a Megatron index.
        dtype: How an id is stored in a file that has neither header nor index, such as "uint16".
        overlap: How many tokens a window shares with the next. With 1, every token is a target once.
        last: What becomes of a file's last tokens, if they fill no window. "drop" counts them and lists them
            in `dropped.jsonl`. "keep" gives them as a shorter window, for `pack` or `bucket` to pad.
        check_dtype: Whether to refuse a file whose first ids make no sense as `dtype`.
        shuffle_bytes: Remote files that fit in this much memory are downloaded once for a shuffle. Otherwise
            each record is a request. The order is the same.

    Example:
        Pipeline(sources.tokens("train.bin", length=1025, overlap=1, dtype="uint16"), shuffle=True).batch(8)
    """

    suffixes = (".bin", ".npy", ".ds")
    _: KW_ONLY
    length: Size | None = None
    dtype: str | Any = None
    overlap: Count = 0
    last: Literal["drop", "keep"] = "drop"
    check_dtype: Annotated[bool, Role.TUNING] = True
    shuffle_bytes: Annotated[Size, Role.TUNING] = 1 << 30

    def validate(self) -> None:
        if self.overlap and self.overlap >= (self.length or 0):
            raise self.refuse(f"overlap is {self.overlap}, so give a length that is larger", "overlap")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", self._dtype_name())

    def _dtype_name(self) -> str:
        with contextlib.suppress(TypeError, ValueError):
            if (dtype := np.dtype(self.dtype)).kind in "iu" and dtype.byteorder != ">":
                return str(dtype.name)
        raise self.refuse(
            f'dtype must be a little-endian integer type, such as "uint16", not {self.dtype!r:.80}', "dtype"
        )

    def _files_at(self, finder: FileFinder, locations: list[str]) -> list[DataFile]:
        if not locations:
            return finder.find(locations)
        remote = len(locations) > 1 and all("://" in location for location in locations)
        found = each(finder.context, lambda location: _with_indexes(finder, location), locations, remote)
        return [file for files in found for file in files]

    def _grouped(self, files: Sequence[DataFile]) -> list[list[DataFile]]:
        groups: list[list[DataFile]] = []
        for file in files:
            groups.append([*groups.pop(), file] if file.name.endswith(_INDEX) else [file])
        return groups

    def open(self, context: Context) -> Reader:
        files = context.shared("headers", lambda: self._inspect_all(context))
        windows = Windows(self.length, self.overlap, self.last == "keep") if self.length else None
        indexes = [each.megatron.file for each in files if each.megatron and not windows]
        room = self.shuffle_bytes if context.shuffle else 0
        groups = [indexes, [each.file for each in files]]
        ranges = context.shared("ranges", lambda: ByteRanges(context, groups, room))
        reader = TokenReader(self, context, files, windows, ranges)
        if self.length and not reader.total:
            longest = max(files, key=lambda each: each.tokens)
            raise self.refuse(
                f'no file fills a window of {self.length:,}: "{longest.file.name}" has '
                f"{longest.tokens:,} tokens",
                "length",
            )
        return reader

    def _inspect_all(self, context: Context) -> list[TokenFile]:
        pairs = [(file, next(iter(index), None)) for file, *index in self.find_parts(context)]
        remote = len(pairs) > 1 and any(file.filesystem for file, _ in pairs)
        return each(context, lambda pair: self._inspect(*pair, context), pairs, remote)

    def _inspect(self, file: DataFile, index: DataFile | None, context: Context) -> TokenFile:
        context.check()
        if self.length is None and index is None:
            raise self.refuse(
                f'"{file.name}" has no .idx file beside it that marks documents; give the length of a window',
                "length",
            )
        try:
            found = inspect(file, index, np.dtype(self.dtype) if self.dtype else None, self.check_dtype)
        except DataError as error:
            message = f'"{file.name}" cannot be read: {error.message}'
            raise self.refuse(message, getattr(error, "option", "path")) from None
        if self.length is None and found.megatron and not found.megatron.is_complete:
            raise self.refuse(
                f'the documents in "{found.megatron.file.name}" leave out some of its sequences; write it '
                "again, or give a length to read windows",
                "path",
            )
        return found


def _with_indexes(finder: FileFinder, location: str) -> list[DataFile]:
    """The files of tokens at `location`, each followed by its index if it has one."""
    try:
        found = finder.find([_PAIRED_SUFFIX.sub(r".bin\1", location)])
    except NotFound as missing:
        location = re.sub(_END, ".bin", location, count=1)
        try:
            found = finder.find([location])
        except NotFound:
            raise missing from None
    if found[0].pipe:
        found[0].pipe.close()
        raise BadLocation(f"tokens are read from files, not from {found[0].name}")
    files = [file for file in found if not file.name.endswith(_INDEX)]
    others = [file for file in files if not has_suffix(file.name, finder.suffixes)]
    if 0 < len(others) < len(files):
        raise BadLocation(
            f'"{others[0].name}" is named unlike the files of tokens beside it; narrow the glob'
        )
    beside = []
    with contextlib.suppress(NotFound):
        wider = dataclasses.replace(finder, suffixes=(*finder.suffixes, _INDEX))
        beside = wider.find([_PAIRED_SUFFIX.sub(r".idx\1", location)])
    indexes = {file.name.removesuffix(_INDEX) + ".bin": file for file in beside if file.name.endswith(_INDEX)}
    paired = [each for file in files for each in (file, indexes.get(file.name)) if each]
    for name in sorted(indexes.keys() - {file.name for file in files}):
        raise BadLocation(f'the index "{indexes[name].name}" is there, but its tokens "{name}" are not')
    return paired
