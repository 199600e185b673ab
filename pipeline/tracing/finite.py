"""Whether a tree of arrays is free of NaN and infinity."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.tracing.trees import is_numeric, named_leaves


def _is_floating(leaf: Any) -> bool:
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return is_numeric(leaf) and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))


def _flags(leaves: list[Any]) -> Any:
    flags = [jnp.isfinite(leaf).all() if _is_floating(leaf) else True for leaf in leaves]
    return jnp.array(flags, dtype=bool)


_each_finite = jax.jit(_flags)
_all_finite = jax.jit(lambda leaves: _flags(leaves).all())


def all_finite(tree: Any, *, ignore: Collection[str] = ()) -> jax.Array:
    """A boolean on the device, from one jitted call that is not waited for. It also works inside jit.

    `ignore` names leaves, as `non_finite` gives them, that hold an infinity or a NaN on purpose.
    """
    leaves = [x for name, x in named_leaves(tree) if name not in ignore] if ignore else jax.tree.leaves(tree)
    flag: jax.Array = _all_finite([leaf for leaf in leaves if is_numeric(leaf)])
    return flag


def non_finite(tree: Any) -> list[str]:
    """The paths of the leaves that hold a NaN or an infinity. It waits for the device."""
    leaves = [(name, leaf) for name, leaf in named_leaves(tree) if _is_floating(leaf)]
    flags = np.asarray(_each_finite([leaf for _, leaf in leaves]))
    return [name for (name, _), finite in zip(leaves, flags, strict=True) if not finite]
