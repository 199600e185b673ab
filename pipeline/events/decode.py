"""Turns TensorBoard's `Event` messages, in the styles of TensorFlow 1 and 2 and PyTorch, into values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.events.encode import MARKS, STRING_DTYPE
from pipeline.formats.protowire import MessageParser, WireError

Kind = Literal["scalar", "histogram", "image", "audio", "text", "tensor", "graph", "mark"]

_MARK_NAMES = {status: name for name, status in MARKS.items()}
_HALF, _BFLOAT16 = 19, 14
# TensorFlow's dtype: how an element is stored, and the field of TensorProto that lists the elements.
_DTYPES = {
    1: ("<f4", "floats"),
    2: ("<f8", "doubles"),
    3: ("<i4", "int32s"),
    4: ("u1", "int32s"),
    5: ("<i2", "int32s"),
    6: ("i1", "int32s"),
    9: ("<i8", "int64s"),
    10: ("?", "bools"),
    17: ("<u2", "int32s"),
    22: ("<u4", "uint32s"),
    23: ("<u8", "uint64s"),
    _HALF: ("<u2", "halves"),
    _BFLOAT16: ("<u2", "halves"),
}
_MAX_IMPLIED_ELEMENTS = 1 << 24
# The parts of TensorBoard's event.proto, summary.proto and tensor.proto that are read.
_PARSER = MessageParser(
    Event={
        "wall_time": (1, "double"),
        "step": (2, "int64"),
        "graph": (4, "bytes"),
        "summary": (5, "Summary"),
        "mark": (7, "Mark"),
    },
    Mark={"status": (1, "int64")},
    Summary={"values": (1, "repeated Value")},
    Value={
        "tag": (1, "bytes"),
        "scalar": (2, "float"),
        "image": (4, "Media"),
        "histogram": (5, "Histogram"),
        "audio": (6, "Media"),
        "node_name": (7, "bytes"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    Media={"data": (4, "bytes")},
    Metadata={"plugin": (1, "Plugin")},
    Plugin={"name": (1, "bytes")},
    Histogram={
        "min": (1, "double"),
        "max": (2, "double"),
        "limits": (6, "repeated double"),
        "counts": (7, "repeated double"),
    },
    Tensor={
        "dtype": (1, "int64"),
        "shape": (2, "Shape"),
        "content": (4, "bytes"),
        "floats": (5, "repeated float"),
        "doubles": (6, "repeated double"),
        "int32s": (7, "repeated int64"),
        "strings": (8, "repeated bytes"),
        "int64s": (10, "repeated int64"),
        "bools": (11, "repeated int64"),
        "halves": (13, "repeated int64"),
        "uint32s": (16, "repeated int64"),
        "uint64s": (17, "repeated int64"),
    },
    Shape={"axes": (2, "repeated Axis")},
    Axis={"size": (1, "int64")},
)


@dataclass(frozen=True, slots=True)
class Histogram:
    """The value of a histogram event. If it counted no values, both fields are empty.

    Attributes:
        edges: The limits of the buckets, in rising order.
        counts: How many values lie between `edges[i]` and `edges[i + 1]`.

    Example:
        from pipeline.events import read_events

        for event in read_events("logs/", kinds="histogram"):
            print(event.value.edges, event.value.counts)
    """

    edges: tuple[float, ...]
    counts: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Event:
    """One logged value.

    Attributes:
        tag: The name that it was logged under.
        step: The step that it was logged at.
        wall_time: When it was logged, in seconds since 1970.
        value: It depends on `kind`: a float for "scalar", a `Histogram` for "histogram", a file's bytes for
            "image" and "audio", a string for "text", a NumPy array for "tensor", a serialized graph for
            "graph", and "start", "stop" or "checkpoint" for "mark".
        kind: What sort of value it is. A video is an "image".
        run: The folder of its file, relative to the one being read.

    Example:
        from pipeline.events import read_events

        losses = {event.step: event.value for event in read_events("logs/", tags="train/loss")}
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
    message = _PARSER.parse(payload)
    return message.step if message.mark.status == MARKS["start"] else None


def wall_time(payload: bytes) -> float:
    return float(_PARSER.parse(payload).wall_time)


def events(payload: bytes, run: str, plugins: dict[str, str]) -> list[Event]:
    """The values of one record. `plugins` remembers each tag's plugin, which a writer may name only once."""
    message = _PARSER.parse(payload)
    step, time = message.step, message.wall_time
    if message.HasField("graph"):
        return [Event("graph", step, time, message.graph, "graph", run)]
    if name := _MARK_NAMES.get(message.mark.status):
        return [Event(name, step, time, name, "mark", run)]
    found = []
    for value in message.summary.values:
        tag = (value.tag or value.node_name).decode(errors="replace")
        if value.HasField("metadata") and tag not in plugins:
            plugins[tag] = value.metadata.plugin.name.decode(errors="replace")
        for kind, item in _values(value, plugins.get(tag, "")):
            found.append(Event(tag, step, time, item, kind, run))
    return found


def _values(value: Any, plugin: str) -> Iterator[tuple[Kind, Any]]:
    if value.HasField("scalar"):
        yield "scalar", value.scalar
    elif value.HasField("histogram"):
        yield "histogram", _histogram(value.histogram)
    elif value.HasField("image"):
        yield "image", value.image.data
    elif value.HasField("audio"):
        yield "audio", value.audio.data
    elif (tensor := _tensor(value.tensor)) is not None:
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


def _histogram(message: Any) -> Histogram:
    """Trimmed to the values' range, as TensorBoard shows it: the stored outer limits may be ±1.8e308."""
    limits, counts = np.array(message.limits), np.array(message.counts)
    filled = np.flatnonzero(counts > 0)
    if not filled.size:
        return Histogram((), ())
    first, last = filled[0], filled[-1]
    if len(limits) < last:
        raise WireError(f"a histogram has {len(counts)} buckets but {len(limits)} limits")
    edges = (message.min, *limits[first:last].tolist(), message.max)
    return Histogram(edges, tuple(counts[first : last + 1].tolist()))


def _tensor(message: Any) -> NDArray[Any] | None:
    """The array in a TensorProto; None for complex, quantized and other types that no summary uses."""
    code = message.dtype
    shape = [axis.size for axis in message.shape.axes]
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


def _elements(message: Any, code: int) -> NDArray[Any]:
    if code == STRING_DTYPE:
        return np.array(message.strings[:], object)
    dtype, field = _DTYPES[code]
    if content := message.content:
        flat = np.frombuffer(content, dtype)
    elif dtype.startswith("<f"):
        flat = np.array(getattr(message, field), dtype)
    else:
        flat = np.array(getattr(message, field), np.int64).astype(dtype)
    if code == _BFLOAT16:
        return (flat.astype(np.uint32) << 16).view(np.float32)
    return flat.view("<f2") if code == _HALF else flat
