"""A disk cache in one run: finding its file, deciding whether that is still good, and filling it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pipeline.data.columns import Data
from pipeline.data.keys import Index, Keys
from pipeline.definition.context import Context, LeftOut
from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Definition
from pipeline.stages.caching.disk import DiskStore
from pipeline.stages.caching.fingerprint import CacheKey
from pipeline.stages.caching.notes import LEFT_OUT, READ, NotesFile, left_out
from pipeline.storage.paths import local_path


class StoredCache:
    """`find` must be called first. The file `is_provisional` if an outage kept records out of it: then it
    serves the run that filled it and that run's resumes, and any other run fills it again.
    """

    def __init__(self, declared: Declaration, folder: Any, context: Context) -> None:
        self._declared = declared
        self._folder = local_path(folder, "a cache")
        self._context = context
        self.journal = NotesFile.in_folder(self._folder)
        self.is_provisional = False
        self._left_out: list[LeftOut] | None = None
        context.watch_left_out(self._note_left_out)

    def _note_left_out(self, record: LeftOut) -> None:
        self.journal.note_left_out(record, self._context.redact(record.error.message))

    def find(self, upstream: Definition, facts: Mapping[str, Any], version: str | int | None) -> None:
        key = self._key = CacheKey(upstream, {**facts, "#version": version}, self._folder, self._context)
        if key.unknown and version is None:
            raise self._declared.refuse(
                f"cannot tell when it is out of date, because {key.unknown[0]}, which cannot be "
                "fingerprinted; give the cache a version, and change that whenever this data changes",
                "version",
            )
        self._store = DiskStore(self._folder / f"{key.name}.cache", self.journal)
        self._left_out = []
        for note in self._store.notes() if self.length is not None else ():
            self._context.check()
            if note[0] == LEFT_OUT:
                self._left_out.append(left_out(note, self._store.path))
                self.is_provisional |= note[-1]
            elif key.stamp(note[1]) != note[2]:
                self._store.close()
                break

    def take_up(self, resumed_length: int | None, listeners: Iterable[Callable[[str], None]]) -> None:
        """Before the first reading: count what the file lacks as this run's, or else give the file up.

        `listeners` are told of the files that it was made from, as if they were read again.
        """
        records, self._left_out = self._left_out, None
        if records is None or self.length is None:
            return
        if (self.is_provisional and resumed_length != self.length) or not self._context.repeat(records):
            self._store.close()
            return
        for tell in listeners:
            for note in self._store.notes():
                if note[0] == READ:
                    tell(note[1])

    @property
    def length(self) -> int | None:
        return self._store.length

    @contextlib.contextmanager
    def filling(self) -> Iterator[Callable[[Data, Keys], None]]:
        stamps = {path: self._key.stamp(path) for path in self._key.inputs}
        with self._store.filling() as add:
            yield add
            for path, stamp in stamps.items():
                # What changed meanwhile is the functions' own output, such as a log.
                if stamp is not None and self._key.stamp(path) == stamp:
                    self.journal.add([READ, path, stamp])
        self.is_provisional = False

    def fetch(self, index: Index) -> tuple[Data, Keys]:
        return self._store.fetch(index)

    def close(self) -> None:
        self._store.close()
