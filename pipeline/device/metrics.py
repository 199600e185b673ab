"""`PendingMetrics`: the metrics of training steps, which are fetched late and together, and then logged."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pipeline.data import trees
from pipeline.data.chunk import Chunk, Position
from pipeline.data.keys import Keys, join_keys
from pipeline.definition.context import Context
from pipeline.device.failures import call_model

FETCH_SECONDS = 0.1
_FETCH_STEPS = 256


class TakenStep(NamedTuple):
    """A step's metrics, with the keys of its batch and the positions around it."""

    number: int
    metrics: Any
    keys: Keys
    before: Callable[[], Position]
    after: Callable[[], Position]


class PendingMetrics:
    """Holds the steps whose metrics are still on the devices. It is true if there are any."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._steps: list[TakenStep] = []
        self._fetched_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, step: TakenStep) -> None:
        self._steps.append(step)

    @property
    def due(self) -> bool:
        """Whether it is time to fetch, by this host's clock."""
        return len(self._steps) >= _FETCH_STEPS or time.monotonic() > self._fetched_at + FETCH_SECONDS

    def fetch(self, leave: int) -> tuple[list[TakenStep], list[tuple[int, str, Any]]]:
        """Fetch and log the metrics of all steps but the last `leave`.

        Returns those steps, and each of their metrics as a step's number, a name and a value.
        """
        if (count := len(self._steps) - leave) <= 0:
            return [], []
        steps, self._steps = self._steps[:count], self._steps[count:]
        pairs = zip(steps, fetched([step.metrics for step in steps]), strict=True)
        steps = [step._replace(metrics=metrics) for step, metrics in pairs]
        values = [(step.number, *metric) for step in steps for metric in trees.leaves(step.metrics)]
        for number, path, value in values:
            self._context.record(tag_of(path), value, number)
        self._fetched_at = time.monotonic()
        return steps, values


def fetched(metrics: list[Any]) -> list[Any]:
    """Wait for the metrics of some steps, and return them as Python numbers and NumPy arrays."""
    return [trees.map_leaves(_plain, each) for each in call_model(lambda: jax.device_get(metrics), None)]


def _plain(value: Any) -> Any:
    return value.item() if value.ndim == 0 else value


def tag_of(path: str) -> str:
    """The tag that a step's metric is logged under."""
    return f"train/{path.replace('.', '/')}"


def as_chunk(steps: Sequence[TakenStep]) -> Chunk:
    places = [steps[0].before, *(step.after for step in steps)]
    return Chunk(
        [step.metrics for step in steps], join_keys([step.keys for step in steps]), lambda i: places[i]()
    )
