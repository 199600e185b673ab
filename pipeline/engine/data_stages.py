"""`DataStages` runs the part of a pipeline that makes the batches for `train`, as an earlier run did."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from pipeline.checkpoint.facts import LIMIT, Changeable, Facts, fact_name, is_digest
from pipeline.checkpoint.identity import Difference, Identity, listed
from pipeline.checkpoint.resharding import Record
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.declaration import Declaration
from pipeline.definition.growth import grows
from pipeline.definition.item_stage import ItemStage, off_cluster
from pipeline.definition.nodes import Definition, Stage
from pipeline.definition.rewriting import rewritten
from pipeline.engine.plan import Plan
from pipeline.engine.resuming import new_plan
from pipeline.engine.run_state import RunState
from pipeline.errors import ChangedError, CheckpointError, DefinitionError

D = TypeVar("D", bound=Declaration)
_CANNOT_BE_FOUND = "so the records of a step cannot be found afterwards; iterate the run and call run.keys()"


class _InPlaceOfModel(Stage, kind="batches"):
    """Takes the batches as `train` would, so that the lanes are joined in the same way."""

    joins_lanes = True

    def run(self, chunks: Iterator[Chunk], state: Any, context: Context) -> Generator[Chunk]:
        yield from chunks


class DataStages:
    """The source of a pipeline that trains, and its stages before `train`. They run in this process.

    A pipeline is refused if reading it again need not give the same batches.
    """

    def __init__(self, definition: Definition) -> None:
        stages = definition.with_fixed_names().stages
        cut = next((i for i, stage in enumerate(stages) if stage.trains), None)
        if cut is None:
            raise definition.refuse(
                "it has no train stage, so it has no steps; run.keys() gives the records of each item"
            )
        self.train_name = stages[cut].name
        while cut and stages[cut - 1].joins_lanes:
            cut -= 1
        self._left_out = stages[cut:]
        kept = [*stages[:cut], _InPlaceOfModel(name=stages[cut].name)]
        self.definition = rewritten(dataclasses.replace(definition, stages=kept), off_cluster)
        self.sets_aside = any(getattr(node, "max_errors", 0) for node in self.definition.nodes())
        """Whether a record that fails may be left out."""
        for node in self.definition.nodes():
            if node.follows_timing():
                raise node.refuse(f"its order depends on timing, {_CANNOT_BE_FOUND}")
            if grows(node):
                raise node.refuse(f"what it reads depends on when its files came, {_CANNOT_BE_FOUND}")
        _refuse_lost_keys(self.definition)

    def has(self, name: str) -> bool:
        """Whether the node or the fact with this name belongs to the data, and not to a later stage."""
        return not any(f"{name}.".startswith(f"{stage.name}.") for stage in self._left_out)

    def plan(self, run_state: RunState, record: Record, shard: tuple[int, int], what: str) -> Plan:
        """The plan that reads `shard` as the run did that stored `record`. `what` names the step.

        Options that may change, such as a batch's size, get their stored values. Any other difference raises
        `ChangedError`.
        """
        stored = {name: value for name, value in record["identity"].items() if self.has(name)}
        plan, facts = self._open(run_state, record, shard)
        if differences := _differences(plan, facts, stored):
            try:
                self.definition = _with_stored_options(self.definition, facts, stored)
            except DefinitionError:
                pass  # The values do not fit this pipeline, so its differences stand.
            else:
                run_state.meters.clear()
                plan, facts = self._open(run_state, record, shard)
                differences = _differences(plan, facts, stored)
        if differences:
            raise ChangedError(
                f"the pipeline has changed since {what}: {listed(differences)}. To find the records, give "
                "the pipeline and the data as they were then."
            )
        return plan

    def _open(self, run_state: RunState, record: Record, shard: tuple[int, int]) -> tuple[Plan, Facts]:
        plan = new_plan(run_state, dataclasses.replace(self.definition, shard=shard), [record])
        if plan.live:
            raise CheckpointError(f"a live source cannot be read again, {_CANNOT_BE_FOUND}")
        facts = {name: value for name, value in plan.identity().items() if self.has(name)}
        later = [f"{run_state.redact_name(stage.name or '')} ({stage.kind})" for stage in self._left_out]
        return plan, {**facts, "stages": [*facts["stages"][:-1], *later]}


def _differences(plan: Plan, facts: Facts, stored: Facts) -> list[Difference]:
    identity = Identity(facts, plan.run_state.redact, plan.contexts[0].name, plan.progress, False)
    return identity.differences(stored)


def _refuse_lost_keys(definition: Definition) -> None:
    """The outputs of a `flat_map` on a batch or a packed row have the key of its first record only."""
    for inner in definition.source.inputs():
        _refuse_lost_keys(inner)
    batching = None
    is_packed = False
    for stage in definition.stages:
        if (batching or is_packed) and isinstance(stage, ItemStage) and stage.action == "flat_map":
            raise stage.refuse("there is no telling which records of a batch each of its outputs holds")
        batching = stage.batching(batching)
        is_packed = is_packed or (batching is None and stage.token_padding() is not None)


def _with_stored_options(definition: Definition, facts: Facts, stored: Facts) -> Definition:
    """`definition` with the `stored` values of the options that a resume may change: limits, and others."""

    def restored(node: D, owner: str | None) -> D:
        changes = {}
        for option, (_, default, _) in node.options().items():
            name = fact_name(owner, option) if owner else option
            if name + LIMIT in facts and name + LIMIT in stored:
                changes[option] = stored[name + LIMIT]
            elif isinstance(facts.get(name), Changeable) and not is_digest(stored.get(name)):
                changes[option] = _with_number_keys(stored.get(name, default))
        return dataclasses.replace(node, **changes)

    source, *stages = [restored(node, node.name) for node in [definition.source, *definition.stages]]
    return restored(dataclasses.replace(definition, source=source, stages=stages), None)


def _with_number_keys(value: Any) -> Any:
    """A stored mapping has text for keys, also where they were the draws of a schedule."""
    if isinstance(value, dict) and all(isinstance(each, dict | list) for each in value.values()):
        return {int(key) if key.isdecimal() else key: each for key, each in value.items()}
    return value
