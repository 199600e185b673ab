"""Reads CSV files as one table."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data import exact
from pipeline.data.columns import Columns
from pipeline.data.keys import pick
from pipeline.data.schema import Schema
from pipeline.errors import DataError
from pipeline.formats.csv_text import TOTALS
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.arrow.arrays import to_numpy
from pipeline.sources.formats.csv.column_types import (
    Column,
    Converted,
    Inference,
    Sample,
    convert,
    missing_numbers,
)
from pipeline.sources.formats.csv.grid import Grid
from pipeline.sources.formats.csv.layout import CsvLayout, Dialect, find_layout
from pipeline.sources.formats.csv.numbers import is_number
from pipeline.sources.formats.lines import FileEncoding, LineFormat, LineRun, read_runs
from pipeline.sources.formats.sampling import evenly_spaced
from pipeline.sources.formats.tables import Fields, NoSuchColumn, assemble, matching, needed, refuse_stacking
from pipeline.sources.reading.format import BadRecord, Cursor, NeedsOption, Piece

_SURVEY_BYTES = 32 << 20
_SURVEY_FILES = 16
_SEARCHED_FILES = 1024
_SAMPLE_BYTES = 1 << 20
_KEPT_LAYOUTS = 64
_NARROW_COLUMNS = 512
_HEADER_ROWS = 5
_FOOTER_ROWS = 20
_ARROW_NUMBERS = {"float64", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}


@dataclasses.dataclass(frozen=True)
class CsvFormat(LineFormat):
    """Reads CSV files as one table. Call `survey` once before reading, which fills in three fields.

    `names` maps each column of the surveyed files to whether it is pandas' index. `plan` maps each field of
    an item to its columns. `columns` holds the type of each column that is read.
    """

    dialect: Dialect
    fields: Fields
    types: Mapping[str, str]
    missing: Sequence[str] | None
    names: dict[str, bool] = dataclasses.field(default_factory=dict)
    plan: dict[str, str | list[str]] = dataclasses.field(default_factory=dict)
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    _layouts: dict[tuple[str, bool], CsvLayout] = dataclasses.field(default_factory=dict)

    def survey(self, files: Sequence[DataFile], earlier: Any = None) -> None:
        """Settle each column's type from all the data if it is small, else from samples.

        Raises `NeedsOption` if the options do not fit the files, or leave one of them unclear. With the
        `earlier` findings of other files, those files' columns stay, and keep their types.
        """
        names, columns = earlier or ({}, {})
        self.names.update(names)
        small = sum([file.size or _SURVEY_BYTES for file in files if file.size != 0]) < _SURVEY_BYTES
        every = small and len(files) <= _KEPT_LAYOUTS and not files[0].filesystem
        chosen = dict(self._tables(files if every else evenly_spaced(files, _SURVEY_FILES)))
        if not chosen:
            return
        declared = self._choose_columns(chosen, self._tables(files[:_SEARCHED_FILES]))
        samples: dict[str, list[Sample]] = {name: [] for name in needed(self.plan)}
        unread = {}
        for file, layout in chosen.items():
            with self._grids(file, layout, list(samples), _SAMPLE_BYTES // len(chosen)) as grids:
                if grid := next(grids, None):
                    for name in grid.names:
                        samples[name].append(Sample.of(file.name, grid, name))
                    if small and not grid.run.last:
                        unread[file] = layout._replace(start=grid.run.after)
        inference = Inference(self.missing, self.dialect.decimal, self.dialect.version_1)
        known = {name: Column(*each) for name, each in columns.items() if each[0] and name not in declared}
        for name, found in samples.items():
            # If the type is unclear, the rest of the data may settle it.
            with contextlib.suppress(NeedsOption):
                self.columns[name] = inference.column(name, found, declared.get(name))
        common = set.intersection(*[set(layout.names) for layout in chosen.values()])
        nulls = (samples.keys() - common) | self._sample_the_rest(unread, samples)
        for name, found in samples.items():
            if name in known:
                column = known[name].continued_by(self.columns.get(name))
            else:
                column = self.columns.get(name) or inference.column(name, found, declared.get(name))
            self.columns[name] = column._replace(nullable=True) if name in nulls else column
        others = [name for name, column in self.columns.items() if column.dtype.kind not in "biuf"]
        refuse_stacking(self.plan, others)

    def _tables(self, files: Sequence[DataFile]) -> Iterator[tuple[DataFile, CsvLayout]]:
        for file in files:
            try:
                layout = self._layout(file)
            except NeedsOption as error:
                raise NeedsOption(f"in {file.name}, {error.message}", error.option) from None
            except DataError:
                # The reader will meet the same failure, and report it in order.
                continue
            if layout.names:
                yield file, layout

    def _choose_columns(
        self, chosen: dict[DataFile, CsvLayout], others: Iterator[tuple[DataFile, CsvLayout]]
    ) -> dict[str, str]:
        """Fill in `plan`, and return the types that the user declared, by column.

        While an option names a column that no `chosen` file has, files from `others` are added to them.
        """
        for file, layout in chosen.items():
            self._check_related(file, layout)
            self._add_names(layout)
        while True:
            try:
                self.plan.update(self.fields.plan(self.names, self._indexes))
                declared: dict[str, str] = {}
                for pattern in sorted(self.types, key=lambda pattern: pattern not in self.names):
                    for name in (
                        [pattern] if pattern in self.names else matching(pattern, self.names, "types")
                    ):
                        declared.setdefault(name, self.types[pattern])
                break
            except NoSuchColumn:
                found = next(
                    (entry for entry in others if not self.names.keys() >= set(entry[1].names)), None
                )
                if found is None:
                    raise
                chosen[found[0]] = found[1]
                self._add_names(found[1])
        for layout in chosen.values():
            self.fields.check_file(self.plan, layout.names, self._indexes)
        return declared

    def _check_related(self, file: DataFile, layout: CsvLayout) -> None:
        """Refuse a file that shares no column with the others, as when `split` left it without a header."""
        if self.names and self.names.keys().isdisjoint(layout.names) and not self.dialect.version_1:
            raise NeedsOption(
                f"{file.name} shares no column with the other files; if it has no header, "
                "give all the names in header=, and if it is another table, leave it out",
                "header",
            )

    def _add_names(self, layout: CsvLayout) -> None:
        for name in layout.names:
            self.names.setdefault(name, False)
        self.names[layout.names[0]] |= layout.indexed

    @property
    def _indexes(self) -> set[str]:
        return {name for name, index in self.names.items() if index}

    def _sample_the_rest(
        self, unread: Mapping[DataFile, CsvLayout], samples: dict[str, list[Sample]]
    ) -> set[str]:
        """Read on in small files to check the types so far, and return the columns that have nulls there.

        A column with cells that do not fit its type gets a further sample, and its type is forgotten.
        """
        columns = {name: self.columns.get(name, Column()) for name in samples}
        nulls = set()
        # Floats take most of the time, and only text could change their type.
        quick = sum([file.size or 0 for file in unread]) < _SURVEY_BYTES // 4
        settled = ("str", "json") if quick else ("str", "json", "float64")
        columns = {name: column for name, column in columns.items() if column.kind not in settled}
        # Compressed files may hold far more than their size.
        room = 2 * _SURVEY_BYTES if columns else 0
        for file, layout in unread.items():
            with self._grids(file, layout, list(columns), _SAMPLE_BYTES) as grids:
                while room > 0 and (grid := next(grids, None)):
                    room -= len(grid.run.buffer)
                    for name, (values, misfits) in self._convert(grid, columns).items():
                        absent = np.ma.getmaskarray(values)
                        if absent.any():
                            nulls.add(name)
                        if not absent.all() and (
                            misfits or values.dtype.kind == "O" or not columns[name].kind
                        ):
                            samples[name].append(Sample.of(file.name, grid, name))
                            self.columns.pop(name, None)
        return nulls

    @contextlib.contextmanager
    def _grids(
        self, file: DataFile, layout: CsvLayout, names: list[str], size: int
    ) -> Iterator[Iterator[Grid]]:
        """Yield an iterator of the file's rows as `Grid`s, for a survey.

        Bad data ends it without an error, because the reader will report that later.
        """
        runs = self._runs(file, layout, layout.start, _scaled(size, layout), 0.05)
        with contextlib.closing(runs), contextlib.suppress(DataError):
            yield (Grid(self._cleaned(run, layout), layout, names) for run in runs)

    def findings(self) -> Any:
        # A declared type may be taken back, and it is found again if it is not.
        return [self.names, {name: column for name, column in self.columns.items() if not column.declared}]

    def schema(self, files: Sequence[DataFile]) -> Schema:
        single = {
            field: self.columns[source] for field, source in self.plan.items() if isinstance(source, str)
        }
        return Schema({field: column.dtype for field, column in single.items() if column.nullable} or None)

    def runs(self, file: DataFile, start: Cursor, size: int) -> tuple[FileEncoding, Generator[LineRun]]:
        layout = self._layout(file)
        return layout.coding, self._runs(
            file, layout, start if start.offset else layout.start, size, self.patience
        )

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        layout, plan = self._layout(file), self.plan
        if not layout.names:
            return
        hidden = self._indexes | set(layout.names[: layout.indexed])
        if plan:
            self.fields.check_file(plan, layout.names, hidden)
        if not self.names.keys() >= set(layout.names):
            self._check_related(file, layout)
            plan = self.fields.plan(self.names | dict.fromkeys(layout.names, False), hidden)
        columns = {name: self.columns.get(name) or self._unseen(name) for name in needed(plan)}
        # In a shuffle, the size of the pieces decides the order, so it is not scaled for wide tables.
        with contextlib.closing(
            self.runs(file, start, size if self.shuffled else _scaled(size, layout))[1]
        ) as runs:
            for run in runs:
                yield self._parse(Grid(self._cleaned(run, layout), layout, list(columns)), columns, plan)

    def least_memory(self, files: Sequence[DataFile]) -> int:
        # A float written in full takes three times its eight bytes.
        return super().least_memory(files) // 3 if self.fields.columns is None else 0

    def _unseen(self, name: str) -> Column:
        kind = self._declared(name)
        return Column(kind, declared=kind is not None)

    def _declared(self, name: str) -> str | None:
        patterns = (kind for pattern, kind in self.types.items() if fnmatch.fnmatchcase(name, pattern))
        return self.types.get(name) or next(patterns, None)

    def _layout(self, file: DataFile) -> CsvLayout:
        key = file.path, self.encoding.stored_offsets
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _KEPT_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = find_layout(file, self.encoding, self.dialect)
        return layout

    def _runs(
        self, file: DataFile, layout: CsvLayout, start: Cursor, size: int, patience: float | None
    ) -> Generator[LineRun]:
        ends, blank = layout.quoting.ends, layout.quoting.blank
        return read_runs(
            file,
            layout.coding,
            start,
            size,
            ends=ends,
            blank=blank,
            ignored=layout.ignored,
            patience=patience,
        )

    def _cleaned(self, run: LineRun, layout: CsvLayout) -> LineRun:
        """Convert `run` to UTF-8, and turn notes or totals at the end of the file into bad records."""
        run = run.as_utf8(layout.coding)
        if not run.last or not len(run.rows) or run.rows[-1] < 2 or self.dialect.version_1:
            return run
        starts = [0, *run.stops[-_FOOTER_ROWS - 1 : -1].tolist()][-_FOOTER_ROWS:]
        records = [run.buffer[a:b] for a, b in zip(starts, run.stops[-len(starts) :], strict=True)]
        rows = [layout.quoting.cells(record.decode()) or [] for record in records]
        name, label = next(
            ((name, cell) for name, cell in zip(layout.names, rows[-1], strict=False) if cell), ("", "")
        )
        if self._declared(name):
            return run
        total = (
            type(label) is str
            and re.fullmatch(TOTALS, label)
            and run.buffer.find(label.encode()) >= starts[-1]
        )
        if total and any(map(is_number, rows[-1])):
            count, what = 1, f'the row "{label}" seems to add up the others'
        else:
            count = _count_notes(records, rows, run, layout)
            what = "the row seems to be a note below the table"
        if not count:
            return run
        message = (
            f"{what}; delete it, or set it aside by max_errors; "
            f'if it is data, make column "{name}" "str" in types='
        )
        faults = [BadRecord(int(run.rows[i]), message, int(run.lines[i])) for i in range(-count, 0)]
        return run._replace(
            buffer=run.buffer[: starts[-count]],
            stops=run.stops[:-count],
            rows=run.rows[:-count],
            lines=run.lines[:-count],
            faults=tuple(sorted([*run.faults, *faults])),
            unterminated=False,
        )

    def _convert(self, grid: Grid, columns: Mapping[str, Column]) -> dict[str, Converted]:
        marks = {name: columns[name].notation(grid.layout).decimal for name in grid.names}
        floats = [name for name in grid.names if columns[name].kind == "float64"]
        decimal = marks[floats[0]] if floats else "."
        types = {name: kind for name in grid.names if (kind := columns[name].kind or "") in _ARROW_NUMBERS}
        for name in floats:
            if marks[name] != decimal:
                del types[name]
        parsed = grid.numbers(types, missing_numbers(self.missing), decimal) if types else None
        result = {}
        for name, cells in (parsed or grid.text).items():
            if cells.type != pa.string():
                values = to_numpy(cells)
                # Arrow rounds long whole numbers, and makes 1e999 infinite.
                if values.dtype.kind != "f" or exact.is_exact(np.asarray(values)):
                    result[name] = Converted(values)
                    continue
                cells = grid.text[name]
            result[name] = convert(grid, name, cells, columns[name], self.missing)
        # -999 is also written -999.0.
        absent = [float(cell) for cell in self.missing or () if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", cell)]
        for name, (values, misfits) in result.items() if absent else ():
            if values.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    found = np.isin(values, np.array(absent, values.dtype)) & np.isfinite(values)
                result[name] = Converted(
                    np.ma.masked_where(found, values) if found.any() else values, misfits
                )
        return result

    def _parse(self, grid: Grid, columns: Mapping[str, Column], plan: Mapping[str, str | list[str]]) -> Piece:
        run, converted = grid.run, self._convert(grid, columns)
        leaves: dict[str, Any] = {}
        for name, column in columns.items():
            leaves[name], misfits = converted.get(name) or Converted(_lacking(column, len(run.rows)))
            for i in misfits:
                grid.problems.setdefault(i, _misfit(grid, name, i, column))
        nullable = {name for name, column in columns.items() if column.nullable}
        data = Columns(assemble(plan, leaves, nullable), len(run.rows))
        if not grid.problems:
            return Piece(data, run.rows, run.after, run.lines, run.faults)
        faults = [
            BadRecord(int(run.rows[i]), message, int(run.lines[i])) for i, message in grid.problems.items()
        ]
        good = np.delete(np.arange(len(data)), list(grid.problems))
        faults = sorted([*run.faults, *faults])
        return Piece(data.take(good), pick(run.rows, good), run.after, pick(run.lines, good), faults)


def _scaled(size: int, layout: CsvLayout) -> int:
    """`size`, made larger for a wide table, because each column of a piece has a fixed cost."""
    return size * min(32, 1 + layout.width // _NARROW_COLUMNS)


def _count_notes(records: list[bytes], rows: list[list[str]], run: LineRun, layout: CsvLayout) -> int:
    """Count the last `rows` that are notes below the table.

    A note has words in its first cell only. The first note follows a blank line, or is a row of one cell.
    """
    notes = 0
    for i in range(-1, -len(rows), -1):
        if len(layout.names) < 2 or not rows[i] or " " not in rows[i][0].strip() or any(rows[i][1:]):
            break
        apart = run.lines[i] > run.lines[i - 1] + records[i - 1].count(b"\n")
        if apart or (len(rows[i]) == 1 and not layout.ragged and not run.unterminated):
            notes = -i
    return notes


def _lacking(column: Column, length: int) -> Any:
    return np.full(length, None, object) if column.dtype.kind == "O" else exact.missing(length, column.dtype)


def _misfit(grid: Grid, name: str, place: int, column: Column) -> str:
    cell = grid.text[name][place].as_py()
    message = f'column "{name}" holds {cell!r:.60}, which is not {column.kind}'
    if column.declared:
        return message
    advice = ""
    if is_number(cell.strip()) and re.search("[.,]", cell):
        advice = "set decimal= if it is a number, "
    elif grid.run.rows[place] < _HEADER_ROWS and cell[0].isalpha():
        advice = f"set header={grid.run.lines[place]} if this line has the names, "
    return (
        f"{message} like its other cells; {advice}list it in missing= if it stands for no value, "
        'or make the column "str" in types='
    )
