"""In a `jax.distributed` job, each host gets its share of the pipeline here, and joins the host group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from pipeline.checkpoint.facts import plain
from pipeline.data.columns import Data
from pipeline.data.keys import Keys
from pipeline.definition.context import Context
from pipeline.definition.nodes import Checkpointing, Definition, Sink, Writer
from pipeline.distributed.host_group import HostGroup
from pipeline.distributed.rendezvous import connect
from pipeline.tracing.options import TraceOptions


def join(
    definition: Definition, has_folder: bool, redact_name: Callable[[str], str]
) -> tuple[Definition, HostGroup]:
    """This host's share of the pipeline, and the group that it works in.

    Each host reads its own shard. The hosts form a group if the run has a folder, or a stage that keeps them
    in step. Otherwise each is a group of one, and the others need not run the pipeline at all.
    """
    index, count = jax.process_index(), jax.process_count()
    if count == 1:
        return definition, HostGroup()
    share = _share(definition, index, count)
    stage = _lockstep_stage(definition)
    if stage is None and not has_folder:
        return share, HostGroup()
    hosts = connect()
    hosts.lockstep_stage = stage and redact_name(stage)
    try:
        every = hosts.gather(_common_settings(definition, has_folder))
        if difference := hosts.broadcast(every and _difference(every)):
            raise definition.refuse(f"the hosts must run the same pipeline, but {difference}")
    except BaseException as error:
        hosts.close(error)
        raise
    return share, hosts


class _Nowhere(Sink, kind="nowhere"):
    def open(self, state: Any, context: Context) -> Writer:
        return _DiscardingWriter()


class _DiscardingWriter(Writer):
    def write(self, data: Data, keys: Keys) -> None:
        pass


def _lockstep_stage(definition: Definition) -> str | None:
    """The stage whose arrays span the hosts: `train`, or a `to_device` that no other model stage follows."""
    kinds = {name: stage.kind for name, stage in zip(definition.names()[1:], definition.stages, strict=True)}
    last = next((name for name in reversed(kinds) if kinds[name] in ("to_device", "train", "predict")), None)
    return None if last is None or kinds[last] == "predict" else last


def _share(definition: Definition, index: int, count: int) -> Definition:
    stages = definition.stages
    if index and any(stage.trains for stage in stages):
        # Every host has the same metrics, so host 0 alone writes them. The stage stays, since the step must
        # be traced from the same call stack everywhere.
        nowhere: dict[str, Any] = {"sinks": (_Nowhere(),)}
        stages = [dataclasses.replace(each, **nowhere) if each.writes else each for each in stages]
    return dataclasses.replace(definition, shard=definition.shard or (index, count), stages=stages)


def _common_settings(definition: Definition, has_folder: bool) -> dict[str, Any]:
    """The settings that must be the same on every host, since they decide when hosts wait for each other."""
    checkpointing = definition.checkpointing or Checkpointing()
    settings = {
        "the list of stages": [stage.kind for stage in definition.stages],
        "seed": definition.seed,
        "lanes": definition.lanes,
        "shuffle": definition.shuffle,
        "checkpoint.every": checkpointing.every,
        "checkpoint.best": checkpointing.best,
        "checkpoint.keep_every": checkpointing.keep_every,
        "having a run folder": has_folder,
    }
    for stage in definition.stages:
        if stage.trains:
            train: Any = stage
            common = ("steps", "check_finite", "on_non_finite", "max_skipped", "skip_batches", "args")
            settings.update({name: getattr(train, name) for name in common})
            settings["trace"] = repr(TraceOptions.from_environment(definition.tracing))
            settings["evaluate"] = [[tag, each.every, each.weight] for tag, each in train.evaluations.items()]
    return {name: plain(value) for name, value in settings.items()}


def _difference(every: list[dict[str, Any]]) -> str | None:
    for index, settings in enumerate(every):
        for name, value in every[0].items():
            if settings[name] != value:
                return f"{name} is {value!r:.200} on host 0 and {settings[name]!r:.200} on host {index}"
    return None
