"""`gradcheck`: compares a loss's gradient with central differences."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DefinitionError
from pipeline.tracing.arrays import is_floating, is_inexact, is_numeric, named_leaves
from pipeline.tracing.program import Program, TracedCall

_STEPS = (10.0, 1.0, 0.1)  # multiples of the step that balances rounding against truncation
_IMAGINARY_SHARE = 0.618  # a complex loss is checked through a mix of its parts in which errors do not cancel


@dataclasses.dataclass(frozen=True)
class LeafCheck:
    """The result for one leaf of the parameters, in the direction where it was worst.

    Attributes:
        name: The leaf's path.
        error: The relative difference between the two slopes, beyond what rounding explains.
        analytic: The slope according to the gradient.
        numeric: The slope according to central differences.
    """

    name: str
    error: float
    analytic: float
    numeric: float


@dataclasses.dataclass(frozen=True)
class GradCheck:
    """The result of `gradcheck`. It is true if the gradient is right, and prints as a table.

    Attributes:
        leaves: For each leaf of the parameters: its `name`, its relative `error`, and the `analytic` and
            `numeric` slopes in its worst direction.
        tolerance: The largest relative error that passes.
        precision: The narrowest floating-point type that the gradient used.

    Example:
        check = gradcheck(jnp.sin, 1.0)
        print(check.ok, check.worst.name, check.worst.error)
    """

    leaves: tuple[LeafCheck, ...]
    tolerance: float
    precision: str

    @property
    def worst(self) -> LeafCheck:
        """The leaf with the largest error."""
        return max(self.leaves, key=lambda leaf: leaf.error)

    @property
    def ok(self) -> bool:
        """Whether every leaf is within `tolerance`."""
        return self.worst.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(leaf.name) for leaf in self.leaves)
        lines = [
            f'the gradient {"agrees" if self.ok else "is wrong"}: the worst leaf is "{self.worst.name}",'
            f" with error {self.worst.error:.2g} (tolerance {self.tolerance:.2g}, in {self.precision})"
        ]
        for leaf in self.leaves:
            verdict = "ok   " if leaf.error <= self.tolerance else "WRONG"
            slopes = f"gradient {leaf.analytic:<12.6g} differences {leaf.numeric:.6g}"
            lines.append(f"  {verdict} {leaf.name:{width}}  error {leaf.error:<8.2g} {slopes}")
        return "\n".join(lines)


def gradcheck(
    loss: Callable[..., Any],
    params: Any,
    *args: Any,
    tolerance: float | None = None,
    directions: int = 4,
    seed: int = 0,
) -> GradCheck:
    """Compare the gradient of `loss(params, *args)` with central differences, for each leaf of `params`.

    The check runs in 64 bits, unless the loss's own types rule that out. Differences that rounding or a kink
    (ReLU at zero) can explain do not count.

    Args:
        loss: A function that returns a scalar, or a tuple that starts with one.
        params: A pytree. Its floating-point and complex leaves are checked.
        *args: The other arguments of `loss`.
        tolerance: The largest relative error that passes. By default it is 1e-4 in 64 bits, about 0.01 in 32
            bits, and 0.1 in 16 bits.
        directions: How many random directions each leaf is moved in, besides along its gradient.
        seed: The seed of those directions.

    Example:
        check = gradcheck(lambda w, x: jnp.sum(jnp.tanh(x @ w)), jnp.ones(3), jnp.eye(3))
        assert check, str(check)
    """
    if directions < 1 or (tolerance is not None and not tolerance > 0):
        raise DefinitionError("gradcheck needs at least one direction and a tolerance above 0")
    if not any(is_floating(leaf) for leaf in jax.tree.leaves(params)):
        raise DefinitionError("gradcheck found no floating-point leaf in the parameters")
    with jax.enable_x64(True):
        try:
            wide = _RealLoss(loss, *jax.tree.map(_widen, (params, args)))
        except (TypeError, ValueError):
            pass  # A loop or a custom rule has fixed its types. A real fault comes again below.
        else:
            return wide.check(tolerance, directions, seed)
    return _RealLoss(loss, params, args).check(tolerance, directions, seed)


def _widen(leaf: Any) -> Any:
    if not is_floating(leaf):
        return leaf
    return jnp.asarray(leaf).astype(np.complex128 if jnp.iscomplexobj(leaf) else np.float64)


class _RealLoss:
    """The loss as a real function of the floating-point leaves of the parameters."""

    def __init__(self, loss: Callable[..., Any], params: Any, args: Sequence[Any]) -> None:
        floating = [(name, leaf) for name, leaf in named_leaves(params) if is_floating(leaf)]
        self._names = [name or "params" for name, _ in floating]
        self._leaves = [jnp.asarray(leaf) for _, leaf in floating]
        rest = TracedCall(args, {})
        self._arrays = rest.arrays

        def scalar(leaves: list[Any], arrays: list[Any]) -> Any:
            given = iter(leaves)
            moved = jax.tree.map(lambda leaf: next(given) if is_floating(leaf) else leaf, params)
            value = loss(moved, *rest.rebuild(arrays)[0])
            value = value[0] if isinstance(value, tuple) else value
            if not is_floating(value) or jnp.shape(value):
                found = jax.typeof(value) if is_numeric(value) else type(value).__name__
                raise DefinitionError(
                    f"gradcheck needs a loss that returns a floating-point scalar, not {found}"
                )
            return value.real + _IMAGINARY_SHARE * value.imag if jnp.iscomplexobj(value) else value

        self._value = jax.jit(scalar)
        self._gradient = jax.jit(jax.grad(scalar))
        program = Program(self._gradient, TracedCall((self._leaves, self._arrays), {}))
        avals = [a for node in program.nodes if node.operation.backward for a in node.avals if is_inexact(a)]
        types = map(jnp.finfo, {each.dtype for each in (*avals, *self._leaves)})
        self._precision = max(types, key=lambda info: float(info.eps))

    def check(self, tolerance: float | None, directions: int, seed: int) -> GradCheck:
        centre = float(self._value(self._leaves, self._arrays))
        if not math.isfinite(centre):
            raise DefinitionError(f"gradcheck needs a finite loss, not {centre}; explain() finds the cause")
        rng = np.random.default_rng(seed)
        checks = tuple(
            self._check_leaf(place, np.asarray(gradient), centre, directions, rng)
            for place, gradient in enumerate(self._gradient(self._leaves, self._arrays))
        )
        default = max(1e-4, 2 * float(self._precision.eps) ** (1 / 3))
        return GradCheck(checks, tolerance or min(default, 0.1), str(self._precision.dtype))

    def _check_leaf(
        self, place: int, gradient: NDArray[Any], centre: float, count: int, rng: np.random.Generator
    ) -> LeafCheck:
        name = self._names[place]
        is_complex = np.iscomplexobj(gradient)
        gradient = gradient.astype(np.complex128 if is_complex else np.float64)
        if not np.isfinite(gradient).all():
            return LeafCheck(name, math.inf, math.nan, math.nan)
        if not gradient.size:
            return LeafCheck(name, 0.0, 0.0, 0.0)
        draws = rng.standard_normal((2, count, *gradient.shape))
        directions = list(draws[0] + 1j * draws[1] if is_complex else draws[0])
        directions += [gradient.conj()] if gradient.any() else []
        slopes = [self._slopes(place, gradient, each / np.linalg.norm(each), centre) for each in directions]
        # A random direction can be nearly level, which would make a tiny difference look large.
        typical = math.sqrt(sum(numeric**2 for _, numeric, _ in slopes[:count]) / count)
        checks = []
        for analytic, numeric, slack in slopes:
            excess = max(abs(analytic - numeric) - slack, 0.0)
            error = excess and excess / max(abs(analytic), abs(numeric), typical)
            checks.append(LeafCheck(name, error if math.isfinite(numeric) else math.inf, analytic, numeric))
        return max(reversed(checks), key=lambda check: check.error)

    def _slopes(self, place: int, gradient: Any, direction: Any, centre: float) -> tuple[float, float, float]:
        """The analytic and the numeric slope, and how far apart rounding or a kink could put them."""
        leaf = self._leaves[place]
        eps = float(self._precision.eps)
        start = np.asarray(leaf).astype(gradient.dtype)

        def at(offset: float) -> float:
            moved = np.asarray(start + offset * direction).astype(leaf.dtype)
            moved = jax.device_put(moved, leaf.sharding if leaf.committed else None)
            return float(
                self._value([*self._leaves[:place], moved, *self._leaves[place + 1 :]], self._arrays)
            )

        analytic = float(np.sum(gradient * direction).real)  # JAX's complex gradient is already conjugated
        base = eps ** (1 / 3) * max(1.0, float(np.sqrt(np.mean(np.abs(start) ** 2))))
        sides = [((at(h) - centre) / h, (centre - at(-h)) / h) for h in (base * share for share in _STEPS)]
        sides = [(right, left) for right, left in sides if math.isfinite(right + left)]
        if not sides:
            return analytic, math.nan, 0.0
        numeric = min(((right + left) / 2 for right, left in sides), key=lambda slope: abs(slope - analytic))
        kink = min(abs(right - left) / 2 for right, left in sides)
        return analytic, numeric, kink + 2 * eps * abs(centre) / base
