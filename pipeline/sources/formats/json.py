"""The `json` source reads an array of records, and the `jsonl` source a record on each line."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.lines import Encoding, Ends, FileEncoding, LineRun, is_utf8, read_runs
from pipeline.sources.formats.sampling import sampled_schema
from pipeline.sources.formats.text import EncodedSource, TextFormat, split_lines
from pipeline.sources.reading.format import Cursor, Format, Piece

MAX_NESTING = 200
_HEAD_BYTES = 1 << 16
_SPACE = " \t\r\n"

_LONG, _STEP = 8 << 20, 1 << 18
_MARKS = bytes(octet in b'",[]{}' for octet in range(256))
_OTHERS = bytes(octet for octet in range(256) if not _MARKS[octet])
_STEPS = np.array([(octet in b"[{") - (octet in b"]}") for octet in range(256)], np.int8)


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number


_scan = json.JSONDecoder().raw_decode
_scan_finite = json.JSONDecoder(parse_float=_finite).raw_decode


class _WithExponent(str):
    """A record that may hold a number too large for a float. Checking every number would be slow."""

    __slots__ = ()


def _mark_exponents(records: list[str], run: LineRun) -> list[str]:
    """Mark the records that may have an exponent of three digits, to check only those for overflow."""
    octets = np.frombuffer(run.buffer, np.uint8)
    digit = octets - ord("0") < 10
    found = digit[:-4] & (octets[1:-3] | 32 == ord("e")) & digit[3:-1] & digit[4:]
    for i in np.unique(run.stops.searchsorted(np.flatnonzero(found), "right")).tolist():
        records[i] = _WithExponent(records[i])
    return records


class _JsonlFormat(TextFormat):
    raw = True

    def piece(self, file: DataFile, run: LineRun) -> Piece:
        lines = _mark_exponents(split_lines(run), run)
        if lines and run.after.row == len(lines):
            self._check_start(file, lines[0].strip(), alone=len(lines) == 1 and run.last)
        return Piece(lines, run.rows, run.after, run.lines, run.faults)

    def _check_start(self, file: DataFile, line: str, alone: bool) -> None:
        if line == "[" or (alone and re.match(r'\[\s*\{\s*"', line)):
            raise DataError(
                "the file holds one JSON array, not a value on each line; read it with the json source"
            )

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return sampled_schema(self, files)

    def decode(self, record: str) -> Any:
        # Files that were joined end to end keep each one's byte-order mark.
        text = record.strip(" \t\r\n\ufeff\x1e")
        try:
            item, end = _scan(text) if type(record) is str else _scan_finite(text)
            if end < len(text):
                raise json.JSONDecodeError("Text follows the value", text, end)
        except json.JSONDecodeError as error:
            place = f"column {error.pos + record.index(text) + 1}"
            if "\n" in text:
                place = f"line {error.lineno} of the record, column {error.colno}"
            spread = text in ("[", "{") or text.endswith(("},", "[{"))
            hint = "; JSON Lines has one whole value on each line, with no commas between" if spread else ""
            if found := text[error.pos : error.pos + 20]:
                place += f", which has {found!r}"
            raise DataError(f"this is not JSON: {error.msg.removesuffix(' at')} at {place}{hint}") from None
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


class _JsonFormat(_JsonlFormat):
    """Reads one JSON array. A file that starts with `{` is JSON Lines, which Spark also names `.json`."""

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[FileEncoding, Generator[LineRun]]:
        coding = self.encoding.of(file)
        if not _is_array(file, coding):
            return super().runs(file, start, size)
        return coding, read_runs(
            file, coding, start, size, ends=element_ends, patience=self.patience, by_lines=False
        )

    def piece(self, file: DataFile, run: LineRun) -> Piece:
        if run.regular:
            return super().piece(file, run)
        elements, lines = [], np.array(run.lines)
        for i, record in enumerate(run.records()):
            text = record.decode()
            elements.append(text.lstrip(_SPACE)[1:].lstrip(_SPACE))
            lines[i] += text.count("\n", 0, len(text) - len(elements[-1]))
        return Piece(_mark_exponents(elements, run), run.rows, run.after, lines, run.faults)

    def _check_start(self, file: DataFile, line: str, alone: bool) -> None:
        # One object is more often a wrapper, such as {"data": [...]}, than a record.
        if not line.endswith("}") or (alone and re.search(r'":\s*(\[\s*[{\[]|\{)', line)):
            raise DataError(
                "the file starts with one JSON object, not an array of records or a record on each line; "
                "load it with json.load, and give its records to Pipeline"
            )


def _is_array(file: DataFile, coding: FileEncoding) -> bool:
    with contextlib.closing(coding.open(file, 0)) as stream:
        while head := stream.read1(_HEAD_BYTES):
            if head := head.lstrip(b" \t\r\n\xef\xbb\xbf"):
                if head[:1] not in b"[{":
                    start = head[:20].decode(errors="replace").splitlines()[0]
                    raise DataError(f'a JSON array starts with "[", but this file starts with {start!r}')
                return head[:1] == b"["
    return False


@register
class JsonSource(EncodedSource, kind="json"):
    """Read files that each hold one JSON array, giving an item for each element.

    The array is read an element at a time, so a file need not fit in memory. A `.json` file with an object on
    each line is read too. A file that is one object, such as `{"data": [...]}`, is refused.

    Example:
        Pipeline(sources.json("annotations.json"))
    """

    suffixes = (".json",)

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return _JsonFormat(Encoding(self.encoding, files), context.shuffle)


@register
class JsonlSource(EncodedSource, kind="jsonl"):
    """Read JSON Lines files, giving the value on each line that is not blank.

    Example:
        Pipeline(sources.jsonl("logs/*.jsonl.gz", max_errors=10), shuffle=True)
    """

    suffixes = (".jsonl", ".ndjson", ".jsonlines")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        return _JsonlFormat(Encoding(self.encoding, files), context.shuffle)


def element_ends(buffer: bytes, final: bool) -> Ends:
    """Find where the whole elements of an array stop in `buffer`, without parsing them.

    Each element begins with the `[` or the comma before it. Once no element is left, raises `DataError`
    unless the array is closed and nothing follows it.
    """
    if len(buffer) > _LONG and not final and _is_one_unfinished(buffer):
        return Ends(np.zeros(0, np.int64))
    octets = np.frombuffer(buffer.replace(b"\\\\", b"  ").replace(b'\\"', b"  "), np.uint8)
    places = np.flatnonzero(np.frombuffer(octets.tobytes().translate(_MARKS), bool))
    quotes = octets[places] == ord('"')
    places = places[~(quotes | np.logical_xor.accumulate(quotes))]
    if not len(places):
        return Ends(places)
    marks = octets[places]
    depths = np.cumsum(_STEPS[marks]) + (marks[0] != ord("["))
    closing = np.flatnonzero(depths == 0)[:1]
    inside = slice(1, closing[0] if len(closing) else None)
    stops = places[inside][(depths[inside] == 1) & (marks[inside] == ord(","))]
    if len(closing):
        close = places[closing[0]]
        # An empty array, and a comma after the last element, leave nothing before the bracket.
        if buffer[(stops[-1] if len(stops) else places[0]) + 1 : close].strip():
            stops = np.append(stops, close)
        elif not len(stops) and buffer[close:].strip() != b"]":
            raise DataError("text follows the JSON array; if each line holds a record, use the jsonl source")
    elif final and not len(stops) and not is_utf8(buffer):
        # In some encodings, a letter's second byte is a backslash. The reader will name the line.
        stops = np.array([len(buffer)])
    elif final and not len(stops):
        raise DataError(
            "the JSON array is not closed: the file is cut short, or a quote or bracket is missing"
        )
    return Ends(stops, np.flatnonzero(octets == ord("\n")).searchsorted(stops), regular=False)


def _is_one_unfinished(buffer: bytes) -> bool:
    """Whether the array's next element surely continues past the end of `buffer`.

    This takes little memory.
    """
    start = re.match(rb"\s*[\[,]", buffer)
    if start is None:
        return False
    depth, quoted, carried = 0, False, b""
    for at in range(start.end(), len(buffer), _STEP):
        text = carried + buffer[at : at + _STEP]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        carried = b"\\" * text.endswith(b"\\")
        if not any(mark in text for mark in (b'"' if quoted else b'"[]{}' if depth else b'",[]{}')):
            continue
        marks = np.frombuffer(text.translate(None, _OTHERS), np.uint8)
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ quoted
        marks = marks[~(quotes | inside)]
        depths = depth + np.cumsum(_STEPS[marks])
        if (depths < 0).any() or (marks[depths == 0] == ord(",")).any():
            return False
        depth, quoted = int(depths[-1]) if len(marks) else depth, bool(inside[-1])
    return True
