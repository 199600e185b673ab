"""Names for the leaves of pytrees and of a function's arguments, and their storage."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from pipeline.tracing.archive import write_arrays


def named_leaves(tree: Any, root: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `params/dense/0`."""
    return [
        ("/".join(filter(None, [root, jax.tree_util.keystr(path, simple=True, separator="/")])), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def named_arguments(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """The leaves of `(args, kwargs)` in JAX's order, named after the function's parameters."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args/{position}" for position in range(len(args) - len(names))]
    roots = [*zip(names, args, strict=False), *sorted(kwargs.items())]
    return [pair for name, value in roots for pair in named_leaves(value, name)]


def save_leaves(path: Path, leaves: Iterable[tuple[str, Any]]) -> None:
    """Stores the arrays and numbers among `leaves`; a random key is stored as its key data."""
    arrays, keys = {}, {}
    for name, leaf in leaves:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            arrays[name], keys[name] = jax.random.key_data(leaf), str(jax.random.key_impl(leaf))
        elif is_numeric(leaf) and getattr(leaf, "is_fully_addressable", True):
            arrays[name] = leaf
    write_arrays(path, arrays, keys=keys)


def is_numeric(leaf: Any) -> bool:
    """Whether the leaf is a traced argument. Flags, strings and other objects are part of the program."""
    if isinstance(leaf, jax.Array):
        return True
    if hasattr(leaf, "__array__") and hasattr(leaf, "dtype"):
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, bool)


def is_floating(leaf: Any) -> bool:
    """Whether the leaf holds real or complex floating-point numbers."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, float | complex)
    return is_numeric(leaf) and bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
