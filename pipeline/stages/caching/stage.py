"""Computing the start of a pipeline once, and reading the result in every epoch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pipeline.data.chunk import Block, Marks, Position, Stopped
from pipeline.data.keys import Index, Key, Keys
from pipeline.data.randomness import Permutation
from pipeline.data.schema import Schema
from pipeline.definition.context import Context
from pipeline.definition.functions import keywords
from pipeline.definition.item_stage import ItemStage, on_cluster
from pipeline.definition.nodes import Definition, Reader, Source, Stage
from pipeline.definition.options import OnePath, Role, Size
from pipeline.errors import StageError
from pipeline.registry import register
from pipeline.sources.combining.branches import leaves_rest_unread
from pipeline.stages.batching import Batch
from pipeline.stages.caching.disk import StoredCache
from pipeline.stages.caching.memory import MemoryStore
from runners import size_of

_BLOCK_ITEMS = 8192
_BLOCK_BYTES = 4 << 20
_BLOCK_SECONDS = 0.004
_INNER_EPOCH_STEP = 1_000_000
_WITHOUT_DRAWS = ("select", "batch", "unbatch", "take", "skip", "prefetch", "bucket", "pack")


@register
class Cache(Stage, kind="cache"):
    """Run everything before it once, and keep the items in memory or, for later runs too, in `path`.

    What comes before runs as one unshuffled epoch; `shuffle` and `epochs` then apply to the cached items,
    which keep their keys. So a function with `rng` before a cache draws once a record, not once an epoch.

    A memory cache fails once it would pass `max_bytes`. A disk cache is rebuilt when the data, the stages,
    their code, anything that it refers to or `version` changes. If some of that cannot be fingerprinted, such
    as a database connection, the cache is refused until it has a `version`.
    """

    path: Annotated[OnePath | None, Role.TUNING] = None
    _: KW_ONLY
    version: str | int | None = None
    max_bytes: Annotated[Size, Role.TUNING] = 4 << 30

    def validate(self) -> None:
        self.require_local("path", "a cache")

    def absorb(self, upstream: Definition) -> Definition:
        # A cache of files that nothing draws from can serve every seed.
        seed = upstream.seed if _may_draw(upstream) else 0
        once = dataclasses.replace(self._in_order(upstream), shuffle=False, epochs=1, seed=seed)
        source = _Cached(once, self.path, self.version, self.max_bytes, name=self.name, where=self.where)
        return dataclasses.replace(upstream, source=source, stages=())

    def _in_order(self, pipeline: Definition) -> Definition:
        """A position is a place in the cache, so a cache that is built again must have the same order."""
        source = pipeline.source
        if source.kind == "merge":
            raise self.refuse(
                "the order of a merge depends on timing; use concat, or cache each of its pipelines"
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
    upstream: Annotated[Definition, Role.TUNING]
    folder: Annotated[OnePath | None, Role.TUNING]
    version: str | int | None
    max_bytes: Annotated[Size, Role.TUNING]
    on_read: tuple[Callable[[str], None], ...] = dataclasses.field(default=(), metadata={"option": False})

    def open(self, context: Context) -> Reader:
        return _CacheReader(self, context)

    def inputs(self) -> list[Definition]:
        return [self.upstream]


class _CacheReader(Reader):
    """Its state is the items done, and then the cache's length or, while filling, the upstream position."""

    def __init__(self, source: _Cached, context: Context) -> None:
        self._source = source
        self._context = context
        self._disk = None if source.folder is None else StoredCache(source, source.folder, context)
        listeners = (*source.on_read, *([self._disk.journal.note_file] if self._disk else []))
        self._branch = context.branch(self._reporting_files(source.upstream, listeners), "")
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
        self._store = MemoryStore(source.max_bytes) if self._disk is None else self._disk
        if self._disk is not None:
            self._disk.find(source.upstream, self._branch.identity(), source.version)

    def _reporting_files(
        self, pipeline: Definition, listeners: tuple[Callable[[str], None], ...]
    ) -> Definition:
        """`pipeline`, in which the nodes that open files named by their items tell `listeners` of them."""

        def reporting(node: Any) -> Any:
            if hasattr(node, "pipelines"):
                inner = [self._reporting_files(each, listeners) for each in node.pipelines]
                return dataclasses.replace(node, pipelines=inner)
            if not (listeners and hasattr(node, "on_read")):
                return node
            if on_cluster(node):
                # Workers on other machines cannot add to the journal, nor can their files be checked here.
                unchecked = (_refuse_file,) if self._source.version is None else ()
                return dataclasses.replace(node, on_read=unchecked)
            return dataclasses.replace(node, on_read=listeners)

        return dataclasses.replace(
            pipeline, source=reporting(pipeline.source), stages=[*map(reporting, pipeline.stages)]
        )

    def identity(self) -> Mapping[str, Any]:
        return self._branch.identity()

    def schema(self) -> Schema:
        return self._branch.schema()

    def length(self) -> int | None:
        known = self._store.length is not None and not (self._disk and self._disk.is_provisional)
        return self._store.length if known else self._branch.length()

    def close(self) -> None:
        self._store.close()

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        if epoch:
            self._warn_of_frozen_draws()
        done, mark = state or (0, None)
        if done and not isinstance(mark, int):
            # Another filling may have set other records aside, so only this position says what comes next.
            yield from self._compute(epoch, done, mark)
            return
        if self._disk is not None:
            self._disk.take_up(mark if done else None, self._source.on_read)
        if self._store.length is None:
            if not self._context.shuffle and not done:
                yield from self._compute(epoch, 0, None)
                return
            for _ in self._compute(epoch, 0, None):
                self._context.check()
        total = self._store.length or 0
        if done and mark != total:
            self._context.input_changed(
                f"it had {mark} items when the position was saved and has {total} now"
            )
        yield from self._serve(epoch, done, total)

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
            if self._context.stopping:
                raise Stopped

    def _serve(self, epoch: int, done: int, total: int) -> Generator[Block]:
        context, size = self._context, 1
        order = Permutation(total, context.seed, "shuffle", epoch) if context.shuffle else None
        while done < total:
            began = time.perf_counter()
            wanted = range(done, min(total, done + size))
            data, keys = self._store.fetch(wanted if order is None else order[wanted])
            growth = min(
                16, _BLOCK_BYTES / size_of(data), _BLOCK_SECONDS / (time.perf_counter() - began + 1e-9)
            )
            size = min(_BLOCK_ITEMS, max(1, int(len(data) * growth)))
            yield Block(data, _in_epoch(keys, epoch), functools.partial(_serving, done, total))
            done += len(data)

    def _warn_of_frozen_draws(self) -> None:
        for stage in filter(_takes_rng, self._source.upstream.stages):
            self._context.warn(
                f'"{stage.name or stage.default_name()}" takes rng but comes before the cache, so every '
                "epoch gets the same draws; move it after the cache for new ones"
            )


def _refuse_file(path: str) -> None:
    raise StageError(
        f"the cache after this stage cannot tell when {path} changes, because a cluster's worker reads it; "
        "give the cache a version, and change that when the files change"
    )


def _filling(done: int, marks: Marks, i: int) -> list[Any]:
    return [done + i, marks(i)]


def _serving(done: int, total: int, i: int) -> list[int]:
    return [done + i, total]


def _in_epoch(keys: Keys, epoch: int) -> Keys:
    return _LaterKeys(keys, epoch) if epoch else keys


@dataclasses.dataclass(slots=True, eq=False)
class _LaterKeys(Keys):
    """The cached keys as they are in a later epoch. Those of a sub-pipeline's own epochs stay apart."""

    first: Keys
    epoch: int

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, i: int) -> Key:
        key = self.first[i]
        members = key.members and _LaterKeys(key.members, self.epoch)
        return dataclasses.replace(key, epoch=self.epoch + key.epoch * _INNER_EPOCH_STEP, members=members)

    def take(self, index: Index) -> Keys:
        return _LaterKeys(self.first.take(index), self.epoch)

    def compact(self) -> Keys:
        return _LaterKeys(self.first.compact(), self.epoch)
