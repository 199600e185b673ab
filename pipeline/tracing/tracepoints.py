"""`tracepoint`: an identity primitive that names a tensor and its gradient, and compiles to nothing.

The mark is always staged. If it were staged only while tracing, jit's cache would hand the tracer a
program without it.
"""

from __future__ import annotations

import itertools
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pipeline.errors import DefinitionError
from pipeline.tracing.arrays import named_leaves

T = TypeVar("T")

mark: Any = Primitive("tracepoint")
_serials = itertools.count()  # pairs a gradient with its value when one name is used twice


def tracepoint(x: T, name: str) -> T:
    """Name a value for the tracer, and return it unchanged.

    A program that has tracepoints is traced only at them. They compile to nothing, so can be left in.

    Args:
        x: An array, or a pytree of arrays.
        name: Its name in traces. Its gradient is `name/grad`.

    Example:
        _, found = trace(lambda x: tracepoint(jnp.tanh(x), "hidden").sum())(jnp.ones(3))
        assert list(found) == ["hidden"]
    """
    if not isinstance(name, str) or not name:
        raise DefinitionError(f"tracepoint(x, name) needs a name, not {name!r}")
    leaves = [
        mark.bind(leaf, name=path, serial=next(_serials), gradient=False)
        if isinstance(leaf, jax.core.Tracer)
        else leaf
        for path, leaf in named_leaves(x, name)
    ]
    marked: T = jax.tree.unflatten(jax.tree.structure(x), leaves)
    return marked


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return mark.bind(*primals, **params), _mark_gradient(tangents[0], params)


def _mark_gradient(value: Any, params: dict[str, Any]) -> Any:
    return value if isinstance(value, ad.Zero) else mark.bind(value, **params | {"gradient": True})


mark.def_impl(lambda x, **_: x)
mark.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(mark, lambda _context, x, **_: [x])
ad.primitive_jvps[mark] = _jvp
ad.primitive_transposes[mark] = lambda cotangent, _x, **params: [_mark_gradient(cotangent, params)]
batching.fancy_primitive_batchers[mark] = lambda _axis, xs, dims, **params: (mark.bind(*xs, **params), *dims)
