"""Where rows go."""

from pipeline.sinks.csv_sink import Csv
from pipeline.sinks.jsonl_sink import Jsonl
from pipeline.sinks.msgpack_sink import Msgpack
from pipeline.sinks.parquet_sink import Parquet
from pipeline.sinks.tfrecord_sink import TFRecord

__all__ = ["csv", "jsonl", "msgpack", "parquet", "tfrecord"]

csv = Csv
jsonl = Jsonl
msgpack = Msgpack
parquet = Parquet
tfrecord = TFRecord
