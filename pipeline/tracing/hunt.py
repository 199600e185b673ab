"""Follows a non-finite result back to its operation, and to its row of the batch."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.errors import DefinitionError
from pipeline.tracing.blame import Blame, Operand
from pipeline.tracing.calls import TracedCall
from pipeline.tracing.finite import all_finite
from pipeline.tracing.interpreter import Probe, Value, compile_side_run
from pipeline.tracing.origins import CONSTANT_INF, CONSTANT_NAN, INF, NAN, Tagger, Witness, decode
from pipeline.tracing.program import Program
from pipeline.tracing.rows import MOST_ROWS, batch_size, find_rows
from pipeline.tracing.trees import is_numeric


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

    tags = np.asarray(compile_side_run(program, Tagger(), worst_tags)(*call.arrays))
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
    witness = Witness(program.nodes[index], tag)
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
