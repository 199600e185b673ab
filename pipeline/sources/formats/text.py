"""The `text` source reads plain text, a line at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Sequence
from dataclasses import KW_ONLY

from pipeline.data.columns import Columns
from pipeline.data.exact import objects
from pipeline.definition.context import Context
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.lines import (
    Encoding,
    FileEncoding,
    LineFormat,
    LineRun,
    check_encoding,
    read_runs,
)
from pipeline.sources.reading.format import Cursor, Format, Piece


@dataclasses.dataclass(frozen=True)
class TextFormat(LineFormat):
    """A format with a record on each line. A subclass overrides `piece` to parse the lines."""

    keep_blank: bool = False

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[FileEncoding, Generator[LineRun]]:
        coding = self.encoding.of(file)
        blank = b"" if self.keep_blank else b" \t\r\n"
        return coding, read_runs(file, coding, start, size, blank=blank, patience=self.patience)

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        coding, runs = self.runs(file, start, size)
        with contextlib.closing(runs):
            for run in runs:
                yield self.piece(file, run.as_utf8(coding))

    def piece(self, file: DataFile, run: LineRun) -> Piece:
        lines = split_lines(run)
        return Piece(
            Columns({"text": objects(lines)}, len(lines)), run.rows, run.after, run.lines, run.faults
        )


def split_lines(run: LineRun) -> list[str]:
    return run.buffer.decode().replace("\r\n", "\n").split("\n")[:-1]


class EncodedSource(FileSource):
    """A source of text files.

    Args:
        encoding: Python's name of the files' encoding, such as `"cp1252"` or `"utf-16"`. By default UTF-8,
            with or without a byte-order mark.
    """

    _: KW_ONLY
    encoding: str | None = None

    def validate(self) -> None:
        check_encoding(self, self.encoding)


@register
class TextSource(EncodedSource, kind="text"):
    """Read text files, giving `{"text": line}` for each line, without its line break.

    Args:
        skip_blank: Whether to leave out lines that are empty or hold only spaces and tabs.

    Example:
        Pipeline(sources.text("corpus/*.txt", skip_blank=True))
    """

    suffixes = (".txt", ".text")
    _: KW_ONLY
    skip_blank: bool = False

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return TextFormat(Encoding(self.encoding, files), context.shuffle, keep_blank=not self.skip_blank)
