"""`find_leak`: notices a `take`, `skip` or `split` that fails to keep evaluation records out of training."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Definition, Source, Stage
from pipeline.stages.batching import Batch
from pipeline.stages.flow import Skip, Take
from pipeline.stages.shuffling import ShuffleBuffer
from pipeline.stages.splitting import Split
from pipeline.stages.unbatching import Unbatch


@dataclasses.dataclass
class _Slice:
    """The items, from `start` to `stop`, that `skip` and `take` leave of a stream.

    `used` is false until there is such a stage. The other fields say what happened to the stream before it:
    it was shuffled, repeated for several epochs, thinned by a filter or a split, or sharded.
    """

    start: int = 0
    stop: float = math.inf
    used: bool = False
    shuffled: bool = False
    repeated: bool = False
    selected: bool = False
    shard: tuple[int, int] = (0, 1)


@dataclasses.dataclass
class _SourceUse:
    """How a pipeline reads one source. Each of `slices` is taken from what the one before has left."""

    source: Source
    slices: list[_Slice]
    selections: list[Stage]


def find_leak(training: Definition, evaluation: Definition) -> str | None:
    """Return the reason why evaluation records would leak into training, or None if none would.

    If both pipelines start at the same item, the user is taken to be evaluating on training data on purpose.
    """
    for trained in _source_uses(training):
        for held in _source_uses(evaluation):
            if (reason := _split_overlap(trained, held)) and _same_data(trained.source, held.source):
                return reason
            if trained.selections and held.selections and not _same(trained.selections, held.selections):
                continue
            if (reason := _slice_overlap(trained.slices, held.slices)) and _same_data(
                trained.source, held.source
            ):
                return f"take and skip do not keep its records out of training, because {reason}"
    return None


def _split_overlap(trained: _SourceUse, held: _SourceUse) -> str | None:
    """Return a message if the `split` ranges of the two pipelines partly overlap, and else None.

    A range that lies wholly inside the other is taken as a deliberate sample.
    """
    ranges = [[s.bounds() for s in each.selections if isinstance(s, Split)] for each in (trained, held)]
    for pair in zip(*ranges, strict=False):
        (start, stop), (later, end) = sorted(pair)
        if start < later < stop < end:
            return f"its split and that of training share the records from {later:g} to {stop:g}"
    return None


def _slice_overlap(trained: list[_Slice], held: list[_Slice]) -> str | None:
    """Return the reason why the two pipelines' slices could hold the same records, or None."""
    for pair in zip(trained, held, strict=False):
        first, second = sorted(pair, key=lambda part: part.start)
        if first.start == second.start:
            continue
        if first.shuffled or second.shuffled:
            return "they count items in a shuffled order, which differs by epoch and by seed"
        if first.shard != second.shard:
            return "they count the items of different shards"
        if second.repeated:
            return "skip leaves items out of the first epoch only"
        if first.selected and not second.selected:
            return "only one of them counts items after a filter"
        if first.stop > second.start:
            return f"the items from {second.start} on are in both"
        return None
    return None


def _source_uses(pipeline: Definition) -> Iterator[_SourceUse]:
    use = _source_use(pipeline.absorbed())
    use.slices = [part for part in use.slices if part.used]
    yield use
    for branch in use.source.inputs():
        yield from _source_uses(branch)


def _source_use(pipeline: Definition) -> _SourceUse:
    source = pipeline.source
    use = _source_use(source.inputs()[0]) if source.kind == "cache" else _SourceUse(source, [_Slice()], [])

    def next_slice() -> _Slice:
        if (last := use.slices[-1]).used:
            use.slices.append(_Slice(shuffled=last.shuffled, repeated=last.repeated))
        return use.slices[-1]

    part = next_slice()
    rows = 1
    part.shuffled |= pipeline.shuffle
    part.repeated |= pipeline.epochs != 1
    part.shard = pipeline.shard or part.shard
    for stage in pipeline.stages:
        part = use.slices[-1]
        if isinstance(stage, Take):
            part.stop = min(part.stop, part.start + stage.n * rows)
            part.used = True
        elif isinstance(stage, Skip):
            part.start += stage.n * rows
            part.used = True
        elif isinstance(stage, Batch | Unbatch):
            rows = rows * stage.size if isinstance(stage, Batch) else 1
        elif stage.removes_items:
            use.selections.append(stage)
            next_slice().selected = True
        elif isinstance(stage, ShuffleBuffer) or not getattr(stage, "ordered", True):
            next_slice().shuffled = True
    return use


def _same_data(one: Source, other: Source) -> bool:
    """Return True if two sources read the same records. File sources are compared by path alone."""
    if hasattr(one, "path") and hasattr(other, "path"):
        return _paths(one.path) == _paths(other.path)
    return _same(one, other)


def _paths(path: Any) -> list[str]:
    return sorted(map(os.path.abspath, [path] if isinstance(path, str | os.PathLike) else path))


def _same(one: Any, other: Any) -> bool:
    """Whether two declarations, or two of their options, are known to be equal."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Declaration):
        return all(
            _same(getattr(one, name), getattr(other, name)) for name in one.options() if name != "name"
        )
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    return isinstance(one, str | bytes | int | float | range | os.PathLike) and bool(one == other)
