"""The sources with a record on each line: JSON Lines and plain text."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Generator, Sequence
from dataclasses import KW_ONLY
from typing import Any

from pipeline.definition.columns import Columns, objects
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.file_source import FileSource
from pipeline.sources.reading.coding import Coding, check_encoding
from pipeline.sources.reading.format import Cursor, Format, Piece
from pipeline.sources.reading.lines import LineFormat, Run, read_runs
from pipeline.sources.reading.locations import suffix_of
from pipeline.sources.reading.streams import DataFile

MAX_NESTING = 200
_scan = json.JSONDecoder().raw_decode


@dataclasses.dataclass(frozen=True)
class _Lines(LineFormat):
    keep_blank: bool

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[Coding, Generator[Run]]:
        coding = Coding.of(file, self.encoding)
        blank, patience = b"" if self.keep_blank else b" \t\r\n", None if self.shuffled else 0
        return coding, read_runs(file, coding, start, size, blank=blank, patience=patience)

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        coding, runs = self.runs(file, start, size)
        with contextlib.closing(runs):
            for run in runs:
                run = run.as_utf8(coding, file.name)
                lines = run.buffer.decode().replace("\r\n", "\n").split("\n")[:-1]
                yield self.piece(file, run, lines)

    def piece(self, file: DataFile, run: Run, lines: list[str]) -> Piece:
        data = Columns({"text": objects(lines)}, len(lines))
        return Piece(data, run.rows, run.after, run.lines, run.faults, run.notes)


class _JsonLines(_Lines):
    raw = True

    def piece(self, file: DataFile, run: Run, lines: list[str]) -> Piece:
        notes = run.notes
        if lines and run.after.row == len(lines):
            lone_table = len(lines) == 1 and lines[0].startswith("[{")
            if lines[0].rstrip() == "[" or (lone_table and suffix_of(file.name) == ".json"):
                raise DataError("the file holds one JSON array; JSON Lines has a whole value on each line")
            if lone_table and run.after.offset == file.size:
                notes += (
                    f"{file.name} holds one JSON array, which is read as one item; "
                    "JSON Lines has each record on a line of its own",
                )
        return Piece(lines, run.rows, run.after, run.lines, run.faults, notes)

    def decode(self, record: str) -> Any:
        # Files that were joined end to end keep each one's byte-order mark.
        text = record.strip(" \t\r\ufeff\x1e")
        try:
            item, end = _scan(text)
            if end < len(text):
                raise json.JSONDecodeError("Text follows the value", text, end)
        except json.JSONDecodeError as error:
            column = error.pos + record.index(text) + 1
            spread = text in ("[", "{") or text.endswith(("},", "[{"))
            hint = "; JSON Lines has one whole value on each line, with no commas between" if spread else ""
            raise DataError(
                f"this is not JSON: {error.msg.removesuffix(' at')} at column {column}{hint}"
            ) from None
        except ValueError as error:
            raise DataError(f"this JSON cannot be read: {error}") from None
        except RecursionError:
            raise _too_deep() from None
        if end > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING:
            _check_nesting(item)
        return item


def _too_deep() -> DataError:
    return DataError(f"the value is nested deeper than the limit of {MAX_NESTING}")


def _check_nesting(item: Any) -> None:
    level = [item] if type(item) in (list, dict) else []
    for _ in range(MAX_NESTING):
        inside = (node.values() if type(node) is dict else node for node in level)
        level = [value for values in inside for value in values if type(value) in (list, dict)]
        if not level:
            return
    raise _too_deep()


class _Encoded(FileSource):
    _: KW_ONLY
    encoding: str | None = None

    def validate(self) -> None:
        check_encoding(self, self.encoding)


@register
class Jsonl(_Encoded, kind="jsonl"):
    """The JSON value on each line that is not blank."""

    suffixes = (".jsonl", ".ndjson", ".jsonlines")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return _JsonLines(self.encoding, context.shuffle, keep_blank=False)


@register
class Text(_Encoded, kind="text"):
    """`{"text": line}` for each line, without its line break. `skip_blank` leaves out blank ones."""

    suffixes = (".txt", ".text")
    _: KW_ONLY
    skip_blank: bool = False

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return _Lines(self.encoding, context.shuffle, keep_blank=not self.skip_blank)
