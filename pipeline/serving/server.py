"""`serve`: a model that answers concurrent calls, in batches."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, Self

import anyio
import anyio.lowlevel

from pipeline.errors import DataError, Overloaded, PipelineError
from pipeline.serving.batcher import DynamicBatcher, Request
from pipeline.serving.declaration import Serve
from runners import Coordinator, Queue, QueueClosed, TaskRunner, ThreadRunner
from runners.thread import Abandoned, to_thread

if TYPE_CHECKING:
    from pipeline.serving.compiled import CompiledModel

P = ParamSpec("P")
_LATENCIES = 4096
_SET_UP_THREAD = "pipectl serve set-up"


@dataclasses.dataclass(frozen=True)
class ServerStats:
    """A server at one moment. Every call so far is in one of the first five counts.

    `fill` is the share of the rows run that were not padding. `latency` has `p50`, `p90`, `p99` and `max`, in
    seconds from call to answer, over the last 4,096 answers; before the first it is empty.
    """

    answered: int
    failed: int
    refused: int
    cancelled: int
    pending: int
    batches: int
    fill: float
    latency: Mapping[str, float]
    buckets: tuple[int, ...]
    device: str


class Server:
    """Enter it with `async with`, and call it from any task of that loop.

    Entering compiles every bucket. Leaving takes no more calls, answers those that it has, and leaves no task
    or thread behind. One task enters and leaves the block.
    """

    def __init__(self, declared: Serve) -> None:
        self._declared = declared
        self._coordinator = Coordinator(grace=float(declared.grace))
        self._pending: set[Request] = set()
        self._latencies: collections.deque[float] = collections.deque(maxlen=_LATENCIES)
        self._answered = self._failed = self._refused = self._cancelled = 0
        self._batches = self._rows = self._slots = 0
        self._entered = self._started = False
        self._loop_thread: int | None = None

    async def __aenter__(self) -> Self:
        if self._entered:
            raise PipelineError("a server is entered once; call serve() again for another")
        self._entered = True
        declared = self._declared
        coordinator = self._coordinator
        await coordinator.__aenter__()
        try:
            self._compiled = await to_thread(coordinator, _compile, declared, name=_SET_UP_THREAD)
            full = min(self._compiled.sizes[-1], declared.max_pending)
            self._batcher = DynamicBatcher(full, float(declared.max_wait))
            self._updating = anyio.Lock()
            self._drained = anyio.Event()
            finished: Queue[list[Request]] = Queue()
            coordinator.attach(finished)
            coordinator.start(TaskRunner(self._deliver, finished, name="pipectl serve answers"))
            coordinator.start(ThreadRunner(self._work, finished, name="pipectl serve"))
        except BaseException as error:
            await coordinator.__aexit__(type(error), error, error.__traceback__)
            raise
        self._started = True
        self._loop_thread = threading.get_ident()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._loop_thread = None
        self._batcher.close()
        try:
            await self._drain()
        finally:
            self._abandon()
            await self._coordinator.__aexit__(kind, raised, traceback)

    async def __call__(self, request: Any) -> Any:
        """The function's output for one row, as NumPy values.

        Raises `Overloaded` if `max_pending` calls are unanswered, `DataError` if the request is not like the
        example, and `StageError` if the function fails on it. No failure or cancellation harms another call.
        """
        if self._loop_thread != threading.get_ident():
            raise self._unavailable()
        pending = self._pending
        if len(pending) >= self._declared.max_pending:
            self._refused += 1
            # Or else a caller that tries again at once would keep the loop from handing out answers.
            await anyio.lowlevel.checkpoint()
            raise Overloaded(f"{self._declared.max_pending} calls are pending, which is max_pending")
        try:
            call = Request(self._compiled.request_spec.read(request, []))
        except DataError:
            self._failed += 1
            raise
        pending.add(call)
        self._batcher.add(call)
        try:
            await call.done.wait()
        except BaseException:
            self._batcher.withdraw(call)
            self._cancelled += call in pending
            pending.discard(call)
            raise
        if call.error is not None:
            raise call.error
        return call.output

    async def update(self, state: Any = None, *, restore: str | os.PathLike[str] | None = None) -> None:
        """Serve `state`, or the newest checkpoint of the run folder `restore`, from the next batch on.

        Calls are answered meanwhile, each by one set of weights, and nothing is compiled. If it raises or is
        cancelled, the old weights stay.
        """
        if (state is None) == (restore is None):
            raise self._declared.refuse("update takes either a state or restore")
        if isinstance(state, str | os.PathLike):
            raise self._declared.refuse(
                f'update takes a state; for a folder, write update(restore="{state}")'
            )
        if self._loop_thread != threading.get_ident():
            raise self._unavailable()
        load = functools.partial(
            self._compiled.load_weights, state, None if restore is None else Path(restore)
        )
        async with self._updating:
            if not self._coordinator.cancelled:
                with contextlib.suppress(Abandoned):
                    arrays = await to_thread(self._coordinator, load, name=_SET_UP_THREAD)
            if self._coordinator.cancelled:
                raise self._unavailable()
            self._compiled.model.arrays = arrays

    def stats(self) -> ServerStats:
        """A frozen snapshot. It is still there after the block."""
        if not self._started:
            raise self._unavailable()
        times = sorted(self._latencies)
        shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0} if times else {}
        return ServerStats(
            self._answered,
            self._failed,
            self._refused,
            self._cancelled,
            len(self._pending),
            self._batches,
            self._rows / max(1, self._slots),
            {name: times[round(share * (len(times) - 1))] for name, share in shares.items()},
            tuple(self._compiled.sizes),
            str(self._compiled.model.placement.worker),
        )

    def _unavailable(self) -> PipelineError:
        if not self._started:
            return PipelineError("the server has not started: use `async with serve(...) as model`")
        if self._loop_thread is None:
            return PipelineError("the server has stopped: call it inside its `async with` block")
        return PipelineError(
            "the server belongs to the loop of another thread; reach it with anyio.from_thread.run"
        )

    def _work(self, finished: Queue[list[Request]]) -> None:
        with contextlib.closing(finished), contextlib.suppress(QueueClosed):
            while calls := self._batcher.take():
                self._run(self._compiled.model.arrays, calls)
                finished.put_blocking(calls)

    def _run(self, weights: list[Any], calls: list[Request]) -> None:
        """A batch that fails is halved until the requests at fault stand alone."""
        try:
            outputs = self._compiled.run(weights, [call.arrays for call in calls])
        except Exception as error:
            if len(calls) == 1:
                calls[0].error = self._compiled.failure(error, "this request")
                return
        else:
            self._batches += 1
            self._rows += len(calls)
            self._slots += self._compiled.size_for(len(calls))
            for call, output in zip(calls, outputs, strict=True):
                call.output = output
            return
        self._run(weights, calls[: len(calls) // 2])
        self._run(weights, calls[len(calls) // 2 :])

    async def _deliver(self, finished: Queue[list[Request]]) -> None:
        try:
            async for calls in finished:
                self._answer(calls)
        finally:
            self._loop_thread = None
            self._abandon()
            self._drained.set()

    def _answer(self, calls: list[Request]) -> None:
        now = perf_counter()
        pending = self._pending
        for call in calls:
            if call in pending:
                pending.remove(call)
                if call.error is None:
                    self._answered += 1
                    self._latencies.append(now - call.arrived)
                else:
                    self._failed += 1
                call.done.set()

    async def _drain(self) -> None:
        """Wait for the pending calls, for as long as each grace period sees one of them answered."""
        while before := len(self._pending):
            with anyio.move_on_after(self._coordinator.grace, shield=True):
                await self._drained.wait()
            if len(self._pending) == before:
                self._coordinator.grace = 0
                return

    def _abandon(self) -> None:
        calls = list(self._pending)
        for call in calls:
            self._batcher.withdraw(call)
            call.error = PipelineError("the server stopped before it had answered this call")
        self._answer(calls)


def _compile(declared: Serve) -> CompiledModel:
    from pipeline.serving.compiled import CompiledModel

    return CompiledModel(declared)


def _returning_server(declaration: Callable[P, Serve]) -> Callable[P, Server]:
    def serve(*positional: P.args, **named: P.kwargs) -> Server:
        return Server(declaration(*positional, **named))

    serve.__doc__ = declaration.__doc__
    serve.__qualname__ = "serve"
    serve.__wrapped__ = declaration  # type: ignore[attr-defined]
    return serve


serve = _returning_server(Serve)
