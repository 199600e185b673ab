"""The msgpack sink."""

from __future__ import annotations

from typing import Any

from pipeline.definition.context import Context
from pipeline.formats.msgpack_records import record_packer
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder, RecordEncoder
from pipeline.sinks.file_sink import RecordSink
from pipeline.sinks.rows import named, simpler


@register
class MsgpackSink(RecordSink, kind="msgpack"):
    """Write each row as one msgpack value. Arrays keep their shape and dtype.

    Example:
        Pipeline({"x": np.eye(3)}).write(sinks.msgpack("out.msgpack")).run_sync()
    """

    def encoder(self, context: Context) -> Encoder:
        return _MsgpackEncoder(self.codec())


class _MsgpackEncoder(RecordEncoder):
    title = "msgpack"

    def __init__(self, compression: str | None) -> None:
        super().__init__(compression)
        self._pack = record_packer(simpler)

    def record(self, row: Any) -> bytes:
        return self._pack(named(row) or row)
