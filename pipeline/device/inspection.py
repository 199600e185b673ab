"""Looking into the training step from the side: its graph, its tensors, and the origin of a NaN."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import jax

from pipeline.data.keys import Key
from pipeline.definition.context import Context
from pipeline.device.culprits import records_at_fault
from pipeline.device.state import Model
from pipeline.device.step import TrainStep
from pipeline.events.jaxpr import jaxpr_nodes

if TYPE_CHECKING:
    from pipeline.tracing import Blame
    from pipeline.tracing.steps import StepTracer


class Inspector:
    """Nothing here changes the step that trains: the tracer runs a copy of its own."""

    def __init__(self, model: Model, step: TrainStep, context: Context) -> None:
        self._model, self._step, self._context = model, step, context
        options = self._options = context.tracing
        self.checks_numerics = bool(options and options.check_numerics)
        self._every = options.every if options and options.mode else None
        self._drawn = False
        self._tracer: StepTracer | None = None

    def before_step(self, number: int, batch: Any) -> None:
        log = self._context.log
        if log is None:
            if self._every is not None and self._context.run_dir is None:
                self._context.warn("traces are kept in the run's folder, so none is taken without run_dir")
            return
        if not self._drawn and not self._step.eager:
            self._drawn = True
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
                self._opened().before_step(number, *self._arguments(number, self._model.arrays, batch))

    def explain(
        self,
        number: int,
        arrays: list[Any],
        batch: Any,
        key: Key,
        deliberate: Collection[str],
        fails: Callable[[Any], bool],
    ) -> Blame | None:
        """How step `number` turns `arrays` non-finite. With a run folder, it is saved in `failure/`.

        `fails` says whether that step does so with another batch.
        """
        records = functools.partial(
            records_at_fault, batch=batch, key=key, context=self._context, fails=fails
        )
        with jax.disable_jit(False):
            arguments = self._arguments(number, arrays, batch)
            return self._opened().explain(
                number, *arguments, records=records, ignore=map(_slashed, deliberate)
            )

    def flush(self) -> None:
        """Waits until every trace is stored and logged."""
        if self._tracer is not None:
            self._tracer.close()

    def _arguments(self, number: int, arrays: list[Any], batch: Any) -> tuple[Any, Any, Any]:
        return self._named(arrays), batch, self._step.key(number)

    def _named(self, arrays: list[Any]) -> Any:
        if self._model.layout.paths == [""]:
            return arrays[0]
        return collections.OrderedDict(zip(map(_slashed, self._model.layout.paths), arrays, strict=True))

    def _opened(self) -> StepTracer:
        if self._tracer is None:
            from pipeline.tracing.steps import StepTracer

            layout, function, context = self._model.layout, self._step.function, self._context

            # The tracer is given only the state's arrays: it would take a module's numeric settings for more.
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
