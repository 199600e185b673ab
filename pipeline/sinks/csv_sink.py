"""The CSV sink."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.definition.columns import Columns, Data, rows_of, take
from pipeline.definition.context import Context
from pipeline.definition.keys import Keys
from pipeline.errors import DataError
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder, RecordEncoder
from pipeline.sinks.file_sink import RecordSink
from pipeline.sinks.json_text import json_value, json_writer
from pipeline.sinks.rows import fields_of, is_plain

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@register
class Csv(RecordSink, kind="csv"):
    """Write rows as CSV in UTF-8, with a header in every file.

    The columns are `fields`, or else the first row's; a row may lack some, but may not have others.
    `None` and NaN are empty cells, and arrays and nested values are JSON. With `escape_formulas`, text that a
    spreadsheet would run gets an apostrophe in front.
    """

    _: KW_ONLY
    fields: Sequence[str] | None = None
    delimiter: str | None = None
    escape_formulas: bool = True

    def validate(self) -> None:
        super().validate()
        if self.delimiter is not None and not re.fullmatch(r'[^\w"\r\n.+-]', self.delimiter):
            raise self.refuse(
                f'delimiter must be one character such as ";", not {self.delimiter!r}', "delimiter"
            )
        if self.fields is not None and not 0 < len(self.fields) == len(set(self.fields)):
            raise self.refuse("fields must name at least one column, and each only once", "fields")

    def encoder(self, context: Context) -> Encoder:
        tabs = re.search(r"\.tsv(\.\w+)?$", str(self.path), re.IGNORECASE)
        return _Table(self, self.delimiter or ("\t" if tabs else ","))


class _Table(RecordEncoder):
    title = "CSV"

    def __init__(self, sink: Csv, delimiter: str) -> None:
        super().__init__(sink.codec())
        self._delimiter = delimiter
        self._escape = sink.escape_formulas
        self._names = dict.fromkeys(sink.fields or ())
        # Quoting every usual delimiter keeps readers that guess it from splitting a cell.
        self._needs_quotes = re.compile(rf'["\r\n,;\t|{re.escape(delimiter)}]|\A[\s\ufeff]|\s\Z|\A\Z').search
        self._json = json_writer(allow_nan=True)

    def state(self) -> list[str]:
        return list(self._names)

    def restore(self, state: list[str]) -> None:
        self._names = dict.fromkeys(state)

    def header(self) -> bytes:
        return self._line(map(self._cell, self._names)) if self._names else b""

    def records(self, data: Data, keys: Keys) -> list[bytes]:
        if not self._names:
            self._names = dict.fromkeys(map(str, fields_of(rows_of(take(data, range(1)))[0])))
            if not self._names:
                raise DataError("the first row has no fields to make a header of; set fields", key=keys[0])
        return super().records(data, keys)

    def record(self, row: Any) -> bytes:
        fields = fields_of(row)
        if not fields.keys() <= self._names.keys():
            renamed = {str(name): value for name, value in fields.items()}
            if len(renamed) < len(fields):
                raise ValueError("two of its fields have the same name")
            fields = renamed
            for name in fields:
                if name not in self._names:
                    raise ValueError(f'its field "{name}" is not in the header; list every column in fields=')
        return self._line(map(self._cell, map(fields.get, self._names)))

    def probe(self, fields: dict[Any, Any]) -> object:
        return self._line(map(self._cell, fields.values()))

    def column_records(self, columns: dict[str, Any]) -> list[bytes] | None:
        if columns.keys() != self._names.keys():
            return None
        return list(map(self._line, zip(*[self._cells(columns[name]) for name in self._names], strict=True)))

    def _line(self, cells: Iterable[str]) -> bytes:
        line = self._delimiter.join(cells)
        # Readers skip a line that is blank or only separators, which would lose a row of missing cells.
        return (f"{line}\n" if line.lstrip(self._delimiter) else f'""{line}\n').encode()

    def _cells(self, column: Any) -> Iterable[str]:
        if is_plain(column, "iuf") and not np.isnan(column).any():
            return map(str, column.tolist())
        return map(self._cell, Columns(column, len(column)).rows())

    def _text(self, text: str) -> str:
        if self._escape and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            text = "'" + text
        return '"' + text.replace('"', '""') + '"' if self._needs_quotes(text) else text

    def _cell(self, value: Any) -> str:
        kind = type(value)
        if kind is int or kind is float:
            return str(value) if value == value else ""
        if kind is str:
            return self._text(value)
        if value is None:
            return ""
        return self._cell(self._json(value) if kind in (bool, list, dict) else json_value(value))
