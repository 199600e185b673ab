"""Gives the rejected records of one source: from the copies that were kept, by index, or from their files."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import hashlib
import operator
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.data import columns
from pipeline.data.chunk import Block
from pipeline.data.keys import NO_KEYS, Key, Keys, RowKeys, as_array, join_keys, record_digest
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.definition.nodes import Reader
from pipeline.errors import DataError, StageError
from pipeline.formats.msgpack_records import unpack_record
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.rerun.lists import Rejection


def key_of(rejection: Rejection, epoch: int, context: Context) -> Key:
    """The record's key in this run. It keeps its file and row, and differs from those of other sources."""
    part = rejection.part or 0
    if rejection.kept or "/" in rejection.source:
        origin = rejection.kept["id"] if rejection.kept else f"{rejection.source} {part}"
        part = int.from_bytes(hashlib.blake2b(origin.encode(), digest_size=7).digest())
    return Key(context.name, rejection.row, epoch, rejection.file, part, line=rejection.line)


def _as_keys(key: Key) -> Keys:
    lines = None if key.line is None else range(key.line, key.line + 1)
    return RowKeys(key.source, range(key.row, key.row + 1), key.epoch, key.file, key.part, lines)


class RereadContext:
    """The context of the earlier run's source, which is read once more, whole and in order.

    Its bad records go to `on_fault`, since only some of them are asked for.
    """

    shuffle = False
    shard = (0, 1)
    lanes = local_lanes = epochs = 1
    batch_rows = None

    def __init__(self, context: Context, order_version: int) -> None:
        self._context = context
        self.order_version = order_version
        self.on_fault: Callable[[StageError], None] = context.set_aside

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def shared(self, name: object, make: Callable[[], Any]) -> Any:
        return make()

    def reject(self, error: StageError) -> None:
        self.on_fault(error)

    def drop(self, keys: Keys, reason: str, *, held: bool = False) -> None:
        pass

    def as_context(self) -> Context:
        return cast(Context, self)


class OneByOne(Reader):
    """Gives what `fetch` returns for each of `rejections`: a list with the record, or an empty one."""

    def __init__(
        self, rejections: Sequence[Rejection], fetch: Callable[[Rejection, Key], list[Any]], context: Context
    ) -> None:
        self._rejections = rejections
        self._fetch = fetch
        self._context = context

    def length(self) -> int:
        return len(self._rejections)

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        for done in range(state or 0, len(self._rejections)):
            key = key_of(self._rejections[done], epoch, self._context)
            items = self._fetch(self._rejections[done], key)
            keys = _as_keys(key) if items else NO_KEYS
            yield Block(items, keys, functools.partial(operator.add, done + 1 - len(items)))


def unavailable(reasons: Sequence[tuple[Rejection, str]], context: Context) -> Reader:
    """A reader for which each of these records is a bad one."""
    by_id = {rejection.id: reason for rejection, reason in reasons}

    def refuse(rejection: Rejection, key: Key) -> list[Any]:
        message = f'what "{rejection.stage}" set aside here cannot be given: {by_id[rejection.id]}'
        context.reject(DataError(f"{message}; to go on without it, set max_errors", key=key))
        return []

    return OneByOne([rejection for rejection, _ in reasons], refuse, context)


def from_copies(rejections: Sequence[Rejection], context: Context) -> Reader:
    def decode(rejection: Rejection, key: Key) -> list[Any]:
        assert rejection.kept is not None
        if rejection.kept["record"] is None:
            context.set_aside(DataError("the source could not read it, so it was not kept", key=key))
            return []
        return [unpack_record(base64.b64decode(rejection.kept["record"]))]

    return OneByOne(rejections, decode, context)


def by_index(
    rejections: Sequence[Rejection], reader: IndexedReader, inner: RereadContext, context: Context
) -> Reader:
    def fetch(rejection: Rejection, key: Key) -> list[Any]:
        inner.on_fault = functools.partial(_set_aside_again, context, key)
        return columns.rows_of(reader.fetch(np.array([rejection.row]), 0)[0])

    found = OneByOne(rejections, fetch, context)
    found.batching = reader.batching
    return found


def _set_aside_again(context: Context, key: Key, error: StageError) -> None:
    error.key = key
    context.set_aside(error)


def with_parts(rejections: Sequence[Rejection], files: Sequence[DataFile]) -> list[Rejection]:
    """`rejections`, with their files' numbers. The first release stored those only in a line's digest."""
    known: dict[str | None, list[int]] = {}
    numbered = []
    for each in rejections:
        if each.part is None:
            if each.file not in known:
                name = os.path.basename(each.file or "")
                known[each.file] = sorted(range(len(files)), key=lambda i: not files[i].name.endswith(name))
            for part in known[each.file]:
                if record_digest((each.source, part, each.row, *each.child)) == each.id:
                    each = each._replace(part=part)
                    break
        numbered.append(each)
    return numbered


class _WantedRows(NamedTuple):
    """The rejections of one file by row, and the `stretches` of rows that were lost after a bad one."""

    rows: dict[int, Rejection]
    stretches: list[Rejection]

    def rejection_of(self, row: int) -> Rejection | None:
        spans = (each for each in self.stretches if each.row <= row < (each.until or 0))
        return self.rows.get(row) or next(spans, None)


class FromFiles(Reader):
    """Reads the files of `rejections` with `reader`, whose context is `inner`, and keeps only those rows."""

    def __init__(
        self, rejections: Sequence[Rejection], reader: Reader, inner: RereadContext, context: Context
    ) -> None:
        self._reader = reader
        self._inner = inner
        self._context = context
        self._wanted: dict[int | None, _WantedRows] = {}
        for each in rejections:
            wanted = self._wanted.setdefault(each.part, _WantedRows({}, []))
            wanted.rows[each.row] = each
            wanted.stretches.extend([each] if each.until else [])

    def schema(self) -> Schema:
        return self._reader.schema()

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        self._inner.on_fault = self._on_fault
        with contextlib.closing(self._reader.read(epoch, state)) as blocks:
            for data, keys, state_at in blocks:
                found = {i: key for i in self._candidates(keys) if (key := self._new_key(keys[i]))}
                places = list(found)
                if places:
                    taken = columns.take(data, np.array(places))
                    state_of = functools.partial(_state_among, state_at, places)
                    yield Block(taken, join_keys([*map(_as_keys, found.values())]), state_of)
                yield Block([], NO_KEYS, functools.partial(_state_among, state_at, [len(data)]))

    def _candidates(self, keys: Keys) -> Sequence[int]:
        if type(keys) is not RowKeys or (wanted := self._wanted[keys.part]).stretches:
            return range(len(keys))
        return np.flatnonzero(np.isin(as_array(keys.rows), list(wanted.rows))).tolist()

    def _new_key(self, key: Key) -> Key | None:
        """The key in this run of the record that was read with `key`, or `None` if it is not wanted."""
        if (rejection := self._wanted[key.part].rejection_of(key.row)) is None:
            return None
        if rejection.row == key.row and None not in (rejection.line, key.line) and rejection.line != key.line:
            raise StageError(
                f"this record was on line {rejection.line}, so the file is read in another way", key=key
            )
        return key_of(rejection._replace(file=key.file, row=key.row, line=key.line), key.epoch, self._context)

    def _on_fault(self, error: StageError) -> None:
        assert error.key is not None
        until: int = getattr(error, "until", None) or 0
        wanted = self._wanted[error.key.part]
        if any(error.key.row < row < until for row in wanted.rows):
            self._context.reject(error)  # The rest of the file is lost, though the earlier run could read it.
        elif key := self._new_key(dataclasses.replace(error.key, line=None)):
            _set_aside_again(self._context, dataclasses.replace(key, line=error.key.line), error)

    def end_reading(self) -> None:
        self._reader.end_reading()


def _state_among(state: Callable[[int], Any], places: Sequence[int], i: int) -> Any:
    return state(places[i - 1] + 1 if i else places[0])


def needed_files(parts: Mapping[int, Sequence[DataFile]], rejections: Sequence[Rejection]) -> list[DataFile]:
    wanted = {each.part for each in rejections}
    return [
        dataclasses.replace(file, part=part)
        for part, files in parts.items()
        if part in wanted
        for file in files
    ]
