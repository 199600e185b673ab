"""The source that reads CSV and other delimited text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Literal

from pipeline.definition.context import Context
from pipeline.definition.options import Size
from pipeline.errors import did_you_mean
from pipeline.registry import register
from pipeline.sources.reading.coding import check_encoding
from pipeline.sources.reading.format import Format
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.table_source import Table
from pipeline.sources.tables.fields import Fields, NoSuchColumn

_TYPES = {
    "int": "int64",
    "float": "float64",
    **{name: name for name in ("str", "bool", "date", "datetime", "float16", "float32", "float64")},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@register
class Csv(Table, kind="csv"):
    """Rows of delimited text, as dicts. A missing cell is `None` in a row and NaN in a numeric batch.

    `delimiter`, `decimal`, `encoding`, `header` and `types` are worked out from the data unless they are
    given, with a warning where the guess could be wrong. `header` is `True`, the header's line number, or for
    a file without one, `False` or the names. `types` is one type for all columns, or types by name or
    pattern. `missing` lists the cells that stand for no value.
    """

    suffixes = (".csv", ".tsv", ".tab", ".psv")
    _: KW_ONLY
    delimiter: str | None = None
    quote: str | None = '"'
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | Size | Sequence[str] | None = None
    types: str | Mapping[str, str] | None = None
    missing: Sequence[str] | None = None

    def validate(self) -> None:
        super().validate()
        check_encoding(self, self.encoding)
        for option, mark in (("delimiter", self._delimiter), ("quote", self.quote)):
            if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in "\r\n\0"):
                raise self.refuse(f"{option} must be one ASCII character, not {mark!r}", option)
        if self.quote is not None and self.delimiter == self.quote:
            raise self.refuse("delimiter and quote must differ", "delimiter")
        if isinstance(self.header, Sequence) and not self.header:
            raise self.refuse("header lists no names", "header")
        for kind in self._types.values():
            if kind not in _TYPES.values() and "%" not in kind:
                raise self.refuse(f'types has no "{kind}"; {did_you_mean(kind, _TYPES)}', "types")

    @property
    def _delimiter(self) -> str | None:
        return "\t" if self.delimiter in ("\\t", "tab") else self.delimiter

    @property
    def _types(self) -> dict[str, str]:
        types = {"*": self.types} if isinstance(self.types, str) else self.types or {}
        return {name: _TYPES.get(kind, kind) for name, kind in types.items()}

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        from pipeline.sources.tables.delimited import Delimited
        from pipeline.sources.tables.layout import Dialect

        dialect = Dialect(self._delimiter, self.quote, self.decimal, self.header, self.types == "str")
        fields = Fields(self.columns, self.stack)
        format = Delimited(self.encoding, context.shuffle, dialect, fields, self._types, self.missing)
        try:
            for note in format.survey(files):
                context.warn(note)
        except NoSuchColumn as error:
            raise self.refuse(error.message, error.option) from None
        return format
