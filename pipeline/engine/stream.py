"""A `Stream` counts and times one node's chunks, names the node in errors, and closes its generator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Sequence

from pipeline.data.chunk import Chunk, Marks, Stopped
from pipeline.data.position import COUNTS, LostRecords, with_counts, with_losses
from pipeline.engine.context import NodeContext
from pipeline.errors import StageError


class Stream(Iterator[Chunk]):
    """An iterator over the chunks of one node, or of stages that are fused.

    The generator is made by the first thread that asks for a chunk, and only that thread closes it, since
    users' code may be tied to its thread. An end, a stop or a failure closes everything upstream.

    `count` is how many items the node put out in earlier runs. It is `None` for fused stages, which count
    their own items and time.
    """

    def __init__(
        self,
        start: Callable[[], Generator[Chunk]],
        contexts: Sequence[NodeContext],
        count: int | None,
        upstream: Stream | None = None,
    ) -> None:
        self._start = start
        self._chunks: Generator[Chunk] | None = None
        self._contexts = contexts
        self._context = contexts[-1]
        self._count = count
        self._upstream = upstream
        self._thread: int | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._handed_over = 0.0

    def __next__(self) -> Chunk:
        context = self._context
        with self._lock:
            self._thread = threading.get_ident()
            if self._closed:
                raise StopIteration if self._chunks is not None else Stopped
        activity = context.run_state.activities.current()
        outer_stage, outer_key, outer_spent = activity.stage, activity.key, activity.spent
        activity.work(context.name)
        activity.spent = 0.0
        started = activity.since
        before = context.meter.items
        try:
            if self._chunks is None:
                for each in self._contexts:
                    each.meter.use_thread(activity.track.number)
                self._chunks = self._start()
            chunk = next(self._chunks)
        except (StopIteration, Stopped):
            self.close()
            # A cancellation closes queues, which could otherwise pass for the end of the data.
            context.check()
            raise
        except BaseException as error:
            blamed = context.blame(error)
            if isinstance(blamed, StageError):
                context.run_state.fail(blamed)
            self.close()
            raise blamed  # noqa: B904 - the cause is already set
        finally:
            waited = activity.spent
            if not self._handed_over:
                context.meter.record_first_chunk(waited, awaited=activity.is_helped)
            activity.work(outer_stage, outer_key)
            elapsed = activity.since - started
            activity.spent = outer_spent + elapsed
            busy = 0.0 if self._count is None else elapsed - waited
            for each in self._contexts:
                each.meter.record_chunk(busy, waited, started - (self._handed_over or started))
            self._handed_over = activity.since
        if self._count is not None:
            # `train` counts its steps itself, since a skipped batch gives no item.
            counted = (
                chunk.marks if context.node.trains else _counting(chunk.marks, context.name, self._count)
            )
            marks = _with_losses(counted, losses) if (losses := context.losses) else counted
            chunk = chunk.with_marks(marks)
            self._count += len(chunk)
            context.meter.add_items(len(chunk))
        activity.show(context.name, "stage", started, activity.since, before, context.meter.items)
        if (timeline := context.run_state.timeline) is not None and len(chunk):
            timeline.arrow(context.name, lambda: chunk.marks(len(chunk)).get(COUNTS, {}))
        return chunk

    def close(self) -> None:
        with self._lock:
            if self._closed or self._thread not in (None, threading.get_ident()):
                return
            self._closed = True
        try:
            if self._chunks is not None:
                self._chunks.close()
        except Stopped:
            pass
        except Exception as error:
            self._context.coordinator.request_stop(self._context.blame(error))
        if self._upstream is not None:
            self._upstream.close()


def _counting(marks: Marks, name: str, before: int) -> Marks:
    return lambda i: with_counts(marks(i), {name: before + i})


def _with_losses(marks: Marks, losses: tuple[LostRecords, ...]) -> Marks:
    return lambda i: with_losses(marks(i), losses)
