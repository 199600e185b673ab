"""A bounded queue of chunks between threads: the only place where a pipeline buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from pipeline.data.chunk import Chunk, Stopped
from runners import Coordinator, Queue, QueueClosed, ThreadRunner

CHUNKS = 4
BYTES = 32 << 20
PREFETCH_BYTES = 1 << 30


class Prefetcher:
    """Pumps each stream into one queue from a thread of its own, and ends when they all have.

    The queue holds `CHUNKS` chunks and `BYTES` bytes, or `items` items and `PREFETCH_BYTES`. A stream's
    failure is raised after the chunks before it, and stops the other streams. `get` blocks inside
    `waiting()`.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        name: str,
        streams: Sequence[Iterator[Chunk]],
        items: int | None = None,
        waiting: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.queue: Queue[Chunk] = (
            Queue(CHUNKS, max_bytes=BYTES)
            if items is None
            else Queue(items, max_bytes=PREFETCH_BYTES, count=lambda chunk: len(chunk) or 1)
        )
        self._slice = items and max(1, items // 2)
        self._waiting = waiting
        self._running = list(streams)
        coordinator.attach(self.queue)
        if not streams:
            self.queue.close()
        for stream in streams:
            coordinator.start(ThreadRunner(self._pump, stream, name=name))

    def _pump(self, stream: Iterator[Chunk]) -> None:
        # A failure in `close` is left to the coordinator, which raises it when the run exits.
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(getattr(stream, "close", lambda: None))
            try:
                for chunk in stream:
                    for part in chunk.split(self._slice) if self._slice else (chunk,):
                        self.queue.put_blocking(part)
            except QueueClosed:
                return
            except BaseException as error:
                self.queue.close(error)
            self._running.remove(stream)
            if not self._running:
                self.queue.close()

    def get(self, timeout: float | None = None) -> Chunk | None:
        """The next chunk, or `None` at the end. Raises `TimeoutError` after `timeout` seconds."""
        try:
            with self._waiting():
                return self.queue.get_blocking(timeout)
        except Exception as error:
            # A failure behind discarded chunks would come out of its turn.
            if self.queue.cancelled:
                raise Stopped from None
            if isinstance(error, QueueClosed):
                return None
            raise

    def __iter__(self) -> Iterator[Chunk]:
        while (chunk := self.get()) is not None:
            yield chunk

    def held(self) -> tuple[int, int]:
        """The items and bytes in the queue."""
        chunks = self.queue.peek()
        return sum(map(len, chunks)), self.queue.statistics().bytes

    def close(self) -> None:
        """Discard what is buffered. Each stream is closed by its own thread."""
        self.queue.cancel()
