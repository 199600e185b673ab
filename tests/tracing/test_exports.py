import subprocess
import sys

import numpy as np
import pytest

from pipeline import tracing

CLASSES = "Blame GradCheck NumericsError Operation Report Tensor Trace"
FUNCTIONS = """
    add_op_callback disable_check_numerics disable_dump enable_check_numerics enable_dump explain gradcheck
    instrument read_traces remove_op_callback trace tracepoint
"""


def offered(thing):
    return " ".join(name for name in dir(thing) if not name.startswith("_"))


def test_options_and_readers_load_no_jax():
    code = "from pipeline.tracing import Blame, Trace, read_traces; import pipeline.tracing.options, sys"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'jax' not in sys.modules"], check=True, timeout=60)


@pytest.mark.device
def test_the_public_names_are_the_intended_ones():
    assert tracing.__all__ == [*CLASSES.split(), *FUNCTIONS.split()]
    for name in tracing.__all__:
        assert getattr(tracing, name).__name__ == name and getattr(tracing, name).__doc__


@pytest.mark.device
def test_results_offer_only_the_intended_members(tmp_path):
    with tracing.trace(abs, folder=tmp_path) as traced:
        _, found = traced(1.0)
    tensor = found.report.tensors[0]
    assert offered(traced) == "close report step"
    assert offered(tracing.read_traces(tmp_path)) == "get items keys latest series values"
    assert offered(found) == "get items jumps keys per_device report step tensor values"
    assert offered(found.report) == "devices fingerprint mode sources statistics tensors threshold traced"
    assert offered(tensor) == "dtype name operation reason shape traced type"
    assert offered(tensor.operation) == "backward direction file index line name primitive scope where"
    assert offered(tracing.gradcheck(abs, 1.0)) == "leaves ok precision tolerance worst"
    assert offered(tracing.explain(abs, np.nan)) == (
        "became_nan code constant inputs iteration kind operation outputs records row rows step"
    )
