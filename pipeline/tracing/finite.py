"""Whether a tree of arrays is free of NaN and infinity."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.tracing.trees import is_floating, named_leaves


def _flags(leaves: list[Any]) -> Any:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], dtype=bool)


_each_finite = jax.jit(_flags)
_all_finite = jax.jit(lambda leaves: _flags(leaves).all())


def all_finite(tree: Any) -> jax.Array:
    """A boolean on the device, from one jitted call that is not waited for. It also works inside jit."""
    flag: jax.Array = _all_finite([leaf for leaf in jax.tree.leaves(tree) if is_floating(leaf)])
    return flag


def non_finite(tree: Any) -> list[str]:
    """The paths of the leaves that hold a NaN or an infinity. It waits for the device."""
    leaves = [(name, leaf) for name, leaf in named_leaves(tree) if is_floating(leaf)]
    flags = np.asarray(_each_finite([leaf for _, leaf in leaves]))
    return [name for (name, _), finite in zip(leaves, flags, strict=True) if not finite]
