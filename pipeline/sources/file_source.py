"""This module holds the base classes of file sources, and the reader that chooses how to read the files.

`formats/__init__.py` shows how to add a file format.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import re
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, Literal

from pipeline.data.chunk import Block
from pipeline.data.dealing import rotated
from pipeline.data.schema import Schema
from pipeline.data.unread import ClusterWorkers, Delegable, Loader
from pipeline.definition.context import Context
from pipeline.definition.growth import GrowingSource, StartingPoint, SurveyingReader
from pipeline.definition.nodes import Reader
from pipeline.definition.options import Count, Paths, Role, Size
from pipeline.errors import CheckpointError, DataError
from pipeline.registry import kinds
from pipeline.sources.filesystem import braces
from pipeline.sources.filesystem.data_file import DataFile, without_secrets
from pipeline.sources.filesystem.file_set import describe_files
from pipeline.sources.filesystem.listing import BadLocation, NoFiles, SeveralSplits
from pipeline.sources.filesystem.locations import FileFinder
from pipeline.sources.filesystem.names import is_bookkeeping, suffix_of, unpacked_name
from pipeline.sources.filesystem.requests import Retries, each
from pipeline.sources.reading.decoding import report, to_report
from pipeline.sources.reading.format import Cursor, Format, NeedsOption, Piece
from pipeline.sources.reading.parts import Part, assign_shards, split, whole
from pipeline.sources.reading.pool import PoolReader, RecordPool
from pipeline.sources.reading.remote_read import RecordLoader, RemoteScan, visible
from pipeline.sources.reading.shared import SharedReading
from pipeline.sources.reading.streaming import STRIPES, StreamedRead
from runners import size_of

# The size of a piece when reading in order, and of the piece that a stripe adds to a shuffled window.
PIECE_BYTES = 1 << 20
STRIPE_BYTES = 4 << 20
# Up to this size, every shard reads all the data, so that the shards differ by one record at most.
SMALL_BYTES = 16 << 20
# Remote or compressed data of up to this size may be read an extra time, to find where it can be split.
SCAN_BYTES = 1 << 30
_LEAST_LANE_BYTES = 192 << 10
_COUNTED_FILES = 64
_COUNTED_BYTES = 4 << 20

_FREE_SECONDS = 0.001
logger = logging.getLogger("pipeline")


class PathSource(GrowingSource):
    """A source whose first option says where its files are.

    Args:
        path: A file, a folder, a glob, a URL that fsspec can open, or a list of these. Braces such as
            `{000..127}` and `{train,val}` are expanded. A folder gives the files below it that have the
            format's suffix. `"-"` is standard input, for the formats that can be read from a pipe.
        storage_options: Options for the fsspec file system of a URL, such as `{"anon": True}`.
        retries: How many more times a request is tried after a temporary failure.
        sort: The order of the files in a folder or glob, which is by name unless this is set. `"number"` puts
            `2.png` before `10.png`. `"name"` confirms the default where `zip` would doubt it.
        incremental: When the run is started again in the same run folder, read only the files that are new,
            and let the sinks add parts. A file that has changed since it was read is an error.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """The suffixes, in lower case and without a compression's, of the files that are read from a folder."""

    path: Paths
    _: KW_ONLY
    storage_options: Annotated[Mapping[str, Any] | None, Role.TUNING] = None
    retries: Annotated[Count, Role.TUNING] = 5
    sort: Literal["name", "number"] | None = None
    listed: Sequence[DataFile] | None = dataclasses.field(default=None, metadata={"option": False})
    """Set by `open_files`: the files to read in place of those at `path`."""
    earlier_findings: Any = dataclasses.field(default=None, metadata={"option": False})
    """Set by `open_files`: the `findings` of a reader of earlier files."""

    def __repr__(self) -> str:
        # The storage options, like a URL's query, may hold credentials.
        hidden = f"{self.storage_options!r:.80}" if self.storage_options else "\0"
        return without_secrets(super().__repr__().replace(hidden, "..."))

    @property
    def unpacks(self) -> bool:
        """Whether a compressed copy of a file gives the same records."""
        return False

    @property
    def opens_files(self) -> bool:
        return True

    def open_growing(self, context: Context, resumed: StartingPoint | None) -> Reader:
        from pipeline.sources.incremental.reader import IncrementalReader

        return IncrementalReader(self, context, resumed)

    def open_files(self, files: Sequence[DataFile], findings: Any, context: Context) -> Reader:
        """A reader of only these `files`, which agrees with the `findings` of an earlier one."""
        return dataclasses.replace(self, listed=files, earlier_findings=findings).open(context)

    def split_state(self, state: Any) -> tuple[int, Any] | None:
        """How many files a reading in order has passed at `state`, and the state of a reader of the rest.

        The second is `None` if the next file has not been begun. Returns `None` if there is no telling.
        """
        return None

    def count_from_start(self, state: Any) -> tuple[int, Any] | None:
        """How many rows of its first file `state` has passed, and a state that finds its place by that count.

        That state stays valid when the file's bytes move. Returns `None` if there is no telling.
        """
        return None

    def find_parts(self, context: Context, may_be_empty: bool = False) -> list[list[DataFile]]:
        """As `find`, but each file that has records comes in a list, with its index if it has one."""
        return self._grouped(self.find(context, may_be_empty))

    def _grouped(self, files: Sequence[DataFile]) -> list[list[DataFile]]:
        return [[file] for file in files]

    def find(self, context: Context, may_be_empty: bool = False) -> list[DataFile]:
        """List the files. Raises `DefinitionError` if a location has none, unless it `may_be_empty`."""
        if self.listed is not None:
            return list(self.listed)
        find = self._files_left if may_be_empty else self._files_at
        retries = Retries(self.retries, lambda: context.coordinator.cancelled)
        finder = FileFinder(
            self.suffixes, self.storage_options or {}, retries, self.sort == "number", context
        )
        try:
            return context.shared("files", lambda: find(finder, self.locations()))
        except SeveralSplits as error:
            raise self.refuse(f"{error}; {self._advice_on_splits(error.all_as_one)}", "path") from None
        except BadLocation as error:
            raise self.refuse(str(error), "path") from None

    def _files_at(self, finder: FileFinder, locations: list[str]) -> list[DataFile]:
        return finder.find(locations)

    def _files_left(self, finder: FileFinder, locations: list[str]) -> list[DataFile]:
        """As `_files_at`, for locations whose files may all have been removed."""
        with contextlib.suppress(NoFiles):
            return self._files_at(finder, locations)
        files = []
        for location in (name for given in locations for name in braces.expand(given)):
            try:
                files += self._files_at(finder, [location])
            except NoFiles as error:
                # A folder that is missing is more likely a mistake, or a disk that is not mounted.
                folder = os.path.expanduser(re.sub(r"[^/]*[*?[].*", "", location)) or "."
                if locations == [location] and "://" not in location and not os.path.isdir(folder):
                    raise
                logger.warning("%s: nothing is new, since %s", finder.context.name, error)
        return files

    def _advice_on_splits(self, all_as_one: str) -> str:
        return f'give the folder or a glob of the one to read, or to read them all as one, "{all_as_one}"'

    def describe(self, files: Sequence[DataFile], context: Context) -> dict[str, Any]:
        """The facts about `files` that a resume compares, for `Reader.identity`."""
        ordered = self.sort is not None or len(self.locations()) == len(files)
        return describe_files(files, context, ordered)

    def locations(self) -> list[str]:
        return list(map(str, [self.path] if isinstance(self.path, str | os.PathLike) else self.path))


class FileSource(PathSource):
    """A source that reads records from files. A subclass sets `suffixes` and implements `format`.

    Args:
        shuffle_bytes: The most memory that a full shuffle may take. Data that fits is loaded once and
            permuted in each epoch. Larger data is streamed, and mixed in windows that draw from all over it.
    """

    _: KW_ONLY
    shuffle_bytes: Size = 1 << 30

    @property
    def unpacks(self) -> bool:
        return True

    def split_state(self, state: Any) -> tuple[int, Any] | None:
        done, cursor, before, passed = state
        return done, [0, cursor, before, passed] if any(cursor) or passed else None

    def count_from_start(self, state: Any) -> tuple[int, Any] | None:
        _, cursor, _, passed = state
        rows = Cursor(*cursor).row + passed
        # `passed` leaves out the bad records, which may have been mended since.
        return None if self.max_errors else (rows, [0, list(Cursor()), 0, rows])

    def format(self, files: Sequence[DataFile], context: Context) -> Format:
        """The `Format` that reads `files`. It may look into them, and refuse options that do not fit."""
        raise NotImplementedError

    def checked_format(self, files: Sequence[DataFile], context: Context) -> Format:
        """As `format`, with a `NeedsOption` turned into a `DefinitionError` that points to the option."""
        try:
            return context.shared("format", lambda: self.format(files, context))
        except NeedsOption as error:
            raise self.refuse(error.message, error.option) from None

    def reader(self, files: Sequence[DataFile], context: Context) -> Reader:
        """The reader of `files`. A format with a better way to shuffle, as NumPy has, returns its own."""
        return FileReader(self, files, context)

    def open(self, context: Context) -> Reader:
        files = self.find(context)
        with contextlib.ExitStack() as cleanup:
            if files[0].pipe:
                cleanup.callback(files[0].pipe.close)
            reader = self.reader(files, context)
            cleanup.pop_all()
        return reader


def source_for(path: str) -> FileSource | None:
    """The source that reads a file, glob or local folder, going by its suffix; `None` if there is none."""
    readers = [kind for kind in kinds("source", plugins=True).values() if issubclass(kind, FileSource)]
    by_suffix = {suffix: kind for kind in readers for suffix in kind.suffixes}
    # In a folder, such files are more often notes about the data than data.
    if os.path.isdir(path):
        del by_suffix[".json"]
    else:
        by_suffix[".log"] = by_suffix[".txt"]
    inside = (name for _, _, names in os.walk(path) for name in sorted(names) if not is_bookkeeping(name))
    for name in inside if os.path.isdir(path) else [without_secrets(path)]:
        if kind := by_suffix.get(suffix_of(unpacked_name(name))) or by_suffix.get(suffix_of(name)):
            return kind(path)
    return None


class FileReader(SurveyingReader, Delegable):
    """Reads a `FileSource` in a full shuffle, in a streamed shuffle, in order, or on a cluster's workers.

    Only the data and the options decide between them, never free memory, so all shards and resumed runs
    agree.
    """

    def __init__(self, source: FileSource, files: Sequence[DataFile], context: Context) -> None:
        self.live = files[0].pipe is not None
        self._source = source
        self._files = files
        self._context = context
        self._bytes = sum([file.size or 0 for file in files])
        self._size = min(
            STRIPE_BYTES if context.shuffle else PIECE_BYTES, 1 + source.shuffle_bytes // STRIPES
        )
        self._loaded: PoolReader | None = None
        self._watch = context.shared("watch", lambda: ChangeWatcher(files, context))
        self._workers: ClusterWorkers | None = None
        self._may_fit = context.shuffle and not self.live
        # A pipe may stay silent for long, and opening a run must not wait for it.
        self._found = None if self.live else source.checked_format(files, context)
        if self._found is not None and not context.shuffle:
            self._size = max(self._size, min(self._found.piece_bytes, source.shuffle_bytes // STRIPES))

    @functools.cached_property
    def _format(self) -> Format:
        return self._found or self._source.checked_format(self._files, self._context)

    def identity(self) -> Mapping[str, Any]:
        return {
            **self._source.describe(self._files, self._context),
            **({} if self.live else self._format.identity()),
        }

    def findings(self) -> Any:
        return self._format.findings()

    def schema(self) -> Schema:
        return Schema() if self.live else self._format.schema(self._files)

    def length(self) -> int | None:
        files = self._files
        count = self._context.shard[1]
        if self.live or self._source.max_errors or len(files) > _COUNTED_FILES:
            return None
        quick = self._bytes <= _COUNTED_BYTES and not any(file.filesystem for file in files)
        if not (self._format.indexed or quick) or (count > 1 and self._bytes > SMALL_BYTES):
            return None
        try:
            records = self._context.shared("records", self._count_records)
        except DataError:
            return None
        return self._context.deal(0).length(records)

    def _count_records(self) -> int:
        ends = (self._format.boundaries(file, PIECE_BYTES) for file in self._files)
        return sum(max((at.row for at in cursors), default=0) for cursors in ends)

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        if self._may_fit and not isinstance(state, list):
            self._loaded = self._load(epoch)
            self._may_fit = False
        if isinstance(state, int) and self._loaded is None:
            raise CheckpointError(
                "the position is in a full shuffle, but the data no longer fits shuffle_bytes"
            )
        if self._loaded is not None:
            yield from self._loaded.read(epoch, state)
            self._watch.check()
        elif self._context.shuffle:
            self._may_fit = False
            yield from self._streaming(epoch).shuffled(epoch, state)
        elif self._workers is not None:
            yield from self._delegated(self._workers, epoch, state)
        else:
            yield from self._streaming(epoch).in_order(epoch, state)

    def delegate(self, workers: ClusterWorkers) -> Loader | None:
        if self.live or self._context.shuffle or not visible(self._files[0], workers, self._format):
            return None
        self._workers = workers
        return RecordLoader(self._format, self._size)

    def _delegated(self, workers: ClusterWorkers, epoch: int, state: Any) -> Generator[Block]:
        first, cursor, *_ = state or (0, None)
        streaming = self._streaming(epoch)
        parts = list(streaming.parts[first:])
        if cursor:
            parts[0] = parts[0]._replace(start=Cursor(*cursor))
        with contextlib.closing(RemoteScan(self._format, parts, workers, self._context)) as scanned:
            streaming = dataclasses.replace(
                streaming, format=scanned, size=self._size, shared=None, singly=False
            )
            yield from streaming.in_order(epoch, state)

    def close(self) -> None:
        self._loaded = None
        if self._files[0].pipe:
            self._files[0].pipe.close()

    def _load(self, epoch: int) -> PoolReader | None:
        """Load all records for a full shuffle, or return `None` if they take more than `shuffle_bytes`."""
        context = self._context
        pool, reports, loader = context.shared("pool", lambda: self._read_all(epoch))
        for part, piece in reports if loader is not context else ():
            report(context, part, piece, epoch, context.shard)
        return None if pool is None else PoolReader(context, self._format, pool)

    def _read_all(self, epoch: int) -> tuple[RecordPool | None, list[tuple[Part, Piece]], Context]:
        """Return the pool if the records fit, what there was to report, and the context that was told."""
        context = self._context
        room = self._source.shuffle_bytes
        reports: list[tuple[Part, Piece]] = []
        if self._format.least_memory(self._files) > room:
            return None, reports, context
        held = []
        for part in whole(self._files):
            with contextlib.closing(
                part.read(self._format, max(STRIPE_BYTES, self._format.piece_bytes))
            ) as pieces:
                for piece in pieces:
                    context.check()
                    room -= size_of(piece.data)
                    if room < 0:
                        return None, reports, context
                    report(context, part, piece, epoch, context.shard)
                    reports += to_report(part, piece)
                    held.append((part, piece))
        return RecordPool(held), reports, context

    def _streaming(self, epoch: int) -> StreamedRead:
        """The streamed read of this shard in one epoch.

        If the data is large and divides evenly, the shard reads only its own parts. Otherwise it reads all
        the parts, and keeps its share of the records.
        """
        context = self._context
        index, count = self._context.shard
        parts, assigned = self._parts
        mine = assigned and assigned[rotated(index, count, epoch) if context.lanes > 1 else index]
        # The lanes' parts meet in every batch, so lanes share out the stripes and the size of a window.
        lanes = context.lanes if assigned else 1
        if context.shuffle and len(mine or parts) * lanes < STRIPES // 4 and self._bytes > SCAN_BYTES:
            context.warn(
                f"shuffle can mix only records within {STRIPES * self._size >> 20} MB of each other, because "
                "these files are too large to load and can only be read from their start; if they are "
                "sorted, store them as more files, or uncompressed on a local disk"
            )
        if not mine:
            shared = None
            if count > 1 and context.local_lanes > 1:
                shared = context.shared("reading", lambda: SharedReading(context.local_lanes))
            return StreamedRead(context, self._format, parts, self._size, context.shard, shared=shared)
        stripes = max(2, STRIPES // lanes)
        # A Parquet reader that stayed open in each of many lanes would take more memory than their pieces.
        singly = context.local_lanes > 2 and self._format.indexed and self._files[0].filesystem is None
        if context.shuffle:
            divisor = lanes * stripes / STRIPES
        else:
            divisor = max(1, context.local_lanes / STRIPES) if singly else context.local_lanes
        size = max(min(self._size, _LEAST_LANE_BYTES), int(self._size / divisor))
        return StreamedRead(context, self._format, mine, size, (0, 1), stripes, singly=singly)

    @functools.cached_property
    def _parts(self) -> tuple[list[Part], list[list[Part]] | None]:
        count = self._context.shard[1]
        return self._context.shared(("parts", count), lambda: self._assign(count))

    def _assign(self, count: int) -> tuple[list[Part], list[list[Part]] | None]:
        """Return all the parts, and those of each of `count` shards if the shards can have their own."""
        parts = whole(self._files)
        by_parts = count > 1 and self._bytes > SMALL_BYTES
        if self._context.shuffle:
            parts = self._split(parts, STRIPES * (count if by_parts else 1))
        assigned = assign_shards(parts, count) if by_parts else None
        if by_parts and assigned is None and not self._context.shuffle:
            assigned = assign_shards(self._split(parts, STRIPES * count, seeking=True), count)
        return parts, assigned

    def _split(self, parts: list[Part], shares: int, seeking: bool = False) -> list[Part]:
        """Split the large files among `parts`, where that is cheap enough.

        A file is large if it is over half of one share, when the data is divided into `shares` equal ones.
        """
        result = []
        for part in parts:
            wanted = part.size * shares / max(self._bytes, 1)
            if wanted > 0.5 and part.file.size and self._affords(part.file, seeking):
                result += split(part, self._format, self._size, max(1, round(wanted)), self._context.check)
            else:
                result.append(part)
        return result

    def _affords(self, file: DataFile, seeking: bool) -> bool:
        """Whether `file` is worth cutting into parts. With `seeking`, only if it can seek."""
        try:
            seeks = self._format.seeks(file)
        except DataError:
            return False
        if seeks and (self._format.indexed or file.filesystem is None):
            return True
        return self._bytes <= SCAN_BYTES and not seeking


class ChangeWatcher:
    """Notices that files have changed after their records were loaded into memory.

    Epochs from memory can be very short, so checks are spaced out to take at most a twentieth of the time.
    """

    def __init__(self, files: Sequence[DataFile], context: Context) -> None:
        self._files = files
        self._context = context
        self._due = 0.0

    def check(self) -> None:
        """Raise `FileChanged` if a check is due and a file has changed."""
        if (began := time.monotonic()) >= self._due:
            remote = len(self._files) > 1 and self._files[0].filesystem is not None
            each(self._context, DataFile.verify, self._files, remote)
            self._due = began + 20 * (time.monotonic() - began - _FREE_SECONDS)
