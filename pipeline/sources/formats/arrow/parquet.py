"""Reads the footer and the row groups of Parquet files. A cursor's offset is the number of a row group."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.formats.protowire import read_varint
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.formats.arrow.dataset import (
    BLOCK_BYTES,
    DamagedArrowFile,
    FileSchema,
    JoinedTable,
    Plan,
    decoding,
    may_need,
    open_seekable,
    too_many_columns,
)
from pipeline.sources.formats.arrow.parquet_ahead import GroupsAhead
from pipeline.sources.formats.arrow.parquet_memory import safe_rows, stored_memory
from pipeline.sources.formats.arrow.parquet_pages import Pages, Unreachable, read_rows
from pipeline.sources.formats.sampling import evenly_spaced
from pipeline.sources.formats.tables import MAX_COLUMNS, TableSource, needed
from pipeline.sources.reading.format import BadRecord, Cursor, Format, Piece

_BUFFER_BYTES = 1 << 18
_KEPT_FOOTERS = 32
# With more columns, a piece is so small a part of each page that decoding the page anew costs too much.
_PAGED_COLUMNS = 64
# In Thrift's compact encoding: the first field is an integer, and the second a long list of structs.
_VERSION = 0x15
_SCHEMA = b"\x19\xfc"

_SIZED_FILES = 16
_KEPT_GROUPS = 64
# A dictionary and a page, each stored and decoded.
_COLUMN_BYTES = 4 << 20
_PAGE_BUFFER_BYTES = 1 << 14
# A run cannot stop while it waits for a row group that is being decoded ahead.
_AHEAD_BYTES = 256 << 20
_NUMBERS = frozenset({"BOOLEAN", "INT32", "INT64", "FLOAT", "DOUBLE"})


class ParquetFile(NamedTuple):
    """An open file. `source` is its bytes, `reader` is Arrow's, and `leaves` are its stored columns."""

    source: Any
    reader: Any
    footer: Any
    schema: Any
    leaves: list[Any]

    def reopen(self, source: Any = None, **options: Any) -> Any:
        """Open another Arrow reader with other `options`, on this file or on `source` in its place."""
        return _reader(source or self.source, metadata=self.footer, **options)

    def stops(self) -> list[int]:
        """The row at which each row group ends."""
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        return list(itertools.accumulate(group.num_rows for group in groups))

    def places(self, names: Iterable[str]) -> dict[int, str]:
        """Map the index of each stored column that is one of `names`, or is nested in one, to that name."""
        wanted = set(names)
        places = {}
        for i, leaf in enumerate(self.leaves):
            path = leaf.path
            cuts = (path[:at] for at in range(len(path), 0, -1) if path[at : at + 1] in ("", "."))
            if (name := next(filter(wanted.__contains__, cuts), None)) is not None:
                places[i] = name
        return places

    def chunks(self, group: int, places: Iterable[int]) -> dict[int, Any]:
        """The footer's entries for some stored columns in one row group."""
        entry = self.footer.row_group(group)
        whole = entry.num_columns == len(self.leaves)
        chunks = {i: entry.column(i) for i in places} if whole else {}
        # Arrow ends the process if it is asked for the statistics of an entry that does not fit the schema.
        if not whole or any(
            chunk.physical_type != self.leaves[i].physical_type for i, chunk in chunks.items()
        ):
            raise DataError("the file's footer is damaged: a row group does not match the schema")
        return chunks

    def flat(self, names: list[str]) -> dict[str, int]:
        """Map each of `names` to its index in a row group if all can be read page by page; else return `{}`.

        Lists cannot, because a page does not say how many rows it holds. Nor can a remote file, where each
        page's header would cost a request.
        """
        if not isinstance(self.source, pa.OSFile) or len(names) > _PAGED_COLUMNS:
            return {}
        places = {leaf.path: i for i, leaf in enumerate(self.leaves) if leaf.path == leaf.name}
        if all(name in places and not self.leaves[places[name]].max_repetition_level for name in names):
            return {name: places[name] for name in names}
        return {}

    def int96(self, places: dict[int, str]) -> list[str]:
        """The columns that hold timestamps in the old form that Spark, Hive and Impala write."""
        return list({name: None for i, name in places.items() if self.leaves[i].physical_type == "INT96"})

    def _refuse_joined(self) -> None:
        """Refuse concatenated files. Arrow would read the first one's pages by the last one's footer."""
        groups = self.footer.num_row_groups
        end = 0
        for chunk in self.chunks(groups - 1, range(len(self.leaves))[-1:]).values() if groups else ():
            end = (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size
        # Only indexes and filters lie between the pages and the footer.
        gap = self.source.seek(0, 2) - 8 - self.footer.serialized_size - end
        if gap > 0 and end > 0:
            self.source.seek(end)
            if b"PAR1PAR1\x15" in self.source.read(min(gap, _BUFFER_BYTES)):
                raise DataError("these are several Parquet files joined end to end; give the separate files")

    def header(self, name: str, wanted: Callable[[str], bool]) -> FileSchema:
        """Return the file's `FileSchema`, from its footer. Nulls are counted only in the `wanted` columns."""
        places = self.places(filter(wanted, self.schema.names))
        # Lists are left out, because their count of nulls includes the lists that are empty.
        optional = [i for i in places if self.leaves[i].max_definition_level]
        nulls = {i: 0 for i in optional if not self.leaves[i].max_repetition_level}
        for group in range(self.footer.num_row_groups):
            for i, chunk in self.chunks(group, nulls).items():
                if chunk.is_stats_set:
                    nulls[i] += chunk.statistics.null_count or 0
        self._refuse_joined()
        rows = self.footer.num_rows
        paths = {self.leaves[i].path: count for i, count in nulls.items() if count}
        empty = [name for name in self.schema.names if paths.get(name, 0) == rows]
        return FileSchema(
            name, self.schema, paths.keys(), dict.fromkeys(empty), set(self.int96(places)), rows > 0
        )


@contextlib.contextmanager
def open_parquet(file: DataFile, footers: dict[str, Any]) -> Iterator[ParquetFile]:
    """Open `file`. `footers` is a small cache of parsed footers, by path."""
    with contextlib.ExitStack() as cleanup:
        with decoding("this is not a whole Parquet file: "):
            source = cleanup.enter_context(open_seekable(file))
            footer = footers.get(file.path)
            reader = _first_reader(source, file) if footer is None else _reader(source, metadata=footer)
            footer = reader.metadata
            schema = reader.schema_arrow
            leaves = list(map(footer.schema.column, range(footer.num_columns)))
        if len(footers) >= _KEPT_FOOTERS:
            footers.clear()
        footers[file.path] = footer
        yield ParquetFile(source, reader, footer, schema, leaves)


def _reader(source: Any, **options: Any) -> Any:
    usual = {
        "buffer_size": _BUFFER_BYTES if isinstance(source, pa.NativeFile) else 4 * _BUFFER_BYTES,
        # Nanoseconds reach only from 1677 to 2262.
        "coerce_int96_timestamp_unit": "us",
    }
    return pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True, **usual | options)


def _first_reader(source: Any, file: DataFile) -> Any:
    """Parse the footer, after checking its count of columns, each of which takes kilobytes to parse."""
    size = source.seek(0, 2)
    source.seek(max(0, size - 8))
    end = source.read(8)
    length = int.from_bytes(end[:4], "little")
    if end[4:] == b"PAR1" and MAX_COLUMNS < length <= size - 8:
        source.seek(size - 8 - length)
        start = source.read(16)
        if start[0] == _VERSION and start[2:4] == _SCHEMA and read_varint(start, 4)[0] > 1 + MAX_COLUMNS:
            raise too_many_columns(file.name)
    return _reader(source)


class _Walk(NamedTuple):
    """How to read one row group: from row `done`, in batches that end at multiples of `step`.

    `safe` rows may be decoded at once. `by_pages` says that it is worth skipping the pages before `done`.
    """

    group: int
    done: int
    step: int
    safe: int
    by_pages: bool


@dataclasses.dataclass(frozen=True)
class ParquetFormat(Format):
    """Reads Parquet files as one `table`.

    `expansion` is the memory that each stored byte takes once decoded. `first_order` is set for a shuffle of
    order version 1. Its pieces must hold the same rows and report the same memory as they did in that
    version, or the order would change. `held_whole` says that a shuffle expects to hold all the data at once.
    """

    indexed = True
    table: JoinedTable
    first_order: bool
    _footers: dict[str, Any]
    piece_bytes: int = 0
    expansion: float = 0
    reader_bytes: int = 0
    held_whole: bool = False
    _pages: dict[tuple[str, int, str], dict[str, Pages]] = dataclasses.field(default_factory=dict)
    _safe: dict[tuple[str, int, int], int] = dataclasses.field(default_factory=dict)

    @classmethod
    def survey(cls, files: Sequence[DataFile], source: TableSource, context: Context) -> ParquetFormat:
        """Reads every file's footer. Raises `NeedsOption` if the options or the files' types do not fit."""
        wanted = may_need(source)
        footers: dict[str, Any] = {}

        def header(file: DataFile) -> Any:
            with open_parquet(file, footers) as parquet:
                return parquet.header(file.name, wanted)

        table = JoinedTable.survey(files, header, source, context)
        first_order = context.shuffle and context.order_version == 1
        format = cls(table, first_order, footers, table.piece_bytes())
        if not context.shuffle:
            return format
        format = format._with_sizes(evenly_spaced(files, _SIZED_FILES))
        return dataclasses.replace(format, held_whole=format.least_memory(files) <= source.shuffle_bytes)

    def _with_sizes(self, files: Sequence[DataFile]) -> ParquetFormat:
        """This format, with `expansion` and `reader_bytes` estimated from the footers of `files`."""
        stored = memory = reader = 0
        for file in files:
            with contextlib.suppress(DataError), self._open(file) as parquet:
                names, _ = self._chosen(parquet)
                places = parquet.places(names)
                for group in range(parquet.footer.num_row_groups):
                    chunks = parquet.chunks(group, places).values()
                    memory += sum(map(stored_memory, chunks))
                    if not group and not parquet.flat(names):
                        held = [min(2 * chunk.total_uncompressed_size, _COLUMN_BYTES) for chunk in chunks]
                        reader = max(reader, sum(held))
                stored += file.size or 0
        return dataclasses.replace(self, expansion=memory / (stored or 1), reader_bytes=reader)

    def findings(self) -> Any:
        return self.table.findings()

    def schema(self, files: Sequence[DataFile]) -> Schema:
        return self.table.schema()

    def read(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        return self._read(file, start, size, only_first=False)

    def reopens_cheaply(self, file: DataFile) -> bool:
        with self._open(file) as parquet:
            return bool(parquet.flat(self._chosen(parquet)[0]))

    def read_one(self, file: DataFile, start: Cursor, size: int) -> Generator[Piece]:
        return self._read(file, start, size, only_first=True)

    def boundaries(self, file: DataFile, size: int) -> Iterator[Cursor]:
        with self._open(file) as parquet:
            return itertools.starmap(Cursor, enumerate(parquet.stops(), 1))

    def seeks(self, file: DataFile) -> bool:
        return True

    def least_memory(self, files: Sequence[DataFile]) -> int:
        return int(super().least_memory(files) * self.expansion * 0.8)

    def _open(self, file: DataFile) -> contextlib.AbstractContextManager[ParquetFile]:
        if file.path in self.table.unread:
            raise DataError(self.table.unread[file.path])
        return open_parquet(file, self._footers)

    def _chosen(self, parquet: ParquetFile) -> tuple[list[str], Plan | None]:
        """The columns to read, and for order version 1, the plan by which their memory is counted."""
        names = self.table.stored(parquet.schema)
        if not self.first_order:
            return names, None
        plan = self.table.own_plan(parquet.schema)
        present = set(parquet.schema.names)
        return [name for name in dict.fromkeys([*names, *needed(plan)]) if name in present], plan

    def _read(self, file: DataFile, start: Cursor, size: int, only_first: bool) -> Generator[Piece]:
        with self._open(file) as parquet, contextlib.ExitStack() as cleanup:
            names, own_plan = self._chosen(parquet)
            places = parquet.places(names)
            stops = parquet.stops()
            constants = self.table.partitions.values(file)
            ahead = None
            if self.held_whole and start == Cursor() and not only_first:
                ahead = self._ahead(file, parquet, names, places, size)
            if ahead is not None:
                cleanup.callback(ahead.close)
            for group in range(start.offset, len(stops)):
                first, stop = stops[group - 1] if group else 0, stops[group]
                row = max(first, start.row)
                chunks = parquet.chunks(group, places)
                if row >= stop:
                    continue
                try:
                    with decoding():
                        step, safe = self._steps(file, parquet, group, chunks, size)
                        by_pages = step < stop - first and (only_first or row - first >= step)
                        walk = _Walk(group, row - first, step, safe, by_pages)
                        with contextlib.closing(self._batches(file, parquet, walk, names, places)) as batches:
                            for batch in (ahead and ahead.take(group)) or batches:
                                data = (
                                    self.table.columns(batch, constants)
                                    if own_plan is None
                                    else self.table.weighted(batch, constants, own_plan)
                                )
                                rows = range(row, row := row + len(batch))
                                yield Piece(data, rows, Cursor(group + (row == stop), row))
                except DamagedArrowFile as error:
                    message = f"row group {group} is damaged, so rows {row} to {stop - 1} are lost"
                    fault = BadRecord(row, f"{message}: {error.message}")
                    yield Piece([], range(0), Cursor(group + 1, stop), None, [fault])

    def _ahead(
        self, file: DataFile, parquet: ParquetFile, names: list[str], places: dict[int, str], size: int
    ) -> GroupsAhead | None:
        """Decode row groups side by side if they hold a few lists of numbers, whose size the footer gives."""
        leaves = [parquet.leaves[i] for i in places]
        numbers = all(leaf.physical_type in _NUMBERS for leaf in leaves)
        lists = numbers and any(leaf.max_repetition_level for leaf in leaves)
        if not lists or not isinstance(parquet.source, pa.OSFile):
            return None
        threads = min(GroupsAhead.threads_for(len(leaves)), parquet.footer.num_row_groups)
        if threads < 2:
            return None
        steps = {}
        with contextlib.suppress(DataError):
            for group in range(parquet.footer.num_row_groups):
                chunks = parquet.chunks(group, places)
                if 0 < sum(map(stored_memory, chunks.values())) <= _AHEAD_BYTES:
                    steps[group] = self._steps(file, parquet, group, chunks, size)

        def decode(group: int) -> Generator[Any]:
            with decoding():
                own = parquet._replace(reader=parquet.reopen())
                yield from self._decoded(file, own, _Walk(group, 0, *steps[group], False), names, "us")

        return GroupsAhead(decode, steps, threads)

    def _steps(
        self, file: DataFile, parquet: ParquetFile, group: int, chunks: dict[int, Any], size: int
    ) -> tuple[int, int]:
        """The rows in a piece of about `size` bytes, and the most that may be decoded at once."""
        count = parquet.footer.row_group(group).num_rows
        memory = sum(map(stored_memory, chunks.values()))
        step = max(1, min(count, size * count // max(memory, 8 * count, 1)))
        if self.first_order:
            return step, count
        if (safe := self._safe.get((file.path, group, step))) is None:
            if len(self._safe) >= _KEPT_GROUPS:
                self._safe.clear()
            safe = step
            # Damage is met again when the rows are read, after the good ones before it.
            with contextlib.suppress(DamagedArrowFile), decoding():
                safe = safe_rows(parquet.reopen, parquet.footer, group, chunks, step)
            self._safe[file.path, group, step] = safe
        return (step if step <= safe else max(1, safe * min(size, BLOCK_BYTES) // BLOCK_BYTES)), safe

    def _batches(
        self, file: DataFile, parquet: ParquetFile, walk: _Walk, names: list[str], places: dict[int, str]
    ) -> Generator[Any]:
        with contextlib.closing(self._decoded(file, parquet, walk, names, "us")) as batches:
            if not (int96 := parquet.int96(places)):
                yield from batches
                return
            with contextlib.closing(self._decoded(file, parquet, walk, int96, "ns")) as finer:
                yield from map(_with_nanoseconds, batches, finer)

    def _decoded(
        self, file: DataFile, parquet: ParquetFile, walk: _Walk, names: list[str], unit: str
    ) -> Generator[Any]:
        """The batches of the columns `names`, with INT96 timestamps in `unit`."""
        reopen = functools.partial(parquet.reopen, coerce_int96_timestamp_unit=unit)
        entry = parquet.footer.row_group(walk.group)
        done = walk.done
        if walk.by_pages and (flat := parquet.flat(names)):
            # Taken out while in use, so that no two threads walk the same pages.
            columns = self._pages.pop((file.path, walk.group, unit), None) or {
                name: Pages(entry.column(i)) for name, i in flat.items()
            }
            excerpt = functools.partial(reopen, buffer_size=_PAGE_BUFFER_BYTES)
            try:
                with contextlib.suppress(Unreachable, DamagedArrowFile), decoding():
                    while done < entry.num_rows:
                        rows = range(done, min(entry.num_rows, done - done % walk.step + walk.step))
                        yield read_rows(parquet.source, excerpt, walk.group, columns, rows, walk.safe)
                        done = rows.stop
                    return
            finally:
                if len(self._pages) >= _KEPT_GROUPS:
                    self._pages.clear()
                self._pages[file.path, walk.group, unit] = columns
        reader = parquet.reader if unit == "us" else reopen()
        # Arrow's threads must not call into Python, which they would to read a remote file.
        for batch in reader.iter_batches(walk.step, [walk.group], names, use_threads=file.filesystem is None):
            if done < len(batch):
                yield batch.slice(done) if done else batch
            done = max(0, done - len(batch))


def _with_nanoseconds(batch: Any, finer: Any) -> Any:
    """Replace each column of `batch` with its nanosecond version in `finer`, if microseconds lose precision.

    Arrow reads INT96 either in microseconds, or in nanoseconds that wrap outside the years 1677 to 2262.
    """
    for name, column in zip(finer.schema.names, finer.columns, strict=True):
        coarse = batch.column(name)
        if not coarse.cast(column.type, safe=False).equals(column):
            try:
                coarse.cast(column.type)
            except pa.ArrowInvalid:
                raise DataError(
                    f'column "{name}" has both nanoseconds and dates outside the years 1677 to 2262, and no '
                    "type holds both; leave it out with columns="
                ) from None
            batch = batch.set_column(batch.schema.get_field_index(name), name, column)
    return batch
