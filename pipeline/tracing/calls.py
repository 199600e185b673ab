"""The arguments of one call of a traced function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pipeline.errors import DefinitionError
from pipeline.tracing.trees import is_numeric


class TracedCall:
    """A function's arguments, split into the arrays that are traced and the rest."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._leaves, self._tree = jax.tree.flatten((tuple(args), dict(kwargs)))
        self.arrays = [leaf for leaf in self._leaves if is_numeric(leaf)]
        refuse_nesting(self._leaves)

    def signature(self) -> Any:
        """Equal for calls that share a program."""
        types = tuple(jax.typeof(leaf) if is_numeric(leaf) else leaf for leaf in self._leaves)
        try:
            hash(types)
        except TypeError as error:
            raise DefinitionError(f"an argument is neither a numeric array nor hashable: {error}") from None
        return self._tree, types, jax.sharding.get_abstract_mesh()

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            self._tree, [next(given) if is_numeric(leaf) else leaf for leaf in self._leaves]
        )


def refuse_nesting(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, jax.core.Tracer):
            raise DefinitionError(
                "tracing must be the outermost transform: write trace(jax.jit(jax.grad(f))),"
                " not jax.jit(trace(f)) or jax.grad(trace(f))"
            )
        if isinstance(value, jax.Ref):
            raise DefinitionError(
                "cannot trace a function that is given a jax.Ref: it would be updated twice"
            )
