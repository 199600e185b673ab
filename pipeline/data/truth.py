"""What counts as the answer of a `filter` or of a sink's `where`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.data.copies import IMMUTABLE


def truth(result: Any, asker: str, of_batch: bool = False) -> bool:
    """`bool(result)`, but refusing a list of values or a lazy object, which would always be true."""
    if type(result) in IMMUTABLE:
        return bool(result)
    if isinstance(result, Mapping):
        several = of_batch
    elif isinstance(result, list | tuple):
        several = of_batch or any(getattr(value, "dtype", type(value)) == bool for value in result[:1])  # noqa: E721
    else:
        shape = tuple(getattr(result, "shape", ()))
        several = bool(shape) and (of_batch or math.prod(shape) != 1)
    if several:
        advice = "to keep some of a batch's rows, filter before batch" if of_batch else "use any() or all()"
        raise TypeError(
            f"{asker} must return one truth value, not a {type(result).__name__} of them; {advice}"
        )
    if isinstance(result, Iterator) or callable(result) or inspect.isawaitable(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"{asker} must return one truth value, not a {type(result).__name__}, which is always true"
        )
    return bool(result)
