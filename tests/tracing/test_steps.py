import contextlib
import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline.events import EventLog, read_events
from pipeline.tracing import read_traces
from pipeline.tracing.options import TraceOptions
from pipeline.tracing.steps import StepTracer

pytestmark = pytest.mark.device

BATCHES = np.random.default_rng(0).uniform(1, 2, (6, 8, 3)).astype(np.float32)


def step(state, batch, key):
    def loss(w):
        noise = jax.random.normal(key, (3,)) / 100
        return jnp.mean(jnp.tanh(jnp.log(batch) @ (w + noise)) ** 2)

    value, gradient = jax.value_and_grad(loss)(state["w"])
    return {**state, "w": state["w"] - gradient / 10}, {"loss": value, "undefined": jnp.log(-value)}


DONATING = jax.jit(step, donate_argnums=0)


def start():
    return {"w": jnp.ones(3), "best": jnp.full((), np.inf, np.float32)}


def train(tracer):
    state = start()
    with contextlib.closing(tracer):
        for number, batch in enumerate(BATCHES):
            key = jax.random.key(number)
            tracer.before_step(number, state, batch, key)
            state, _ = DONATING(state, batch, key)
    return np.asarray(state["w"]).tobytes()


def test_tracing_changes_no_bit_and_reaches_the_log_and_the_folder(tmp_path):
    with EventLog(tmp_path / "events") as log:
        traced = train(StepTracer(step, TraceOptions(every=2), run_dir=tmp_path, log=log))
    assert traced == train(StepTracer(step)) == train(StepTracer(step, TraceOptions(check_numerics=True)))
    logged = {e.step: e.value for e in read_events(tmp_path / "events") if e.tag == "trace/batch/norm"}
    assert logged == pytest.approx({n: np.linalg.norm(BATCHES[n]) for n in (0, 2, 4)})
    assert read_traces(tmp_path).series("batch") == {n: {"norm": norm} for n, norm in logged.items()}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pipectl-trace")]


def test_explain_reports_the_step_the_line_and_the_row(tmp_path):
    batches = BATCHES.copy()
    batches[3, 5, 0] = -1
    tracer = StepTracer(step, run_dir=tmp_path)
    assert tracer.explain(2, start(), batches[2], jax.random.key(2)) is None
    blame = tracer.explain(3, start(), batches[3], jax.random.key(3))
    assert str(blame).startswith("step 3: log made NaN in the forward pass")
    assert (blame.row, blame.outputs) == (5, ("result/0/w",))
    assert "jnp.log(batch)" in blame.code
    with np.load(tmp_path / "failure/inputs.npz") as saved:
        np.testing.assert_array_equal(saved["batch"], batches[3])
        assert saved["key"].tolist() == [0, 3]
        assert np.isfinite(saved["state/w"]).all()
    assert json.loads((tmp_path / "failure/blame.json").read_text())["blame"]["rows"] == [5]
