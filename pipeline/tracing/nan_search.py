"""`explain`: follows a non-finite result back to its operation, and to its row of the batch.

The first non-finite tensor of a program is seldom the cause: masks and unselected branches hold plenty. So
each non-finite element is tagged with the operation that made it. A tag travels with its element and is
dropped with it, and only the tags that reach the result count.

A tag is 0 for a finite element. Otherwise its high bits are its kind, and its low bits count down with the
operation's number: the largest of several tags is the most serious, and among those the earliest.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.errors import DefinitionError
from pipeline.tracing.arrays import all_finite, is_inexact, is_measurable, is_numeric, uniform, varying_axes
from pipeline.tracing.blame import Blame, Operand
from pipeline.tracing.interpreter import Notes, Probe, Value, bind, compile_side_run
from pipeline.tracing.primitives import COPYING, ELEMENTWISE, REDUCING
from pipeline.tracing.program import JaxprNode, Program, TracedCall
from pipeline.tracing.statistics import Moments


def explain(
    fn: Callable[..., Any],
    *args: Any,
    batch_argnum: int | None = None,
    watch: Callable[[Any], Any] | None = None,
) -> Blame | None:
    """Says where the NaN or infinity in `fn(*args)` came from, or returns None if the result is finite.

    `watch` picks the part of the result that matters, such as `lambda result: result[0]`. With
    `batch_argnum`, the rows of that argument are searched for the cause. No argument is donated.
    """
    if batch_argnum is not None and not 0 <= batch_argnum < len(args):
        raise DefinitionError(f"batch_argnum is {batch_argnum}, but there are {len(args)} arguments")
    return explain_call(fn, TracedCall(args, {}), batch_argnum, watch)


def explain_call(
    fn: Callable[..., Any],
    call: TracedCall,
    batch_argnum: int | None = None,
    watch: Callable[[Any], Any] | None = None,
) -> Blame | None:
    program = Program(fn, call)
    places = program.result(range(len(program.outputs)))
    watched = [place for place in jax.tree.leaves(watch(places) if watch else places) if type(place) is int]

    def worst_tags(results: list[Value], *_: Any) -> Any:
        tags = [results[place].tag for place in watched]
        return jnp.array([0 if tag is None else jnp.max(tag, initial=0) for tag in tags], np.int32)

    tags = np.asarray(compile_side_run(program, OriginProbe(), worst_tags)(*call.arrays))
    if not tags.any():
        return None
    reached = [program.outputs[place].operation.name for place, tag in zip(watched, tags, strict=True) if tag]
    blame = _account(program, call, int(tags.max()), tuple(reached))
    if batch_argnum is None:
        return blame
    return dataclasses.replace(blame, rows=_guilty_rows(program, call, batch_argnum, watched, blame))


def _account(program: Program, call: TracedCall, tag: int, outputs: tuple[str, ...]) -> Blame:
    iteration, cause, inputs = _witness(program, call, tag)
    became_nan = None
    # An infinity that was written as a constant is a mask; the fault is then where it turned into NaN.
    if decode(tag)[0] == NAN and decode(cause)[0] == INF:
        became_nan, tag = program.nodes[decode(tag)[1]].operation, cause
        iteration, _, inputs = _witness(program, call, tag)
    kind, index = decode(tag)
    operation = program.nodes[index].operation
    return Blame(
        operation=operation,
        kind="nan" if kind >= CONSTANT_NAN else "inf",
        code=linecache.getline(operation.file or "", operation.line or 0).strip(),
        inputs=inputs,
        outputs=outputs,
        constant=kind in (CONSTANT_INF, CONSTANT_NAN),
        became_nan=became_nan,
        iteration=iteration,
    )


def _witness(program: Program, call: TracedCall, tag: int) -> tuple[int | None, int, tuple[Operand, ...]]:
    kind, index = decode(tag)
    if kind in (CONSTANT_INF, CONSTANT_NAN):
        return None, 0, ()
    witness = OperandProbe(program.nodes[index], tag)
    return witness.read(compile_side_run(program, witness, lambda _, rows, __: rows[0])(*call.arrays))


def _guilty_rows(
    program: Program, call: TracedCall, argnum: int, watched: Sequence[int], blame: Blame
) -> tuple[int, ...]:
    start, stop = (sum(map(is_numeric, jax.tree.leaves(call.args[:end]))) for end in (argnum, argnum + 1))
    batch = call.arrays[start:stop]
    if not batch_size(batch) or not all(getattr(leaf, "is_fully_addressable", True) for leaf in batch):
        return ()
    healthy = compile_side_run(
        program, Probe(), lambda results, *_: all_finite([results[place].array for place in watched])
    )
    rows = find_rows(batch, lambda trial: not healthy(*call.arrays[:start], *trial, *call.arrays[stop:]))
    if not rows and start <= blame.operation.index < stop:
        # There was no healthy row to try, as in a batch of one, but the value came in with the batch.
        leaf = np.asarray(call.arrays[blame.operation.index])
        if leaf.shape[:1] == (batch_size(batch),):
            bad = np.isnan(leaf) if blame.kind == "nan" else np.isinf(leaf)
            rows = tuple(np.flatnonzero(bad.reshape(len(leaf), -1).any(axis=1)).tolist())
    return rows if len(rows) <= MOST_ROWS else ()


CONSTANT_INF, INF, CONSTANT_NAN, NAN = range(1, 5)
_BITS = 24
_LAST = (1 << _BITS) - 1
_ANY_NAN = CONSTANT_NAN << _BITS
_HEAD, _OPERAND = 4, 5  # a witness's row: found, runs, the cause's kind and operation; then each operand


def encode(kind: int, operation: int) -> np.int32:
    return np.int32(kind << _BITS | _LAST - operation)


def decode(tag: Any) -> tuple[Any, Any]:
    return tag >> _BITS, _LAST - (tag & _LAST)


class OriginProbe(Probe):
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


class OperandProbe(OriginProbe):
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


MOST_ROWS = 8  # with more bad rows than this, the cause is not in single records
_DONOR_TRIALS = 32


def batch_size(leaves: Sequence[Any]) -> int:
    """The commonest length of the leaves' first axes."""
    lengths = collections.Counter(np.shape(leaf)[0] for leaf in leaves if np.ndim(leaf))
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def find_rows(leaves: Sequence[Any], fails: Callable[[list[Any]], bool]) -> tuple[int, ...]:
    """The rows that each bring the fault about, and without which it goes away. Of equal rows, the first."""
    size = batch_size(leaves)
    columns = {
        place: np.asarray(leaf)
        for place, leaf in enumerate(leaves)
        if np.shape(leaf)[:1] == (size,) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }
    seen: dict[bytes, int] = {}
    contents = (b"".join(column[row].tobytes() for column in columns.values()) for row in range(size))
    first_copy = np.array([seen.setdefault(content, row) for row, content in enumerate(contents)])
    distinct = list(seen.values())

    def fails_with(kept: Sequence[int], donors: Sequence[int]) -> bool:
        order = np.where(np.isin(first_copy, kept), np.arange(size), np.resize(donors, size))
        trial = list(leaves)
        for place, column in columns.items():
            trial[place] = column[order]
            if getattr(leaves[place], "committed", False):
                trial[place] = jax.device_put(trial[place], leaves[place].sharding)
        return fails(trial)

    donors = next((part for part in _parts(distinct) if not fails_with(part, part)), None)
    if donors is None:
        return ()
    guilty: list[int] = []
    suspects = [sorted(set(distinct) - set(donors))]
    while suspects and len(guilty) <= MOST_ROWS:
        group = suspects.pop()
        if not fails_with([*group, *donors], donors):
            continue
        if len(group) == 1:
            guilty += group
        else:
            suspects += [group[len(group) // 2 :], group[: len(group) // 2]]
    if not 0 < len(guilty) <= MOST_ROWS or fails_with(sorted(set(distinct) - set(guilty)), donors):
        return ()
    return tuple(guilty)


def _parts(rows: list[int]) -> Iterator[list[int]]:
    """Halves, then quarters and so on: a large healthy part disturbs the batch's statistics the least."""
    groups = collections.deque([rows])
    for _ in range(_DONOR_TRIALS // 2):
        if groups and len(group := groups.popleft()) > 1:
            halves = [group[: len(group) // 2], group[len(group) // 2 :]]
            groups += [half for half in halves if len(half) > 1]
            yield from halves
