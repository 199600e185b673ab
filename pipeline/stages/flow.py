"""`take`, `skip` and `prefetch`: stages that pass items on as they are."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Generator, Iterator
from typing import Annotated, Any

from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.nodes import Lane, Stage
from pipeline.definition.options import Count, Role, Size
from pipeline.errors import DataError
from pipeline.registry import register


class _Counting(Stage):
    """A stage that counts `n` items. In a lane, `n` may be that lane's share of the number."""

    keeps_fields = True
    counts_items = True
    n: Count
    is_share: bool = dataclasses.field(default=False, kw_only=True, metadata={"option": False})

    def in_lane(self, lane: Lane) -> Stage:
        return dataclasses.replace(self, n=lane.share(self.n), is_share=not lane.makes_parts)

    def _report(self, count: int, context: Context) -> None:
        """Say how many items this lane had for its share. More than `n` means that it had some to spare."""
        if self.is_share:
            context.shared("shares", _LaneShares).add(self, count, context)


class _LaneShares:
    """Fails the run if a lane falls short of its share while another has enough."""

    def __init__(self) -> None:
        self._short: dict[int, tuple[int, int]] = {}
        self._most = -1

    def add(self, stage: _Counting, count: int, context: Context) -> None:
        if count < stage.n:
            self._short[context.shard[0]] = count, stage.n
        else:
            self._most = max(self._most, count)
        if not self._short:
            return
        lane = min(self._short, key=self._short.__getitem__)
        had, share = self._short[lane]
        fault = (
            f"lane {lane} of {context.lanes} had only {had} of the {share} items that it was to {stage.kind}"
        )
        advice = f"lower the number, or put cache before the {stage.kind}, which evens the lanes out"
        # Lanes that nothing has filtered differ by one item, and one falls short only if all run out.
        leeway = all(each.length(1) is not None for each in context.upstream.stages)
        if self._most > had + leeway:
            raise DataError(f"{fault}, and the lanes that have more cannot make up for it; {advice}")
        if len(self._short) == context.local_lanes < context.lanes:
            context.warn(
                f"{fault}, and the lanes of other hosts cannot make up for it; if they have more, {advice}"
            )


@register
class Take(_Counting, kind="take"):
    """End after the first `n` items, and stop the stages before this one.

    Args:
        n: How many items to keep, over all epochs. Lanes share it out.

    Example:
        Pipeline(range(10), epochs=None).take(25)
    """

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        taken = state or 0
        while taken < self.n and (chunk := next(chunks, None)) is not None:
            chunk = chunk.slice(0, self.n - taken)
            yield chunk.with_state(context.name, functools.partial(operator.add, taken))
            taken += len(chunk)
        self._report(taken, context)

    def length(self, upstream: int) -> int:
        return min(upstream, self.n)

    def batch_rows(self, downstream: int | None) -> int | None:
        return downstream

    def bound(self) -> int:
        return self.n


@register
class Skip(_Counting, kind="skip"):
    """Leave out the first `n` items.

    Args:
        n: How many items to leave out, over all epochs. Lanes share it out.

    Example:
        Pipeline(range(10)).skip(3)
    """

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        skipped = state or 0
        has_passed = False
        for chunk in chunks:
            count = min(self.n - skipped, len(chunk))
            skipped += count
            if count < len(chunk) and not has_passed:
                has_passed = True
                self._report(self.n + 1, context)
            yield chunk.slice(count, len(chunk)).with_state(context.name, lambda _, skipped=skipped: skipped)  # type: ignore[misc]
        if skipped < self.n:
            self._report(skipped, context)

    def length(self, upstream: int) -> int:
        return max(0, upstream - self.n)


@register
class Prefetch(Stage, kind="prefetch"):
    """Run the stages before this one in a thread of their own, ahead of the stages after it.

    Args:
        size: The most items that may wait. They are also limited to 1 GiB.

    Example:
        Pipeline(range(100)).map(np.sqrt).batch(10).prefetch(4)
    """

    keeps_fields = True
    size: Annotated[Size, Role.TUNING] = 2

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        with contextlib.closing(context.feed(chunks, items=self.size)) as feed:
            yield from feed

    def in_lane(self, lane: Lane) -> Stage:
        return dataclasses.replace(self, size=lane.buffer(self.size))

    def batch_rows(self, downstream: int | None) -> int | None:
        return downstream

    def length(self, upstream: int) -> int:
        return upstream
