"""Noticing when JAX compiles on behalf of a run."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from pipeline.engine.run_state import RunState

_PHASES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "compile",
}
_REMEMBERED = 10_000


@contextlib.contextmanager
def noting_compiles(shared: RunState) -> Iterator[None]:
    """Within the block, charge each compilation to the stage, or the consumer, whose thread it held up."""
    if (monitoring := sys.modules.get("jax.monitoring")) is None:
        yield
        return
    local = threading.local()

    def note(event: str, start: float, end: float, **details: object) -> None:
        lane = shared.lanes.find()
        meter = shared.meters.get(lane.stage or "") if lane else None
        owner = meter or (shared.consumer if shared.consumer.thread == threading.get_ident() else None)
        if event not in _PHASES or owner is None:
            return
        # Nested functions are reported before the one that contains them.
        spans: list[tuple[float, float]] = vars(local).setdefault("spans", [])
        while spans and spans[-1][0] >= start:
            owner.record_compile(-spans.pop()[1])
        spans.append((start, end - start))
        del spans[:-_REMEMBERED]
        owner.record_compile(end - start)
        if shared.timeline is not None and end - start > 0.001:
            name = f"{_PHASES[event]} {details.get('fun_name', '')}"
            shift = time.perf_counter() - time.time()
            shared.timeline.span(shared.lanes.current().track, name, "compile", start + shift, end + shift)

    monitoring.register_event_time_span_listener(note)
    try:
        yield
    finally:
        with contextlib.suppress(AssertionError, ValueError):  # The program has cleared JAX's listeners.
            monitoring.unregister_event_time_span_listener(note)
