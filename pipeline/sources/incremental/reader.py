"""Reads a source's unfinished increments one after another, as one epoch that grows from run to run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

from pipeline.checkpoint.contents import Contents, DataChange
from pipeline.data.chunk import Block
from pipeline.data.keys import NO_KEYS
from pipeline.data.position import AHEAD
from pipeline.data.schema import Schema
from pipeline.data.unread import ClusterWorkers, Delegable, Loader
from pipeline.definition.context import Context
from pipeline.definition.growth import StartingPoint, findings_of
from pipeline.definition.nodes import Reader
from pipeline.errors import CheckpointError, DefinitionError, StageError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.incremental.history import (
    FACT,
    FileHistory,
    digest_of,
    list_named_in,
    remove_unused_lists,
)
from pipeline.sources.incremental.naming import name_files
from pipeline.sources.incremental.own_files import find_own_file
from pipeline.sources.incremental.planning import IncrementPlanner, StatefulSource

# A run reads this much of its new local files an extra time, to tell later if one was only touched or copied.
_DIGESTED_BYTES = 4 << 30
_SHOWN = 3
_OVERTAKEN = "the run folder's newest checkpoint changed while this run was starting; start it again"


class ListedSource(StatefulSource, Protocol):
    """What is needed here of a `PathSource`."""

    @property
    def unpacks(self) -> bool: ...

    @property
    def opens_files(self) -> bool: ...

    def refuse(self, message: str, option: str | None = None) -> DefinitionError: ...

    def locations(self) -> list[str]: ...

    def find_parts(self, context: Context, may_be_empty: bool = False) -> list[list[DataFile]]: ...

    def open_files(self, files: Sequence[DataFile], findings: Any, context: Context) -> Reader: ...


class IncrementalReader(Reader, Delegable):
    """Reads the files that a run folder has not read to their end, and then those that are new.

    A state is `[the increment's number, its reader's state]`. The files are listed once, so those that come
    during the run wait for the next.
    """

    def __init__(self, source: ListedSource, context: Context, resumed: StartingPoint | None) -> None:
        self._context = context
        record, folder = resumed or ({}, None)
        stored = list_named_in(record, context.name) if folder else None
        history = FileHistory.load(folder, stored) if folder and stored else FileHistory()
        position = record["position"] if stored else {}
        self._start = position.get(context.name, (0, None))[1] or [0, None]
        before = history.root, dict(history.files), history.next_number

        parts = source.find_parts(context, may_be_empty=bool(stored))
        if parts and parts[0][0].pipe:
            parts[0][0].pipe.close()
            raise source.refuse(
                f"{parts[0][0].name} is read only once anyway, so leave out incremental", "incremental"
            )
        if own := find_own_file([files[0] for files in parts], source.locations(), context):
            raise source.refuse(
                f'path covers "{own.name}", which belongs to this run\'s output or its run folder, and would '
                "be read as new data; give a narrower path, or move that folder",
                "path",
            )
        names = name_files([files[0] for files in parts], source.locations(), history)
        found = dict(zip(names, parts, strict=True))
        planner = IncrementPlanner(source, history, found, context)
        planner.go_on(
            self._start,
            reads_again=context.name in position.get(AHEAD, ()),
            has_faults=bool(record.get("rejected", {}).get(context.name)),
        )
        planner.add_new(source.unpacks)
        self._replanned = planner.replanned

        self._history = history
        self._readers: list[Reader] = []
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.close)
            for files in planner.files_to_read():
                self._open_next(source, files)
            cleanup.pop_all()
        unread = {part for each in history.increments for part in each.parts}
        fresh = {name: files[0] for name, files in found.items() if history.files[name].part in unread}
        is_saved = before == (history.root, history.files, history.next_number)
        self._facts = {
            FACT: _StoredList(history, fresh if source.opens_files else {}, stored, is_saved, context),
            "#files": _OldFiles(planner.changes, planner.mended, context),
        }
        context.note("the number of files to read", f"{len(fresh):,} of {len(found):,}")

    def _open_next(self, source: ListedSource, files: list[DataFile]) -> None:
        history, index = self._history, len(self._readers)
        increment = history.increments[index]
        self._readers.append(source.open_files(files, increment.findings or history.findings, self._context))
        if increment.findings is None:
            history.findings = findings_of(self._readers[-1]) or history.findings
            history.increments[index] = increment._replace(findings=history.findings)

    def identity(self) -> Mapping[str, Any]:
        # Without a folder there is one increment, and a position is valid only for the same files.
        return self._facts if self._context.run_folder else self._readers[0].identity()

    def schema(self) -> Schema:
        return Schema.union([reader.schema() for reader in self._readers])

    @property
    def _delegable(self) -> Delegable | None:
        """The only reader, if workers can read for it. They take one loader, so two increments cannot."""
        readers = self._readers
        return readers[0] if len(readers) == 1 and isinstance(readers[0], Delegable) else None

    def delegate(self, workers: ClusterWorkers) -> Loader | None:
        return self._delegable.delegate(workers) if self._delegable else None

    def delegate_locally(self) -> Loader | None:
        return self._delegable.delegate_locally() if self._delegable else None

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        number, within = state = state or [0, None]
        if self._context.run_folder and state != self._start and (self._replanned or number < self._start[0]):
            raise CheckpointError(_OVERTAKEN)
        for increment, reader in zip(self._history.increments, self._readers, strict=True):
            if increment.number < number:
                continue
            start = within if increment.number == number and within is not None else increment.start
            with contextlib.closing(reader.read(epoch, start)) as blocks:
                for block in blocks:
                    yield block._replace(state=functools.partial(_state, increment.number, block.state))
            reader.end_reading()
            yield Block([], NO_KEYS, functools.partial(_state, increment.number + 1, lambda _: None))
        yield Block([], NO_KEYS, functools.partial(_state, self._history.next_number, lambda _: None))

    def end_reading(self) -> None:
        for reader in self._readers:
            reader.end_reading()

    def close(self) -> None:
        for reader in self._readers:
            reader.close()


def _state(number: int, within: Callable[[int], Any], i: int) -> list[Any]:
    return [number, within(i)]


class _StoredList(Contents):
    """The fact that names a source's `history` in the run folder. It saves the history once the run may.

    `earlier` is the name that the checkpoint has, and `fresh` has the files that this run reads, by name.
    """

    def __init__(
        self,
        history: FileHistory,
        fresh: Mapping[str, DataFile],
        earlier: str | None,
        is_saved: bool,
        context: Context,
    ) -> None:
        self._history = history
        self._fresh = fresh
        self._earlier = earlier
        self._name = earlier if is_saved else None
        self._context = context

    def prepare(self) -> None:
        folder = self._context.run_folder
        assert folder is not None
        if self._name is None:
            self._digest_fresh_files()
            remove_unused_lists(folder, self._context.name)
            self._name = self._history.save(folder.path)

    def _digest_fresh_files(self) -> None:
        files, room = self._history.files, _DIGESTED_BYTES
        for name, file in self._fresh.items():
            if files[name].digest is None and file.filesystem is None and (file.size or 0) <= room:
                room -= file.size or 0
                # The reader will meet the same failure, and report it.
                with contextlib.suppress(StageError):
                    files[name] = files[name]._replace(digest=digest_of(file, self._context.check))

    def stored(self) -> str | None:
        return self._name

    def change_since(self, stored: Any) -> DataChange | None:
        if stored != self._earlier:
            raise CheckpointError(_OVERTAKEN)
        # A run with no new file saves a checkpoint too, so that the changes that it accepts are kept.
        return DataChange("there may be new files", certain=True, is_growth=True)


class _OldFiles(Contents):
    """The fact that reports the `changes` in files that have been read, and a `mended` one's."""

    def __init__(self, changes: Sequence[str], mended: str | None, context: Context) -> None:
        self._mended = mended
        self._changes = changes
        self._context = context

    def stored(self) -> None:
        return None

    def change_since(self, stored: Any) -> DataChange | None:
        messages = [self._mended] if self._mended else []
        if self._changes:
            more = len(self._changes) - _SHOWN
            listed = "; ".join(self._changes[:_SHOWN]) + f"; and so have {more:,} more" * (more > 0)
            messages.append(
                f"{listed} (what such a file holds now is not read, unless it is copied to a new name)"
            )
        return DataChange(self._context.redact("; ".join(messages)), certain=False) if messages else None
