"""Graphs as TensorBoard draws them: lists of named nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pipeline.errors import did_you_mean


class GraphNode(NamedTuple):
    """One box of a graph. A "/" in `name` nests it in a group; `inputs` are other nodes' names."""

    name: str
    op: str
    inputs: Sequence[str] = ()
    detail: str = ""


def checked_nodes(nodes: Iterable[Sequence[Any]]) -> list[GraphNode]:
    """A private copy of the nodes, refused unless their names are unique and their inputs exist."""
    checked = []
    for given in nodes:
        node = GraphNode(*given) if isinstance(given, tuple | list) and 2 <= len(given) <= 4 else None
        if (
            node is None
            or not isinstance(node.inputs, tuple | list)
            or not all(isinstance(part, str) for part in (node.name, node.op, node.detail, *node.inputs))
        ):
            raise TypeError(f"a graph's node is (name, op, [names of inputs]), not {given!r}")
        checked.append(node._replace(inputs=tuple(node.inputs)))
    names = Counter(node.name for node in checked)
    for node in checked:
        if names[node.name] > 1:
            raise ValueError(f'the graph has {names[node.name]} nodes named "{node.name}"')
        for name in node.inputs:
            if name not in names:
                raise ValueError(
                    f'node "{node.name}" has the unknown input "{name}"; {did_you_mean(name, names)}'
                )
    return checked
