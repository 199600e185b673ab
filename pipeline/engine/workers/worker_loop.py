"""The calling loop inside a worker that may die: a worker process, or a worker of a Dask cluster.

Before each call it writes the record to a status board, which the driver can read even after a crash. It can
also start in the middle of a work item, where a dead worker left off. `recovery` is the driver's side.
"""

from __future__ import annotations

import itertools
import math
import signal
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic, sleep
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.chunk import Stopped
from pipeline.data.columns import Data, join
from pipeline.data.keys import Key, Keys, as_array
from pipeline.data.unread import Loader
from pipeline.engine.workers.batch_rows import ReservedRows
from pipeline.engine.workers.calls import (
    Raised,
    StageLoop,
    WorkerLink,
    children_of,
    invoke,
    read_inputs,
    run_loops,
    timed_out,
)
from pipeline.engine.workers.instances.local import Instances
from pipeline.engine.workers.messages import Lineage, PartialResult, StageCall, join_lineages
from pipeline.engine.workers.retries import Attempts
from runners.process.pickling import NotSendable, round_trip
from runners.process.remote_errors import portable_error
from runners.process.server import Unwanted, WorkerScope
from runners.process.wire import INTERRUPT_SIGNAL

RecordPath = tuple[int, ...]
"""A record within a work item: the number of its input, then its child number at each `flat_map`."""

_RESULT_SECONDS = 0.01
"""Seconds of work in one result. It is longer than in a thread, since each one costs the driver a message."""

JOINED_SECONDS = 0.5
_JOINED_BYTES = 1 << 20
"""Results whose arrays were written in place are sent together, once they reach either of these limits."""

_POLL_SECONDS = 0.05
_END: Any = object()
_BOARD_LAYOUT = "=?ddqqqq"
BOARD_BYTES = 1024


class RecordLimits(NamedTuple):
    """Limits on retrying a record after a crash or a timeout."""

    first_attempt: int = 0
    max_children: float = math.inf
    """The record is given up once it has this many children. With 0, its function is not called at all."""


GIVEN_UP = RecordLimits(max_children=0)
_UNLIMITED = RecordLimits()


class WorkProgress(NamedTuple):
    """How far a work item has got."""

    first: int
    """The first input that is not done with."""

    before: Sequence[int]
    """How many outputs each stage has given."""

    skips: Mapping[str, int]
    """How many children of its next input each `flat_map` has given."""


class WorkRequest(NamedTuple):
    """A work item as it is sent to a worker."""

    data: Data
    keys: Keys
    progress: WorkProgress
    limits: Mapping[tuple[int, RecordPath], RecordLimits]
    """The limits on retries, keyed by the stage's number and the record's path."""

    check_picklable: bool
    """Whether to pickle each output at once, to find the one that cannot be sent."""

    rows: ReservedRows | None
    joins: bool
    """Whether results that were written to `rows` may wait to be sent together."""


class ResultMessage(NamedTuple):
    """A `PartialResult` as it is sent back: without its keys, which the driver works out."""

    data: Data
    lineage: tuple[Lineage, ...]
    seconds: tuple[float, ...]
    failures: list[tuple[int, BaseException | None, int | None]]
    """Each `Failure`'s stage, error and member. The error is `None` for a record that was given up."""

    read_seconds: float
    written: Sequence[int]


class CurrentCall(NamedTuple):
    """The call that a worker is in. Its times are those of `time.monotonic`."""

    since: float
    deadline: float
    stage: int
    attempt: int
    child: int
    path: RecordPath


def read_board(board: bytes) -> CurrentCall | None:
    """The call that a worker's status board shows, or `None` between calls."""
    busy, since, deadline, stage, attempt, child, depth = struct.unpack_from(_BOARD_LAYOUT, board)
    if not busy:
        return None
    path = struct.unpack_from(f"={depth}q", board, struct.calcsize(_BOARD_LAYOUT))
    return CurrentCall(since, deadline, stage, attempt, child, path)


def paths_of(lineage: Sequence[Lineage], index: np.ndarray[Any, Any]) -> list[RecordPath]:
    """The paths of the items at `index` of a result with `lineage`."""
    columns = []
    for step in reversed(lineage):
        if step.children is not None:
            columns.append(as_array(step.children)[index].tolist())
        index = as_array(step.parents)[index]
    return list(zip(index.tolist(), *reversed(columns), strict=True))


def install(scope: WorkerScope, calls: Sequence[StageCall], loader: Loader | None) -> tuple[()]:
    """Keep `calls` and the source's `loader` in a worker process for later requests."""
    instances = Instances(calls)
    scope.state = instances, loader

    def interrupt(*_: object) -> None:
        if scope.unwanted and (scope.board[0] or instances.starting):
            raise Stopped

    if instances.has_classes:
        signal.signal(INTERRUPT_SIGNAL, interrupt)
    return ()


def close_instances(
    scope: WorkerScope, failure: BaseException | None, patience: float
) -> Iterator[list[Any]]:
    """Clean up the worker's instances after the run's `failure`, if any, and yield a list of their errors."""
    yield [portable_error(error) for error in scope.state[0].close(failure, patience)]


def run_request(scope: WorkerScope, request: WorkRequest) -> Iterator[ResultMessage]:
    """Apply the installed calls to the request's data, and yield a message for each result."""
    try:
        with scope.state[0].using() as calls:
            yield from _messages(scope, calls, request)
    except Stopped:
        raise Unwanted from None


def _messages(
    scope: WorkerScope, calls: Sequence[StageCall], request: WorkRequest
) -> Iterator[ResultMessage]:
    calls, inputs = read_inputs(calls, request.data, request.keys, scope.state[1])
    loops = [
        _SupervisedLoop(stage, call, request, scope, request.check_picklable and stage == len(calls) - 1)
        for stage, call in enumerate(calls)
    ]
    held: list[PartialResult] = []
    due, room = monotonic() + JOINED_SECONDS, _JOINED_BYTES
    for result in run_loops(loops, inputs, request.rows):
        held.append(result)
        if not request.joins or result.failures or monotonic() > due or (room := room - result.nbytes) < 0:
            yield _message(held)
            held = []
            due, room = monotonic() + JOINED_SECONDS, _JOINED_BYTES
    if held:
        yield _message(held)


def _message(results: Sequence[PartialResult]) -> ResultMessage:
    """One message for consecutive results, of which only the last may have failures."""
    last = results[-1]
    failures = [
        (stage, None if isinstance(error, _GivenUp) else portable_error(error), member)
        for stage, _, error, member in last.failures
    ]
    return ResultMessage(
        join([result.data for result in results]),
        join_lineages([result.lineage for result in results]) if len(results) > 1 else last.lineage,
        tuple(map(sum, zip(*[result.seconds for result in results], strict=True))),
        failures,
        sum([result.read_seconds for result in results]),
        [number for result in results for number in result.written],
    )


class _ScopeLink(WorkerLink):
    """Ends the work once the driver no longer wants it."""

    def __init__(self, scope: WorkerScope) -> None:
        self._scope = scope

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        if self._scope.unwanted:
            raise Stopped

    def pause(self, seconds: float) -> None:
        end = monotonic() + seconds
        while not self._scope.unwanted:
            if (left := end - monotonic()) <= 0:
                return
            sleep(min(left, _POLL_SECONDS))
        raise Stopped


class _GivenUp(BaseException):
    """No further call is to be made for the record, not even on some of a batch's rows."""


class _SupervisedLoop(StageLoop):
    """A `StageLoop` that writes each attempt to the status board, and obeys the retry limits and timeout."""

    def __init__(
        self, stage: int, call: StageCall, request: WorkRequest, scope: WorkerScope, check_picklable: bool
    ) -> None:
        first, before, skips = request.progress
        super().__init__(stage, call, skips.get(call.name, 0), _ScopeLink(scope), _RESULT_SECONDS)
        self.first = 0 if stage else first
        self.before = before[stage]
        self.direct = False
        self._limits = {path: limits for (owner, path), limits in request.limits.items() if owner == stage}
        self._board = scope.board
        self._check_picklable = check_picklable
        self._timeout = call.timeout or math.inf

    def run(self, sources: Iterator[PartialResult]) -> Iterator[PartialResult]:
        return super().run(map(self._enter, sources))

    def _enter(self, source: PartialResult) -> PartialResult:
        self._paths = paths_of(source.lineage, np.arange(len(source.data)))
        depth = 1 + sum(step.children is not None for step in source.lineage)
        self._layout = struct.Struct(f"{_BOARD_LAYOUT}{depth}q")
        return source

    def _post(self, i: int, attempt: int, child: int, allowed: float) -> float:
        """Show on the board that a call on input `i` begins, unless it is given up. Returns the deadline."""
        path = self._paths[i]
        if self._limits and child >= self._limits.get(path, _UNLIMITED).max_children:
            raise _GivenUp
        now = monotonic()
        self._layout.pack_into(
            self._board, 0, False, now, now + allowed, self.stage, attempt, child, len(path), *path
        )
        self._board[0] = True
        return now + allowed

    def caller(self, items: list[Any], keys: Keys) -> Callable[[int], Any]:
        call = self.call
        if call.schedule or call.timeout or call.batching or self._limits or self._check_picklable:
            return super().caller(items, keys)
        # This is `attempt` with nothing to check, which matters for calls of a few microseconds.
        board, paths, stage, post = self._board, self._paths, self.stage, self._layout.pack_into
        function, plain = call.function, call.seed is None and not call.keyed

        def plainly(i: int) -> Any:
            if len(path := paths[i]) == 1:  # A call with `*` takes twice as long.
                post(board, 0, False, monotonic(), math.inf, stage, 0, 0, 1, path[0])
            else:
                post(board, 0, False, monotonic(), math.inf, stage, 0, 0, len(path), *path)
            board[0] = True
            try:
                return function(items[i]) if plain else invoke(call, items[i], keys, i)
            finally:
                board[0] = False

        return plainly

    def new_attempts(self, items: list[Any], at: int, i: int) -> Attempts:
        first = self._limits.get(self._paths[i], _UNLIMITED).first_attempt if self._limits else 0
        return Attempts(self.call, items, at, first)

    def attempt(self, item: Any, keys: Keys, i: int, number: int) -> Any:
        deadline = self._post(i, number, 0, self._timeout)
        try:
            result = invoke(self.call, item, keys, i)
            if monotonic() > deadline:
                raise timed_out(self.call)
            return result
        finally:
            self._board[0] = False

    def attempt_children(self, item: Any, keys: Keys, i: int, number: int, done: int) -> Iterator[Any]:
        if self._limits and done >= self._limits.get(self._paths[i], _UNLIMITED).max_children:
            raise _GivenUp
        children = None
        allowed = self._timeout
        for count in itertools.count():
            # Only the function's own time counts, not the wait for room for its children.
            deadline = self._post(i, number, count, allowed)
            try:
                if children is None:
                    children = iter(children_of(invoke(self.call, item, keys, i)))
                child = next(children, _END)
                if (allowed := deadline - monotonic()) < 0:
                    raise timed_out(self.call)
            except StopIteration as error:
                raise Raised(error) from None
            finally:
                self._board[0] = False
            if child is _END:
                return
            yield child

    def retried(self, items: list[Any], at: int, keys: Keys, i: int) -> Any:
        result = StageLoop.retried(self, items, at, keys, i)
        if self._check_picklable and (self.call.action == "map" or result):
            _picklable(result if self.call.action == "map" else items[at])
        return result

    def retried_children(self, item: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        children = StageLoop.retried_children(self, item, keys, i, done)
        return map(_picklable, children) if self._check_picklable else children


def _picklable(result: Any) -> Any:
    try:
        round_trip(result)
    except NotSendable as error:
        raise NotSendable(f"the result cannot be sent back from the worker process: {error}") from None
    return result
