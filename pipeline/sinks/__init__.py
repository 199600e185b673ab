"""The sinks, which `Pipeline.write` sends rows to. A new file format is a `FileSink` and an `Encoder`."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.sinks.csv_sink import CsvSink as csv
    from pipeline.sinks.function_sink import FunctionSink as function
    from pipeline.sinks.jsonl_sink import JsonlSink as jsonl
    from pipeline.sinks.msgpack_sink import MsgpackSink as msgpack
    from pipeline.sinks.parquet_sink import ParquetSink as parquet
    from pipeline.sinks.tfrecord_sink import TFRecordSink as tfrecord

__all__ = ["csv", "function", "jsonl", "msgpack", "parquet", "tfrecord"]

provide(
    "sink",
    __name__,
    {
        "csv": "csv_sink:CsvSink",
        "function": "function_sink:FunctionSink",
        "jsonl": "jsonl_sink:JsonlSink",
        "msgpack": "msgpack_sink:MsgpackSink",
        "parquet": "parquet_sink:ParquetSink",
        "tfrecord": "tfrecord_sink:TFRecordSink",
    },
)
