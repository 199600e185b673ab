"""Where items come from."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.sources.array_source import Numpy as numpy
    from pipeline.sources.arrow_source import Arrow as arrow
    from pipeline.sources.combining.concat import Concat as concat
    from pipeline.sources.combining.merge import Merge as merge
    from pipeline.sources.combining.mix import Mix as mix
    from pipeline.sources.combining.zip import Zip as zip
    from pipeline.sources.csv_source import Csv as csv
    from pipeline.sources.json_sources import Json as json
    from pipeline.sources.json_sources import Jsonl as jsonl
    from pipeline.sources.msgpack_source import Msgpack as msgpack
    from pipeline.sources.parquet_source import Parquet as parquet
    from pipeline.sources.python_source import Python as python
    from pipeline.sources.text_source import Text as text
    from pipeline.sources.tfrecord_source import TFRecord as tfrecord
    from pipeline.sources.webdataset_source import WebDataset as webdataset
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
        "arrow": "arrow_source:Arrow",
        "concat": "combining.concat:Concat",
        "csv": "csv_source:Csv",
        "files": "whole_files:Files",
        "json": "json_sources:Json",
        "jsonl": "json_sources:Jsonl",
        "merge": "combining.merge:Merge",
        "mix": "combining.mix:Mix",
        "msgpack": "msgpack_source:Msgpack",
        "numpy": "array_source:Numpy",
        "parquet": "parquet_source:Parquet",
        "python": "python_source:Python",
        "text": "text_source:Text",
        "tfrecord": "tfrecord_source:TFRecord",
        "webdataset": "webdataset_source:WebDataset",
        "zip": "combining.zip:Zip",
    },
)
