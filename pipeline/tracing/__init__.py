"""See every tensor in a JAX function, and follow a NaN back to its line and its row.

Names load on first use. The options, and the reading and rendering of stored traces, do not need JAX.
"""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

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

export_lazily(
    __name__,
    {
        "Blame": "blame",
        "GradCheck": "gradients",
        "NumericsError": "blame",
        "Operation": "report",
        "Report": "report",
        "StepTracer": "steps",
        "Tensor": "report",
        "Trace": "results",
        "TraceOptions": "options",
        "add_op_callback": "hooks",
        "all_finite": "finite",
        "annotate_source": "render",
        "disable_check_numerics": "hooks",
        "disable_dump": "hooks",
        "enable_check_numerics": "hooks",
        "enable_dump": "hooks",
        "explain": "hunt",
        "gradcheck": "gradients",
        "instrument": "hooks",
        "non_finite": "finite",
        "read_traces": "store",
        "remove_op_callback": "hooks",
        "tensor_table": "render",
        "trace": "tracer",
        "tracepoint": "marks",
    },
)
