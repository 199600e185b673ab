"""A run that is one of several, in the processes of a `jax.distributed` job."""

from __future__ import annotations

import dataclasses
import os
import selectors
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import jax

from pipeline.checkpoint.facts import plain
from pipeline.checkpoint.store import RunFolder
from pipeline.data.chunk import Chunk, Position, Stopped
from pipeline.data.columns import Data
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Checkpointing, Definition, Sink, Writer
from pipeline.distributed.host_group import HostGroup
from pipeline.distributed.rendezvous import meet
from pipeline.engine.checkpointer import Checkpointer
from pipeline.engine.execution import Execution
from pipeline.engine.joint_checkpoints import JointCheckpoints
from pipeline.engine.stats.meters import RunStats, Status
from pipeline.errors import CheckpointError, HostError, describe_exception

_SUMMED = ("read", "written", "rejected", "dropped")


class JointExecution(Execution):
    """Each host reads its own shard. They work together if the run has a folder, or a stage that keeps them
    in step; otherwise each is on its own, and need not run the pipeline at all.

    Host 0 has the run's folder, and the others keep their own logs in `hosts/N` inside it.
    """

    _hosts: HostGroup | None = None
    _joint: JointCheckpoints | None = None
    _watcher: threading.Thread | None = None
    _fault: HostError | None = None
    _wanted = True

    def prepare(self, position: bytes | None, stall: float | None) -> None:
        index, count, shared = jax.process_index(), jax.process_count(), self.shared
        if count > 1:
            declared = self.definition
            self.definition = _share(declared, index, count)
            self._root, leader = shared.run_dir, _leader(declared)
            shared.leader = leader and shared.redact_long(leader)
            if self._root is not None or leader is not None:
                self._hosts = shared.hosts = meet()
                _compare(self._hosts.saves.exchange(_terms(declared, self._root)), declared)
                if index and self._root is not None:
                    shared.run_dir = self._root / "hosts" / str(index)
        super().prepare(position, stall)
        if self._hosts is not None:
            self._watcher = threading.Thread(target=self._watch, name="pipectl hosts", daemon=True)
            self._watcher.start()

    def _checkpoints_home(self) -> Path | None:
        return self._root if self._hosts else self.shared.run_dir

    def _open_checkpoints(self, run_dir: Path) -> Checkpointer:
        hosts, root = self._hosts, self._root if self._hosts else None
        if hosts is None or root is None:
            return super()._open_checkpoints(run_dir)
        self._folder = RunFolder(root, lock=hosts.index == 0)
        self._cleanup.callback(self._folder.close)
        if hosts.saves.exchange(os.getpid())[0] != self._folder.owner():
            raise CheckpointError(
                f"{root} on host {hosts.index} is not host 0's run folder; the hosts need one that they share"
            )
        run_dir.mkdir(parents=True, exist_ok=True)
        leader = self.shared.leader
        self._joint = JointCheckpoints(
            self._folder, self.plan, self._resumption, self.progress, hosts, leader
        )
        return self._joint

    def _agree_to_start(self) -> None:
        if self._joint is not None:
            self._joint.begin(self.start)
        elif self._hosts is not None:
            self._hosts.saves.exchange()

    def chunks(self, wanted: bool) -> Generator[Chunk]:
        self._wanted = wanted
        return super().chunks(wanted)

    def _watch(self) -> None:
        """Stop this host when another asks for that, and fail it when one is gone."""
        hosts, coordinator = self._hosts, self.shared.coordinator
        assert hosts is not None
        with selectors.DefaultSelector() as selector:
            for host, link in hosts.alarms.links.items():
                selector.register(link, selectors.EVENT_READ, host)
            try:
                while True:
                    for key, _ in selector.select():
                        hosts.alarms.receive(key.data)
                        if hosts.index == 0:
                            hosts.alarms.send(True, None)
                        coordinator.cancel()
            except Stopped:
                pass
            except HostError as error:
                self._fault = self._fault or error
                hosts.steps.leave(error)
                hosts.saves.leave(error)
                coordinator.cancel()

    def conclude(self, position: Position, ended: bool, error: BaseException | None) -> None:
        hosts = self._hosts
        if hosts is None:
            super().conclude(position, ended, error)
            return
        hosts.steps.leave(error)
        if self.ready and self.plan.training is not None and self.plan.output is None:
            # The stages after training may have got to other steps on each host, and keep nothing.
            self.consumed(position)
            position = self.trained_position()
        if self.ready and self.shared.leader is None and (error or not (ended or self._wanted)):
            hosts.alarms.send(True, None)
        try:
            super().conclude(position, ended, error or self._fault)
        except Stopped:
            self._fault = self._fault or HostError("another host left before its run had started")
        except HostError as fault:
            self._fault = self._fault or fault
        finally:
            fault_seen, lost = self._fault, self._lost
            for channel in (hosts.saves, hosts.alarms):
                channel.leave(None if self.ready else error)
            hosts.alarms.hang_up()
            if self._watcher is not None:
                self._watcher.join()
            for channel in (hosts.steps, hosts.saves, hosts.alarms):
                channel.close()
        if fault_seen is not None and not isinstance(error, HostError) and (error is None or lost):
            raise fault_seen

    @property
    def _lost(self) -> bool:
        return self._hosts is not None and self._hosts.alarms.failed

    def _commit(self, position: Position, status: Status, ended: bool) -> None:
        hosts, joint, training = self._hosts, self._joint, self.plan.training
        if hosts is None or joint is None:
            super()._commit(position, status, ended)
            return
        fit = True
        if training is not None:
            # The last snapshot takes collectives, so it is taken by all hosts or by none.
            joint.wait_for_all()
            output = self.plan.output
            fit = training.intact and (output is None or output.sound) and not joint.finished
            answers = hosts.saves.exchange(training.step if fit else None)
            fit = fit and len(set(answers)) == 1
        try:
            if fit or joint.finished:
                super()._commit(position, status, ended)
        finally:
            joint.wait_for_all()

    def _write_summary(self, summary: RunStats) -> None:
        if (hosts := self._hosts) is None:
            super()._write_summary(summary)
            return
        own = {name: getattr(summary, name) for name in (*_SUMMED, "status", "error", "failed_stage")}
        if hosts.index and self.plan.training is not None:
            own["written"] = 0
        try:
            every = hosts.saves.exchange(own)
        except HostError as error:
            self._fault, every = self._fault or error, [own]
        failed = [
            f"host {index} failed: {host['error']}"
            for index, host in enumerate(every)
            if host["error"] and not host["error"].startswith("host ")
        ]
        if summary.error is None and failed:
            self._fault = self._fault or HostError(failed[0])
        changes: dict[str, Any] = {name: sum(host[name] for host in every) for name in _SUMMED}
        changes["failed_stage"] = next(filter(None, (host["failed_stage"] for host in every)), None)
        if self._fault is not None and (summary.error is None or self._lost):
            changes.update(status="failed", error=describe_exception(self._fault))
        elif summary.status in ("finished", "incomplete") and any(
            h["status"] != summary.status for h in every
        ):
            changes.update(status="stopped")
        self.summary = dataclasses.replace(summary, **changes)
        if hosts.index == 0:
            super()._write_summary(self.summary)
            self._cleanup.callback(hosts.saves.send, True, None)
        elif not hosts.saves.failed:
            # No host's run returns before the summary is there to read.
            self._cleanup.callback(hosts.saves.receive, 0)


class _Nowhere(Sink, kind="nowhere"):
    def open(self, state: Any, context: Context) -> Writer:
        return _DiscardingWriter()


class _DiscardingWriter(Writer):
    def write(self, data: Data, keys: Keys) -> None:
        pass


def _leader(definition: Definition) -> str | None:
    """The stage whose arrays span the hosts: `train`, or a `to_device` that no other model stage follows."""
    kinds = {name: stage.kind for name, stage in zip(definition.names()[1:], definition.stages, strict=True)}
    last = next((name for name in reversed(kinds) if kinds[name] in ("to_device", "train", "predict")), None)
    return None if last is None or kinds[last] == "predict" else last


def _share(definition: Definition, index: int, count: int) -> Definition:
    stages = definition.stages
    if index and any(stage.kind == "train" for stage in stages):
        # Every host has the same metrics, so host 0 alone writes them. The stage stays, since the step must
        # be traced from the same call stack everywhere.
        nowhere: dict[str, Any] = {"sinks": (_Nowhere(),)}
        stages = [dataclasses.replace(each, **nowhere) if each.kind == "write" else each for each in stages]
    return dataclasses.replace(definition, shard=definition.shard or (index, count), stages=stages)


def _terms(definition: Definition, run_dir: Path | None) -> dict[str, Any]:
    """What the hosts must have in common, since it decides when they wait for each other."""
    terms = {
        "the list of stages": [stage.kind for stage in definition.stages],
        "seed": definition.seed,
        "shuffle": definition.shuffle,
        "checkpoint.every": (definition.checkpointing or Checkpointing()).every,
        "having a run folder": run_dir is not None,
    }
    for stage in definition.stages:
        if stage.kind == "train":
            train: Any = stage
            terms.update({name: getattr(train, name) for name in ("steps", "check_finite", "args")})
            terms["evaluate"] = train.evaluate and {"every": train.evaluate.every}
    return {name: plain(value) for name, value in terms.items()}


def _compare(every: list[dict[str, Any]], definition: Definition) -> None:
    for index, terms in enumerate(every):
        for name, value in every[0].items():
            if terms[name] != value:
                raise definition.refuse(
                    f"the hosts must run the same pipeline, but {name} is {value!r:.200} on host 0 and "
                    f"{terms[name]!r:.200} on host {index}"
                )
