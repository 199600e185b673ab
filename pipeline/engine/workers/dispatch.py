"""The dispatcher, which cuts a group's input into work items and puts the results back together."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from pipeline.data.chunk import Chunk, Marks, Position, Stopped, join_chunks
from pipeline.data.journal import Journal
from pipeline.data.keys import Keys, join_keys
from pipeline.data.position import having_read
from pipeline.engine.stream import Stream
from pipeline.engine.workers.autotune import Tuner
from pipeline.engine.workers.batch_rows import RESERVED_BYTES
from pipeline.engine.workers.executor import Executor, WorkItem
from pipeline.engine.workers.messages import PartialResult
from pipeline.engine.workers.stage_group import Upstream
from runners import Queue, QueueClosed, ThreadRunner

T = TypeVar("T")

WINDOW = 4
"""At most this many times the executor's capacity of items may be under way or waiting to be collected."""

WINDOW_BYTES = 64 << 20
"""If those items would hold more than this many bytes, the window shrinks, down to the executor's capacity.
"""

_WORK_ITEMS = 2048
_WORK_BYTES = 4 << 20
"""The most items and bytes in a work item."""

_JOINED_BYTES = 1 << 20


@dataclasses.dataclass(slots=True)
class ItemCosts:
    """What an item has cost of late, and the size of the work items that suits this."""

    seconds: float | None = None
    nbytes: float = 0.0
    work_size: int = 1


class Dispatcher:
    """Gives an executor its work, and yields the output in the input's order, or as it finishes.

    For an executor with workers, a thread reads the input ahead and cuts it into work items, sized by what
    earlier ones cost. `WINDOW` and `WINDOW_BYTES` bound how far. A stop cancels the work that is under way.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._stages = stages = executor.stages
        self._allocator = stages.allocator
        self._unordered = None if stages.ordered else _FinishingOrder(stages.calls[0].name)
        self._ready: Queue[WorkItem] = Queue(sys.maxsize)
        """The work items to collect, in the order of the output."""
        self._room = threading.Condition()
        self._open: set[WorkItem] = set()
        self._items = 0
        """The number of items in the work items that are submitted but not yet fully collected."""
        self._uncollected = 0
        """The bytes of the results that wait to be collected."""
        self._costs = ItemCosts()
        self._input_bytes = 0.0
        self._tuning = threading.Lock()

    def run(self, upstream: Stream, state: Any) -> Generator[Chunk]:
        """The output for `upstream`. `state` is the first stage's entry in the position to resume from."""
        if self._executor.capacity(self._costs.work_size):
            return self._joined(self._collect(upstream, state))
        return self._in_turn(upstream, state)

    def _in_turn(self, upstream: Stream, state: Any) -> Generator[Chunk]:
        """For an executor without workers, do each work item when its output is asked for."""
        self._costs.work_size = self._executor.work_size(0.0)
        for work in self._work_items(upstream, state):
            self._reserve(work)
            results = map(functools.partial(self._receive, work), self._executor.submit(work))
            yield from self._stages.chunks(results, self._position_before(work), work.chunk.keys)
            self._settle(work)
        yield from self._ending()

    def _reserve(self, work: WorkItem) -> None:
        if self._allocator is not None:
            work.expected, work.rows = self._allocator.reserve(len(work.chunk))

    def _receive(self, work: WorkItem, result: PartialResult) -> PartialResult:
        """Account for a new result, and give its items the arrays that were written in place."""
        if self._allocator is not None and (items := result.rows()):
            first = result.lineage[-1].before
            work.outputs = first + len(items)
            if work.rows is not None and result.written:
                result.weigh()  # The rows were counted when they were reserved.
                work.rows.fill(items, first, result.written)
            if not result.written or result.written[-1] != work.outputs - 1:
                self._allocator.learn(items[-2:])
        return self._stages.account(result)

    def _settle(self, work: WorkItem) -> None:
        if self._allocator is not None:
            self._allocator.settle(len(work.chunk), work.expected, work.rows, work.outputs)
            work.rows = None

    @property
    def _row_bytes(self) -> int:
        return 0 if self._allocator is None else self._allocator.row_bytes

    def _position_before(self, work: WorkItem) -> Upstream:
        """Return the function that gives the input's position within `work`.

        Call it once for each work item, when its output comes next.
        """
        if self._unordered is None:
            return self._stages.in_order(work.chunk.marks)
        return self._unordered.hand_on(work.start)

    def _ending(self) -> list[Chunk]:
        """For an unordered stage, an empty chunk that moves the position past the end of the input."""
        if self._unordered is None or (end := self._unordered.end()) is None:
            return []
        position = self._stages.at_end(end)
        return [Chunk.empty(lambda: position)]

    def _joined(self, collected: Generator[tuple[Chunk, bool]]) -> Generator[Chunk]:
        """Join the chunks that are already waiting into one, or each stage would make chunks smaller."""
        gathered: list[Chunk] = []
        items = 0
        with contextlib.closing(collected):
            try:
                for chunk, more in collected:
                    gathered += [chunk] if len(chunk) else []
                    items += len(chunk)
                    full = items >= _WORK_ITEMS or items * self._costs.nbytes >= _JOINED_BYTES
                    if gathered and (full or not more or not len(chunk)):
                        joined, gathered, items = join_chunks(gathered), [], 0
                        yield joined
                    if not len(chunk):
                        yield chunk
            except Exception:
                if gathered:
                    yield join_chunks(gathered)
                raise

    def _has_more(self, work: WorkItem) -> bool:
        if len(work.results) or not work.results.closed:
            return len(work.results) > 0
        return any(len(following.results) for following in self._ready.peek(1))

    def _collect(self, upstream: Stream, state: Any) -> Generator[tuple[Chunk, bool]]:
        """Start the input thread, and yield each output chunk with whether the next one is ready too."""
        stages, context = self._stages, self._stages.contexts[-1]
        context.coordinator.attach(self)
        context.meter.watch_queue(self.held)
        context.coordinator.start(
            ThreadRunner(self._submit_all, upstream, state, name=f"pipectl {context.name} input")
        )
        try:
            while (work := self._next(self._ready)) is not None:
                yield from self._output_of(work)
            if stages.cancelled:
                raise Stopped
            for chunk in self._ending():
                yield chunk, False
        finally:
            self.cancel()

    def _output_of(self, work: WorkItem) -> Iterator[tuple[Chunk, bool]]:
        for chunk in self._stages.chunks(self._results(work), self._position_before(work), work.chunk.keys):
            yield chunk, self._has_more(work)
        self._settle(work)
        with self._room:
            self._open.discard(work)
            self._items -= len(work.chunk) or 1
            self._room.notify()

    def _next(self, queue: Queue[T]) -> T | None:
        """Wait for the next work item or result, and return `None` at the end."""
        with self._stages.contexts[-1].waiting():
            return next(queue, None)

    def cancel(self) -> None:
        with self._room:
            self._stages.cancelled = True
            abandoned, self._open = self._open, set()
            self._items = 0
            self._room.notify()
        self._ready.cancel()
        for work in abandoned:
            work.results.cancel()
        self._executor.close()
        if self._allocator is not None:
            self._allocator.close()

    close = cancel

    def held(self) -> tuple[int, int]:
        return self._items, int(self._items * (self._costs.nbytes + self._row_bytes))

    def _results(self, work: WorkItem) -> Iterator[PartialResult]:
        while True:
            result = self._next(work.results)
            if self._stages.cancelled:
                raise Stopped
            if result is None:
                return
            self._hold(-result.nbytes)
            yield result

    def _hold(self, size: int) -> None:
        """Add `size` to the bytes of uncollected results, and set or clear `over_budget` to match.

        The window alone is not enough, since an item's output may be larger than expected.
        """
        with self._room:
            self._uncollected += size
            was, self._stages.over_budget = self._stages.over_budget, self._uncollected > WINDOW_BYTES
        if was and not self._stages.over_budget:
            self._executor.resume()

    def _submit_all(self, upstream: Stream, state: Any) -> None:
        """Read the input and submit its work items as the window allows. This runs in a thread of its own.

        An error in the input reaches the consumer only after the output that comes before it.
        """
        cause = None
        try:
            for work in self._work_items(map(self._weigh, upstream), state):
                with self._room:
                    self._room.wait_for(lambda: self._items < self._window() or self._stages.cancelled)
                    if self._stages.cancelled:
                        return
                    self._open.add(work)
                    self._items += len(work.chunk) or 1
                self._reserve(work)
                if work.queued:
                    self._ready.put_blocking(work)
                self._executor.submit(work)
        except QueueClosed:
            return
        except BaseException as error:
            cause = error
        finally:
            upstream.close()
        with self._room:
            self._room.wait_for(lambda: not self._open)
        self._ready.close(cause)

    def _weigh(self, chunk: Chunk) -> Chunk:
        if len(chunk):
            self._input_bytes = chunk.nbytes / len(chunk)
        return chunk

    def _work_items(self, upstream: Iterator[Chunk], state: Any) -> Iterator[WorkItem]:
        """Cut the input into work items of the current size.

        When an unordered stage resumes, the inputs that it had read but not yet put out come first.
        """
        stages, order = self._stages, self._unordered
        start = 0
        if order and state:
            owed, rest = order.replay(state, upstream)
            if stages.contexts[0].follows_change and not order.is_as_stored(state):
                stages.contexts[0].input_changed("its input is not what it was before the resume")
            stages.skips = {stages.calls[0].name: state["children"]}
            for at, item in owed:
                yield WorkItem(item, at, stages.take_skips(1), True, self._on_result)
            upstream = itertools.chain([rest] if rest else [], upstream)
            start = state["read"]
        for chunk in upstream:
            at, total = 0, len(chunk)
            while True:
                size = self._next_size()
                part = chunk.slice(
                    at, at + (self._allocator.whole_batches(size) if self._allocator else size)
                )
                if order:
                    order.read(part, start + at)
                if total or not order:
                    yield WorkItem(part, start + at, stages.take_skips(len(part)), not order, self._on_result)
                at += len(part)
                if at >= total:
                    break
            start += total

    def _next_size(self) -> int:
        return (
            self._costs.work_size
            if self._allocator is None
            else min(self._costs.work_size, self._allocator.most_inputs())
        )

    def _window(self) -> int:
        """How many items may be under way or waiting."""
        busy = self._executor.capacity(self._next_size())
        if self._costs.seconds is None:
            return busy
        # With a second work item ready for it, a worker does not wait for the driver.
        least = 2 * busy if 0 < self._row_bytes < RESERVED_BYTES else busy
        return max(least, min(WINDOW * busy, int(WINDOW_BYTES / (self._costs.nbytes + self._row_bytes + 1))))

    def _on_result(self, work: WorkItem, result: PartialResult | None) -> None:
        """Called by a worker with each result, or with `None` if the worker itself has failed."""
        if result is not None:
            self._receive(work, result)
            seconds = sum(result.seconds) + result.read_seconds
            work.seconds += seconds
            work.output_bytes += result.nbytes
            self._hold(result.nbytes)
            if done := result.lineage[0].stop:
                self._measure(work.seconds, work.output_bytes, done)
            if self._stages.tuner is not None:
                self._tune(self._stages.tuner, done - work.done, seconds)
                work.done = done
        if not work.queued and (result is None or self._worth_collecting(work, result)):
            work.queued = True
            self._ready.put_blocking(work)

    def _tune(self, tuner: Tuner, items: int, seconds: float) -> None:
        stages = self._stages
        room = int(WINDOW_BYTES / (self._costs.nbytes + self._row_bytes + 1))
        grain = seconds if self._row_bytes else 0.0
        with self._tuning:
            tuner.observe(time.perf_counter(), items, seconds, room, bool(stages.warming), grain)
            if tuner.workers == stages.workers:
                return
            stages.set_workers(tuner.workers)
        with self._room:
            self._room.notify()

    def _worth_collecting(self, work: WorkItem, result: PartialResult) -> bool:
        """Whether an unordered work item should take the next place in the output, given its new `result`.

        Once it has that place, the other work items wait until it ends.
        """
        if result.lineage[0].stop == len(work.chunk) or work.output_bytes > _WORK_BYTES:
            return True
        call = self._stages.calls[0]
        return call.action == "flat_map" or (bool(result.failures) and not call.tolerant)

    def _measure(self, seconds: float, size: int, items: int) -> None:
        """Choose the size of the next work items, given that `items` took `seconds` and gave `size` bytes."""
        first = self._costs.seconds is None
        # A rise counts at once and a fall slowly, since a work item that is too large leaves workers idle.
        self._costs.seconds = max(seconds / items, 0.7 * (self._costs.seconds or 0))
        self._costs.nbytes = max(size / items + self._input_bytes, 0.9 * self._costs.nbytes)
        room = RESERVED_BYTES // 4 if self._row_bytes else _WORK_BYTES
        limits = _WORK_ITEMS, 2 * self._costs.work_size, int(room / (self._costs.nbytes + 1))
        self._costs.work_size = max(1, min(self._executor.work_size(self._costs.seconds), *limits))
        if first:
            with self._room:
                self._room.notify()


class _InputSpan(NamedTuple):
    """`size` inputs from number `start` on."""

    start: int
    size: int
    marks: Marks
    keys: Keys

    @property
    def stop(self) -> int:
        return self.start + self.size

    def part(self, start: int, stop: int) -> _InputSpan:
        marks, keys = self.marks, self.keys.take(range(start, stop))
        return _InputSpan(self.start + start, stop - start, lambda i: marks(start + i), keys)


class _FinishingOrder:
    """Works out exact positions for a stage with `ordered=False`, which puts items out as they finish.

    In the stage's state, `read` is how many inputs it had read, and `owed` lists those that it had not yet
    put out. They are listed in the order in which they later came out, as far as that is known. A resume
    reads them again, and repeats that order. Only the first `checked` must be the same records again: none
    of the others has been put out, so a changed mixture may give new ones in their place.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._journal = Journal()
        self._waiting: dict[int, _InputSpan] = {}
        self._frontier: _InputSpan | None = None
        self._furthest: _InputSpan | None = None
        """Of the spans that have been put out, the last in the order of the input."""
        self._lock = threading.Lock()

    def read(self, chunk: Chunk, start: int) -> None:
        """Note that `chunk`, whose first input is number `start`, is under way."""
        span = _InputSpan(start, len(chunk), chunk.marks, chunk.keys)
        with self._lock:
            self._frontier = span
            if span.size:
                self._waiting[start] = span

    def replay(
        self, state: Mapping[str, Any], chunks: Iterator[Chunk]
    ) -> tuple[list[tuple[int, Chunk]], Chunk | None]:
        """Read again the inputs that `state` covers.

        Returns those still to be put out, numbered and in output order, and the unused rest of the last
        chunk.
        """
        wanted = sorted((start, start + size, rank) for rank, (start, size) in enumerate(state["owed"]))
        ends = [stop for _, stop, _ in wanted]
        found: list[tuple[int, int, Chunk]] = []
        done, rest = 0, None
        while done < state["read"] and (chunk := next(chunks, None)) is not None:
            size = min(len(chunk), state["read"] - done)
            for start, stop, rank in wanted[bisect.bisect_right(ends, done) :]:
                if start >= done + size:
                    break
                # Single items, since these workers may differ from those that made the order.
                for at in range(max(start, done), min(stop, done + size)):
                    found.append((rank, at, chunk.slice(at - done, at - done + 1)))
            self._frontier = _InputSpan(done, size, chunk.marks, chunk.keys.take(range(size)))
            if done < (checked := state.get("checked", 0)) <= done + size:
                self._furthest = self._frontier.part(0, checked - done)
            done += size
            rest = chunk.slice(size, len(chunk)) if size < len(chunk) else None
        owed = [(start, chunk) for _, start, chunk in sorted(found, key=lambda entry: entry[:2])]
        self._waiting = {start: _InputSpan(start, 1, chunk.marks, chunk.keys) for start, chunk in owed}
        return owed, rest

    def is_as_stored(self, state: Mapping[str, Any]) -> bool:
        """After `replay`: whether the last checked input and the owed ones before it are the same records."""
        return not state.get("checked") or state["keys"] == _checksum(self._furthest, self._waiting.values())

    def hand_on(self, start: int) -> Upstream:
        """Record that the span at `start` is put out next, and return a function for its positions."""
        with self._lock:
            span = self._waiting.pop(start)
            entry = self._journal.record(span)
            before = self._furthest
            is_furthest = before is None or before.stop <= start
            self._furthest = span if is_furthest else before

        def upstream(done: int, children: int) -> Position:
            begun = done + bool(children)
            out = span.part(0, begun) if is_furthest and begun else before
            with self._lock:
                spans = [span.part(done, span.size), *self._journal.since(entry), *self._waiting.values()]
                position = self._position([each for each in spans if each.size], children, out)
            return having_read(position, out.marks(out.size)) if out else position

        return upstream

    def end(self) -> Position | None:
        """The position once everything is out, if anything was read."""
        return self._frontier and self._position([], 0, None)

    def _position(self, spans: list[_InputSpan], children: int, out: _InputSpan | None) -> Position:
        assert self._frontier is not None
        if not spans:
            return self._frontier.marks(self._frontier.size)
        oldest = min(spans, key=lambda span: span.start)
        owed: list[list[int]] = []
        for span in spans:
            if owed and sum(owed[-1]) == span.start - oldest.start:
                owed[-1][1] += span.size
            else:
                owed.append([span.start - oldest.start, span.size])
        read = self._frontier.start + self._frontier.size - oldest.start
        state = {"owed": owed, "read": read, "children": children}
        if out is not None and out.stop > oldest.start:
            state |= {"checked": out.stop - oldest.start, "keys": _checksum(out, spans)}
        return {**oldest.marks(0), self._name: state}


def _checksum(out: _InputSpan | None, owed: Iterable[_InputSpan]) -> int | None:
    """A checksum of the keys of the last input in `out`, and of the `owed` inputs up to that."""
    if out is None:
        return None
    earlier = [span.part(0, min(span.size, out.stop - span.start)) for span in owed if span.start < out.stop]
    keys = join_keys([span.keys for span in (out.part(out.size - 1, out.size), *earlier)])
    return int(keys.hashes().sum()) & 0xFFFFFFFF
