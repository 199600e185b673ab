"""The loop in which a worker calls users' plain functions. Neighbouring stages run in it back to back."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.chunk import Stopped
from pipeline.data.copies import IMMUTABLE, copy_item, detach
from pipeline.data.keys import Key, Keys, as_array
from pipeline.data.randomness import item_generator
from pipeline.engine.workers.batch_calls import BatchCall, fields_of, is_plain, make_calls
from pipeline.engine.workers.gil_yielder import GilYielder
from pipeline.engine.workers.results import BadRows, Lineage, PartialResult, StageCall, backoff, failures_of
from pipeline.engine.workers.row_origins import row_origins

PIECE_SECONDS = 0.002
"""The work in one piece. It bounds the piece's bytes, its items' wait, and the time to cancel."""

_STRIDE_SECONDS = 0.00005
_LONGEST_STRIDE = 32


class WorkerLink(Protocol):
    """A worker's link to the run."""

    def courtesy(self) -> GilYielder:
        """The calling thread's, towards any event loop of the user's that shares its GIL."""

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        """A piece starts, and `key` gives the record in hand from now on. Raises `Stopped` if the run is."""

    def pause(self, seconds: float) -> None:
        """Sleep between attempts. Raises `Stopped` if the run is."""


def run_calls(
    calls: Sequence[StageCall],
    items: list[Any],
    keys: Keys,
    skips: Mapping[str, int],
    watch: WorkerLink,
    piece_seconds: float = PIECE_SECONDS,
) -> Iterator[PartialResult]:
    """Take `items` through `calls`, in at least one piece.

    `skips` gives, for a `flat_map` being resumed, how many children of its first input are already out.
    """
    pieces: Iterator[PartialResult] = iter([PartialResult(items, keys)])
    for stage, call in enumerate(calls):
        loop = StageLoop(stage, call, skips.get(call.name, 0), watch)
        loop.piece_seconds = piece_seconds
        pieces = loop.run(pieces)
    return pieces


def finish(
    call: StageCall, source: PartialResult, start: int, results: list[Any], before: int, kept: Any = None
) -> tuple[PartialResult, Any]:
    """The piece for a `map` or `filter` whose function gave `results` for the items of `source` from `start`.

    A filter's result that is not one truth value ends the piece early, and its error is returned too.
    """
    error: Exception | None = None
    if results and inspect.iscoroutine(results[0]):
        for result in filter(inspect.iscoroutine, results):
            result.close()
        results, error = (
            [],
            TypeError("the function returned a coroutine; declare it `async def` and await that"),
        )
    parents: Any = range(start, start + len(results))
    if call.action == "filter":
        verdicts, error = (b"", error) if error else _verdicts(results, call.batching is not None)
        stop = start + len(verdicts)
        results = list(itertools.compress(source.items[start:stop], verdicts))
        parents = np.frombuffer(verdicts, np.uint8).astype(bool).nonzero()[0] + start
    else:
        stop = parents.stop
    step = Lineage(parents, None, stop, 0, before, {0: kept} if kept is not None and results else None)
    if call.batching is not None and call.action == "map":
        step = _following_rows(step, call.batching, source, results)
    return PartialResult(results, step.keys(source.keys), (*source.steps, step)), error


def _following_rows(step: Lineage, batching: Batching, source: PartialResult, results: list[Any]) -> Lineage:
    members, keys = dict(step.members or {}), step.keys(source.keys)
    for i, result in enumerate(results):
        if origins := row_origins(source.items[step.parents[i]], result, batching, keys, i):
            members[i] = as_array(members[i])[origins] if i in members else np.array(origins)
    return step._replace(members=members)


def finish_rest(
    call: StageCall, source: PartialResult, at: int, bad: BadRows, before: int
) -> tuple[PartialResult, Any]:
    """`finish` for what is left of the batch at `at`, once its bad rows have been reported."""
    source.items[at] = bad.batch
    return finish(call, source, at, [bad.result], before, bad.kept)


def children_of(result: Any) -> Iterable[Any]:
    if isinstance(result, str | bytes | Mapping) or not (
        isinstance(result, Iterable) or hasattr(result, "__getitem__")
    ):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"a flat_map function yields its items or returns a list, not {type(result).__name__}"
        )
    return result  # type: ignore[no-any-return]


def _verdicts(results: list[Any], of_batches: bool) -> tuple[bytes, Exception | None]:
    try:
        return bytes(results), None
    except (TypeError, ValueError):
        verdicts = bytearray()
        try:
            for result in results:
                verdicts.append(_truth(result, of_batches))
        except Exception as error:
            return bytes(verdicts), error
        return bytes(verdicts), None


def _truth(result: Any, of_batch: bool) -> bool:
    """A list of values, or something not yet evaluated, would be true whatever it says."""
    if type(result) in IMMUTABLE:
        return bool(result)
    if isinstance(result, Mapping):
        several = of_batch
    elif isinstance(result, list | tuple):
        several = of_batch or any(getattr(value, "dtype", type(value)) == bool for value in result[:1])  # noqa: E721
    else:
        shape = tuple(getattr(result, "shape", ()))
        several = bool(shape) and (of_batch or math.prod(shape) != 1)
    if several:
        advice = "to keep some of a batch's rows, filter before batch" if of_batch else "use any() or all()"
        raise TypeError(
            f"a filter must return one truth value, not a {type(result).__name__} of them; {advice}"
        )
    if isinstance(result, Iterator) or callable(result):
        raise TypeError(
            f"a filter must return one truth value, not a {type(result).__name__}, which is always true"
        )
    return bool(result)


def attempts_on(items: list[Any], i: int, retries: int) -> Iterator[int]:
    """Number the attempts on `items[i]`, and put it back as it was for each: one may have edited it."""
    intact = copy_item(items[i]) if retries else None
    yield 0
    for attempt in range(1, retries + 1):
        items[i] = copy_item(intact)
        yield attempt


class StageLoop:
    """One stage's part in a task. It begins at input `first`, with `before` outputs already out."""

    def __init__(self, stage: int, call: StageCall, skip: int, watch: WorkerLink) -> None:
        self.stage, self.call, self.skip, self.watch = stage, call, skip, watch
        self.first = self.before = 0
        self.piece_seconds = PIECE_SECONDS
        self.direct = call.seed is None and not call.retries and call.batching is None
        self._plain_batches = is_plain(call)

    def run(self, sources: Iterator[PartialResult]) -> Iterator[PartialResult]:
        work = self._expand if self.call.action == "flat_map" else self._apply
        for source in sources:
            earlier = source.seconds
            for piece, seconds, error in work(source):
                stop = piece.steps[-1].stop
                piece.seconds, earlier = (*earlier, seconds), (0.0,) * self.stage
                self.before += len(piece.items)
                fatal = error is not None and not self.call.tolerant
                own = [] if error is None else failures_of(self.stage, source.keys[stop], error)
                piece.failures = [*own, *source.failures] if fatal or stop == len(source.items) else own
                yield piece
                if fatal:
                    return

    def _apply(self, source: PartialResult) -> Iterator[tuple[PartialResult, float, BaseException | None]]:
        call, keys, total = self.call, source.keys, len(source.items)
        function, inputs = call.function, source.items
        if not self.direct:
            function, inputs = (lambda i: self._result(source.items, keys, i)), range(total)  # type: ignore[assignment]
        start, stride, limit = self.first, 1, self.piece_seconds
        courtesy = self.watch.courtesy()
        mapping, immutable = call.action == "map", None
        while True:
            results: list[Any] = []
            error: BaseException | None = None
            self.watch.begin(call, lambda start=start, results=results: keys[start + len(results)])  # type: ignore[misc]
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
                                detach(results, -1, source.items[start + len(results) - 1])
                    else:
                        for item in inputs[at : at + stride]:
                            results.append(function(item))
                    at += stride
                    last, now = now, perf_counter()
                    stride = (
                        min(2 * stride, _LONGEST_STRIDE) if now - last < _STRIDE_SECONDS else 1 + stride // 4
                    )
                    if now > courtesy.due:
                        courtesy.offer(now)
            except Stopped:
                raise
            except BaseException as raised:
                error = raised
            piece, misuse = finish(call, source, start, results, self.before)
            error = misuse or error
            yield piece, perf_counter() - started, error
            if isinstance(error, BadRows) and error.kept is not None:
                piece, error = finish_rest(call, source, piece.steps[-1].stop, error, self.before)
                yield piece, 0.0, error
            start = piece.steps[-1].stop + (error is not None)
            if start >= total and error is None:
                return

    def _invoke(self, item: Any, keys: Keys, i: int) -> Any:
        call = self.call
        if call.keyed:
            return call.function(item, keys.take(range(i, i + 1)))
        if call.seed is None:
            return call.function(item)
        return call.function(item, rng=item_generator(call.seed, call.name, keys[i]))

    def _result(self, items: list[Any], keys: Keys, i: int) -> Any:
        if self.call.batching is None:
            return self._attempts(items, i, keys, i)
        intact = fields_of(items[i])
        try:
            if self._plain_batches:
                try:
                    return self._attempts(items, i, keys, i)
                except Exception as error:
                    plan = BatchCall(self.call, intact, keys[i]).explain(error)
            else:
                plan = BatchCall(self.call, items[i], keys[i]).run()
            return make_calls(plan, lambda batch: self._attempts([batch], 0, keys, i))
        finally:
            if self.call.action == "map":  # `finish` compares the result with it.
                items[i] = intact

    def _attempts(self, items: list[Any], at: int, keys: Keys, i: int) -> Any:
        """The function's result for `items[at]`, which is input `i` or a part of it."""
        attempts = attempts_on(items, at, self.call.retries)
        while self.call.retries and (attempt := next(attempts)) < self.call.retries:
            try:
                return self._invoke(items[at], keys, i)
            except Exception:
                self.watch.pause(backoff(attempt))
        return self._invoke(items[at], keys, i)

    def _outputs(self, items: list[Any], keys: Keys, i: int, done: int) -> Iterator[Any]:
        if self.call.batching is None:
            return self._children(items[i], keys, i, done)
        return self._batch_children(items[i], keys, i, done)

    def _batch_children(self, batch: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        def listed(part: Any) -> list[Any]:
            try:
                return [copy_item(child) for child in self._children(part, keys, i, 0)]
            except Raised as raised:
                error = raised.error
            raise error

        plan = BatchCall(self.call, batch, keys[i])
        try:
            if plan.may_call_again:
                yield from make_calls(plan.run(), listed)[done:]
            else:
                try:
                    yield from self._children(batch, keys, i, done)
                except Raised as raised:
                    make_calls(plan.explain(raised.error), listed)
        except Exception as error:
            raise Raised(error) from None

    def _children(self, item: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        """The item's children after the first `done`. A retry leaves out those that earlier attempts gave."""
        given = [item]
        for attempt in attempts_on(given, 0, self.call.retries):
            try:
                for child in itertools.islice(children_of(self._invoke(given[0], keys, i)), done, None):
                    done += 1
                    yield child
            except Exception as error:
                if attempt == self.call.retries:
                    # A generator would turn the user's StopIteration into another error.
                    raise Raised(error) from None
                self.watch.pause(backoff(attempt))
            else:
                return

    def _expand(self, source: PartialResult) -> Iterator[tuple[PartialResult, float, BaseException | None]]:
        keys, total = source.keys, len(source.items)
        at, child = self.first, self.skip
        # The children to leave out are those of the first record, even if it has now failed further up.
        self.skip = 0 if total or source.failures else self.skip
        children: Iterator[Any] | None = None
        courtesy = self.watch.courtesy()
        while True:
            items: list[Any] = []
            parents: list[int] = []
            numbers: list[int] = []
            error: BaseException | None = None
            self.watch.begin(self.call, lambda: keys[at])  # noqa: B023 - it follows the loop on purpose
            started = now = perf_counter()
            deadline = started + PIECE_SECONDS
            try:
                while at < total and now < deadline:
                    children = children or self._outputs(source.items, keys, at, child)
                    for item in children:
                        items.append(item if type(item) in IMMUTABLE else copy_item(item))
                        parents.append(at)
                        numbers.append(child)
                        child += 1
                        if (now := perf_counter()) >= deadline or now > courtesy.due:
                            break
                    else:
                        at, child, children, now = at + 1, 0, None, perf_counter()
                    if now > courtesy.due:
                        courtesy.offer(now)
            except Stopped:
                raise
            except BaseException as raised:
                error = raised.error if isinstance(raised, Raised) else raised
            step = Lineage(np.array(parents, np.int64), np.array(numbers, np.int64), at, child, self.before)
            yield (
                PartialResult(items, step.keys(keys), (*source.steps, step)),
                perf_counter() - started,
                error,
            )
            if isinstance(error, BadRows) and error.kept is not None:
                children = iter(error.result[child:])
            elif error is not None:
                at, child, children = at + 1, 0, None
            elif at >= total:
                return


class Raised(Exception):
    """Carries a user's exception out of a generator."""

    def __init__(self, error: Exception) -> None:
        self.error = error
