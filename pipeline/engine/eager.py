"""An eager run is for debugging: it uses no jit, workers or read-ahead, and one thread for users' code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterable, Generator, Iterator
from types import TracebackType
from typing import Any, Self

from pipeline.data.chunk import Chunk, Stopped
from pipeline.definition.nodes import Definition
from pipeline.device.options import PlacementOptions
from pipeline.engine.run import Run
from pipeline.errors import StageError
from runners import Coordinator, Queue, QueueClosed, TaskRunner, ThreadRunner
from runners.task import consume


class EagerRun(Run):
    """A run that makes each chunk only when it is asked for, with every stage on the inline executor.

    Under a plain `with`, the work is done in the caller's thread. Under `async with` it is done in one other
    thread, since the loop must not block, and async functions stay on the loop.
    """

    def __init__(self, definition: Definition, *settings: Any, **options: Any) -> None:
        super().__init__(definition, *settings, **options)
        self._stall = None  # A function that sits at a breakpoint has not stalled.
        self._eager = self._execution.run_state.eager = _EagerLoop(self._coordinator)
        self._has_model = any(isinstance(stage, PlacementOptions) for stage in definition.stages)
        self._output: Generator[Chunk] | None = None
        self._in_caller = False

    def __enter__(self) -> Self:
        self._in_caller = True
        super().__enter__()
        try:
            self._eager.use_own_loop()
            self._set_up()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        self._chunks = _InlineOutput(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._cancel_after(raised)
            self._close_output()
        finally:
            super().__exit__(kind, raised, traceback)

    def _start(self) -> None:
        if self._in_caller:
            return
        chunks = self._chunks = _RequestedOutput()
        self._coordinator.attach(chunks)
        self._coordinator.attach(chunks.requests)
        ready: Queue[None] = Queue()

        def serve() -> None:
            try:
                self._set_up()
                ready.close()
                for _ in chunks.requests:
                    chunks.put_blocking(self._pull())
            except QueueClosed:
                chunks.close()
            except BaseException as error:
                ready.close(error)
                chunks.close(error)
            finally:
                self._close_output()

        self._coordinator.start(ThreadRunner(serve, name="pipectl eager"))
        next(ready, None)

    def _set_up(self) -> None:
        with self._without_jit():
            self._output = self._prepare(wait_for_demand=lambda: None)
        self._demand = None  # Nothing runs unless it is asked for, so there is no demand to queue.

    def _pull(self) -> Chunk:
        """Make the next chunk. Raises `QueueClosed` at the end."""
        assert self._output is not None
        try:
            with self._without_jit():
                chunk = None if self._coordinator.cancelled else next(self._output, None)
        except StageError as error:
            if self._in_caller and isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__ from None
            raise
        if chunk is None:
            raise QueueClosed
        return chunk

    def _close_output(self) -> None:
        with contextlib.closing(self._eager), self._execution.run_state.lifetimes.inline:
            if self._output is not None:
                self._output.close()

    @contextlib.contextmanager
    def _without_jit(self) -> Iterator[None]:
        if self._has_model or "jax" in sys.modules:
            import jax

            with jax.disable_jit():
                yield
        else:
            yield


class _InlineOutput(Queue[Chunk]):
    """The output under a plain `with`: each chunk is made in the thread that asks for it."""

    def __init__(self, run: EagerRun) -> None:
        super().__init__()
        self._run = run

    def get_blocking(self, timeout: float | None = None) -> Chunk:
        return self._run._pull()


class _RequestedOutput(Queue[Chunk]):
    """The output under `async with`: `get` asks the run's thread to make a chunk, and waits for it.

    If an earlier `get` was cancelled after asking, its request is reused.
    """

    def __init__(self) -> None:
        super().__init__()
        self.requests: Queue[None] = Queue()
        self._requested = False

    def _request(self) -> None:
        if not self._requested:
            self._requested = True
            self.requests.put_nowait(None)

    async def get(self, *args: Any) -> Chunk:
        self._request()
        chunk = await super().get(*args)
        self._requested = False
        return chunk

    def get_blocking(self, timeout: float | None = None) -> Chunk:
        self._request()
        chunk = super().get_blocking(timeout)
        self._requested = False
        return chunk


class _EagerLoop:
    """Implements `Eager`: runs async code while plain code waits for it.

    It uses the coordinator's event loop, or after `use_own_loop`, one in the waiting thread.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._own: Any = None

    def use_own_loop(self) -> None:
        """Create an event loop for this thread, unless it is already running one, as in a notebook."""
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._own = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def close(self) -> None:
        if self._own is not None:
            self._own.close()

    def iterate(self, items: AsyncIterable[Any]) -> Generator[Any]:
        """Yield the items of an async iterable. A single task makes them all, each when it is asked for."""
        made: Queue[Any] = Queue()
        wanted: Queue[None] = Queue()

        async def hand_over(item: Any) -> None:
            await made.put(item)
            await wanted.get()

        async def produce() -> None:
            try:
                await consume(items, hand_over)
            except Exception as error:
                if not (wanted.closed and isinstance(error, QueueClosed)):
                    made.close(error)
            finally:
                made.close()

        with contextlib.ExitStack() as cleanup:
            if self._own is None:
                self._coordinator.attach(made)
                self._coordinator.start(TaskRunner(produce, name="pipectl eager"))
                take = made.get_blocking
            else:
                loop = self._own.get_loop()
                task = loop.create_task(produce())
                cleanup.callback(lambda: task.done() or loop.run_until_complete(task))

                def take() -> Any:  # type: ignore[misc]
                    return loop.run_until_complete(made.get())

            cleanup.callback(wanted.close)
            while True:
                try:
                    item = take()
                except QueueClosed:
                    if self._coordinator.cancelled:
                        raise Stopped from None
                    return
                yield item
                wanted.put_nowait(None)
