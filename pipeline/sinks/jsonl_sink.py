"""The JSON Lines sink."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.data.columns import Columns
from pipeline.definition.context import Context
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder, RecordEncoder
from pipeline.sinks.file_sink import RecordSink
from pipeline.sinks.rows import is_plain, json_writer, named


@register
class JsonlSink(RecordSink, kind="jsonl"):
    """Write each row as one line of JSON, in UTF-8. Arrays become lists.

    Args:
        allow_nan: Write `NaN` and `Infinity` as Python does, although strict readers refuse them. Otherwise
            NaN becomes `null`, and an infinity is an error.

    Example:
        Pipeline([{"x": 1}, {"x": 2}]).write(sinks.jsonl("out.jsonl.gz")).run_sync()
    """

    _: KW_ONLY
    allow_nan: bool = False

    def encoder(self, context: Context) -> Encoder:
        return _JsonlEncoder(self.codec(), self.allow_nan)


class _JsonlEncoder(RecordEncoder):
    title = "JSON"

    def __init__(self, compression: str | None, allow_nan: bool) -> None:
        super().__init__(compression)
        self._text = json_writer(allow_nan)

    def record(self, row: Any) -> bytes:
        # UTF-8 refuses only lone surrogates, and Python's escape for one is also JSON's.
        return (self._text(named(row) or row) + "\n").encode(errors="backslashreplace")

    def column_records(self, columns: dict[str, Any]) -> list[bytes]:
        line = "{" + ",".join(self._text(name).replace("%", "%%") + ":%s" for name in columns) + "}\n"
        cells = zip(*map(self._cells, columns.values()), strict=True)
        return [(line % row).encode(errors="backslashreplace") for row in cells]

    def _cells(self, column: Any) -> list[Any]:
        if is_plain(column, "iuf") and np.isfinite(column).all():
            return column.tolist()  # type: ignore[no-any-return]
        if is_plain(column, "b"):
            return np.where(column, "true", "false").tolist()  # type: ignore[no-any-return]
        return list(map(self._text, Columns(column, len(column)).rows()))
