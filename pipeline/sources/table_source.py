"""The options that every source of named columns has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY

from pipeline.sources.file_source import FileSource


class TableSource(FileSource):
    """`columns` are the ones to read. `stack` makes fields that each hold several columns, as one array.

    Both take names, or patterns such as `pixel*`, whose matches come in the file's order.
    """

    _: KW_ONLY
    columns: str | Sequence[str] | None = None
    stack: Mapping[str, str | Sequence[str]] | None = None

    def validate(self) -> None:
        if self.columns is not None and not self.columns and not self.stack:
            raise self.refuse("columns is empty, so the items would be too", "columns")
        for field, names in (self.stack or {}).items():
            if not names:
                raise self.refuse(f'stack gives no columns for "{field}"', "stack")
