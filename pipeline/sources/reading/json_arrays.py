"""Finding the elements of a JSON array without parsing them."""

from __future__ import annotations

import re

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.reading.lines import Ends, is_utf8

_LONG, _STEP = 8 << 20, 1 << 18
_MARKS = bytes(octet in b'",[]{}' for octet in range(256))
_OTHERS = bytes(octet for octet in range(256) if not _MARKS[octet])
_STEPS = np.array([(octet in b"[{") - (octet in b"]}") for octet in range(256)], np.int8)


def element_ends(buffer: bytes, final: bool) -> Ends:
    """Where the whole elements in `buffer` stop. Each begins with the `[` or the comma before it.

    Raises `DataError`, once no element is left, unless the array is closed and nothing follows it.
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
    """Whether the first element surely goes on beyond `buffer`. It takes little memory to see."""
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
