"""Compares the files that are there now with a source's history, and decides which of them a run reads."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pipeline.definition.context import Context
from pipeline.errors import ChangedError
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.filesystem.names import COMPRESSION_SUFFIXES
from pipeline.sources.incremental.history import FileHistory, Increment, KnownFile

logger = logging.getLogger("pipeline")


class StatefulSource(Protocol):
    """The methods of a `PathSource` that take its reader's state apart."""

    def split_state(self, state: Any) -> tuple[int, Any] | None: ...

    def count_from_start(self, state: Any) -> tuple[int, Any] | None: ...


class IncrementPlanner:
    """Brings `history` up to date with the files that were `found`, by name. Call `go_on`, then `add_new`.

    Each entry of `found` is a file with records, followed by those that belong to it, such as its index.
    """

    def __init__(
        self,
        source: StatefulSource,
        history: FileHistory,
        found: Mapping[str, Sequence[DataFile]],
        context: Context,
    ) -> None:
        self._source = source
        self._history = history
        self._found = found
        self._context = context
        self.changes: list[str] = []
        """What has happened to files that were read. The run may go on only if the user accepts these."""
        self.mended: str | None = None
        """The same for a file that was partly read, if the rest of it can still be read."""
        self.replanned = False
        """Whether the increments have been renumbered, so that they fit only the state given to `go_on`."""
        self._changed: dict[str, str] = {}
        for name, (file, *_) in found.items():
            known = history.files.get(name)
            if known is not None and (known.version != file.version or known.size != file.size):
                change = known.change_in(file, context.check)
                history.files[name] = KnownFile.of(known.part, file, None if change else known.digest)
                if change is not None:
                    self._changed[name] = f'the file "{file.name}" {change}'

    def go_on(self, state: Sequence[Any], reads_again: bool, has_faults: bool) -> None:
        """Keep the increments that the source's `state` has not passed, without the files that are gone.

        `reads_again` says that a later stage needs the records after the state to be what they were.
        `has_faults` says that the source has set records aside, which a state does not count.
        """
        history = self._history
        number, within = state
        unfinished = [each for each in history.increments if each.number >= number]
        if unfinished and unfinished[0].number == number and within is not None:
            current = [unfinished[0]._replace(start=within), *unfinished[1:]]
        else:
            current = unfinished
        history.increments = unfinished
        names = {known.part: name for name, known in history.files.items()} if unfinished else {}
        if any(self._differs(names[part]) for each in current for part in each.parts):
            self.replanned = True
            history.increments = []
            for each in current:
                self._add_rest(each, [names[part] for part in each.parts], reads_again, has_faults)
        self.changes += [f"{change} since it was read" for change in self._changed.values()]

    def _differs(self, name: str) -> bool:
        return name in self._changed or name not in self._found

    def _describe(self, name: str) -> str:
        return self._changed.pop(name, None) or f'the file "{name}" is gone'

    def _add_rest(self, increment: Increment, names: list[str], reads_again: bool, has_faults: bool) -> None:
        """Add an increment with what is left to read of `increment`, whose files have these `names`."""
        history, start = self._history, increment.start
        split = self._source.split_state
        progress = (0, None) if start is None else None if self._context.shuffle else split(start)
        done, start = progress or (0, start)
        rest = names[done:]
        for name in filter(self._differs, rest) if reads_again or progress is None else ():
            raise ChangedError(
                f"{self._describe(name)}, but the last run ended among its records, and a shuffle or a "
                "stage that holds items must read them again; put the old file back"
            )
        if progress is not None and start is not None and self._differs(rest[0]):
            name = rest.pop(0)
            change = f"{self._describe(name)} since part of it was read"
            if name in self._found and not has_faults and (counted := self._source.count_from_start(start)):
                rows, start = counted
                self.mended = f"{change} (it is read on from row {rows:,}, so the rows before that must stay)"
                # Alone, since a count that passes the end of a file goes on into the next.
                history.add([history.files[name].part], increment.findings, start)
            else:
                self.changes.append(change)
            start = None
        for name in rest:
            if name not in self._found:
                logger.warning('%s: the file "%s" was removed before it was read', self._context.name, name)
                del history.files[name]
            self._changed.pop(name, None)
        if parts := [history.files[name].part for name in rest if name in self._found]:
            history.add(parts, increment.findings, start)

    def add_new(self, unpacks: bool) -> None:
        """Add an increment with the new files. `unpacks` says that a compressed copy has the same records."""
        history = self._history
        new = [name for name in self._found if name not in history.files]
        if not new:
            return
        plain = {_uncompressed(name): name for name in history.files} if unpacks else {}
        taken = {known.part for known in history.files.values()}
        parts = []
        for name in new:
            file, part = self._found[name][0], _part_of(name)
            while part in taken:
                part = _part_of(str(part))
            taken.add(part)
            history.files[name] = KnownFile.of(part, file)
            if twin := plain.get(_uncompressed(name)):
                self.changes.append(f'the file "{file.name}" seems to hold "{twin}", which was read')
            else:
                parts.append(part)
        if parts:
            history.add(parts)

    def files_to_read(self) -> list[list[DataFile]]:
        """The files of each increment."""
        known = self._history.files
        wanted = {part for each in self._history.increments for part in each.parts}
        found = {part: files for name, files in self._found.items() if (part := known[name].part) in wanted}
        return [
            [dataclasses.replace(file, part=part) for part in each.parts for file in found[part]]
            for each in self._history.increments
        ]


def _part_of(name: str) -> int:
    """A file's number in keys. It follows from the name, so `rng` and `split` ignore when a file came."""
    return int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=8).digest()) >> 1


def _uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(COMPRESSION_SUFFIXES) else name
