"""Where rows go."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.sinks.csv_sink import Csv as csv
    from pipeline.sinks.jsonl_sink import Jsonl as jsonl
    from pipeline.sinks.msgpack_sink import Msgpack as msgpack
    from pipeline.sinks.parquet_sink import Parquet as parquet
    from pipeline.sinks.tfrecord_sink import TFRecord as tfrecord

__all__ = ["csv", "jsonl", "msgpack", "parquet", "tfrecord"]

provide(
    "sink",
    __name__,
    {
        "csv": "csv_sink:Csv",
        "jsonl": "jsonl_sink:Jsonl",
        "msgpack": "msgpack_sink:Msgpack",
        "parquet": "parquet_sink:Parquet",
        "tfrecord": "tfrecord_sink:TFRecord",
    },
)
