"""A `Run` is the consumer's side of a pipeline: it owns the coordinator, and reads from the last queue.

Entering a run sets it up, and starts producers under the coordinator. They fill bounded queues (see
`prefetch`), which device workers and finally the consumer drain, while the monitor sends metrics to the event
log. Leaving cancels the coordinator, waits for its runners, and then saves and publishes what was done.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import threading
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from types import TracebackType
from typing import Any, NoReturn, Self

import anyio
import anyio.lowlevel

from pipeline.data.chunk import Chunk, Marks, Position, Stopped
from pipeline.data.keys import NO_KEYS, Key, records_in
from pipeline.definition.nodes import Definition
from pipeline.definition.options import seconds
from pipeline.engine.execution import Execution
from pipeline.engine.prefetch import Prefetcher
from pipeline.engine.resuming import Positions
from pipeline.engine.run_state import RunState
from pipeline.engine.stats.meters import RunStats
from pipeline.errors import PipelineError, StageError
from pipeline.events import EventLog
from pipeline.storage.paths import AnyPath, locate
from runners import Coordinator, Queue, QueueClosed
from runners.coordinator import attach_error
from runners.thread import Abandoned, to_thread, to_thread_blocking

_TURN_SECONDS = 0.001
_OPEN: set[Run] = set()


class Run:
    """An open pipeline, from `Pipeline.open`. Enter it with `async with` or `with`, and iterate it.

    A failure is raised after the items before it. Each item is handed out once, to whichever task or thread
    asks, and waiting for one is safe to cancel. Leaving the block ends the run and leaves no thread, task or
    process behind.

    Example:
        with Pipeline(range(100)).batch(8).open() as run:
            for batch in run:
                if batch[0] >= 16:
                    run.request_stop()
        print(run.stats().status)
    """

    def __init__(
        self,
        definition: Definition,
        run_dir: AnyPath | None,
        position: Positions,
        grace: float,
        stall: float | None,
        *,
        iterated: bool = True,
        timeline: bool = False,
        accept_changes: bool = False,
        start_from: AnyPath | None = None,
    ) -> None:
        if timeline and run_dir is None:
            raise PipelineError("the timeline is written to the run's folder, so timeline=True needs run_dir")
        if start_from is not None and (run_dir is None or position is not None):
            raise PipelineError(
                "start_from begins a new run folder, so it needs run_dir, and takes no position"
            )
        self._coordinator = Coordinator(grace=_seconds("grace", grace))
        folder = None if run_dir is None else locate(run_dir, "a run folder")
        run_state = RunState(self._coordinator, folder, definition, timeline)
        run_state.accept_changes = accept_changes
        self._execution = Execution(definition, run_state, iterated, start_from)
        self._consumer = run_state.consumer
        self._position = position
        self._stall = _seconds("stall", stall) if stall else None
        self._iterated = iterated
        self._chunks: Queue[Chunk] | None = None
        self._demand: Queue[None] | None = None
        """If the last stage trains: a token for each step that the consumer has asked for."""
        self._asked = self._entered = self._left = self._saw_end = False
        self._rows: list[Any] = []
        self._marks: Marks | None = None
        self._keys = NO_KEYS
        """The keys of the last chunk that had any items."""
        self._at = self._length = self._settled = self._handed_out = 0
        """`_at` rows of the current chunk are handed out, and the consumer has finished with `_settled`."""
        self._failure: BaseException | None = None
        """The failure that the consumer got."""
        self._error: BaseException | None = None
        """The error that the run ended with."""
        self._loop_thread: int | None = None
        self._turn_ends = 0.0
        self._thread_lock = threading.Lock()

    async def __aenter__(self) -> Self:
        self._claim()
        self._task_lock = anyio.Lock(fast_acquire=True)
        self._loop_thread = threading.get_ident()
        self._execution.run_state.activities.share_with_loop()
        await self._coordinator.__aenter__()
        try:
            with _starting():
                await to_thread(self._coordinator, self._start, name="pipectl set-up")
        except BaseException as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return self

    def __enter__(self) -> Self:
        self._claim()
        self._coordinator.__enter__()
        try:
            _OPEN.add(self)
            with _starting():
                to_thread_blocking(self._coordinator, self._start, name="pipectl set-up")
        except BaseException as error:
            Run.__exit__(self, type(error), error, error.__traceback__)
            raise
        return self

    def _claim(self) -> None:
        if self._entered:
            raise PipelineError("a run is entered once; call open() again for another")
        self._entered = True

    def _start(self) -> None:
        """Set the run up, and start the producer that runs its last stage."""
        output = self._prepare(self._wait_for_demand)
        last = self._execution.plan.contexts[-1]
        self._chunks = Prefetcher(last.run_state, last.meter, [output]).queue

    def _prepare(self, wait_for_demand: Callable[[], None]) -> Generator[Chunk]:
        """Open and restore everything, and return the pipeline's output, of which nothing is made yet."""
        execution = self._execution
        execution.prepare(self._position, self._stall)
        plan = execution.plan
        self._handed_out = plan.progress(execution.start)
        if self._iterated and plan.training is not None and plan.parts[-1] is plan.training:
            self._demand = Queue()
            self._coordinator.attach(self._demand)
            plan.training.step_on_demand(wait_for_demand)
        return execution.chunks()

    async def __aexit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            with self._ending(raised):
                await self._coordinator.__aexit__(kind, raised, traceback)
        finally:
            with anyio.CancelScope(shield=True):
                async with Coordinator(grace=math.inf) as last:
                    await to_thread(last, self._conclude, raised, name="pipectl wind-up")

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self not in _OPEN:
            return
        _OPEN.discard(self)
        try:
            with self._ending(raised):
                self._coordinator.__exit__(kind, raised, traceback)
        finally:
            self._conclude(raised)

    @contextlib.contextmanager
    def _ending(self, raised: BaseException | None) -> Iterator[None]:
        """Wrap the coordinator's exit: cancel the run first, and record the error that it ends with."""
        if (missed := self._missed_failure()) is not None:
            self._coordinator.request_stop(missed)
        self._cancel_after(raised)
        try:
            yield
        except Exception as unseen:
            self._error = self._error or unseen
            raise
        finally:
            self._left = True
            self._rows = []
            self._attach_others()

    def _cancel_after(self, raised: BaseException | None) -> None:
        """Cancel the run as its block ends. The stages' classes are told of the error, if there is one."""
        self._error = self._failure or (raised if isinstance(raised, Exception) else None)
        self._execution.run_state.lifetimes.failure = self._error or self._coordinator.error
        self.cancel()

    def _missed_failure(self) -> BaseException | None:
        """The queued error that the consumer never read, if the pipeline trains or writes.

        When training steps on demand, an earlier stage's error was only in read-ahead, and does not count.
        """
        error = None if self._chunks is None or self._failure is not None else self._chunks.cause
        if error is None or not self._execution.has_effects:
            return None
        # Steps are taken on demand, so a failure before the last stage was only in data read ahead.
        last = self._execution.plan.contexts[-1].name
        return None if self._demand and isinstance(error, StageError) and error.stage != last else error

    def _conclude(self, raised: BaseException | None) -> None:
        """Once every runner has ended: save the position that the consumer or the pipeline reached."""
        execution = self._execution
        try:
            if not execution.ready or not self._iterated or execution.has_effects:
                execution.conclude(execution.reached(), execution.ended, self._error)
            else:
                # The block may have failed on the item in hand, so the next run gets that item again.
                failed = raised is not None and not isinstance(raised, GeneratorExit)
                done = self._at - (failed and self._at > self._settled)
                execution.conclude(self._consumed(done), self._saw_end and execution.ended, self._error)
        except Exception as fault:
            if raised is None:
                raise
            attach_error(raised, fault)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if perf_counter() > self._turn_ends:
            self._settled = self._at
            await anyio.lowlevel.checkpoint()
            self._turn_ends = perf_counter() + _TURN_SECONDS
        while self._at >= self._length:
            chunks = self._open_queue()
            if self._loop_thread is None:
                raise PipelineError(
                    "this run was entered with a plain `with`, so iterate it with a plain `for`"
                )
            async with self._task_lock:
                if self._at >= self._length:
                    self._ask()
                    try:
                        self._take(await chunks.get())
                    except Exception as error:
                        self._raise(error, StopAsyncIteration)
                    finally:
                        self._consumer.answer()
        self._at += 1
        return self._rows[self._at - 1]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._thread_lock:
            while self._at >= self._length:
                chunks = self._open_queue()
                if threading.get_ident() == self._loop_thread:
                    raise PipelineError("a plain `for` would block the run's event loop: use `async for`")
                self._ask()
                try:
                    self._take(chunks.get_blocking())
                except Exception as error:
                    self._raise(error, StopIteration)
                finally:
                    self._consumer.answer()
            self._at += 1
            return self._rows[self._at - 1]

    def position(self) -> bytes:
        """Where the run stands: `open(position=...)` goes on after the last item handed out.

        For a pipeline that trains, it is the position that goes with `state`.
        """
        execution = self._prepared()
        training = execution.plan.training
        position = training.position() if training else self._consumed(self._at)
        return execution.encode(position, self._error or self._failure)

    def keys(self) -> list[Key]:
        """The records that the last item handed out was made from, in the order of its rows.

        A packed row gives a key for each piece, whose last `child` is the piece's offset in its record. After
        `train`, they are the records of the step's batch. Each host gets those of its own rows.
        """
        run_state = self._prepared().run_state
        if not len(self._keys):
            raise PipelineError(
                "run.keys() describes the last item, and the run has not yielded one yet; to make a dict of "
                "the items, write dict(list(run))"
            )
        key = self._keys[(self._at or len(self._keys)) - 1]
        # A host whose data has ended gives only padding, which the stage that keeps it in step has made.
        return [] if key.source == run_state.hosts.lockstep_stage else records_in(key)

    def stats(self) -> RunStats:
        """A frozen snapshot of the run, or once the block has been left, its summary."""
        return self._prepared().summary or self._execution.stats()

    @property
    def state(self) -> Any:
        """A copy of the model's state after the latest step, which further steps leave valid."""
        training = self._prepared().plan.training
        if training is None:
            raise PipelineError("run.state needs a pipeline with a train stage")
        return training.state()

    @property
    def log(self) -> EventLog:
        """The run's event log. Without a `run_dir` it discards what it is given."""
        return self._prepared().run_state.log or EventLog(None)

    @property
    def live(self) -> bool:
        """Whether the run has started on a source that cannot be read again, so that `cancel` loses items."""
        return self._execution.ready and self._execution.plan.live

    def request_stop(self) -> None:
        """Stop the sources. The items under way still come out, and then the iteration ends."""
        self._coordinator.request_stop()

    def cancel(self) -> None:
        """End the iteration now, and discard the items under way. Any task or thread may call it."""
        self._length = 0
        self._coordinator.cancel()

    def _prepared(self) -> Execution:
        if not self._execution.ready:
            raise PipelineError("the run has not started: use `with pipe.open() as run`, or `async with`")
        return self._execution

    def _open_queue(self) -> Queue[Chunk]:
        if self._left:
            raise PipelineError("the run has ended: iterate it inside its `with` block")
        self._prepared()
        self._settled = self._at
        assert self._chunks is not None
        return self._chunks

    def _ask(self) -> None:
        """Note that the consumer has finished with every item so far, and is about to wait for a chunk.

        This may ask for a training step, count lost records, or start a checkpoint.
        """
        execution = self._execution
        if self._demand is not None and not self._asked and not self._demand.closed:
            self._asked = True
            self._demand.put_nowait(None)
        if not execution.has_effects:
            execution.consumed_soon(lambda: self._consumed(self._at))
            if self._marks:
                execution.checkpoint_if_due(self._handed_out, lambda: self._consumed(self._at))
        self._consumer.ask()

    def _raise(self, error: Exception, end: type[Exception]) -> NoReturn:
        """Record and raise the queue's `error`. If it only says that the queue is closed, raise `end`."""
        execution = self._execution
        if not isinstance(error, QueueClosed):
            self._failure = error
            self._attach_others()
            raise error
        if self._coordinator.cancelled and self._coordinator.error is not None:
            raise self._coordinator.error
        self._saw_end = not self._coordinator.cancelled
        if self._saw_end and execution.run_state.rejected.pending:
            execution.consumed(execution.reached())
        raise end from None

    def _take(self, chunk: Chunk) -> None:
        if not self._coordinator.cancelled:
            self._rows, self._marks = chunk.rows(), chunk.marks
            if len(chunk):
                self._keys = chunk.keys
            self._at = self._settled = 0
            self._length = len(chunk)
            self._handed_out += len(chunk)
            self._asked = self._asked and not len(chunk)

    def _consumed(self, at: int) -> Position:
        return self._marks(at) if self._marks else self._execution.start

    def _wait_for_demand(self) -> None:
        """In the training thread: block until the consumer asks for another step."""
        assert self._demand is not None
        context = self._execution.plan.contexts[-1]
        started = perf_counter()
        try:
            with context.waiting():
                self._demand.get_blocking()
        except QueueClosed:
            raise Stopped from None
        finally:
            context.meter.record_demand_wait(perf_counter() - started)

    def _attach_others(self) -> None:
        """Add the failures that came later in the data to the one that the consumer got."""
        if isinstance(self._failure, StageError):
            for other in list(self._execution.run_state.failures):
                attach_error(self._failure, other)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (Stopped, Abandoned):
        raise PipelineError("the run was cancelled before it had started") from None


def _seconds(name: str, value: float | str) -> float:
    try:
        return value if isinstance(value, int | float) and value >= 0 else seconds(value)
    except (TypeError, ValueError):
        raise PipelineError(f"{name} must be seconds, or a duration such as 30s, not {value!r}") from None


@atexit.register
def _leave_open_runs() -> None:
    """Close the runs that are still open when the interpreter exits.

    A generator that holds a run is finalized only after threads have stopped, too late to close the run.
    """
    for run in list(_OPEN):
        run.__exit__(None, None, None)
