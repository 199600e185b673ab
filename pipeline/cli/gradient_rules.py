"""Keeps a step's loss differentiable by the same rules as the step's own gradient.

The value that `jax.value_and_grad` returns comes from the forward halves of custom VJP rules. Differentiating
it again would pass over their backward halves, which are what a gradient check is for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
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
            if str(getattr(fun, "__module__", "")).startswith("pipeline.tracing."):
                return original(fun, argnums, has_aux, *more, **options)

            def call(*args: Any, **kwargs: Any) -> Any:
                seen.append(name)
                single = not isinstance(argnums, Sequence)
                places = [place % len(args) for place in ([argnums] if single else argnums)]

                # Jitted so that it is traced once: Flax's transforms hand in functions that run only once.
                @jax.jit
                def plain(moved: Any) -> Any:
                    given = dict(zip(places, [moved] if single else moved, strict=True))
                    return fun(*(given.get(place, arg) for place, arg in enumerate(args)), **kwargs)

                moved = args[argnums] if single else tuple(args[place] for place in places)
                value, result = plain(moved), original(plain, 0, has_aux, *more, **options)(moved)
                if name == "value_and_grad":
                    return value, result[1]
                return (result[0], value[1]) if has_aux else result

            return call

        return transform

    with contextlib.ExitStack() as restore:
        for name in ("grad", "value_and_grad"):
            restore.callback(setattr, jax, name, getattr(jax, name))
            setattr(jax, name, replacing(name))
        yield seen
