"""Events as JSON Lines and CSV."""

from __future__ import annotations

import base64
import csv
import io
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipeline.events.decode import Event, Histogram

_COLUMNS = ("run", "tag", "step", "wall_time", "kind", "value")
_FLOAT32_EXACT_BELOW = 2**24


def jsonl_lines(events: Iterable[Event]) -> Iterator[str]:
    """A line of strict JSON for each event, as soon as it arrives.

    Bytes are in base64, and numbers that JSON lacks are the strings "NaN", "Infinity" and "-Infinity".
    """
    for event in events:
        yield json.dumps(dict(zip(_COLUMNS, _row(event), strict=True))) + "\n"


def csv_lines(events: Iterable[Event]) -> Iterator[str]:
    """A header, then a row per event. Values are as in `jsonl_lines`; a compound one is a JSON cell."""
    yield _csv_line(_COLUMNS)
    for event in events:
        yield _csv_line(json.dumps(cell) if isinstance(cell, dict | list) else cell for cell in _row(event))


def _csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    # Only the default line ending makes the writer quote a cell that holds a bare carriage return.
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _row(event: Event) -> tuple[Any, ...]:
    value = _shortest(event.value) if event.kind == "scalar" else event.value
    return event.run, event.tag, event.step, _plain(event.wall_time), event.kind, _plain(value)


def _shortest(number: float) -> float:
    """A 32-bit float with no more digits than identify it: 0.3, not 0.30000001192092896."""
    if abs(number) < _FLOAT32_EXACT_BELOW and float(narrow := np.float32(number)) == number:
        return float(str(narrow))
    return number


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Histogram):
        return {"edges": _plain(value.edges), "counts": _plain(value.counts)}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
