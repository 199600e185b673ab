"""Planted faults are blamed on the right line; the lines are marked with comments in this file."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.errors import DefinitionError
from pipeline.tracing import explain
from pipeline.tracing.arrays import all_finite, non_finite
from pipeline.tracing.report import stored_form

pytestmark = pytest.mark.device

X = np.random.default_rng(0).uniform(1, 2, (16, 3)).astype(np.float32)
W = np.array([0.5, 1.0, 1.5], np.float32)


def with_row(row, value):
    x = X.copy()
    x[row] = value
    return x


def assert_blamed(blame, primitive, direction="forward"):
    assert blame.code.endswith("# fault"), blame
    assert (blame.operation.primitive, blame.operation.direction) == (primitive, direction)
    assert f"{__file__}:{blame.operation.line}" in str(blame)


@pytest.fixture
def place(request):
    if request.param == "one":
        yield jnp.asarray
        return
    kind = AxisType.Auto if request.param == "auto" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(kind,), devices=jax.devices()[:4])):
        yield lambda x: jax.device_put(x, P("d"))


@pytest.mark.parametrize("place", ["one", "auto"], indirect=True)
def test_log_of_a_negative(place):
    def loss(w, x):
        harmless = jnp.where(x > 5, jnp.log(x - 5), 0.0)
        y = jnp.log(x * w)  # fault
        return jnp.mean((y + harmless) ** 2)

    blame = explain(jax.jit(jax.grad(loss)), W, place(with_row(11, [-4, 1, 1])), batch_argnum=1)
    assert_blamed(blame, "log")
    assert (blame.kind, blame.row, blame.inputs[0].shape, blame.inputs[0].min) == ("nan", 11, (16, 3), -2)
    assert json.loads(json.dumps(stored_form(blame), allow_nan=False))["rows"] == [11]


@pytest.mark.parametrize("place", ["one", "explicit"], indirect=True)
def test_gradient_of_a_norm_at_zero_with_a_finite_loss(place):
    def loss(w, x):
        fine = jnp.linalg.norm(x + w, axis=1)
        size = jnp.linalg.norm(x * w, axis=1)  # fault
        return jnp.mean(size + fine)

    blame = explain(jax.value_and_grad(loss), W, place(with_row(3, 0)), batch_argnum=1)
    assert_blamed(blame, "div", "backward")
    assert (blame.outputs, blame.row) == (("result/1",), 3)
    assert blame.inputs[1].zeros == 1


@pytest.mark.parametrize("place", ["one", "explicit"], indirect=True)
def test_nan_inside_scan(place):
    def run(x):
        def cell(h, t):
            h = jnp.sqrt(h * 0 + 2.5 - t)  # fault
            return h, h.sum()

        return lax.scan(cell, x, jnp.arange(6.0))[1]

    blame = explain(run, place(X))
    assert_blamed(blame, "sqrt")
    assert (blame.iteration, blame.inputs[0].max) == (3, -0.5)


@pytest.mark.parametrize("place", ["one", "auto"], indirect=True)
def test_overflow_that_later_turns_to_nan(place):
    def softmax(x):
        e = jnp.exp(x)  # fault
        return e / e.sum(axis=1, keepdims=True)

    blame = explain(softmax, place(with_row(15, [1, 200, 1])), batch_argnum=0)
    assert_blamed(blame, "exp")
    assert (blame.kind, blame.inputs[0].max, blame.row) == ("inf", 200, 15)
    assert (blame.became_nan.primitive, blame.became_nan.line) == ("div", blame.operation.line + 1)


@pytest.mark.parametrize("place", ["one", "explicit"], indirect=True)
def test_nan_in_one_input_row(place):
    def loss(w, batch):
        centred = batch["x"] - batch["x"].mean(axis=0)
        return jnp.mean((centred / centred.std(axis=0) @ w - batch["y"]) ** 2)

    batch = {"x": place(with_row(6, [1, np.nan, 1])), "y": place(X[:, 0])}
    blame = explain(jax.grad(loss), W, batch, batch_argnum=1)
    assert (blame.operation.name, blame.row, blame.inputs[0].nans) == ("batch/x", 6, 1)
    assert 'the argument "batch/x" already held NaN' in str(blame)
    assert "row 6 of the batch" in str(blame)


def attention_loss(w, x, mask):
    q = x @ w
    scores = jnp.where(mask, q @ q.T, -jnp.inf)
    weights = jax.nn.softmax(scores + jnp.log(mask.astype(float)) * (w[0, 0] > 0))  # fault
    h = x + jax.nn.gelu(weights @ x)
    return jnp.mean(jax.nn.standardize(h) * x)


def test_a_healthy_masked_transformer_gives_no_alarm():
    w, causal = np.eye(3, dtype=np.float32), np.tril(np.ones((16, 16), bool))
    assert explain(jax.value_and_grad(attention_loss), w, X, causal) is None


def test_a_row_that_is_all_mask_is_blamed_on_the_softmax():
    def attend(x):
        scores = jnp.where(x > 0, x, -jnp.inf)
        return jax.nn.softmax(scores)  # fault

    blame = explain(attend, with_row(2, 0))
    assert_blamed(blame, "sub")
    assert blame.inputs[0].infs == 3


def test_a_harmless_nan_in_the_same_tensor_is_not_blamed():
    def fn(x):
        y = jnp.log(x)
        y += jnp.sqrt(5 - x)  # fault
        return jnp.where(x > 0, y, 0).reshape(-1)[::-1]

    assert_blamed(explain(fn, jnp.array([-1.0, 1.0, 9.0])), "sqrt")


def test_while_cond_and_remat():
    def fn(x):
        bad = jax.checkpoint(lambda c: jnp.arccos(c))  # fault
        return lax.while_loop(lambda c: c < 9, lambda c: lax.cond(c > 2, bad, lambda c: c + 1, c), x)

    blame = explain(fn, 0.0)
    assert_blamed(blame, "acos")
    assert blame.inputs[0].min == 3


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_fault_on_one_shard(check_vma):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,), devices=jax.devices()[:4])

    def shard(x):
        y = lax.fori_loop(0, 2, lambda _, c: jnp.sqrt(c), x)  # fault
        return lax.psum(y.sum(), "d")

    fn = jax.shard_map(shard, mesh=mesh, in_specs=P("d"), out_specs=P(), check_vma=check_vma)
    blame = explain(fn, jax.device_put(with_row(13, -1), NamedSharding(mesh, P("d"))), batch_argnum=0)
    assert_blamed(blame, "sqrt")
    assert (blame.row, blame.inputs[0].min) == (13, -1)


def test_a_label_out_of_range_and_a_constant():
    def pick(x, labels):
        return jnp.take_along_axis(x, labels[:, None], axis=1).sum()  # fault

    blame = explain(pick, X[:4], np.array([0, 1, 3, 2]), batch_argnum=1)
    assert_blamed(blame, "gather")
    assert blame.row == 2
    blame = explain(lambda x: jnp.where(x > 0, jnp.nan, x), X)  # fault
    assert blame.constant
    assert blame.code.endswith("# fault")


def test_a_returned_constant_among_results_that_are_not_arrays():
    blame = explain(lambda x: {"activation": jnp.tanh, "best": np.inf, "x": x}, X)
    assert (blame.constant, blame.operation.name, blame.outputs) == (True, "result/best", ("result/best",))


def test_an_auto_axes_region():
    def fn(x):
        return jax.sharding.auto_axes(lambda x: jnp.log(x), out_sharding=P("d"))(x * 2) + 1  # fault

    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices()[:4])):
        assert_blamed(explain(fn, jax.device_put(-X, P("d"))), "log")


@pytest.mark.parametrize(
    ("x", "rows"),
    [
        (with_row([1, 12], [[-1], [-2]]), (1, 12)),
        (with_row(slice(9, None), -1), (9,)),
        (-X, ()),
        (np.full((1, 3), np.nan, np.float32), (0,)),
    ],
    ids=["two", "repeated", "all", "alone"],
)
def test_rows(x, rows):
    assert explain(lambda x: jnp.log(x).sum(), x, batch_argnum=0).rows == rows


def test_only_the_watched_part_counts():
    assert explain(lambda x: (x, jnp.log(-x)), X, watch=lambda result: result[0]) is None
    with pytest.raises(DefinitionError, match="batch_argnum is 1"):
        explain(jnp.log, X, batch_argnum=1)


def test_finite_checks():
    tree = {
        "w": X,
        "best": np.inf,
        "n": 3,
        "key": jax.random.key(0),
        "name": "a",
        "b": jnp.ones(2, "bfloat16"),
    }
    assert non_finite(tree) == ["best"]
    assert not all_finite(tree)
    assert all_finite({**tree, "best": 0.0})
    assert all_finite({})
    assert all_finite(np.full(4, 3e38, np.float32))
    assert not jax.jit(all_finite)({"z": jnp.array([1j * np.nan])})
