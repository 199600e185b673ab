"""A function's jaxpr as a tree of numbered operations, each with a name, a source line and a direction."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pipeline.tracing.calls import TracedCall, refuse_nesting
from pipeline.tracing.labels import find_backward, name_operations
from pipeline.tracing.nodes import JaxprBlock, JaxprNode, Region
from pipeline.tracing.report import Operation
from pipeline.tracing.sites import definition_site, equation_site
from pipeline.tracing.trees import is_numeric, named_arguments, named_leaves

_ARRAY = object()
_CALLS = ("jit", "closed_call", "call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")


class Program:
    """What `fn` computes for arguments of these types. It holds none of the arguments."""

    def __init__(self, fn: Callable[..., Any], call: TracedCall) -> None:
        def flat(*arrays: Any) -> Any:
            args, kwargs = call.rebuild(arrays)
            result = fn(*args, **kwargs)
            leaves, self._result_tree = jax.tree.flatten(result)
            self._result_leaves = [_ARRAY if is_numeric(leaf) else leaf for leaf in leaves]
            returned.extend(name for name, leaf in named_leaves(result, "result") if is_numeric(leaf))
            return [leaf for leaf in leaves if is_numeric(leaf)]

        returned: list[str] = []
        with jax.disable_jit(False):
            closed = jax.make_jaxpr(flat)(*call.arrays)
        refuse_nesting(closed.consts)
        self.nodes: list[JaxprNode] = []
        top = Region(site=definition_site(fn))
        names = [name for name, leaf in named_arguments(fn, call.args, call.kwargs) if is_numeric(leaf)]
        self.inputs = self._add_ends("input", names, closed.in_avals, top)
        self.body = self._add_block(closed, top, owner=None, whole=True)
        self.outputs = self._add_ends("output", returned, closed.out_avals, top)
        find_backward(self.body, [{"forward"} for _ in self.outputs])
        name_operations(self.nodes)

    def result(self, outputs: Iterable[Any]) -> Any:
        """What `fn` returns, with these in the places of its arrays."""
        given = iter(outputs)
        leaves = [next(given) if leaf is _ARRAY else leaf for leaf in self._result_leaves]
        return jax.tree.unflatten(self._result_tree, leaves)

    def _add(
        self, name: str, primitive: str, avals: Sequence[Any], region: Region, eqn: Any = None
    ) -> JaxprNode:
        scope, (file, line, _) = "/".join(region.scope), region.site
        node = JaxprNode(Operation(len(self.nodes), name, primitive, scope, file, line), avals, region, eqn)
        self.nodes.append(node)
        return node

    def _add_ends(
        self, kind: str, names: Sequence[str], avals: Sequence[Any], top: Region
    ) -> list[JaxprNode]:
        return [self._add(name, kind, [aval], top) for name, aval in zip(names, avals, strict=True)]

    def _add_block(self, closed: Any, region: Region, owner: int | None, whole: bool) -> JaxprBlock:
        jaxpr, first, nodes = getattr(closed, "jaxpr", closed), len(self.nodes), []
        for eqn in jaxpr.eqns:
            here = _enter_equation(region, eqn)
            node = self._add("", eqn.primitive.name, [var.aval for var in eqn.outvars], here, eqn)
            # The name of a jit around the whole function would only lengthen every tensor's name.
            wrapper = whole and len(jaxpr.eqns) == 1 and eqn.primitive.name == "jit"
            if bodies := _bodies(eqn):
                inside = here if wrapper else _enter_body(here, eqn)
                node.blocks = [
                    self._add_block(body, inside, node.operation.index, wrapper) for body in bodies
                ]
            nodes.append(node)
        return JaxprBlock(
            jaxpr, getattr(closed, "consts", ()), nodes, region, range(first, len(self.nodes)), owner
        )

    @cached_property
    def fingerprint(self) -> str:
        numbers: dict[Any, int] = {}

        def atom(var: Any) -> str:
            if isinstance(var, Literal):
                return str(np.asarray(var.val).tolist())
            return f"%{numbers.setdefault(var, len(numbers))}"

        for var in self.body.jaxpr.invars:
            atom(var)
        digest = hashlib.sha256()
        for node in self.nodes:
            parts = [node.operation.primitive, *map(str, node.avals)]
            if node.eqn is not None:
                parts += map(atom, [*node.eqn.invars, *node.eqn.outvars])
                params = sorted(node.eqn.params.items())
                parts += [f"{key}={value}" for key, value in params if key != "serial" and _is_plain(value)]
                parts += [atom(var) for block in node.blocks for var in block.jaxpr.invars]
                parts += [atom(var) for block in node.blocks for var in block.jaxpr.outvars]
            digest.update(repr(parts).encode())
        digest.update(repr([atom(var) for var in self.body.jaxpr.outvars]).encode())
        return digest.hexdigest()[:16]

    def tensors(self) -> Iterator[tuple[JaxprNode, int]]:
        """Each tensor, as the operation that makes it and its place among that operation's outputs."""
        for node in self.nodes:
            if not node.blocks:
                yield from ((node, position) for position in range(len(node.avals)))


def _is_plain(value: Any) -> bool:
    """Whether the value prints the same in every process."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.dtype | np.generic)


def _bodies(eqn: Any) -> list[Any]:
    """The jaxprs to descend into. Any other primitive that holds one counts as a single operation."""
    name, params = eqn.primitive.name, eqn.params
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if name == "cond":
        # A choice by platform is made when lowering, and its other branches may not lower here.
        return [] if params.get("branches_platforms") else list(params["branches"])
    if name == "shard_map" or (name == "scan" and params["length"]):
        return [params["jaxpr"]]
    if name in _CALLS and any(jaxprs_in_params(params)):
        return [params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]]
    return []


def _enter_equation(region: Region, eqn: Any) -> Region:
    scope, transforms = list(region.scope), set(region.transforms)
    for entry in eqn.source_info.name_stack.stack:
        if type(entry).__name__ == "Transform" or entry.name == "rematted_computation":
            transforms.add(entry.name)
        else:
            scope.append(entry.name)
    site = equation_site(eqn.source_info.traceback, region.site, boundary=__file__)
    return dataclasses.replace(region, scope=tuple(scope), transforms=frozenset(transforms), site=site)


def _enter_body(region: Region, eqn: Any) -> Region:
    name, params = eqn.primitive.name, eqn.params
    changes: dict[str, Any] = {"looped": region.looped or name in ("scan", "while")}
    if name == "jit":
        changes["scope"] = (*region.scope, params["name"].strip("_<>"))
    elif name not in _CALLS:
        changes["scope"] = (*region.scope, name)
    if name == "scan":
        changes["stacked"] = (*region.stacked, params["length"])
    if name == "shard_map":
        mesh = params["mesh"]
        axes = [axis for axis in mesh.axis_names if axis in params["newly_manual_axes"]]
        changes["stacked"] = (*region.stacked, int(np.prod([mesh.shape[axis] for axis in axes])))
        changes["manual"] = (*region.manual, *axes)
        changes["typed_variance"] = params["check_vma"]
    return dataclasses.replace(region, **changes)
