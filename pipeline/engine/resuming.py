"""Chooses the plan that goes on from stored records, and picks this host's share of them."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.checkpoint.facts import digest
from pipeline.checkpoint.record import unpack
from pipeline.checkpoint.resharding import Record, StoredLanes, host_records, lanes_in
from pipeline.definition.growth import StartingPoint
from pipeline.definition.nodes import Definition
from pipeline.engine.lanes.local import HostLanes
from pipeline.engine.plan import Plan
from pipeline.engine.run_state import RunState
from pipeline.errors import CheckpointError

Positions = bytes | Sequence[bytes] | None
"""What `open(position=...)` takes."""


def unpack_positions(positions: Positions) -> list[Record]:
    if positions is None:
        return []
    if not isinstance(positions, list | tuple):
        return [unpack(positions, "the position")]  # type: ignore[arg-type]
    if not positions:
        raise CheckpointError("the list of positions is empty; give one for each earlier shard, or None")
    return [unpack(each, f"position {i} of the list") for i, each in enumerate(positions)]


def new_plan(run_state: RunState, definition: Definition, earlier: Sequence[Record]) -> Plan:
    """The plan of a run that goes on from the records of its `earlier` hosts or shards, if there are any.

    If the pipeline has no `lanes` and there are fewer hosts now, each earlier host becomes a lane.
    """
    run_state.keep_order_of(earlier[0] if earlier else None)
    if earlier:
        folder = run_state.parent or run_state.folder
        run_state.resumed = StartingPoint(earlier[0], folder.path if folder else None)
    shard = definition.shard or (0, 1)
    total = definition.lanes or lanes_in(earlier)
    if total is None or not (definition.lanes or "lanes" in earlier[0] or shard[1] in _divisors(total)[:-1]):
        return Plan(run_state, definition)
    if total % shard[1]:
        raise CheckpointError(f"the run has {total} lanes, so it {_choices(total)}, not on {shard[1]}")
    from pipeline.engine.lanes.plan import LanesPlan

    return LanesPlan(run_state, definition, HostLanes.of_shard(total, shard, declared=bool(definition.lanes)))


def share_of_positions(plan: Plan, records: Sequence[Record]) -> Record:
    """The record to resume from, given the positions of one earlier shard or of all."""
    if plan.lanes is not None:
        what = "the position" if len(records) == 1 else "the list of positions"
        record = StoredLanes(records, plan.lanes.total, what).for_shard(plan.lanes.numbers)
        plan.require_one_step(records)
        return plan.adopt(record)
    shard = plan.definition.shard or (0, 1)
    own = [each for each in records if digest(each["identity"].get("shard")) == digest(list(shard))]
    if len(records) == 1 or len(own) == 1:
        return (own or records)[0]
    if total := lanes_in(records):
        raise CheckpointError(
            f"the run started with {total} shards, so it {_choices(total)}, not on {shard[1]}"
        )
    raise CheckpointError("the list of positions must have one for each earlier shard")


def share_of_checkpoint(plan: Plan, record: Record | None, what: str) -> Record | None:
    """This host's record in a checkpoint. All hosts call it together, and only host 0's `record` counts."""
    hosts, lanes = plan.run_state.hosts, plan.lanes
    every = hosts.gather(lanes and list(lanes.numbers))
    shares = None
    if every is not None:
        shares = [None] * hosts.count if record is None else _shares(plan, host_records(record), every, what)
    own: Record | None = hosts.scatter(shares)
    return own and plan.adopt(own)


def _shares(plan: Plan, records: list[Record], lanes: list[list[int]], what: str) -> Sequence[Record | None]:
    if plan.lanes is not None:
        lanes_write = plan.output is not None and plan.training is None
        return StoredLanes(records, plan.lanes.total, what).for_hosts(lanes, lanes_write)
    if (count := len(records)) != len(lanes):
        choices = _choices(count) if lanes_in(records) else "needs as many"
        raise CheckpointError(
            f"{what} was saved by {count} host{'s' * (count > 1)}, and this run has {len(lanes)}. A run "
            f"without lanes {choices}. Otherwise, start a new run from its weights with restore."
        )
    return records


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if not number % each]


def _choices(total: int) -> str:
    *some, last = map(str, _divisors(total))
    return f"can go on with {', '.join(some)} or {last} hosts or shards" if some else "stays on one host"
