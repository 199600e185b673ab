"""Working out how a CSV file was saved, from its first rows."""

from __future__ import annotations

import codecs
import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.sources.reading.coding import Coding
from pipeline.sources.reading.format import Cursor
from pipeline.sources.reading.lines import read_runs
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.cells import MISSING_NUMBER, number_pattern
from pipeline.sources.tables.quoting import Quoting

# In the order that settles a tie: cells hold commas far more often than tabs.
_DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"
_HEAD_BYTES = 1 << 17
_HEAD_ROWS = 100
_TITLE_ROWS = 30
_ROW_WITH_RETURN = re.compile(rb'(?:[^"\r\n]++|"[^"]*+")*+\r++[^\n]')
_NUMBERS = {mark: re.compile(number_pattern(mark)) for mark in ".,"}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user has said about the files. `None` is to be worked out; `verbatim` cells stay as typed."""

    delimiter: str | None
    quote: str | None
    decimal: str | None
    header: bool | int | Sequence[str] | None
    verbatim: bool


class Layout(NamedTuple):
    """Rows begin at `start`, and usually have `width` cells: one for each of `names`, then empty ones.

    `padded` says that cells are set off by spaces, and `notes` are the guesses that could be wrong.
    """

    coding: Coding
    quoting: Quoting
    start: Cursor
    names: list[str]
    width: int
    decimal: str = "."
    padded: bool = False
    notes: tuple[str, ...] = ()


class _Row(NamedTuple):
    """`cells` is trimmed and has no empty ones at its end."""

    raw: list[str]
    cells: list[str]
    line: int
    after: Cursor


def find_layout(file: DataFile, encoding: str | None, dialect: Dialect) -> Layout:
    coding, start = _opening(file, encoding)
    head, final = _head(file, coding, start, dialect.header)
    delimiter, notes = dialect.delimiter, []
    if hint := re.match(rb'"?sep=([^\r\n\x80-\xff])"?[,;\t]*\r?\n', head):
        head, start = head[hint.end() :], Cursor(start.offset + hint.end(), 0, 1)
        delimiter = delimiter or hint[1].decode()

    def read(quoting: Quoting) -> list[_Row]:
        return _rows(head, start, final, quoting, dialect.header)

    if delimiter is None:
        tried = [mark for mark in _DELIMITERS if mark.encode() in head]
        scores = {mark: _score(read(Quoting(mark, dialect.quote)), dialect.header) for mark in tried}
        best = [mark for mark in tried if scores[mark] == max(scores.values()) > 0]
        delimiter = best[0] if best else _NO_DELIMITER
        if len(best) > 1:
            notes.append(f"{best[0]!r} is taken as the delimiter, but {best[1]!r} fits too; set delimiter=")
    quoting = Quoting(delimiter, dialect.quote)
    rows = read(quoting)
    if delimiter == "\t" and any(not row.raw for row in rows):
        quoting = Quoting(delimiter, None)
        rows = read(quoting)
        notes.append("its quotes do not pair up, so they are read as text; set quote=None to settle it")
    if not rows:
        if type(dialect.header) is int and head.strip(quoting.blank):
            raise DataError(f"header={dialect.header} names a line that is past the file's last row")
        return Layout(coding, quoting, start, [], 0)

    header = dialect.header
    first = _titles(rows) if header is None else 0
    body = rows[first + 1 :]
    if header is None and _is_data(rows[first], body):
        header = False
        notes.append(
            f"line {rows[first].line} looks like data, so the columns are named column_0, column_1, ...; "
            "set header= to True, False or a list of names"
        )
    elif first and not _numeric_columns(body):
        notes.append(
            f"line {rows[first].line} is taken as the header, and what is above it as titles; set header="
        )
    elif header is None and (cell := _recurring(rows[first], body)):
        notes.append(
            f"line {rows[first].line} is taken as the header, though {cell!r:.40} is also a cell of its "
            "column; set header= to True, False or a list of names"
        )
    if delimiter == _NO_DELIMITER and body and all(_is_spaced_numbers(row.cells) for row in body):
        notes.append('it is read as one column, of numbers with spaces between them; set delimiter=" "')
    if header is False or isinstance(header, Sequence):
        body, start = rows[first:], rows[first - 1].after if first else start
        names = list(header) if header else [""] * _usual([len(row.cells) for row in body], widest=True)
    elif not rows[first].raw:
        raise DataError(f"the header on line {rows[first].line} has a quote that is not closed properly")
    else:
        start = rows[first].after
        filled = max([len(row.cells) for row in rows[first:]])
        names = [_name(cell, coding) for cell in rows[first].raw[:filled]]
    if not all(name.isascii() for name in names) and not coding.certain and not isinstance(header, Sequence):
        notes.append("it is not UTF-8, so it is read as Windows-1252; set encoding= to settle it")

    width = _usual([len(row.raw) for row in body or rows])
    padded = not dialect.verbatim and _is_padded(rows[first], body)
    decimal = dialect.decimal or ("." if dialect.verbatim else _decimal(body, delimiter, notes))
    told = tuple(f"{file.name}: {note}" for note in notes)
    return Layout(coding, quoting, start, _distinct(names), max(width, len(names)), decimal, padded, told)


def _opening(file: DataFile, encoding: str | None) -> tuple[Coding, Cursor]:
    """How the text is stored, and where it begins."""
    coding = Coding.of(file, encoding)
    with coding.open(file, 0) as stream:
        first = stream.read1(_HEAD_BYTES)
    # Rows that end in carriage returns may still have line feeds in their cells, or after the last one.
    if _ROW_WITH_RETURN.match(first):
        coding = dataclasses.replace(coding, carriage_returns=True)
    return coding, Cursor(3 if first.startswith(codecs.BOM_UTF8) else 0)


def _head(file: DataFile, coding: Coding, start: Cursor, header: object) -> tuple[bytes, bool]:
    """The first whole lines, and whether they are all that there is."""
    head, filled = b"", 0
    # A pipe's first row is not kept waiting for the next.
    enough = 1 if header is False or isinstance(header, Sequence) else 2
    above = header - 1 if type(header) is int else 0
    runs = read_runs(file, coding, start, _HEAD_BYTES, patience=0.05)
    with contextlib.closing(runs):
        try:
            for run in runs:
                head += run.buffer
                records = run.records()[max(0, above - run.rows[0]) :][: 2 * _HEAD_ROWS]
                filled += sum([bool(record.strip()) for record in records])
                wide = filled > 2 and len(head) > 8 * _HEAD_BYTES
                if wide or filled >= (enough if file.pipe else _HEAD_ROWS):
                    return head, False
        except DataError:
            if not filled:
                raise
    return head, True


def _rows(head: bytes, start: Cursor, final: bool, quoting: Quoting, header: object) -> list[_Row]:
    """The first rows that are not blank. One whose quotes are broken has no cells."""
    rows: list[_Row] = []
    at, line = 0, start.line + 1
    for stop in quoting.ends(head, final).stops.tolist():
        record, at = head[at:stop], stop
        following = line + record.count(b"\n")
        if record.strip(quoting.blank) and not (type(header) is int and line < header):
            raw = quoting.cells(record.decode(errors="surrogateescape")) or []
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            rows.append(_Row(raw, cells, line, Cursor(start.offset + stop, 0, following - 1)))
        if len(rows) >= _HEAD_ROWS:
            break
        line = following
    return rows


def _usual(counts: list[int], widest: bool = False) -> int:
    """The commonest count, or the largest that is not a rare exception."""
    tally = collections.Counter(counts)
    if widest:
        return max(count for count in tally if tally[count] >= max(tally.values()) / 10)
    return max(tally, key=lambda count: (tally[count], count))


def _is_number(cell: str) -> bool:
    return any(pattern.match(cell) for pattern in _NUMBERS.values())


def _columns(rows: Sequence[_Row]) -> list[list[str]]:
    columns = itertools.zip_longest(*[row.cells for row in rows], fillvalue="")
    return [[cell for cell in column if cell not in MISSING_NUMBER] for column in columns]


def _numeric_columns(rows: Sequence[_Row]) -> list[int]:
    return [i for i, cells in enumerate(_columns(rows[:20])) if cells and all(map(_is_number, cells))]


def _could_name(cells: Sequence[str]) -> bool:
    return not any(re.fullmatch(r"[\d\W_]*\d[\d\W_]*|.*:", cell) for cell in cells)


def _titles(rows: Sequence[_Row]) -> int:
    """How many rows lie above the header."""
    width = _usual([len(row.cells) for row in rows[len(rows) // 2 :]])
    for i, row in enumerate(rows[:_TITLE_ROWS]):
        below = rows[i + 1 : _TITLE_ROWS]
        named = [other for other in below if len(other.cells) >= width and _could_name(other.cells)]
        if len(row.cells) == 1 and any(len(other.cells) > 1 for other in below) and (width > 1 or named):
            continue
        if not named:
            return i
        header = rows.index(named[0])
        apart = any(b.line > a.after.line + 1 for a, b in itertools.pairwise(rows[i : header + 1]))
        # Words where the rows below have only numbers are names, whatever stands above them.
        numeric = _numeric_columns(rows[header + 1 :])
        over_numbers = bool(numeric) and all(cell not in MISSING_NUMBER for cell in named[0].cells)
        short = len(row.cells) < width
        doubtful = short or not _could_name(row.cells) or not all(row.cells[1:])
        remark = bool(row.cells) and row.cells[0].startswith(("# ", "##")) and len(row.cells) != width
        if not (remark or (short and len(row.raw) < width) or doubtful + apart + over_numbers >= 2):
            return i
    return 0


def _is_data(row: _Row, body: Sequence[_Row]) -> bool:
    """Whether `row` has numbers wherever the rows below do, other than a count such as 0, 1, 2 or years."""
    cells = [row.cells[i] for i in _numeric_columns(body) if i < len(row.cells) and row.cells[i]]
    if not cells or not all(_is_number(cell) or cell in MISSING_NUMBER for cell in cells):
        return False
    if not all(cell.isascii() and cell.isdigit() and len(cell) < 5 for cell in cells):
        return any(map(_is_number, cells))
    numbers = list(map(int, cells))
    years = all(1800 < a < b < 2200 for a, b in itertools.pairwise(numbers))
    return len(numbers) < 2 or not (years or numbers == list(range(len(numbers))))


def _recurring(row: _Row, body: Sequence[_Row]) -> str | None:
    """A word of `row` that stands below it too, as a label does in a file without a header."""
    others = _columns([other for other in body if other.cells != row.cells])
    found = (cell for cell, column in zip(row.cells, others, strict=False) if cell in column)
    return next(itertools.filterfalse(_is_number, found), None)


def _is_spaced_numbers(cells: Sequence[str]) -> bool:
    words = " ".join(cells).split()
    # Telephone numbers and grouped thousands have spaces too, but not two fractions.
    return sum([bool(_NUMBERS["."].match(word)) and "." in word for word in words]) > 1


def _score(rows: Sequence[_Row], header: object) -> float:
    """How well a delimiter makes a table of `rows`; 0 if it does not."""
    if not rows:
        return 0
    first = _titles(rows) if header is None else 0
    top, body = rows[first], rows[first + 1 :]
    if len(top.raw) < 2:
        return 0
    fitting = sum(
        [1 if len(row.raw) == len(top.raw) else 0.6 * (len(row.cells) <= len(top.raw)) for row in body]
    )
    split = sum([len(row.raw) > 1 for row in body])
    if first and (_is_data(top, body) or 2 * split <= len(body)):
        return 0
    fit = (1 + fitting + split) / (1 + 2 * len(body))
    return fit - 0.01 * min(first, 10) - 0.2 * (not all(top.cells[1:]))


def _name(cell: str, coding: Coding) -> str:
    stored = cell.encode(errors="surrogateescape")
    try:
        name = stored.decode()
    except UnicodeDecodeError:
        name = stored.decode("utf-8" if coding.certain else "cp1252", "replace")
    return name.lstrip("\ufeff").strip()


def _distinct(names: list[str]) -> list[str]:
    """`names`, with a number for one that is empty and a suffix for one that repeats."""
    given = set(names)
    result: dict[str, None] = {}
    for i, name in enumerate(names):
        base = candidate = name or f"column_{i}"
        repeat = 1
        while candidate in result or (candidate != name and candidate in given):
            repeat += 1
            candidate = f"{base}_{repeat}"
        result[candidate] = None
    return list(result)


def _is_padded(top: _Row, rows: Sequence[_Row]) -> bool:
    cells = [cell for row in rows for cell in row.raw[1:] if cell]
    spaced = [cell for cell in cells if cell[0] == " " or cell[-1] == " "]
    # Spaces around text may belong to it, but not those around a name or a number.
    shown = top.raw[1:] != top.cells[1:] or any(_is_number(cell.strip()) for cell in spaced)
    return shown and 2 * len(spaced) > len(cells)


def _decimal(rows: Sequence[_Row], delimiter: str, notes: list[str]) -> str:
    """The mark that whole columns of numbers call for."""
    proof: dict[str, str] = {}
    unclear = ""
    for cells in _columns(rows):
        marked = [cell for cell in cells if "," in cell or "." in cell]
        fits = [mark for mark in ".," if marked and all(map(_NUMBERS[mark].match, cells))]
        if len(fits) == 2:
            unclear = unclear if "," in unclear else marked[0]
        elif fits and (shown := [cell for cell in marked if fits[0] in cell]):
            proof.setdefault(fits[0], shown[0])
    usual = "," if delimiter == ";" else "."
    if len(proof) == 2:
        notes.append(
            f"it holds both {proof['.']} and {proof[',']}; "
            f'"{usual}" is taken as the decimal mark; set decimal='
        )
        return usual
    if "," in proof and delimiter == ",":
        notes.append(f'"{proof[","]}" is taken as a number with a decimal comma; set decimal=')
    if proof:
        return next(iter(proof))
    if "," in unclear or (unclear and delimiter == ";"):
        mark = usual if "," in unclear else "."
        notes.append(
            f'{unclear} may be a fraction or thousands; "{mark}" is taken as the decimal mark; set decimal='
        )
        return mark
    return usual
