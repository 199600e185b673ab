"""Calls in a worker that may die: it posts the record in hand, and can go on where another left off."""

from __future__ import annotations

import itertools
import math
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.columns import Data, rows_of
from pipeline.data.keys import Key, Keys, as_array
from pipeline.engine.workers.calls import Raised, StageLoop, attempts_on, children_of
from pipeline.engine.workers.gil_yielder import GilYielder
from pipeline.engine.workers.results import Lineage, PartialResult, StageCall, backoff
from runners.process.pickling import NotSendable, round_trip
from runners.process.remote_errors import portable_error
from runners.process.server import WorkerScope

Path = tuple[int, ...]
"""A record within a task: the number of its input, then its child number at each `flat_map`."""

_PIECE_SECONDS = 0.01
"""Longer than in a thread, since each piece costs the parent a message."""

_END: Any = object()
_POST = "=?ddqqqq"
BOARD_BYTES = 1024


class Fate(NamedTuple):
    """A record begins at attempt number `attempt`, and is given up once it has `last_child` children."""

    attempt: int = 0
    last_child: float = math.inf


_UNTRIED = Fate()


class Task(NamedTuple):
    """Work from input `first` on, of which each stage has already put out `before` items.

    A `careful` task checks each result, to find the one that cannot be sent.
    """

    data: Data
    keys: Keys
    first: int
    before: Sequence[int]
    skips: Mapping[str, int]
    fates: Mapping[tuple[int, Path], Fate]
    careful: bool


class ResultMessage(NamedTuple):
    """A piece without its keys.

    A failure is a stage, its error or `None` for a record given up, and `Failure.member`.
    """

    items: list[Any]
    steps: tuple[Lineage, ...]
    seconds: tuple[float, ...]
    failures: list[tuple[int, BaseException | None, int | None]]


class CurrentCall(NamedTuple):
    """The call that a worker is in. Its times are those of `time.monotonic`."""

    since: float
    deadline: float
    stage: int
    attempt: int
    child: int
    path: Path


def read_place(board: bytes) -> CurrentCall | None:
    busy, since, deadline, stage, attempt, child, depth = struct.unpack_from(_POST, board)
    if not busy:
        return None
    path = struct.unpack_from(f"={depth}q", board, struct.calcsize(_POST))
    return CurrentCall(since, deadline, stage, attempt, child, path)


def paths_of(steps: Sequence[Lineage], index: np.ndarray[Any, Any]) -> list[Path]:
    """The paths of the items at `index` of a piece with `steps`."""
    columns = []
    for step in reversed(steps):
        if step.children is not None:
            columns.append(as_array(step.children)[index].tolist())
        index = as_array(step.parents)[index]
    return list(zip(index.tolist(), *reversed(columns), strict=True))


def timed_out(call: StageCall) -> TimeoutError:
    return TimeoutError(f"no result within the timeout of {call.timeout:g} s")


def install(scope: WorkerScope, calls: Sequence[StageCall]) -> tuple[()]:
    scope.state = calls
    return ()


def run_task(scope: WorkerScope, task: Task) -> Iterator[ResultMessage]:
    calls = scope.state
    pieces: Iterator[PartialResult] = iter([PartialResult(rows_of(task.data), task.keys)])
    for stage, call in enumerate(calls):
        checked = task.careful and stage == len(calls) - 1
        pieces = _SupervisedLoop(stage, call, task, scope.board, checked).run(pieces)
    for piece in pieces:
        failures = [
            (stage, None if isinstance(error, _GivenUp) else portable_error(error), member)
            for stage, _, error, member in piece.failures
        ]
        yield ResultMessage(piece.items, piece.steps, piece.seconds, failures)


class _GivenUp(BaseException):
    """No further call is to be made for the record, not even on some of a batch's rows."""


class _Unwatched:
    """A worker that is no longer wanted is killed, so it has nothing to check."""

    def courtesy(self) -> GilYielder:
        return GilYielder(None)

    def begin(self, call: StageCall, key: Callable[[], Key]) -> None:
        pass

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)


class _SupervisedLoop(StageLoop):
    def __init__(self, stage: int, call: StageCall, task: Task, board: memoryview, checked: bool) -> None:
        super().__init__(stage, call, task.skips.get(call.name, 0), _Unwatched())
        self.first, self.before = 0 if stage else task.first, task.before[stage]
        self.piece_seconds, self.direct = _PIECE_SECONDS, False
        self._fates = {path: fate for (owner, path), fate in task.fates.items() if owner == stage}
        self._board, self._checked = board, checked
        self._timeout = call.timeout or math.inf

    def run(self, sources: Iterator[PartialResult]) -> Iterator[PartialResult]:
        return super().run(map(self._enter, sources))

    def _enter(self, source: PartialResult) -> PartialResult:
        self._paths = paths_of(source.steps, np.arange(len(source.items)))
        depth = 1 + sum(step.children is not None for step in source.steps)
        self._layout = struct.Struct(f"{_POST}{depth}q")
        return source

    def _post(self, path: Path, attempt: int, child: int, allowed: float) -> float:
        """Say which call begins. Returns its deadline."""
        now = monotonic()
        self._layout.pack_into(
            self._board, 0, False, now, now + allowed, self.stage, attempt, child, len(path), *path
        )
        self._board[0] = True
        return now + allowed

    def _attempts(self, items: list[Any], at: int, keys: Keys, i: int) -> Any:
        path = self._paths[i]
        first, last_child = self._fates.get(path, _UNTRIED)
        if not last_child:
            raise _GivenUp
        for tried in attempts_on(items, at, self.call.retries - first):
            attempt = first + tried
            deadline = self._post(path, attempt, 0, self._timeout)
            try:
                result = self._invoke(items[at], keys, i)
                if monotonic() > deadline:
                    raise timed_out(self.call)
                break
            except Exception:
                if attempt >= self.call.retries:
                    raise
            finally:
                self._board[0] = False
            self.watch.pause(backoff(attempt))
        if self._checked and (self.call.action == "map" or result):
            _check(result if self.call.action == "map" else items[at])
        return result

    def _children(self, item: Any, keys: Keys, i: int, done: int) -> Iterator[Any]:
        path = self._paths[i]
        first, last_child = self._fates.get(path, _UNTRIED)
        given = [item]
        for tried in attempts_on(given, 0, self.call.retries - first):
            attempt = first + tried
            children, allowed = None, self._timeout
            for number in itertools.count():
                if done >= last_child:
                    raise _GivenUp
                # Only the function's own time counts, not the wait for room for its children.
                deadline = self._post(path, attempt, number, allowed)
                try:
                    if children is None:
                        children = iter(children_of(self._invoke(given[0], keys, i)))
                    child = next(children, _END)
                    if (allowed := deadline - monotonic()) < 0:
                        raise timed_out(self.call)
                except Exception as error:
                    if attempt >= self.call.retries:
                        raise Raised(error) from None
                    break
                finally:
                    self._board[0] = False
                if child is _END:
                    return
                if number >= done:
                    if self._checked:
                        _check(child)
                    done += 1
                    yield child
            self.watch.pause(backoff(attempt))


def _check(result: Any) -> None:
    try:
        round_trip(result)
    except NotSendable as error:
        raise NotSendable(f"the result cannot be sent back from the worker process: {error}") from None
