"""The CSV sink."""

from __future__ import annotations

import decimal
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from pipeline.data.columns import Columns, Data, rows_of, take
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.formats import csv_text
from pipeline.registry import register
from pipeline.sinks.encoder import Encoder, RecordEncoder
from pipeline.sinks.file_sink import RecordSink
from pipeline.sinks.rows import fields_of, is_plain, json_value, json_writer

_may_need_mark = re.compile(r'"\W*(?:\d|\Z)|\n').search


@register
class CsvSink(RecordSink, kind="csv"):
    """Write rows as CSV in UTF-8, with a header in every file.

    `None` and NaN are empty cells, and arrays and nested values are JSON. Text that looks like a number or a
    missing value is quoted, so that it reads back as text.

    Args:
        fields: The columns, by default the first row's fields. A row may lack some, but may have no others.
            Without it, an incremental source's new field begins a new part of a folder, with a longer header.
        delimiter: One character. By default a comma, or a tab if `path` ends in `.tsv`.
        escape_formulas: Put an apostrophe before text that a spreadsheet would run as a formula. The `csv`
            source removes it again.

    Example:
        Pipeline([{"x": 1, "y": "a"}]).write(sinks.csv("out.csv")).run_sync()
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
        return _CsvEncoder(self, self.delimiter or ("\t" if tabs else ","))


class _CsvEncoder(RecordEncoder):
    """Encodes rows as CSV lines.

    A line ends in LF, or in CRLF to tell the `csv` source that its quoted cells are certainly text.
    """

    title = "CSV"

    def __init__(self, sink: CsvSink, delimiter: str) -> None:
        super().__init__(sink.codec())
        self._delimiter = delimiter
        self._escape = sink.escape_formulas
        self._names = dict.fromkeys(sink.fields or ())
        self._is_fixed = sink.fields is not None
        self._number: Callable[[Any], str] = _unlike_thousands if delimiter == ";" else str
        self._json = json_writer(allow_nan=True)

    def state(self) -> list[str]:
        return list(self._names)

    def restore(self, state: list[str]) -> None:
        self._names = dict.fromkeys(state)

    def new_fields(self, data: Data) -> list[str]:
        if self._is_fixed or not self._names:
            return []
        return [name for name in _first_names(data) if name not in self._names]

    def add_fields(self, names: list[str]) -> None:
        self._names |= dict.fromkeys(names)
        vars(self).pop("_looks", None)

    def header(self) -> bytes:
        names = list(self._names)
        if not csv_text.is_count(names):
            names = list(map(self._name, names))
        return f"{self._delimiter.join(names)}\n".encode() if names else b""

    def _name(self, name: str) -> str:
        name = csv_text.escape(name) if self._escape else name
        return (
            _quoted(name)
            if csv_text.name_needs_quotes(name, self._delimiter, len(self._names) == 1)
            else name
        )

    def records(self, data: Data, keys: Keys) -> list[bytes]:
        if not self._names:
            self._names = dict.fromkeys(_first_names(data))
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
                    raise ValueError(
                        f'its field "{name}" is not in the header; list every column in fields= and start '
                        "again, or leave the field out"
                    )
        line = self._line(map(self._cell, map(fields.get, self._names)))
        for name, look in self._looks.items():
            if isinstance(cell := fields.get(name), str) and csv_text.look_of(cell) == look:
                return line.rstrip(b"\r\n") + b"\r\n"
        return line

    @functools.cached_property
    def _looks(self) -> dict[str, str]:
        """The column names that look like data, such as dates, and what each looks like.

        A row whose text looks like its column's name ends in CRLF, so that the header is still recognised.
        """
        return {name: look for name in self._names if (look := csv_text.look_of(name))}

    def probe(self, fields: dict[Any, Any]) -> object:
        return self._line(map(self._cell, fields.values()))

    def column_records(self, columns: dict[str, Any]) -> list[bytes] | None:
        if columns.keys() != self._names.keys():
            return None
        if not all(is_plain(columns[name], "biuf") for name in self._looks):
            return None
        return list(map(self._line, zip(*[self._cells(columns[name]) for name in self._names], strict=True)))

    def _line(self, cells: Iterable[str]) -> bytes:
        line = self._delimiter.join(cells)
        if '"' in line and _may_need_mark(line) and self._needs_mark(line):
            return f"{line}\r\n".encode()
        # Readers skip a line that is blank or only separators, which would lose a row of missing cells.
        return (f"{line}\n" if line.lstrip(self._delimiter) else f'""{line}\n').encode()

    def _needs_mark(self, line: str) -> bool:
        """Whether `line` must end in CRLF, because its quotes alone would not make it read back the same."""
        if line.rstrip(self._delimiter) == '""':
            return True
        if self._delimiter == "\t" and csv_text.could_be_rows(line.encode(), "\t", len(self._names)):
            return True
        for cell in line.split('"')[1::2]:
            if self._delimiter in cell and csv_text.is_number_like(cell.strip()):
                return True
        return False

    def _cells(self, column: Any) -> Iterable[str]:
        if is_plain(column, "iuf") and not np.isnan(column).any():
            return map(self._number, column.tolist())
        return map(self._cell, Columns(column, len(column)).rows())

    def _text(self, text: str) -> str:
        if self._escape:
            text = csv_text.escape(text)
        # Quote a cell that equals a column's name, or a reader might not recognise the header.
        return _quoted(text) if csv_text.needs_quotes(text, self._delimiter) or text in self._names else text

    def _cell(self, value: Any) -> str:
        kind = type(value)
        if kind is int or kind is float:
            return self._number(value) if value == value else ""
        if kind is str:
            return self._text(value)
        if value is None:
            return ""
        if kind is bool:
            return "true" if value else "false"
        if kind is decimal.Decimal and value.is_finite():
            return str(value)
        return self._cell(self._json(value) if kind in (list, dict) else json_value(value))


def _first_names(data: Data) -> list[str]:
    return list(map(str, fields_of(rows_of(take(data, range(1)))[0])))


def _unlike_thousands(number: float) -> str:
    """Format a number for a file with semicolons, where "1.234" may be read as 1234 but "1.2340" is not."""
    text = str(number)
    return f"{text}0" if text[-4:-3] == "." and "e" not in text else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
