"""`predict` at work."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from typing import Any

from pipeline.checkpoint.fingerprint.data import InMemory
from pipeline.data.chunk import Chunk
from pipeline.data.keys import Key
from pipeline.definition.context import Context
from pipeline.definition.functions import bind
from pipeline.definition.nodes import Operator
from pipeline.device.forward import Forward
from pipeline.device.stages import Predict
from pipeline.device.state import Model
from pipeline.errors import did_you_mean


class Predictor(Operator):
    stage: Predict

    def __init__(self, stage: Predict, context: Context) -> None:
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
