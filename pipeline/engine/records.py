"""`records_of_step` finds the records that a run trained on at one step, by reading its data again.

It starts from the nearest position that the run kept. Whatever could make that reading differ from the run's
is refused: another pipeline, other data, an order that depends on timing, or other records set aside.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import shlex
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from pipeline.checkpoint.facts import digest
from pipeline.checkpoint.history import PositionHistory
from pipeline.checkpoint.logs import StoredLogs
from pipeline.checkpoint.resharding import Record, host_records
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.data.chunk import Chunk, Position
from pipeline.data.keys import Key, records_in
from pipeline.data.position import LANES, count_in, losses_in, of_lanes
from pipeline.definition.nodes import Definition
from pipeline.engine.data_stages import DataStages
from pipeline.engine.plan import Plan
from pipeline.engine.run_state import RunState
from pipeline.engine.stats.status import read_status
from pipeline.errors import CheckpointError, PipelineError, StageError
from pipeline.events import read_events
from pipeline.storage.paths import Location
from runners import Coordinator

_CHEAP_STEPS = 20
"""So many steps are always read on, to compare with a later position."""
_LAG_STEPS = 300
"""How far a list of rejected records may be ahead of the step in the status."""


class _Stored(NamedTuple):
    """A host's record after `step` steps, or a run's, with those of its other hosts."""

    step: int
    record: Record

    def hosts(self) -> list[_Stored]:
        return [_Stored(self.step, each) for each in host_records(self.record)]


class _StepBatch(NamedTuple):
    step: int
    key: Key
    position: Callable[[], Position]


def records_of_step(definition: Definition, run_dir: Location, step: int, grace: float) -> list[Key]:
    """The keys of the global batch of `step`, counted from 1. It takes no lock, and writes nothing."""
    if type(step) is not int or step < 1:
        raise PipelineError(f"steps are whole numbers that count from 1, so there is no step {step!r}")
    folder = RunFolder.existing(run_dir)
    data = DataStages(definition)
    try:
        return _StepSearch(data, folder, step, grace).records()
    except OSError as error:
        raise CheckpointError(f"the run folder {run_dir} cannot be read: {error}") from None


class _RejectedLists:
    """The records that each host has listed as set aside, named as by `RejectedRecords.identities`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        hosts = [0, *map(int, filter(str.isdecimal, (folder.path / "hosts").names()))]
        # A run that is going counts a record before it lists it, so the counts are read first.
        statuses = {host: read_status(folder.of_host(host).path) for host in hosts}
        self._counts = {host: status.stats.rejected for host, status in statuses.items() if status}
        self._lists = {host: self._read(folder.of_host(host).path / "rejected.jsonl") for host in hosts}
        self.every = {record for records in self._lists.values() for record in records}

    def _read(self, path: Location) -> list[str]:
        try:
            # The run may be in the middle of the last line.
            entries = map(json.loads, path.read_bytes().split(b"\n")[:-1])
            return [f"{entry['id']} {entry['stage']}" for entry in entries]
        except FileNotFoundError:
            return []
        except (ValueError, LookupError, TypeError):
            raise CheckpointError(f"{path} is not a list of rejected records") from None

    def between(self, host: int, before: _Stored, after: _Stored | None) -> list[str]:
        """Those that `host` listed between two of its positions, or without `after`, since the first."""
        own = self._lists.get(host, [])
        if _lines_listed(after) > len(own) if after else self._counts.get(host, 0) > len(self.every):
            raise CheckpointError(
                f"the run in {self._folder.path} has not listed all the records that it set aside, so its "
                "steps cannot be checked; ask again after its next checkpoint"
            )
        return own[_lines_listed(before) : _lines_listed(after) if after else None]


class _StepSearch:
    """The search for one step's records. It reads the hosts' shares one after another."""

    def __init__(self, data: DataStages, folder: RunFolder, step: int, grace: float) -> None:
        self._data = data
        self._folder = folder
        self._step = step
        self._grace = grace
        self._what = f"step {step} of the run in {folder.path}"
        status = read_status(folder.path)
        self._stats = status and status.stats
        self._before, self._after = self._positions()
        self._last_step = self._after.step if self._after else self._require_reached()
        self._lists = _RejectedLists(folder)

    def _positions(self) -> tuple[_Stored, _Stored | None]:
        history = PositionHistory(self._folder)
        if (around := history.around(self._step)) is not None:
            before, after = (each and _Stored(each.step, history.read(each)) for each in around)
            assert before is not None
            return before, after
        stored = [_Stored(each.step, history.read(each)) for each in history.listed()[:1]]
        for path in self._folder.checkpoint_folders():
            with contextlib.suppress(CheckpointError):
                checkpoint = Checkpoint.load(path, lambda _: None)
                stored += [_Stored(checkpoint.step, checkpoint.record)] * checkpoint.has_weights
        return self._before_history(sorted(stored, key=lambda each: each.step))

    def _before_history(self, stored: list[_Stored]) -> tuple[_Stored, _Stored | None]:
        """The positions around a step that the first release took, which kept only its checkpoints."""
        if not stored:
            raise CheckpointError(
                f"{self._folder.path} holds no position: a run keeps them only if it trains, on a source "
                "that can be read again"
            )
        first = stored[0]
        if parents := [
            each["start_from"] for each in first.record.get("changes", ()) if "start_from" in each
        ]:
            command = shlex.join(["pipectl", "records", parents[-1], "--step", str(self._step)])
            raise CheckpointError(
                f"the run in {self._folder.path} was started from step {first.step} of another, which took "
                f"step {self._step}; ask that one: {command}"
            )
        if first.record.get("started_with", 1) > 1:
            raise CheckpointError(
                f"the run in {self._folder.path} began after step {first.step}, so it did not take step "
                f"{self._step}"
            )
        after = next((each for each in stored if each.step >= self._step), None)
        before = [each for each in stored if each.step < self._step]
        return before[-1] if before else _at_beginning(first), after

    def _require_reached(self) -> int:
        """Return the last step that the run has taken, unless that is before the one that is asked for."""
        stats, reached = self._stats, self._before.step
        if stats is not None:
            # A step that raised an error was not counted.
            failed = stats.failed_stage == self._data.train_name
            reached = max(reached, stats.steps + failed)
        if self._step > reached and (stats is None or stats.status == "running"):
            reached = max(reached, self._last_logged_step())
        if self._step > reached:
            raise CheckpointError(
                f"the run in {self._folder.path} has got to step {reached}, so it has no step {self._step}"
            )
        return reached

    def _last_logged_step(self) -> int:
        """The status is written only now and then, so the curves may have later steps."""
        if not self._folder.events.is_dir():
            return 0
        events = read_events(self._folder.events, kinds="scalar")
        return max((event.step for event in events if event.tag.startswith("train/")), default=0)

    def records(self) -> list[Key]:
        befores = self._before.hosts()
        afters = self._after.hosts() if self._after else []
        # Hosts that read the same shard give the same rows.
        hosts = {digest(_shard_of(each.record)): host for host, each in enumerate(befores)}.values()
        keys: list[Key] = []
        for host in sorted(hosts, key=lambda host: _shard_of(befores[host].record)):
            keys += self._of_host(host, befores[host], afters[host] if len(afters) == len(befores) else None)
        return keys

    def _of_host(self, host: int, before: _Stored, after: _Stored | None) -> list[Key]:
        with self._reading(before) as (plan, batches):
            self._check_turns(plan, before, after)
            # A host whose data had ended gave no rows to the step.
            found = next((batch for batch in batches if batch.step == self._step), None)
            read_on, compared = itertools.tee(itertools.chain(filter(None, [found]), batches))
            if self._data.sets_aside:
                listed = self._lists.between(host, before, after)
                expected = {record for record in listed if self._data.has(record.partition(" ")[2])}
                self._check_rejected(expected, plan.run_state, read_on)
            distance = self._step - before.step
            is_cheap = after is not None and after.step - self._step <= max(distance, _CHEAP_STEPS)
            if after is not None and (is_cheap or self._lists.every or before.record.get("format") == 1):
                self._check_arrival(compared, after)
        return records_in(found.key) if found else []

    @contextlib.contextmanager
    def _reading(self, stored: _Stored) -> Iterator[tuple[Plan, Iterator[_StepBatch]]]:
        """One host's batches, from a position on."""
        coordinator = Coordinator(grace=self._grace)
        run_state = RunState(coordinator, None, self._data.definition, timeline=False)
        with run_state.readers, coordinator:
            try:
                plan = self._data.plan(run_state, stored.record, _shard_of(stored.record), self._what)
                record = plan.adopt(stored.record)
                run_state.rejected.restore(record)
                position = StoredLogs(self._folder).inlined(record["position"])
                with contextlib.closing(plan.stream(position)) as stream:
                    yield plan, _batches(stream, stored.step)
            finally:
                coordinator.cancel()

    def _check_turns(self, plan: Plan, before: _Stored, after: _Stored | None) -> None:
        """Refuse if a host may have sat a step out, as happens when its batch is of another bucket."""
        if plan.batching is None or plan.batching.shapes == 1 or not self._before.record.get("hosts"):
            return
        if after is None:
            raise self._refusal(
                "the hosts' buckets may have taken turns; ask again after the next checkpoint"
            )
        first, last = (count_in(each.record["position"], plan.contexts[-2].name) for each in (before, after))
        if last - first != after.step - before.step:
            raise self._refusal("not every host gave a batch to every step, since their buckets differed")

    def _check_rejected(self, expected: set[str], run_state: RunState, batches: Iterator[_StepBatch]) -> None:
        """Refuse unless this reading sets aside the `expected` records, and none that the run has not.

        A record that failed for a passing reason, then or now, moves all those after it.
        """
        rejected = run_state.rejected
        with contextlib.suppress(StageError):  # The run may have ended with the same error.
            for batch in batches:
                rejected.count_losses(losses_in(batch.position()))
                met = set(rejected.identities())
                if batch.step == self._step and not met <= self._lists.every:
                    raise self._refusal("a record fails now that the run did not set aside")
                if expected <= met or batch.step > self._last_step + _LAG_STEPS:
                    break
        for losses in list(run_state.losses.values()):
            rejected.count_losses(losses)
        if not expected <= set(rejected.identities()):
            raise self._refusal("the run set a record aside that does not fail now")

    def _check_arrival(self, batches: Iterator[_StepBatch], after: _Stored) -> None:
        """Refuse unless reading on leads to the batch that follows the run's next position."""
        arrived = _first_records(batch for batch in batches if batch.step > after.step)
        with self._reading(after) as (_, theirs):
            if arrived != _first_records(theirs):
                raise self._refusal(
                    f"it does not lead to where the run was after step {after.step}, as happens if a "
                    "function draws random numbers without the parameter rng"
                )

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"the records of {self._what} cannot be told by reading again: {reason}")


def _batches(stream: Iterator[Chunk], done: int) -> Generator[_StepBatch]:
    for chunk in stream:
        for i in range(len(chunk)):
            yield _StepBatch(done + i + 1, chunk.keys[i], chunk.place(i + 1))
        done += len(chunk)


def _first_records(batches: Iterator[_StepBatch]) -> list[Key]:
    """The records of the first of `batches`. There are none if the data ends or fails there."""
    with contextlib.suppress(StageError, StopIteration):
        return records_in(next(batches).key)
    return []


def _shard_of(record: Record) -> tuple[int, int]:
    """The shard that the host which saved `record` was reading."""
    if lanes := record["position"].get(LANES):
        return min(lanes) // len(lanes), record["lanes"] // len(lanes)
    index, count = record["identity"]["shard"]
    return index, count


def _lines_listed(stored: _Stored) -> int:
    return int(stored.record.get("listed", {}).get("rejected", 0))


def _at_beginning(stored: _Stored) -> _Stored:
    """The record that the same hosts would have stored before the first step."""

    def rewound(record: Record) -> Record:
        lanes = record["position"].get(LANES)
        position = of_lanes({number: {} for number in lanes}) if lanes else {}
        return {**record, "position": position, "listed": {}, "rejected": {}, "charged": {}}

    first, *others = map(rewound, host_records(stored.record))
    return _Stored(0, {**first, "hosts": others})
