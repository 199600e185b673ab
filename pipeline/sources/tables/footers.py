"""Opening a Parquet file, and what its footer says."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import DataError
from pipeline.formats.protowire import read_varint
from pipeline.sources.reading.streams import DataFile
from pipeline.sources.tables.arrow_files import decoding, open_seekable
from pipeline.sources.tables.fields import MAX_COLUMNS
from pipeline.sources.tables.joining import FileSchema, too_many_columns

_BUFFER_BYTES = 1 << 18
_KEPT_FOOTERS = 32
# With more columns, a piece is so small a part of each page that decoding the page anew costs too much.
_PAGED_COLUMNS = 64
# In Thrift's compact encoding: the first field is an integer, and the second a long list of structs.
_VERSION, _SCHEMA = 0x15, b"\x19\xfc"


class ParquetFile(NamedTuple):
    """An open file. `source` is its bytes, `reader` is Arrow's, and `leaves` are its stored columns."""

    source: Any
    reader: Any
    footer: Any
    schema: Any
    leaves: list[Any]

    def reopen(self, source: Any = None, **options: Any) -> Any:
        """Another reader of the file, or of a stand-in for it, with other options."""
        return _reader(source or self.source, metadata=self.footer, **options)

    def stops(self) -> list[int]:
        """The row at which each row group ends."""
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        return list(itertools.accumulate(group.num_rows for group in groups))

    def places(self, names: Iterable[str]) -> dict[int, str]:
        """The number of each stored column that is one of `names` or is nested in one, with that name."""
        wanted, places = set(names), {}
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
        # Arrow ends the process if it is asked for the statistics of such an entry.
        if not whole or any(
            chunk.physical_type != self.leaves[i].physical_type for i, chunk in chunks.items()
        ):
            raise DataError("the file's footer is damaged: a row group does not match the schema")
        return chunks

    def flat(self, names: list[str]) -> dict[str, int]:
        """Each column's place in a row group, if all of them can be read by pages; else nothing.

        A page of lists does not say how many rows it holds, and a remote page's header would cost a request.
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
        """In files joined end to end, the last one's footer would be used on the first one's pages."""
        groups, end = self.footer.num_row_groups, 0
        for chunk in self.chunks(groups - 1, range(len(self.leaves))[-1:]).values() if groups else ():
            end = (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size
        # Only indexes and filters lie between the pages and the footer.
        gap = self.source.seek(0, 2) - 8 - self.footer.serialized_size - end
        if gap > 0 and end > 0:
            self.source.seek(end)
            if b"PAR1PAR1\x15" in self.source.read(min(gap, _BUFFER_BYTES)):
                raise DataError("these are several Parquet files joined end to end; give the separate files")

    def header(self, name: str, wanted: Callable[[str], bool]) -> FileSchema:
        """Only the columns that are `wanted` are looked at for missing cells."""
        places = self.places(filter(wanted, self.schema.names))
        # In a list, the count of nulls takes in the lists that are empty.
        optional = [i for i in places if self.leaves[i].max_definition_level]
        nulls = {i: 0 for i in optional if not self.leaves[i].max_repetition_level}
        for group in range(self.footer.num_row_groups):
            for i, chunk in self.chunks(group, nulls).items():
                if chunk.is_stats_set:
                    nulls[i] += chunk.statistics.null_count or 0
        self._refuse_joined()
        rows, paths = (
            self.footer.num_rows,
            {self.leaves[i].path: count for i, count in nulls.items() if count},
        )
        empty = [name for name in self.schema.names if paths.get(name, 0) == rows]
        return FileSchema(
            name, self.schema, paths.keys(), dict.fromkeys(empty), set(self.int96(places)), rows > 0
        )


@contextlib.contextmanager
def open_parquet(file: DataFile, footers: dict[str, Any]) -> Iterator[ParquetFile]:
    """`footers` keeps those of a few files, by path."""
    with contextlib.ExitStack() as cleanup:
        with decoding("this is not a whole Parquet file: "):
            source = cleanup.enter_context(open_seekable(file))
            footer = footers.get(file.path)
            reader = _first_reader(source, file) if footer is None else _reader(source, metadata=footer)
            footer, schema = reader.metadata, reader.schema_arrow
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
    """Counts the columns at the start of the footer, since parsing all of it takes kilobytes for each."""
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
