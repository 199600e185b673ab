"""The plan of a run with lanes: a plan for each of this host's lanes, their join, and the stages after it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Generator, Sequence
from typing import Any, cast

from pipeline.checkpoint.facts import Facts, as_fact, describe_options
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Position
from pipeline.data.position import COUNTS, LANES, count_in, of_lanes, with_counts
from pipeline.definition.effects import Output
from pipeline.definition.nodes import Bottleneck, Definition, Lane, Operator, Stage
from pipeline.engine.context import NodeContext
from pipeline.engine.lanes.batches import BatchJoiner, RowJoiner
from pipeline.engine.lanes.cursor import ENDED, LaneCursor
from pipeline.engine.lanes.items import LaneOutputs, in_turn
from pipeline.engine.lanes.local import HostLanes, LocalLane
from pipeline.engine.plan import Plan, length_after
from pipeline.engine.run_state import RunState
from pipeline.engine.stream import Stream
from pipeline.errors import CheckpointError
from pipeline.sources.combining.branches import cached_stages
from pipeline.stages.batching import Batch
from pipeline.stages.flow import Prefetch, Take

_SHARD_FACT = re.compile(r"(^|\.)shard$")


class _Join(Stage, kind="lanes"):
    """The node that joins the lanes, as statistics and errors know it."""

    when_slowest = Bottleneck(
        "stage",
        "joining the lanes' rows costs more than making them, so make them smaller or select fewer fields",
    )


class LanesPlan(Plan):
    """Runs the stages up to the first that `joins_lanes` once for each of `lanes`, and the rest once.

    Its `contexts` are the first lane's, then the join's, then those of the later stages. Its position has
    each lane's own position under `LANES`, beside the states of the later stages.
    """

    lanes: HostLanes

    def __init__(self, run_state: RunState, definition: Definition, lanes: HostLanes) -> None:
        self.lanes = lanes
        self._whole_pipeline = definition = definition.with_fixed_names()
        stages = definition.stages
        split = next((i for i, stage in enumerate(stages) if stage.joins_lanes), len(stages))
        self._in_lanes, self._after = stages[:split], stages[split:]
        self._cached = cached_stages(self._in_lanes) if lanes.declared and lanes.total > 1 else 0
        self._writes = bool(self._after) and self._after[0].writes
        self._refuse_stages_after()
        run_state.readers.callback(lanes.release)
        super().__init__(run_state, definition)

    def _refuse_stages_after(self) -> None:
        trained = False
        for stage in self._after[1:]:
            trained = trained or self._after[0].trains or stage.trains
            if stage.becomes_source or (stage.writes and not trained):
                raise stage.refuse(f"with lanes, it cannot come after {self._after[0].kind}")

    def _set_up(self) -> None:
        # A cache among the stages has made new copies of them, and contexts find their stage by identity.
        self._after = self.definition.stages[len(self.definition.stages) - len(self._after) :]
        self._plans = {
            number: Plan(
                self.run_state,
                self._definition_of(number),
                executors=self._executors,
                lane=LocalLane(number, self.lanes),
            )
            for number in self.lanes.numbers
        }
        first = self._first = self._plans[self.lanes.numbers[0]]
        self.reader, self.live, self.schema = first.reader, first.live, first.schema
        self.contexts += first.contexts
        self.operators += first.operators
        self._lane_nodes = {context.name for context in first.contexts}
        self._joins_batches = not self._writes and (first.batching is not None or bool(self._after))
        self._refuse_unshared_batches()
        self._replaced = self._stages_that_the_join_runs()
        for plan in self._plans.values() if self._replaced else ():
            plan.leave_to_join(len(self._replaced))
        self.batching = first.batching
        taken = self._whole_pipeline.names()
        with self._adding(
            _Join(where=self.definition.where), "#lanes" if "lanes" in taken else "lanes"
        ) as join:
            self._join = join
        if self._joins_batches and self.batching is not None:
            count, size = len(self._plans), self.batching.size
            padded_to = tuple(count * each for each in self.batching.padded_to)
            self.batching = self.batching._replace(size=size and count * size, padded_to=padded_to)
        self._add_stages(self._after, taken[1 + len(self._in_lanes) :])

    def _later_stages(self) -> Sequence[Stage]:
        return self._after[max(0, len(self.contexts) - len(self._first.contexts)) :]

    def _definition_of(self, number: int) -> Definition:
        """The pipeline of one lane, which is a shard with its share of the declared sizes."""
        total, stages = self.lanes.total, list(self._in_lanes)
        batching = None
        for stage in stages:
            batching = stage.batching(batching)
        makes_parts = batching is not None or (bool(self._after) and not self._writes)
        for i in reversed(range(self._cached, len(stages) if self.lanes.declared and total > 1 else 0)):
            stages[i] = stages[i].in_lane(Lane(number, total, makes_parts))
            makes_parts = makes_parts and not stages[i].makes_batches
        return dataclasses.replace(self._whole_pipeline, shard=(number, total), lanes=None, stages=stages)

    def _refuse_unshared_batches(self) -> None:
        batching = self._first.batching
        if batching is None:
            return
        if self.lanes.declared and self.lanes.total > 1 and batching.size and self._batch_maker() is None:
            raise self.definition.source.refuse(
                "its items are batches already, which lanes cannot share out; put batch after it"
            )
        if self._joins_batches and batching.shapes > 1 and len(self._plans) > 1:
            raise (self._batch_maker() or self._whole_pipeline.source).refuse(
                f"each of the {self.lanes.total} hosts that started the run chose its own shapes, so their "
                "batches cannot be joined; go on with as many hosts"
            )

    def _batch_maker(self) -> Stage | None:
        return next(
            (stage for stage in reversed(self._in_lanes[self._cached :]) if stage.makes_batches), None
        )

    def _stages_that_the_join_runs(self) -> Sequence[NodeContext]:
        """The lanes' last `batch` and the stages after it, if those are only `take` and `prefetch`."""
        contexts = self._first.contexts
        at = max(i for i, context in enumerate(contexts) if type(context.node) not in (Take, Prefetch))
        stage = contexts[at].node
        is_plain = type(stage) is Batch and stage.timeout is None and contexts[at].batching is None
        return contexts[at:] if is_plain and self._joins_batches and len(self._plans) > 1 else ()

    def _prepare(self, stage: Stage, context: NodeContext) -> Operator:
        if not stage.writes:
            return super()._prepare(stage, context)
        total = self.lanes.total
        if not self._writes:
            # Host 0 writes the metrics of training, under names that must stay when the hosts change.
            context.shard = (0, 1 if self.lanes.declared else total)
            return super()._prepare(stage, context)
        outputs = {}
        for number in self.lanes.numbers:
            own = copy.copy(context)
            own.shard, own.lane = (number, total), LocalLane(number, self.lanes)
            own.lanes, own.local_lanes = self.contexts[0].lanes, self.contexts[0].local_lanes
            output = stage.prepare(own)
            assert isinstance(output, Output)
            outputs[number] = output
        return LaneOutputs(stage, context, outputs)

    def require_one_step(self, records: Sequence[dict[str, Any]]) -> None:
        if not (self.lanes.declared and self._joins_batches):
            return  # Each lane's items are then independent of the others'.
        last = self._first.contexts[-1].name
        positions = [each["position"] for each in records]
        lanes = [(i, lane) for i, each in enumerate(positions) for lane in each.get(LANES, {}).values()]
        step, furthest = max(((count_in(lane, last), i) for i, lane in lanes), default=(0, 0))
        for i, lane in lanes:
            if i != furthest and count_in(lane, last) < step and ENDED not in lane:
                raise CheckpointError(
                    f"the positions are of different steps: position {i} of the list was taken after batch "
                    f"{count_in(lane, last)}, and position {furthest} after batch {step}; take them all "
                    "after the same batch"
                )

    def adopt(self, record: dict[str, Any]) -> dict[str, Any]:
        """`record` with a position for these lanes. Its counts may be those of a host with other lanes."""
        stored = record["position"]
        later = [context.name for context in self.contexts[len(self._first.contexts) + 1 :]]
        others = {*later, self._join.name}
        lanes = {number: _without(stored[LANES][number], others) for number in self.lanes.numbers}
        given = [count_in(position, self._first.contexts[-1].name) for position in lanes.values()]
        counts = {name: count_in(stored, name) for name in later}
        counts[self._join.name] = max(given) if self._joins_batches else sum(given)
        if self._writes:
            counts[later[0]] = counts[self._join.name]
        states = {name: stored[name] for name in later if name in stored}
        position = with_counts({**states, **of_lanes(lanes)}, counts)
        return {**record, "position": position, "identity": self._compared(record["identity"])}

    def restart(self, position: Position) -> Position:
        if not self.live or LANES not in position:
            return position
        return {
            **position,
            LANES: {number: self._first.restart(at) for number, at in position[LANES].items()},
        }

    def beginning(self) -> Position:
        return of_lanes({number: {} for number in self._plans})

    def restore_mixes(self, position: Position) -> None:
        for number, plan in self._plans.items():
            plan.restore_mixes(position[LANES][number])

    def restore_counts(self, position: Position) -> None:
        for number, plan in self._plans.items():
            plan.restore_counts(position[LANES][number])
        for context in self.contexts[len(self._first.contexts) :]:
            context.resume_from(count_in(position, context.name))

    def stream(self, position: Position, first_epoch: int = 0) -> Stream:
        self.restore_counts(position)
        join = self._join
        joined = Stream(
            functools.partial(self._joined, position[LANES]), [join], count_in(position, join.name)
        )
        return self._through_parts(joined, position)

    def _joined(self, starts: dict[int, Position]) -> Generator[Chunk]:
        chunks = self._join_lanes(starts)
        ahead = sum(each.node.size for each in self._replaced if isinstance(each.node, Prefetch))
        with contextlib.closing(self._join.feed(chunks, items=ahead) if ahead else chunks) as joined:
            yield from joined

    def _join_lanes(self, starts: dict[int, Position]) -> Generator[Chunk]:
        first, join = self._first, self._join
        with contextlib.ExitStack() as closing:
            cursors = [
                closing.enter_context(contextlib.closing(self._cursor(*each))) for each in starts.items()
            ]
            if self._replaced:
                stage = cast(Batch, self._replaced[0].node)
                yield from RowJoiner(cursors, join, stage, self._replaced).run()
            elif self._joins_batches:
                drops = getattr(self._batch_maker(), "last", None) == "drop"
                yield from BatchJoiner(cursors, join, first.batching or Batching(), drops).run()
            else:
                counts = {lane: count_in(start, first.contexts[-1].name) for lane, start in starts.items()}
                yield from in_turn(cursors, counts, reads_ahead=join.eager is None)

    def _cursor(self, number: int, start: Position) -> LaneCursor:
        stream = self._plans[number].stream(start)
        if not self._replaced:
            return LaneCursor(number, stream, start)
        batch = cast(Batch, self._replaced[0].node)
        names = [context.name for context in self._replaced]
        takes = {each.name: each.node.n for each in self._replaced if isinstance(each.node, Take)}
        limit = min([(n - start.get(name, 0)) * batch.size for name, n in takes.items()], default=sys.maxsize)

        def annotate(position: Position, batches: int) -> Position:
            states = {name: start.get(name, 0) + batches for name in takes}
            return with_counts(position | states, {name: count_in(start, name) + batches for name in names})

        return LaneCursor(number, stream, start, batch.size, limit, annotate)

    def identity(self) -> Facts:
        """The facts of lane 0, whichever lanes this host has, with the sizes as they were declared."""
        number, total = self.lanes.numbers[0], self.lanes.total
        facts = {**super().identity(), **self._first.identity()}
        facts = {name: value for name, value in facts.items() if not name.startswith(f"{self._join.name}.")}
        nodes = [context for context in self.contexts if context is not self._join]
        facts["stages"] = [f"{context.name} ({context.node.kind})" for context in nodes]
        declared = self._declared_sizes()
        for name, value in facts.items():
            if _SHARD_FACT.search(name) and value == [number, total]:
                facts[name] = [0, total]
            elif name.endswith(".shard.index") and value == number:
                facts[name] = 0
            facts[name] = declared.get(name, facts[name])
        return self._compared(facts)

    def _declared_sizes(self) -> Facts:
        """The facts of the options that the lanes share out."""
        facts: Facts = {}
        for whole, own in zip(self._in_lanes, self._definition_of(0).stages, strict=True):
            if own is not whole:
                facts |= dict(describe_options(whole, self.run_state.redact_name(whole.name or ""), True))
        return {name: as_fact(value) for name, value in facts.items()}

    def _compared(self, facts: Facts) -> Facts:
        """`facts` without those of the sinks after `train`, on a host that does not write to them."""
        if not (self.run_state.hosts.index and self.training and self.output):
            return facts
        prefix = f"{self.output.context.name}."
        return {name: value for name, value in facts.items() if not name.startswith(prefix)}

    def length(self, *, at_most: bool = False) -> int | None:
        lengths = [n for plan in self._plans.values() if (n := plan.length(at_most=at_most)) is not None]
        length = None
        if len(lengths) == len(self._plans):
            drops = getattr(self._batch_maker(), "last", None) == "drop"
            length = (min if drops else max)(lengths) if self._joins_batches else sum(lengths)
        return length_after(self._after, length, at_most)


def _without(position: Position, names: set[str]) -> Position:
    """`position` without the states and counts of the nodes with these `names`."""
    counts = {name: count for name, count in position.get(COUNTS, {}).items() if name not in names}
    return {name: state for name, state in position.items() if name not in names} | {COUNTS: counts}
