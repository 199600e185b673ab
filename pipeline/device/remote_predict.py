"""`predict` on a cluster: the driver finds the weights, and each worker puts them on its devices once."""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections.abc import Callable, Generator, Mapping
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
from pipeline.device.predict import Predictor
from pipeline.device.stages import Predict
from pipeline.device.state import Model
from pipeline.errors import PipelineWarning


class RemotePredictor(Delegated):
    def __init__(self, stage: Predict, context: Context) -> None:
        # The devices and their layout are the workers', and the driver may have none like them.
        anywhere = dataclasses.replace(stage, device=None, mesh=None, sharding=None, state_sharding=None)
        model = Model(anywhere, context.seed)
        arrays = list(map(_on_host, model.arrays))
        self._weights = {"weights": model.fingerprint(), "#all weights": InMemory(arrays)}
        self._weights |= model.code(context.name)
        loaded = dataclasses.replace(
            stage,
            fn=bind(stage.fn, 2, stage.args),
            state=model.layout.build(arrays),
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
    def __init__(self, stage: Predict, setting: _Setting) -> None:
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
