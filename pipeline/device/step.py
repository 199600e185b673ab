"""`TrainStep`: the user's training step, jitted, with checks of what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.data import trees
from pipeline.definition.functions import bind, function_name
from pipeline.device.failures import describe_value
from pipeline.device.options import TrainOptions
from pipeline.device.placement import put
from pipeline.device.state import Model, seeded_key
from pipeline.errors import DefinitionError

_REAL = (jnp.floating, jnp.integer, jnp.bool_)


class TrainStep:
    """`jitted(arrays, batch, number)` takes one step, and returns `(arrays, metrics, number + 1)`.

    Steps are numbered from 1, and `arrays` are donated. The step's key is made on the device from the seed
    and the number, so a checkpoint needs no random state.
    """

    def __init__(self, stage: TrainOptions, model: Model, seed: int) -> None:
        self._stage = stage
        self._model = model
        self._seed = seed
        self.function = bind(stage.step, 3, stage.args)
        self.compiler_options = {"xla_gpu_deterministic_ops": True} if stage.deterministic else None
        self.jitted = self.jit()

    def jit(self, wrap: Callable[[Any], Any] | None = None) -> Any:
        """Jit the step. `wrap` turns `traced` into a function with one more output, which all hosts get."""
        # Fixing the state's placement keeps the compiler from choosing another, and then compiling again.
        replicated = self._model.placement.replicated
        metrics = replicated if self._model.placement.spans_hosts else None
        return jax.jit(
            wrap(self.traced) if wrap else self.traced,
            donate_argnums=0,
            out_shardings=(self._model.shardings, metrics, replicated, *[replicated] * bool(wrap)),
            compiler_options=self.compiler_options,
        )

    @property
    def jit_disabled(self) -> bool:
        """Whether jit is turned off in this thread."""
        return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]

    def key(self, number: Any) -> jax.Array:
        return jax.random.fold_in(seeded_key(self._seed, "step"), number)

    def number(self, number: int) -> jax.Array:
        """A step's number on the devices, as `jitted` takes it."""
        return put(np.uint32(number), self._model.placement.replicated)

    def traced(self, arrays: list[Any], batch: Any, number: Any) -> tuple[list[Any], dict[str, Any], Any]:
        """Call the user's step and check what it returns. This is the function that `jitted` compiles."""
        result = self.function(self._model.structure.build(arrays), batch, self.key(number))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._bad_result(f"it returned {describe_value(result)}")
        return self._arrays(result[0], arrays), self._metrics(result[1]), number + 1

    def _arrays(self, state: Any, before: list[Any]) -> list[Any]:
        layout = self._model.structure
        try:
            after = layout.arrays(state)
        except ValueError as difference:
            raise self._bad_result(f"the state that it returned {difference}") from None
        for path, old, new in zip(layout.paths, before, after, strict=True):
            if jnp.shape(new) != old.shape:
                raise self._bad_result(
                    f'the state\'s "{path}" went in with shape {old.shape} and came out {jnp.shape(new)}'
                )
        # A weakly typed leaf would make the next call compile again.
        return [
            jnp.asarray(new, jnp.result_type(new) if jax.typeof(new).weak_type else None) for new in after
        ]

    def _metrics(self, metrics: Any) -> dict[str, Any]:
        if not isinstance(metrics, Mapping):
            raise self._bad_result(
                f'its metrics are {describe_value(metrics)}, not a dict such as {{"loss": loss}}'
            )
        for path, leaf in trees.leaves(metrics):
            number = isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array)
            if not number or not any(jnp.issubdtype(jnp.result_type(leaf), kind) for kind in _REAL):
                raise self._bad_result(f'its metric "{path}" is {describe_value(leaf)}, not real numbers')
        return dict(trees.map_leaves(jnp.asarray, metrics))  # Without jit, nothing else makes them arrays.

    def _bad_result(self, what: str) -> DefinitionError:
        name = function_name(self.function)
        return self._stage.refuse(
            f"{name} must return (state, metrics), with the state as it came, but {what}", "step"
        )
