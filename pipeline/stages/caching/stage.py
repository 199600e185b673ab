"""`cache`: runs the start of a pipeline once, and reads the result in every epoch."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import zlib
from collections.abc import Callable, Generator
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pipeline.checkpoint.facts import fixed
from pipeline.data.chunk import Block, Marks, Position, Stopped
from pipeline.data.columns import Data
from pipeline.data.dealing import Deal
from pipeline.data.keys import READING_EPOCHS, Index, Key, Keys
from pipeline.data.schema import Schema
from pipeline.data.unread import ClusterWorkers, Delegable, Loader
from pipeline.definition.context import Context
from pipeline.definition.functions import keywords
from pipeline.definition.item_stage import ItemStage, on_cluster
from pipeline.definition.nodes import Definition, Reader, Source, Stage
from pipeline.definition.options import OnePath, Role, Size
from pipeline.errors import DataError, StageError
from pipeline.registry import register
from pipeline.sources.combining.branches import leaves_rest_unread
from pipeline.sources.indexed import IndexedReader
from pipeline.stages.batching import Batch
from pipeline.stages.caching.bucket import cache_in
from pipeline.stages.caching.memory import MemoryCache
from pipeline.stages.caching.reading import load

_SAMPLED_KEYS = 16
_WITHOUT_DRAWS = ("select", "batch", "unbatch", "take", "skip", "prefetch", "bucket", "pack", "unique")


@register
class Cache(Stage, kind="cache"):
    """Run everything before it once, and keep the items in memory or on disk.

    What comes before runs as one unshuffled epoch. The pipeline's `shuffle` and `epochs` then apply to the
    cached items, which keep their keys. So a function with `rng` before a cache draws once for each record,
    not once in each epoch.

    A disk cache is rebuilt when the data, the stages, their code or anything that the code uses changes.

    Args:
        path: A folder, or the URL of an object store, that keeps the items for later runs too. Without it
            they are kept in memory.
        version: Change it to rebuild a disk cache. It is required if the stages use something that cannot
            be fingerprinted, such as a database connection.
        max_bytes: The most memory that a cache without `path` may take. Beyond that the run fails.

    Example:
        Pipeline(range(100), shuffle=True, epochs=3).map(np.sqrt).cache().batch(10)
    """

    path: Annotated[OnePath | None, Role.TUNING] = None
    _: KW_ONLY
    version: str | int | None = None
    max_bytes: Annotated[Size, Role.TUNING] = 4 << 30

    def validate(self) -> None:
        self.require_location("path", "a cache")

    def absorb(self, upstream: Definition) -> Definition:
        # If the source is files and no stage uses randomness, one cache can serve every seed.
        seed = upstream.seed if _may_draw(upstream) else 0
        once = dataclasses.replace(self._in_order(upstream), shuffle=False, epochs=1, seed=seed)
        source = _Cached(once, self.path, self.version, self.max_bytes, name=self.name, where=self.where)
        return dataclasses.replace(upstream, source=source, stages=())

    def _in_order(self, pipeline: Definition) -> Definition:
        """Return `pipeline` changed so that its order does not depend on timing, or refuse it.

        A position is an index into the cache, so a rebuilt cache must have the same order.
        """
        source = pipeline.source
        if source.follows_timing():
            raise self.refuse(
                f"the order of a {source.kind} depends on timing; use concat, or cache each of its pipelines"
            )
        if hasattr(source, "pipelines"):
            source = dataclasses.replace(source, pipelines=[*map(self._in_order, source.pipelines)])
        return dataclasses.replace(pipeline, source=source, stages=[*map(_untimed, pipeline.stages)])


def _untimed(stage: Stage) -> Stage:
    if isinstance(stage, ItemStage):
        return dataclasses.replace(stage, ordered=True)
    return dataclasses.replace(stage, timeout=None) if isinstance(stage, Batch) else stage


def _takes_rng(stage: Stage) -> bool:
    return isinstance(stage, ItemStage) and "rng" in keywords(stage.function(), 1)


def _may_draw(pipeline: Definition) -> bool:
    return not hasattr(pipeline.source, "path") or any(
        _takes_rng(stage) if isinstance(stage, ItemStage) else stage.kind not in _WITHOUT_DRAWS
        for stage in pipeline.stages
    )


class _Cached(Source, kind="cache"):
    """The source that takes the place of a `cache` stage and of everything before it."""

    upstream: Annotated[Definition, Role.TUNING]
    folder: Annotated[OnePath | None, Role.TUNING]
    version: str | int | None
    max_bytes: Annotated[Size, Role.TUNING]
    on_read: tuple[Callable[[str], None], ...] = dataclasses.field(default=(), metadata={"option": False})

    def open(self, context: Context) -> Reader:
        if context.lanes == 1:
            return _CacheReader(self, context)
        # A lane with a cache of its own would keep the same records for ever, however few they were.
        whole = dataclasses.replace(self, upstream=dataclasses.replace(self.upstream, shard=None, lanes=None))
        reader = copy.copy(context.shared("cache", lambda: _CacheReader(whole, context)))
        reader.context = context
        return reader

    def inputs(self) -> list[Definition]:
        return [self.upstream]


class _CacheReader(IndexedReader, Delegable):
    """Reads the cache, and fills it first if need be.

    Its state is `[items done, the cache's length, a checksum of some keys]`, or while it fills,
    `[items done, the upstream position]`. With `lanes`, it holds the items of all the lanes, and is filled
    before any of them is read.
    """

    def __init__(self, source: _Cached, context: Context) -> None:
        super().__init__(context, total=0)
        self._source = source
        self._disk = None if source.folder is None else cache_in(source.folder, source, context)
        listeners = (*source.on_read, *([self._disk.new_notes.note_file] if self._disk else []))
        self._has_all_lanes = context.lanes > 1
        upstream = self._reporting_files(source.upstream, listeners)
        self._branch = context.branch(upstream, "", in_lane=not self._has_all_lanes)
        if self._branch.live:
            raise source.refuse("a live source can be read only once, so there is nothing to cache it for")
        whole = all(stage.bound() is None for stage in source.upstream.stages)
        if whole and context.repeats and context.order_version > 1 and leaves_rest_unread(source.upstream):
            raise source.refuse(
                "it would hold one epoch of a mix, so the records that this leaves unread would never come; "
                'cache each pipeline of the mix, or give the mix until="all"'
            )
        self.batching = self._branch.batching
        if self.batching is not None and context.shuffle:
            context.warn(
                "shuffle reorders the cached batches but not the rows in them; put cache before batch"
            )
        max_bytes = source.max_bytes // (1 if self._has_all_lanes else context.local_lanes)
        self._store = MemoryCache(max_bytes) if self._disk is None else self._disk
        if self._disk is not None:
            self._disk.find(source.upstream, self.identity(), source.version)

    def _reporting_files(
        self, pipeline: Definition, listeners: tuple[Callable[[str], None], ...]
    ) -> Definition:
        """Copy `pipeline` so that its nodes call `listeners` with each file that they open for an item."""

        def reporting(node: Any) -> Any:
            if hasattr(node, "pipelines"):
                inner = [self._reporting_files(each, listeners) for each in node.pipelines]
                return dataclasses.replace(node, pipelines=inner)
            if not (listeners and hasattr(node, "on_read")):
                return node
            if on_cluster(node):
                # Workers on other machines cannot add to the notes, nor can their files be checked here.
                unchecked = (_refuse_file,) if self._source.version is None else ()
                return dataclasses.replace(node, on_read=unchecked)
            return dataclasses.replace(node, on_read=listeners)

        return dataclasses.replace(
            pipeline, source=reporting(pipeline.source), stages=[*map(reporting, pipeline.stages)]
        )

    def delegate(self, workers: ClusterWorkers) -> None:
        return None

    def delegate_locally(self) -> Loader | None:
        # Only through /proc can a worker open a file that another run has replaced or deleted.
        if self._disk is None or not os.path.isdir("/proc/self/fd"):
            return None
        self._disk.delegated = True
        return load

    def identity(self) -> dict[str, Any]:
        return fixed(self._branch.identity())

    def schema(self) -> Schema:
        return self._branch.schema()

    def length(self) -> int | None:
        known = self._store.length is not None and not (self._disk and self._disk.is_provisional)
        total = self._store.length if known else self._branch.length()
        return total and self._deal(0).length(total)

    def close(self) -> None:
        self._store.close()
        if self._disk is not None:
            self._disk.release()

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        if epoch:
            self._warn_of_frozen_draws()
        done, mark, *rest = state or (0, None)
        checksum = rest[0] if rest else None
        if done and not isinstance(mark, int):
            # The position was saved while the cache was being filled. A different filling may have rejected
            # other records, so resume the upstream stages instead.
            yield from self._compute(epoch, done, mark)
            return
        if self._disk is not None:
            self._disk.adopt(mark if done else None, self._source.on_read)
        if self._store.length is None:
            if not (self.context.shuffle or done or self._has_all_lanes):
                yield from self._compute(epoch, 0, None)
                return
            for _ in self._compute(epoch, 0, None):
                self.context.check()
        total = self.total = self._store.length or 0
        if done and mark != total:
            self.context.input_changed(f"it had {mark} items when the position was saved and has {total} now")
        elif done and None not in (checksum, self._keys_checksum) and checksum != self._keys_checksum:
            self.context.input_changed("it has other records than when the position was saved")
        for block in super().read(epoch, done):
            yield Block(block.data, block.keys, functools.partial(_serving, done, total, self._keys_checksum))
            done += len(block.data)

    @functools.cached_property
    def _keys_checksum(self) -> int | None:
        """A checksum of some keys from all over the full cache."""
        places = range(0, self.total, self.total // _SAMPLED_KEYS + 1)
        try:
            hashes = [self._store.fetch(range(at, at + 1), None)[1].hashes().tobytes() for at in places]
        except DataError:
            return None  # A damaged record fails the run when its turn comes.
        return zlib.crc32(b"".join(hashes))

    def _deal(self, epoch: int) -> Deal:
        # Without lanes, the stages before the cache have read only this shard.
        return super()._deal(epoch) if self._has_all_lanes else Deal(0, 1)

    def fetch(self, index: Index, epoch: int) -> tuple[Data, Keys]:
        data, keys = self._store.fetch(index, self.context.batch_rows)
        return data, _in_epoch(keys, epoch)

    def _compute(self, epoch: int, done: int, position: Position | None) -> Generator[Block]:
        """Run the stages before the cache, and fill it unless the start of their output is being skipped."""
        with contextlib.ExitStack() as cleanup:
            add = None if done else cleanup.enter_context(self._store.filling())
            for chunk in cleanup.enter_context(contextlib.closing(self._branch.open(position))):
                # A disk cache gives rows back, and columns with missing cells may batch to other dtypes.
                data = chunk.rows() if self._disk else chunk.data
                if add is not None and len(data):
                    add(data, chunk.keys)
                yield Block(
                    data, _in_epoch(chunk.keys, epoch), functools.partial(_filling, done, chunk.marks)
                )
                done += len(chunk)
            # A source that is asked to stop may end early, and that must not pass for the whole data.
            if self.context.stopping:
                raise Stopped

    def _warn_of_frozen_draws(self) -> None:
        for stage in filter(_takes_rng, self._source.upstream.stages):
            advice = "move it after the cache for new ones"
            if stage.kind == "decode_image":
                advice = "for new ones, move random_crop and flip to a second decode_image after the cache"
            self.context.warn(
                f'"{stage.name or stage.default_name()}" draws random numbers but comes before the cache, '
                f"so every epoch gets the same ones; {advice}"
            )


def _refuse_file(path: str) -> None:
    raise StageError(
        f"the cache after this stage cannot tell when {path} changes, because a cluster's worker reads it; "
        "give the cache a version, and change that when the files change"
    )


def _filling(done: int, marks: Marks, i: int) -> list[Any]:
    return [done + i, marks(i)]


def _serving(done: int, total: int, checksum: int | None, i: int) -> list[Any]:
    return [done + i, total, checksum]


def _in_epoch(keys: Keys, epoch: int) -> Keys:
    return _LaterKeys(keys, epoch) if epoch else keys


@dataclasses.dataclass(slots=True, eq=False)
class _LaterKeys(Keys):
    """The cached keys, renumbered for a later epoch. Keys from a sub-pipeline's epochs stay distinct."""

    first: Keys
    epoch: int

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, i: int) -> Key:
        key = self.first[i]
        members = key.members and _LaterKeys(key.members, self.epoch)
        return dataclasses.replace(key, epoch=self.epoch + key.epoch * READING_EPOCHS, members=members)

    def take(self, index: Index) -> Keys:
        return _LaterKeys(self.first.take(index), self.epoch)

    def compact(self) -> Keys:
        return _LaterKeys(self.first.compact(), self.epoch)
