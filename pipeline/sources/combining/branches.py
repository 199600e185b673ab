"""The combining sources share this code, which applies the outer options to each branch and reads it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pipeline.data import columns, randomness
from pipeline.data.batches import Batching
from pipeline.data.chunk import Block, Chunk, Marks, Position, Stopped
from pipeline.data.dealing import Deal
from pipeline.data.journal import Journal
from pipeline.data.keys import NO_KEYS, READING_EPOCHS
from pipeline.data.schema import Schema
from pipeline.data.tallies import TALLIES, KeptTallies, Resumed, Tallies, furthest_tallies
from pipeline.definition.context import Branch, Context
from pipeline.definition.declaration import caller
from pipeline.definition.nodes import Definition, Lane, NoItems, Reader, Source, Stage
from pipeline.definition.options import Count, Size
from pipeline.sources.objects.source import as_source

_WHOLE = "#unsharded"

ENDED = "ended"


class Combination(Source):
    """A source that is made of other pipelines.

    Args:
        pipelines: The pipelines to read, each with its own stages and options. A bare source stands for a
            pipeline without stages. They must all give single items, or all give batches that are padded
            alike.
    """

    keeps_tally: ClassVar[bool] = False
    """Whether its states count what it has drawn, as those of a `mix` do."""

    pipelines: Sequence[Definition]

    def __post_init__(self) -> None:
        if isinstance(self.pipelines, list | tuple):
            where = self.where or caller()
            wrapped = [
                entry if isinstance(entry, Definition) else Definition(as_source(entry, where), where=where)
                for entry in self.pipelines
            ]
            object.__setattr__(self, "pipelines", wrapped)
        super().__post_init__()

    def validate(self) -> None:
        if not self.pipelines:
            raise self.refuse("needs at least one pipeline", "pipelines")
        labels = self.labels()
        for label, pipeline in zip(labels, self.pipelines, strict=True):
            if pipeline.lanes:
                raise self.refuse(f'lanes is set on pipeline "{label}"; set it on the outermost pipeline')
            if labels.count(label) > 1:
                raise self.refuse(f'two of its pipelines are named "{label}"', "pipelines")

    def inputs(self) -> Sequence[Definition]:
        return self.pipelines

    def labels(self) -> list[str]:
        return [pipeline.name or str(i) for i, pipeline in enumerate(self.pipelines)]

    def branches(self, context: Context) -> list[Branch]:
        return [self.branch(index, context) for index in range(len(self.pipelines))]

    def branch(self, index: int, context: Context, *, sharded: bool = True) -> Branch:
        label = self.labels()[index]
        return context.branch(self._adapt(self.pipelines[index], label, context, sharded), label)

    def leaves_rest_unread(self) -> bool:
        """Whether some records would never be read if every epoch started this source from the beginning."""
        return any(map(leaves_rest_unread, self.pipelines))

    def seed_for(self, pipeline: Definition, label: str, context: Context) -> int:
        if not context.seed and not context.shuffle:
            return pipeline.seed
        return int(randomness.stable(context.seed, pipeline.seed, label).randint(2**31))

    def share_at(self, pipeline: Definition) -> int | None:
        """Return how many stages of a branch run before it is sharded, or `None` if its source shards it."""
        counting = [i for i, stage in enumerate(pipeline.stages) if stage.counts_items]
        return counting[-1] + 1 if counting else None

    def _adapt(self, pipeline: Definition, label: str, context: Context, sharded: bool) -> Definition:
        """`pipeline` with the outer `seed`, `shuffle`, `shard` and `max_errors` applied to it."""
        changes: dict[str, Any] = {"seed": self.seed_for(pipeline, label, context)}
        counting = None
        for stage in pipeline.stages:
            if stage.becomes_source:
                counting = None
            elif stage.counts_items:
                counting = stage.kind
        if context.shuffle and not pipeline.shuffle:
            if counting:
                raise self.refuse(
                    f'shuffle would change which items the {counting} in pipeline "{label}" keeps; end that '
                    f"pipeline with cache, or use shuffle_buffer after the {self.kind}"
                )
            changes["shuffle"] = True
        if (
            not context.shuffle
            and context.epochs != 1
            and context.order_version > 1
            and leaves_rest_unread(pipeline)
        ):
            raise self.refuse(
                f'every epoch starts the mix in pipeline "{label}" anew, so the same records would never be '
                'read; set shuffle=True, or give that mix until="all"'
            )
        if sharded and context.shard[1] > 1:
            if pipeline.shard is not None and pipeline.shard[1] > 1:
                raise self.refuse(f'shard is set both on pipeline "{label}" and around it; keep one of them')
            at = self.share_at(pipeline)
            stages = list(pipeline.stages)
            whole = max(at or 0, cached_stages(stages) if context.lanes > 1 else 0)
            if context.lanes > 1:
                stages[whole:] = [stage.in_lane(Lane(*context.shard)) for stage in stages[whole:]]
            if at is None:
                changes["shard"] = context.shard
            else:
                stages.insert(whole, _Share(*context.shard, epoch_step(pipeline), where=self.where))
            changes["stages"] = stages
        if self.max_errors and not pipeline.source.max_errors:
            changes["source"] = dataclasses.replace(pipeline.source, max_errors=self.max_errors)
        return dataclasses.replace(pipeline, **changes)


def _has_mix(source: Source) -> bool:
    if not isinstance(source, Combination):
        return False
    return source.keeps_tally or any(_has_mix(each.absorbed().source) for each in source.pipelines)


def leaves_rest_unread(pipeline: Definition) -> bool:
    source = pipeline.source
    repeats = not pipeline.shuffle and pipeline.epochs == 1
    return repeats and isinstance(source, Combination) and source.leaves_rest_unread()


def cached_stages(stages: Sequence[Stage]) -> int:
    """How many of `stages` run for all the lanes together: those up to the last `cache`."""
    return max((i + 1 for i, stage in enumerate(stages) if stage.becomes_source), default=0)


def epoch_step(pipeline: Definition) -> int:
    """How many epoch numbers of a branch each outer epoch takes up.

    An endless branch may still end, at a `take`, and its next reading must not repeat the same epochs.
    """
    return pipeline.epochs or READING_EPOCHS


class _Share(Stage, kind="shard"):
    """Keeps one of every `count` items, for a branch whose source cannot be left to pick its shard."""

    keeps_fields = True
    index: Count
    count: Size
    epoch_step: int = dataclasses.field(default=1, metadata={"option": False})

    def length(self, upstream: int) -> int:
        return len(range(self.index, upstream, self.count))

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        seen = state or 0
        # The pipelines of a zip must agree, and have only the outer epoch in common.
        deal = context.deal(context.first_epoch // self.epoch_step, (self.index, self.count))
        for chunk in chunks:
            yield self._pick(chunk, deal, seen, context.name)
            seen += len(chunk)
            yield self._pick(chunk.slice(len(chunk), len(chunk)), deal, seen, context.name)

    def _pick(self, chunk: Chunk, deal: Deal, seen: int, name: str) -> Chunk:
        marks, total = chunk.marks, len(chunk)
        mine = deal.among(seen, total)

        def position(i: int) -> Position:
            passed = int(mine[i - 1] + 1 if i else mine[0] if len(mine) else total)
            return {**marks(passed), name: seen + passed}

        return Chunk(columns.take(chunk.data, mine), chunk.keys.take(mine), position)


def _either(one: Batching, other: Batching) -> Batching:
    """The batching of a stream whose batches come from either of two branches."""
    sizes = {size for each in (one, other) for size in (each.size, *each.padded_to) if size}
    return one._replace(
        size=one.size if one.size == other.size else None,
        padded_to=tuple(sorted(sizes)),
        edited=one.edited or other.edited,
    )


class BranchReader(Reader):
    """The base of the readers of a `Combination`. A subclass implements `blocks`."""

    def __init__(self, source: Combination, context: Context) -> None:
        self.context = context
        self._combination = source
        self._unsharded: dict[int, Branch] = {}
        self.tallies = KeptTallies() if _has_mix(source) else None
        self._resumed = Resumed.at({})
        self._ended_tallies: list[Tallies] = []
        """Those of the branches that have ended, until they are kept."""
        self.labels = source.labels()
        self.branches = source.branches(context)
        self.pipelines = source.pipelines
        self._has_inner_mix = [_has_mix(branch.definition.source) for branch in self.branches]
        self.live = self.drains = any(branch.live for branch in self.branches)
        self.batching = self.branches[0].batching
        for label, branch in zip(self.labels, self.branches, strict=True):
            mine, first = branch.batching, self.batching
            if mine is not None and first is not None and mine.mask_field == first.mask_field:
                self.batching = _either(first, mine)
            elif mine != first:
                raise source.refuse(
                    f'pipelines "{self.labels[0]}" and "{label}" must both give single items, or both '
                    "batches that are padded alike"
                )

    def identity(self) -> Mapping[str, Any]:
        return {
            f"{label}.{name.removeprefix(f'{self.context.name}/{label}/')}": value
            for label, branch in zip(self.labels, self.branches, strict=True)
            for name, value in branch.identity().items()
        }

    def schema(self) -> Schema:
        return Schema.union([branch.schema() for branch in self.branches])

    def resume(self, resumed: Resumed) -> None:
        self._resumed = resumed._replace(readings=self.total_epochs(resumed))
        for branch in self.branches:
            branch.resume(self._resumed)

    def total_epochs(self, resumed: Resumed) -> float:
        """How many epochs this source has in the whole run."""
        return resumed.readings * (math.inf if self.context.epochs is None else self.context.epochs)

    def read(self, epoch: int, state: Any) -> Generator[Block]:
        try:
            blocks = self.blocks(epoch, state)
            yield from self._keeping_tallies(blocks, state) if any(self._has_inner_mix) else blocks
        except Stopped:
            self.context.check()
            if not (self.drains and self.context.stopping):
                raise

    def _keeping_tallies(self, blocks: Generator[Block], state: Any) -> Generator[Block]:
        """Yield `blocks`, then keep the tallies of the inner mixes, whose states end with the epoch."""
        end: Callable[[], Any] = lambda: state  # noqa: E731
        with contextlib.closing(blocks):
            for block in blocks:
                end = functools.partial(block.state, len(block.data))
                yield block
        self._ended_tallies.append(furthest_tallies(end()))
        self._keep_ended_tallies()

    def _keep_ended_tallies(self) -> None:
        while self.tallies is not None and self._ended_tallies:
            self.tallies.keep(self._ended_tallies.pop())

    def blocks(self, epoch: int, state: Any) -> Generator[Block]:
        """As `read`, but it may raise `Stopped` when the run is asked to stop."""
        raise NotImplementedError

    def restart(self, state: Any) -> Any:
        """Return the branches' positions to restart from. Only those of live branches are reset."""
        places = list(state)
        for index, branch in enumerate(self.branches):
            if branch.live:
                places[index] = branch.restart(state[index]) if isinstance(state[index], dict) else None
        return places

    def total_length(self) -> int | None:
        lengths = [branch.length() for branch in self.branches]
        return None if None in lengths else sum(filter(None, lengths))

    def open_branch(self, index: int, epoch: int, position: Position | None) -> Generator[Chunk]:
        """The chunks of one reading of a branch. A mix in it counts on from its earlier readings."""
        if self.tallies is None or not self._has_inner_mix[index]:
            yield from self._read_branch(index, epoch, position)
            return
        position = position or {TALLIES: self.tallies.within(f"{self.context.name}/{self.labels[index]}/")}
        end: Callable[[], Position] = dict
        with contextlib.closing(self._read_branch(index, epoch, position)) as chunks:
            for chunk in chunks:
                end = chunk.place(len(chunk))
                yield chunk
        self._ended_tallies.append(furthest_tallies([position, end()]))
        # The branches of a `merge` work ahead, and a position must not include what they have not handed on.
        if not self._combination.follows_timing():
            self._keep_ended_tallies()

    def _read_branch(self, index: int, epoch: int, position: Position | None) -> Generator[Chunk]:
        first_epoch = epoch * epoch_step(self.pipelines[index])
        whole = position is not None and _WHOLE in position
        if not whole:
            try:
                yield from self.branches[index].open(position, first_epoch)
            except NoItems:
                if self.context.shard[1] == 1:
                    raise
                whole = True
        if whole:
            # The branch has fewer records than there are shards, and this shard got none. It repeats for
            # ever, so this shard may read all of it.
            if index not in self._unsharded:
                self._unsharded[index] = self._combination.branch(index, self.context, sharded=False)
                self._unsharded[index].resume(self._resumed)
            with contextlib.closing(self._unsharded[index].open(position, first_epoch)) as chunks:
                yield from (chunk.with_state(_WHOLE, lambda _: True) for chunk in chunks)
        # A source that is asked to stop may end early, and that must not pass for the end of its data.
        if self.context.stopping:
            raise Stopped


class BranchCursor:
    """Takes any number of items at a time from a branch, which it opens when first needed.

    `state` is `None` at the start, a position, or `ENDED`. `ready` is the chunk of items that have been
    computed and not yet taken; its marks give the position after each of them.
    """

    def __init__(self, opener: Callable[[Position | None], Generator[Chunk]], state: Any) -> None:
        self._opener = opener
        self._chunks: Generator[Chunk] | None = None
        self.ended: bool = state == ENDED
        self.ready = self._whole = _standing_at(state)
        self._taken = 0
        self._start = state

    @property
    def fresh(self) -> bool:
        """Whether the cursor is at the start of a branch that has not been opened."""
        return self._start is None and self._chunks is None

    def pull(self) -> bool:
        """Make sure that `ready` has an item, and return `False` if the branch has ended instead."""
        while not len(self.ready) and not self.ended:
            self._chunks = self._chunks or self._opener(self._start)
            chunk = next(self._chunks, None)
            self.ended = chunk is None
            self.ready = _standing_at(ENDED) if chunk is None else chunk
            self._whole = self.ready
            self._taken = 0
        return not self.ended

    def take(self, count: int) -> Chunk:
        """The next `count` items, which must be ready."""
        taken, whole = self.ready.slice(0, count), self._whole
        self._taken += count
        if self._taken < len(whole):
            self.ready = whole.slice(self._taken, len(whole))
        else:
            self.ready = self._whole = Chunk.empty(whole.place(len(whole)))
        return taken

    def close(self) -> None:
        if self._chunks is not None:
            self._chunks.close()


def _standing_at(state: Any) -> Chunk:
    return Chunk([], NO_KEYS, lambda _: state)


class Openings:
    """Records the start position of each branch whose order depends on timing, so a resume can repeat it.

    A stage that holds items resumes from an earlier position than the consumer's, and needs its input in the
    same order again. A branch whose order depends on timing records that order in its own positions. But if
    the branch was not yet open at the earlier position, nothing there would refer to that record. So a
    position also lists the start positions of the branches that were opened after it.
    """

    def __init__(self, reader: BranchReader) -> None:
        self._reader = reader
        self._timed = [any(node.follows_timing() for node in each.nodes()) for each in reader.pipelines]
        self._journal = Journal()
        self._restored: dict[tuple[int, int], Position] = {}

    def restore(self, opened: Sequence[Any]) -> None:
        """Restore the starts that a position of an earlier run lists."""
        self._restored = {(epoch, index): position for epoch, index, position in opened}

    def open(self, epoch: int, index: int, position: Position | None) -> Generator[Chunk]:
        """The chunks of one branch in one epoch."""
        return self._reader.open_branch(index, epoch, position or self._restored.get((epoch, index)))

    def note(self, epoch: int, index: int, marks: Marks) -> None:
        """Record a branch's start from its first chunk's `marks`. Call it before making a position in it."""
        if self._timed[index]:
            self._journal.record((epoch, index, marks))
            # The journal keeps its last entry alive, and marks keep every later choice of their branch in
            # memory. An empty last entry lets them be freed.
            self._journal.record(None)

    def from_now(self, epoch: int) -> Callable[[], list[Any]]:
        """A function that gives the starts of the branches opened between now and its call."""
        journal, entry, restored = self._journal, self._journal.last, self._restored

        def opened() -> list[Any]:
            starts = {(at, index): marks(0) for at, index, marks in filter(None, journal.since(entry))}
            return [[*key, start] for key, start in {**restored, **starts}.items() if key[0] >= epoch]

        return opened
