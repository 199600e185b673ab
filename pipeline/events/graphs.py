"""Graphs as TensorBoard draws them: lists of named nodes, given by the caller or made from a jaxpr."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pipeline.errors import did_you_mean

_CALLS = frozenset({"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"})
_CONTROL_FLOW = frozenset({"scan", "while", "cond", "shard_map"})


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


def jaxpr_nodes(jaxpr: Any) -> list[GraphNode]:
    """A node for each input, equation and output of what `jax.make_jaxpr` returned, for `EventLog.graph`.

    Nested functions, loop bodies, branches and named scopes become groups that open on a click.
    """
    drawing = _Drawing()
    jaxpr = _opened(jaxpr)
    inputs = [
        drawing.add("inputs/", label, "input", [], [variable])
        for label, variable in _labelled(jaxpr, "arg_names", jaxpr.invars)
    ]
    outputs = drawing.body(jaxpr, "", inputs)
    for (label, variable), source in zip(
        _labelled(jaxpr, "result_paths", jaxpr.outvars), outputs, strict=True
    ):
        drawing.add("outputs/", label, "output", [source], [variable])
    return drawing.nodes


class _Drawing:
    """The nodes of a jaxpr so far. A value is known by its node's name, or is None if it is a literal."""

    def __init__(self) -> None:
        self.nodes: list[GraphNode] = []
        self._uses: Counter[str] = Counter()

    def add(self, scope: str, label: str, op: str, inputs: list[str | None], results: list[Any]) -> str:
        name = self._unique(scope, label)
        shapes = ", ".join(variable.aval.str_short() for variable in results)
        self.nodes.append(GraphNode(name, op, tuple(dict.fromkeys(filter(None, inputs))), shapes))
        return name

    def body(self, jaxpr: Any, scope: str, inputs: list[Any]) -> list[str | None]:
        # By identity, because literals cannot be hashed.
        makers = {id(variable): name for variable, name in zip(jaxpr.invars, inputs, strict=False)}
        for variable in jaxpr.constvars:
            makers[id(variable)] = self.add(scope, "constant", "constant", [], [variable])
        for equation in jaxpr.eqns:
            scopes = filter(None, map(_plain, str(equation.source_info.name_stack).split("/")))
            operands = [makers.get(id(variable)) for variable in equation.invars]
            results = self._equation(equation, scope + "".join(f"{name}/" for name in scopes), operands)
            makers.update(zip(map(id, equation.outvars), results, strict=False))
        return [makers.get(id(variable)) for variable in jaxpr.outvars]

    def _equation(self, equation: Any, scope: str, operands: list[str | None]) -> list[str | None]:
        op = equation.primitive.name
        bodies = _bodies(equation.params) if op in _CALLS or op in _CONTROL_FLOW else []
        if bodies:
            scope = self._unique(scope, str(equation.params.get("name", op))) + "/"
        if op in _CALLS and len(bodies) == 1:
            return self.body(bodies[0][1], scope, operands)
        inputs = operands[:1] if op == "cond" else [] if bodies else operands
        for label, body in bodies:
            # A body takes the last operands, except that a loop's test has its constants at the front.
            front = equation.params.get("cond_nconsts", 0) if label == "cond_jaxpr" else 0
            taken = operands[:front] + operands[len(operands) - len(body.invars) + front :]
            inputs += self.body(body, f"{scope}{label}/" if len(bodies) > 1 else scope, taken)
        return [self.add(scope, op, op, inputs, equation.outvars)] * len(equation.outvars)

    def _unique(self, scope: str, label: str) -> str:
        name = base = scope + (_plain(label) or "value")
        while name in self._uses:
            self._uses[base] += 1
            name = f"{base}_{self._uses[base]}"
        self._uses[name] = 1
        return name


def _bodies(parameters: dict[str, Any]) -> list[tuple[str, Any]]:
    named: list[tuple[str, Any]] = []
    for key, value in parameters.items():
        named += (
            [(f"{key}_{n}", part) for n, part in enumerate(value)] if type(value) is tuple else [(key, value)]
        )
    return [(key, _opened(value)) for key, value in named if hasattr(value, "eqns")]


def _opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _labelled(jaxpr: Any, attribute: str, variables: list[Any]) -> list[tuple[str, Any]]:
    labels = getattr(jaxpr.debug_info, attribute, None)
    if not isinstance(labels, tuple) or len(labels) != len(variables):
        labels = ("",) * len(variables)
    return list(zip(labels, variables, strict=True))


def _plain(label: str) -> str:
    """Without the punctuation that means something in TensorBoard's node names: `x['w']` becomes `x.w`."""
    return re.sub(r"\W+", ".", label).strip(".")
