"""The source that reads Parquet files."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.definition.context import Context
from pipeline.registry import register
from pipeline.sources.reading.format import Format
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.table_source import TableSource
from pipeline.sources.tables.fields import Fields, NeedsOption


@register
class ParquetSource(TableSource, kind="parquet"):
    """Rows of Parquet files, as dicts. Only the `columns` asked for are read.

    Folders named `NAME=VALUE` below the given path add those fields.
    """

    suffixes = (".parquet", ".parq", ".pq")

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        from pipeline.sources.tables.row_groups import RowGroups

        if files[0].pipe:
            raise self.refuse(
                f"a Parquet file is read from its end, which {files[0].name} does not allow", "path"
            )
        try:
            return RowGroups.survey(files, Fields(self.columns, self.stack), self.path, context)
        except NeedsOption as error:
            raise self.refuse(error.message, error.option) from None
