"""Encodes TensorBoard's `Event` messages. The field numbers are those of event.proto and summary.proto.

They are encoded by hand for speed; see `formats/protowire.py`.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from pipeline.events.graphs import GraphNode
from pipeline.events.pictures import to_gif, to_pixels, to_png
from pipeline.formats.protowire import bytes_field, double_field, int_field, varint

MARKS = {"start": 1, "stop": 2, "checkpoint": 3}
STRING_DTYPE = 7

_TIME_THEN_STEP = struct.Struct("<BdB").pack
_FLOAT = struct.Struct("<f").pack
_step = lru_cache(maxsize=16)(varint)


def event(wall_time: float, step: int, body: bytes) -> bytes:
    """An event around a body made by one of the other functions here."""
    return _TIME_THEN_STEP(0x09, wall_time, 0x10) + varint(step) + body


def version() -> bytes:
    return bytes_field(3, b"brain.Event:2")


def mark(kind: str) -> bytes:
    return bytes_field(7, int_field(1, MARKS[kind]))


def scalar_event(wall_time: float, step: int, tag: str, value: float) -> bytes:
    """The same as `event` around `scalar`, with fewer calls: a log is mostly these."""
    try:
        return _TIME_THEN_STEP(0x09, wall_time, 0x10) + _step(step) + _scalar_prefix(tag) + _FLOAT(value)
    except OverflowError:
        return scalar_event(wall_time, step, tag, math.copysign(math.inf, value))


def scalar(tag: str, array: Any) -> bytes:
    with np.errstate(over="ignore"):
        return _scalar_prefix(tag) + np.asarray(array).astype("<f4").tobytes()


def histogram(tag: str, array: Any, bins: int) -> bytes:
    values = np.asarray(array).astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return _summary(tag, bytes_field(5, b""))
    low, high = values.min(), values.max()
    share = np.linspace(0, 1, bins + 1)
    with np.errstate(over="ignore"):
        # Unlike equal steps of `high - low`, this neither overflows nor needs the edges to be distinct.
        edges = np.unique(np.clip(low * (1 - share) + high * share, low, high))
        totals = (low, high, values.size, values.sum(), np.square(values).sum())
    if low == high:
        edges = np.array([low, high])
    counts, _ = np.histogram(values, edges)
    body = b"".join(double_field(number, total) for number, total in enumerate(totals, 1))
    body += bytes_field(6, edges[1:].astype("<f8").tobytes()) + bytes_field(7, counts.astype("<f8").tobytes())
    return _summary(tag, bytes_field(5, body))


def image(tag: str, array: Any) -> bytes:
    pixels = to_pixels(array, rank=3)
    return _picture(tag, pixels.shape, to_png(pixels))


def video(tag: str, array: Any, fps: float) -> bytes:
    frames = to_pixels(array, rank=4)
    return _picture(tag, frames.shape[1:], to_gif(frames, fps))


def text(tag: str, value: str) -> bytes:
    return _string_tensor(tag, _utf8(value), plugin=b"text")


def graph(name: str | None, nodes: Iterable[GraphNode]) -> bytes:
    graph_def = b"".join(bytes_field(1, _node(node)) for node in nodes)
    if name is None:
        return bytes_field(4, graph_def)
    # A run has one GraphDef. Others go by tag, in RunMetadata.function_graphs.pre_optimization_graph.
    run_metadata = bytes_field(4, bytes_field(2, graph_def))
    return _string_tensor(name, run_metadata, plugin=b"graph_run_metadata_graph", content=b"1")


def _node(node: GraphNode) -> bytes:
    parts = [bytes_field(1, _utf8(node.name)), bytes_field(2, _utf8(node.op))]
    parts += [bytes_field(3, _utf8(name)) for name in node.inputs]
    if node.detail:
        attribute = bytes_field(1, b"detail") + bytes_field(2, bytes_field(2, _utf8(node.detail)))
        parts.append(bytes_field(5, attribute))
    return b"".join(parts)


@lru_cache(maxsize=4096)
def _scalar_prefix(tag: str) -> bytes:
    """All of a scalar's summary but its last four bytes, which are the value."""
    return _summary(tag, b"\x15" + bytes(4))[:-4]


def _picture(tag: str, shape: tuple[int, ...], data: bytes) -> bytes:
    sizes = b"".join(int_field(number, size) for number, size in enumerate(shape, 1))
    return _summary(tag, bytes_field(4, sizes + bytes_field(4, data)))


def _string_tensor(tag: str, data: bytes, plugin: bytes, content: bytes = b"") -> bytes:
    tensor = int_field(1, STRING_DTYPE) + bytes_field(2, b"") + bytes_field(8, data)
    metadata = bytes_field(1, bytes_field(1, plugin) + bytes_field(2, content))
    return _summary(tag, bytes_field(8, tensor) + bytes_field(9, metadata))


def _summary(tag: str, value: bytes) -> bytes:
    return bytes_field(5, bytes_field(1, bytes_field(1, _utf8(tag)) + value))


def _utf8(value: str) -> bytes:
    # A file name may hold lone surrogates, and protobuf's parsers refuse a message with invalid UTF-8.
    return value.encode(errors="backslashreplace")
