"""Measures tensors on the device: the statistics, and the probe that takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.tracing.arrays import replicate, uniform, varying_axes
from pipeline.tracing.interpreter import Interpreter, Notes, Probe, Value
from pipeline.tracing.program import JaxprNode, Program, Region
from pipeline.tracing.report import Report

_CORNER = 3  # "part-tensor" keeps this many entries along each axis.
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


class Statistics:
    """Computes the named statistics of a tensor as one row of numbers. Complex values count by magnitude.

    `measure` makes a row, `merge` combines the rows of two parts of a tensor, and `finish` gives the results.
    """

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


class StatisticsProbe(Probe):
    """Takes the statistics of the tensors that a report selects.

    Each tensor's row has one entry for the whole tensor, and then one for each of the report's devices.
    """

    def __init__(
        self,
        program: Program,
        report: Report,
        mesh: Mesh | None = None,
        layouts: Mapping[str, PartitionSpec] | None = None,
    ) -> None:
        self._statistics = Statistics(report.statistics)
        self._mesh = mesh
        self._layouts = layouts or {}
        self._traced = {tensor.name: tensor for tensor in report.traced}
        self.blank = np.tile(self._statistics.blank, (1 + len(report.devices), 1))
        self.row_owners = [tensor.operation.index for tensor in report.traced]
        kept = {}
        for tensor in report.traced if report.mode.endswith("-tensor") else ():
            shape = [min(size, _CORNER) if report.mode == "part-tensor" else size for size in tensor.shape]
            like = jax.ShapeDtypeStruct(shape, jnp.dtype(tensor.dtype))
            kept[tensor.name] = program.nodes[tensor.operation.index], like
        self.kept = kept

    def observe(self, node: JaxprNode, inputs: list[Value], outputs: list[Any], notes: Notes) -> list[Value]:
        for position, array in enumerate(outputs):
            name = node.tensor_name(position)
            if name in self._traced:
                notes.rows.append(self._row(name, jnp.asarray(array), node.region)[None])
            if name in self.kept:
                corner = tuple(map(slice, self.kept[name][1].shape))
                notes.kept[name] = replicate(jnp.asarray(array))[corner]
        return [Value(array) for array in outputs]

    def merge(self, earlier: Any, later: Any) -> Any:
        return self._statistics.merge(earlier, later)

    def finish(self, results: list[Value], rows: Any, kept: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._statistics.finish(self.blank[None][:0] if rows is None else rows), kept

    def _row(self, name: str, array: Any, region: Region) -> Any:
        blank = self._statistics.blank
        mesh = self._mesh
        local = whole = uniform(self._statistics.measure(array), region.manual)
        for axis in region.manual if region.typed_variance else ():
            if axis not in varying_axes(array):  # every shard holds the same values, which count once
                whole = jnp.where(jax.lax.axis_index(axis) == 0, whole, blank)
        if mesh is None:
            return jnp.broadcast_to(whole, self.blank.shape)
        if region.manual:
            places = dict(zip(mesh.axis_names, np.indices(mesh.devices.shape), strict=True))
            mine = [places[axis].reshape(-1, 1) == jax.lax.axis_index(axis) for axis in region.manual]
            parts = jnp.where(functools.reduce(jnp.logical_and, mine), local, blank)
        elif any(layout := self._layouts.get(name, PartitionSpec())):
            parts = jax.shard_map(
                lambda part: self._statistics.measure(part)[None],
                mesh=mesh,
                in_specs=layout,
                out_specs=PartitionSpec(mesh.axis_names),
                check_vma=False,
            )(array)
        else:
            parts = jnp.broadcast_to(whole, self.blank[1:].shape)
        return jnp.concatenate([whole[None], replicate(parts)])


def find_mesh(program: Program, arrays: Sequence[Any]) -> Mesh | None:
    """The mesh that the program runs on, if it runs on one."""
    shardings = [getattr(array, "sharding", None) for array in (*arrays, *program.body.consts)]
    params = [node.eqn.params for node in program.nodes if node.blocks]
    shardings += [sharding for each in params for sharding in each.get("in_shardings", ())]
    meshes = [each.get("mesh") for each in params]
    meshes += [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    meshes.append(jax.sharding.get_mesh())
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)


def find_layouts(
    program: Program, report: Report, mesh: Mesh, arrays: Sequence[Any]
) -> dict[str, PartitionSpec]:
    """How each traced tensor is split. On automatic axes only the compiler knows, so it is asked."""
    traced = {tensor.name for tensor in report.traced}
    layouts: dict[str, PartitionSpec] = {}

    def learn(name: str, shape: tuple[int, ...], sharding: Any) -> None:
        if isinstance(sharding, NamedSharding):
            spec = sharding.spec
            shards = [np.prod([mesh.shape[a] for a in np.atleast_1d(axes or ())], dtype=int) for axes in spec]
            if all(size % count == 0 for size, count in zip(shape, shards, strict=False)):
                layouts[name] = PartitionSpec(*spec)

    class LayoutProbe(Probe):
        def observe(
            self, node: JaxprNode, inputs: list[Value], outputs: list[Any], notes: Notes
        ) -> list[Value]:
            for position, array in enumerate(outputs):
                name = node.tensor_name(position)
                aval = node.avals[position]
                if name in traced and not node.region.manual and aval.shape:
                    learn(name, aval.shape, aval.sharding)
                    if mesh.auto_axes:
                        callback = functools.partial(learn, name, aval.shape)
                        jax.debug.inspect_array_sharding(array, callback=callback)
            return super().observe(node, inputs, outputs, notes)

    with jax.disable_jit(False):
        traced_run = jax.jit(lambda *args: Interpreter(LayoutProbe()).run(program, args)[0]).trace(*arrays)
        if mesh.auto_axes:
            traced_run.lower().compile()
    return layouts
