import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline.errors import DefinitionError
from pipeline.tracing import gradcheck

pytestmark = pytest.mark.device

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 5)).astype(np.float32)
PARAMS = {"hidden": RNG.normal(size=(5, 8)).astype(np.float32), "out": RNG.normal(size=8).astype(np.float32)}


def with_gradient(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (change(g),))
    return identity


def loss(params, x, rule):
    return jnp.mean((jax.nn.relu(x @ rule(params["hidden"])) @ params["out"]) ** 2), {"extra": 1}


def loss_fixed_to_float32(params, x, rule):
    def add(total, row):
        return total + loss(params, row, rule)[0], None

    return jax.lax.scan(add, np.float32(0), x, unroll=1)[0].astype(np.float32)


@pytest.mark.parametrize(("fn", "precision"), [(loss, "float64"), (loss_fixed_to_float32, "float32")])
def test_a_wrong_custom_vjp_fails_and_its_leaf_is_named(fn, precision):
    right = gradcheck(fn, {**PARAMS, "count": 3, "unused": 1.0}, X, with_gradient(lambda g: g))
    assert right, str(right)
    assert right.precision == precision
    wrong = gradcheck(fn, PARAMS, X, with_gradient(lambda g: g * 1.1))
    assert not wrong
    assert [leaf.name for leaf in wrong.leaves if leaf.error > wrong.tolerance] == ["hidden"]
    assert 'is wrong: the worst leaf is "hidden"' in str(wrong)


@pytest.mark.parametrize("change", [jnp.zeros_like, lambda g: g.at[0, 0].set(0), lambda g: g * np.nan])
def test_a_gradient_that_is_missing_in_whole_or_in_part(change):
    assert not gradcheck(loss, PARAMS, X, with_gradient(change))


def test_complex_values():
    z = np.array([1 + 2j, -0.5j], np.complex64)
    assert gradcheck(lambda z: jnp.sum(jnp.abs(jnp.sin(z))), z)
    assert gradcheck(lambda z: jnp.sum(z**3), z)
    assert not gradcheck(lambda z: jnp.sum(jnp.abs(with_gradient(jnp.conj)(z))), z)


def test_a_kink_is_no_alarm():
    assert gradcheck(lambda b: jax.nn.relu(b).sum(), np.zeros(3, np.float32))


def test_bad_losses():
    with pytest.raises(DefinitionError, match=r"scalar, not float\d\d\[16,5\]"):
        gradcheck(jnp.sin, X)
    with pytest.raises(DefinitionError, match="finite loss"):
        gradcheck(jnp.log, -1.0)
    with pytest.raises(DefinitionError, match="no floating-point leaf"):
        gradcheck(jnp.sum, np.arange(3))
