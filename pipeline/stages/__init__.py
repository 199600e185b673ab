"""The data stages. Each is also a method of `Pipeline`."""

from pipeline.stages.bucketing import Bucket as bucket
from pipeline.stages.caching.stage import Cache as cache
from pipeline.stages.packing import Pack as pack
from pipeline.stages.selection import Select as select
from pipeline.stages.shuffling import ShuffleBuffer as shuffle_buffer

__all__ = [
    "bucket",
    "cache",
    "pack",
    "select",
    "shuffle_buffer",
]
