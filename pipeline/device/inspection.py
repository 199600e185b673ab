"""Connects the training step to the tracer: logs its graph and tensors, and finds the record behind a NaN."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from pipeline.data.batches import Batching
from pipeline.data.keys import Key, Keys
from pipeline.definition.context import Context
from pipeline.device.padding.tokens import Sequences, arrays_of, find_sequences, token_padding
from pipeline.device.state import Model, dotted
from pipeline.device.step import TrainStep
from pipeline.events.graphs import jaxpr_nodes
from pipeline.tracing.nan_search import batch_size

if TYPE_CHECKING:
    from pipeline.tracing import Blame
    from pipeline.tracing.steps import StepTracer


class Inspector:
    """Logs the training step's graph and tensors, and explains a step that turns the state non-finite.

    Nothing here changes the step that trains: the tracer runs a copy of its own.
    """

    def __init__(self, model: Model, step: TrainStep, context: Context) -> None:
        self._model = model
        self._step = step
        self._context = context
        options = self._options = context.tracing
        self.checks_numerics = bool(options and options.check_numerics)
        self._every = options.every if options and options.mode else None
        self._graph_logged = False
        self._tracer: StepTracer | None = None

    def before_step(self, number: int, batch: Any) -> None:
        """Log the graph before the first step, and start a trace if one is due."""
        log = self._context.log
        if log is None:
            if self._every is not None and self._context.run_dir is None:
                self._context.warn("traces are kept in the run's folder, so none is taken without run_dir")
            return
        if not self._graph_logged and not self._step.jit_disabled:
            self._graph_logged = True
            # The call that follows finds this trace in JAX's cache.
            traced = self._step.jitted.trace(self._model.arrays, batch, self._step.number(number))
            hide = self._context.redact_name
            nodes = [
                (hide(name), op, [*map(hide, inputs)], hide(detail))
                for name, op, inputs, detail in jaxpr_nodes(traced.jaxpr)
            ]
            log.graph(nodes, name="step")
        if self._every is not None and number % self._every == 0:
            with jax.disable_jit(False):
                self._step_tracer().before_step(number, *self._arguments(number, self._model.arrays, batch))

    def explain(
        self,
        number: int,
        arrays: list[Any],
        batch: Any,
        key: Key,
        deliberate: Collection[str],
        fails: Callable[[Any], bool],
    ) -> Blame | None:
        """Find how step `number` turns `arrays` non-finite. With a run folder, save that in `failure/`.

        `deliberate` names the leaves whose infinities are allowed. `fails` tries the step on another batch.
        """
        records = functools.partial(
            _records_at_fault, batch=batch, key=key, context=self._context, fails=fails
        )
        with jax.disable_jit(False):
            arguments = self._arguments(number, arrays, batch)
            return self._step_tracer().explain(
                number, *arguments, records=records, ignore=map(_slashed, deliberate)
            )

    def flush(self) -> None:
        """Waits until every trace is stored and logged."""
        if self._tracer is not None:
            self._tracer.close()

    def _arguments(self, number: int, arrays: list[Any], batch: Any) -> tuple[Any, Any, Any]:
        return self._named(arrays), batch, self._step.key(number)

    def _named(self, arrays: list[Any]) -> Any:
        if self._model.structure.paths == [""]:
            return arrays[0]
        return collections.OrderedDict(zip(map(_slashed, self._model.structure.paths), arrays, strict=True))

    def _step_tracer(self) -> StepTracer:
        if self._tracer is None:
            from pipeline.tracing.steps import StepTracer

            layout = self._model.structure
            function = self._step.function
            context = self._context

            # Pass only the state's arrays, or the tracer would treat a module's numeric settings as arrays
            # too.
            @functools.wraps(function)
            def step(state: Any, batch: Any, key: Any) -> Any:
                after, metrics = function(layout.build(jax.tree.leaves(state)), batch, key)
                return self._named(layout.arrays(after)), dict(metrics)

            self._tracer = StepTracer(
                step,
                self._options,
                run_dir=context.run_dir,
                log=context.log,
                redact=context.redact,
                redact_name=context.redact_name,
            )
        return self._tracer


def _slashed(path: str) -> str:
    return path.replace(".", "/")


def _records_at_fault(
    rows: Sequence[int], *, batch: Any, key: Key, context: Context, fails: Callable[[Any], bool]
) -> list[str]:
    """Name the records that `rows` of `batch` came from. `fails` tries the step on another batch."""
    size = batch_size(jax.tree.leaves(batch))
    batching = context.batching
    members = key.members
    if members is None or batching is None:
        return [f"row {row} of the item at {key}" for row in rows]
    # A stage after the batching may have added or dropped rows, and then they cannot be matched.
    if size not in (len(members), *_padded_sizes(batching)) or any(row >= len(members) for row in rows):
        return [f"one of {key}"] if rows else []
    padding = token_padding(context.upstream.nodes())
    if padding is None or padding.segments is None:
        records = [str(members[row]) for row in rows]
    else:
        groups = find_sequences(arrays_of(batch), padding, batching.edited)
        records = []
        # A batch of one row has no healthy row to compare with, so compare that row's documents instead.
        for row in (suspects := rows or [0] * (size == 1)):
            documents = members[row].members or members.take(range(row, row + 1))
            failing = _failing_documents(documents, batch, groups[0], row, suspects, fails) if groups else []
            if failing and (rows or len(failing) < len(documents)):
                records += [str(documents[i]) for i in failing]
            elif rows:
                records.append("one of " * (len(documents) > 1) + ", ".join(map(str, documents)))
    doubt = "unless a function has reordered the batch, " if batching.edited else ""
    return [doubt + record for record in records]


def _padded_sizes(batching: Batching) -> tuple[int | None, ...]:
    return (batching.size, *batching.padded_to) if batching.mask_field is not None else ()


def _failing_documents(
    documents: Keys,
    batch: Any,
    packed: Sequences,
    row: int,
    rows: Sequence[int],
    fails: Callable[[Any], bool],
) -> list[int]:
    """Return the indices of the documents in the packed `row` that each make the step fail.

    To test a document, the step is run with each of `rows` filled with copies of it.
    """
    if packed.axis != 1:
        return []
    segments = np.asarray(arrays_of(batch)[packed.markers[0]])[row]

    def filled_with(places: Any, path: Any, leaf: Any) -> Any:
        if dotted(path) not in packed.fields:
            return leaf
        values = np.array(leaf)
        length = values.shape[1]
        values[list(rows)] = values[row][np.resize(places, length).clip(max=length - 1)]
        return jax.device_put(values, leaf.sharding)

    return [
        i
        for i in range(len(documents))
        if (places := np.flatnonzero(segments == i + 1)).size
        and fails(jax.tree.map_with_path(functools.partial(filled_with, places), batch))
    ]
