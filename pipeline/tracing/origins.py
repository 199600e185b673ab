"""The probe that tags each non-finite element with the operation that made it.

The first non-finite tensor of a program is seldom the culprit: masks and unselected branches hold plenty.
A tag travels with its element and is dropped with it, so only the tags that reach the result count.

A tag is 0 for a finite element. Otherwise its high bits are its kind, and its low bits count down with the
operation's number: the largest of several tags is the gravest, and among those the earliest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.tracing.blame import Operand
from pipeline.tracing.interpreter import Notes, Probe, Value, bind
from pipeline.tracing.moments import Moments
from pipeline.tracing.nodes import JaxprNode
from pipeline.tracing.placement import is_inexact, is_measurable, uniform, varying_axes
from pipeline.tracing.primitives import COPYING, ELEMENTWISE, REDUCING

CONSTANT_INF, INF, CONSTANT_NAN, NAN = range(1, 5)
_BITS = 24
_LAST = (1 << _BITS) - 1
_ANY_NAN = CONSTANT_NAN << _BITS
_HEAD, _OPERAND = 4, 5  # a witness's row: found, runs, the cause's kind and operation; then each operand


def encode(kind: int, operation: int) -> np.int32:
    return np.int32(kind << _BITS | _LAST - operation)


def decode(tag: Any) -> tuple[Any, Any]:
    return tag >> _BITS, _LAST - (tag & _LAST)


class Tagger(Probe):
    def constant(self, array: Any, reader: int) -> Value:
        if not is_inexact(jax.typeof(array)):
            return Value(array)
        if getattr(array, "is_fully_addressable", True) and np.isfinite(np.asarray(array)).all():
            return Value(array)
        return Value(array, _tag(array, encode(CONSTANT_NAN, reader), encode(CONSTANT_INF, reader)))

    def carried(self, value: Value) -> Value:
        if value.tag is None and is_inexact(jax.typeof(value.array)):
            return Value(value.array, jnp.zeros_like(value.array, dtype=np.int32))
        return value

    def observe(self, node: JaxprNode, inputs: list[Value], outputs: list[Any], notes: Notes) -> list[Value]:
        primitive, index = node.operation.primitive, node.operation.index
        if primitive == "output" or not any(map(is_inexact, node.avals)):
            return [Value(array) for array in outputs]
        nan, inf = encode(NAN, index), encode(INF, index)
        if primitive in COPYING and all(map(is_inexact, node.avals)) and _copyable(inputs):
            tags = self._copy(node, inputs)
            if primitive == "gather":  # it fills what is out of bounds with NaN
                tags = [jnp.where(tags[0] == 0, _tag(outputs[0], nan, inf), tags[0])]
            return [Value(*pair) for pair in zip(outputs, tags, strict=True)]
        values = []
        for array, aval in zip(outputs, node.avals, strict=True):
            tag = None
            if is_inexact(aval):
                nans, infs = inherited(node, inputs, array)
                tag = _tag(array, jnp.where(nans >= _ANY_NAN, nans, nan), jnp.where(infs > 0, infs, inf))
            values.append(Value(array, tag))
        return values

    def _copy(self, node: JaxprNode, inputs: list[Value]) -> list[Any]:
        carried = [self.carried(value) for value in inputs]
        operands = [value.array if value.tag is None else value.tag for value in carried]
        return bind(node.eqn, operands, **({"fill_value": 0} if "fill_value" in node.eqn.params else {}))


def _copyable(inputs: Sequence[Value]) -> bool:
    return all(is_measurable(jax.typeof(value.array)) for value in inputs)


def _tag(array: Any, if_nan: Any, if_inf: Any) -> Any:
    return jnp.where(jnp.isfinite(array), np.int32(0), jnp.where(jnp.isnan(array), if_nan, if_inf))


def inherited(node: JaxprNode, inputs: Sequence[Value], output: Any) -> tuple[Any, Any]:
    """The largest tag, and the largest tag of an infinity, among the elements that feed each of `output`."""
    primitive = node.operation.primitive

    def gather(tags: list[Any]) -> Any:
        if primitive in REDUCING:
            tags = [jnp.max(tag, node.eqn.params["axes"], initial=0) for tag in tags]
        elif primitive not in ELEMENTWISE:
            tags = [jnp.max(tag, initial=0) for tag in tags]
        largest = functools.reduce(jnp.maximum, tags) if tags else np.int32(0)
        crossed = _collective_axes(node) | (varying_axes(largest) - varying_axes(output))
        return jax.lax.pmax(largest, tuple(sorted(crossed))) if tags and crossed else largest

    tags = [value.tag for value in inputs if value.tag is not None]
    return gather(tags), gather([jnp.where(tag < _ANY_NAN, tag, 0) for tag in tags])


def _collective_axes(node: JaxprNode) -> frozenset[str]:
    params = node.eqn.params if node.eqn else {}
    named = jax.tree.leaves([params.get("axes"), params.get("axis_name")])
    return frozenset(axis for axis in node.region.manual if axis in named)


class Witness(Tagger):
    """Also notes one operation's inputs, at the first run in which it hands out the given tag."""

    def __init__(self, node: JaxprNode, tag: int) -> None:
        self._node, self._wanted = node, tag
        self._avals = [var.aval for var in node.eqn.invars] if node.eqn else list(node.avals)
        self._counts = Moments(["zero", "nan", "inf"])
        self.blank = np.zeros(_HEAD + _OPERAND * sum(map(is_measurable, self._avals)), self._counts.dtype)
        self.row_owners = [node.operation.index]

    def observe(self, node: JaxprNode, inputs: list[Value], outputs: list[Any], notes: Notes) -> list[Value]:
        values = super().observe(node, inputs, outputs, notes)
        if node is self._node:
            found: Any = False
            cause: Any = np.int32(0)
            for array, tag in values:
                if tag is not None:
                    made = tag == self._wanted
                    found |= made.any()
                    infs = jnp.where(made, inherited(node, inputs, array)[1], 0)
                    cause = jnp.maximum(cause, jnp.max(infs, initial=0))
            row = [found, 1, *decode(cause)]
            for array in [value.array for value in inputs] if node.eqn else outputs:
                row += self._summarise(jnp.asarray(array)) if is_measurable(jax.typeof(array)) else []
            cells = [uniform(jnp.asarray(cell, self.blank.dtype), node.region.manual) for cell in row]
            notes.rows.append(jnp.stack(cells)[None])
        return values

    def _summarise(self, x: Any) -> list[Any]:
        real = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(self.blank.dtype)
        low = jnp.min(real, where=jnp.isfinite(real), initial=np.inf)
        high = jnp.max(real, where=jnp.isfinite(real), initial=-np.inf)
        return [low, high, *self._counts.measure(x)[1:]]

    def merge(self, earlier: Any, later: Any) -> Any:
        counted = later.at[..., 1].add(earlier[..., 1])
        return jnp.where(earlier[..., :1] > 0, earlier, counted)

    def read(self, row: Any) -> tuple[int | None, int, tuple[Operand, ...]]:
        """The iteration, the tag of the infinity that fed the operation (or 0), and its inputs."""
        found, runs, kind, source, *cells = np.asarray(row).tolist()
        if not found:
            return None, 0, ()
        operands = []
        for position, aval in enumerate(filter(is_measurable, self._avals)):
            low, high, *counts = cells[position * _OPERAND : (position + 1) * _OPERAND]
            low, high = (low, high) if low <= high else (None, None)
            operands.append(Operand(aval.shape, str(aval.dtype), low, high, *map(int, counts)))
        region = self._node.region
        iteration = int(runs) - 1 if region.looped and not region.manual else None
        return iteration, int(encode(int(kind), int(source))) if kind else 0, tuple(operands)
