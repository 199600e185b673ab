"""The TFRecord sink."""

from __future__ import annotations

from typing import Any

from pipeline.definition.context import Context
from pipeline.formats.example import encode_example
from pipeline.formats.framing import frame
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder, RecordEncoder
from pipeline.sinks.file_sink import RecordSink
from pipeline.sinks.rows import fields_of, named, simpler


@register
class TFRecordSink(RecordSink, kind="tfrecord"):
    """Write each row as a `tf.train.Example`.

    Floats are stored in 32 bits, and a nested field is named `outer/inner`. The `tfrecord` source gives
    arrays back with their shape and dtype.

    Example:
        Pipeline({"x": np.arange(6).reshape(3, 2)}).write(sinks.tfrecord("out.tfrecord")).run_sync()
    """

    def encoder(self, context: Context) -> Encoder:
        return _ExampleEncoder(self.codec())


class _ExampleEncoder(RecordEncoder):
    title = "a tf.train.Example"

    def record(self, row: Any) -> bytes:
        flat: dict[str, Any] = {}
        _flatten(fields_of(row), "", flat)
        return frame([encode_example(flat, simpler)])


def _flatten(fields: dict[Any, Any], prefix: str, flat: dict[str, Any]) -> None:
    for name, value in fields.items():
        path = f"{prefix}{name}"
        if type(value) not in (int, float, str, bytes) and (inner := named(value)):
            _flatten(inner, f"{path}/", flat)
        elif path in flat:
            raise ValueError(f'two of its fields are named "{path}"')
        else:
            flat[path] = value
