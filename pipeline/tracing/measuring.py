"""The probe that takes the statistics of a report's tensors, whole and by device."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.tracing.interpreter import Interpreter, Notes, Probe, Value
from pipeline.tracing.moments import Moments
from pipeline.tracing.nodes import JaxprNode, Region
from pipeline.tracing.placement import replicate, uniform, varying_axes
from pipeline.tracing.program import Program
from pipeline.tracing.report import Report

_CORNER = 3


class Measurer(Probe):
    """A row has one line for the whole tensor, and then one for each of the report's devices."""

    def __init__(
        self,
        program: Program,
        report: Report,
        mesh: Mesh | None = None,
        layouts: Mapping[str, PartitionSpec] | None = None,
    ) -> None:
        self._moments = Moments(report.statistics)
        self._mesh = mesh
        self._layouts = layouts or {}
        self._traced = {tensor.name: tensor for tensor in report.traced}
        self.blank = np.tile(self._moments.blank, (1 + len(report.devices), 1))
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
        return self._moments.merge(earlier, later)

    def finish(self, results: list[Value], rows: Any, kept: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._moments.finish(self.blank[None][:0] if rows is None else rows), kept

    def _row(self, name: str, array: Any, region: Region) -> Any:
        blank, mesh = self._moments.blank, self._mesh
        local = whole = uniform(self._moments.measure(array), region.manual)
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
                lambda part: self._moments.measure(part)[None],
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

    class Inspector(Probe):
        def observe(
            self, node: JaxprNode, inputs: list[Value], outputs: list[Any], notes: Notes
        ) -> list[Value]:
            for position, array in enumerate(outputs):
                name, aval = node.tensor_name(position), node.avals[position]
                if name in traced and not node.region.manual and aval.shape:
                    learn(name, aval.shape, aval.sharding)
                    if mesh.auto_axes:
                        callback = functools.partial(learn, name, aval.shape)
                        jax.debug.inspect_array_sharding(array, callback=callback)
            return super().observe(node, inputs, outputs, notes)

    with jax.disable_jit(False):
        traced_run = jax.jit(lambda *args: Interpreter(Inspector()).run(program, args)[0]).trace(*arrays)
        if mesh.auto_axes:
            traced_run.lower().compile()
    return layouts
