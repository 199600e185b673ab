"""`Program`: a function's jaxpr as a tree of numbered operations.

Each operation has a name, the line of the user's code that made it, and a direction: forward or backward.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import inspect
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pipeline.errors import DefinitionError
from pipeline.tracing.arrays import is_numeric, named_arguments, named_leaves, substitute
from pipeline.tracing.primitives import scan_layout
from pipeline.tracing.report import Operation

_ARRAY = object()
_CALLS = ("jit", "closed_call", "call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
_JAX = os.path.dirname(jax.__file__) + os.sep
_PIPECTL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class TracedCall:
    """The arguments of one call, split into the arrays that are traced and the static rest."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self._leaves, self._tree = jax.tree.flatten((tuple(args), dict(kwargs)))
        self.arrays = [leaf for leaf in self._leaves if is_numeric(leaf)]
        _refuse_nesting(self._leaves)

    def signature(self) -> Any:
        """A key that is equal for calls that can share a `Program`."""
        types = tuple(jax.typeof(leaf) if is_numeric(leaf) else leaf for leaf in self._leaves)
        try:
            hash(types)
        except TypeError as error:
            raise DefinitionError(f"an argument is neither a numeric array nor hashable: {error}") from None
        return self._tree, types, jax.sharding.get_abstract_mesh()

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """`(args, kwargs)`, with `arrays` in place of the call's own."""
        return jax.tree.unflatten(self._tree, substitute(self._leaves, is_numeric, arrays))


def _refuse_nesting(values: Sequence[Any]) -> None:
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


class SourceLine(NamedTuple):
    """A place in the source. `installed` is false if it is in the user's own files."""

    file: str | None = None
    line: int | None = None
    installed: bool = True


@dataclasses.dataclass(frozen=True)
class Region:
    """The scopes, transforms, loops and shard_maps around an operation."""

    scope: tuple[str, ...] = ()
    transforms: frozenset[str] = frozenset()
    site: SourceLine = dataclasses.field(default_factory=SourceLine)
    stacked: tuple[int, ...] = ()  # the length of each scan and the shard count of each shard_map
    manual: tuple[str, ...] = ()  # the mesh axes that shard_map has split
    typed_variance: bool = True  # whether types say along which of those axes a value varies
    looped: bool = False


@dataclasses.dataclass(eq=False)
class JaxprNode:
    """An equation, an argument or a result. Only calls and control flow have `blocks`."""

    operation: Operation
    avals: Sequence[Any]
    region: Region
    eqn: Any = None
    blocks: Sequence[JaxprBlock] = ()

    def tensor_name(self, position: int) -> str:
        return self.operation.name if len(self.avals) == 1 else f"{self.operation.name}:{position}"


@dataclasses.dataclass(eq=False)
class JaxprBlock:
    """A jaxpr and its nodes.

    `span` has the numbers of its operations, nested ones included. `owner` is the number of the operation
    whose body it is, or None for the whole program.
    """

    jaxpr: Any
    consts: Sequence[Any]
    nodes: Sequence[JaxprNode]
    region: Region
    span: range
    owner: int | None


def is_recomputed(node: JaxprNode) -> bool:
    """Whether the operation repeats a forward one, under `jax.checkpoint`."""
    return "rematted_computation" in node.region.transforms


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
        _refuse_nesting(closed.consts)
        self.nodes: list[JaxprNode] = []
        top = Region(site=_definition_site(fn))
        names = [name for name, leaf in named_arguments(fn, call.args, call.kwargs) if is_numeric(leaf)]
        self.inputs = self._add_boundary("input", names, closed.in_avals, top)
        self.body = self._add_block(closed, top, owner=None, whole=True)
        self.outputs = self._add_boundary("output", returned, closed.out_avals, top)
        _find_backward(self.body, [{"forward"} for _ in self.outputs])
        _name_operations(self.nodes)

    def result(self, outputs: Iterable[Any]) -> Any:
        """What `fn` returns, with these in the places of its arrays."""
        leaves = substitute(self._result_leaves, lambda leaf: leaf is _ARRAY, outputs)
        return jax.tree.unflatten(self._result_tree, leaves)

    def _add(
        self, name: str, primitive: str, avals: Sequence[Any], region: Region, eqn: Any = None
    ) -> JaxprNode:
        scope = "/".join(region.scope)
        (file, line, _) = region.site
        node = JaxprNode(Operation(len(self.nodes), name, primitive, scope, file, line), avals, region, eqn)
        self.nodes.append(node)
        return node

    def _add_boundary(
        self, kind: str, names: Sequence[str], avals: Sequence[Any], top: Region
    ) -> list[JaxprNode]:
        return [self._add(name, kind, [aval], top) for name, aval in zip(names, avals, strict=True)]

    def _add_block(self, closed: Any, region: Region, owner: int | None, whole: bool) -> JaxprBlock:
        jaxpr = getattr(closed, "jaxpr", closed)
        first = len(self.nodes)
        nodes = []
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
        """A digest of the operations, their wiring, types and scalar constants, but not source lines."""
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
    name = eqn.primitive.name
    params = eqn.params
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
    scope = list(region.scope)
    transforms = set(region.transforms)
    for entry in eqn.source_info.name_stack.stack:
        if type(entry).__name__ == "Transform" or entry.name == "rematted_computation":
            transforms.add(entry.name)
        else:
            scope.append(entry.name)
    site = _equation_site(eqn.source_info.traceback, region.site, boundary=__file__)
    return dataclasses.replace(region, scope=tuple(scope), transforms=frozenset(transforms), site=site)


def _enter_body(region: Region, eqn: Any) -> Region:
    name = eqn.primitive.name
    params = eqn.params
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


def _find_backward(block: JaxprBlock, result_uses: Sequence[set[str]]) -> list[set[str]]:
    """Marks the backward operations, and returns the directions in which each of the block's inputs is used.

    JAX computes the factors of a derivative, such as the 0.5 / sqrt(x) of sqrt, during the forward pass.
    To the user they are part of the gradient, and what sets them apart is that only the gradient reads them.
    """
    uses: dict[Any, set[str]] = collections.defaultdict(set)

    def note(variables: Sequence[Any], directions: Sequence[set[str]]) -> None:
        for var, found in zip(variables, directions, strict=True):
            if not isinstance(var, Literal):
                uses[var] |= found

    note(block.jaxpr.outvars, result_uses)
    for node in reversed(block.nodes):
        eqn = node.eqn
        transforms = node.region.transforms
        out = [uses[var] for var in eqn.outvars]
        backward = "transpose" in transforms or ("jvp" in transforms and set().union(*out) == {"backward"})
        node.operation = dataclasses.replace(node.operation, backward=backward)
        own = {node.operation.direction}
        if eqn.primitive.name == "scan" and node.blocks:
            carried = scan_layout(eqn, node.blocks[0].jaxpr)[1]
            out = [own] * carried + out[carried:]
        if not node.blocks or eqn.primitive.name == "while":
            for inner in node.blocks:
                _find_backward(inner, [own] * len(inner.jaxpr.outvars))
            note(eqn.invars, [own] * len(eqn.invars))
            continue
        for inner in node.blocks:
            found = _find_backward(inner, out)
            note(eqn.invars, [own] * (len(eqn.invars) - len(found)) + found)
    return [uses[var] for var in block.jaxpr.invars]


def _name_operations(nodes: Sequence[JaxprNode]) -> None:
    """Give each operation a unique name, from its tracepoint, or else its scope, primitive and number."""
    taken: set[str] = set()
    marked: dict[int, list[str]] = collections.defaultdict(list)
    for node in nodes:
        operation = node.operation
        if node.eqn is None:
            name = operation.name
        elif operation.primitive != "tracepoint":
            parts = ["grad" * operation.backward, operation.scope, f"{operation.primitive}_{operation.index}"]
            name = "/".join(filter(None, parts))
        elif node.eqn.params["gradient"]:
            values = marked[node.eqn.params["serial"]]  # gradients come in the reverse order of their values
            name = f"{values.pop() if values else node.eqn.params['name']}/grad"
        else:
            name = node.eqn.params["name"] + "/recomputed" * is_recomputed(node)
        unique = name
        repeat = 1
        while unique in taken:
            repeat += 1
            unique = f"{name}_{repeat}"
        taken.add(unique)
        if operation.primitive == "tracepoint" and not (node.eqn.params["gradient"] or is_recomputed(node)):
            marked[node.eqn.params["serial"]].append(unique)
        node.operation = dataclasses.replace(operation, name=unique)


@functools.cache
def _file_kind(file: str) -> str:
    if file.startswith((_JAX, _PIPECTL)):
        return "runtime"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "runtime" if file.startswith(_STDLIB) else "user"


def _equation_site(traceback: Any, caller: SourceLine, boundary: str) -> SourceLine:
    """The innermost frame in the user's own files, or else `caller`: the site of the enclosing call.

    Frames of installed packages count only when there is nothing better. Frames from the file `boundary`
    outwards belong to whoever asked for the trace.
    """
    library = None
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_filename == boundary:
            break
        owner = _file_kind(code.co_filename)
        if owner == "user":
            return SourceLine(code.co_filename, traceback.code_addr2line(code, offset), installed=False)
        if owner == "library" and library is None:
            library = SourceLine(code.co_filename, traceback.code_addr2line(code, offset))
    return library if library and caller.installed else caller


def _definition_site(fn: Callable[..., Any]) -> SourceLine:
    """The line where `fn` is defined, unless it is part of JAX, pipectl or the standard library."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return _definition_site(fn.func)
    code = getattr(fn, "__code__", None)
    if code is None or _file_kind(code.co_filename) == "runtime":
        return SourceLine()
    return SourceLine(code.co_filename, code.co_firstlineno)
