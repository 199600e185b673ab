"""A tensor's statistics as one row of numbers, and the rule that merges the rows of two parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HEALTH = ("nan", "-inf", "+inf", "negative", "zero", "positive")

_COUNTS: dict[str, Callable[[Any], Any]] = {
    "nan": jnp.isnan,
    "inf": jnp.isinf,
    "-inf": lambda x: x == -np.inf,
    "+inf": lambda x: x == np.inf,
    "negative": lambda x: (x < 0) & (x > -np.inf),
    "zero": lambda x: x == 0,
    "positive": lambda x: (x > 0) & (x < np.inf),
}
_NEEDS = {"variance": ("mean", "variance"), "sparsity": ("zero",)}


class Moments:
    """Takes the named statistics. A complex tensor counts by its magnitudes."""

    def __init__(self, statistics: Sequence[str]) -> None:
        self._statistics = statistics
        needed = [column for name in statistics for column in _NEEDS.get(name, (name,))]
        self.columns = tuple(dict.fromkeys(["size", *needed]))
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
        self.blank = np.array([{"min": np.inf, "max": -np.inf}.get(c, 0) for c in self.columns], self.dtype)

    def measure(self, x: Any) -> Any:
        x = jnp.asarray(x)
        x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(self.dtype)
        if not x.size:
            return jnp.asarray(self.blank)
        peak = jnp.max(jnp.abs(x))
        # Squares overflow from 1e19 and vanish below 1e-19. Scaling by a power of two loses no digit.
        scale = jnp.where(peak > 1e12, 2.0**80, jnp.where(peak < 1e-12, 2.0**-80, 1.0)).astype(self.dtype)

        def or_nan(extreme: Any) -> Any:  # max and min drop NaN in large arrays on some versions
            return jnp.where(jnp.isnan(x).any(), np.nan, extreme)

        rules: dict[str, Callable[[], Any]] = {
            "size": lambda: float(x.size),
            "norm": lambda: jnp.sqrt(jnp.sum(jnp.square(x / scale))) * scale,
            "max-abs": lambda: or_nan(peak),
            "min": lambda: or_nan(jnp.min(x)),
            "max": lambda: or_nan(jnp.max(x)),
            "mean": lambda: jnp.mean(x / scale) * scale,
            "variance": lambda: jnp.square(jnp.std(x / scale) * scale),
        }
        row = [rules[c]() if c in rules else jnp.sum(_COUNTS[c](x), dtype=self.dtype) for c in self.columns]
        return jnp.stack([jnp.asarray(number, self.dtype) for number in row])

    def _split(self, rows: Any) -> dict[str, Any]:
        return {column: rows[..., position] for position, column in enumerate(self.columns)}

    def merge(self, first: Any, second: Any) -> Any:
        a, b = self._split(first), self._split(second)
        total = jnp.maximum(a["size"] + b["size"], 1)
        p, q = a["size"] / total, b["size"] / total

        def variance() -> Any:
            between = jnp.square(jnp.sqrt(p * q) * (a["mean"] - b["mean"]))
            return p * a["variance"] + q * b["variance"] + between

        def mean() -> Any:
            moved = a["mean"] + q * (b["mean"] - a["mean"])  # gathers less rounding error over a long loop
            return jnp.where(jnp.isfinite(moved), moved, p * a["mean"] + q * b["mean"])

        def norm() -> Any:
            return jnp.where(jnp.isnan(a["norm"] + b["norm"]), np.nan, jnp.hypot(a["norm"], b["norm"]))

        rules: dict[str, Callable[[], Any]] = {
            "norm": norm,
            "max-abs": lambda: jnp.maximum(a["max-abs"], b["max-abs"]),
            "min": lambda: jnp.minimum(a["min"], b["min"]),
            "max": lambda: jnp.maximum(a["max"], b["max"]),
            "mean": mean,
            "variance": variance,
        }
        return jnp.stack([rules[c]() if c in rules else a[c] + b[c] for c in self.columns], axis=-1)

    def finish(self, rows: Any) -> Any:
        """The element count, then the statistics that were asked for."""
        found = self._split(rows)
        if "sparsity" in self._statistics:
            found["sparsity"] = found["zero"] / jnp.maximum(found["size"], 1)
        return jnp.stack([found[name] for name in ("size", *self._statistics)], axis=-1)
