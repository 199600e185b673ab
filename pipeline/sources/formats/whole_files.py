"""The `files` source gives each whole file as one item."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import os
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

import numpy as np

from pipeline.data import columns, exact
from pipeline.data.chunk import Block
from pipeline.data.columns import Data
from pipeline.data.keys import Index, Key, Keys, as_array, pick
from pipeline.data.unread import ClusterWorkers, Delegable, Loader, Unread, Unreadable
from pipeline.definition.context import Context
from pipeline.definition.growth import SurveyingReader
from pipeline.definition.nodes import Reader
from pipeline.definition.options import Role, Size
from pipeline.errors import DataError, StageError
from pipeline.registry import register
from pipeline.sources.file_source import PathSource
from pipeline.sources.filesystem.data_file import DataFile, part_numbers
from pipeline.sources.filesystem.file_set import UnopenedFileSet
from pipeline.sources.filesystem.requests import REQUESTS, ahead
from pipeline.sources.filesystem.versions import FileChanged
from pipeline.sources.indexed import BLOCK_BYTES, IndexedReader
from pipeline.sources.reading.remote_read import require_folder, visible

MAX_FILE = 2 << 30
_FETCH_SECONDS = 0.02

Fields = Mapping[str, np.ndarray[Any, Any]]


@register
class Files(PathSource, kind="files"):
    """Read whole files, giving `{"path": ..., "data": bytes}` for each, with its bytes as they are stored.

    A folder gives files of every suffix. `shuffle` permutes all of them, however many there are.

    Args:
        data: With false, give only `{"path": ...}`, and never open the files. This suits large videos, which
            a later stage reads in parts.
        requests: How many remote files are fetched at once. They still come out in order.

    Example:
        Pipeline(sources.files("photos/*.jpg"), shuffle=True).decode_image("data", size=224)
    """

    _: KW_ONLY
    data: bool = True
    requests: Annotated[Size, Role.TUNING] = REQUESTS

    def open(self, context: Context) -> Reader:
        return self.reader(context, self.find(context), {})

    @property
    def opens_files(self) -> bool:
        return self.data

    def split_state(self, state: Any) -> tuple[int, Any]:
        return state, None

    def describe(self, files: Sequence[DataFile], context: Context) -> dict[str, Any]:
        facts = super().describe(files, context)
        if not self.data and "#files" in facts:
            facts["#files"] = UnopenedFileSet(files, context, facts["#files"].ordered)
        return facts

    def findings(self) -> Any:
        """For a subclass: what its reader's `findings` returns."""
        return None

    def reader(self, context: Context, files: Sequence[DataFile], fields: Fields) -> Reader:
        """For a subclass: a reader whose items have more fields than path and data.

        Args:
            context: The source's view of the run.
            files: The files to read.
            fields: For each further field, an array with the value of each file.
        """
        if files[0].pipe:
            files[0].pipe.close()
            raise self.refuse(
                f"{files[0].name} is a stream, not a file; read it with text, csv or jsonl", "path"
            )
        if not self.data:
            return _PathsReader(self, context, files, fields)
        if any(file.filesystem for file in files):
            return _RemoteFilesReader(self, context, files, fields)
        return _FilesReader(self, context, files, fields)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class _FileKeys(Keys):
    """The keys of the files at `index`, each of which is one record.

    `names` and `parts` have their names and their numbers in keys, by index.
    """

    source: str
    epoch: int
    names: Sequence[str] | Mapping[int, str]
    parts: Sequence[int] | Mapping[int, int]
    index: Index

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Key:
        number = int(self.index[i])
        return Key(self.source, 0, self.epoch, self.names[number], self.parts[number])

    def take(self, index: Index) -> Keys:
        return _FileKeys(self.source, self.epoch, self.names, self.parts, pick(self.index, index))

    def compact(self) -> Keys:
        index = as_array(self.index).copy()
        names = {i: self.names[i] for i in index.tolist()}
        parts = self.parts if isinstance(self.parts, range) else {i: self.parts[i] for i in names}
        return _FileKeys(self.source, self.epoch, names, parts, index)


def _read(file: DataFile, fields: Fields, number: int) -> dict[str, Any]:
    if (file.size or 0) > MAX_FILE:
        raise DataError(
            f"the file has {file.size:,} bytes, over the limit of {MAX_FILE >> 30} GB; try data=False"
        )
    item = {"path": file.name, "data": file.read_stored()}
    for name, values in fields.items():
        (item[name],) = exact.cells(values[number : number + 1])
    return item


class _UnreadFiles(Unread):
    """Files that a worker will read, and the values of their further `fields`."""

    __slots__ = ("fields", "files")

    def __init__(self, files: list[DataFile], fields: Fields) -> None:
        super().__init__(None, len(files))
        self.files, self.fields = files, fields

    def __reduce__(self) -> Any:
        # Tuples pickle ten times as fast as objects, and this is most of the driver's work for a record.
        return _unpickled, (list(map(_file_values, self.files)), self.fields)

    @property
    def nbytes(self) -> int:
        return sum([file.size or 1 for file in self.files])

    def take(self, index: Index) -> _UnreadFiles:
        fields = {name: pick(values, index) for name, values in self.fields.items()}
        return _UnreadFiles(columns.rows_of(columns.take(self.files, index)), fields)  # type: ignore[arg-type]


_file_values = operator.attrgetter(*[field.name for field in dataclasses.fields(DataFile)])


def _unpickled(files: list[tuple[Any, ...]], fields: Fields) -> _UnreadFiles:
    return _UnreadFiles(list(itertools.starmap(DataFile, files)), fields)


def _load(unread: _UnreadFiles) -> list[Any]:
    items: list[Any] = []
    for number, file in enumerate(unread.files):
        try:
            items.append(_read(file, unread.fields, number))
        except (StageError, MemoryError) as error:
            items.append(Unreadable(error))
    return items


def _load_on_cluster(unread: _UnreadFiles) -> list[Any]:
    items = _load(unread)
    for file, item in zip(unread.files, items, strict=True):
        if type(item) is Unreadable and isinstance(item.error, FileChanged):
            require_folder(file)
    return items


class _FilesReader(IndexedReader, SurveyingReader, Delegable):
    def __init__(self, source: Files, context: Context, files: Sequence[DataFile], fields: Fields) -> None:
        super().__init__(context, len(files))
        self._source = source
        self._files, self._fields = files, fields
        self._names = context.shared("names", lambda: [file.name for file in files])
        self._parts = part_numbers(files)
        self._delegated = False

    def delegate(self, workers: ClusterWorkers) -> Loader | None:
        self._delegated = visible(self._files[0], workers)
        return _load_on_cluster if self._delegated else None

    def delegate_locally(self) -> Loader | None:
        # Only this reader can tell that no file is readable, and so that endless epochs would give nothing.
        if not self._delegated and os.access(self._files[0].path, os.R_OK):
            self._delegated, self.block_scale = True, 16
        return _load if self._delegated else None

    def identity(self) -> dict[str, Any]:
        return self._source.describe(self._files, self.context)

    def findings(self) -> Any:
        return self._source.findings()

    def _keys(self, index: Index, epoch: int) -> Keys:
        return _FileKeys(self.context.name, epoch, self._names, self._parts, index)

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        keys = self._keys(index, epoch)
        numbers = as_array(index)
        if self._delegated:
            fields = {name: values[numbers] for name, values in self._fields.items()}
            return _UnreadFiles(list(map(self._files.__getitem__, numbers.tolist())), fields), keys
        items: list[Any] = []
        room = BLOCK_BYTES // self.context.local_lanes
        deadline = time.perf_counter() + _FETCH_SECONDS
        self.context.working_on(lambda: keys[min(len(items), len(keys) - 1)])
        for number in numbers.tolist():
            try:
                items.append(self._item(number))
            except StageError as error:
                if items:
                    break
                error.key = keys[0]
                if not isinstance(error, DataError):
                    raise
                self.context.reject(error)
                break
            room -= len(items[-1]["data"])
            if room <= 0 or time.perf_counter() > deadline:
                break
        self.context.working_on(None)
        return items, keys.take(range(len(items)))

    def _item(self, number: int) -> dict[str, Any]:
        return _read(self._files[number], self._fields, number)


class _PathsReader(_FilesReader):
    """Gives the files' paths, so there is no reading to leave to workers."""

    def delegate(self, workers: ClusterWorkers) -> None:
        return None

    def delegate_locally(self) -> None:
        return None

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        numbers = as_array(index)
        tree = {"path": exact.objects([self._names[number] for number in numbers.tolist()])}
        tree |= {name: values[numbers] for name, values in self._fields.items()}
        return columns.Columns(tree, len(numbers)), self._keys(index, epoch)


class _RemoteFilesReader(_FilesReader):
    """Fetches the upcoming files in several threads."""

    def delegate_locally(self) -> None:
        return None

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        numbers = self.upcoming(epoch, state or 0)
        self._failed = dict[int, StageError]()
        requests = -(-self._source.requests // self.context.local_lanes)
        self._fetched = ahead(self.context, super()._item, numbers, requests, self._size)
        with contextlib.closing(self._fetched):
            yield from super().read(epoch, state)

    def _size(self, number: int) -> int:
        size = self._files[number].size
        return BLOCK_BYTES if size is None else size

    def _item(self, number: int) -> dict[str, Any]:
        # A fetch stops before a bad file, and the next one asks for it again.
        if number not in self._failed:
            try:
                return next(self._fetched).result()
            except StageError as error:
                self._failed[number] = error
        raise self._failed[number]
