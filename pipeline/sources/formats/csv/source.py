"""The `csv` source reads CSV and other delimited text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pipeline.definition.context import Context
from pipeline.definition.options import Role, Size
from pipeline.errors import did_you_mean
from pipeline.registry import register
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.lines import Encoding, check_encoding
from pipeline.sources.formats.tables import Fields, TableSource
from pipeline.sources.reading.format import Format

_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "\\s+": " "}
_TYPES = {
    "int": "int64",
    "float": "float64",
    **{name: name for name in ("str", "json", "bool", "date", "datetime", "float16", "float32", "float64")},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@register
class CsvSource(TableSource, kind="csv"):
    """Read CSV and other delimited text, giving a dict for each row.

    The delimiter, the decimal mark, the header and the types are worked out from the data unless they are
    given. A file that can be read in two ways is refused, and the error names the option that settles it.
    Several files are one table, whose columns match by name. A missing cell is `None` in a row, and NaN in a
    batch of numbers.

    Args:
        delimiter: What separates the cells. `" "` stands for any run of spaces and tabs.
        quote: The character that quotes a cell. `None` makes quotes ordinary text.
        decimal: The decimal mark, `"."` or `","`. The other one may then group thousands.
        encoding: Python's name of the files' encoding, such as `"cp1252"` or `"utf-16"`. By default UTF-8.
        header: `True` if the first row holds the names, or the header's line number. For files without a
            header, `False` or the list of names.
        types: One type for all columns, or `{name or pattern: type}`. A type is `"str"`, `"bool"`, `"int"`,
            `"float"`, a NumPy name such as `"uint8"` or `"float32"`, `"json"`, `"date"`, `"datetime"`, or a
            `strptime` format. A row with a cell that does not fit is a bad record.
        missing: The cells that stand for no value, in place of the usual ones such as `NA`.
        escape_formulas: Whether to remove the apostrophe that the CSV sink puts before a formula.

    Example:
        Pipeline(sources.csv("digits.csv", stack={"image": "pixel_*"}, types={"pixel_*": "float32"}))
    """

    suffixes = (".csv", ".tsv", ".tab", ".psv")
    _: KW_ONLY
    delimiter: str | None = None
    quote: str | None = '"'
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | Size | Sequence[str] | None = None
    types: Annotated[str | Mapping[str, str] | None, Role.CHANGEABLE] = None
    missing: Annotated[Sequence[str] | None, Role.CHANGEABLE] = None
    escape_formulas: bool = True

    def validate(self) -> None:
        super().validate()
        check_encoding(self, self.encoding)
        for option, mark in (("delimiter", self._delimiter), ("quote", self.quote)):
            if mark is not None and (not mark or not mark.isascii() or set(mark) & set("\r\n\0")):
                raise self.refuse(f"{option} must be ASCII, without a line break, not {mark!r}", option)
        if self.quote is not None and len(self.quote) != 1:
            raise self.refuse(
                f"quote must be one character, or None (null in YAML), not {self.quote!r}", "quote"
            )
        if self.quote is not None and self.quote in (self._delimiter or ""):
            raise self.refuse("delimiter and quote must differ", "delimiter")
        if isinstance(self.header, Sequence) and not self.header:
            raise self.refuse("header lists no names", "header")
        for kind in self._types.values():
            if kind not in _TYPES.values() and "%" not in kind:
                raise self.refuse(f'types has no "{kind}"; {did_you_mean(kind, _TYPES)}', "types")

    @property
    def _delimiter(self) -> str | None:
        return _DELIMITER_NAMES.get(self.delimiter or "", self.delimiter)

    @property
    def _types(self) -> dict[str, str]:
        types = {"*": self.types} if isinstance(self.types, str) else self.types or {}
        return {name: _TYPES.get(kind, kind) for name, kind in types.items()}

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        from pipeline.sources.formats.csv.format import CsvFormat
        from pipeline.sources.formats.csv.layout import Dialect

        dialect = Dialect(
            self._delimiter,
            self.quote,
            self.decimal,
            self.header,
            verbatim=self.types == "str",
            escape_formulas=self.escape_formulas,
            version_1=context.order_version == 1,
        )
        fields = Fields(self.columns, self.stack)
        encoding = Encoding(self.encoding, files)
        format = CsvFormat(encoding, context.shuffle, dialect, fields, self._types, self.missing)
        format.survey(files, self.earlier_findings)
        amounts = {name: column.amount for name, column in format.columns.items() if column.amount}
        if amounts and not dialect.version_1:
            name, cell = next(iter(amounts.items()))
            raise self.refuse(
                f'column "{name}" holds {cell!r:.60}, which is no number because of its unit; '
                f"to read such cells as text, set types={dict.fromkeys(amounts, 'str')}",
                "types",
            )
        return format
