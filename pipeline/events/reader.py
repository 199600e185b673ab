"""Finds and reads event logs, finished or still growing, at a path or an fsspec URL."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import math
import os
import posixpath
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, get_args

from pipeline.errors import DataError, did_you_mean
from pipeline.events import decode
from pipeline.events.decode import Event, Kind
from pipeline.events.errors import EventLogError
from pipeline.formats.framing import FramingError, Readable, RecordReader
from pipeline.formats.protowire import WireError

_KINDS: tuple[str, ...] = get_args(Kind)
_BLOCK_SIZE = 4 << 20
_FIRST_BLOCK_SIZE = 4096


@dataclass
class _FilePosition:
    offset: int = 0
    index: int = 0
    unreadable: bool = False


class EventReader:
    """Reads the log at a path or fsspec URL: one file, or a folder with event files at any depth.

    Each event is given once, in the order written, run by run. Steps that a resume has replaced are left out.
    `tags` are names or shell patterns. `kinds` defaults to all but "graph" and "mark"; "all" includes those.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        tags: str | Iterable[str] | None = None,
        kinds: str | Iterable[str] | None = None,
    ) -> None:
        self._location = Location(path)
        self._tags = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
        self._kinds = _chosen_kinds(kinds)
        self._cursors: defaultdict[str, _FilePosition] = defaultdict(_FilePosition)
        self._plugins: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._ready: deque[Event] = deque()
        self._cut: dict[str, str] = {}
        self._damage: list[DataError] = []

    @property
    def cut(self) -> list[str]:
        """A line for each file that ended in mid-record: it is being written, or its writer was killed."""
        return list(self._cut.values())

    def read(self) -> Iterator[Event]:
        """The events not yet given. Finding no event file at all is an `EventLogError`.

        Corruption raises `DataError` after every event that could still be read; further damage is in its
        `others`. A cut tail is no error: a later call gives that record once it is whole.
        """
        files = self._location.listing()
        if not files:
            raise self._location.missing()
        yield from self._read(files)

    def follow(self, *, every: float = 0.5, stop: threading.Event | None = None) -> Iterator[Event]:
        """Like `read`, but waits for new events and files, looking `every` so many seconds.

        It ends once `stop` is set and all that was written before then has been given. A resume cannot take
        back events already given: those that it replaces are at or past the step of its "start" mark.
        """
        stop = stop or threading.Event()
        while True:
            last = stop.is_set()
            yield from self._read(self._location.listing())
            if last:
                return
            stop.wait(every)

    def _read(self, files: list[LogFile]) -> Iterator[Event]:
        while self._ready:
            yield self._ready.popleft()
        for _, group in itertools.groupby(files, key=lambda file: file.run):
            grown = [file for file in group if self._has_more(file)]
            # Finding the restarts in a pass of their own keeps memory flat, however long the log.
            starts = deque(
                (number, offset, step)
                for number, file in enumerate(grown)
                for offset, step in self._starts(file)
            )
            replaced_from = min((start[2] for start in starts), default=math.inf)
            for number, file in enumerate(grown):
                for offset, events in self._records(file):
                    while starts and starts[0][:2] <= (number, offset):
                        starts.popleft()
                        replaced_from = min((start[2] for start in starts), default=math.inf)
                    self._ready += [e for e in events if e.step < replaced_from and self._wanted(e)]
                    while self._ready:
                        yield self._ready.popleft()
        if self._damage:
            first, *others = self._damage
            self._damage = []
            first.others.extend(others)
            raise first

    def _has_more(self, file: LogFile) -> bool:
        cursor = self._cursors[file.path]
        if not cursor.unreadable and file.size is not None and file.size < cursor.offset:
            cursor.unreadable = True
            problem = f"it shrank to {file.size:,} bytes after {cursor.offset:,} had been read"
            self._damage.append(DataError(problem, key=file.path))
        return not cursor.unreadable and file.size != cursor.offset

    def _starts(self, file: LogFile) -> Iterator[tuple[int, int]]:
        """The end offset and step of each start mark ahead. Faults are left for `_records` to report."""
        offset = self._cursors[file.path].offset
        with self._location.open(file, offset, _BLOCK_SIZE) as stream:
            records = RecordReader(stream, offset=offset)
            for record in _past_damage(records):
                if isinstance(record, bytes):
                    try:
                        step = decode.start_step(record)
                    except WireError:
                        continue
                    if step is not None:
                        yield records.offset, step

    def _records(self, file: LogFile) -> Iterator[tuple[int, list[Event]]]:
        """The end offset and the events of each record ahead, moving the file's cursor past it."""
        cursor = self._cursors[file.path]
        self._cut.pop(file.path, None)
        with self._location.open(file, cursor.offset, _BLOCK_SIZE) as stream:
            records = RecordReader(stream, offset=cursor.offset, index=cursor.index)
            for record in _past_damage(records):
                events = []
                if isinstance(record, bytes):
                    try:
                        events = decode.events(record, file.run, self._plugins[file.run])
                    except WireError as error:
                        problem = f"record {cursor.index} at byte {cursor.offset} is not an event: {error}"
                        self._damage.append(DataError(problem, key=file.path))
                elif record.cut:
                    self._cut[file.path] = f"{file.path}: {record}"
                else:
                    cursor.unreadable = record.problem != "bad body"
                    self._damage.append(DataError(record.message, key=file.path))
                cursor.offset, cursor.index = records.offset, records.index
                yield cursor.offset, events

    def _wanted(self, event: Event) -> bool:
        return event.kind in self._kinds and (
            self._tags is None
            or any(event.tag == tag or fnmatch.fnmatchcase(event.tag, tag) for tag in self._tags)
        )


def read_events(
    path: str | os.PathLike[str],
    *,
    tags: str | Iterable[str] | None = None,
    kinds: str | Iterable[str] | None = None,
) -> Iterator[Event]:
    """One `Event` for each value in a TensorBoard log, whoever wrote it: a single `EventReader.read`."""
    return EventReader(path, tags=tags, kinds=kinds).read()


def first_event_time(path: str | os.PathLike[str]) -> float | None:
    """When the log began, in seconds since 1970, or None before its first whole record.

    Only the start of each run's first file is read.
    """
    location = Location(path)
    files = location.listing()
    if not files:
        raise location.missing()
    times: dict[str, float] = {}
    for file in files:
        if file.run in times:
            continue
        with location.open(file, 0, _FIRST_BLOCK_SIZE) as stream, contextlib.suppress(StopIteration):
            try:
                times[file.run] = decode.wall_time(
                    next(iter(RecordReader(stream, block_size=_FIRST_BLOCK_SIZE)))
                )
            except DataError as error:
                if not (isinstance(error, FramingError) and error.cut):
                    raise DataError(error.message, key=file.path) from None
    return min(times.values(), default=None)


def _past_damage(records: RecordReader) -> Iterator[bytes | FramingError]:
    """Payloads and faults, going on for as long as the next record can be found."""
    while True:
        try:
            yield from records
            return
        except FramingError as fault:
            yield fault
            if fault.problem != "bad body":
                return


def _chosen_kinds(kinds: str | Iterable[str] | None) -> set[str]:
    if kinds is None:
        return set(_KINDS) - {"graph", "mark"}
    chosen = {kinds} if isinstance(kinds, str) else set(kinds)
    if unknown := chosen - {*_KINDS, "all"}:
        raise ValueError(f'unknown kind of event "{min(unknown)}"; {did_you_mean(min(unknown), _KINDS)}')
    return set(_KINDS) if "all" in chosen else chosen


class LogFile(NamedTuple):
    run: str
    path: str
    size: int | None


class Location:
    """One event file, or a folder with event files at any depth."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import fsspec

        self.name = os.fspath(path)
        if "://" not in self.name:
            self._files, self._root = fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(path))
            return
        try:
            self._files, self._root = fsspec.url_to_fs(self.name)
        except (ImportError, ValueError) as error:
            raise EventLogError(f"cannot read {self.name}: {error}") from error

    def listing(self) -> list[LogFile]:
        """The files as they are now, by run and then in the order in which they were written."""
        files, root = self._files, self._root.rstrip("/") or "/"
        try:
            files.invalidate_cache()
            # A web server calls a folder's index page a file, so the name decides where it can.
            if ("tfevents" in posixpath.basename(root) or not files.isdir(root)) and files.isfile(root):
                return [LogFile(".", root, None)]
            found = files.find(root, detail=True)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise EventLogError(f"cannot list {self.name}: {error}") from error
        return sorted(
            LogFile(
                posixpath.dirname(path).removeprefix(root).strip("/") or ".",
                path,
                None if details.get("islink") else details.get("size"),
            )
            for path, details in found.items()
            if "tfevents" in posixpath.basename(path)
        )

    def missing(self) -> EventLogError:
        if self._files.exists(self._root):
            return EventLogError(f'{self.name} holds no event files (files with "tfevents" in their names)')
        return EventLogError(f"{self.name} does not exist")

    @contextmanager
    def open(self, file: LogFile, offset: int, block_size: int) -> Iterator[Readable]:
        try:
            with self._files.open(file.path, "rb", block_size=block_size) as stream:
                if offset:
                    stream.seek(offset)
                yield stream
        # fsspec raises ValueError for a web server that cannot send part of a file.
        except (OSError, ValueError) as error:
            raise EventLogError(f"cannot read {file.path}: {error}") from error
