"""Gives each operation of a program its direction, and then its name."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from pipeline.tracing.nodes import JaxprBlock, JaxprNode, is_recomputed, scan_layout


def find_backward(block: JaxprBlock, result_uses: Sequence[set[str]]) -> list[set[str]]:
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
        eqn, transforms = node.eqn, node.region.transforms
        out = [uses[var] for var in eqn.outvars]
        backward = "transpose" in transforms or ("jvp" in transforms and set().union(*out) == {"backward"})
        node.operation = dataclasses.replace(node.operation, backward=backward)
        own = {node.operation.direction}
        if eqn.primitive.name == "scan" and node.blocks:
            carried = scan_layout(node)[1]
            out = [own] * carried + out[carried:]
        if not node.blocks or eqn.primitive.name == "while":
            for inner in node.blocks:
                find_backward(inner, [own] * len(inner.jaxpr.outvars))
            note(eqn.invars, [own] * len(eqn.invars))
            continue
        for inner in node.blocks:
            found = find_backward(inner, out)
            note(eqn.invars, [own] * (len(eqn.invars) - len(found)) + found)
    return [uses[var] for var in block.jaxpr.invars]


def name_operations(nodes: Sequence[JaxprNode]) -> None:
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
        unique, repeat = name, 1
        while unique in taken:
            repeat += 1
            unique = f"{name}_{repeat}"
        taken.add(unique)
        if operation.primitive == "tracepoint" and not (node.eqn.params["gradient"] or is_recomputed(node)):
            marked[node.eqn.params["serial"]].append(unique)
        node.operation = dataclasses.replace(operation, name=unique)
