"""Defines and checks the options of the device stages and of `serve`, without importing JAX.

The `stages` module connects each class of options to the code that runs the stage.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pipeline.definition.declaration import Declaration, Section
from pipeline.definition.functions import check_calls, function_name, is_async, keywords
from pipeline.definition.nodes import Stage
from pipeline.definition.options import Args, Count, Function, MaxErrors, OnePath, Role, Size
from pipeline.device.steering.step_ranges import StepRanges

_Layout = Annotated[str | Any, Role.OBJECT, Role.TUNING]
_Call = tuple[str, Function, Sequence[str]]


class PlacementOptions(Declaration):
    """The options that say which devices hold the arrays.

    Args:
        device: The platform: "cuda", "tpu" or "cpu". By default, the best that there is.
        mesh: The axes of the devices and their sizes, such as `{"data": -1, "model": 2}`, where -1 takes
            the devices that are left; or a `jax.sharding.Mesh`. By default, JAX's current mesh, or the
            one that the state is split over, or else all devices on one axis, "data".
        sharding: How each batch is split over the mesh: an axis name, a list with an entry for each
            dimension, a `PartitionSpec`, a `Sharding`, or a mapping from patterns of field names to any
            of these. By default, batches are split by rows.
    """

    _: KW_ONLY
    device: Annotated[Literal["cuda", "tpu", "cpu"] | None, Role.TUNING] = None
    mesh: _Layout = None
    sharding: _Layout = None


class Restore(Section, kind="restore"):
    """Fill a part of the state from saved weights. The rest comes from `init` or `state`.

    Args:
        path: A training run's folder or one checkpoint in it; or a safetensors file, Hugging Face's index of
            such files, or a folder that holds either.
        only: The arrays to fill, as one or more patterns of their dotted paths in the state, such as
            "params.*". By default, all.
        into: The part of the state that the saved weights are, such as "params" if the file's "wte.weight" is
            the state's "params.wte.weight".

    Example:
        Pipeline(range(8)).batch(4).train(
            lambda state, batch, key: (state, {}),
            init=lambda key: {"params": {"w": 0.0}, "seen": 0},
            restore={"path": "runs/base", "only": "params.*"},
        )
    """

    path: OnePath
    _: KW_ONLY
    only: str | Sequence[str] | None = None
    into: str | None = None

    @classmethod
    def of(cls, restore: Any) -> Restore:
        """The `Restore` that a path or a mapping stands for."""
        if isinstance(restore, Mapping):
            return cls.from_mapping(restore)
        return restore if isinstance(restore, cls) else cls(restore)

    def validate(self) -> None:
        self.require_location("path", "a run folder")
        if self.only is not None and not self.only:
            raise self.refuse("only must have at least one pattern", "only")

    @property
    def patterns(self) -> Sequence[str]:
        return [self.only] if isinstance(self.only, str) else self.only or ()

    @property
    def is_partial(self) -> bool:
        return bool(self.only or self.into)


class ModelOptions(PlacementOptions):
    """The options that say where a model's state comes from. A state is any pytree.

    Args:
        init: A function `init(key) -> state`. Its key is made from the seed. It is jitted, so that each
            device makes only its part, and a resume makes none of its arrays.
        state: The state itself, in place of `init`. It is copied, so yours stays valid.
        restore: A training run's folder, one checkpoint in it, or a safetensors file, whose values fill the
            state. Alone, it rebuilds dicts, lists and tuples; give `init` too if the state holds other
            classes. A mapping with `path`, and `only` or `into`, fills a part of the state.
        state_sharding: How the state is split over the mesh: "fsdp" to split each array along an axis that
            divides, or any form that `sharding` takes. By default, an array that is already split, or that
            Flax has annotated, keeps its layout, and every device holds a whole copy of the others.
        args: Keyword arguments for the model's functions. Each gets those that it declares.
    """

    _: KW_ONLY
    init: Annotated[Function | None, Role.TUNING] = None
    state: Annotated[Any, Role.OBJECT, Role.TUNING] = None
    restore: OnePath | Restore | None = None
    state_sharding: _Layout = None
    args: Args = None

    def check_functions(self, *calls: _Call) -> None:
        """Refuse model functions that cannot be called as pipectl will call them.

        Each of `calls` is an option's name, its function, and the names of the positional arguments.
        """
        if not isinstance(self.restore, Restore):
            self.require_location("restore", "a run folder")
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


class DeviceStage(Stage, PlacementOptions):
    """A stage that puts its batches on devices."""


class Evaluate(Section, kind="evaluate"):
    """Average a function's outputs over held-out data during training, and log them as `eval/NAME`.

    Padded rows and tokens are left out of the averages. An evaluation always runs after the last step. For
    several sets of data, give `train` a mapping from names to such mappings. They log `eval/SET/NAME`.

    Args:
        fn: A function `fn(state, batch) -> dict`, each of whose outputs has one value for each row.
        source: The held-out data, which must end. In Python it may be a whole `Pipeline`.
        stages: The stages that turn `source` into batches.
        every: Also evaluate after every this many steps.
        weight: The output of `fn` that weights the averages of the others, such as each row's number of
            tokens. It has a value for each row, or for each token.

    Example:
        data = {"x": np.arange(100.0)}
        held_out = Pipeline(data).split(0.8, 1).batch(10)
        Pipeline(data).split(0, 0.8).batch(10, last="drop").train(
            lambda mean, batch, key: (0.9 * mean + 0.1 * batch["x"].mean(), {}),
            state=0.0,
            evaluate={"fn": lambda mean, batch: {"error": abs(batch["x"] - mean)}, "source": held_out},
        )
    """

    fn: Function
    source: Annotated[Any, Role.SOURCE]
    _: KW_ONLY
    stages: Sequence[Stage] = ()
    every: Size | None = None
    weight: str | None = None

    @classmethod
    def names_several(cls, holds_mapping: Mapping[str, bool]) -> bool:
        return all(holds_mapping.values()) and not holds_mapping.keys() <= cls.options().keys()


class TrainOptions(DeviceStage, ModelOptions):
    """The options of `train`.

    Args:
        step: A function `step(state, batch, key) -> (state, metrics)`. Its key is made from the seed and
            the step's number. `metrics` is a dict, whose entries are logged as `train/NAME`.
        steps: The number of steps to take, counted across resumes. By default, until the data ends. A resume
            may also lower it, as far as the step that the run is at.
        evaluate: A mapping with `fn`, `source`, `stages`, `every` and `weight`, to evaluate on held-out
            data; or several such mappings by name.
        check_finite: Whether a state that gets a NaN or an infinity fails the run with `NumericsError`.
        on_non_finite: What such a state does: "stop" fails the run, and "skip" undoes the step and goes on.
        max_skipped: With "skip", how many steps may be undone in the whole run. One more fails it.
        skip_batches: The batches to read but not train on, as numbers and as ranges such as "2000-2100".
            Batch N is that of step N, counted from 1, and a skipped batch uses up its number.
        callbacks: Functions `fn(event)` to call after each step, with a `StepEvent`.
        deterministic: Whether a GPU uses only kernels that give the same bits in every run. It is slower.
    """

    step: Function
    _: KW_ONLY
    steps: Annotated[Count | None, Role.LIMIT] = None
    evaluate: Annotated[Evaluate | Mapping[str, Evaluate] | None, Role.TUNING] = None
    check_finite: Annotated[bool, Role.TUNING] = True
    on_non_finite: Annotated[Literal["stop", "skip"], Role.TUNING] = "stop"
    max_skipped: MaxErrors = 10
    skip_batches: Annotated[Sequence[int | str], Role.CHANGEABLE] = ()
    callbacks: Annotated[Sequence[Function], Role.TUNING] = ()
    deterministic: Annotated[bool, Role.TUNING] = False

    def validate(self) -> None:
        if self.init is None and self.state is None and self.restore is None:
            raise self.refuse("needs a state to start from: give init, state or restore")
        calls: list[_Call] = [("step", self.step, ["state", "batch", "key"])]
        calls += [("evaluate", each.fn, ["state", "batch"]) for each in self.evaluations.values()]
        self.check_functions(*calls)
        for name in self.evaluate if isinstance(self.evaluate, Mapping) else ():
            if not re.fullmatch(r"[\w.-]+", name):
                raise self.refuse(
                    f'evaluate has a set "{name}", but names take only letters, digits, "_", "-" and "."',
                    "evaluate",
                )
        if self.on_non_finite == "skip" and not self.check_finite:
            raise self.refuse('on_non_finite "skip" needs check_finite', "on_non_finite")
        try:
            StepRanges.parse(self.skip_batches)
        except ValueError as error:
            raise self.refuse(f"skip_batches {error}", "skip_batches") from None
        for callback in self.callbacks:
            if is_async(callback) or isinstance(callback, type) or inspect.isgeneratorfunction(callback):
                raise self.refuse(
                    f"the callback {function_name(callback)} must be a plain function, or an instance of a "
                    "class with __call__",
                    "callbacks",
                )
        check_calls(self, [("callbacks", callback, ["event"]) for callback in self.callbacks], None)

    @property
    def evaluations(self) -> dict[str, Evaluate]:
        """The sets of `evaluate`, each by the tag that its metrics' names start with."""
        if isinstance(self.evaluate, Mapping):
            return {f"eval/{name}": each for name, each in self.evaluate.items()}
        return {} if self.evaluate is None else {"eval": self.evaluate}


class PredictOptions(DeviceStage, ModelOptions):
    """The options of `predict`.

    Args:
        fn: A function `fn(state, batch) -> dict`, each of whose outputs has one value for each row.
        passthrough: The input fields to yield beside the outputs, such as an id.
        runner: "thread" for this machine's devices, or "dask" to share the batches among a cluster's workers.
        workers: With `runner="dask"`, how many batches are worked on at a time.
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
