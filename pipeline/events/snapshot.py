"""Takes a private copy of a logged array, so that its owner may go on to change or donate it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def as_array(value: Any, what: str) -> Any:
    """`value` as an array of real numbers whose shape can be checked; a JAX array stays on its device."""
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(
                f"{what} is being traced by JAX; return it from the jitted function and log it there"
            )
        if value.is_deleted():
            raise ValueError(f"{what} was deleted or donated before it was logged")
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(f"{what} is spread over several processes; gather or reduce it first")
        array = value
    else:
        array = np.asarray(value)
    # Unlike the dtype's kind, this also admits bfloat16 and the 8-bit floats.
    if not isinstance(array.dtype, np.dtype) or not np.can_cast(array.dtype, np.float64, "same_kind"):
        found = f"an array of {array.dtype}" if hasattr(value, "dtype") else type(value).__name__
        raise TypeError(f"{what} must hold real numbers, not {found}")
    return array


def snapshot(array: Any) -> Any:
    """A copy of what `as_array` returned. A device makes its copy in its own time, and is not waited for."""
    if isinstance(array, np.ndarray):
        return array.copy()
    jax = sys.modules["jax"]
    # `array.copy()` would compile for each new shape, and block once 32 copies were in flight.
    with jax.ensure_compile_time_eval():
        return jax.device_put(
            array.addressable_data(0) if array.is_fully_replicated else array, may_alias=False
        )
