"""What stands in for threads and tasks in an eager run, where nothing is computed until it is needed."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import AsyncIterable, Callable, Generator, Iterator, Sequence
from typing import Any

from pipeline.data.chunk import Chunk, Stopped
from pipeline.definition.feed import Prefetcher
from runners import Coordinator, Queue, QueueClosed, TaskRunner
from runners.task import consume


class EagerLoop:
    """Runs async functions for plain code: on the coordinator's loop, or after `use_own_loop`, in place."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._own: Any = None

    def use_own_loop(self) -> None:
        import asyncio

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._own = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def close(self) -> None:
        if self._own is not None:
            self._own.close()

    def prefetch(self, streams: Sequence[Iterator[Chunk]]) -> Prefetcher:
        return PulledFeed(self._coordinator, streams)

    def iterate(self, items: AsyncIterable[Any]) -> Generator[Any]:
        """One task makes all the items, each when it is asked for."""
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


class PulledFeed(Prefetcher):
    """A feed without threads or a buffer: `get` runs the streams, in turn. One may yield `None` to pass."""

    def __init__(self, coordinator: Coordinator, streams: Sequence[Iterator[Chunk]]) -> None:
        super().__init__(coordinator, "", ())
        self._coordinator, self._streams = coordinator, streams
        self._turns = collections.deque(streams)

    def get(self, timeout: float | None = None) -> Chunk | None:
        while self._turns:
            if self._coordinator.cancelled:
                raise Stopped
            try:
                chunk = next(self._turns[0])
            except StopIteration:
                self._turns.popleft()
                continue
            self._turns.rotate(-1)
            if chunk is not None:
                return chunk
        return None

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for stream in self._streams:
                close: Callable[[], None] = getattr(stream, "close", lambda: None)
                closing.callback(close)
