"""Statistics agree with NumPy inside every JAX construct, on one device and on four."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline.tracing import trace, tracepoint

pytestmark = pytest.mark.device

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
X[1, :3] = 0


def summary(*parts):
    x = np.concatenate([np.ravel(part) for part in parts]).astype(np.float64)
    expected = {"norm": np.linalg.norm(x), "max-abs": np.abs(x).max(), "min": x.min(), "max": x.max()}
    expected |= {"mean": x.mean(), "variance": x.var(), "size": x.size, "sparsity": np.mean(x == 0)}
    return pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)


def traced(fn, *args, mode="summary", **options):
    return trace(jax.jit(fn), mode=mode, **options)(*args)[1]


def mesh_of(kind, shape=(4,), names=("d",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=jax.devices()[:4])


@pytest.fixture
def x(request):
    if request.param == "one":
        yield jnp.asarray(X)
        return
    mesh = mesh_of(AxisType.Auto if request.param == "auto" else AxisType.Explicit)
    with jax.set_mesh(mesh) if request.param == "explicit" else contextlib.nullcontext():
        yield jax.device_put(X, NamedSharding(mesh, P("d")))


@jax.custom_vjp
def tripled_gradient(x):
    return tracepoint(x * 2, "custom_vjp")


tripled_gradient.defvjp(lambda x: (x * 2, None), lambda _, g: (tracepoint(g * 3, "rule"),))


@jax.custom_jvp
def halved(x):
    return tracepoint(x / 2, "custom_jvp")


halved.defjvp(lambda primals, tangents: (primals[0] / 2, tangents[0] * 5))


def everything(x):
    jax.jit(lambda x: tracepoint(x + 1, "jit"))(x)
    jax.checkpoint(lambda x: tracepoint(x - 1, "remat"))(x)
    tripled_gradient(halved(x))
    lax.scan(lambda c, k: (tracepoint(c * k, "scan"), None), x, jnp.arange(1.0, 4.0), reverse=True)
    lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, tracepoint(c[1] + x, "while")), (0, x))
    lax.while_loop(lambda c: c.sum() > 1e9, lambda c: tracepoint(c + 1, "never"), x)
    lax.cond(x.max() > 0, lambda: tracepoint(x * 7, "taken"), lambda: tracepoint(x * 9, "other"))

    def alternate(c, k):
        return lax.cond(k % 2 == 0, lambda: tracepoint(c + k, "nested"), lambda: c), None

    return lax.scan(alternate, x, jnp.arange(3))[0]


@pytest.mark.parametrize("x", ["one", "explicit"], indirect=True)
def test_forward_statistics(x):
    found = traced(everything, x)
    assert dict(found) == {
        "jit": summary(X + 1),
        "remat": summary(X - 1),
        "custom_jvp": summary(X / 2),
        "custom_vjp": summary(X),
        "scan": summary(X * 3, X * 6, X * 6),
        "while": summary(X * 2, X * 3),
        "taken": summary(X * 7),
        "nested": summary(X, X + 2),
    }
    with pytest.raises(KeyError, match="did not run"):
        found["other"]


@pytest.mark.parametrize("x", ["one", "auto"], indirect=True)
def test_backward_statistics(x):
    def loss(x):
        y = jax.jit(lambda x: tracepoint(x, "jit") * 2)(x)
        y = jax.checkpoint(lambda x: jnp.sin(tracepoint(x, "remat")))(y)
        y = lax.scan(lambda c, _: (tracepoint(c, "scan") * 3, None), y, length=2)[0]
        y = lax.cond(x.max() > 0, lambda y: tracepoint(y, "cond") * 4, lambda y: y, y)
        return jnp.sum(tripled_gradient(halved(y)) * lax.stop_gradient(x))

    found = traced(jax.jit(jax.grad(loss)), x)
    assert found["rule"] == summary(X * 3)
    assert found["cond/grad"] == summary(X * 60)
    assert found["scan/grad"] == summary(X * 180, X * 540)
    assert found["remat/grad"] == summary(X * 540 * np.cos(X * 2))
    assert found["jit/grad"] == summary(X * 1080 * np.cos(X * 2))


@pytest.mark.parametrize("x", ["explicit"], indirect=True)
def test_whole_tensors(x):
    found = traced(everything, x, mode="full-tensor")
    np.testing.assert_allclose(found.tensor("scan"), [X * 6, X * 6, X * 3], rtol=1e-6)
    np.testing.assert_allclose(found.tensor("while"), X * 3, rtol=1e-6)
    np.testing.assert_allclose(found.tensor("nested"), [X, X * 0, X + 2], rtol=1e-6)
    corner = traced(lambda x: x, x, mode="part-tensor").tensor("x")
    np.testing.assert_array_equal(corner, X[:3, :3])


def test_a_vmapped_while_lets_finished_lanes_stand_still():
    def double_to_ten(x):
        return tracepoint(jax.vmap(lambda x: lax.while_loop(lambda c: c < 10, lambda c: c * 2, x))(x), "end")

    assert traced(double_to_ten, jnp.array([1.0, 6.0, 20.0]))["end"] == summary([16, 12, 20])


@pytest.mark.parametrize(("kind", "check_vma"), [(AxisType.Explicit, True), (AxisType.Auto, False)])
def test_shard_map(kind, check_vma):
    mesh = mesh_of(kind)

    def shard(x):
        lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, tracepoint(c[1] * 2, "loop")), (0, lax.stop_gradient(x))
        )
        return tracepoint(lax.psum(jnp.sum(tracepoint(x, "shard") ** 2, axis=0), "d"), "total")

    def loss(x):
        return jax.shard_map(shard, mesh=mesh, in_specs=P("d"), out_specs=P(), check_vma=check_vma)(x).sum()

    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("d"))
        found = traced(jax.jit(jax.value_and_grad(loss)), x, per_device=True)
        kept = traced(jax.jit(loss), x, mode="full-tensor")
    assert found["shard"] == summary(X)
    assert found["shard/grad"] == summary(X * 2)
    assert found["loop"] == summary(X * 2, X * 4)
    assert found["total"] == summary(*[(X**2).sum(0)] * (1 if check_vma else 4))
    assert list(found.per_device("shard").values()) == [summary(part) for part in np.split(X, 4)]
    np.testing.assert_array_equal(kept.tensor("shard"), X.reshape(4, 2, 4))


def test_a_value_shared_along_one_mesh_axis_counts_once():
    mesh = mesh_of(AxisType.Auto, (2, 2), ("a", "b"))
    fn = jax.shard_map(lambda x: tracepoint(x * 2, "y"), mesh=mesh, in_specs=P("b"), out_specs=P("b"))
    found = traced(jax.jit(fn), X, per_device=True)
    assert found["y"] == summary(X * 2)
    assert list(found.per_device("y").values()) == [summary(X[:4] * 2), summary(X[4:] * 2)] * 2


@pytest.mark.parametrize("x", ["one", "auto", "explicit"], indirect=True)
def test_statistics_by_device(x):
    def fn(x):
        y = lax.scan(lambda c, _: (tracepoint(c * 2, "loop"), None), x, length=2)[0]
        return tracepoint(y.sum(axis=0), "total"), y

    found = traced(fn, x, per_device=True)
    parts = np.split(X, len(x.devices()))
    assert found["loop"] == summary(X * 2, X * 4)
    assert found.per_device("loop") == {f"cpu:{i}": summary(p * 2, p * 4) for i, p in enumerate(parts)}
    assert list(found.per_device("total").values()) == [summary(X.sum(0) * 4)] * len(parts)


def test_extreme_and_unusual_values():
    holed = np.ones(100_000, np.float32)
    holed[777] = np.nan
    values = {
        "huge": np.array([1e30, -3e30], np.float32),
        "tiny": np.array([3e-30, 4e-30], np.float32),
        "holed": holed,
        "half": jnp.full(1000, 300, jnp.float16),
        "complex": np.array([3 + 4j, 0], np.complex64),
        "whole": np.array([1, -2]),
        "key": jax.random.key(0),
        "empty": np.zeros(0, np.float32),
    }
    found = traced(lambda v: None, values, level=7)
    assert found["v/huge"]["norm"] == pytest.approx(10**0.5 * 1e30)
    assert found["v/tiny"]["norm"] == pytest.approx(5e-30, rel=1e-6, abs=0)
    assert found["v/holed"] == summary(holed)
    assert found["v/half"] == summary(np.full(1000, 300))
    assert found["v/complex"] == summary([5, 0])
    assert found["v/whole"] == summary([1, -2])
    assert "v/key" not in found
    assert "v/empty" not in found
