"""The declarations of `to_device`, `train` and `predict`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pipeline.data.batches import Batching
from pipeline.definition.context import Context
from pipeline.definition.declaration import Declaration, Section
from pipeline.definition.functions import check_calls, function_name, is_async, keywords
from pipeline.definition.nodes import Operator, Stage
from pipeline.definition.options import Args, Count, Function, OnePath, Role, Size
from pipeline.registry import register

_Layout = Annotated[str | Any, Role.OBJECT, Role.TUNING]
_Call = tuple[str, Function, Sequence[str]]


class Placed(Declaration):
    """Where arrays go.

    `device` is the platform, by default the best there is. `mesh` names the axes of its devices and their
    sizes, one of which may be -1. `sharding` splits each batch over the mesh, by default by rows.
    """

    _: KW_ONLY
    device: Annotated[Literal["cuda", "tpu", "cpu"] | None, Role.TUNING] = None
    mesh: _Layout = None
    sharding: _Layout = None


class Modelled(Placed):
    """A model's state is `init(key)` or `state`. With `restore`, it takes the values of that run folder."""

    _: KW_ONLY
    init: Annotated[Function | None, Role.TUNING] = None
    state: Annotated[Any, Role.OBJECT, Role.TUNING] = None
    restore: OnePath | None = None
    state_sharding: _Layout = None
    args: Args = None

    def check_functions(self, *calls: _Call) -> None:
        self.require_local("restore", "a run folder")
        if self.init is not None and self.state is not None:
            raise self.refuse("takes init or state, not both", "state")
        every = [*calls, *([("init", self.init, ["key"])] if self.init else [])]
        for option, function, given in every:
            if is_async(function):
                raise self.refuse(f"{option} must be a plain function, since JAX traces it", option)
            by_name = keywords(function, len(given))
            for name in keywords(function, 0):
                if name in (self.args or ()) and name not in by_name:
                    call = f"{function_name(function)}({', '.join(given)})"
                    raise self.refuse(
                        f'args has "{name}", but {function_name(function)} has it in a place that pipectl '
                        f"fills: the call is {call}, so declare {name} after {given[-1]}",
                        option,
                    )
        check_calls(self, every, self.args)


@register
class ToDevice(Stage, Placed, kind="to_device"):
    """Turn batches into `jax.Array`s, a few ahead of their use. Text fields stay on the host."""

    def prepare(self, context: Context) -> Operator:
        from pipeline.device.transfer import Transfer

        return Transfer(self, context)

    def length(self, upstream: int) -> int:
        return upstream


class Evaluate(Section, kind="evaluate"):
    """Average `fn(state, batch) -> {name: a value per example}` over `source`, `every` steps and at the end.

    `stages` make its batches. In Python, `source` may be a whole `Pipeline`.
    """

    fn: Function
    source: Annotated[Any, Role.SOURCE]
    _: KW_ONLY
    stages: Sequence[Stage] = ()
    every: Size | None = None


@register
class Train(Stage, Modelled, kind="train"):
    """Jit `step(state, batch, key) -> (state, metrics)`, run it on each batch, and yield each step's metrics.

    The state is any pytree, and is donated. `steps` is the total across resumes. A state that turns
    non-finite fails the run, unless `check_finite` is false. With `deterministic`, a GPU uses only kernels
    that give the same bits in every run, which is slower.
    """

    step: Function
    _: KW_ONLY
    steps: Annotated[Count | None, Role.LIMIT] = None
    evaluate: Annotated[Evaluate | None, Role.TUNING] = None
    check_finite: Annotated[bool, Role.TUNING] = True
    deterministic: Annotated[bool, Role.TUNING] = False

    def validate(self) -> None:
        if self.init is None and self.state is None and self.restore is None:
            raise self.refuse("needs a state to start from: give init, state or restore")
        calls: list[_Call] = [("step", self.step, ["state", "batch", "key"])]
        if self.evaluate is not None:
            calls.append(("evaluate", self.evaluate.fn, ["state", "batch"]))
        self.check_functions(*calls)

    def prepare(self, context: Context) -> Operator:
        from pipeline.device.train import Trainer

        return Trainer(self, context)

    def batching(self, upstream: Batching | None) -> None:
        return None

    def length(self, upstream: int) -> int:
        return upstream if self.steps is None else min(upstream, self.steps)

    def bound(self) -> int | None:
        return self.steps


@register
class Predict(Stage, Modelled, kind="predict"):
    """Jit `fn(state, batch) -> dict`, and yield its outputs with the input fields named in `passthrough`.

    A short batch is padded for the call, and all padding is dropped after it. With `runner="dask"`, the
    batches are shared among a cluster's workers, `workers` at a time if that is given.
    """

    fn: Function
    _: KW_ONLY
    passthrough: str | Sequence[str] = ()
    runner: Annotated[Literal["thread", "dask"], Role.TUNING] = "thread"
    workers: Annotated[Size | Literal["auto"] | None, Role.TUNING] = None

    def validate(self) -> None:
        if self.workers is not None and self.runner != "dask":
            raise self.refuse('workers counts the workers of a cluster, so it needs runner "dask"', "workers")
        self.check_functions(("fn", self.fn, ["state", "batch"]))

    def prepare(self, context: Context) -> Operator:
        from pipeline.device.predict import Predictor
        from pipeline.device.remote_predict import RemotePredictor

        return (RemotePredictor if self.runner == "dask" else Predictor)(self, context)

    def batching(self, upstream: Batching | None) -> Batching:
        return (upstream or Batching())._replace(mask_field=None)

    def length(self, upstream: int) -> int:
        return upstream
