"""A source is where a pipeline's items come from.

objects/       Python objects: sequences, iterables, queues, and functions that give one
file_source    the base of the sources that read files, which joins the next three
filesystem/    finding files and opening their bytes, local or remote
formats/       turning bytes into records; a new file format goes here
reading/       the order of records: shuffles, shards and positions, for every format
combining/     sources made of other pipelines
incremental/   reading only the files that are new to a run folder
rerun/         the source `rejected`, which reads the records that a run set aside
indexed        the reader of anything that allows random access
"""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.sources.combining.concat import Concat as concat
    from pipeline.sources.combining.merge import Merge as merge
    from pipeline.sources.combining.mix import Mix as mix
    from pipeline.sources.combining.zip import Zip as zip
    from pipeline.sources.formats.arrow.sources import ArrowSource as arrow
    from pipeline.sources.formats.arrow.sources import ParquetSource as parquet
    from pipeline.sources.formats.csv.source import CsvSource as csv
    from pipeline.sources.formats.image_folders import Images as images
    from pipeline.sources.formats.json import JsonlSource as jsonl
    from pipeline.sources.formats.json import JsonSource as json
    from pipeline.sources.formats.msgpack import MsgpackSource as msgpack
    from pipeline.sources.formats.numpy import NumpySource as numpy
    from pipeline.sources.formats.text import TextSource as text
    from pipeline.sources.formats.tfrecord import TFRecordSource as tfrecord
    from pipeline.sources.formats.tokens.source import Tokens as tokens
    from pipeline.sources.formats.webdataset import WebDatasetSource as webdataset
    from pipeline.sources.formats.whole_files import Files as files
    from pipeline.sources.objects.source import Python as python
    from pipeline.sources.rerun.source import Rejected as rejected

__all__ = [
    "arrow",
    "concat",
    "csv",
    "files",
    "images",
    "json",
    "jsonl",
    "merge",
    "mix",
    "msgpack",
    "numpy",
    "parquet",
    "python",
    "rejected",
    "text",
    "tfrecord",
    "tokens",
    "webdataset",
    "zip",
]

provide(
    "source",
    __name__,
    {
        "arrow": "formats.arrow.sources:ArrowSource",
        "concat": "combining.concat:Concat",
        "csv": "formats.csv.source:CsvSource",
        "files": "formats.whole_files:Files",
        "images": "formats.image_folders:Images",
        "json": "formats.json:JsonSource",
        "jsonl": "formats.json:JsonlSource",
        "merge": "combining.merge:Merge",
        "mix": "combining.mix:Mix",
        "msgpack": "formats.msgpack:MsgpackSource",
        "numpy": "formats.numpy:NumpySource",
        "parquet": "formats.arrow.sources:ParquetSource",
        "python": "objects.source:Python",
        "rejected": "rerun.source:Rejected",
        "text": "formats.text:TextSource",
        "tfrecord": "formats.tfrecord:TFRecordSource",
        "tokens": "formats.tokens.source:Tokens",
        "webdataset": "formats.webdataset:WebDatasetSource",
        "zip": "combining.zip:Zip",
    },
)
