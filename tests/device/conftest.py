import jax
import jax.numpy as jnp
import numpy as np
import pytest


class Linear:
    """Least squares with noisy gradients. `traces` has the batch size at each compilation."""

    def __init__(self):
        self.traces = []
        rng = np.random.default_rng(0)
        x = rng.normal(size=(1000, 3)).astype(np.float32)
        self.data = {"x": x, "y": x @ np.float32([1, -2, 3])}

    def init(self, key):
        return {"w": jax.random.normal(key, (3,)), "count": 0}

    def score(self, state, batch):
        self.traces.append(len(batch["x"]))
        return {"error": (batch["x"] @ state["w"] - batch["y"]) ** 2}

    def step(self, state, batch, key, lr=0.1):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean(self.score({"w": w}, batch)["error"]))(
            state["w"]
        )
        noise = 1e-3 * jax.random.normal(key, (3,))
        return {"w": state["w"] - lr * gradient + noise, "count": state["count"] + 1}, {"loss": loss}


@pytest.fixture
def linear():
    return Linear()


@pytest.fixture(autouse=True)
def strict_promotion():
    before = jax.config.jax_numpy_dtype_promotion
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    yield
    jax.config.update("jax_numpy_dtype_promotion", before)
