"""`Evaluation`: averages a function's outputs over held-out data, during training."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.definition.context import Context
from pipeline.definition.functions import bind
from pipeline.definition.nodes import Definition
from pipeline.definition.options import Args
from pipeline.device.failures import call_model
from pipeline.device.forward import Forward
from pipeline.device.held_out import find_leak
from pipeline.device.options import Evaluate
from pipeline.device.padding.tokens import token_padding
from pipeline.device.state import Model
from pipeline.distributed.lockstep import Lockstep

_Totals = list[tuple[str, float, int]]
"""For each output of each batch: its path, the sum of its values, and their number."""


def _sum(values: np.ndarray[Any, Any]) -> float:
    with np.errstate(invalid="ignore"):  # Infinities of both signs get a warning that names their record.
        return float(np.ma.filled(values, 0).astype(np.float64).sum())


class Evaluation:
    """Runs the `evaluate` section of `train`. The averages are exact: padded rows and tokens do not count.

    `last` is the latest step that has been evaluated.
    """

    def __init__(
        self,
        declared: Evaluate,
        args: Args,
        model: Model,
        context: Context,
        compiler_options: dict[str, Any] | None,
    ) -> None:
        self._declared = declared
        self._context = context
        data = declared.source
        if not isinstance(data, Definition):
            data = Definition(data, seed=context.seed, where=declared.where)
        self._model = self._local = model
        self._lockstep = Lockstep(context) if context.hosts.count > 1 else None
        if (hosts := context.hosts).count > 1:
            # Each host goes through its own shard on its own devices, so shards may be uneven or empty.
            data = dataclasses.replace(data, shard=data.shard or (hosts.index, hosts.count))
            self._local = model.on_this_host()
        data = dataclasses.replace(data, stages=(*data.stages, *declared.stages))
        if data.epochs is None and all(stage.bound() is None for stage in data.stages):
            raise declared.refuse("its source never ends: give it epochs, or a take stage", "source")
        self._branch = context.branch(data, "eval", whole=True)
        if self._branch.live:
            raise declared.refuse("its source is live, so it could be read only once", "source")
        if reason := find_leak(context.upstream, self._branch.definition):
            raise declared.refuse(f"{reason}; train on split(0, 0.8) and evaluate on split(0.8, 1)", "source")
        self._forward = Forward(
            declared,
            bind(declared.fn, 2, args),
            self._local,
            self._branch.batching,
            context.warn,
            averaged=True,
            padding=token_padding(data.nodes()),
            compiler_options=compiler_options,
        )
        self.last: int | None = None

    def due(self, step: int) -> bool:
        every = self._declared.every
        return every is not None and step > 0 and step % every == 0

    def check(self) -> str:
        """Trace the function on the first batch without running it, and describe its outputs."""
        with contextlib.closing(self._branch.open()) as chunks:
            chunk = next(filter(len, chunks), None)
            if chunk is None:
                raise self._declared.refuse("its source gives no batches", "source")
            return self._forward.check(chunk.rows()[0], chunk.keys[0])

    def run(self, step: int) -> None:
        """Evaluate the model after `step` and log the averages. A step is evaluated only once."""
        if step == self.last:
            return
        self._forward.non_finite.reset()
        totals = self._totals() if self._lockstep is None else self._totals_of_all_hosts(self._lockstep)
        self._forward.non_finite.warn(f"evaluated at step {step}")
        sums: dict[str, float] = collections.defaultdict(float)
        counts: dict[str, int] = collections.defaultdict(int)
        for path, total, count in totals:
            sums[path] += total
            counts[path] += count
        if not any(counts.values()):
            raise self._declared.refuse("its source gives no batches", "source")
        for path, total in sums.items():
            self._context.record(f"eval/{path.replace('.', '/')}", total / max(1, counts[path]), step)
        self.last = step

    def _totals(self) -> _Totals:
        return [
            (path, _sum(values), int(np.ma.count(values)))
            for _, outputs, _ in self._forward.run(self._branch.open(), self._context)
            for path, values in trees.leaves(outputs)
        ]

    def _totals_of_all_hosts(self, lockstep: Lockstep) -> _Totals:
        """Evaluate this host's shard on a local copy of the state, and add the other hosts' totals."""
        lockstep.all_gather()
        call_model(lambda: self._local.copy_from(self._model), None)
        try:
            own = self._totals()
        finally:
            self._local.arrays = []
        return [entry for host in lockstep.all_gather(own) for entry in host]
