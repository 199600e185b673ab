"""A group of per-item stages in an eager run: no workers and no timeouts, whatever it asked for."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterator
from typing import Any

from pipeline.data.chunk import Chunk
from pipeline.data.position import with_counts
from pipeline.definition.context import Eager
from pipeline.engine.stream import Stream
from pipeline.engine.workers.calls import children_of, run_calls
from pipeline.engine.workers.dispatch import Dispatcher
from pipeline.engine.workers.fused import FusedStages
from pipeline.engine.workers.results import StageCall
from pipeline.engine.workers.threads import ThreadExecutor


def run_eagerly(group: FusedStages, eager: Eager, upstream: Stream, state: Any) -> Generator[Chunk]:
    if group.is_async:
        group.calls = [call._replace(function=_blocking(call, eager)) for call in group.calls]
    group.set_workers(1)
    for context in group.contexts:
        context.meter.use_workers(context.meter.runner or "thread", pool=None, tuned=False)
    if group.ordered:
        return group.run_inline(upstream)
    return _InOrder(group, ThreadExecutor(group), state).run(upstream)


class _InOrder(Dispatcher):
    """An unordered stage keeps its kind of position, so that a run can go on with workers or without."""

    def run(self, upstream: Stream) -> Generator[Chunk]:
        group, order = self._group, self._unordered
        assert order is not None
        for chunk, start, skips, _ in self._tasks(upstream):
            pieces = run_calls(group.calls, chunk.rows(), chunk.keys, skips, group)
            yield from group.chunks(map(group.account, pieces), order.hand_on(start))
        if (end := order.end()) is not None:
            counts = {group.calls[0].name: group.counts[0]}
            yield Chunk.empty(lambda: with_counts(end, counts))


def _blocking(call: StageCall, eager: Eager) -> Callable[..., Any]:
    async def outputs(item: Any, extra: dict[str, Any]) -> AsyncIterator[Any]:
        result = call.function(item, **extra)
        if inspect.isawaitable(result):
            result = await result
        if call.action != "flat_map":
            yield result
        elif isinstance(result, AsyncIterable):
            async for child in result:
                yield child
        else:
            for child in children_of(result):
                yield child

    def function(item: Any, **extra: Any) -> Any:
        results: Iterator[Any] = eager.iterate(outputs(item, extra))
        if call.action == "flat_map":
            return results
        (result,) = results
        return result

    return function
