"""See every tensor in a JAX function, and follow a NaN back to its line and its row.

Names load on first use. The options, and the reading and rendering of stored traces, do not need JAX.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.tracing.blame import Blame, NumericsError
    from pipeline.tracing.finite import all_finite, non_finite
    from pipeline.tracing.gradients import GradCheck, gradcheck
    from pipeline.tracing.hooks import (
        add_op_callback,
        disable_check_numerics,
        disable_dump,
        enable_check_numerics,
        enable_dump,
        instrument,
        remove_op_callback,
    )
    from pipeline.tracing.hunt import explain
    from pipeline.tracing.marks import tracepoint
    from pipeline.tracing.options import TraceOptions
    from pipeline.tracing.render import annotate_source, tensor_table
    from pipeline.tracing.report import Operation, Report, Tensor
    from pipeline.tracing.results import Trace
    from pipeline.tracing.steps import StepTracer
    from pipeline.tracing.store import read_traces
    from pipeline.tracing.tracer import trace

__all__ = [
    "Blame",
    "GradCheck",
    "NumericsError",
    "Operation",
    "Report",
    "StepTracer",
    "Tensor",
    "Trace",
    "TraceOptions",
    "add_op_callback",
    "all_finite",
    "annotate_source",
    "disable_check_numerics",
    "disable_dump",
    "enable_check_numerics",
    "enable_dump",
    "explain",
    "gradcheck",
    "instrument",
    "non_finite",
    "read_traces",
    "remove_op_callback",
    "tensor_table",
    "trace",
    "tracepoint",
]

_MODULES = {
    "blame": "Blame NumericsError",
    "finite": "all_finite non_finite",
    "gradients": "GradCheck gradcheck",
    "hooks": "add_op_callback remove_op_callback instrument enable_dump disable_dump"
    " enable_check_numerics disable_check_numerics",
    "hunt": "explain",
    "marks": "tracepoint",
    "options": "TraceOptions",
    "render": "annotate_source tensor_table",
    "report": "Operation Report Tensor",
    "results": "Trace",
    "steps": "StepTracer",
    "store": "read_traces",
    "tracer": "trace",
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
