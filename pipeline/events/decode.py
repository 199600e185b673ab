"""Turns TensorBoard's `Event` messages, in the styles of TensorFlow 1 and 2 and PyTorch, into values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.events.encode import MARKS, STRING_DTYPE
from pipeline.formats.protowire import Message, WireError

Kind = Literal["scalar", "histogram", "image", "audio", "text", "tensor", "graph", "mark"]

_MARK_NAMES = {status: name for name, status in MARKS.items()}
_HALF, _BFLOAT16 = 19, 14
# TensorFlow's dtype: how an element is stored, and the field of TensorProto that lists the elements.
_DTYPES = {
    1: ("<f4", 5),
    2: ("<f8", 6),
    3: ("<i4", 7),
    4: ("u1", 7),
    5: ("<i2", 7),
    6: ("i1", 7),
    9: ("<i8", 10),
    10: ("?", 11),
    17: ("<u2", 7),
    22: ("<u4", 16),
    23: ("<u8", 17),
    _HALF: ("<u2", 13),
    _BFLOAT16: ("<u2", 13),
}
_MAX_IMPLIED_ELEMENTS = 1 << 24


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. With no values, both are empty."""

    edges: tuple[float, ...]
    counts: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Event:
    """One logged value. `run` is its file's folder, relative to the one being read.

    By `kind`, `value` is a float (scalar), a `Histogram`, a file's bytes (image, audio), a str (text), a
    numpy array (tensor), a serialized graph, or "start", "stop" or "checkpoint" (mark).
    """

    tag: str
    step: int
    wall_time: float
    value: Any
    kind: Kind = "scalar"
    run: str = "."


def start_step(payload: bytes) -> int | None:
    """The step from which this event replaces earlier ones, if it marks a start."""
    if b"\x08\x01" not in payload:
        return None
    message = Message(payload)
    return message.integer(2) if message.message(7).integer(1) == MARKS["start"] else None


def wall_time(payload: bytes) -> float:
    return Message(payload).float64(1)


def events(payload: bytes, run: str, plugins: dict[str, str]) -> list[Event]:
    """The values of one record. `plugins` remembers each tag's, which a writer need state only once."""
    message = Message(payload)
    step, time = message.integer(2), message.float64(1)
    if 4 in message:
        return [Event("graph", step, time, message.blob(4), "graph", run)]
    if 7 in message and (name := _MARK_NAMES.get(message.message(7).integer(1))):
        return [Event(name, step, time, name, "mark", run)]
    found = []
    for value in message.message(5).messages(1):
        tag = value.text(1) or value.text(7)
        if 9 in value and tag not in plugins:
            plugins[tag] = value.message(9).message(1).text(1)
        found += [
            Event(tag, step, time, item, kind, run) for kind, item in _values(value, plugins.get(tag, ""))
        ]
    return found


def _values(value: Message, plugin: str) -> Iterator[tuple[Kind, Any]]:
    if 2 in value:
        yield "scalar", value.float32(2)
    elif 5 in value:
        yield "histogram", _histogram(value.message(5))
    elif 4 in value:
        yield "image", value.message(4).blob(4)
    elif 6 in value:
        yield "audio", value.message(6).blob(4)
    elif 8 in value and (tensor := _tensor(value.message(8))) is not None:
        yield from _tensor_values(tensor, plugin)


def _tensor_values(tensor: NDArray[Any], plugin: str) -> Iterator[tuple[Kind, Any]]:
    strings = tensor.dtype == object
    if not strings and tensor.size == 1 and (plugin == "scalars" or (not plugin and not tensor.ndim)):
        yield "scalar", float(tensor.item())
    elif not strings and plugin == "histograms" and tensor.shape[1:] == (3,):
        edges = tensor[:, 0].tolist() + tensor[-1:, 1].tolist()
        yield "histogram", Histogram(tuple(edges), tuple(tensor[:, 2].tolist()))
    elif strings and plugin == "text":
        rows = tensor.reshape(len(tensor), -1) if tensor.ndim and tensor.size else tensor.reshape(1, -1)
        yield "text", b"\n".join(b"\t".join(row) for row in rows).decode(errors="replace")
    elif strings and plugin == "images":
        # The width and the height come first.
        yield from (("image", data) for data in tensor.ravel()[2:])
    elif strings and plugin == "audio":
        # Each clip is followed by its label.
        yield from (("audio", data) for data in tensor.ravel()[::2])
    elif strings and plugin.startswith("graph"):
        yield from (("graph", data) for data in tensor.ravel())
    else:
        yield "tensor", tensor


def _histogram(message: Message) -> Histogram:
    """Trimmed to the values' range, as TensorBoard shows it: the stored outer limits may be ±1.8e308."""
    limits, counts = message.floats(6, "<f8"), message.floats(7, "<f8")
    filled = np.flatnonzero(counts > 0)
    if not filled.size:
        return Histogram((), ())
    first, last = filled[0], filled[-1]
    if len(limits) < last:
        raise WireError(f"a histogram has {len(counts)} buckets but {len(limits)} limits")
    edges = (message.float64(1), *limits[first:last].tolist(), message.float64(2))
    return Histogram(edges, tuple(counts[first : last + 1].tolist()))


def _tensor(message: Message) -> NDArray[Any] | None:
    """The array in a TensorProto; None for complex, quantized and other types that no summary uses."""
    code = message.integer(1)
    shape = [dimension.integer(1) for dimension in message.message(2).messages(2)]
    if code != STRING_DTYPE and code not in _DTYPES:
        return None
    try:
        flat = _elements(message, code)
        missing = math.prod(shape) - flat.size
        if 0 < missing <= _MAX_IMPLIED_ELEMENTS:
            # A writer may leave out repeats of the last element, or all elements if they are zero.
            last = flat[-1:] if flat.size else np.array([b"" if code == STRING_DTYPE else 0], flat.dtype)
            flat = np.concatenate([flat, last.repeat(missing)])
        return flat.reshape(shape)
    except ValueError as error:
        raise WireError(f"a tensor's data does not fit its shape {tuple(shape)}") from error


def _elements(message: Message, code: int) -> NDArray[Any]:
    if code == STRING_DTYPE:
        return np.array(message.blobs(8), object)
    dtype, field = _DTYPES[code]
    if content := message.blob(4):
        flat = np.frombuffer(content, dtype)
    elif dtype.startswith("<f"):
        flat = message.floats(field, dtype)
    else:
        flat = np.array(message.integers(field), np.int64).astype(dtype)
    if code == _BFLOAT16:
        return (flat.astype(np.uint32) << 16).view(np.float32)
    return flat.view("<f2") if code == _HALF else flat
