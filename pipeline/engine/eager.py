"""What stands in for threads and tasks in an eager run, where nothing is computed until it is needed."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterable, Generator
from typing import Any

from pipeline.data.chunk import Stopped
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
