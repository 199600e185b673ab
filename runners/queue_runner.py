"""Producers that fill one bounded queue, and close it when the last of them has exited."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from runners.coordinator import Coordinator, Runner
from runners.queue import Queue, QueueClosed, inputs
from runners.task import TaskRunner, consume
from runners.thread import ThreadRunner

T = TypeVar("T")


class QueueRunner(Generic[T]):
    """Runs producers that put what they yield into one queue, which closes when the last has exited.

    A producer that fails closes the queue with its error, and cancels the producers upstream of it. On a
    stop, a producer that has read from another runner's queue goes on until that queue has drained, and the
    others are cancelled. Nothing that a producer has yielded is lost to a stop, so the queue may then be
    over its capacity by one item for each producer.

    Args:
        queue: The queue to fill.
        producers: Generator functions without arguments. An async one runs in a task, and a plain one in a
            thread.
        name: The name of their tasks and threads. By default each has its function's name.
        stops_itself: Whether the producers watch for a stop and end by themselves. A stop then does not
            cancel them, and another runner's error does not reach this queue.

    Example:
        from runners import Coordinator, Queue, QueueRunner

        async def evens():
            for number in range(0, 6, 2):
                yield number

        def odds():
            yield from range(1, 6, 2)

        with Coordinator() as coordinator:
            queue = Queue(capacity=4)
            coordinator.start(QueueRunner(queue, [evens, odds]))
            assert sorted(queue) == [0, 1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        queue: Queue[T],
        producers: Iterable[Callable[[], AsyncIterable[T] | Iterable[T]]],
        *,
        name: str | None = None,
        stops_itself: bool = False,
    ) -> None:
        self.queue = queue
        self._name = name
        self._stops_itself = stops_itself
        self._producers = list(producers)
        for producer in self._producers:
            if not callable(producer):
                raise TypeError(f"a producer is a generator function, not {producer!r}: leave out the call")

    def __iter__(self) -> Iterator[Runner]:
        runners = [
            (_ThreadProducer if inspect.isgeneratorfunction(function) else _TaskProducer)(
                self.queue, function, self._name, self._stops_itself
            )
            for function in self._producers or [tuple]
        ]
        # All are counted before any runs, so one that ends at once cannot close the queue on the rest.
        self.queue._producers.update(runners)
        return iter(runners)


class _Halt(Exception):
    """Ends a producer from outside, so that a `QueueClosed` of its own still counts as a failure."""


class _Producer(Runner):
    def __init__(
        self, queue: Queue[Any], function: Callable[[], Any], name: str | None, stops_itself: bool
    ) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        name = name or getattr(named, "__name__", "producer")
        super().__init__(self._produce, function, name=name)  # type: ignore[misc, call-arg, arg-type]
        self._queue = queue
        self._stops_itself = stops_itself
        self._inputs: set[Queue[Any]] = set()

    def _produce(self, function: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _launch(self, coordinator: Coordinator) -> None:
        coordinator.attach(self._queue)
        self._queue._on_raise = coordinator._saw
        super()._launch(coordinator)

    def _upstream(self) -> list[Queue[Any]]:
        return [queue for queue in list(self._inputs) if queue._on_raise is not None]

    def _on_stop(self, error: BaseException | None) -> None:
        if not self._stops_itself and not self._upstream():
            self.cancel()

    def _on_exit(self, error: BaseException | None) -> None:
        assert self._coordinator is not None
        self._queue._producers.discard(self)
        if error is not None:
            self._queue.close(self._coordinator.error)
            self._cancel_upstream()
            for sibling in list(self._queue._producers):
                sibling.cancel()
        elif not self._queue._producers:
            self._queue.close(None if self._stops_itself else self._coordinator.error)

    def _cancel_upstream(self) -> None:
        for queue in self._upstream():
            for producer in list(queue._producers):
                if not producer.cancelled:
                    producer.cancel()
                    producer._cancel_upstream()


class _TaskProducer(_Producer, TaskRunner):
    async def _produce(self, function: Callable[[], Any]) -> None:
        inputs.set(None if self._stops_itself else self._inputs)
        items = function()
        with contextlib.suppress(_Halt):
            if isinstance(items, AsyncIterable):
                await consume(items, self._put)
            elif inspect.iscoroutine(items):
                items.close()
                raise TypeError(f"the producer {self.name} must yield its items")
            else:
                for item in items:
                    await self._put(item)

    async def _put(self, item: Any) -> None:
        try:
            await self._queue.put(item)
        except QueueClosed:
            raise _Halt from None
        except BaseException:
            with contextlib.suppress(QueueClosed):
                self._queue.put_nowait(item, force=True)
            raise
        if self.cancelled:
            raise _Halt


class _ThreadProducer(_Producer, ThreadRunner):
    def _interrupt(self) -> None:
        self._queue._wake_putters()

    def _produce(self, function: Callable[[], Any]) -> None:
        inputs.set(None if self._stops_itself else self._inputs)
        with contextlib.closing(function()) as items:
            for item in items:
                try:
                    self._queue._put_unless(item, lambda: self.cancelled)
                except QueueClosed:
                    return
                if self.cancelled:
                    return
