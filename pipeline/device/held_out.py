"""Refusing `take`, `skip` and `split` where they are meant to hold records out for evaluation, and do not."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.definition.declaration import Declaration
from pipeline.definition.nodes import Definition, Source, Stage
from pipeline.stages.splitting import Split

_SELECTING = ("filter", "split")


@dataclasses.dataclass
class _Cut:
    """The items from `start` to `stop` of a stream, and what decides which records those are."""

    start: int = 0
    stop: float = math.inf
    made: bool = False
    shuffled: bool = False
    repeated: bool = False
    selected: bool = False
    shard: tuple[int, int] = (0, 1)


@dataclasses.dataclass
class _Reading:
    """How a pipeline reads one source. Each of `cuts` is made in what the one before has left."""

    source: Source
    cuts: list[_Cut]
    selections: list[Stage]


def find_leak(training: Definition, evaluation: Definition) -> str | None:
    """Why training gets records that seem to be kept for the evaluation, if it does.

    Two pipelines that start at the same item are no split: the evaluation is then of training data by intent.
    """
    for trained in _readings(training):
        for held in _readings(evaluation):
            if (reason := _crossing(trained, held)) and _same_data(trained.source, held.source):
                return reason
            if trained.selections and held.selections and not _same(trained.selections, held.selections):
                continue
            if (reason := _overlap(trained.cuts, held.cuts)) and _same_data(trained.source, held.source):
                return f"take and skip do not keep its records out of training, because {reason}"
    return None


def _crossing(trained: _Reading, held: _Reading) -> str | None:
    """A range that lies within the other is a sample of the training data, by intent."""
    ranges = [[s.bounds() for s in each.selections if isinstance(s, Split)] for each in (trained, held)]
    for pair in zip(*ranges, strict=False):
        (start, stop), (later, end) = sorted(pair)
        if start < later < stop < end:
            return f"its split and that of training share the records from {later:g} to {stop:g}"
    return None


def _overlap(trained: list[_Cut], held: list[_Cut]) -> str | None:
    for pair in zip(trained, held, strict=False):
        first, second = sorted(pair, key=lambda cut: cut.start)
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


def _readings(pipeline: Definition) -> Iterator[_Reading]:
    reading = _read(pipeline.absorbed())
    reading.cuts = [cut for cut in reading.cuts if cut.made]
    yield reading
    for branch in reading.source.inputs():
        yield from _readings(branch)


def _read(pipeline: Definition) -> _Reading:
    source = pipeline.source
    reading = _read(source.inputs()[0]) if source.kind == "cache" else _Reading(source, [_Cut()], [])

    def next_cut() -> _Cut:
        if (last := reading.cuts[-1]).made:
            reading.cuts.append(_Cut(shuffled=last.shuffled, repeated=last.repeated))
        return reading.cuts[-1]

    cut, rows = next_cut(), 1
    cut.shuffled |= pipeline.shuffle
    cut.repeated |= pipeline.epochs != 1
    cut.shard = pipeline.shard or cut.shard
    for stage in pipeline.stages:
        cut = reading.cuts[-1]
        if stage.kind == "take":
            cut.stop = min(cut.stop, cut.start + stage.n * rows)  # type: ignore[attr-defined]
            cut.made = True
        elif stage.kind == "skip":
            cut.start += stage.n * rows  # type: ignore[attr-defined]
            cut.made = True
        elif stage.kind in ("batch", "unbatch"):
            rows = rows * stage.size if stage.kind == "batch" else 1  # type: ignore[attr-defined]
        elif stage.kind in _SELECTING:
            reading.selections.append(stage)
            next_cut().selected = True
        elif stage.kind == "shuffle_buffer" or not getattr(stage, "ordered", True):
            next_cut().shuffled = True
    return reading


def _same_data(one: Source, other: Source) -> bool:
    """The same files are the same records, whichever of their columns are read."""
    if hasattr(one, "path") and hasattr(other, "path"):
        return _paths(one.path) == _paths(other.path)
    return _same(one, other)


def _paths(path: Any) -> list[str]:
    return sorted(map(os.path.abspath, [path] if isinstance(path, str | os.PathLike) else path))


def _same(one: Any, other: Any) -> bool:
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
