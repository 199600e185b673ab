"""The executors that call plain functions in this process: inline, and in a pool of threads."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from pipeline.data.chunk import Stopped
from pipeline.definition.context import Eager
from pipeline.engine.workers.calls import children_of, run_calls
from pipeline.engine.workers.executor import Executor, WorkItem
from pipeline.engine.workers.instances.local import Instances
from pipeline.engine.workers.instances.threads import KeptThreads
from pipeline.engine.workers.messages import PartialResult, StageCall
from pipeline.engine.workers.stage_group import FusedStages
from runners import Queue, QueueClosed, ThreadRunner

_THREAD_RESULT_SECONDS = 0.02
"""Seconds of work in one result of a worker thread.

Each result wakes two other threads, which for shorter results would cost up to a tenth of the work.
"""


class InlineExecutor(Executor):
    """Does the work in the thread that asks for the results, with no workers and nothing read ahead.

    A plain stage with one worker uses it, and so does every stage of an `eager` run.
    """

    def __init__(self, stages: FusedStages, eager: Eager | None) -> None:
        self.stages = stages
        self._eager = eager

    @functools.cached_property
    def _calls(self) -> Sequence[StageCall]:
        stages, eager = self.stages, self._eager
        calls: Sequence[StageCall] = stages.calls
        if stages.has_classes:
            calls = stages.run_state.lifetimes.kept(calls[0].name, self._starter)()
        if eager is not None and stages.is_async:
            calls = [call._replace(function=_blocking(call, eager)) for call in calls]
        return calls

    def _starter(self) -> Callable[[], Sequence[StageCall]]:
        """A function that gives the calls with their instances, which it starts the first time."""
        calls, lifetimes = self.stages.calls, self.stages.run_state.lifetimes
        if (eager := self._eager) is not None and self.stages.is_async:
            from pipeline.engine.workers.instances.tasks import eager_instance

            return functools.cache(lambda: [eager_instance(calls[0], eager, lifetimes)])
        instances = Instances(calls)
        lifetimes.inline.callback(lambda: lifetimes.report(instances.close(lifetimes.failure)))
        return instances.start

    def work_size(self, seconds_per_item: float) -> int:
        # The position of an unordered stage must suit a run with workers too, which starts with single items.
        return sys.maxsize if self.stages.ordered else 1

    def capacity(self, work_size: int) -> int:
        return 0

    def submit(self, work: WorkItem) -> Iterator[PartialResult]:
        calls = self._calls if len(work.chunk) else self.stages.calls
        return run_calls(calls, work.chunk, work.skips, self.stages, work.rows)


def _blocking(call: StageCall, eager: Eager) -> Callable[..., Any]:
    """A plain function that waits for the async function of `call`."""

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


class ThreadExecutor(Executor):
    """A pool of threads that grows as work comes, up to `stages.workers`, and shrinks if that falls."""

    work_seconds = 0.016
    """How long a work item should take."""

    def __init__(self, stages: FusedStages) -> None:
        self.stages = stages
        self._waiting: Queue[WorkItem] = Queue(sys.maxsize)
        self._threads = 0
        self._numbers = itertools.count(1)
        self._resizing = threading.Lock()
        self._kept = self._kept_threads() if stages.has_classes else None

    def _kept_threads(self) -> KeptThreads | None:
        run_state, name = self.stages.run_state, self.stages.calls[0].name
        run_state.lifetimes.close_at_end(self)
        return run_state.lifetimes.kept(name, lambda: KeptThreads(run_state, name))

    @property
    def threads_in_use(self) -> int:
        return 0 if self._waiting.closed else self._threads

    def execute(self, work: WorkItem) -> Iterator[PartialResult]:
        """Do `work`, in one of the pool's threads."""
        stages = self.stages
        calls: Sequence[StageCall] = stages.calls
        if self._kept is not None and len(work.chunk):
            stages.contexts[0].working_on(None)
            calls = self._kept.held(lambda: Instances(stages.calls)).start()
        stages.begin_reading()
        return run_calls(calls, work.chunk, work.skips, stages, work.rows, _THREAD_RESULT_SECONDS)

    def work_size(self, seconds_per_item: float) -> int:
        return int(self.work_seconds / (seconds_per_item + 1e-9))

    def capacity(self, work_size: int) -> int:
        return self.stages.workers * work_size

    def submit(self, work: WorkItem) -> Iterator[PartialResult]:
        self._waiting.put_blocking(work)
        self._grow()
        return work.results

    def replace_stalled(self, waited: float) -> None:
        for _ in range(len(self._waiting)):
            self._grow()

    @property
    def _most_threads(self) -> int:
        return self.stages.workers + self.stages.stalled

    def _grow(self) -> None:
        if self._threads < self._most_threads:
            with self._resizing:
                self._threads += 1
            number = next(self._numbers)
            if self._kept is not None:
                self._kept.lend(self, functools.partial(self._serve, number))
            else:
                name = f"pipectl {self.stages.calls[-1].name} worker {number}"
                self.stages.run_state.coordinator.start(ThreadRunner(self._serve, number, name=name))

    def close(self) -> None:
        self._waiting.cancel()

    def _is_spare(self) -> bool:
        """Whether the pool has too many threads. If so, the calling thread is counted out and must exit."""
        with self._resizing:
            spare = self._threads > self._most_threads
            self._threads -= spare
        return spare

    def _serve(self, number: int) -> None:
        activity = self.stages.run_state.activities.current()
        warm = False
        with contextlib.suppress(Stopped, QueueClosed):
            for work in self._waiting:
                if not warm:
                    self.stages.warming.add(number)
                try:
                    for result in self.execute(work):
                        activity.work(None)
                        work.results.put_blocking(work.report(result))
                except Exception as error:
                    work.fail(error)
                if not warm:
                    self.stages.warming.discard(number)
                    warm = True
                work.results.close()
                activity.work(None)
                work = result = None  # type: ignore[assignment]  # An idle worker holds no data.
                if self._threads > self._most_threads and self._is_spare():
                    return
