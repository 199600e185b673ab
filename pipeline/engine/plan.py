"""A `Plan` is a definition made ready to run, with its data found and its stages set up and fused."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from pipeline.checkpoint.facts import LIMIT, Facts, as_fact, describe_options
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Position
from pipeline.data.position import COUNTS, count_in, lasting_states, losses_in, totals
from pipeline.data.schema import Schema
from pipeline.data.tallies import TALLIES, Resumed
from pipeline.definition.effects import Output, Training
from pipeline.definition.growth import GrowingSource
from pipeline.definition.item_stage import Delegated, ItemStage
from pipeline.definition.nodes import Definition, Node, Operator, Reader, Source, Stage
from pipeline.engine.context import NodeContext
from pipeline.engine.epochs import read_epochs
from pipeline.engine.kept import KeptRecords
from pipeline.engine.lanes.local import HostLanes, LocalLane
from pipeline.engine.run_state import RunState
from pipeline.engine.starving import is_endless, unless_starved
from pipeline.engine.stats.meters import Meter
from pipeline.engine.stream import Stream
from pipeline.engine.workers.batch_rows import BatchParts
from pipeline.engine.workers.selection import ExecutorSelector
from pipeline.engine.workers.stage_group import StageGroup, fuses
from pipeline.errors import DefinitionError
from pipeline.sources.indexed import IndexedReader
from pipeline.sources.objects.source import as_source


class Plan:
    """Opens a pipeline's source and sets up its stages, which blocks. `stream` then chains their generators.

    The plan of a sub-pipeline is the `Branch` that the node `owner` reads. It has a `prefix` for its nodes'
    names, shares the main plan's `executors`, and ignores a stop if it is read `whole`. In a run with
    lanes, each `lane` has a plan of its own, with plans for its sub-pipelines.
    """

    lanes: HostLanes | None = None
    """Set in the plan that joins this host's lanes."""

    def __init__(
        self,
        run_state: RunState,
        definition: Definition,
        prefix: str | None = None,
        whole: bool = False,
        owner: NodeContext | None = None,
        executors: ExecutorSelector | None = None,
        lane: LocalLane | None = None,
    ) -> None:
        self._lane = lane
        self._prefix = prefix
        self._whole = whole
        self._owner = owner
        self._executors = executors or ExecutorSelector(definition.cluster)
        self.operators: list[Operator] = []
        if not isinstance(source := definition.source, Source):
            definition = dataclasses.replace(definition, source=as_source(source, definition.where))
        self.run_state = run_state
        self.definition = definition.absorbed()
        self.contexts: list[NodeContext] = []
        self.parts: list[Operator | StageGroup] = []
        self.batching: Batching | None = None
        self.schema: Callable[[], Schema] = Schema
        self._set_up()
        if executors is None:
            self._executors.warn_if_cluster_unused()

    def _set_up(self) -> None:
        names = self.definition.names()
        with self._adding(self.definition.source, names[0]) as context:
            self.reader = self._open_source(self.definition.source, context)
        self.run_state.readers.callback(self.reader.close)
        # A cache reads its pipeline once, and then repeats its own records.
        if self._owner is not None and hasattr(self._owner.node, "pipelines"):
            self._owner.progress.inner.append(context.progress)
        self.batching = self.reader.batching
        self.live = self.reader.live
        self.schema = functools.cache(self.reader.schema)
        if self.live and self.definition.epochs not in (1, None):
            raise self.definition.refuse(
                "a live source can be read only once, so it takes no epochs", "epochs"
            )
        if self.live and self._lane is not None and self._lane.lanes.total > 1:
            raise self.definition.refuse(
                "a live source can be read only once, so it cannot be split into lanes", "lanes"
            )
        self._add_stages(self.definition.stages, names[1:])

    def _open_source(self, source: Source, context: NodeContext) -> Reader:
        run_state = self.run_state
        if isinstance(source, GrowingSource) and source.incremental:
            self._require_one_stream(source)
            run_state.rejected.renews_limits = True
            reader = source.open_growing(context, run_state.resumed)
        else:
            reader = source.open(context)
        if run_state.folder is None or not run_state.may_set_aside or source.inputs():
            return reader
        if reader.live or not (hasattr(source, "path") or isinstance(reader, IndexedReader)):
            run_state.rejected.kept.setdefault(context.name, KeptRecords(reader.live))
        else:
            run_state.rejected.sources[context.name] = source
        return reader

    def _require_one_stream(self, source: Source) -> None:
        """Refuse what an incremental source cannot do, since it decides by itself what each run reads."""
        definition = self.definition
        if self._prefix is not None:
            problem = (
                "must be the main pipeline's own, with no cache after it; one source takes a list of paths"
            )
        elif definition.epochs != 1:
            problem = "reads each record once, so it takes no epochs"
        elif self._lane is not None or (definition.shard or (0, 1))[1] > 1 or self.run_state.hosts.count > 1:
            problem = (
                "runs on one host, without shard or lanes; use more workers, or give each of several runs "
                "its own files"
            )
        else:
            return
        raise source.refuse(f"an incremental source {problem}", "incremental")

    def _add_stages(self, stages: Sequence[Stage], names: Sequence[str]) -> None:
        for stage, name in zip(stages, names, strict=True):
            with self._adding(stage, name) as context:
                self._add(stage, context)
            self.batching = stage.batching(self.batching)
            self.schema = functools.partial(_schema_after, stage, self.schema)

    @property
    def training(self) -> Training | None:
        return next((part for part in self.parts if isinstance(part, Training)), None)

    @property
    def output(self) -> Output | None:
        return next((part for part in self.parts if isinstance(part, Output)), None)

    @contextlib.contextmanager
    def _adding(self, node: Node, name: str) -> Iterator[NodeContext]:
        """Make the node's context and meter. An error raised in the block gets the node's name and line."""
        name = (self._prefix or "") + self.run_state.redact_name(name)
        meter = Meter(name, node, self.contexts[-1].meter if self.contexts else None)
        run_state, lane = self.run_state, self._lane
        if lane is not None:
            meter = run_state.meters.get(name, meter)
        plan = functools.partial(Plan, run_state, executors=self._executors)
        context = NodeContext(run_state, self.definition, node, meter, self.batching, plan, self._whole, lane)
        for later in reversed(self._later_stages()):
            context.batch_rows = later.batch_rows(context.batch_rows)
        context.schema = self.schema
        context.owner = self._owner
        self.contexts.append(context)
        context.working_on(None)
        try:
            yield context
        except DefinitionError as error:
            error.where = error.where or node.where
            raise
        except Exception as error:
            raise context.blame(error)  # noqa: B904 - the cause is already set
        finally:
            self.run_state.activities.current().work(None)
        self.run_state.meters[name] = meter

    def _later_stages(self) -> Sequence[Stage]:
        """The stages after the node that is being added."""
        return self.definition.stages[len(self.contexts) :]

    def _add(self, stage: Stage, context: NodeContext) -> None:
        """Set up a stage, or fuse it with the stages before if they all call a function on each item."""
        last = self.parts[-1] if self.parts else None
        stage = self._executors.place(stage, context)
        if not isinstance(stage, ItemStage):
            operator = self._prepare(stage, context)
            self.operators.append(operator)
            if not isinstance(operator, Delegated):
                self.parts.append(operator)
                if self._prefix is not None and isinstance(operator, Training | Output):
                    raise stage.refuse("belongs in the main pipeline, not in one that another reads")
                return
            stage = operator.delegate
        if isinstance(last, StageGroup) and fuses(last.stages[-1], stage):
            last.stages.append(stage)
            last.contexts.append(context)
        else:
            source = (self.reader, self.contexts[0]) if last is None else None
            self.parts.append(StageGroup([stage], [context], source))

    def _prepare(self, stage: Stage, context: NodeContext) -> Operator:
        """Set a stage up. The lanes of a process share one model."""
        prepare = functools.partial(stage.prepare, context)
        return context.shared("model", prepare) if stage.feeds_device else prepare()

    def leave_to_join(self, count: int) -> None:
        """Leave out the last `count` stages, from a `batch` on, because the join of the lanes runs them."""
        del self.parts[-count:]
        last = self.parts[-1] if self.parts else self.reader
        if not isinstance(last, StageGroup):
            last.may_defer = True
        elif self._lane is not None:
            number, lanes = self._lane.number, self._lane.lanes.numbers
            batches = last.contexts[-1].shared("batches", lambda: BatchParts(len(lanes)))
            last.batch_part = batches, lanes.index(number)

    def open(self, position: Position | None = None, first_epoch: int = 0) -> Generator[Chunk]:
        end: Callable[[], Position] = dict
        try:
            with contextlib.closing(self.stream(position or {}, first_epoch)) as stream:
                for chunk in stream:
                    end = chunk.place(len(chunk))
                    yield chunk
        finally:
            for context in self.contexts:
                context.forget_losses()
        if self._whole and self.run_state.rejected.pending:
            self.run_state.rejected.count_losses(losses_in(end()))
        elif self._owner is not None:
            self._owner.adopt_losses(end)

    def restart(self, position: Position) -> Position:
        if not self.live:
            return position
        name = self.contexts[0].name
        lasting = [COUNTS, TALLIES, *([self.training.context.name] if self.training else [])]
        kept = {each: position[each] for each in lasting if each in position} | lasting_states(position)
        epoch, state = position.get(name) or (0, None)
        state = state and self.reader.restart(state)
        return {**kept, name: [epoch, state]} if state else kept

    def beginning(self) -> Position:
        """The position of a new run."""
        return {}

    def layout(self) -> dict[str, int]:
        """The entries of a stored record that say which plan can go on from it."""
        return {
            "started_with": self.run_state.started_with,
            **({"lanes": self.lanes.total} if self.lanes else {}),
        }

    def require_one_step(self, records: Sequence[dict[str, Any]]) -> None:
        """Refuse the positions of earlier shards if their batches belong together, but not their steps."""

    def adopt(self, record: dict[str, Any]) -> dict[str, Any]:
        """A stored `record` in the form that this plan resumes from."""
        return record

    def progress(self, position: Position) -> int:
        """The steps taken at `position`, or for a pipeline that does not train, the items put out."""
        return count_in(position, (self.training.context if self.training else self.contexts[-1]).name)

    def resume(self, resumed: Resumed) -> None:
        if self.reader.tallies is not None:
            self.reader.resume(resumed)

    def restore_mixes(self, position: Position) -> None:
        """Give the mixes their tallies. Raises `ChangedError` if they cannot go on from `position`."""
        if self._prefix is None and self.reader.tallies is not None:
            self.resume(Resumed.at(position))

    def epoch_counter(self) -> Callable[[Position, int], float]:
        name, length = self.contexts[0].name, self.reader.length()
        if length:
            return lambda position, _: totals(position).get(name, 0) / length
        return lambda position, first: position.get(name, [first])[0] - first

    def restore_counts(self, position: Position) -> None:
        self.restore_mixes(position)
        furthest = totals(position)
        for context in self.contexts:
            count = count_in(position, context.name)
            context.resume_from(count)
            context.replayed = max(0, furthest.get(context.name, 0) - count)

    def stream(self, position: Position, first_epoch: int = 0) -> Stream:
        """The last node's output. Nothing starts until it is iterated."""
        self.restore_counts(position)
        for context in self.contexts:
            context.first_epoch = first_epoch
        source = self.contexts[0]
        if self.reader.tallies is not None:
            self.reader.tallies.start_at(position)
        read = functools.partial(read_epochs, self.reader, source, first_epoch, position.get(source.name))
        if (kept := self.run_state.rejected.kept.get(source.name)) is not None:
            read = functools.partial(kept.keeping, read)
        return self._through_parts(Stream(read, [source], count_in(position, source.name)), position)

    def _through_parts(self, stream: Stream, position: Position) -> Stream:
        trained = False
        for part in self.parts:
            if isinstance(part, StageGroup):
                run = functools.partial(self._executors.run, part, stream, position)
                source = self.contexts[0]
                filters = any(stage.action != "map" for stage in part.stages)
                if filters and source.lane and source.lanes > 1 and is_endless(part.contexts[0].upstream):
                    lane = source.lane.number, source.lanes
                    run = functools.partial(unless_starved, run, source.progress, *lane)
                stream = Stream(run, part.contexts, None, stream)
            else:
                context = next(context for context in self.contexts if context.name == part.context.name)
                # Stages after `train` run in its thread, so that a stop finds them all at the same step.
                apart = part.stage.own_thread and not trained
                run = functools.partial(_operate, part, context, stream, position.get(context.name), apart)
                stream = Stream(run, [context], count_in(position, context.name), stream)
                trained = trained or isinstance(part, Training)
        return stream

    def identity(self) -> Facts:
        definition = self.definition
        top = self._prefix is None
        facts: Facts = {
            "stages": [f"{context.name} ({context.node.kind})" for context in self.contexts],
            "seed": definition.seed,
            "shuffle": definition.shuffle,
            "shard": definition.shard or (0, 1),
            f"epochs{LIMIT if top else ''}": definition.epochs,
        }
        if self._lane is not None and self._lane.lanes.declared:
            facts["lanes"] = self._lane.lanes.total
        for context in self.contexts:
            facts.update(describe_options(context.node, context.name, may_grow=top))
        operators = [(operator.context.name, operator.identity()) for operator in self.operators]
        for name, own in [(self.contexts[0].name, self.reader.identity()), *operators]:
            facts.update({f"{name}.{fact}": value for fact, value in own.items()})
        return {name: as_fact(value) for name, value in facts.items()}

    def length(self, *, at_most: bool = False) -> int | None:
        length: int | None = self.reader.length()
        epochs = self.definition.epochs
        length = None if length is None or epochs is None else length * epochs
        return length_after(self.definition.stages, length, at_most)


def length_after(stages: Sequence[Stage], length: int | None, at_most: bool) -> int | None:
    """How many items come out of `stages` if `length` go in, where that is known."""
    for stage in stages:
        if length is not None:
            length = stage.length(length)
        elif at_most:
            length = stage.bound()
    return length


def _schema_after(stage: Stage, upstream: Callable[[], Schema]) -> Schema:
    return stage.schema(upstream())


def _operate(
    operator: Operator, context: NodeContext, upstream: Stream, state: object, apart: bool
) -> Generator[Chunk]:
    """Run a stage. If it is `apart`, the stages before it run in a thread of their own."""
    if not apart:
        yield from operator.run(upstream, state)
        return
    assert context.meter.upstream is not None
    with contextlib.closing(context.prefetch(context.meter.upstream, upstream)) as queue:
        yield from operator.run(iter(queue), state)
