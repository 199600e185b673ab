"""Finding the elements of a JSON array without parsing them."""

from __future__ import annotations

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.reading.lines import Ends, is_utf8

_MARKS = bytes(octet in b'",[]{}' for octet in range(256))
_STEPS = np.array([(octet in b"[{") - (octet in b"]}") for octet in range(256)], np.int8)


def element_ends(buffer: bytes, final: bool) -> Ends:
    """Where the whole elements in `buffer` stop. Each begins with the `[` or the comma before it.

    Raises `DataError`, once no element is left, unless the array is closed and nothing follows it.
    """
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
