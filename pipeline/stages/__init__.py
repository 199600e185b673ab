"""The data stages. Each is also a method of `Pipeline`."""

from typing import TYPE_CHECKING

from pipeline.registry import provide

if TYPE_CHECKING:
    from pipeline.stages.batching import Batch as batch
    from pipeline.stages.bucketing import Bucket as bucket
    from pipeline.stages.caching.stage import Cache as cache
    from pipeline.stages.flow import Prefetch as prefetch
    from pipeline.stages.flow import Skip as skip
    from pipeline.stages.flow import Take as take
    from pipeline.stages.functions import Filter as filter
    from pipeline.stages.functions import FlatMap as flat_map
    from pipeline.stages.functions import Map as map
    from pipeline.stages.images import DecodeImage as decode_image
    from pipeline.stages.packing import Pack as pack
    from pipeline.stages.selection import Select as select
    from pipeline.stages.shuffling import ShuffleBuffer as shuffle_buffer
    from pipeline.stages.splitting import Split as split
    from pipeline.stages.unbatching import Unbatch as unbatch
    from pipeline.stages.unique import Unique as unique

__all__ = [
    "batch",
    "bucket",
    "cache",
    "decode_image",
    "filter",
    "flat_map",
    "map",
    "pack",
    "prefetch",
    "select",
    "shuffle_buffer",
    "skip",
    "split",
    "take",
    "unbatch",
    "unique",
]

provide(
    "stage",
    __name__,
    {
        "batch": "batching:Batch",
        "bucket": "bucketing:Bucket",
        "cache": "caching.stage:Cache",
        "decode_image": "images:DecodeImage",
        "filter": "functions:Filter",
        "flat_map": "functions:FlatMap",
        "map": "functions:Map",
        "pack": "packing:Pack",
        "prefetch": "flow:Prefetch",
        "select": "selection:Select",
        "shuffle_buffer": "shuffling:ShuffleBuffer",
        "skip": "flow:Skip",
        "split": "splitting:Split",
        "take": "flow:Take",
        "unbatch": "unbatching:Unbatch",
        "unique": "unique:Unique",
    },
)
