"""`DataStages` runs the part of a pipeline that makes the batches for `train`, as an earlier run did."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping
from typing import Any, TypeVar

from pipeline.checkpoint.facts import LIMIT, Facts, digest, fact_name
from pipeline.checkpoint.identity import Difference, Identity
from pipeline.checkpoint.identity import _listed as listed
from pipeline.checkpoint.resharding import Record
from pipeline.data.chunk import Chunk
from pipeline.definition.context import Context
from pipeline.definition.declaration import Declaration
from pipeline.definition.item_stage import ItemStage, off_cluster
from pipeline.definition.nodes import Definition, Stage
from pipeline.definition.rewriting import rewritten
from pipeline.engine.plan import Plan
from pipeline.engine.resuming import new_plan
from pipeline.engine.run_state import RunState
from pipeline.errors import ChangedError, CheckpointError, DefinitionError

D = TypeVar("D", bound=Declaration)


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
                raise node.refuse(
                    "its order depends on timing, so the records of a step cannot be found afterwards; to "
                    "know them, iterate the run and call run.keys()"
                )
        _refuse_lost_keys(self.definition)

    def has(self, name: str) -> bool:
        """Whether the node or the fact with this name belongs to the data, and not to a later stage."""
        return not any(f"{name}.".startswith(f"{stage.name}.") for stage in self._left_out)

    def plan(self, run_state: RunState, record: Record, shard: tuple[int, int], what: str) -> Plan:
        """The plan that reads `shard` as the run did that stored `record`. `what` names the step.

        Options that are numbers, such as a batch's size, get their stored values. Any other difference raises
        `ChangedError`.
        """
        stored = {name: value for name, value in record["identity"].items() if self.has(name)}
        plan, facts = self._open(run_state, record, shard)
        if differences := _differences(plan, facts, stored):
            try:
                self.definition = _with_stored_numbers(self.definition, facts, stored)
            except DefinitionError:
                pass  # The numbers do not fit this pipeline, so its differences stand.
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
            raise CheckpointError("a live source cannot be read again; iterate the run and call run.keys()")
        facts = {name: value for name, value in plan.identity().items() if self.has(name)}
        later = [f"{run_state.redact_name(stage.name or '')} ({stage.kind})" for stage in self._left_out]
        return plan, {**facts, "stages": [*facts["stages"][:-1], *later]}


def _differences(plan: Plan, facts: Facts, stored: Facts) -> list[Difference]:
    identity = Identity(facts, plan.run_state.redact, plan.contexts[0].name, plan.progress, False)
    return identity._differences(stored)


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


def _with_stored_numbers(definition: Definition, facts: Facts, stored: Facts) -> Definition:
    """`definition` with the `stored` value of each option of numbers that now has other `facts`."""

    def restored(node: D, names: Mapping[str, str]) -> D:
        changes = {}
        for option, fact in names.items():
            for name in (fact, fact + LIMIT):
                if digest(stored.get(name)) != digest(facts.get(name)) and _is_numbers(stored.get(name)):
                    changes[option] = stored.get(name, node.options()[option].default)
        return dataclasses.replace(node, **changes) if changes else node

    source, *stages = [
        restored(node, {option: fact_name(node.name, option) for option in node.options()})
        for node in [definition.source, *definition.stages]
    ]
    return restored(dataclasses.replace(definition, source=source, stages=stages), {"epochs": "epochs"})


def _is_numbers(value: Any) -> bool:
    """Whether a stored fact can stand for its option. Text may be a digest, or have lost a secret."""
    if isinstance(value, list | dict):
        return all(map(_is_numbers, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float)
