"""Taking up a ticket after its worker, of whatever kind, is lost, with no item lost or repeated."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.data.columns import rows_of
from pipeline.data.keys import Key, RowKeys
from pipeline.engine.workers.executor import WorkItem
from pipeline.engine.workers.results import Failure, Lineage, PartialResult, StageCall, backoff
from pipeline.engine.workers.supervised import CurrentCall, Fate, Path, ResultMessage, Task, paths_of
from runners.process.pickling import NotSendable, round_trip

DEATHS = 3
"""A record fails once this many workers have died on it, or as many as it has attempts if that is more."""

UNEXPLAINED_DEATHS = 5
"""The stage fails once this many workers in a row have died outside any call, and nothing has moved."""


class _StageProgress(NamedTuple):
    first: int
    before: Sequence[int]
    skips: Mapping[str, int]


class Recovery:
    """One ticket's progress. `task` is what is left of it, from the end of the last report accepted."""

    def __init__(self, calls: Sequence[StageCall], ticket: WorkItem) -> None:
        self._calls, self._data, self._keys = calls, ticket.chunk.data, ticket.chunk.keys
        self._start = _StageProgress(0, [0] * len(calls), ticket.skips)
        self._steps: Sequence[Lineage] = ()
        self._fates: dict[tuple[int, Path], Fate] = {}
        self._errors: dict[tuple[int, Path], BaseException] = {}
        self._deaths: dict[tuple[int, Path], tuple[int, int]] = {}
        self._unexplained: tuple[int, _StageProgress | None] = 0, None
        self.careful = False

    def task(self) -> Task:
        # A worker needs keys only to make random numbers, for a function that takes them, or for batches.
        wanted = any(call.seed is not None or call.keyed or call.batching for call in self._calls)
        keys = self._keys.compact() if wanted else RowKeys("", range(len(self._keys)))
        return Task(self._data, keys, *self._progress(), self._fates, self.careful)

    def accept(self, report: ResultMessage) -> PartialResult:
        self._steps = report.steps
        keys = [self._keys]
        for step in report.steps:
            keys.append(step.keys(keys[-1]))
        failures = []
        for stage, error, member in report.failures:
            at = report.steps[stage].stop
            key = keys[stage][at]
            if member is not None and key.members is not None:
                key = key.members[member]
            else:
                [path] = paths_of(report.steps[:stage], np.array([at]))
                error = self._errors.pop((stage, path), error)
                # The progress so far ends just before this record, which must not get a second chance.
                self._fates[stage, path] = Fate(last_child=0)
            if error is not None:
                failures.append(Failure(stage, key, error, member))
        return PartialResult(report.items, keys[-1], report.steps, report.seconds, failures)

    def key(self, path: Path) -> Key:
        key = self._keys[path[0]]
        return dataclasses.replace(key, child=(*key.child, *path[1:]), members=None) if path[1:] else key

    def next_key(self) -> Key:
        """The first input that is not done with."""
        return self._keys[min(self._progress().first, len(self._keys) - 1)]

    def died(self, place: CurrentCall, error: Exception) -> bool:
        """A worker died in the call at `place`. Returns whether the record gets another try."""
        call, record = self._calls[place.stage], (place.stage, place.path)
        deaths, child = self._deaths.get(record, (0, 0))
        if place.child > child and self._progress().skips.get(call.name, 0) > child:
            deaths = 0  # A long flat_map has got past the point of the last death.
        self._deaths[record] = deaths + 1, place.child
        if deaths + 1 < max(DEATHS, call.retries + 1):
            return True
        error.args = (f"{error}; {deaths + 1} workers have died on this record",)
        self._give_up(place, error)
        return False

    def died_between_calls(self) -> bool:
        """Returns whether another worker is worth trying."""
        (deaths, then), now = self._unexplained, self._progress()
        self._unexplained = deaths + 1 if then == now else 1, now
        return self._unexplained[0] < UNEXPLAINED_DEATHS

    def timed_out(self, place: CurrentCall, error: Exception) -> float:
        """The call at `place` was stopped. Returns how long to wait before going on."""
        if place.attempt >= self._calls[place.stage].retries:
            self._give_up(place, error)
            return 0.0
        record = place.stage, place.path
        self._fates[record] = self._fates.get(record, Fate())._replace(attempt=place.attempt + 1)
        return backoff(place.attempt)

    def take_care(self) -> None:
        """Something could not be sent: fail the inputs that are to blame, and have each result checked."""
        self.careful = True
        self._data = rows = list(rows_of(self._data))
        for i, row in enumerate(rows):
            try:
                round_trip(row)
            except NotSendable as error:
                rows[i], self._fates[0, (i,)] = None, Fate(last_child=0)
                self._errors[0, (i,)] = NotSendable(f"the item cannot be sent to a worker process: {error}")

    def _give_up(self, place: CurrentCall, error: Exception) -> None:
        # The children before the fatal one still come out, as they do before an exception.
        self._fates[place.stage, place.path] = Fate(place.attempt, place.child)
        self._errors[place.stage, place.path] = error

    def _progress(self) -> _StageProgress:
        if not self._steps:
            return self._start
        i, before, skips = len(self._steps[-1].parents), [], {}
        for call, step in zip(reversed(self._calls), reversed(self._steps), strict=True):
            before.append(step.before + i)
            i, skips[call.name] = step.locate(i)
        return _StageProgress(i, before[::-1], skips)
