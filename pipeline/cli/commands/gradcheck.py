"""Compare a loss's gradient with central differences, on the pipeline's first batch and its starting state.

The loss is the step's metric "loss", as a function of the state. A wrong gradient gives exit status 1.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fnmatch
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from pipeline.builder import Pipeline
from pipeline.cli.arguments import add_pipeline, load_pipeline, positive
from pipeline.cli.failures import FAILED, UsageError
from pipeline.cli.messages import say, show
from pipeline.cli.signals import Signals
from pipeline.cli.trial import first_items, harmless
from pipeline.config.imports import import_object
from pipeline.config.tree import Origin
from pipeline.data import trees
from pipeline.data.keys import Key
from pipeline.definition.functions import bind
from pipeline.device.failures import call_model
from pipeline.device.stages import Train
from pipeline.device.state import Model
from pipeline.device.step import TrainStep
from pipeline.device.transfer import Placer
from pipeline.errors import did_you_mean
from pipeline.tracing import gradcheck

Loss = Callable[[Any, Any, Any], Any]


def configure(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    add = parser.add_argument
    add(
        "--metric",
        default="loss",
        metavar="NAME",
        help="the step's metric that holds the loss (default: loss)",
    )
    add("--loss", metavar="MODULE:NAME", help="check this function instead: loss(state, batch[, key])")
    add("--leaves", metavar="PATTERN", action="append", help='check only these leaves, such as "params.*"')
    add("--tolerance", type=float, help="the largest relative error allowed (default: 1e-4 in 64 bits)")
    add(
        "--directions",
        type=positive,
        default=4,
        metavar="N",
        help="random directions to try per leaf (default: 4)",
    )


def execute(arguments: argparse.Namespace) -> int:
    with keeping_rules() as seen, contextlib.ExitStack() as contexts:
        pipe = harmless(load_pipeline(arguments))
        train = next((stage for stage in pipe.stages if isinstance(stage, Train)), None)
        if train is None:
            raise UsageError(f"{arguments.file} has no train stage, so there is no gradient to check")
        batch = _first_batch(pipe, train, arguments.signals)
        model = call_model(lambda: Model(train, pipe.seed), None)
        contexts.enter_context(model.placement.context())
        step = TrainStep(train, model, pipe.seed)
        loss = _named_loss(arguments, train) if arguments.loss else _metric(step, arguments.metric)
        arrays = dict(zip(model.structure.paths, model.arrays, strict=True))

        def of_leaves(moved: dict[str, Any], fixed: dict[str, Any], batch: Any, key: Any) -> Any:
            return loss(model.structure.build([(fixed | moved)[path] for path in arrays]), batch, key)

        moved = _chosen(arrays, arguments.leaves or ["*"])
        fixed = {path: array for path, array in arrays.items() if path not in moved}
        placed = Placer(model.placement).place(batch, Key(pipe.names()[0], 0)).arrays
        if not arguments.loss:
            # Refuses a step of the wrong form in the words that a run would use.
            call_model(lambda: jax.eval_shape(step.traced, model.arrays, placed, step.number(1)), None)
        options = {"tolerance": arguments.tolerance, "directions": arguments.directions}
        check = call_model(lambda: gradcheck(of_leaves, moved, fixed, placed, step.key(1), **options), None)
    used = tuple(leaf for leaf in check.leaves if leaf.analytic or leaf.numeric or leaf.error)
    if not used:
        raise UsageError("the loss does not change with any leaf of the state, so nothing was checked")
    show(str(dataclasses.replace(check, leaves=used)))
    if len(used) < len(check.leaves):
        say(f"the loss does not change with {len(check.leaves) - len(used)} more of the state's leaves")
    if not arguments.loss and not seen:
        say(
            "warning: the step called neither jax.grad nor jax.value_and_grad, so its custom VJP rules may"
            " have gone unchecked; --loss checks them"
        )
    return 0 if check else FAILED


def _first_batch(pipe: Pipeline, train: Train, signals: Signals) -> Any:
    before = dataclasses.replace(pipe, stages=pipe.stages[: pipe.stages.index(train)], tracing=None)
    with contextlib.closing(first_items(before, 1, signals)) as batches:
        for batch in batches:
            return batch
    raise UsageError("no batch reaches the train stage")


def _chosen(arrays: dict[str, Any], patterns: list[str]) -> dict[str, Any]:
    for pattern in patterns:
        if not fnmatch.filter(arrays, pattern):
            raise UsageError(f'no leaf of the state matches "{pattern}"; {did_you_mean(pattern, arrays)}')
    return {path: arrays[path] for pattern in patterns for path in fnmatch.filter(arrays, pattern)}


def _metric(step: TrainStep, name: str) -> Loss:
    def loss(state: Any, batch: Any, key: Any) -> Any:
        metrics = dict(trees.leaves(step.function(state, batch, key)[1]))
        if name not in metrics:
            raise UsageError(
                f'the step has no metric "{name}" ({did_you_mean(name, metrics).rstrip("?")});'
                " give --metric or --loss"
            )
        return jax.numpy.mean(metrics[name])

    return loss


def _named_loss(arguments: argparse.Namespace, train: Train) -> Loss:
    folder = os.path.dirname(os.path.abspath(arguments.file))
    function = import_object(arguments.loss, folder, Origin("--loss", folder))
    if not callable(function):
        raise UsageError(f"--loss must name a function, not a {type(function).__name__}")
    third = list(inspect.signature(function).parameters.values())[2:3]
    count = 2 + any(each.default is each.empty and each.name not in (train.args or {}) for each in third)
    bound = bind(function, count, train.args)
    return lambda *given: bound(*given[:count])


@contextlib.contextmanager
def keeping_rules() -> Iterator[list[str]]:
    """Keep a step's loss differentiable by the same custom VJP rules as the step's own gradient.

    The value that `jax.value_and_grad` returns comes from the rules' forward halves, so differentiating it
    again would skip their backward halves, which are what the check is for. Within the block, that value
    comes from a plain call instead. The list gains an entry whenever the user's code takes a gradient.
    """
    seen: list[str] = []

    def replacing(name: str) -> Callable[..., Any]:
        original = getattr(jax, name)

        def transform(fun: Any, argnums: Any = 0, has_aux: bool = False, *more: Any, **options: Any) -> Any:
            if str(getattr(fun, "__module__", "")).startswith("pipeline.tracing."):
                return original(fun, argnums, has_aux, *more, **options)

            def call(*args: Any, **kwargs: Any) -> Any:
                seen.append(name)
                single = not isinstance(argnums, Sequence)
                places = [place % len(args) for place in ([argnums] if single else argnums)]

                # Jitted so that it is traced once: Flax's transforms hand in functions that run only once.
                @jax.jit
                def plain(moved: Any) -> Any:
                    given = dict(zip(places, [moved] if single else moved, strict=True))
                    return fun(*(given.get(place, arg) for place, arg in enumerate(args)), **kwargs)

                moved = args[argnums] if single else tuple(args[place] for place in places)
                value, result = plain(moved), original(plain, 0, has_aux, *more, **options)(moved)
                if name == "value_and_grad":
                    return value, result[1]
                return (result[0], value[1]) if has_aux else result

            return call

        return transform

    with contextlib.ExitStack() as restore:
        for name in ("grad", "value_and_grad"):
            restore.callback(setattr, jax, name, getattr(jax, name))
            setattr(jax, name, replacing(name))
        yield seen
