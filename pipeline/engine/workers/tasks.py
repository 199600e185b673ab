"""The executor for async functions, whose workers are tasks on the caller's event loop."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import inspect
import itertools
import math
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from time import perf_counter
from typing import Any

import anyio
import anyio.lowlevel
import numpy as np

from pipeline.data.chunk import Stopped
from pipeline.data.copies import IMMUTABLE, copy_item, detach
from pipeline.engine.stats.activity import Activity
from pipeline.engine.workers.batch_calls import BatchCall, fields_of
from pipeline.engine.workers.calls import RESULT_SECONDS, children_of, finish, invoke, timed_out
from pipeline.engine.workers.executor import Executor, WorkItem
from pipeline.engine.workers.instances.tasks import AsyncInstance
from pipeline.engine.workers.messages import BadRows, Lineage, PartialResult, failures_of
from pipeline.engine.workers.retries import Attempts
from pipeline.engine.workers.stage_group import FusedStages
from pipeline.errors import StageError
from runners import Queue, QueueClosed, TaskRunner
from runners.task import consume

_PENDING: Any = object()
_CHILDREN = 1024
_FEWEST_ITEMS = 16
_activity: contextvars.ContextVar[Activity] = contextvars.ContextVar("the worker task's activity")


class _Job:
    """A work item, and its function's results as they come in, in any order."""

    __slots__ = ("errors", "outputs", "results", "scope", "seconds", "sent", "source", "work")
    nbytes = 0

    def __init__(self, work: WorkItem) -> None:
        self.work = work
        self.source = PartialResult(work.chunk.rows(), work.chunk.keys)
        self.results = [_PENDING] * len(work.chunk)
        self.errors: dict[int, BaseException] = {}
        self.sent = 0
        """How many inputs have been handed on."""
        self.outputs = 0
        """How many outputs those gave."""
        self.seconds = 0.0
        self.scope: anyio.CancelScope | None = None
        """The timeout of the latest attempt."""

    def report(self, outputs: PartialResult, error: BaseException | None) -> PartialResult:
        """Add the time spent and the next input's `error` to `outputs`, and tell the dispatcher."""
        outputs.seconds, self.seconds = (self.seconds,), 0.0
        if error is not None:
            outputs.failures = failures_of(0, self.source.keys[outputs.lineage[0].stop], error)
        self.outputs += len(outputs.data)
        return self.work.report(outputs)


class TaskExecutor(Executor):
    """Runs an async function in worker tasks, each of which takes one item at a time.

    One more task receives the work items, and another passes the results on.

    Closing it cancels the calls under way. An async stage never fuses, so there is one function.
    """

    def __init__(self, stages: FusedStages) -> None:
        self.stages = stages
        self._call = stages.calls[0]
        self._jobs: Queue[_Job | None] = Queue(sys.maxsize)
        self.runners: list[TaskRunner] = []
        self._closed = False
        self._workers = 0
        self._items: collections.deque[tuple[_Job, int]] = collections.deque()
        self._idle: list[anyio.Event] = []
        self._advanced: dict[_Job, None] = {}
        self._wake_sender: anyio.Event | None = None
        self._last_checkpoint = 0.0

    def work_size(self, seconds_per_item: float) -> int:
        if not self.stages.ordered or self._call.action == "flat_map":
            return 1
        # A call's time includes its wait for a busy loop, which small work items would only make busier.
        workers = self.stages.workers
        return max(_FEWEST_ITEMS, workers, int(RESULT_SECONDS * workers / (seconds_per_item + 1e-9)))

    def capacity(self, work_size: int) -> int:
        return max(self.stages.workers, 2 * work_size)

    def submit(self, work: WorkItem) -> Iterator[PartialResult]:
        if not self.runners:
            self._start("input", self._receive)
            self._start("output", self._send)
        self._jobs.put_blocking(_Job(work))
        return work.results

    def resume(self) -> None:
        with contextlib.suppress(QueueClosed):
            self._jobs.put_nowait(None)

    def close(self) -> None:
        self._closed = True
        self._jobs.cancel()
        for runner in list(self.runners):
            runner.cancel()

    def _start(self, role: str, function: Callable[[TaskRunner], Awaitable[None]]) -> None:
        coordinator = self.stages.run_state.coordinator

        async def run() -> None:
            try:
                await function(runner)
                self.runners.remove(runner)
            except QueueClosed:
                pass
            except Exception as error:  # Its work items would never close.
                coordinator.request_stop(error)
                coordinator.cancel()

        runner = TaskRunner(run, name=f"pipectl {self._call.name} {role}")
        self.runners.append(runner)
        coordinator.start(runner)
        if self._closed:
            runner.cancel()

    async def _receive(self, runner: TaskRunner) -> None:
        async for job in self._jobs:
            if job is not None:
                if self._call.is_class and job.results and not await self._use_instance(job):
                    continue
                if not job.results:
                    with _unless_unwanted():
                        await self._hand_on_children(job, [], job.work.skips.get(self._call.name, 0), 0)
                    job.work.results.close()
                self._items.extend(zip(itertools.repeat(job), range(len(job.results))))
            for _ in self._items:
                if self._idle:
                    self._idle.pop().set()
                elif self._workers < self.stages.workers + self.stages.stalled:
                    self._workers += 1
                    self._start(f"worker {self._workers}", self._serve)
                else:
                    break

    async def _use_instance(self, job: _Job) -> bool:
        """Put the stage's instance in the place of its class, or if there is none, fail `job`."""
        call, run_state = self._call, self.stages.run_state
        run_state.lifetimes.close_at_end(self)
        keeper = run_state.lifetimes.kept(call.name, lambda: AsyncInstance(call, run_state))
        try:
            if (instance := await keeper.get(self)) is not None:
                self._call = call._replace(function=instance, is_class=False)
        except StageError as failure:
            with _unless_unwanted():
                job.work.fail(failure)
        return not self._call.is_class

    async def _serve(self, runner: TaskRunner) -> None:
        stages, call, timeline = self.stages, self._call, self.stages.run_state.timeline
        activity = stages.run_state.activities.add(runner.stack, runner.name, f"{call.name} tasks")
        _activity.set(activity)
        job: Any = None
        rows: Any = None
        i = 0
        activity.key = lambda: job.source.keys[i]
        while not self._closed:
            if not self._items or stages.over_budget:
                job = rows = activity.stage = None
                self._idle.append(anyio.Event())
                await self._idle[-1].wait()
                continue
            # A worker that has just been woken was woken for an item, so it may leave only after that.
            if self._workers > stages.workers + stages.stalled and job is not None:
                self._workers -= 1
                return
            job, i = self._items.popleft()
            activity.stage, activity.since, suspensions = call.name, perf_counter(), runner.suspensions
            if call.action == "flat_map":
                started = activity.since
                with _unless_unwanted():
                    await self._expand(job, activity)
                if timeline is not None:
                    timeline.span(activity.track, call.name, "calls", started, perf_counter())
                continue
            rows = job.source.data
            try:
                if call.batching is not None:
                    job.results[i] = await self._batch_result(job, i)
                elif call.schedule or call.timeout or call.seed is not None:
                    job.results[i] = await self._retried(job, rows, i, i, _awaited)
                else:
                    job.results[i] = await call.function(rows[i])
                if type(job.results[i]) not in IMMUTABLE:
                    detach(job.results, i, rows[i])
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if self._closed or runner.cancelled:  # Nobody will consume this item, or its failure.
                    return
                job.results[i], job.errors[i] = None, error
            now = perf_counter()
            job.seconds += now - activity.since
            if timeline is not None:
                timeline.span(activity.track, call.name, "calls", activity.since, now)
            if i == job.sent:
                self._advanced[job] = None
                if self._wake_sender is not None:
                    self._wake_sender.set()
                    self._wake_sender = None
            if job.errors and not isinstance(job.errors.get(i), Exception | None):
                return
            # A function that never suspends would otherwise keep the loop to itself.
            if runner.suspensions == suspensions and now - self._last_checkpoint > RESULT_SECONDS / 2:
                self._last_checkpoint = now
                await anyio.lowlevel.checkpoint()

    async def _batch_result(self, job: _Job, i: int) -> Any:
        batches = job.source.rows()

        def on_part(part: Any) -> Awaitable[Any]:
            return self._retried(job, [part], 0, i, _awaited)

        batch_call = BatchCall(self._call, batches[i], job.source.keys[i], on_part, is_async=True)
        if self._call.action == "map":  # `finish` compares the result with it.
            batches[i] = fields_of(batches[i])
        return (await batch_call.run()).unwrap()

    async def _retried(
        self, job: _Job, items: list[Any], at: int, i: int, use: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        """`await use(function(items[at]))`, with retries. The item is input number `i`, or a part of it."""
        call, keys = self._call, job.source.keys
        attempts = Attempts(call, items, at)
        while True:
            while seconds := attempts.delay():
                _activity.get().moved = perf_counter() + seconds  # It has not stalled.
                await anyio.sleep(seconds)
            with attempts:
                if call.timeout is None:
                    return await use(invoke(call, items[at], keys, i))
                with anyio.move_on_after(call.timeout) as job.scope:
                    return await use(invoke(call, items[at], keys, i))
                raise timed_out(call)
            if self._closed:
                raise Stopped

    async def _send(self, runner: TaskRunner) -> None:
        while True:
            if not self._advanced:
                self._wake_sender = anyio.Event()
                await self._wake_sender.wait()
            jobs, self._advanced = self._advanced, {}
            for job in jobs:
                with _unless_unwanted():
                    self._hand_on(job)
            jobs = job = None  # type: ignore[assignment]

    def _hand_on(self, job: _Job) -> None:
        """Hand on the results of a `map` or `filter` that have no unfinished call before them."""
        results, work = job.results, job.work
        while not work.results.closed:
            start = stop = job.sent
            while stop < len(results) and results[stop] is not _PENDING and stop not in job.errors:
                stop += 1
            if start == stop < len(results) and stop not in job.errors:
                return
            finished = finish(
                self._call, job.source, start, results[start:stop], job.errors.get(stop), job.outputs
            )
            for outputs, error in finished:
                # The results are in memory already, so waiting for room would save nothing.
                work.results.put_nowait(job.report(outputs, error), force=True)
            stop = outputs.lineage[0].stop
            job.sent = stop + (error is not None)
            if stop == len(results):
                work.results.close()

    async def _expand(self, job: _Job, activity: Activity) -> None:
        """Run a `flat_map` on the job's one item, and pass its children on as they come."""
        sent, seen = job.work.skips.get(self._call.name, 0), 0

        async def hand_on(children: list[Any]) -> None:
            nonlocal sent, seen
            fresh = children[max(0, sent - seen) :]
            seen += len(children)
            if fresh:
                job.seconds += perf_counter() - activity.since
                with activity, _clock_stopped(job.scope):
                    await self._hand_on_children(job, fresh, sent, 0)
                sent += len(fresh)

        async def use(result: Any) -> None:
            nonlocal seen
            seen = 0
            await _for_children(result, hand_on)

        def on_part(part: Any) -> Awaitable[list[Any]]:
            return self._retried(job, [part], 0, 0, _all_children)

        call, rows = self._call, job.source.rows()
        batch_call = None
        if call.batching is not None:
            batch_call = BatchCall(call, rows[0], job.source.keys[0], on_part, is_async=True)
        try:
            if batch_call is not None and batch_call.may_call_again:
                await use((await batch_call.run()).unwrap())
            else:
                try:
                    await self._retried(job, rows, 0, 0, use)
                except Exception as error:
                    if batch_call is None or self._closed:
                        raise
                    (await batch_call.explain(error)).unwrap()
        except BaseException as error:
            if self._closed or self.stages.run_state.coordinator.cancelled:
                return
            await self._hand_on_children(job, [], sent, 0, error)
            if isinstance(error, BadRows) and error.kept is not None:
                await use(error.result)
        job.seconds += perf_counter() - activity.since
        await self._hand_on_children(job, [], 0, 1)
        job.work.results.close()

    async def _hand_on_children(
        self, job: _Job, children: list[Any], first: int, done: int, error: BaseException | None = None
    ) -> None:
        """Hand on `children`, numbered from `first`. `done` is 1 once the input is done with."""
        parents, numbers = np.zeros(len(children), np.int64), range(first, first + len(children))
        step = Lineage(parents, numbers, done, numbers.stop, job.outputs)
        outputs = PartialResult(children, step.keys(job.source.keys), (step,))
        await job.work.results.put(job.report(outputs, error))


def _unless_unwanted() -> contextlib.suppress:
    """Ends a block whose work item has been cancelled. Other lanes may still need the task."""
    return contextlib.suppress(QueueClosed)


async def _awaited(result: Any) -> Any:
    return await result


async def _for_children(result: Any, take: Callable[[list[Any]], Awaitable[None]]) -> None:
    """Give `take` copies of the children in what a `flat_map`'s function returned, some at a time."""
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, AsyncIterable):
        await consume(result, lambda child: take([copy_item(child)]))
    else:
        children = map(copy_item, children_of(result))
        while some := list(itertools.islice(children, _CHILDREN)):
            await take(some)


async def _all_children(result: Any) -> list[Any]:
    children: list[Any] = []

    async def take(some: list[Any]) -> None:
        children.extend(some)

    await _for_children(result, take)
    return children


@contextlib.contextmanager
def _clock_stopped(scope: anyio.CancelScope | None) -> Iterator[None]:
    """Pause the timeout of `scope` during the block, so that a wait for the consumer does not count."""
    if scope is None:
        yield
        return
    left, scope.deadline = scope.deadline - anyio.current_time(), math.inf
    yield
    scope.deadline = anyio.current_time() + left
