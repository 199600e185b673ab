"""Opens an earlier run's sources again, and checks that their rows' numbers mean what they did."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.checkpoint.declarations import with_environment
from pipeline.definition.context import Context
from pipeline.definition.growth import findings_of
from pipeline.definition.nodes import Definition, Reader, Source
from pipeline.errors import DefinitionError
from pipeline.registry import kinds
from pipeline.sources.combining.branches import Combination
from pipeline.sources.file_source import PathSource
from pipeline.sources.filesystem.data_file import DataFile
from pipeline.sources.incremental.history import FileHistory, list_named_in
from pipeline.sources.incremental.naming import name_files
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.objects.source import as_source
from pipeline.sources.rerun import rereading
from pipeline.sources.rerun.lists import Rejection
from pipeline.sources.rerun.rereading import FromFiles, RereadContext
from pipeline.sources.rerun.stored_run import StoredRun

_SHOWN = 3
_Parts = dict[int, list[DataFile]]


class SourceReopener:
    """Makes the readers of some of `run`'s rejected records, for the source `owner`. Close it when done.

    `given` is the run's source if the user gave it, and otherwise the stored options are used.
    """

    def __init__(
        self, owner: Source, given: Any, options: Mapping[str, Any] | None, run: StoredRun, context: Context
    ) -> None:
        self._owner = owner
        self._given = given.source if isinstance(given, Definition) else given
        self._options = options
        self._run = run
        self._context = context
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def readers(self, rejections: Sequence[Rejection]) -> list[Reader]:
        """Readers that together give `rejections`. Their number and order depend only on those."""
        doubts, kept = [], []
        by_source: dict[str, list[Rejection]] = {}
        for each in rejections:
            if doubt := self._run.doubt_about(each):
                doubts.append((each, doubt))
            elif not each.kept:
                by_source.setdefault(each.source, []).append(each)
            elif each.kept["record"] is None and each.stage != each.source:
                doubts.append(
                    (each, "the run could not keep it, since msgpack cannot hold it or it waited too long")
                )
            else:
                kept.append(each)
        readers = [rereading.unavailable(doubts, self._context), rereading.from_copies(kept, self._context)]
        return readers + [reader for name, own in by_source.items() for reader in self._reopen(name, own)]

    def _reopen(self, name: str, rejections: list[Rejection]) -> Iterator[Reader]:
        source, context = self._source(name), self._context
        inner = RereadContext(context, self._run.record.get("started_with", 1))
        if isinstance(source, PathSource):
            yield from self._from_files(name, source, rejections, inner)
            return
        reader = self._cleanup.enter_context(contextlib.closing(source.open(inner.as_context())))
        if not isinstance(reader, IndexedReader) or source.reorders_itself():
            raise self._refuse(
                f'the records of "{name}" were not kept, and there is no way to find them again'
            )
        self._require_same(name, self._run.differences(name, source, reader, context))
        yield rereading.by_index(sorted(rejections, key=lambda each: each.row), reader, inner, context)

    def _source(self, name: str) -> Source:
        if self._given is not None:
            source = as_source(self._given, self._owner.where)
            for label in name.split("/")[1::2]:
                if not isinstance(source, Combination) or label not in source.labels():
                    break
                source = as_source(source.pipelines[source.labels().index(label)].source)
            return source
        stored = self._run.declaration(name)
        if stored is None or (kind := kinds("source", plugins=True).get(stored["kind"])) is None:
            raise self._refuse(f'the run did not store how to open its source "{name}"; give it as source')
        try:
            options = with_environment(stored["options"])
        except KeyError as unset:
            raise self._refuse(f'the source "{name}" needs the environment variable {unset}') from None
        return kind(**options, storage_options=self._options, where=self._owner.where)  # type: ignore[call-arg, return-value]

    def _from_files(
        self, name: str, source: PathSource, rejections: list[Rejection], inner: RereadContext
    ) -> Iterator[Reader]:
        try:
            if stored := list_named_in(self._run.record, name):
                parts, findings = self._files_of_history(name, source, stored, rejections, inner)
            else:
                parts, findings = self._all_files(name, source, inner)
                rejections = rereading.with_parts(rejections, [files[0] for files in parts.values()])
        except DefinitionError as error:
            if error.option == "path" and self._given is None:
                error.message += "; if the data has moved, give rejected its source"
            raise
        gone = [(each, "its file is gone") for each in rejections if each.part not in parts]
        yield rereading.unavailable(gone, self._context)
        if files := rereading.needed_files(parts, rejections):
            reader = source.open_files(files, findings, inner.as_context())
            self._cleanup.callback(reader.close)
            yield FromFiles(rejections, reader, inner, self._context)

    def _all_files(self, name: str, source: PathSource, inner: RereadContext) -> tuple[_Parts, Any]:
        parts = source.find_parts(inner.as_context())
        files = [file for files in parts for file in files]
        with contextlib.closing(source.open_files(files, None, inner.as_context())) as whole:
            if whole.live:
                raise self._refuse(f'the records of "{name}" were not kept, and it cannot be read again')
            self._require_same(name, self._run.differences(name, source, whole, self._context))
            return dict(enumerate(parts)), findings_of(whole)

    def _files_of_history(
        self, name: str, source: PathSource, stored: str, rejections: list[Rejection], inner: RereadContext
    ) -> tuple[_Parts, Any]:
        """Those files of an incremental source that `rejections` need. Other files may have come or gone."""
        differences = self._run.differences(
            name, dataclasses.replace(source, incremental=True), None, self._context
        )
        history = FileHistory.load(self._run.folder.path, stored)
        found = source.find_parts(inner.as_context(), may_be_empty=True)
        names = name_files([files[0] for files in found], source.locations(), history)
        wanted = {each.part for each in rejections}
        parts = {}
        for path, files in zip(names, found, strict=True):
            if (known := history.files.get(path)) and known.part in wanted:
                parts[known.part] = files
                if change := known.change_in(files[0], self._context.check):
                    differences.append(f'the file "{files[0].name}" {change}')
        self._require_same(name, differences)
        return parts, history.findings

    def _require_same(self, name: str, differences: Sequence[str]) -> None:
        if differences:
            raise self._refuse(
                f'the source "{name}" is not as it was in the run, so its rows could be other records: '
                + "; ".join(differences[:_SHOWN])
            )

    def _refuse(self, message: str) -> DefinitionError:
        return self._owner.refuse(message, "source")
