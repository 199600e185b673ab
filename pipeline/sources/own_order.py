"""Data sets and loaders that choose their own order, as those of Hugging Face and PyTorch can."""

from __future__ import annotations

from typing import Any

from pipeline.data.copies import derives
from pipeline.definition.context import Context


def _parts(data: Any) -> list[Any]:
    if not derives(type(data), "DataLoader", "torch"):
        return [data]
    samplers = data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)
    return [data, data.dataset, *samplers]


def set_epoch(data: Any, epoch: int, context: Context) -> Any:
    """Tell `data` which epoch begins, and return it. In a run of one epoch, what the user has set stands."""
    if context.order_version > 1 and context.repeats:
        for part in _parts(data):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
    return data


def has_own_order(iterable: Any) -> bool:
    """Whether the items of `iterable` may come in another order each time."""
    return any(
        hasattr(part, "set_epoch") or type(part).__name__.endswith("RandomSampler")
        for part in _parts(iterable)
    )
