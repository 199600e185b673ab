"""Reading Parquet. A cursor's offset is the number of a row group."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
import urllib.parse
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.definition.columns import Columns
from pipeline.errors import DataError
from pipeline.sources.reading.format import Cursor, Fault, Format, Piece
from pipeline.sources.reading.gaps import stray
from pipeline.sources.reading.retries import retrying
from pipeline.sources.reading.streams import DataFile, Stream
from pipeline.sources.tables.arrays import to_numpy
from pipeline.sources.tables.fields import Fields, NoSuchColumn, assemble, needed
from pipeline.sources.tables.pages import Pages, Unreachable, read_rows

_SURVEY_FILES = 16
_KEPT_FOOTERS = 32
_KEPT_GROUPS = 64
# With more columns, a piece is so small a part of each page that decoding the page anew costs too much.
_PAGED_COLUMNS = 64
_DAMAGE = (pa.ArrowException, OSError, UnicodeError, OverflowError)
_BUFFER_BYTES = 1 << 18
# A dictionary and a page, each stored and decoded.
_COLUMN_BYTES = 4 << 20
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclasses.dataclass(frozen=True)
class RowGroups(Format):
    """`partitions` are the fields that folders' names give, each with whether it is a number.

    `nullable` are the columns known to have missing cells, and `expansion` the memory for each stored byte.
    """

    indexed = True
    fields: Fields
    partitions: dict[str, bool]
    nullable: frozenset[str] = frozenset()
    expansion: float = 0
    reader_bytes: int = 0
    _footers: dict[str, Any] = dataclasses.field(default_factory=dict)
    _pages: dict[tuple[str, int], dict[str, Pages]] = dataclasses.field(default_factory=dict)

    @classmethod
    def survey(cls, files: Sequence[DataFile], fields: Fields, given: object) -> RowGroups:
        """Raises `NoSuchColumn` if the options do not fit the first file."""
        partitions: dict[str, bool] = {}
        for name, value in {entry: None for file in files for entry in _partition(file).items()}:
            numeric = value is None or re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", value) is not None
            partitions[name] = partitions.get(name, True) and numeric
        if isinstance(given, str):
            partitions = {
                name: numeric
                for name, numeric in partitions.items()
                if not re.search(f"{re.escape(name)}=[^*?[/]*(/|$)", given)
            }
        format = cls(fields, partitions)
        nullable: set[str] = set()
        stored = memory = reader = 0
        for file in files[:: -(-len(files) // _SURVEY_FILES)]:
            try:
                with format._open(file) as (parquet, source):
                    names = _stored(parquet, format._plan(parquet, file))
                    for chunk in _chunks(parquet.metadata, range(parquet.num_row_groups), names):
                        memory += _memory(chunk)
                        if chunk.is_stats_set and chunk.statistics.null_count:
                            nullable.add(chunk.path_in_schema)
                    stored += file.size or 0
                    first = _chunks(parquet.metadata, range(min(1, parquet.num_row_groups)), names)
                    held = [min(2 * chunk.total_uncompressed_size, _COLUMN_BYTES) for chunk in first]
                    if not _flat(parquet, source, names):
                        reader = max(reader, sum(held))
            except NoSuchColumn:
                if file is files[0]:
                    raise
            except DataError:
                # Reading meets the fault again, in its place among the records.
                continue
        return cls(fields, partitions, frozenset(nullable), memory / (stored or 1), reader, format._footers)

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        return self._read(file, start, size, brief=False)

    def resumable(self, file: DataFile) -> bool:
        with self._open(file) as (parquet, source):
            return bool(_flat(parquet, source, _stored(parquet, self._plan(parquet, file))))

    def visit(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        return self._read(file, start, size, brief=True)

    def _read(self, file: DataFile, start: Cursor, size: int, brief: bool) -> Generator[Piece]:
        with self._open(file) as (parquet, source):
            plan, footer = self._plan(parquet, file), parquet.metadata
            names, stops = _stored(parquet, plan), _stops(footer)
            for group in range(start.offset, len(stops)):
                count, stop = footer.row_group(group).num_rows, stops[group]
                memory = sum(map(_memory, _chunks(footer, [group], names)))
                step = max(1, min(count, size * count // max(memory, 8 * count, 1)))
                row = max(stop - count, start.row)
                done = row - (stop - count)
                # Arrow's threads must not call into Python, which they would to read a remote file.
                batches = _from_top(parquet, group, names, step, done, threads=file.filesystem is None)
                if step < count and (brief or done >= step) and (flat := _flat(parquet, source, names)):
                    batches = self._by_pages(file, parquet, source, group, flat, step, done)
                try:
                    with contextlib.closing(batches):
                        for batch in batches:
                            data, first, row = self._columns(batch, plan, file), row, row + len(batch)
                            yield Piece(data, range(first, row), Cursor(group + (row == stop), row))
                except _DAMAGE as error:
                    message = f"row group {group} is damaged, so rows {row} to {stop - 1} are lost: {error}"
                    yield Piece([], range(0), Cursor(group + 1, stop), None, [Fault(row, message.strip())])

    def _by_pages(
        self,
        file: DataFile,
        parquet: Any,
        source: Any,
        group: int,
        flat: dict[str, int],
        step: int,
        done: int,
    ) -> Generator[Any]:
        """The batches that `_from_top` would give, without decoding the pages before them."""
        entry = parquet.metadata.row_group(group)
        # Taken out while in use, so that no two threads walk the same pages.
        columns = self._pages.pop((file.path, group), None) or {
            name: Pages(entry.column(i)) for name, i in flat.items()
        }
        try:
            while done < entry.num_rows:
                rows = range(done, min(entry.num_rows, done - done % step + step))
                yield read_rows(source, parquet.metadata, group, columns, rows)
                done = rows.stop
        except (Unreachable, *_DAMAGE):
            yield from _from_top(parquet, group, list(flat), step, done, threads=True)
        finally:
            if len(self._pages) >= _KEPT_GROUPS:
                self._pages.clear()
            self._pages[file.path, group] = columns

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        with self._open(file) as (parquet, _):
            return itertools.starmap(Cursor, enumerate(_stops(parquet.metadata), 1))

    def seeks(self, file: DataFile) -> bool:
        return True

    def least_memory(self, files: Sequence[DataFile]) -> int:
        return int(super().least_memory(files) * self.expansion * 0.8)

    @contextlib.contextmanager
    def _open(self, file: DataFile) -> Iterator[tuple[Any, Any]]:
        with contextlib.ExitStack() as cleanup:
            try:
                with file.open() as stream:
                    source: Any = None if stream.plain else _in_memory(stream)
                if source is None and file.filesystem is None:
                    source = retrying(lambda: pa.OSFile(file.path), file.retries)
                source = cleanup.enter_context(source or file.open_stored())
                parquet = pq.ParquetFile(
                    source,
                    metadata=self._footers.get(file.path),
                    buffer_size=_BUFFER_BYTES if file.filesystem is None else 4 * _BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"this is not a whole Parquet file: {error}") from error
            if len(self._footers) >= _KEPT_FOOTERS:
                self._footers.clear()
            self._footers[file.path] = parquet.metadata
            yield parquet, source

    def _plan(self, parquet: Any, file: DataFile) -> dict[str, str | list[str]]:
        names = parquet.schema_arrow.names
        plan = self.fields.plan(list(dict.fromkeys([*names, *self.partitions])))
        for name in needed(plan) if len(set(names)) < len(names) else ():
            if names.count(name) > 1:
                raise DataError(f'several columns are named "{name}"; leave them out with columns=')
        return plan

    def _columns(self, batch: Any, plan: dict[str, str | list[str]], file: DataFile) -> Columns:
        leaves = {
            name: to_numpy(column, nullable=True) if name in self.nullable else stray(to_numpy(column))
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        }
        values = _partition(file) if self.partitions else {}
        for name in self.partitions.keys() - leaves.keys():
            value = values.get(name)
            numeric = value is not None and self.partitions[name]
            leaves[name] = np.full(
                len(batch), int(value or 0) if numeric else value, np.int64 if numeric else object
            )
        return Columns(assemble(plan, leaves), len(batch))


def _stored(parquet: Any, plan: dict[str, str | list[str]]) -> list[str]:
    """The columns of `plan` that come from the file, and not from its folders' names."""
    present = set(parquet.schema_arrow.names)
    return [name for name in needed(plan) if name in present]


def _from_top(
    parquet: Any, group: int, names: list[str], step: int, done: int, threads: bool
) -> Generator[Any]:
    """A row group after its first `done` rows, in batches that end at multiples of `step`."""
    if done < parquet.metadata.row_group(group).num_rows:
        for batch in parquet.iter_batches(step, [group], names, use_threads=threads):
            if done < len(batch):
                yield batch.slice(done)
            done = max(0, done - len(batch))


def _flat(parquet: Any, source: Any, names: list[str]) -> dict[str, int]:
    """Each column's place in a row group, if all of them can be read by pages; else nothing.

    A page of lists does not say how many rows it holds, and a remote page's header would cost a request.
    """
    if not isinstance(source, pa.OSFile) or len(names) > _PAGED_COLUMNS:
        return {}
    leaves = list(map(parquet.metadata.schema.column, range(parquet.metadata.num_columns)))
    places = {leaf.path: i for i, leaf in enumerate(leaves) if leaf.path == leaf.name}
    if all(name in places and not leaves[places[name]].max_repetition_level for name in names):
        return {name: places[name] for name in names}
    return {}


def _in_memory(stream: Stream) -> Any:
    buffer = pa.BufferOutputStream()
    while data := stream.read1(_BUFFER_BYTES):
        buffer.write(data)
    return pa.BufferReader(buffer.getvalue())


def _partition(file: DataFile) -> dict[str, str | None]:
    """The values that the folders just above a file give it."""
    folders = list(itertools.takewhile(lambda folder: "=" in folder, file.name.split("/")[-2::-1]))
    pairs = [map(urllib.parse.unquote, folder.split("=", 1)) for folder in reversed(folders)]
    return {name: None if value == _NO_VALUE else value for name, value in pairs}


def _stops(footer: Any) -> list[int]:
    return list(itertools.accumulate(footer.row_group(i).num_rows for i in range(footer.num_row_groups)))


def _chunks(footer: Any, groups: Sequence[int], names: Sequence[str]) -> Iterator[Any]:
    """The footer's entries for the columns `names`, and those nested in them."""
    wanted = set(names)
    paths = [footer.schema.column(i).path for i in range(footer.num_columns)]
    places = [i for i, path in enumerate(paths) if path in wanted or path.partition(".")[0] in wanted]
    kinds = {i: footer.schema.column(i).physical_type for i in places}
    for group in map(footer.row_group, groups):
        for i, kind in kinds.items():
            # Arrow ends the process if it is asked for the statistics of such an entry.
            if group.num_columns != len(paths) or (chunk := group.column(i)).physical_type != kind:
                raise DataError("the file's footer is damaged: a row group does not match the schema")
            yield chunk


def _memory(chunk: Any) -> int:
    width = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 56}.get(chunk.physical_type, 8)
    return int(width * chunk.num_values + (chunk.total_uncompressed_size if width > 8 else 0))
