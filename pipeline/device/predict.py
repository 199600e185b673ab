"""Runs the `predict` stage, on this machine or on the workers of a Dask cluster."""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np

from pipeline.checkpoint.fingerprint.data import InMemory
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
    stage: PredictOptions

    def __init__(self, stage: PredictOptions, context: Context) -> None:
        super().__init__(stage, context)
        self._model = Model(stage, context.seed)
        self._passed = [stage.passthrough] if isinstance(stage.passthrough, str) else stage.passthrough
        self._forward = Forward(
            stage, bind(stage.fn, 2, stage.args), self._model, context, context.batching, self._passed
        )
        self.worker = self._forward.worker = self._model.placement.worker
        context.note("device", str(self.worker))

    def identity(self) -> Mapping[str, Any]:
        weights = {"weights": self._model.fingerprint(), "#all weights": InMemory(self._model.arrays)}
        return weights | self._model.code(self.context.name)

    def check(self, batch: Any) -> str:
        self._passthrough(batch, {})
        return f"outputs {self._forward.check(batch, Key(self.context.name, 0))}"

    def run(self, chunks: Iterator[Chunk], state: Any) -> Generator[Chunk]:
        for chunk, outputs, inputs in self._forward.run(chunks):
            self._forward.non_finite.warn("so far")
            rows = [{**self._passthrough(inputs.tree, outputs), **outputs}] if len(chunk) else []
            yield Chunk(rows, chunk.keys, chunk.marks)

    def _passthrough(self, batch: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
        fields = batch if isinstance(batch, Mapping) else {}
        for name in self._passed:
            if name not in fields:
                hint = did_you_mean(name, map(str, fields))
                message = f'passthrough names "{name}", which the batch lacks; {hint}'
                raise self.stage.refuse(message, "passthrough")
            if name in outputs:
                raise self.stage.refuse(f'"{name}" is both an output and in passthrough', "passthrough")
        return {name: fields[name] for name in self._passed}


class RemotePredictor(Delegated):
    def __init__(self, stage: PredictOptions, context: Context) -> None:
        # The devices and their layout are the workers', and the driver may have none like them.
        anywhere = dataclasses.replace(stage, device=None, mesh=None, sharding=None, state_sharding=None)
        model = Model(anywhere, context.seed)
        arrays = list(map(_on_host, model.arrays))
        self._weights = {"weights": model.fingerprint(), "#all weights": InMemory(arrays)}
        self._weights |= model.code(context.name)
        loaded = dataclasses.replace(
            stage,
            fn=bind(stage.fn, 2, stage.args),
            state=model.structure.build(arrays),
            init=None,
            restore=None,
            args=None,
        )
        setting = _Setting(context.name, context.seed, context.batching)
        function = _OnWorker(loaded, setting)
        workers = UNSET if stage.workers is None else stage.workers
        super().__init__(
            stage, context, _Batches(function, runner="dask", workers=workers, where=stage.where)
        )

    def identity(self) -> Mapping[str, Any]:
        return self._weights


def _on_host(array: Any) -> Any:
    return array if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


class _Batches(ItemStage, kind="predict"):
    keyed = True
    call: Any

    def function(self) -> Callable[..., Any]:
        return self.call  # type: ignore[no-any-return]


@dataclasses.dataclass
class _Setting:
    """As much of a `Context` as a `Predictor` needs."""

    name: str
    seed: int
    batching: Batching | None

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.name}: {message}", PipelineWarning, stacklevel=2)

    def note(self, name: str, value: str) -> None:
        """Only the driver keeps statistics."""

    def working_on(self, key: Callable[[], Key] | None) -> None:
        """Only the driver watches for stalls."""

    def feed(self, stream: Generator[Chunk], items: int) -> _Direct:
        return _Direct(stream)


class _Direct:
    """A feed without a thread, since a call has only one batch to place."""

    def __init__(self, stream: Generator[Chunk]) -> None:
        self._stream, self.close = stream, stream.close

    def get(self, timeout: float | None = None) -> Chunk | None:
        return next(self._stream, None)


class _OnWorker:
    def __init__(self, stage: PredictOptions, setting: _Setting) -> None:
        self._stage = stage
        self._setting = setting
        self._predictor: Predictor | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return _OnWorker, (self._stage, self._setting)

    def __call__(self, batch: Any, keys: Keys) -> Any:
        # One batch at a time, as on one machine: the worker's threads share its devices.
        with self._lock:
            self._predictor = self._predictor or Predictor(self._stage, cast(Context, self._setting))
            chunks = (Chunk([batch], keys, lambda _: {}) for _ in range(1))
            [output] = self._predictor.run(chunks, None)
        return output.rows()[0]
