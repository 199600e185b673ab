"""A node's context lets it report errors, lost records and metrics, and start threads."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import logging
import numbers
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk, Stopped
from pipeline.data.dealing import Deal
from pipeline.data.keys import Key, Keys
from pipeline.data.position import LostRecords, losses_in
from pipeline.data.schema import Schema
from pipeline.definition.context import Branch, ChunkQueue, Hosts, LeftOut
from pipeline.definition.nodes import Definition, Node
from pipeline.engine.lanes.local import LocalLane
from pipeline.engine.lanes.prefetch import LanePrefetcher, LaneThread
from pipeline.engine.prefetch import InlinePrefetcher, Prefetcher
from pipeline.engine.run_state import RunState
from pipeline.engine.starving import SourceProgress
from pipeline.engine.stats.devices import timed_transfers
from pipeline.engine.stats.meters import Meter
from pipeline.errors import (
    ChangedError,
    PipelineError,
    PipelineWarning,
    StageError,
    describe_exception,
    unwrapped,
)
from pipeline.events import EventLog
from pipeline.tracing.options import TraceOptions

T = TypeVar("T")
logger = logging.getLogger("pipeline")


class NodeContext:
    """Implements `pipeline.definition.context.Context`, which documents the methods.

    `plan` builds the plan of a sub-pipeline from its definition, the prefix for its nodes' names, `whole`,
    the context of the node that reads it, and `lane=`. If `whole` is true, the node's pipeline is always read
    to its end, so the node ignores a request to stop. A node that runs in lanes has a context for each
    `lane`, and one meter for them all.
    """

    def __init__(
        self,
        run_state: RunState,
        definition: Definition,
        node: Node,
        meter: Meter,
        batching: Batching | None,
        plan: Callable[..., Branch],
        whole: bool,
        lane: LocalLane | None,
    ) -> None:
        self.lane = lane
        self.lanes = lane.lanes.total if lane and lane.lanes.declared else 1
        self.local_lanes = len(lane.lanes.numbers) if lane else 1
        self._losses_key = meter.name, lane.number if lane else None
        self._is_counted = False
        self._whole = whole
        self._plan = plan
        self.run_state = run_state
        self.node = node
        self.meter = meter
        self.name = meter.name
        self.seed, self.shuffle = definition.seed, definition.shuffle
        self.shard = definition.shard or (0, 1)
        self.epochs = definition.epochs
        self.first_epoch = 0
        self.progress = SourceProgress()
        self.batching = batching
        self.batch_rows: int | None = None
        self.replayed = 0
        self.schema: Callable[[], Schema] = Schema
        self.hosts: Hosts = run_state.hosts.channel_for(self.name)
        self.run_dir, self.coordinator = run_state.run_dir, run_state.coordinator
        self.run_folder = run_state.folder
        self.eager = run_state.eager
        self.order_version = run_state.started_with
        self.redact, self.redact_name = run_state.redact, run_state.redact_name
        self._rejected = run_state.rejected
        self.max_errors: int | str = getattr(self.node, "max_errors", 0)
        self._warned: set[str] = set()
        self._losing = threading.Lock()
        self._has_branches = False
        self._watchers: list[Callable[[LeftOut], None]] = []
        self.owner: NodeContext | None = None
        """In a sub-pipeline, the context of the node that reads it."""
        self._definition = definition

    @property
    def upstream(self) -> Definition:
        before = itertools.takewhile(lambda stage: stage is not self.node, self._definition.stages)
        return dataclasses.replace(self._definition, stages=tuple(before))

    @property
    def repeats(self) -> bool:
        owner = self.owner
        return self.epochs != 1 or (owner is not None and hasattr(owner.node, "pipelines") and owner.repeats)

    @property
    def live(self) -> bool:
        return self.run_state.live

    @property
    def stopping(self) -> bool:
        return self.coordinator.stop_requested and not self._whole

    @property
    def log(self) -> EventLog | None:
        return self.run_state.log

    @property
    def tracing(self) -> TraceOptions | None:
        return TraceOptions.from_environment(self._definition.tracing)

    def on_stop(self, callback: Callable[[], None]) -> AbstractContextManager[object]:
        return nullcontext() if self._whole else self.coordinator.on_stop(callback)

    def check(self) -> None:
        if self.coordinator.cancelled:
            raise Stopped
        self.run_state.activities.current().moved = time.perf_counter()

    def blame(self, error: BaseException, key: Key | None = None) -> PipelineError:
        """Return `error` as a `PipelineError` that names this node, unless it already names another node."""
        if isinstance(error, PipelineError) and key is None:
            if isinstance(error, StageError) and error.stage is None:
                error.stage, error.where = self.name, self.node.where
            return error
        if isinstance(error, StageError) and error.stage is None:
            error.key = error.key or key
            return self.blame(error)
        error = unwrapped(error)
        blamed = StageError(describe_exception(error), stage=self.name, key=key, where=self.node.where)
        blamed.__cause__ = error
        return blamed

    def reject(self, error: StageError) -> None:
        self.blame(error)
        if isinstance(error.__cause__, MemoryError):
            raise error  # The record may be sound, so `max_errors` must not set it aside.
        entries = self._rejected.reject(error, self.max_errors, self.lane and self.lane.number)
        if entries is None:
            if self.max_errors:
                in_lane = f" in lane {self.lane.number}" if self.lane and self.lanes > 1 else ""
                error.message += f" (one more than max_errors={self.max_errors} allows{in_lane})"
            raise error
        self._note_loss(entries)
        self._tell_owners(LeftOut("rejected", error))

    def set_aside(self, error: StageError) -> None:
        self.blame(error)
        self._note_loss(self._rejected.reject(error, "unlimited") or ())
        self._tell_owners(LeftOut("set aside", error))

    def drop(self, keys: Keys, reason: str, *, held: bool = False) -> None:
        # `held` does not apply in a sub-pipeline, because one is never resumed past its end.
        self._note_loss(self._rejected.drop(self.name, keys, reason, held and self.owner is None))
        for key in keys if self.owner else ():
            self._tell_owners(LeftOut("dropped", StageError(reason, stage=self.name, key=key)))

    def watch_left_out(self, callback: Callable[[LeftOut], None]) -> None:
        self._watchers.append(callback)

    def _tell_owners(self, record: LeftOut) -> None:
        if (owner := self.owner) is not None:
            for callback in owner._watchers:
                callback(record)
            owner._tell_owners(record)

    def repeat(self, records: Sequence[LeftOut]) -> bool:
        failures: dict[str, set[Any]] = collections.defaultdict(set)
        for fate, error in records:
            if fate == "rejected":
                keys = (error.key.members or [error.key]) if error.key else []
                failures[error.stage or ""].update([key.record for key in keys] or [error.message])
        for name, failed in failures.items():
            limit = getattr(self.run_state.meters[name].node, "max_errors", 0)
            if isinstance(limit, int) and len(failed) > limit:
                return False
        for record in records:
            error = record.error
            if record.fate == "dropped":
                self._note_loss(self._rejected.drop(error.stage or "", [error.key], error.message, False))
            else:
                self._note_loss(self._rejected.reject(error, "unlimited") or ())
            self._tell_owners(record)
        return True

    @property
    def losses(self) -> tuple[LostRecords, ...]:
        """The records that the node has lost so far, which the position of its next chunk must include."""
        return self.run_state.losses.get(self._losses_key, ())

    def forget_losses(self) -> None:
        self.run_state.losses.pop(self._losses_key, None)

    def resume_from(self, items: int) -> None:
        """Start the meter from a stored count. Each lane adds its own, once."""
        if self.lane is None:
            self.meter.resume_from(items)
        elif not self._is_counted:
            self._is_counted = True
            self.meter.add_items(items)

    def adopt_losses(self, place: Callable[[], Any]) -> None:
        """When a sub-pipeline ends, add its rejected and dropped records to this node's, to be counted."""
        if self._has_branches and self._rejected.pending:
            self._note_loss((), tuple(losses_in(place())))

    def _note_loss(self, entries: Sequence[Any], earlier: tuple[LostRecords, ...] = ()) -> None:
        if entries or earlier:
            with self._losing:
                self.run_state.losses[self._losses_key] = (LostRecords(entries, (*self.losses, *earlier)),)

    @property
    def resumes(self) -> bool:
        return self.run_state.resumed is not None

    @property
    def follows_change(self) -> bool:
        return self.owner.follows_change if self.owner else self.name in self.run_state.changed_nodes

    def input_changed(self, evidence: str) -> None:
        message = f"{evidence}, so some items of this epoch may be lost or repeated"
        if self.follows_change:
            raise ChangedError(
                f'"{self.name}" cannot go on with these changes: {message}. Undo the change to the stages '
                "before it, or make it leave the records that have already been read as they were."
            )
        if not self.run_state.accept_changes:
            raise ChangedError(
                f'"{self.name}" cannot resume: {message}. The stages before it must give the same items each '
                "time. To go on all the same, give accept_changes=True or --accept-changes.",
                acceptable=True,
            )
        self.warn(message)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            file, _, line = self.node.where.rpartition(":")
            place = (file, int(line)) if line.isdigit() else (self.node.where, 0)
            warnings.warn_explicit(f"{self.name}: {message}", PipelineWarning, *place, module="pipeline")

    def note(self, name: str, value: str, *, quiet: bool = False) -> None:
        self.meter.note(name, value)
        if not quiet:
            logger.info("%s: %s is %s", self.name, name, value)

    def record(self, tag: str, value: Any, step: int) -> None:
        tag = self.redact_name(tag)
        # Every host has the same metrics, and one set of curves is enough.
        log = None if self.hosts.index else self.run_state.log
        if isinstance(value, numbers.Real):
            self.run_state.metrics[tag] = float(value)
            if log is not None:
                log.scalar(tag, float(value), step=step)
        elif log is not None:
            log.histogram(tag, value, step=step)

    def working_on(self, key: Callable[[], Key] | None, stack: Callable[[], str] | None = None) -> None:
        self.run_state.activities.current().work(self.name, key, stack)

    def waiting(self) -> AbstractContextManager[object]:
        return self.run_state.activities.current()

    def shared(self, name: Hashable, make: Callable[[], T]) -> T:
        return make() if self.lane is None else self.lane.lanes.shared((self.name, name), make)

    def deal(self, epoch: int, shard: tuple[int, int] | None = None) -> Deal:
        # The first epoch keeps the source's order, unless a later stage could make the lanes uneven.
        in_turn = self.lanes == 1 or not (epoch or self._is_filtered())
        index, count = shard or self.shard
        return Deal(index, count, None if in_turn or count == 1 else epoch)

    def _is_filtered(self) -> bool:
        """Whether a later stage may drop or add items, before any `take` or `skip` has counted them."""
        stages = self._definition.stages
        for stage in stages[next((i + 1 for i, each in enumerate(stages) if each is self.node), 0) :]:
            if stage.counts_items or stage.length(1) is None:
                return not stage.counts_items
        return self.owner is not None and self.owner._is_filtered()

    def branch(
        self, definition: Definition, label: str, *, whole: bool = False, in_lane: bool = True
    ) -> Branch:
        prefix = f"{self.name}/{label}/" if label else self.name[: self.name.rfind("/") + 1]
        self._has_branches = True
        return self._plan(definition, prefix, whole or self._whole, self, lane=self.lane if in_lane else None)

    def feed(self, *streams: Iterator[Chunk], items: int | None = None) -> ChunkQueue:
        if self.node.feeds_device:
            streams = tuple(timed_transfers(stream, self.meter, self.run_state) for stream in streams)
        return self.prefetch(self.meter, *streams, items=items)

    def prefetch(self, meter: Meter, *streams: Iterator[Chunk], items: int | None = None) -> ChunkQueue:
        """Do the same as `feed`, but report the queue's depth in the given `meter`."""
        # One thread runs all the lanes of a node, so the pipelines of a `merge` take turns in it.
        if self.eager is not None or (self.local_lanes > 1 and len(streams) > 1):
            return InlinePrefetcher(self.coordinator, streams)
        if self.local_lanes > 1:
            thread = self.shared(("thread", meter.name), lambda: LaneThread(self.run_state, meter))
            return LanePrefetcher(thread, streams[0], items, self.local_lanes)
        return Prefetcher(self.run_state, meter, streams, items)
