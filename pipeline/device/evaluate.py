"""`Evaluation`: averages a function's outputs over held-out data, during training."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.data import trees
from pipeline.data.keys import Key
from pipeline.definition.context import Context
from pipeline.definition.functions import bind, function_name
from pipeline.definition.nodes import Definition
from pipeline.definition.options import Args, Function
from pipeline.device.distributed_forward import DistributedForward
from pipeline.device.failures import call_model
from pipeline.device.forward import Forward
from pipeline.device.held_out import find_leak
from pipeline.device.options import Evaluate, TrainOptions
from pipeline.device.padding.tokens import Array, token_padding
from pipeline.device.state import Model
from pipeline.distributed.lockstep import Lockstep
from pipeline.errors import DataError, did_you_mean

_Totals = dict[str, tuple[float, float]]
"""For each output, by its path: the sum of its weighted values, and the sum of their weights."""


class Evaluation:
    """Runs the `evaluate` option of `train`, on any number of sets of held-out data."""

    def __init__(
        self, stage: TrainOptions, model: Model, context: Context, compiler_options: dict[str, Any] | None
    ) -> None:
        self._sets = [
            _EvaluationSet(tag, declared, stage.args, model, context, compiler_options)
            for tag, declared in stage.evaluations.items()
        ]

    @property
    def last(self) -> int | None:
        """The latest step at which a set was evaluated."""
        return max((each.last for each in self._sets if each.last is not None), default=None)

    def resume(self, last: int | None) -> None:
        """Go on from a checkpoint that noted `last`."""
        for each in self._sets:
            each.last = last if len(self._sets) == 1 or each.due(last or 0) else None

    def due(self, step: int) -> bool:
        return any(each.due(step) for each in self._sets)

    def turn_off(self) -> None:
        self._sets = []

    def check(self) -> list[str]:
        """Trace each function on its first batch without running it, and describe the outputs."""
        return [f"evaluates {each.check()}" for each in self._sets]

    def run(self, step: int, *, final: bool = False) -> dict[str, float]:
        """Evaluate the sets that are due after `step`, or all if it is `final`. Log and return the means.

        A set is evaluated only once for a step.
        """
        due = [each for each in self._sets if each.last != step and (final or each.due(step))]
        return {tag: mean for each in due for tag, mean in each.run(step).items()}


class _EvaluationSet:
    """One set of held-out data. Its means are exact: padded rows and tokens do not count.

    `last` is the latest step that it has evaluated, and `tag` is what its metrics' names start with.
    """

    def __init__(
        self,
        tag: str,
        declared: Evaluate,
        args: Args,
        model: Model,
        context: Context,
        compiler_options: dict[str, Any] | None,
    ) -> None:
        self._tag = tag
        self._declared = declared
        self._context = context
        data = declared.source
        if not isinstance(data, Definition):
            data = Definition(data, seed=context.seed, where=declared.where)
        self._lockstep = Lockstep(context) if context.hosts.count > 1 else None
        if (hosts := context.hosts).count > 1:
            # Each host reads its own shard, which may be shorter than the others, or empty.
            data = dataclasses.replace(data, shard=data.shard or (hosts.index, hosts.count))
        data = dataclasses.replace(data, stages=(*data.stages, *declared.stages))
        if data.epochs is None and all(stage.bound() is None for stage in data.stages):
            raise declared.refuse("its source never ends: give it epochs, or a take stage", "source")
        self._branch = context.branch(data, context.redact_name(tag), whole=True)
        if self._branch.live:
            raise declared.refuse("its source is live, so it could be read only once", "source")
        if reason := find_leak(context.upstream, self._branch.definition):
            raise declared.refuse(f"{reason}; train on split(0, 0.8) and evaluate on split(0.8, 1)", "source")
        forward: Any = functools.partial(DistributedForward, self._lockstep) if self._lockstep else Forward
        self._forward: Forward = forward(
            declared,
            _checking_weight(declared, bind(declared.fn, 2, args)),
            model,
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
            outputs = self._forward.check(chunk.rows()[0], chunk.keys[0])
        name = self._tag.partition("/")[2]
        return f"{outputs} on {name}" if name else outputs

    def run(self, step: int) -> dict[str, float]:
        weight, non_finite = self._declared.weight, self._forward.non_finite
        non_finite.reset()
        totals = self._totals()
        # A row without weight may rightly have the mean 0/0.
        if weight is None or not all(math.isfinite(total) for total, _ in totals.values()):
            non_finite.warn(f"evaluated at step {step}")
        if not any(count for _, count in totals.values()):
            raise self._declared.refuse("its source gives no batches", "source")
        if weight is not None and not totals[weight][0]:
            raise self._declared.refuse(f'the weight "{weight}" is 0 for all its data', "weight")
        means = {
            f"{self._tag}/{path.replace('.', '/')}": total / (count or 1)
            for path, (total, count) in totals.items()
        }
        for tag, mean in means.items():
            self._context.record(tag, mean, step)
        self.last = step
        return means

    def _totals(self) -> _Totals:
        totals: _Totals = {}
        for chunk, outputs, _ in self._forward.run(self._branch.open(), self._context):
            if len(chunk):
                totals = _added(totals, self._batch_totals(dict(trees.leaves(outputs)), chunk.keys[0]))
        if isinstance(self._forward, DistributedForward):
            call_model(self._forward.finish, None)
            hosts = self._context.hosts
            with self._context.waiting():
                totals = hosts.broadcast(hosts.reduce(totals, _added))
        return totals

    def _batch_totals(self, outputs: dict[str, Array], key: Key) -> _Totals:
        if (name := self._declared.weight) is None:
            return {path: _total(values) for path, values in outputs.items()}
        weights = _unmasked(outputs[name])
        if (unfit := weights[~(np.isfinite(weights) & (weights >= 0))]).size:
            raise DataError(
                f'the weight "{name}" of {self._tag} must be finite and at least 0, not {unfit[0]:g}', key=key
            )
        return {
            path: _total(values) if path == name else _weighted_total(values, weights)
            for path, values in outputs.items()
        }


def _checking_weight(declared: Evaluate, function: Function) -> Function:
    """`function`, with a check, made as it is traced, that its outputs have the weight and fit its shape."""
    if (weight := declared.weight) is None:
        return function
    name = function_name(function)

    def checked(state: Any, batch: Any) -> Any:
        outputs = function(state, batch)
        if not isinstance(outputs, Mapping):  # `Forward` refuses it.
            return outputs
        shapes = {path: np.shape(leaf) for path, leaf in trees.leaves(outputs)}
        if weight not in shapes:
            raise declared.refuse(
                f'weight is "{weight}", but {name} has no such output; {did_you_mean(weight, shapes)}',
                "weight",
            )
        for path, shape in shapes.items():
            if any(one != other for one, other in zip(shape, shapes[weight], strict=False)):
                raise declared.refuse(
                    f'{name}\'s output "{path}" has shape {shape}, which does not go with the '
                    f'{shapes[weight]} of its weight "{weight}"; give one for each value or each row',
                    "weight",
                )
        return outputs

    checked.__name__ = name
    return checked


def _added(one: _Totals, other: _Totals) -> _Totals:
    totals = dict(one)
    for path, (total, count) in other.items():
        before = totals.get(path, (0.0, 0.0))
        totals[path] = before[0] + total, before[1] + count
    return totals


def _unmasked(values: Array) -> Array:
    """`values` as float64, with 0 for each padded token."""
    return np.asarray(np.ma.filled(values, 0), np.float64)


def _total(values: Array) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):  # Infinities of both signs get a warning that names their record.
        return float(_unmasked(values).sum()), float(np.ma.count(values))


def _weighted_total(values: Array, weights: Array) -> tuple[float, float]:
    """A row's weight goes to each of its values, and a row's one value gets the weights of all its tokens."""
    weights = weights.sum(axis=tuple(range(values.ndim, weights.ndim)))
    weights = np.expand_dims(weights, tuple(range(weights.ndim, values.ndim))) * ~np.ma.getmaskarray(values)
    with np.errstate(invalid="ignore"):
        return float((_unmasked(values) * weights)[weights > 0].sum()), float(weights.sum())
