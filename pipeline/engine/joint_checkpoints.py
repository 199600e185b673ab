"""One checkpoint for several hosts: each hands in its part, and host 0 writes them all."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from pipeline.checkpoint.resumption import Resumption
from pipeline.checkpoint.store import RunFolder
from pipeline.checkpoint.stored import Saved
from pipeline.data.chunk import Position
from pipeline.data.position import count_in
from pipeline.definition.effects import StateSnapshot
from pipeline.distributed.host_group import HostGroup
from pipeline.engine.checkpointer import Checkpointer
from pipeline.engine.plan import Plan
from pipeline.errors import CheckpointError

logger = logging.getLogger("pipeline")


class JointCheckpoints(Checkpointer):
    """Saving is a round that waits for every host. One that has ended goes on answering until all have.

    `leader` names the stage that keeps the hosts in step, and their parts must then be of the same step.
    Without one, any parts go together.
    """

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        resumption: Resumption,
        progress: Callable[[Position], int],
        hosts: HostGroup,
        leader: str | None,
    ) -> None:
        super().__init__(folder, plan, resumption, progress)
        self._hosts, self._leader = hosts, leader
        self._stored: dict[str, Any] | None = None
        self._start: Position = {}
        self._started_at = 0
        self._over = False

    def begin(self, start: Position) -> None:
        """Once every host has been set up."""
        self._start, self._started_at = start, self._last_count
        self.finished = all(self._hosts.saves.exchange(self.finished))
        if self._leader is not None and self._hosts.index == 0:
            self._hosts.due = self._due_here

    def _latest(self) -> Saved | None:
        hosts = self._hosts
        saved = super()._latest() if hosts.index == 0 else None
        found = hosts.saves.exchange(saved and [saved.folder.name, saved.record])[0]
        if found is None:
            return None
        name, record = found
        part = [record, *record["hosts"]][hosts.index]
        # A host that had ended keeps its part, which may be of an earlier format.
        self._stored = {key: part[key] for key in record["hosts"][max(hosts.index - 1, 0)] if key in part}
        return Saved(self._folder.checkpoints / name, {**record, **self._stored})

    def _host_count(self) -> int:
        return self._hosts.count

    def _due_here(self, step: int) -> bool:
        """Training counts its steps from the very start, and `to_device` from where this run began."""
        if self._plan.training is not None:
            return super().due(step)
        return not isinstance(self._options.every, int) and super().due(step)

    def due(self, count: int) -> bool:
        if self._leader is None or isinstance(self._options.every, int):
            return super().due(count)
        agreed = self._hosts.agreed
        return bool(agreed and count - self._started_at >= agreed[0] and agreed.popleft())

    @property
    def busy(self) -> bool:
        # Hosts in step must all save at the step agreed, so their rounds queue up instead.
        return self._leader is None and super().busy

    def _wait(self) -> None:
        if self._leader is None or self._plan.training or self._plan.output or not super().busy:
            super()._wait()

    def _in_turn(self, save: Callable[[], None]) -> None:
        # A thread that was abandoned in a round must not meet the one that ends the run on the same sockets.
        self._saving = self._saver.submit(save)
        self._wait()

    def _store(self, record: dict[str, Any], snapshot: StateSnapshot | None) -> bool:
        return self._round(record, snapshot, ending=False)

    def save_last(
        self, position: Position, snapshot: StateSnapshot | None, *, finished: bool, publish: bool
    ) -> None:
        super()._wait()
        output = self._plan.output
        self._until_all_end(self._record(position, output and output.prepare(publish), finished), snapshot)

    def wait_for_all(self) -> None:
        """Answer the others' rounds until they have all come to an end, unless `save_last` just has."""
        super()._wait()
        self._until_all_end(None, None)
        self._over = False

    def _until_all_end(self, record: dict[str, Any] | None, snapshot: StateSnapshot | None) -> None:
        while not self._over:
            if self._round(record, snapshot, ending=True) and record is not None:
                record = None
                if self._plan.output is not None:
                    self._plan.output.commit()

    def _round(self, record: dict[str, Any] | None, snapshot: StateSnapshot | None, ending: bool) -> bool:
        """Whether a checkpoint was saved."""
        hosts, fault = self._hosts, None
        if record is not None:
            self._make_durable()
        standing = self._stored or self._record(self._start, None, finished=False)
        parts, fresh, endings = zip(
            *hosts.saves.exchange([record or standing, record is not None, ending]), strict=True
        )
        self._over, self._last_time = all(endings), time.monotonic()
        if not any(fresh):
            return False
        if self._leader is not None:
            steps = {count_in(part["position"], self._leader) for part in parts}
            if not all(fresh) or len(steps) > 1:
                if self._over and hosts.index == 0:
                    logger.warning("the hosts did not end at the same step, so the last checkpoint stands")
                return False
        if hosts.index == 0:
            try:
                self._write({**parts[0], "hosts": parts[1:]}, snapshot)
            except CheckpointError as error:
                fault = str(error)
        if (fault := hosts.saves.exchange(fault)[0]) is None:
            self._stored = record or standing
        elif self._over or not ending:
            raise CheckpointError(fault)
        return fault is None
