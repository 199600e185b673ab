"""Inspects a source's files before they are read: the headers of all, or the first records of a few."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from pipeline.data import columns, exact
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.errors import DataError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.requests import ahead
from pipeline.sources.reading.format import Cursor, Format, NeedsOption

T = TypeVar("T")

_LOCAL_FILES = 64
_REMOTE_FILES = 16
_SAMPLED_BYTES = 1 << 20
# Deeper than this, a batch of the values is of no use, and looking would pass Python's limit on recursion.
_DEEPEST = 16


def look_into(
    files: Sequence[DataFile], look: Callable[[DataFile], T], unread: dict[str, str], context: Context
) -> Generator[T]:
    """Yield `look(file)` for each file, in parallel if they are remote.

    A file that raises `DataError` is put in `unread` instead, with the reason. The reader reports that when
    it gets to the file, so that `max_errors` can skip it.
    """

    def attempt(file: DataFile) -> list[T]:
        try:
            return [look(file)]
        except NeedsOption:
            raise
        except DataError as error:
            unread[file.path] = error.message
            return []

    if len(files) == 1 or all(file.filesystem is None for file in files):
        for number, file in enumerate(files):
            if number:
                context.check()
            yield from attempt(file)
        return
    with contextlib.closing(ahead(context, attempt, files)) as outcomes:
        for outcome in outcomes:
            yield from outcome.result()


def evenly_spaced(files: Sequence[DataFile], most: int | None = None) -> Sequence[DataFile]:
    """Pick at most `most` evenly spaced files, starting with the first.

    The default is lower for remote files.
    """
    most = most or (_REMOTE_FILES if files[0].filesystem else _LOCAL_FILES)
    return files[:: -(-len(files) // most)]


def sampled_schema(format: Format, files: Sequence[DataFile], records: int = 10_000) -> Schema:
    """Infer a schema from the first records of a few files.

    A field is nullable if only some of those records have a value in it.
    """
    chosen = evenly_spaced(files)
    items = []
    for file in chosen:
        pieces = format.read(file, Cursor(), _SAMPLED_BYTES // len(chosen))
        # The reader will meet the same failure, and report it in order.
        with contextlib.suppress(DataError, StopIteration), contextlib.closing(pieces):
            for record in columns.rows_of(next(pieces).data)[: records // len(chosen)]:
                with contextlib.suppress(DataError):
                    items.append(format.decode(record))
    dicts = [item for item in items if type(item) is dict]
    return Schema(nullable=_nullable(dicts, len(dicts), 0) if dicts else None)


def _nullable(values: list[Any], records: int, depth: int) -> Any:
    """Return the dtype of a field if it is nullable, or `None`. For dicts, return a dict of such dtypes.

    `values` are the field's non-null values in a sample of `records` records.
    """
    if depth < _DEEPEST and all(type(value) is dict for value in values):
        fields: dict[Any, list[Any]] = {}
        for value in values:
            for name, field in value.items():
                if field is not None:
                    fields.setdefault(name, []).append(field)
        found = {name: _nullable(present, records, depth + 1) for name, present in fields.items()}
        return {name: dtype for name, dtype in found.items() if dtype is not None} or None
    if len(values) == records:
        return None
    with contextlib.suppress(ValueError):
        if (
            not isinstance(values[0], str | bytes)
            and (array := exact.as_array(values)).dtype.kind not in "OUS"
        ):
            return np.dtype((array.dtype, array.shape[1:]))
    return np.dtype(object)
