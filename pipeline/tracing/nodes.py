"""The parts of a program: operations, the blocks that hold them, and what surrounds each."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from pipeline.tracing.report import Operation
from pipeline.tracing.sites import Site


@dataclasses.dataclass(frozen=True)
class Region:
    """What surrounds an operation."""

    scope: tuple[str, ...] = ()
    transforms: frozenset[str] = frozenset()
    site: Site = dataclasses.field(default_factory=Site)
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
    """A jaxpr. `span` numbers its operations, nested ones included, and `owner` the one that holds it."""

    jaxpr: Any
    consts: Sequence[Any]
    nodes: Sequence[JaxprNode]
    region: Region
    span: range
    owner: int | None


def scan_layout(node: JaxprNode) -> tuple[int, int]:
    """How many constants and carried values a scan has, by rank: its parameters differ between versions."""

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = [[getattr(var.aval, "ndim", 0) for var in side] for side in (outer, inner)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    body = node.blocks[0].jaxpr
    carried = unsliced(node.eqn.outvars, body.outvars)
    return unsliced(node.eqn.invars, body.invars) - carried, carried


def is_recomputed(node: JaxprNode) -> bool:
    return "rematted_computation" in node.region.transforms
