"""This is the innermost loop of every executor: it calls users' functions on items, with retries.

Fused stages run in it back to back. `detach` copies a result if anything else refers to it, so code here must
not keep a reference to a result that it does not need.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Stopped
from pipeline.data.columns import Data
from pipeline.data.copies import IMMUTABLE, copy_item, detach
from pipeline.data.keys import Key, Keys, as_array
from pipeline.data.randomness import item_generator
from pipeline.data.truth import truth
from pipeline.data.unread import Loader, Unread, Unreadable
from pipeline.engine.workers.batch_calls import BatchCall, fields_of, row_origins, run_plainly
from pipeline.engine.workers.batch_rows import ReservedRows
from pipeline.engine.workers.gil_yielder import GilYielder
from pipeline.engine.workers.messages import (
    BadRows,
    Lineage,
    PartialResult,
    ReadFailed,
    StageCall,
    failures_of,
)
from pipeline.engine.workers.retries import Attempts

RESULT_SECONDS = 0.002
"""Seconds of work in one partial result. This bounds its bytes, its items' wait, and the time to cancel."""

_STRIDE_SECONDS = 0.00005
_LONGEST_STRIDE = 32

Finished = tuple[PartialResult, BaseException | None]
"""A stage's outputs, and the error of the input after them, if it failed."""


class WorkerLink:
    """The calling loop's interface to its run, for reporting progress, pausing, and noticing a cancel."""

    loader: Loader | None = None
    """Set if the inputs are references, which the worker reads with it."""

    def gil_yielder(self) -> GilYielder:
        """The calling thread's `GilYielder`."""
        return GilYielder(None)

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        """Say that work on a result starts, and that `key` gives the current record. May raise `Stopped`."""

    def pause(self, seconds: float) -> None:
        """Sleep before an attempt. May raise `Stopped`."""
        raise NotImplementedError


def run_calls(
    calls: Sequence[StageCall],
    chunk: Chunk,
    skips: Mapping[str, int],
    link: WorkerLink,
    rows: ReservedRows | None,
    result_seconds: float = RESULT_SECONDS,
) -> Iterator[PartialResult]:
    """Apply each of `calls` in turn to `chunk`, and yield at least one result. See `WorkItem` too."""
    calls, inputs = read_inputs(calls, chunk.data, chunk.keys, link.loader)
    loops = [
        StageLoop(stage, call, skips.get(call.name, 0), link, result_seconds)
        for stage, call in enumerate(calls)
    ]
    return run_loops(loops, inputs, rows)


def read_inputs(
    calls: Sequence[StageCall], data: Data, keys: Keys, loader: Loader | None
) -> tuple[Sequence[StageCall], PartialResult]:
    """Read `data` if it is still in its files. The calls that are returned fail on what could not be read."""
    if loader is None or not isinstance(data, Unread):
        return calls, PartialResult(data, keys)
    started = perf_counter()
    items = loader(data)
    inputs = PartialResult(items, keys, read_seconds=perf_counter() - started)
    if Unreadable not in set(map(type, items)):
        return calls, inputs

    def guarded(item: Any, *args: Any, **kwargs: Any) -> Any:
        if type(item) is Unreadable:
            raise ReadFailed(item.error)
        return calls[0].function(item, *args, **kwargs)

    return [calls[0]._replace(function=guarded), *calls[1:]], inputs


def run_loops(
    loops: Sequence[StageLoop], inputs: PartialResult, rows: ReservedRows | None
) -> Iterator[PartialResult]:
    """Chain the loops of fused stages. The last one writes its outputs to `rows`."""
    loops[-1].reserved = rows
    results: Iterator[PartialResult] = iter([inputs])
    for loop in loops:
        results = loop.run(results)
    return results


def invoke(call: StageCall, item: Any, keys: Keys, i: int) -> Any:
    """Call the function once on `item`, which is input number `i` or a part of it."""
    if call.keyed:
        return call.function(item, keys.take(range(i, i + 1)))
    if call.seed is None:
        return call.function(item)
    return call.function(item, rng=item_generator(call.seed, call.name, keys[i]))


def timed_out(call: StageCall) -> TimeoutError:
    return TimeoutError(f"no result within the timeout of {call.timeout:g} s")


class StageLoop:
    """One stage's part in a work item: it turns the previous stage's results into its own.

    A result ends after `result_seconds`, or at a record that fails. The loop ends at such a record too,
    unless the stage is tolerant.
    """

    def __init__(
        self, stage: int, call: StageCall, skip: int, link: WorkerLink, result_seconds: float
    ) -> None:
        self.stage = stage
        self.call = call
        self.link = link
        self.first = 0
        """The input to begin at."""
        self.before = 0
        """How many outputs are already out."""
        self.direct = call.seed is None and not (call.schedule or call.keyed) and call.batching is None
        """Whether the loop calls the function itself, with nothing in between."""
        self.reserved: ReservedRows | None = None
        self._written: list[int] = []
        self._skip = skip
        self._result_seconds = result_seconds

    def run(self, sources: Iterator[PartialResult]) -> Iterator[PartialResult]:
        work = self._expand if self.call.action == "flat_map" else self._apply
        for source in sources:
            earlier = source.seconds
            for result, error, seconds in work(source):
                stop = result.lineage[-1].stop
                result.seconds, earlier = (*earlier, seconds), (0.0,) * self.stage
                result.read_seconds, source.read_seconds = source.read_seconds, 0.0
                result.written, self._written = self._written, []
                self.before += len(result.data)
                # Whether a record that cannot be read ends the run is for the source to say, at the driver.
                fatal = error is not None and not self.call.tolerant and not isinstance(error, ReadFailed)
                own = [] if error is None else failures_of(self.stage, source.keys[stop], error)
                result.failures = [*own, *source.failures] if fatal or stop == len(source.data) else own
                yield result
                if fatal:
                    return

    def caller(self, items: list[Any], keys: Keys) -> Callable[[int], Any]:
        """A function from an input's number to the result of a `map` or `filter` for it."""
        if self.call.batching is None:
            return lambda i: self.retried(items, i, keys, i)
        return lambda i: self._batch_result(items, keys, i)

    def new_attempts(self, items: list[Any], at: int, i: int) -> Attempts:
        return Attempts(self.call, items, at)

    def attempt(self, item: Any, keys: Keys, i: int, number: int) -> Any:
        """Make attempt `number` of a `map` or `filter` call, and return its result."""
        return invoke(self.call, item, keys, i)

    def attempt_children(self, item: Any, keys: Keys, i: int, number: int, done: int) -> Iterable[Any]:
        """Make attempt `number` of a `flat_map` call, and return all its children.

        They include the first `done`, which have already been yielded.
        """
        return children_of(invoke(self.call, item, keys, i))

    def retried(self, items: list[Any], at: int, keys: Keys, i: int) -> Any:
        """Call a `map` or `filter` function on `items[at]`, with retries, and return its result.

        The item is input number `i`, or some of that input's rows.
        """
        if self.call.schedule is None:
            return self.attempt(items[at], keys, i, 0)
        attempts = self.new_attempts(items, at, i)
        while True:
            while seconds := attempts.delay():
                self.link.pause(seconds)
            with attempts:
                return self.attempt(items[at], keys, i, attempts.number)

    def retried_children(self, item: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        """Yield the item's children after the first `done`. A retry skips those that were already yielded."""
        given = [item]
        attempts = self.new_attempts(given, 0, i)
        try:
            while True:
                while seconds := attempts.delay():
                    self.link.pause(seconds)
                with attempts:
                    children = self.attempt_children(given[0], keys, i, attempts.number, done)
                    for child in itertools.islice(children, done, None):
                        done += 1
                        yield child
                    return
        except Exception as error:
            raise Raised(error) from None

    def _apply(self, source: PartialResult) -> Iterator[tuple[PartialResult, BaseException | None, float]]:
        """The loop of a `map` or `filter`."""
        call, keys, rows = self.call, source.keys, source.rows()
        total = len(rows)
        function: Callable[[Any], Any] = call.function
        inputs: Sequence[Any] = rows
        if not self.direct:
            inputs = range(total)
            function = self.caller(rows, keys)
        start = self.first
        stride = 1
        limit = self._result_seconds
        yielder = self.link.gil_yielder()
        mapping = call.action == "map"
        immutable = None
        reserved = self.reserved
        while True:
            results: list[Any] = []
            error: BaseException | None = None
            self.link.begin(call, lambda start=start, results=results: keys[start + len(results)])  # type: ignore[misc]
            started = now = perf_counter()
            at = start
            try:
                # Reading the clock costs as much as a small function, so fast ones run in strides.
                while at < total and now - started < limit:
                    if mapping:
                        for item in inputs[at : at + stride]:
                            results.append(result := function(item))
                            if type(result) is immutable:
                                continue
                            if type(result) in IMMUTABLE:
                                immutable = type(result)
                            else:
                                del result
                                done = len(results) - 1
                                if reserved is None:
                                    detach(results, -1, rows[start + done])
                                elif reserved.write_result(results, self.before + done, rows[start + done]):
                                    self._written.append(self.before + done)
                    else:
                        for item in inputs[at : at + stride]:
                            results.append(function(item))
                    at += stride
                    last, now = now, perf_counter()
                    if now - last >= _STRIDE_SECONDS:
                        stride = 1 + stride // 4
                    elif stride < _LONGEST_STRIDE:
                        stride = min(2 * stride, _LONGEST_STRIDE)
                    if now > yielder.due:
                        yielder.offer(now)
            except Stopped:
                raise
            except BaseException as raised:
                error = raised
            finished = finish(call, source, start, results, error, self.before)
            if reserved is not None and not mapping:
                kept = finished[0][0].rows()
                numbers = enumerate(range(self.before, self.before + len(kept)))
                self._written = [number for i, number in numbers if reserved.write(kept, i, number)]
            seconds = perf_counter() - started
            for outputs, error in finished:
                yield outputs, error, seconds
                seconds = 0.0
            start = outputs.lineage[-1].stop + (error is not None)
            if start >= total and error is None:
                return

    def _batch_result(self, batches: list[Any], keys: Keys, i: int) -> Any:
        call = self.call
        assert call.batching is not None
        intact = fields_of(batches[i])

        def on_part(part: Any) -> Any:
            return self.retried([part], 0, keys, i)

        try:
            if call.tolerant or call.batching.mask_field is not None:
                return run_plainly(BatchCall(call, batches[i], keys[i], on_part).run())
            # With no padding and no rows to set aside, a `BatchCall` is needed only to explain a failure.
            try:
                return self.retried(batches, i, keys, i)
            except Exception as error:
                search = BatchCall(call, intact, keys[i], on_part).explain(error)
            return run_plainly(search)
        finally:
            if call.action == "map":  # `finish` compares the result with it.
                batches[i] = intact

    def _expand(self, source: PartialResult) -> Iterator[tuple[PartialResult, BaseException | None, float]]:
        """The loop of a `flat_map`."""
        keys, rows = source.keys, source.rows()
        total = len(rows)
        at, child = self.first, self._skip
        # The children to leave out are those of the first record, even if it has now failed further up.
        self._skip = 0 if total or source.failures else self._skip
        children_from = self.retried_children if self.call.batching is None else self._batch_children
        children: Iterator[Any] | None = None
        yielder = self.link.gil_yielder()
        while True:
            items: list[Any] = []
            parents: list[int] = []
            numbers: list[int] = []
            error: BaseException | None = None
            self.link.begin(self.call, lambda: keys[at])  # noqa: B023 - it follows the loop on purpose
            started = now = perf_counter()
            deadline = started + RESULT_SECONDS
            try:
                while at < total and now < deadline:
                    children = children or children_from(rows[at], keys, at, child)
                    for item in children:
                        items.append(item if type(item) in IMMUTABLE else self._own(item, len(items)))
                        parents.append(at)
                        numbers.append(child)
                        child += 1
                        if (now := perf_counter()) >= deadline or now > yielder.due:
                            break
                    else:
                        at, child, children = at + 1, 0, None
                        now = perf_counter()
                    if now > yielder.due:
                        yielder.offer(now)
            except Stopped:
                raise
            except BaseException as raised:
                error = raised.error if isinstance(raised, Raised) else raised
            step = Lineage(np.array(parents, np.int64), np.array(numbers, np.int64), at, child, self.before)
            outputs = PartialResult(items, step.keys(keys), (*source.lineage, step))
            yield outputs, error, perf_counter() - started
            if isinstance(error, BadRows) and error.kept is not None:
                children = iter(error.result[child:])
            elif error is not None:
                at, child, children = at + 1, 0, None
            elif at >= total:
                return

    def _own(self, child: Any, i: int) -> Any:
        """A copy of a `flat_map`'s child, which is output `i` of this result."""
        if self.reserved is not None and self.reserved.write(hollow := [child], 0, self.before + i):
            self._written.append(self.before + i)
            child = hollow.pop()
        return copy_item(child)

    def _batch_children(self, batch: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        def on_part(part: Any) -> list[Any]:
            try:
                return [copy_item(child) for child in self.retried_children(part, keys, i, 0)]
            except Raised as raised:
                error = raised.error
            raise error

        batch_call = BatchCall(self.call, batch, keys[i], on_part)
        try:
            if batch_call.may_call_again:
                yield from run_plainly(batch_call.run())[done:]
            else:
                try:
                    yield from self.retried_children(batch, keys, i, done)
                except Raised as raised:
                    run_plainly(batch_call.explain(raised.error))
        except Exception as error:
            raise Raised(error) from None


class Raised(Exception):
    """Carries a user's exception out of a generator, which would turn `StopIteration` into another error."""

    def __init__(self, error: Exception) -> None:
        self.error: Exception = error.error if isinstance(error, Raised) else error


def children_of(result: Any) -> Iterable[Any]:
    """The items in what a `flat_map`'s function returned. Refuses text and mappings, which are mistakes."""
    if isinstance(result, str | bytes | Mapping) or not (
        isinstance(result, Iterable) or hasattr(result, "__getitem__")
    ):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"a flat_map function yields its items or returns a list, not {type(result).__name__}"
        )
    return result  # type: ignore[no-any-return]


def finish(
    call: StageCall,
    source: PartialResult,
    start: int,
    results: list[Any],
    error: BaseException | None,
    before: int,
) -> list[Finished]:
    """Turn the `results` of a `map` or `filter`, for the items of `source` from `start`, into outputs.

    `error` is what the function raised on the next item, if anything. If that names a batch's bad rows, a
    second entry holds the output for the batch's other rows.
    """
    outputs, misuse = _outputs(call, source, start, results, before)
    error = misuse or error
    if not isinstance(error, BadRows) or error.kept is None:
        return [(outputs, error)]
    at = outputs.lineage[-1].stop
    source.rows()[at] = error.batch
    rest = _outputs(call, source, at, [error.result], before + len(outputs.data), error.kept)
    return [(outputs, error), rest]


def _outputs(
    call: StageCall, source: PartialResult, start: int, results: list[Any], before: int, kept: Any = None
) -> Finished:
    """Build a `PartialResult` from a function's `results`, and return it with an error or `None`.

    The outputs end early, with that error, at the first result that the stage cannot use.
    """
    error: Exception | None = None
    if results and inspect.iscoroutine(results[0]):
        for result in filter(inspect.iscoroutine, results):
            result.close()
        results = []
        error = TypeError("the function returned a coroutine; declare it `async def` and await that")
    parents: Any = range(start, start + len(results))
    if call.action == "filter":
        verdicts, error = (b"", error) if error else _verdicts(results, call.batching is not None)
        stop = start + len(verdicts)
        results = list(itertools.compress(source.rows()[start:stop] if start else source.rows(), verdicts))
        parents = np.frombuffer(verdicts, np.uint8).astype(bool).nonzero()[0] + start
    else:
        stop = parents.stop
    step = Lineage(parents, None, stop, 0, before, {0: kept} if kept is not None and results else None)
    if call.batching is not None and call.action == "map":
        step = _following_rows(step, call.batching, source, results)
    return PartialResult(results, step.keys(source.keys), (*source.lineage, step)), error


def _following_rows(step: Lineage, batching: Batching, source: PartialResult, results: list[Any]) -> Lineage:
    """`step`, with the origins of the rows that the function has moved within each batch."""
    members = dict(step.members or {})
    keys, batches = step.keys(source.keys), source.rows()
    for i, result in enumerate(results):
        if origins := row_origins(batches[step.parents[i]], result, batching, keys, i):
            members[i] = as_array(members[i])[origins] if i in members else np.array(origins)
    return step._replace(members=members)


def _verdicts(results: list[Any], of_batches: bool) -> tuple[bytes, Exception | None]:
    """Convert a filter's results to one byte each, zero for false, and return them with an error or `None`.

    They end early, with that error, at the first result that is not a single truth value.
    """
    # `bytearray` has a fast loop for lists. It takes an older NumPy's booleans too, with a warning.
    if results and type(results[0]) is not np.bool_:
        with contextlib.suppress(TypeError, ValueError, DeprecationWarning):
            return bytes(bytearray(results)), None
    verdicts = bytearray()
    try:
        for result in results:
            verdicts.append(truth(result, "a filter", of_batches))
    except Exception as error:
        return bytes(verdicts), error
    return bytes(verdicts), None
