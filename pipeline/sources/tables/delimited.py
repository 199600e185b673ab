"""Parsing CSV: by Arrow where a run of rows is regular, and cell by cell where it is not."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.definition.columns import Columns
from pipeline.definition.keys import pick
from pipeline.errors import DataError
from pipeline.sources.reading.coding import Coding
from pipeline.sources.reading.format import Cursor, Fault, Piece
from pipeline.sources.reading.gaps import stray
from pipeline.sources.reading.lines import LineFormat, Run, read_runs
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.arrays import to_numpy
from pipeline.sources.tables.cells import Cells, Column
from pipeline.sources.tables.fields import Fields, NoSuchColumn, assemble, matching, needed, refuse_stacking
from pipeline.sources.tables.layout import Dialect, Layout, find_layout

_SURVEY_BYTES = 8 << 20
_SURVEY_FILES = 16
_SAMPLE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 19
_KEPT_LAYOUTS = 64
_ARROW_NUMBERS = {"float64", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}


@dataclasses.dataclass(frozen=True)
class Delimited(LineFormat):
    """`survey` must be called once before reading, to fix the columns' types."""

    dialect: Dialect
    fields: Fields
    types: Mapping[str, str]
    missing: Sequence[str] | None
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    _layouts: dict[str, Layout] = dataclasses.field(default_factory=dict)

    def survey(self, files: Sequence[DataFile]) -> list[str]:
        """Settle each column's type from all the data if it is small, else from samples. Returns warnings.

        Raises `NoSuchColumn` if the options do not fit the first file.
        """
        small = sum([file.size or _SURVEY_BYTES for file in files if file.size != 0]) < _SURVEY_BYTES
        if not small or len(files) > _KEPT_LAYOUTS or files[0].filesystem:
            files = files[:: -(-len(files) // _SURVEY_FILES)]
        samples: dict[str, list[Any]] = {}
        first = None
        for file in files:
            try:
                layout = self._layout(file)
                if not layout.names:
                    continue
                names = needed(self.fields.plan(layout.names))
                first = first or layout
                for name in names:
                    samples.setdefault(name, [])
                size = (4 * _SURVEY_BYTES if small else _SAMPLE_BYTES) // len(files)
                with contextlib.closing(self._runs(file, layout, layout.start, size, 0.05)) as runs:
                    if run := next(runs, None):
                        for name, cells in _text(run.as_utf8(layout.coding, ""), layout, names)[0].items():
                            samples[name].append((layout.decimal, cells))
            except NoSuchColumn:
                if first is None:
                    raise
            except DataError:
                # Reading meets the fault again, in its place among the records.
                continue
        if first is None:
            return []
        declared: dict[str, str] = {}
        for pattern, kind in sorted(self.types.items(), key=lambda entry: entry[0] not in first.names):
            declared = dict.fromkeys(matching(pattern, first.names, "types"), kind) | declared
        notes = []
        for name, found in samples.items():
            self.columns[name], odd = self._settle(found, declared.get(name, self.types.get("*")))
            if odd is not None:
                notes.append(
                    f'column "{name}" is read as text, because {odd!r:.60} is not a number; '
                    "list that in missing= if it stands for no value, or set types="
                )
        text = [name for name, column in self.columns.items() if column.kind == "str"]
        refuse_stacking(self.fields.plan(first.names), text)
        return notes

    def _settle(self, samples: list[Any], declared: str | None) -> tuple[Column, str | None]:
        if declared == "str":
            return Column("str", True), None
        guesses = [
            Cells(mark, self.missing).infer(
                pa.concat_arrays([cells for own, cells in samples if own == mark])
            )
            for mark in sorted({mark for mark, _ in samples})
        ]
        nullable = any(column.nullable for column, _ in guesses)
        if declared:
            return Column(declared, True, nullable), None
        kinds = {column.kind for column, _ in guesses} - {None}
        if len(kinds) > 1:
            kinds = {"float64" if kinds == {"int64", "float64"} else "str"}
        kind = next(iter(kinds), None)
        return Column(kind, False, nullable), next((odd for _, odd in guesses if odd is not None), None)

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[Coding, Generator[Run]]:
        layout = self._layout(file)
        start = start if start.offset else layout.start
        return layout.coding, self._runs(file, layout, start, size, None if self.shuffled else 0)

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        layout = self._layout(file)
        if not layout.names:
            return
        # Files may hold their columns in any order; items do not.
        known = [name for name in self.columns if name in layout.names] if self.fields.stack is None else []
        plan = self.fields.plan(list(dict.fromkeys(known + layout.names)))
        with contextlib.closing(self.runs(file, start, size)[1]) as runs:
            for run in runs:
                yield self._parse(run.as_utf8(layout.coding, file.name), layout, plan)

    def least_memory(self, files: Sequence[DataFile]) -> int:
        # A float written in full takes three times its eight bytes.
        return super().least_memory(files) // 3 if self.fields.columns is None else 0

    def _layout(self, file: DataFile) -> Layout:
        if (layout := self._layouts.get(file.path)) is None:
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[file.path] = find_layout(file, self.encoding, self.dialect)
        return layout

    def _runs(
        self, file: DataFile, layout: Layout, start: Cursor, size: int, patience: float | None
    ) -> Generator[Run]:
        quoting = layout.quoting
        return read_runs(
            file, layout.coding, start, size, ends=quoting.ends, blank=quoting.blank, patience=patience
        )

    def _parse(self, run: Run, layout: Layout, plan: Mapping[str, str | list[str]]) -> Piece:
        unseen = Column(self.types.get("*"), "*" in self.types)
        columns = {name: self.columns.get(name, unseen) for name in needed(plan)}
        stacked = {name for source in plan.values() if isinstance(source, list) for name in source}
        reader, notes = Cells(layout.decimal, self.missing), [*layout.notes, *run.notes]
        numbers = {name: column.kind for name, column in columns.items() if column.kind in _ARROW_NUMBERS}
        cells, problems = None, dict[int, str]()
        if numbers and not _has_codes(run.buffer, layout):
            cells = _by_arrow(run, layout, list(columns), numbers, reader)
        if cells is None:
            cells, problems = _text(run, layout, list(columns))
        leaves = {}
        for name, column in columns.items():
            if cells[name].type != pa.string():
                leaves[name] = to_numpy(cells[name], column.nullable)
                continue
            leaves[name], misfits = reader.convert(cells[name], column)
            if misfits and name in stacked and not column.declared:
                column = Column("float64", True)
                leaves[name], misfits = reader.convert(cells[name], column)
            if misfits and not column.declared:
                notes.append(
                    f'column "{name}" is read as {column.kind}, but has later cells that are not, and '
                    "those stay text; set types= or missing= to settle it"
                )
            for i in misfits if column.declared else ():
                problems.setdefault(
                    i, f'column "{name}" holds {cells[name][i].as_py()!r:.60}, which is not {column.kind}'
                )
        leaves |= {name: stray(leaves[name]) for name, column in columns.items() if not column.nullable}
        data = Columns(assemble(plan, leaves), len(run.rows))
        if not problems:
            return Piece(data, run.rows, run.after, run.lines, run.faults, notes)
        faults = [Fault(int(run.rows[i]), message, int(run.lines[i])) for i, message in problems.items()]
        good = np.delete(np.arange(len(data)), list(problems))
        faults = sorted([*run.faults, *faults])
        return Piece(data.take(good), pick(run.rows, good), run.after, pick(run.lines, good), faults, notes)


def _has_codes(buffer: bytes, layout: Layout) -> bool:
    """Whether a cell may start like 08123 or 0x1F, which Arrow would read as a number."""
    octets = np.frombuffer(buffer, np.uint8)
    if buffer[:1] == b"0" and buffer[1:2].isalnum():
        return True
    delimiter = ord(layout.quoting.delimiter)
    # In slices that stay in the processor's cache. Line breaks and spaces sort before the quotes.
    for at in range(0, len(octets), 1 << 17):
        some = octets[at : at + (1 << 17) + 2]
        before, after = some[:-2], some[2:]
        found = before == delimiter
        found |= before <= ord("'")
        found &= some[1:-1] == ord("0")
        found &= after >= ord("0")
        if found.any() and (after[found] != delimiter).any():
            return True
    return False


def _by_arrow(
    run: Run, layout: Layout, names: list[str], numbers: Mapping[str, Any], reader: Cells | None = None
) -> dict[str, Any] | None:
    """The columns `names`, as text unless `numbers` has their type; `None` if Arrow might misread them."""
    if not run.regular or not len(run.rows) or run.buffer.startswith(b"\xef\xbb\xbf"):
        return None
    spare = [f"\0{i}" for i in range(len(layout.names), layout.width)]
    quoted = layout.quoting.quote is not None and layout.quoting.quote.encode() in run.buffer
    longest = int(np.diff(run.stops, prepend=0).max())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(_owned(run.buffer)),
            pyarrow.csv.ReadOptions(
                column_names=layout.names + spare,
                block_size=max(_BLOCK_BYTES, 64 * min(longest, 1 << 20), longest + 1),
                use_threads=len(run.buffer) > _BLOCK_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.quoting.delimiter,
                quote_char=layout.quoting.quote or False,
                newlines_in_values=quoted,
            ),
            pyarrow.csv.ConvertOptions(
                column_types={name: numbers.get(name, "string") for name in names + spare},
                include_columns=names + spare,
                null_values=reader.missing_numbers if reader else [],
                decimal_point=layout.decimal,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(run.rows) or any(pc.max(pc.binary_length(table[name])).as_py() for name in spare):
        return None
    cells = dict(zip(names, table.columns, strict=False))
    return {
        name: cells[name] if name in numbers else _tidy(cells[name].combine_chunks(), layout)
        for name in names
    }


def _owned(data: bytes) -> Any:
    # Arrow's threads may let go of a buffer late, and one of Python's would need the interpreter at exit.
    buffer = pa.allocate_buffer(len(data))
    np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(data, np.uint8)
    return buffer


def _tidy(cells: Any, layout: Layout) -> Any:
    return pc.utf8_trim(cells, " ") if layout.padded else cells


def _text(run: Run, layout: Layout, names: list[str]) -> tuple[dict[str, Any], dict[int, str]]:
    """The columns `names` as text, and what is wrong with the rows that are left empty, by their place."""
    if (cells := _by_arrow(run, layout, names, {})) is not None:
        return cells, {}
    width, rows, problems = len(layout.names), [], {}
    for i, record in enumerate(run.records()):
        row = layout.quoting.cells(record.decode())
        if row is None:
            problems[i] = (
                "a quoted cell is not closed, or text follows its closing quote; "
                "if quotes are just text in this file, set quote=None"
            )
        elif any(map(str.strip, row[width:])):
            problems[i] = (
                f"the row has {len(row)} cells, but there are {width} columns; "
                "a cell that holds the delimiter needs quotes"
            )
        row = [] if row is None or i in problems else row
        rows.append(row + [""] * (width - len(row)))
    places = {name: i for i, name in enumerate(layout.names)}
    columns = {name: pa.array([row[places[name]] for row in rows], pa.string()) for name in names}
    return {name: _tidy(column, layout) for name, column in columns.items()}, problems
