"""Which fields of a batch each output of a step depends on, and how, as the step's jaxpr shows it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from pipeline.tracing.primitives import COPYING

Fields = frozenset[str]

_COMPARING = frozenset(("eq", "ne", "lt", "le", "gt", "ge"))
# After these, a zero is still a zero or has added nothing.
_KEEPING_ZERO = (COPYING - {"gather"}) | frozenset(
    ("convert_element_type", "mul", "div", "neg", "abs", "sign", "square", "reduce_sum", "dot_general")
)


class Flow(NamedTuple):
    """What has gone into a value.

    It depends on the fields in `reads`, and on the state if it is `learned`. Of those fields, `plain` have
    only been moved, scaled or summed, so that their zeros count for nothing, and `counted` have been through
    an operation in which they do count. `masks` have selected among other values. `placed` leaves out those
    that have only been added up on their own, which says how many rows are real, but not which.
    """

    reads: Fields = frozenset()
    plain: Fields = frozenset()
    counted: Fields = frozenset()
    masks: Fields = frozenset()
    placed: Fields = frozenset()
    learned: bool = False

    @classmethod
    def of_field(cls, path: str) -> Flow:
        field = frozenset([path])
        return cls(reads=field, plain=field, placed=field)


class Loss(NamedTuple):
    """The fields that a prediction is scored against, and those that multiply values from other fields.

    They are not part of a flow, since the loss itself often reaches no output, and only its gradient does.
    """

    targets: set[str]
    weights: set[str]


def joined(flows: Sequence[Flow]) -> Flow:
    return functools.reduce(_join, flows, Flow())


def _join(one: Flow, other: Flow) -> Flow:
    return one if one == other else Flow(*(a | b for a, b in zip(one, other, strict=True)))  # type: ignore[operator]


def follow(jaxpr: Any, inputs: Sequence[Flow], loss: Loss) -> list[Flow]:
    """The flow of each output of `jaxpr`, given those of its inputs. It adds to `loss` what it finds."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def flow_of(var: Any) -> Flow:
        return Flow() if isinstance(var, Literal) else known.get(var, Flow())

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _outputs(eqn, [*map(flow_of, eqn.invars)], loss), strict=True))
    return [*map(flow_of, jaxpr.outvars)]


def _outputs(eqn: Any, inputs: list[Flow], loss: Loss) -> list[Flow]:
    name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name == "cond":
        branches = [follow(body, inputs[1:], loss) for body in bodies]
        return [joined([inputs[0], *each]) for each in zip(*branches, strict=True)]
    if name == "scan":
        return _scanned(eqn, bodies[0], inputs, loss)
    if [(len(body.invars), len(body.outvars)) for body in bodies] == [(len(inputs), len(eqn.outvars))]:
        return follow(bodies[0], inputs, loss)
    flow = joined(inputs)
    if bodies and not name.startswith("scatter"):  # Nothing is known of it, so it may mask with anything.
        flow = flow._replace(masks=flow.reads)
    elif flow.reads:
        flow = _operation(eqn, inputs, flow)
        loss.targets.update(_scored_against(eqn, inputs))
        for one, other in (inputs, inputs[::-1]) if name in ("mul", "dot_general") else ():
            if not one.learned and other.reads - one.reads:
                loss.weights.update(one.plain)
    return [flow] * len(eqn.outvars)


def _scanned(eqn: Any, body: Any, inputs: list[Flow], loss: Loss) -> list[Flow]:
    """Only what is scanned over has an axis more outside the body. The carry comes just before it."""
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.outvars, body.outvars, strict=True))
    stop = sum(a.aval.ndim == b.aval.ndim for a, b in zip(eqn.invars, body.invars, strict=True))
    while True:
        outputs = follow(body, inputs, loss)
        carry = [*map(_join, inputs[stop - carried : stop], outputs)]
        if carry == inputs[stop - carried : stop]:
            return [*carry, *outputs[carried:]]
        inputs = [*inputs[: stop - carried], *carry, *inputs[stop:]]


def _operation(eqn: Any, inputs: list[Flow], flow: Flow) -> Flow:
    name = eqn.primitive.name
    if _masks(eqn, inputs):
        users = inputs[:1] if name == "select_n" else [each for each in inputs if not each.learned]
        flow = flow._replace(masks=flow.masks | joined(users).plain)
    if name == "reduce_sum" and len(flow.reads) == 1 and not flow.learned and not eqn.outvars[0].aval.ndim:
        flow = flow._replace(placed=frozenset())
    elif name in _COMPARING and len(flow.reads) == 1:
        flow = flow._replace(placed=flow.reads)
    averages = name == "div" and isinstance(eqn.invars[1], Literal) and eqn.invars[0].aval.ndim < 2
    if name in _KEEPING_ZERO and not averages:
        return flow
    # A value with fewer axes than a batch of sequences has been summed already.
    counted = [
        each.plain for each, var in zip(inputs, eqn.invars, strict=True) if var.aval.ndim > 1 or averages
    ]
    return flow._replace(plain=frozenset(), counted=flow.counted.union(*counted))


def _scored_against(eqn: Any, inputs: list[Flow]) -> Fields:
    """The fields that pick from, or are subtracted from, what the model has made of the batch."""
    scores = eqn.primitive.name in ("gather", "sub", "mul") and any(f.learned and f.reads for f in inputs)
    if not scores or "transpose(" in str(eqn.source_info.name_stack):
        return frozenset()
    pairs = zip(inputs, eqn.invars, strict=True)
    return joined([flow for flow, var in pairs if not flow.learned and var.aval.ndim > 1]).reads


def _masks(eqn: Any, inputs: list[Flow]) -> bool:
    """Whether the operation uses a field to tell some values from others."""
    name = eqn.primitive.name
    if name in _COMPARING:
        limit = eqn.invars[1]
        wraps_index = name == "lt" and isinstance(limit, Literal) and limit.val == 0
        one_hot = name == "eq" and all(var.aval.size > 1 for var in eqn.invars)
        return not wraps_index and not one_hot
    if name == "convert_element_type":
        return bool(eqn.outvars[0].aval.dtype == np.bool_)
    return name in ("select_n", "sign", "min")
