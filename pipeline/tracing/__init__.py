"""Measure every tensor in a JAX function, follow a NaN back to its line and its row, and check gradients.

Reading and printing stored traces does not need JAX.
"""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from pipeline.tracing.blame import Blame
    from pipeline.tracing.errors import NumericsError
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
    from pipeline.tracing.nan_search import explain
    from pipeline.tracing.report import Operation, Report, Tensor
    from pipeline.tracing.results import Trace
    from pipeline.tracing.store import read_traces
    from pipeline.tracing.tracepoints import tracepoint
    from pipeline.tracing.tracer import trace

__all__ = [
    "Blame",
    "GradCheck",
    "NumericsError",
    "Operation",
    "Report",
    "Tensor",
    "Trace",
    "add_op_callback",
    "disable_check_numerics",
    "disable_dump",
    "enable_check_numerics",
    "enable_dump",
    "explain",
    "gradcheck",
    "instrument",
    "read_traces",
    "remove_op_callback",
    "trace",
    "tracepoint",
]

export_lazily(
    __name__,
    {
        "Blame": "blame",
        "GradCheck": "gradients",
        "NumericsError": "errors",
        "Operation": "report",
        "Report": "report",
        "Tensor": "report",
        "Trace": "results",
        "add_op_callback": "hooks",
        "disable_check_numerics": "hooks",
        "disable_dump": "hooks",
        "enable_check_numerics": "hooks",
        "enable_dump": "hooks",
        "explain": "nan_search",
        "gradcheck": "gradients",
        "instrument": "hooks",
        "read_traces": "store",
        "remove_op_callback": "hooks",
        "trace": "tracer",
        "tracepoint": "tracepoints",
    },
)
