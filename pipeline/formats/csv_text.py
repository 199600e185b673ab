"""The CSV sink and the CSV source share these rules, so that a written cell reads back as it was.

CSV has no types. The sink quotes a cell only for a reason that is given here, so in a file without any other
quotes, the source can take a quoted number, `"NA"` or `""` for text. In the few rows where quotes do not say
enough, the sink ends the line with CRLF, unlike the header. Other readers see no difference.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

MISSING_TEXT = ("", "NA", "N/A", "#N/A")
_SPREADSHEET_ERRORS = (
    "#DIV/0!",
    "#VALUE!",
    "#REF!",
    "#NAME?",
    "#NUM!",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
    "#ERROR!",
)
MISSING_NUMBER = (
    *MISSING_TEXT,
    *("n/a", "na", "NaN", "nan", "NAN", "null", "NULL", "None", "<NA>", "\\N"),
    *_SPREADSHEET_ERRORS,
)
GROUPING_SPACES = " \u00a0\u202f'\u2019"
PANDAS_INDEX = "Unnamed: 0"
TOTALS = r"(?i:(?:grand )?totals?):?"
_DIGITS = f"[0-9][0-9.,{GROUPING_SPACES}]*"
AMOUNT = f"-?(?:[$€£¥][ -]?{_DIGITS}|{_DIGITS}[$€£¥%])"

_NUMBER_LIKE = rf"[+\u2212-]?(?:[.,]?{_DIGITS}(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))|{AMOUNT}"
_OTHER_VALUE = "|".join([_NUMBER_LIKE, "(?i:true|false)", TOTALS, *map(re.escape, MISSING_NUMBER)])
# Quoting every usual delimiter keeps readers that guess it from splitting a cell.
has_special_character = re.compile(r'["\r\n,;\t|\x1a\x1f]').search
_is_ambiguous = re.compile(rf"(?:{_OTHER_VALUE})\Z|'.*'|[\s\ufeff]", re.DOTALL).match
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"[+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)

is_number_like = re.compile(_NUMBER_LIKE).fullmatch
# Patterns that data cells often match and column names seldom do. They help to recognise a header.
_LOOKS = {
    "number": is_number_like,
    "truth": re.compile("(?i)true|false").fullmatch,
    "file": re.compile(r"(?i)://|\.(?:jpe?g|png|tiff?|bmp|webp|dcm|wav|flac|mp[34]|txt|np[yz]|gz)\Z").search,
    "sentence": re.compile(r"[.!?\u3002]\Z|\S\s+\S+\s+\S+\s+\S").search,
    "id": re.compile(r"[0-9]{3}").search,
}


def look_of(text: str) -> str | None:
    """Return the kind of data, such as "number" or "file", that the end of `text` looks like, or `None`."""
    return next((look for look, fits in _LOOKS.items() if fits(text[-200:])), None)


def needs_quotes(text: str, delimiter: str) -> bool:
    """Whether `text` would be split, trimmed, or taken for something other than text, without quotes."""
    return bool(has_special_character(text) or _is_ambiguous(text)) or text[-1].isspace() or delimiter in text


def is_wordless(text: str) -> bool:
    """Whether `text` is digits and punctuation, like a number, a date or a time."""
    return any(map(str.isdigit, text)) and not any(map(str.isalpha, text))


def name_needs_quotes(name: str, delimiter: str, alone: bool) -> bool:
    """Whether a column's name needs quotes, so that it is not read as data, a title or several names.

    `alone` says that it is the table's only column.
    """
    odd = is_wordless(name) or name.startswith(("#", "```")) or name.endswith(":") or "::" in name
    return odd or name == PANDAS_INDEX or (alone and " " in name) or needs_quotes(name, delimiter)


def is_count(names: Sequence[str]) -> bool:
    """Whether `names` are 0, 1, 2 and so on, which is a header even without quotes."""
    return len(names) > 1 and all(name == str(i) for i, name in enumerate(names))


def could_be_rows(record: bytes, delimiter: str, width: int) -> bool:
    """Whether a record of several lines could also be read as separate rows that contain stray quotes."""
    lines = record.removesuffix(b"\n").split(b"\n")
    first, last = lines[0], lines[-1]
    full = first.count(delimiter.encode()) == last.count(delimiter.encode()) == width - 1
    return len(lines) > 1 and width > 1 and full and first.endswith(b"\r") == last.endswith(b"\r")


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run `text`."""
    return bool(_FORMULA.match(text)) and not _SIGNED_NUMBER.fullmatch(text)


def escape(text: str) -> str:
    """Put an apostrophe before `text` if it is a formula, so that a spreadsheet does not run it.

    Text that already looks like an escaped formula gets one too, so that `unescape` restores it exactly.
    """
    return "'" + text if not text[:1].isalnum() and is_formula(text.lstrip("'")) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and is_formula(text.lstrip("'")) else text
