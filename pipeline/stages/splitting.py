"""`split`: a fixed share of the records, for training, validation and test sets that never overlap."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from pipeline.data import columns
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.nodes import Definition, Operator, Source, Stage
from pipeline.registry import register


@register
class Split(Stage, kind="split"):
    """Keep a fixed share of the records, chosen by a hash of their keys.

    The same records are kept in every epoch and shard, with any shuffle and seed. So `split(0, 0.8)` keeps
    about 80% of them, and `split(0.8, 1)` keeps exactly the others. In YAML, write `split: [0, 0.8]`.

    Args:
        start: Where the share starts, on a scale from 0 to 1; or the pair (start, stop).
        stop: Where the share ends.

    Example:
        data = Pipeline(range(1000), shuffle=True)
        training, validation = data.split(0, 0.8), data.split(0.8, 1)
    """

    removes_items = True
    keeps_fields = True
    start: float | tuple[float, float]
    stop: float | None = None

    def bounds(self) -> tuple[float, float]:
        if isinstance(self.start, tuple) and self.stop is None:
            return self.start
        if isinstance(self.start, tuple) or self.stop is None:
            raise self.refuse("needs a start and a stop: split(0, 0.8), or in YAML split: [0, 0.8]", "start")
        return self.start, self.stop

    def validate(self) -> None:
        start, stop = self.bounds()
        if not 0 <= start < stop <= 1:
            raise self.refuse(f"needs 0 <= start < stop <= 1, not {start} and {stop}", "start")

    def batching(self, upstream: Batching | None) -> None:
        if upstream is not None:
            raise self.refuse("its input is in batches, whose records change with the order; put split first")

    def prepare(self, context: Context) -> Operator:
        self._refuse_if_rows_move(context.upstream)
        self._refuse_if_nested(context.upstream)
        for node in context.upstream.nodes():
            if isinstance(node, Stage) and node.token_padding() is not None:
                raise self.refuse(f"each row after {node.kind} holds several records; put split before it")
            if isinstance(node, Source) and node.reorders_itself():
                raise self.refuse(
                    "the source chooses its own order, so a row's number does not say which record it is; "
                    "let the pipeline shuffle, or use filter on a field that identifies the record"
                )
        return super().prepare(context)

    def _refuse_if_rows_move(self, pipeline: Definition) -> Batching | None:
        """Refuse a `map` or `flat_map` of batches before the split. Returns how `pipeline` is batched."""
        inputs = [*map(self._refuse_if_rows_move, pipeline.source.inputs())]
        batching = next(filter(None, inputs), None)
        for stage in pipeline.stages:
            if batching is not None and getattr(stage, "action", "filter") != "filter":
                raise self.refuse(
                    f"the {stage.kind} of batches before it may move or drop rows, which then pass for other "
                    "records; put split before the batching"
                )
            batching = stage.batching(batching)
        return batching

    def _refuse_if_nested(self, pipeline: Definition) -> None:
        for stage in reversed(pipeline.stages):
            if getattr(stage, "action", None) == "flat_map":
                return
            if isinstance(stage, Split):
                (low, high), (start, stop) = stage.bounds(), self.bounds()
                start, stop = (low + share * (high - low) for share in (start, stop))
                raise self.refuse(
                    "its range would be of all the records, not of those that the earlier split keeps; "
                    f"replace the two with split({start:g}, {stop:g})"
                )
        for inner in pipeline.source.inputs():
            self._refuse_if_nested(inner)

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        start, stop = self.bounds()
        for chunk in chunks:
            places = (chunk.keys.hashes() >> np.uint64(11)) / 2.0**53
            yield from keeping(chunk, np.flatnonzero((start <= places) & (places < stop)))


def keeping(chunk: Chunk, kept: np.ndarray[Any, Any]) -> Iterator[Chunk]:
    """The items of `chunk` at the rising indexes `kept`, and then the position past any others."""
    if len(kept):
        yield _only(chunk, kept)
    if not len(kept) or kept[-1] + 1 < len(chunk):
        yield Chunk.empty(chunk.place(len(chunk)))


def _only(chunk: Chunk, kept: np.ndarray[Any, Any]) -> Chunk:
    marks = chunk.marks
    return Chunk(
        columns.take(chunk.data, kept),
        chunk.keys.take(kept),
        lambda i: marks(int(kept[i - 1]) + 1 if i else int(kept[0])),
    )
