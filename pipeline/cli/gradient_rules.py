"""Keeps a step's loss differentiable by the same rules as the step's own gradient.

The value that `jax.value_and_grad` returns comes from the forward halves of custom VJP rules. Differentiating
it again would pass over their backward halves, which are what a gradient check is for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def keeping_rules() -> Iterator[list[str]]:
    """Within the block, the values that `jax.grad` and `jax.value_and_grad` return come from a plain call.

    The list gains an entry whenever a gradient is taken with one of them by code outside this package.
    """
    seen: list[str] = []

    def replacing(name: str) -> Callable[..., Any]:
        original = getattr(jax, name)

        def transform(fun: Any, argnums: Any = 0, has_aux: bool = False, *more: Any, **options: Any) -> Any:
            differentiated = original(fun, argnums, has_aux, *more, **options)
            if str(getattr(fun, "__module__", "")).startswith("pipeline.tracing."):
                return differentiated

            def call(*args: Any, **kwargs: Any) -> Any:
                seen.append(name)
                result = differentiated(*args, **kwargs)
                if name == "value_and_grad":
                    return fun(*args, **kwargs), result[1]
                return (result[0], fun(*args, **kwargs)[1]) if has_aux else result

            return call

        return transform

    with contextlib.ExitStack() as restore:
        for name in ("grad", "value_and_grad"):
            restore.callback(setattr, jax, name, getattr(jax, name))
            setattr(jax, name, replacing(name))
        yield seen
