"""Exactly-once output to files, for any format.

A part starts as a spool, becomes a finished file that waits in the sink's `Staging`, and is published once a
checkpoint covers it. Any one of the three is enough to put the part back as it was at an earlier checkpoint.
No published file is removed before the output is complete.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any

from pipeline.data.columns import Data, take
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.definition.growth import grows
from pipeline.definition.nodes import Writer
from pipeline.errors import CheckpointError, StageError
from pipeline.sinks.encoder import Encoder, Extent, Spool
from pipeline.sinks.output_location import OutputLocation
from pipeline.sinks.staging import Staging
from pipeline.storage.bucket import in_parallel
from pipeline.storage.local import LocalPath

_NEWEST_VERSION = 2


@contextlib.contextmanager
def naming_disk_errors(location: str) -> Iterator[None]:
    """Turn a fault of the disk into an error that names the output."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise StageError(f"cannot write {location}: {cause}") from error


def check_version(state: Any, location: str) -> None:
    if state["version"] > _NEWEST_VERSION:
        raise CheckpointError(
            f"the checkpoint's record of {location} has version {state['version']}, "
            f"but this release reads up to version {_NEWEST_VERSION}"
        )


class FileWriter(Writer):
    """Writes a sink's rows to a `location` whose `staging` is locked. Call `start` or `resume` first.

    `close` unlocks the location, and keeps the unpublished rows only if a checkpoint may refer to them.
    """

    def __init__(
        self,
        location: OutputLocation,
        staging: Staging,
        encoder: Encoder,
        context: Context,
        part_rows: int | None,
        part_bytes: int | None,
        part_every: float | None,
    ) -> None:
        self._location = location
        self._staging = staging
        self._encoder = encoder
        self._context = context
        self._most_rows = part_rows or math.inf
        self._most_bytes = part_bytes or math.inf
        self.part_every = part_every
        self._period_began = time.monotonic()
        # Whether the last part is final too. Otherwise a run that goes on with more rows adds them to it.
        self._closes_parts = part_every is not None
        self._adds_parts = grows(context.upstream.source) and not location.single
        self._sizes: list[int] = []
        self._earlier = 0
        """How many parts are from finished runs of an incremental source. They may have been taken away."""
        self._extent = Extent()
        self._spool: Spool | None = None
        self._replacing = False
        # None until the output ends. Then the size of the last part, or -1 if it was empty and not written.
        self._last: int | None = None
        # How many finished parts a checkpoint covers, and how many of those are in place.
        self._covered = 0
        self._published = 0
        self._ending = False
        self._failure: BaseException | None = None

    def start(self, replacing: bool) -> None:
        """Begin anew. If `replacing`, nothing is published until all is ready."""
        self._replacing = replacing
        self._staging.start()

    def resume(self, state: Any) -> None:
        check_version(state, self._location.shown)
        self._staging.resume(state)
        self._sizes = list(state["sizes"])
        self._extent = Extent(*state["open"])
        self._replacing = state["replacing"]
        self._last = state["last"]
        self._encoder.restore(state["format"])
        self._earlier = self._published = state.get("earlier", 0)
        if self._last is not None and self._adds_parts:
            self._add_parts()
        elif self._last is not None and not self._staging.exists():
            # The run has finished. A change to its output since then matters only if it writes more.
            if problem := self._changed(self._finished_sizes()):
                self._context.warn(f"this run has already written its output, but {problem}")
        elif self._last is None or self._staged("spool").exists() or self._changed(self._finished_sizes()):
            self._rewind()
        else:
            self._staging.discard(len(self._finished_sizes()))

    def _add_parts(self) -> None:
        """Publish what a finished run had left to publish, and write further rows to new parts."""
        self._sizes = self._finished_sizes()
        staging, count = self._staging, len(self._sizes)
        staging.discard(count)
        if staging.exists():
            waiting = (
                i for i in range(self._earlier, count) if staging.finished(i) != self._location.file(i)
            )
            staging.publish(range(next(waiting, count), count), ending=True)
        staging.discard(0)
        self._earlier = self._published = count
        self._extent, self._last, self._replacing = Extent(), None, False

    def write(self, data: Data, keys: Keys) -> None:
        with self._working():
            if len(data) and self._last is not None:
                self._rewind()
            done = 0
            while done < len(data):
                if self._adds_parts:
                    self._make_room_for(take(data, range(done, done + 1)))
                extent = self._extent
                rest = range(done, int(min(len(data), done + self._most_rows - extent.rows)))
                room = self._most_bytes - extent.size
                done += self._encoder.append(self._open(), take(data, rest), keys.take(rest), room)
                if extent.rows >= self._most_rows or extent.size >= self._most_bytes:
                    self._end_part()

    def _make_room_for(self, row: Data) -> None:
        """Begin a new part if `row` has a field that the open one cannot hold."""
        if names := self._encoder.new_fields(row):
            if self._extent.rows:
                self._end_part()
            self._encoder.add_fields(names)
            self._context.warn(
                f'field "{names[0]}" is absent in earlier parts; all values are written, but a reader that '
                "uses one part's header for all may miss some"
            )

    @property
    def part_is_due(self) -> bool:
        has_news = self._extent.rows > 0 or self._published < len(self._sizes)
        return has_news and self._last is None and self._period_has_passed()

    def _period_has_passed(self) -> bool:
        return self.part_every is not None and time.monotonic() - self._period_began >= self.part_every

    def _end_part(self) -> None:
        self._sizes.append(self._seal())
        self._extent = Extent()

    def prepare(self, final: bool) -> Any:
        with self._working():
            self._staging.check()
            if self._last is None:
                is_time = self._period_has_passed()
                if is_time:
                    self._period_began = time.monotonic()
                if self._extent.rows and (is_time or (final and self._closes_parts)):
                    self._end_part()
                if final:
                    needs_file = not self._sizes and not self._closes_parts
                    self._last = self._seal() if self._extent.rows or needs_file else -1
                elif self._extent.length:
                    self._open().file.flush()
                    self._staging.save_spool(len(self._sizes))
                if self._context.run_dir is not None:
                    self._staging.mark()
        self._ending = self._last is not None
        self._covered = len(self._finished_sizes()) if self._ending or not self._replacing else 0
        return {
            **self._staging.state(),
            "sizes": list(self._sizes),
            "open": list(dataclasses.astuple(self._extent)),
            "last": self._last,
            "replacing": self._replacing,
            "format": self._encoder.state(),
            **({"earlier": self._earlier} if self._earlier else {}),
        }

    def commit(self) -> None:
        if self._ending or self._published < self._covered:
            with naming_disk_errors(self._location.shown):
                self._staging.publish(range(self._published, self._covered), self._ending)
            self._published = self._covered

    def close(self, resumable: bool) -> None:
        if self._spool is not None:
            # What a checkpoint refers to is on disk already, so a full disk loses nothing here.
            with contextlib.suppress(OSError):
                self._spool.file.close()
        self._staging.close(resumable)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        # After a failure the spool may hold a part of a chunk, which no position describes.
        if self._failure is not None:
            raise self._failure
        try:
            with naming_disk_errors(self._location.shown):
                yield
        except BaseException as error:
            self._failure = error
            raise

    def _staged(self, stage: str) -> LocalPath:
        return self._staging.local(f"{len(self._sizes)}.{stage}")

    def _finished_sizes(self) -> list[int]:
        return self._sizes if self._last is None or self._last < 0 else [*self._sizes, self._last]

    def _open(self) -> Spool:
        if self._spool is None:
            self._staging.make_folder()
            self._spool = Spool(self._staged("spool").open("ab"), self._extent)
        return self._spool

    def _seal(self) -> int:
        """Turn the open part into a finished file, and return its size."""
        spool = self._open()
        path = self._staged("spool")
        self._encoder.end(spool)
        spool.file.close()
        self._spool = None
        draft = path if self._encoder.direct else self._staged("draft")
        if draft != path:
            self._encoder.finish(path, draft)
        size = draft.stat().st_size
        self._staging.add(len(self._sizes), draft)
        if draft != path:
            path.unlink()
        return size

    def _changed(self, sizes: list[int]) -> str | None:
        """Describe the first finished part that is missing or lacks its size in `sizes`, or return None."""

        def problem(index: int) -> str | None:
            path = self._staging.finished(index)
            try:
                return None if path.size() == sizes[index] else f"{path} has been changed"
            except FileNotFoundError:
                return f"{path} is missing"

        return next(filter(None, in_parallel(problem, range(self._earlier, len(sizes)))), None)

    def _rewind(self) -> None:
        """Make the open part a spool again, as it was at the checkpoint, and forget what came after."""
        if problem := self._changed(self._sizes):
            raise self._cannot_resume(problem)
        path = self._staged("spool")
        extent = self._extent
        if extent.length:
            self._staging.fetch_spool(len(self._sizes), extent.length)
        if not extent.length:
            path.unlink(missing_ok=True)
        elif path.exists() and (length := self._encoder.cut_point(path, extent)) is not None:
            os.truncate(path, length)
            extent.length = length
        else:
            self._recover(path)
        self._staging.mark()
        self._staging.discard(len(self._sizes), keep=path)
        self._published = min(self._published, len(self._sizes))
        self._last = None
        self._ending = False

    def _recover(self, path: LocalPath) -> None:
        """Rebuild the spool at `path` from the first rows of a longer spool, or of the finished part."""
        finished = not path.exists()
        source = self._staging.finished(len(self._sizes)) if finished else path
        if not source.exists() and self._last is not None:
            raise self._cannot_resume(f"{self._location.file(len(self._sizes))} is missing")
        if not source.exists():
            raise self._cannot_resume(f"the unfinished rows in {self._staging.work} are missing")
        draft = self._staging.spool_draft()
        try:
            with draft.open("wb") as file, source.local_copy() as copy:
                spool = Spool(file)
                try:
                    self._encoder.recover(copy, finished, self._extent, spool)
                except (OSError, ValueError, EOFError, zlib.error) as error:
                    if getattr(error, "errno", None):
                        raise
                    raise self._cannot_resume(f"{source} cannot be read ({error})") from error
            if spool.extent.digest != self._extent.digest:
                raise self._cannot_resume(f"{source} has been changed")
            self._staging.replace_spool(len(self._sizes), draft)
        finally:
            draft.unlink(missing_ok=True)
        self._extent.length = spool.extent.length

    def _cannot_resume(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"cannot go on writing {self._location.shown}: {problem} since the checkpoint; "
            "put it back, or start again with a new run folder and overwrite=True"
        )
