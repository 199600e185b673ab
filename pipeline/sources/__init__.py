"""Where items come from."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.sources.array_source import NumpySource as numpy
    from pipeline.sources.arrow_source import ArrowSource as arrow
    from pipeline.sources.combining.concat import Concat as concat
    from pipeline.sources.combining.merge import Merge as merge
    from pipeline.sources.combining.mix import Mix as mix
    from pipeline.sources.combining.zip import Zip as zip
    from pipeline.sources.csv_source import CsvSource as csv
    from pipeline.sources.json_sources import JsonlSource as jsonl
    from pipeline.sources.json_sources import JsonSource as json
    from pipeline.sources.msgpack_source import MsgpackSource as msgpack
    from pipeline.sources.parquet_source import ParquetSource as parquet
    from pipeline.sources.python_source import Python as python
    from pipeline.sources.text_source import TextSource as text
    from pipeline.sources.tfrecord_source import TFRecordSource as tfrecord
    from pipeline.sources.webdataset_source import WebDatasetSource as webdataset
    from pipeline.sources.whole_files import Files as files

__all__ = [
    "arrow",
    "concat",
    "csv",
    "files",
    "json",
    "jsonl",
    "merge",
    "mix",
    "msgpack",
    "numpy",
    "parquet",
    "python",
    "text",
    "tfrecord",
    "webdataset",
    "zip",
]

provide(
    "source",
    __name__,
    {
        "arrow": "arrow_source:ArrowSource",
        "concat": "combining.concat:Concat",
        "csv": "csv_source:CsvSource",
        "files": "whole_files:Files",
        "json": "json_sources:JsonSource",
        "jsonl": "json_sources:JsonlSource",
        "merge": "combining.merge:Merge",
        "mix": "combining.mix:Mix",
        "msgpack": "msgpack_source:MsgpackSource",
        "numpy": "array_source:NumpySource",
        "parquet": "parquet_source:ParquetSource",
        "python": "python_source:Python",
        "text": "text_source:TextSource",
        "tfrecord": "tfrecord_source:TFRecordSource",
        "webdataset": "webdataset_source:WebDatasetSource",
        "zip": "combining.zip:Zip",
    },
)
