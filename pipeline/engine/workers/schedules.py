"""A stage with `rate` or `retries` has one `Schedule` for a whole run, which all its workers can reach."""

from __future__ import annotations

import anyio

from pipeline.definition.functions import is_async
from pipeline.definition.item_stage import ItemStage
from pipeline.engine.context import NodeContext
from runners.rate import CallSchedule, Schedule, Spacing


def schedule_of(stage: ItemStage, context: NodeContext) -> Schedule | None:
    rate = stage.pacing().rate
    if rate is None and not stage.retries:
        return None
    spacing = Spacing() if rate is None else Spacing.of(rate.calls * _share(context), rate.seconds)
    return context.run_state.lifetimes.kept(
        (context.name, "schedule"), lambda: _new_schedule(stage, context, spacing)
    )


def _share(context: NodeContext) -> float:
    """This process's part of the rate, which the hosts or shards split evenly."""
    while context.owner is not None:
        context = context.owner
    return context.local_lanes / context.shard[1]


def _new_schedule(stage: ItemStage, context: NodeContext, spacing: Spacing) -> Schedule:
    if context.eager is not None:
        return CallSchedule(spacing)
    if stage.runner == "process":
        from runners.process.rate import ProcessSchedule

        context.run_state.readers.callback((shared := ProcessSchedule(spacing)).close)
        return shared
    if stage.runner == "dask":
        from runners.dask.rate import ClusterSchedule

        return ClusterSchedule(spacing)
    return CallSchedule(spacing, anyio.current_time) if is_async(stage.function()) else CallSchedule(spacing)
