import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline.errors import DataError, DefinitionError, PipelineError, PipelineWarning
from pipeline.tracing import read_traces, trace, tracepoint
from pipeline.tracing.results import annotate_source, tensor_table

pytestmark = pytest.mark.device

W, X = np.full((2, 2), 0.5, np.float32), np.array([[1, 2], [3, 4]], np.float32)


def model(w, x):
    with jax.named_scope("dense"):
        h = x @ w + 1
    return jnp.maximum(jnp.tanh(h), 0).reshape(-1).sum()


def selected(fn=model, **options):
    tensors = trace(fn, **options).report(W, X).traced
    return " ".join(tensor.operation.primitive for tensor in tensors)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"level": 0}, "input input output"),
        ({"level": 1}, "input input dot_general output"),
        ({}, "input input dot_general add tanh reduce_sum output"),
        ({"level": 6, "scalars": False}, "input input dot_general add tanh max reshape"),
        ({"include": "dense/*"}, "dot_general add"),
        ({"include": "dense/*", "exclude_primitives": "dot*"}, "add"),
        ({"include_primitives": ["reshape", "tanh"]}, "tanh reshape"),
        ({"exclude": ["dense/*", "?"]}, "tanh reduce_sum output"),
        ({"op_range": [3, 4]}, "add tanh"),
    ],
)
def test_selection(options, expected):
    assert selected(**options) == expected


def test_selecting_nothing_warns():
    with pytest.warns(PipelineWarning, match="select none"):
        _, found = trace(model, include="dence*")(W, X)
    assert dict(found) == {}


def test_the_report():
    report = trace(jax.jit(jax.grad(model))).report(W, X)
    forward, backward = (t for t in report.tensors if t.operation.primitive == "dot_general")
    assert (forward.name, forward.type, forward.operation.scope) == (
        "dense/dot_general_3",
        "float32[2,2]",
        "dense",
    )
    assert backward.name.startswith("grad/dense/")
    assert (
        forward.operation.where
        == backward.operation.where
        == f"{__file__}:{model.__code__.co_firstlineno + 2}"
    )
    assert {t.reason for t in report.tensors if t.operation.primitive == "reshape"} == {"needs level 6"}


def test_the_fingerprint_follows_the_computation():
    def fingerprint(fn, x=X):
        return trace(fn).report(x).fingerprint

    same = fingerprint(lambda x: tracepoint(x * 2, "a") - x)
    assert same == fingerprint(lambda y: tracepoint(y * 2, "a") - y)
    assert same != fingerprint(lambda x: tracepoint(x * 3, "a") - x)
    assert same != fingerprint(lambda x: x - tracepoint(x * 2, "a"))
    assert same != fingerprint(lambda x: tracepoint(x * 2, "a") - x, X[0])


def test_modes():
    x = np.array([np.nan, np.inf, -np.inf, 1], np.float32)
    assert trace(jnp.negative, mode="nan-inf")(x)[1]["result"] == {"nan": 1, "inf": 2}
    assert trace(jnp.negative, mode="max-abs")(X)[1]["result"] == {"max-abs": 4}
    assert trace(jnp.negative, statistics=["variance", "min"])(X)[1]["result"] == {
        "variance": 1.25,
        "min": -4,
    }


def test_tracepoints_are_free_and_pair_with_their_gradients():
    def loss(w, x, mark=tracepoint):
        first = mark({"h": x @ w}, "layer")["h"]
        return jnp.sum(jax.vmap(lambda row: mark(row * 3, "layer/h"))(first))

    def lowered(mark):
        return jax.jit(jax.grad(lambda w, x: loss(w, x, mark))).lower(W, X).as_text()

    assert lowered(tracepoint) == lowered(lambda x, _: x)
    step = jax.jit(jax.grad(loss))
    step(W, X)
    peaks = {name: found["max-abs"] for name, found in trace(step, mode="max-abs")(W, X)[1].items()}
    assert peaks == {"layer/h": 3.5, "layer/h_2": 10.5, "layer/h_2/grad": 1, "layer/h/grad": 3}
    assert "dot_general" in selected(step, tracepoints=False)


def test_every_other_arguments_and_prints(capsys):
    def fn(x, *, name, double):
        jax.debug.print(name)
        return x * 2 if double else x

    traced = trace(fn, every=2, mode="max-abs")
    found = [traced(X, name="once", double=double)[1] for double in (True, True, False)]
    assert (found[0]["result"], found[1], found[2]["result"]) == ({"max-abs": 8}, None, {"max-abs": 4})
    jax.effects_barrier()
    assert capsys.readouterr().out == "once\n" * 3


def test_misuse():
    with pytest.raises(DefinitionError, match="outermost"):
        jax.grad(trace(jnp.sin))(1.0)
    with pytest.raises(DefinitionError, match="updated twice"):
        trace(lambda ref: ref[...])(jax.new_ref(jnp.ones(2)))
    with pytest.raises(DefinitionError, match="neither a numeric array"):
        trace(lambda names: 0)(np.array(["a"]))


def test_stored_traces(tmp_path):
    step = jax.jit(lambda w: w * 2, donate_argnums=0)
    w = jnp.array([3, 4], jnp.bfloat16)
    with trace(step, mode="full-tensor", every=2, folder=tmp_path / "trace") as traced:
        for _ in range(5):
            w, last = traced(w)
    traces = read_traces(tmp_path)
    assert traces.series("w") == {0: {"norm": 5}, 2: {"norm": 20}, 4: {"norm": 80}}
    assert traces[2].tensor("w").tolist() == [12, 16]
    assert traces.latest.report == last.report
    assert (2 in traces, 3 in traces, "w" in traces) == (True, False, False)
    with pytest.raises(KeyError, match="nearest that was is 4"):
        traces[5]
    with pytest.raises(KeyError, match='did you mean "result"'):
        traces[0]["reslt"]

    (report,) = (tmp_path / "trace/reports").iterdir()
    report.write_text(report.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(DataError, match="has format 2"):
        read_traces(tmp_path)[0]
    (tmp_path / "trace/steps/000000002.npz").write_bytes(b"PK")
    with pytest.raises(DataError, match=r"000000002\.npz"):
        read_traces(tmp_path)[2]
    with pytest.raises(DataError, match="holds no traces"):
        read_traces(tmp_path / "elsewhere")


def test_a_failure_to_store_is_raised(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(PipelineError, match="cannot store"),
        trace(jnp.sin, folder=tmp_path / "file") as traced,
    ):
        traced(X)


def test_history_and_rendering(tmp_path):
    with (
        pytest.warns(PipelineWarning, match="norms jumped at step 2: x 8.216 -> 54.77"),
        trace(model, mode="history", folder=tmp_path) as traced,
    ):
        jumps = [traced(W, X * scale)[1].jumps for scale in (1, 1.5, 10)]
    assert jumps[:2] == [{}, {}]
    assert list(jumps[2]) == ["x", "dense/dot_general_2", "dense/add_3"]

    stored = read_traces(tmp_path).latest
    rows = [" ".join(line.split()) for line in tensor_table(stored, skipped=True).splitlines()]
    line = model.__code__.co_firstlineno + 3
    assert f"4 tanh_4 float32[2,2] forward test_tracer.py:{line} 2 traced: level 2" in rows
    assert f"6 reshape_6 float32[4] forward test_tracer.py:{line} skipped: needs level 6" in rows
    assert f"4 tanh_4 float32[2,2] forward test_tracer.py:{line} 2" in " ".join(str(stored).split())
    lines = [" ".join(line.split()) for line in annotate_source(stored).splitlines()]
    after = lines[lines.index(f"{line - 1} h = x @ w + 1") + 1]
    assert after == "| dense/dot_general_2 float32[2,2] norm=53.8516 jumped from 8.07775"
