"""Workers that are tasks on the caller's loop, for async functions."""

from __future__ import annotations

import collections
import contextlib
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

from pipeline.data.copies import IMMUTABLE, copy_item, detach
from pipeline.data.keys import ChildKeys
from pipeline.data.randomness import item_generator
from pipeline.engine.workers.batch_calls import BatchCall, await_calls, fields_of
from pipeline.engine.workers.calls import PIECE_SECONDS, attempts_on, children_of, finish, finish_rest
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.fused import FusedStages
from pipeline.engine.workers.results import BadRows, Lineage, PartialResult, backoff, failures_of
from runners import Queue, QueueClosed, TaskRunner
from runners.task import consume

_PENDING: Any = object()
_CHILDREN = 1024
_FEWEST_ITEMS = 16


class _Job:
    """A ticket's results as they come in. Those before `sent` have been handed on, as `outputs` items."""

    __slots__ = ("errors", "outputs", "results", "scope", "seconds", "sent", "source", "ticket")
    nbytes = 0

    def __init__(self, ticket: WorkItem, items: list[Any]) -> None:
        self.ticket = ticket
        self.source = PartialResult(items, ticket.chunk.keys)
        self.results = [_PENDING] * len(items)
        self.errors: dict[int, BaseException] = {}
        self.sent = self.outputs = 0
        self.seconds = 0.0
        self.scope: anyio.CancelScope | None = None


class TaskExecutor:
    """Long-lived tasks take items one at a time; one more hands on what finished in each turn of the loop."""

    def __init__(self, group: FusedStages) -> None:
        self._group, self._call = group, group.calls[0]
        self._jobs: Queue[_Job | None] = Queue(sys.maxsize)
        self._runners: list[TaskRunner] = []
        self._closed = False
        self._workers = 0
        self._items: collections.deque[tuple[_Job, int]] = collections.deque()
        self._idle: list[anyio.Event] = []
        self._advanced: dict[_Job, None] = {}
        self._wake_sender: anyio.Event | None = None
        self._last_checkpoint = 0.0

    def task_size(self, seconds_per_item: float) -> int:
        if not self._group.ordered or self._call.action == "flat_map":
            return 1
        # A call's time includes its wait for a busy loop, which small tickets would only make busier.
        workers = self._group.workers
        return max(_FEWEST_ITEMS, workers, int(PIECE_SECONDS * workers / (seconds_per_item + 1e-9)))

    def capacity(self, task_size: int) -> int:
        return max(self._group.workers, 2 * task_size)

    def submit(self, ticket: WorkItem) -> None:
        if not self._runners:
            self._start("input", self._receive)
            self._start("output", self._send)
        self._jobs.put_blocking(_Job(ticket, ticket.chunk.rows()))

    def resume(self) -> None:
        with contextlib.suppress(QueueClosed):
            self._jobs.put_nowait(None)

    def close(self) -> None:
        self._closed = True
        self._jobs.cancel()
        for runner in list(self._runners):
            runner.cancel()

    def _start(self, role: str, function: Callable[[TaskRunner], Awaitable[None]]) -> None:
        coordinator = self._group.shared.coordinator

        async def run() -> None:
            try:
                await function(runner)
                self._runners.remove(runner)
            except QueueClosed:
                pass
            except Exception as error:  # Its tickets would never close.
                coordinator.request_stop(error)
                coordinator.cancel()

        runner = TaskRunner(run, name=f"pipectl {self._call.name} {role}")
        self._runners.append(runner)
        coordinator.start(runner)
        if self._closed:
            runner.cancel()

    async def _receive(self, runner: TaskRunner) -> None:
        async for job in self._jobs:
            if job is not None:
                if not job.results:
                    await self._hand_on_children(job, [], job.ticket.skips.get(self._call.name, 0), 0)
                    job.ticket.pieces.close()
                self._items.extend(zip(itertools.repeat(job), range(len(job.results))))
            for _ in self._items:
                if self._idle:
                    self._idle.pop().set()
                elif self._workers < self._group.workers:
                    self._workers += 1
                    self._start(f"worker {self._workers}", self._work)
                else:
                    break

    async def _work(self, runner: TaskRunner) -> None:
        group, call, timeline = self._group, self._call, self._group.shared.timeline
        lane = group.shared.lanes.add(runner.stack, runner.name, f"{call.name} tasks")
        job: Any = None
        i = 0
        lane.key = lambda: job.source.keys[i]
        while not self._closed:
            if not self._items or group.over_budget:
                job = lane.stage = None
                self._idle.append(anyio.Event())
                await self._idle[-1].wait()
                continue
            # One that has just been woken owes an item its turn, so only one that has done an item leaves.
            if self._workers > group.workers and job is not None:
                self._workers -= 1
                return
            job, i = self._items.popleft()
            lane.stage, lane.since, suspensions = call.name, perf_counter(), runner.suspensions
            if call.action == "flat_map":
                started = lane.since
                await self._expand(job, lane)
                if timeline is not None:
                    timeline.span(lane.track, call.name, "calls", started, perf_counter())
                continue
            try:
                if call.batching is not None:
                    job.results[i] = await self._on_batch(job, i)
                elif call.retries or call.timeout or call.seed is not None:
                    job.results[i] = await self._attempts(job, i, self._await)
                else:
                    job.results[i] = await call.function(job.source.items[i])
                if type(job.results[i]) not in IMMUTABLE:
                    detach(job.results, i, job.source.items[i])
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if runner.cancelled:  # Nobody will consume this item, so its failure is nobody's either.
                    return
                job.results[i], job.errors[i] = None, error
            now = perf_counter()
            job.seconds += now - lane.since
            if timeline is not None:
                timeline.span(lane.track, call.name, "calls", lane.since, now)
            if i == job.sent:
                self._advanced[job] = None
                if self._wake_sender is not None:
                    self._wake_sender.set()
                    self._wake_sender = None
            if job.errors and not isinstance(job.errors.get(i), Exception | None):
                return
            # A function that never suspends would otherwise keep the loop to itself.
            if runner.suspensions == suspensions and now - self._last_checkpoint > PIECE_SECONDS / 2:
                self._last_checkpoint = now
                await anyio.lowlevel.checkpoint()

    async def _await(self, result: Any) -> Any:
        return await result

    async def _on_batch(self, job: _Job, i: int) -> Any:
        plan = BatchCall(self._call, job.source.items[i], job.source.keys[i]).run()
        if self._call.action == "map":  # `finish` compares the result with it.
            job.source.items[i] = fields_of(job.source.items[i])
        return await await_calls(plan, lambda batch: self._attempts(job, i, self._await, [batch]))

    async def _attempts(
        self, job: _Job, i: int, use: Callable[[Any], Awaitable[Any]], part: list[Any] | None = None
    ) -> Any:
        """Call the function on input `i`, or in its place on the one item in `part`."""
        call = self._call
        items, at = (job.source.items, i) if part is None else (part, 0)
        attempts = attempts_on(items, at, call.retries)
        while True:
            attempt = next(attempts)
            item = items[at]
            extra = (
                {} if call.seed is None else {"rng": item_generator(call.seed, call.name, job.source.keys[i])}
            )
            try:
                if call.timeout is None:
                    return await use(call.function(item, **extra))
                with anyio.move_on_after(call.timeout) as job.scope:
                    return await use(call.function(item, **extra))
                raise TimeoutError(f"no result within the timeout of {call.timeout:g} s")
            except Exception:
                if attempt >= call.retries or self._closed:
                    raise
            await anyio.sleep(backoff(attempt))

    async def _send(self, runner: TaskRunner) -> None:
        while True:
            if not self._advanced:
                self._wake_sender = anyio.Event()
                await self._wake_sender.wait()
            jobs, self._advanced = self._advanced, {}
            for job in jobs:
                self._hand_on(job)
            jobs = job = None  # type: ignore[assignment]

    def _hand_on(self, job: _Job) -> None:
        results, ticket = job.results, job.ticket
        while not ticket.pieces.closed:
            start = stop = job.sent
            while stop < len(results) and results[stop] is not _PENDING and stop not in job.errors:
                stop += 1
            if start == stop < len(results) and stop not in job.errors:
                return
            piece, error = finish(self._call, job.source, start, results[start:stop], job.outputs)
            error = error or job.errors.get(stop)
            stop = piece.steps[0].stop
            piece.seconds, job.seconds = (job.seconds,), 0.0
            if error is not None:
                piece.failures = failures_of(0, job.source.keys[stop], error)
            if isinstance(error, BadRows) and error.kept is not None:
                job.outputs += len(piece.items)
                ticket.pieces.put_nowait(ticket.made(piece), force=True)
                piece, error = finish_rest(self._call, job.source, stop, error, job.outputs)
                stop, piece.seconds = piece.steps[0].stop, (0.0,)
                piece.failures = [] if error is None else failures_of(0, job.source.keys[stop], error)
            job.sent, job.outputs = stop + (error is not None), job.outputs + len(piece.items)
            # The results are in memory already, so waiting for room would save nothing.
            ticket.pieces.put_nowait(ticket.made(piece), force=True)
            if stop == len(results):
                ticket.pieces.close()

    async def _expand(self, job: _Job, lane: Any) -> None:
        """A `flat_map` of one item, whose children are handed on as they come."""
        sent, seen = job.ticket.skips.get(self._call.name, 0), 0

        async def hand_on(children: list[Any]) -> None:
            nonlocal sent, seen
            fresh = children[max(0, sent - seen) :]
            seen += len(children)
            if fresh:
                job.seconds += perf_counter() - lane.since
                with lane, _clock_stopped(job.scope):
                    await self._hand_on_children(job, fresh, sent, 0)
                sent += len(fresh)

        async def use(result: Any) -> None:
            nonlocal seen
            seen = 0
            await _each_run(result, hand_on)

        async def listed(part: Any) -> list[Any]:
            return await self._attempts(job, 0, _all_children, [part])  # type: ignore[no-any-return]

        call, key = self._call, job.source.keys[0]
        plan = None if call.batching is None else BatchCall(call, job.source.items[0], key)
        try:
            if plan is not None and plan.may_call_again:
                await use(await await_calls(plan.run(), listed))
            else:
                try:
                    await self._attempts(job, 0, use)
                except Exception as error:
                    if plan is None or self._closed:
                        raise
                    await await_calls(plan.explain(error), listed)
        except BaseException as error:
            if self._closed or self._group.shared.coordinator.cancelled:
                return
            await self._hand_on_children(job, [], sent, 0, error)
            if isinstance(error, BadRows) and error.kept is not None:
                await use(error.result)
        job.seconds += perf_counter() - lane.since
        await self._hand_on_children(job, [], 0, 1)
        job.ticket.pieces.close()

    async def _hand_on_children(
        self, job: _Job, children: list[Any], first: int, done: int, error: BaseException | None = None
    ) -> None:
        parents, numbers = np.zeros(len(children), np.int64), range(first, first + len(children))
        step = Lineage(parents, numbers, done, numbers.stop, job.outputs)
        failures = [] if error is None else failures_of(0, job.source.keys[0], error)
        piece = PartialResult(
            children, ChildKeys(job.source.keys.take(parents), numbers), (step,), (job.seconds,), failures
        )
        job.outputs, job.seconds = job.outputs + len(children), 0.0
        await job.ticket.pieces.put(job.ticket.made(piece))


async def _each_run(result: Any, take: Callable[[list[Any]], Awaitable[None]]) -> None:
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

    await _each_run(result, take)
    return children


@contextlib.contextmanager
def _clock_stopped(scope: anyio.CancelScope | None) -> Iterator[None]:
    """Waiting for the consumer is not the function's time, so it does not count against its timeout."""
    if scope is None:
        yield
        return
    left, scope.deadline = scope.deadline - anyio.current_time(), math.inf
    yield
    scope.deadline = anyio.current_time() + left
