"""The `rejected` source gives the source records that an earlier run set aside."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pipeline.checkpoint.contents import Contents, DataChange
from pipeline.checkpoint.store import RunFolder
from pipeline.data.chunk import Block
from pipeline.data.keys import NO_KEYS
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.definition.growth import GrowingSource, StartingPoint
from pipeline.definition.nodes import Reader
from pipeline.definition.options import OnePath, Role
from pipeline.errors import CheckpointError, did_you_mean
from pipeline.registry import register
from pipeline.sources.rerun.lists import Rejection
from pipeline.sources.rerun.reopening import SourceReopener
from pipeline.sources.rerun.stored_run import StoredRun
from pipeline.storage.paths import locate


@register
class Rejected(GrowingSource, kind="rejected"):
    """Read the source records that an earlier run set aside, each once, as its source gave them.

    The records of files are read again, and the files must be as they were. Those of a live source or a
    generator were kept in the run folder. A record that still cannot be decoded is set aside again.

    Args:
        run: The run's folder, local or in a bucket.
        source: The run's source. It is needed if that was a Python sequence, had a secret in its path or has
            moved. Its options for columns and types may differ, to read a record that did not fit them.
        stage: Give only the records that the stage of this name set aside.
        branch: If the source combined several pipelines, give only the records of the one with this name.
        incremental: When run again in the same folder, give the records that have been set aside since.
        storage_options: Options for the fsspec file systems of `run` and of its data. A run stores none.

    Example:
        Pipeline(sources.rejected("runs/first")).map(enrich, retries=5).write(sinks.jsonl("second/"))
    """

    run: OnePath
    _: KW_ONLY
    source: Annotated[Any, Role.SOURCE] = None
    stage: str | None = None
    branch: str | None = None
    storage_options: Annotated[Mapping[str, Any] | None, Role.TUNING] = None

    def validate(self) -> None:
        self.require_location("run", "a run folder")

    def open_growing(self, context: Context, resumed: StartingPoint | None) -> Reader:
        state = resumed.record["position"].get(context.name, (0, None))[1] if resumed else None
        return self._reader(context, state)

    def open(self, context: Context) -> Reader:
        return self._reader(context, None)

    def _reader(self, context: Context, state: Any) -> Reader:
        if context.shuffle:
            raise self.refuse("gives its records in order; use shuffle_buffer in place of shuffle")
        try:
            run, rejections = context.shared("run", lambda: self._listed(context))
        except CheckpointError as error:
            raise self.refuse(str(error), "run") from None
        reopener = SourceReopener(self, self.source, self.storage_options, run, context)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(reopener.close)
            reader = _RejectedReader(rejections, reopener, self.incremental, state, context)
            cleanup.pop_all()
        return reader

    def _listed(self, context: Context) -> tuple[StoredRun, list[Rejection]]:
        """The run, and one line for each record that is asked for."""
        path = locate(self.run, "a run folder", self.storage_options)
        if context.run_folder and context.run_folder.path.resolve() == path.resolve():
            raise self.refuse(f"{path} is this run's own folder; give the new run another", "run")
        run = StoredRun(RunFolder.existing(path))
        names = run.stage_names()
        if names and self.stage is not None and self.stage not in names:
            raise self.refuse(
                f'the run has no stage "{self.stage}"; {did_you_mean(self.stage, names)}', "stage"
            )
        branches = sorted({branch for name in names for branch in name.split("/")[1::2]})
        if names and self.branch is not None and self.branch not in branches:
            message = f'the run has no pipeline "{self.branch}"; {did_you_mean(self.branch, branches)}'
            raise self.refuse(message, "branch")
        records: dict[tuple[Any, ...], Rejection] = {}
        for each in run.rejections():
            if self.stage in (None, each.stage) and self.branch in (None, *each.source.split("/")[1::2]):
                doubt = run.doubt_about(each)
                records.setdefault((each.id,) if doubt else each.record, each)
                if each.child and not doubt:
                    context.warn(
                        f'"{each.stage}" set aside items that flat_map had made. Their whole records are '
                        "given, so their other items will come a second time"
                    )
        return run, list(records.values())


class _RejectedReader(Reader):
    """Reads a stretch of `rejections` with a reader for each of its sources, and then those that came since.

    A state is `[the stretch's start, its stop, a checksum up to there, the readers' lengths, the
    current one's index, its state]`.
    """

    def __init__(
        self,
        rejections: Sequence[Rejection],
        reopener: SourceReopener,
        grows: bool,
        state: Any,
        context: Context,
    ) -> None:
        self._rejections = rejections
        self._reopener = reopener
        self._grows = grows
        self._context = context
        self._opened: dict[tuple[int, int], list[Reader]] = {}
        self._first = [reader for span in self._stretches(state) for reader in self._readers(*span)]
        self.batching = next(filter(None, (reader.batching for reader in self._first)), None)

    def _checksum(self, stop: int) -> int:
        return zlib.crc32("".join(each.id for each in self._rejections[:stop]).encode())

    def _stretches(self, state: Any) -> Iterator[tuple[int, int]]:
        start, stop, checksum, *_ = state or (0, 0, 0)
        if checksum != self._checksum(stop):
            raise CheckpointError("the run has other rejected records than were read; use another run folder")
        yield start, stop
        yield stop, len(self._rejections)

    def _readers(self, start: int, stop: int) -> list[Reader]:
        if (start, stop) not in self._opened:
            index, count = self._context.shard
            self._opened[start, stop] = self._reopener.readers(self._rejections[start:stop][index::count])
        return self._opened[start, stop]

    def identity(self) -> Mapping[str, Any]:
        total = len(self._rejections)
        return (
            {"#list": _GrowingList()} if self._grows else {"length": total, "contents": self._checksum(total)}
        )

    def schema(self) -> Schema:
        return Schema.union([reader.schema() for reader in self._first])

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        lengths, first, within = state[3:] if state else (None, 0, None)
        for start, stop in self._stretches(state):
            readers = self._readers(start, stop)
            prefix = [start, stop, self._checksum(stop), [reader.length() for reader in readers]]
            if lengths not in (None, prefix[3]):
                raise CheckpointError(
                    "a file of the rejected records has gone since this run began; put it back"
                )
            for index, reader in list(enumerate(readers))[first:]:
                with contextlib.closing(reader.read(epoch, within)) as blocks:
                    for block in blocks:
                        yield block._replace(state=functools.partial(_state, [*prefix, index], block.state))
                reader.end_reading()
                within = None
            lengths, first = None, 0
        yield Block([], NO_KEYS, lambda _: [stop, stop, prefix[2], None, 0, None])

    def close(self) -> None:
        self._reopener.close()


def _state(prefix: list[Any], within: Callable[[int], Any], i: int) -> list[Any]:
    return [*prefix, within(i)]


class _GrowingList(Contents):
    def stored(self) -> None:
        return None

    def change_since(self, stored: Any) -> DataChange:
        return DataChange("more records may have been set aside", certain=True, is_growth=True)
