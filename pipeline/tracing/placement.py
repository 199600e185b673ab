"""Questions about an array's type, and casts that give the tracer's own arrays one type on any mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def is_measurable(aval: Any) -> bool:
    """False for keys, tokens, references, and partial sums that still await their reduction."""
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    if aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced:
        return False
    return bool(jnp.issubdtype(aval.dtype, jnp.number) or aval.dtype == jnp.bool_)


def is_inexact(aval: Any) -> bool:
    return is_measurable(aval) and bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def varying_axes(x: Any) -> frozenset[str]:
    """The shard_map axes along which `x` may differ between devices."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def replicate(x: Any) -> Any:
    """Removes explicit sharding from the type of `x`, and brings it out of an `auto_axes` region."""
    sharding, context = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh()
    if not (context.empty or sharding.mesh.empty) and context.explicit_axes != sharding.mesh.explicit_axes:
        return jax.reshard(x, NamedSharding(context, PartitionSpec()))
    if not any(sharding.spec) and not sharding.spec.reduced:
        return x
    return jax.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))


def uniform(x: Any, manual: Sequence[str]) -> Any:
    """`x`, replicated and varying along all manual axes: loops and branches need their types to agree."""
    x = replicate(jnp.asarray(x))
    missing = tuple(axis for axis in manual if axis not in varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
