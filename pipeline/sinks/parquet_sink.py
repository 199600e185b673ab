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

    A column widens to hold what comes late (a value after nulls, floats after integers, a new field); a value
    that no widening can hold is refused.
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
