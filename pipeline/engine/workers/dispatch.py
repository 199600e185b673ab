"""Sharing a group's input among its workers, and putting their output back together."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from pipeline.data.chunk import Chunk, Stopped, join_chunks
from pipeline.data.position import with_counts
from pipeline.engine.stream import Stream
from pipeline.engine.workers.autotune import Tuner
from pipeline.engine.workers.executor import Executor, WorkItem
from pipeline.engine.workers.fused import FusedStages
from pipeline.engine.workers.results import PartialResult
from pipeline.engine.workers.unordered import Unordered
from runners import Queue, QueueClosed, ThreadRunner

WINDOW = 4
"""The items in hand, finished or not, are at most this many times what keeps the workers busy..."""

WINDOW_BYTES = 64 << 20
"""...and no more than keep them busy, once they hold this much."""

_TASK_ITEMS = 2048
_TASK_BYTES = 4 << 20
_JOINED_BYTES = 1 << 20


class Dispatcher:
    """A thread cuts the input into tickets, sized by what earlier ones cost, and `run` collects them."""

    def __init__(self, group: FusedStages, crew: Executor, state: Any) -> None:
        self._group, self._crew, self._state = group, crew, state
        self._unordered = None if group.ordered else Unordered(group.calls[0].name)
        self._ready: Queue[WorkItem] = Queue(sys.maxsize)
        self._room = threading.Condition()
        self._open: set[WorkItem] = set()
        self._items = self._uncollected = 0
        self._task_size = 1
        self._seconds: float | None = None
        self._item_bytes = self._input_bytes = 0.0
        self._tuning = threading.Lock()

    def run(self, upstream: Stream) -> Generator[Chunk]:
        """Output that is already waiting goes on as one chunk, or chunks would only ever get smaller."""
        gathered: list[Chunk] = []
        items = 0
        with contextlib.closing(self._collect(upstream)) as collected:
            try:
                for chunk, more in collected:
                    gathered += [chunk] if len(chunk) else []
                    items += len(chunk)
                    full = items >= _TASK_ITEMS or items * self._item_bytes >= _JOINED_BYTES
                    if gathered and (full or not more or not len(chunk)):
                        joined, gathered, items = join_chunks(gathered), [], 0
                        yield joined
                    if not len(chunk):
                        yield chunk
            except Exception:
                if gathered:
                    yield join_chunks(gathered)
                raise

    def _has_more(self, ticket: WorkItem) -> bool:
        if len(ticket.pieces) or not ticket.pieces.closed:
            return len(ticket.pieces) > 0
        return any(len(following.pieces) for following in self._ready.peek(1))

    def _collect(self, upstream: Stream) -> Generator[tuple[Chunk, bool]]:
        """Each chunk, and whether the next is ready too."""
        group, context = self._group, self._group.contexts[-1]
        context.coordinator.attach(self)
        context.meter.watch_queue(self._held)
        context.coordinator.start(ThreadRunner(self._feed, upstream, name=f"pipectl {context.name} input"))
        try:
            while True:
                with context.waiting():
                    ticket = next(self._ready, None)
                if ticket is None:
                    break
                order = self._unordered
                before = order.hand_on(ticket.start) if order else group.in_order(ticket.chunk.marks)
                for chunk in group.chunks(self._pieces(ticket), before):
                    yield chunk, self._has_more(ticket)
                with self._room:
                    self._open.discard(ticket)
                    self._items -= len(ticket.chunk) or 1
                    self._room.notify()
            if group.cancelled:
                raise Stopped
            if self._unordered and (end := self._unordered.end()) is not None:
                counts = {context.name: group.counts[0]}
                yield Chunk.empty(lambda: with_counts(end, counts)), False
        finally:
            self.cancel()

    def cancel(self) -> None:
        with self._room:
            self._group.cancelled = True
            tickets, self._open, self._items = self._open, set(), 0
            self._room.notify()
        self._ready.cancel()
        for ticket in tickets:
            ticket.pieces.cancel()
        self._crew.close()

    close = cancel

    def _held(self) -> tuple[int, int]:
        return self._items, int(self._items * self._item_bytes)

    def _pieces(self, ticket: WorkItem) -> Iterator[PartialResult]:
        waiting = self._group.contexts[-1].waiting
        while True:
            with waiting():
                piece = next(ticket.pieces, None)
            if self._group.cancelled:
                raise Stopped
            if piece is None:
                return
            self._hold(-piece.nbytes)
            yield piece

    def _hold(self, size: int) -> None:
        """Count the bytes of pieces that wait, since items may have grown after their tickets were cut."""
        with self._room:
            self._uncollected += size
            was, self._group.over_budget = self._group.over_budget, self._uncollected > WINDOW_BYTES
        if was and not self._group.over_budget:
            self._crew.resume()

    def _feed(self, upstream: Stream) -> None:
        cause = None
        try:
            for chunk, start, skips, in_turn in self._tasks(upstream):
                ticket = WorkItem(chunk, start, skips, self._made)
                with self._room:
                    self._room.wait_for(lambda: self._items < self._window() or self._group.cancelled)
                    if self._group.cancelled:
                        return
                    self._open.add(ticket)
                    self._items += len(chunk) or 1
                if in_turn:
                    ticket.announced = True
                    self._ready.put_blocking(ticket)
                self._crew.submit(ticket)
        except QueueClosed:
            return
        except BaseException as error:
            cause = error
        finally:
            upstream.close()
        with self._room:
            self._room.wait_for(lambda: not self._open)
        self._ready.close(cause)

    def _tasks(self, upstream: Iterator[Chunk]) -> Iterator[tuple[Chunk, int, Mapping[str, int], bool]]:
        """Each task's input, its first item's number, its skips, and whether it must come out in its turn."""
        group, order, start = self._group, self._unordered, 0
        if order and self._state:
            owed, rest = order.replay(self._state, upstream)
            group.skips = {group.calls[0].name: self._state["children"]}
            for at, item in owed:
                yield item, at, group.take_skips(1), True
            upstream, start = itertools.chain([rest] if rest else [], upstream), self._state["read"]
        for chunk in upstream:
            at, total = 0, len(chunk)
            self._input_bytes = chunk.nbytes / total if total else self._input_bytes
            while True:
                task = chunk.slice(at, at + self._task_size)
                if order:
                    order.read(task, start + at)
                if total or not order:
                    yield task, start + at, group.take_skips(len(task)), not order
                at += len(task)
                if at >= total:
                    break
            start += total

    def _window(self) -> int:
        busy = self._crew.capacity(self._task_size)
        if self._seconds is None:
            return busy
        return max(busy, min(WINDOW * busy, int(WINDOW_BYTES / (self._item_bytes + 1))))

    def _made(self, ticket: WorkItem, piece: PartialResult | None) -> None:
        if piece is not None:
            self._group.account(piece)
            ticket.seconds += sum(piece.seconds)
            ticket.output_bytes += piece.nbytes
            self._hold(piece.nbytes)
            if done := piece.steps[0].stop:
                self._measure(ticket.seconds, ticket.output_bytes, done)
            if self._group.tuner is not None:
                self._tune(self._group.tuner, done - ticket.done, sum(piece.seconds))
                ticket.done = done
        if not ticket.announced and (piece is None or self._worth_collecting(ticket, piece)):
            ticket.announced = True
            self._ready.put_blocking(ticket)

    def _tune(self, tuner: Tuner, items: int, seconds: float) -> None:
        group = self._group
        room = int(WINDOW_BYTES / (self._item_bytes + 1))
        with self._tuning:
            tuner.observe(time.perf_counter(), items, seconds, room, bool(group.warming))
            if tuner.workers == group.workers:
                return
            group.set_workers(tuner.workers)
        with self._room:
            self._room.notify()

    def _worth_collecting(self, ticket: WorkItem, piece: PartialResult) -> bool:
        """An unordered ticket is collected to its end, so it waits until it cannot hold the others up."""
        if piece.steps[0].stop == len(ticket.chunk) or ticket.output_bytes > _TASK_BYTES:
            return True
        call = self._group.calls[0]
        return call.action == "flat_map" or (bool(piece.failures) and not call.tolerant)

    def _measure(self, seconds: float, size: int, items: int) -> None:
        first = self._seconds is None
        # A rise counts at once and a fall slowly, since a task that is too large leaves workers idle.
        self._seconds = max(seconds / items, 0.7 * (self._seconds or 0))
        self._item_bytes = max(size / items + self._input_bytes, 0.9 * self._item_bytes)
        limits = _TASK_ITEMS, 2 * self._task_size, int(_TASK_BYTES / (self._item_bytes + 1))
        self._task_size = max(1, min(self._crew.task_size(self._seconds), *limits))
        if first:
            with self._room:
                self._room.notify()
