"""Runs the `predict` stage, on this machine or on the workers of a Dask cluster."""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pipeline.checkpoint.contents import InMemory
from pipeline.data.batches import Batching
from pipeline.data.chunk import Chunk
from pipeline.data.keys import Key, Keys
from pipeline.definition.context import Context
from pipeline.definition.functions import bind
from pipeline.definition.item_stage import UNSET, Delegated, ItemStage
from pipeline.definition.nodes import Operator
from pipeline.device.forward import Forward
from pipeline.device.options import PredictOptions
from pipeline.device.state import Model
from pipeline.errors import PipelineWarning, did_you_mean


class Predictor(Operator):
    """Runs `predict` on this machine's devices."""

    stage: PredictOptions

    def __init__(self, stage: PredictOptions, context: Context) -> None:
        super().__init__(stage, context)
        self._model = Model(stage, context.seed)
        self._forward = _forward(stage, self._model, context.batching, context.warn)
        self.worker = self._model.placement.worker
        context.note("device", str(self.worker))

    def identity(self) -> Mapping[str, Any]:
        return _identity(self._model, self._model.arrays, self.context.name)

    def check(self, batch: Any) -> str:
        _with_passthrough(self.stage, {}, batch)
        return f"outputs {self._forward.check(batch, Key(self.context.name, 0))}"

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        for chunk, outputs, inputs in self._forward.run(chunks, self.context):
            self._forward.non_finite.warn("so far")
            rows = [_with_passthrough(self.stage, outputs, inputs.tree)] if len(chunk) else []
            yield Chunk(rows, chunk.keys, chunk.marks)


class RemotePredictor(Delegated):
    """Runs `predict` on a Dask cluster. The driver loads the weights, and each worker places them once."""

    def __init__(self, stage: PredictOptions, context: Context) -> None:
        # The devices and their layout are the workers', and the driver may have none like them.
        anywhere = dataclasses.replace(stage, device=None, mesh=None, sharding=None, state_sharding=None)
        model = Model(anywhere, context.seed)
        arrays = list(map(_on_host, model.arrays))
        self._identity = _identity(model, arrays, context.name)
        loaded = dataclasses.replace(
            stage,
            fn=bind(stage.fn, 2, stage.args),
            state=model.structure.build(arrays),
            init=None,
            restore=None,
            args=None,
        )
        function = _WorkerPredictor(loaded, context.name, context.batching)
        workers = UNSET if stage.workers is None else stage.workers
        super().__init__(
            stage, context, _RemoteStage(function, runner="dask", workers=workers, where=stage.where)
        )

    def identity(self) -> Mapping[str, Any]:
        return self._identity


class _RemoteStage(ItemStage, kind="predict"):
    """The stage that the engine runs in place of `predict`: it sends each batch to a worker."""

    keyed = True
    call: Any

    def function(self) -> Callable[..., Any]:
        return self.call  # type: ignore[no-any-return]


class _WorkerPredictor:
    """The function that a worker calls for each batch. The first call puts the model on its devices."""

    def __init__(self, stage: PredictOptions, name: str, batching: Batching | None) -> None:
        self._stage = stage
        self._name = name
        self._batching = batching
        self._forward: Forward | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return _WorkerPredictor, (self._stage, self._name, self._batching)

    def __call__(self, batch: Any, keys: Keys) -> Any:
        # One batch at a time, as on one machine: the worker's threads share its devices.
        with self._lock:
            if self._forward is None:
                model = Model(self._stage, seed=0)  # Only `init` uses the seed, and the driver has run it.
                self._forward = _forward(self._stage, model, self._batching, self._warn)
            outputs, inputs = self._forward.apply(batch, keys[0])
            self._forward.non_finite.warn("so far")
        return _with_passthrough(self._stage, outputs, inputs.tree)

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._name}: {message}", PipelineWarning, stacklevel=2)


def _forward(
    stage: PredictOptions, model: Model, batching: Batching | None, warn: Callable[[str], None]
) -> Forward:
    function = bind(stage.fn, 2, stage.args)
    return Forward(stage, function, model, batching, warn, passed_through=_passthrough(stage))


def _identity(model: Model, arrays: list[Any], name: str) -> dict[str, Any]:
    return {"weights": model.fingerprint(), "#all weights": InMemory(arrays), **model.code(name)}


def _on_host(array: Any) -> Any:
    return array if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


def _passthrough(stage: PredictOptions) -> Sequence[str]:
    return [stage.passthrough] if isinstance(stage.passthrough, str) else stage.passthrough


def _with_passthrough(stage: PredictOptions, outputs: Mapping[str, Any], batch: Any) -> dict[str, Any]:
    """The batch that the stage yields: the `passthrough` fields of `batch`, and then `outputs`."""
    fields = batch if isinstance(batch, Mapping) else {}
    for name in _passthrough(stage):
        if name not in fields:
            hint = did_you_mean(name, map(str, fields))
            raise stage.refuse(f'passthrough names "{name}", which the batch lacks; {hint}', "passthrough")
        if name in outputs:
            raise stage.refuse(f'"{name}" is both an output and in passthrough', "passthrough")
    return {**{name: fields[name] for name in _passthrough(stage)}, **outputs}
