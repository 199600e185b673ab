"""Reads a step's jaxpr to find which fields of the batch each output depends on, and how."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pipeline.device.state import dotted
from pipeline.tracing.primitives import COPYING, ELEMENTWISE, scan_layout

Fields = frozenset[str]

_COMPARING = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
_BROADCASTING = ELEMENTWISE | _COMPARING | {"broadcast_in_dim", "and", "or"}
# After these, a zero is still a zero or has added nothing.
_KEEPING_ZERO = (COPYING - {"gather"}) | frozenset(
    ("convert_element_type", "mul", "div", "neg", "abs", "sign", "square", "reduce_sum", "dot_general")
)


class Comparison(NamedTuple):
    """A comparison of a field with a constant of zero or less. It masks padding only for some pad values."""

    field: str
    comparison: str
    limit: float

    def singles_out(self, values: Any) -> bool:
        """Return True if the comparison treats any of `values` differently from an ordinary token id."""
        compare = getattr(operator, self.comparison)
        return bool(np.any(compare(values, self.limit) != compare(1, self.limit)))


class Flow(NamedTuple):
    """Which fields of the batch have gone into a value, and how. Each set holds the paths of fields.

    Attributes:
        reads: All the fields that it depends on.
        plain: Those that have only been moved, scaled or summed, so that their zeros add nothing.
        counted: Those that have been through an operation in which zeros do count.
        masks: Those that have selected among other values.
        placed: Those whose positions still matter. A mask that is only summed says how many rows are real,
            but not which, and so is not among them. Nor are the `paired`.
        paired: Those that have only made a mask over pairs of tokens, as for attention.
        tests: The comparisons of fields with zero or less.
        targets: Those that a prediction has been scored against.
        indices: Those that have picked entries from a prediction.
        weights: Those that have multiplied values from other fields.
        means: For each mean that was taken: the field, the rank of the sum, and the divisor.
        learned: Whether it depends on the state.
    """

    reads: Fields = frozenset()
    plain: Fields = frozenset()
    counted: Fields = frozenset()
    masks: Fields = frozenset()
    placed: Fields = frozenset()
    paired: Fields = frozenset()
    tests: frozenset[Comparison] = frozenset()
    targets: Fields = frozenset()
    indices: Fields = frozenset()
    weights: Fields = frozenset()
    means: frozenset[tuple[str, int, float]] = frozenset()
    learned: bool = False

    @classmethod
    def of_field(cls, path: str) -> Flow:
        field = frozenset([path])
        return cls(reads=field, plain=field, placed=field)

    def scored_as(self, other: Flow) -> Flow:
        return self._replace(
            targets=other.targets, indices=other.indices, weights=other.weights, means=other.means
        )


def flows_of(jaxpr: Any, state: Sequence[Any], batch: Any) -> tuple[list[Flow], Flow]:
    """Analyse the jaxpr of a function of `state` and `batch`.

    Returns the `Flow` of each output, and one merged `Flow` for all its intermediate values.

    The second is needed because a loss often reaches no output: only its gradient does.
    """
    inputs = [Flow(learned=True)] * len(state)
    inputs += [Flow.of_field(dotted(path)) for path, _ in jax.tree.leaves_with_path(batch)]
    seen: set[Flow] = set()
    outputs = _follow(jaxpr, inputs + [Flow()] * (len(jaxpr.in_avals) - len(inputs)), seen)
    return outputs, joined([*seen])


def joined(flows: Sequence[Flow]) -> Flow:
    """Merge `flows` into the flow of a value that depends on all of them."""
    return functools.reduce(_join, flows, Flow())


def _join(one: Flow, other: Flow) -> Flow:
    return one if one == other else Flow(*(a | b for a, b in zip(one, other, strict=True)))  # type: ignore[operator]


def _follow(jaxpr: Any, inputs: Sequence[Flow], seen: set[Flow]) -> list[Flow]:
    """Return the flows of a jaxpr's outputs, and add those of its intermediate values to `seen`."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def flow_of(var: Any) -> Flow:
        return Flow() if isinstance(var, Literal) else known.get(var, Flow())

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _outputs(eqn, [*map(flow_of, eqn.invars)], seen), strict=True))
    return [*map(flow_of, jaxpr.outvars)]


def _outputs(eqn: Any, inputs: list[Flow], seen: set[Flow]) -> list[Flow]:
    """The flows of one equation's outputs."""
    name = eqn.primitive.name
    bodies = list(jaxprs_in_params(eqn.params))
    if name == "cond":
        branches = [_follow(body, inputs[1:], seen) for body in bodies]
        return [joined([inputs[0], *each]) for each in zip(*branches, strict=True)]
    if name == "scan":
        return _scanned(eqn, bodies[0], inputs, seen)
    if [(len(body.invars), len(body.outvars)) for body in bodies] == [(len(inputs), len(eqn.outvars))]:
        return _follow(bodies[0], inputs, seen)
    flow = joined(inputs)
    if bodies and not name.startswith("scatter"):  # The body is opaque, so assume that any field may mask.
        flow = flow._replace(masks=flow.reads)
    elif flow.reads:
        inputs = _as_used(eqn, inputs)
        flow = _scored(eqn, inputs, _operation(eqn, inputs, joined(inputs)))
        seen.add(flow)
    return [flow] * len(eqn.outvars)


def _as_used(eqn: Any, inputs: list[Flow]) -> list[Flow]:
    """Return `inputs`, adjusted so that attention masks and label clipping do not count as loss masks."""
    shape: tuple[int, ...] = getattr(eqn.outvars[0].aval, "shape", ()) if eqn.outvars else ()
    if len(shape) > 2 and shape[-1] == shape[-2] > 1 and eqn.primitive.name in _BROADCASTING:
        for flow, var in zip(inputs, eqn.invars, strict=True):
            if flow.reads and not flow.learned and var.aval.shape[-2:] == (1, shape[-1]):
                return [each if each.learned else Flow(each.reads, paired=each.reads) for each in inputs]
    whole = eqn.primitive.name == "select_n" and jnp.issubdtype(eqn.outvars[0].aval.dtype, np.integer)
    if whole and inputs[0].reads == joined(inputs[1:]).reads:
        # Replacing negative labels only makes them valid indices; it does not mask them.
        tests = frozenset(test for test in inputs[0].tests if test.singles_out(0))
        return [inputs[0]._replace(tests=tests), *inputs[1:]]
    return inputs


def _scanned(eqn: Any, body: Any, inputs: list[Flow], seen: set[Flow]) -> list[Flow]:
    """Return the flows of a scan's outputs, by following its body until the carry's flows stop changing."""
    fixed, carried = scan_layout(eqn, body)
    stop = fixed + carried
    while True:
        outputs = _follow(body, inputs, seen)
        carry = [*map(_join, inputs[fixed:stop], outputs)]
        if carry == inputs[fixed:stop]:
            return [*carry, *outputs[carried:]]
        inputs = [*inputs[:fixed], *carry, *inputs[stop:]]


def _operation(eqn: Any, inputs: list[Flow], flow: Flow) -> Flow:
    """Update `flow`, the join of `inputs`, for what the primitive does: compare, mask, sum or average."""
    name = eqn.primitive.name
    limit: Any = eqn.invars[-1].val if isinstance(eqn.invars[-1], Literal) else None
    if name in _COMPARING and limit is not None and np.real(limit) <= 0 and not flow.learned:
        flow = flow._replace(
            tests=flow.tests | {Comparison(field, name, float(np.real(limit))) for field in flow.plain}
        )
    elif _masks(eqn):
        users = inputs[:1] if name == "select_n" else [each for each in inputs if not each.learned]
        flow = flow._replace(masks=flow.masks | joined(users).plain)
    if name == "reduce_sum" and len(flow.reads) == 1 and not flow.learned and not eqn.outvars[0].aval.ndim:
        flow = flow._replace(placed=frozenset())
    elif name in _COMPARING and len(flow.reads) == 1:
        flow = flow._replace(placed=flow.reads - flow.paired)
    if (
        name.startswith("reduce_") and flow.paired and not flow.learned
    ):  # The reduction turns a mask over pairs of tokens into a mask over single tokens.
        flow = flow._replace(placed=flow.placed | flow.paired, masks=flow.masks | flow.paired)
    averages = name == "div" and limit is not None and eqn.invars[0].aval.ndim < 2
    if averages and "transpose(" not in str(eqn.source_info.name_stack):
        axes = eqn.invars[0].aval.ndim
        count = float(np.real(limit))
        flow = flow._replace(means=flow.means | {(field, axes, count) for field in flow.reads})
    if (name in _KEEPING_ZERO and not averages) or (name == "max" and limit == 0):
        return flow
    # A value with fewer axes than a batch of sequences has been summed already.
    counted = [
        each.plain for each, var in zip(inputs, eqn.invars, strict=True) if var.aval.ndim > 1 or averages
    ]
    return flow._replace(plain=frozenset(), counted=flow.counted.union(*counted))


def _scored(eqn: Any, inputs: list[Flow], flow: Flow) -> Flow:
    """Add to `flow` the fields that weight a value, or that index or are compared with a prediction."""
    name = eqn.primitive.name
    # The backward pass multiplies each layer's input by a gradient, which does not make that input a weight.
    if name not in ("mul", "dot_general", "gather", "sub", "eq") or "transpose(" in str(
        eqn.source_info.name_stack
    ):
        return flow
    for one, other in (inputs, inputs[::-1]) if name in ("mul", "dot_general") else ():
        if not one.learned and other.reads - one.reads:
            flow = flow._replace(weights=flow.weights | one.plain)
    if name == "dot_general" or not any(f.learned and f.reads for f in inputs):
        return flow
    pairs = zip(inputs, eqn.invars, strict=True)
    targets = joined([each for each, var in pairs if not each.learned and var.aval.ndim > 1]).placed
    indices = flow.indices | targets if name == "gather" else flow.indices
    return flow._replace(targets=flow.targets | targets, indices=indices)


def _masks(eqn: Any) -> bool:
    """Whether the operation uses a field to tell some values from others."""
    name = eqn.primitive.name
    if name in _COMPARING:
        return not (name == "eq" and all(var.aval.size > 1 for var in eqn.invars))  # That makes a one-hot.
    if name == "convert_element_type":
        return bool(eqn.outvars[0].aval.dtype == np.bool_)
    return name in ("select_n", "sign", "min")
