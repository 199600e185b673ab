"""Reading on a cluster's workers. The source hands on references, with the keys and states of a local read.

Whole files need nothing more; `scanning` has the rest for files of records.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol

from pipeline.data.columns import Columns
from pipeline.errors import StageError
from pipeline.sources.reading.format import Format
from pipeline.sources.reading.retries import Retries
from pipeline.sources.reading.streams import DataFile
from runners import WorkerDied
from runners.process.pickling import NotSendable

_TRIES = 3


class Workers(Protocol):
    """The workers of the stages that follow a source."""

    @property
    def size(self) -> int: ...

    def stream(self, function: Callable[..., Any], *args: Any) -> Generator[Any]:
        """What `function(*args)` yields on one of them. Raises `WorkerDied` if that one is lost."""


class Unread(Columns):
    """Items that are still in their files, and would take `nbytes` in memory."""

    __slots__ = ()

    def rows(self) -> list[Any]:
        raise TypeError("these items can be read only by the loader that goes with them")


Loader = Callable[[Any], list[Any]]
"""Gives the items of an `Unread` on a worker, with an `Unreadable` in the place of a bad one."""


class Unreadable(NamedTuple):
    message: str


class Delegable:
    """A reader that can leave the reading to others."""

    def delegate(self, workers: Workers) -> Loader | None:
        """From now on yield `Unread` items, and return their loader; or return `None`, and read as before."""
        raise NotImplementedError


def visible(file: DataFile, workers: Workers, format: Format | None = None) -> bool:
    """Whether a worker finds the same file under the same path, and can be sent its `format`."""
    for _ in range(_TRIES):
        try:
            return all(list(workers.stream(_look_for, dataclasses.replace(file, retries=Retries()), format)))
        except NotSendable:
            break
        except WorkerDied:
            continue
    return False


def _look_for(file: DataFile, format: Format | None) -> Iterator[bool]:
    try:
        with file.open_stored() as stored:
            stored.read(1)
        yield True
    except StageError:
        yield False


def require_folder(file: DataFile) -> None:
    """A worker that lacks the disk must fail the run, not have every record set aside."""
    if file.filesystem is None and not os.path.isdir(folder := os.path.dirname(file.path)):
        raise StageError(f"one of the cluster's workers cannot see the folder {folder}, though another can")
