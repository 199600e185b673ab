"""`Hyperparameters`: carries an accepted change into a state that holds the changed value itself."""

from __future__ import annotations

import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.device.options import TrainOptions
from pipeline.device.state import Model

logger = logging.getLogger("pipeline")


class Hyperparameters:
    """Keeps the first values of a state's floating-point scalars, as `init` or `state` gives them.

    One that training never changes is a hyperparameter, such as the learning rate under
    `optax.inject_hyperparams`. A checkpoint holds its old value, which would silently outlive a change.

    Make it before the model is filled.
    """

    def __init__(self, stage: TrainOptions, model: Model) -> None:
        self._model = model
        self._option = "state" if stage.init is None else "init"
        self._restores = stage.restore is not None
        self._initial = initial = model.initial
        assert initial is not None
        scalars = {i: leaf for i, leaf in enumerate(initial.leaves) if _is_float_scalar(leaf)}
        self._computed = sorted(scalars.keys() & initial.computed)
        self._given = {
            i: _number(leaf) for i, leaf in scalars.items() if not isinstance(leaf, jax.ShapeDtypeStruct)
        }
        self.noted: dict[str, dict[str, float]] | None = None
        """What a checkpoint keeps: under the option that gave them, the first values by their paths."""

    def resume(self, noted: dict[str, dict[str, float]] | None) -> None:
        self.noted = noted or {}

    def start(self, changed: bool) -> None:
        """Call it once the model is filled. `changed` says that the run goes on with an accepted change."""
        if not self.noted or changed:
            before = (self.noted or {}).get(self._option, {})
            paths, values = self._model.structure.paths, self._first_values()
            for number, value in values.items():
                if (old := before.get(paths[number], value)) != value and not math.isnan(value):
                    self._change(number, old, value)
            self.noted = {self._option: {paths[number]: value for number, value in values.items()}}
        self._initial = None

    def _first_values(self) -> dict[int, float]:
        model, numbers = self._model, self._computed
        assert self._initial is not None
        if self.noted is None and not self._restores:
            arrays = [model.arrays[i] for i in numbers]
        else:
            arrays = self._initial.compute({i: model.shardings[i] for i in numbers}) if numbers else []
        return self._given | dict(zip(numbers, map(_number, arrays), strict=True))

    def _change(self, number: int, old: float, new: float) -> None:
        model = self._model
        what, current = f'the state\'s "{model.structure.paths[number]}"', model.arrays[number]
        if _number(current) == old:
            model.arrays[number] = model.placed(number, np.asarray(new, current.dtype))
            logger.warning("%s was %g and is now %g, as %s gives it", what, old, new, self._option)
        else:
            message = "%s gives %s as %g instead of %g, but it keeps the %g that training has made of it"
            logger.warning(message, self._option, what, new, old, _number(current))


def _is_float_scalar(leaf: Any) -> bool:
    dtype = getattr(leaf, "dtype", type(leaf))
    return np.shape(leaf) == () and bool(jnp.issubdtype(dtype, jnp.floating))


def _number(leaf: Any) -> float:
    """The value that `leaf` has on a device."""
    return float(np.asarray(leaf, jnp.result_type(leaf)))
