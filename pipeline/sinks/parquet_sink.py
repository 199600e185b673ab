"""The Parquet sink."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Literal

from pipeline.definition.context import Context
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder
from pipeline.sinks.file_sink import FileSink


@register
class ParquetSink(FileSink, kind="parquet"):
    """Write rows as Parquet. Arrays become nested lists of their dtype, of fixed size if their shape is.

    A column widens to hold what comes later: a value after nulls, floats after integers, or a new field. A
    value that no wider type can hold is an error.

    Args:
        compression: How to compress the columns inside each file.

    Example:
        Pipeline({"x": np.arange(10)}).write(sinks.parquet("out/", part_rows=4)).run_sync()
    """

    _: KW_ONLY
    compression: Literal["snappy", "zstd", "gzip", "none"] = "snappy"

    def validate(self) -> None:
        super().validate()
        if str(self.path).lower().endswith((".gz", ".zst")):
            raise self.refuse(
                "Parquet is compressed inside: end the name in .parquet, and set compression", "path"
            )

    def encoder(self, context: Context) -> Encoder:
        from pipeline.sinks.parquet_encoder import ParquetEncoder

        return ParquetEncoder(self.compression, context)
