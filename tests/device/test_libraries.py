"""Models written with Flax NNX and Equinox train, resume, predict and serve as they are."""

import anyio
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pipeline import Pipeline, load_state, serve

pytestmark = pytest.mark.device


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)
        self.out = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x, training):
        x = self.norm(self.hidden(x), use_running_average=not training)
        return self.out(self.dropout(nnx.relu(x), deterministic=not training))[:, 0]


class WithNnx:
    """The state is the module and its optimizer, with batch statistics and a stream of dropout keys."""

    def init(self, key):
        model = Net(nnx.Rngs(key))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)}

    def step(self, state, batch, key):
        def loss(model):
            return jnp.mean((model(batch["x"], training=True) - batch["y"]) ** 2)

        value, gradients = nnx.value_and_grad(loss)(state["model"])
        state["optimizer"].update(state["model"], gradients)
        return state, {"loss": value}

    def predict(self, state, batch):
        return {"guess": state["model"](batch["x"], training=False)}


class WithSplitNnx(WithNnx):
    """The state is what `nnx.split` gives."""

    def init(self, key):
        return nnx.split(super().init(key))

    def step(self, state, batch, key):
        state, metrics = super().step(nnx.merge(*state), batch, key)
        return nnx.split(state), metrics

    def predict(self, state, batch):
        return super().predict(nnx.merge(*state), batch)


class WithEquinox:
    """The module's leaves include its activation function, and dropout's rate and flag."""

    optimizer = optax.adam(0.03)

    def init(self, key):
        model = eqx.nn.Sequential([eqx.nn.Dropout(0.01), eqx.nn.MLP(3, "scalar", 16, 1, key=key)])
        return {"model": model, "optimizer": self.optimizer.init(eqx.filter(model, eqx.is_array))}

    def step(self, state, batch, key):
        def loss(model):
            guess = jax.vmap(model)(batch["x"], key=jax.random.split(key, len(batch["x"])))
            return jnp.mean((guess - batch["y"]) ** 2)

        value, gradients = eqx.filter_value_and_grad(loss)(state["model"])
        updates, optimizer = self.optimizer.update(gradients, state["optimizer"])
        return {"model": eqx.apply_updates(state["model"], updates), "optimizer": optimizer}, {"loss": value}

    def predict(self, state, batch):
        return {"guess": jax.vmap(eqx.nn.inference_mode(state["model"]))(batch["x"])}


def values(state):
    return [
        (jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf).tolist()
        for leaf in filter(eqx.is_array, jax.tree.leaves(state))
    ]


@pytest.mark.parametrize(
    "library", [WithNnx(), WithSplitNnx(), WithEquinox()], ids=lambda x: type(x).__name__
)
def test_trains_resumes_predicts_and_serves(library, linear, items, tmp_path):
    jax.config.update("jax_numpy_dtype_promotion", "standard")
    data = Pipeline(linear.data, shuffle=True, epochs=None).batch(64)

    def train(steps, **options):
        with data.train(library.step, init=library.init, steps=steps).open(**options) as run:
            return [metrics["loss"] for metrics in run], run.state

    losses, state = train(100)
    assert losses[-1] < losses[0] / 10
    head, _ = train(40, run_dir=tmp_path)
    tail, _ = train(100, run_dir=tmp_path)
    assert head + tail == losses
    assert values(load_state(tmp_path, like=library.init(jax.random.key(1)))) == values(state)

    trained = {"init": library.init, "restore": tmp_path}
    batches = items(Pipeline(linear.data).batch(256).predict(library.predict, **trained))
    guesses = np.concatenate([batch["guess"] for batch in batches])
    assert np.mean((guesses - linear.data["y"]) ** 2) < linear.data["y"].var() / 10

    async def ask(request):
        async with serve(library.predict, init=library.init, example=request, buckets=[4]) as model:
            await model.update(restore=tmp_path)
            restored = await model(request)
            await model.update(state)
            return restored["guess"], (await model(request))["guess"]

    assert anyio.run(ask, {"x": linear.data["x"][0]}) == pytest.approx([guesses[0]] * 2, abs=1e-4)
