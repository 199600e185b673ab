"""What watching a training step costs, on an MLP and a transformer block.

The baseline, in steps per second, is `train` with `check_finite=False`. `watch` is the default, `norm` adds a
trace of every 100th step, and `check_numerics` is to be compared with `JAX_DEBUG_NANS`.
"""

import contextlib
import itertools
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import train
from pipeline import Pipeline

WARM, STEPS, ROUNDS = 110, 300, 3
WIDTH, HEADS, LENGTH, WORDS = 128, 4, 64, 256


def init_block(key):
    shapes = {
        "embed": (WORDS, WIDTH),
        "attend": (WIDTH, 3 * WIDTH),
        "mix": (WIDTH, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    keys = jax.random.split(key, len(shapes))
    params = {
        name: 0.02 * jax.random.normal(keys[i], shape) for i, (name, shape) in enumerate(shapes.items())
    }
    return params, train.OPTIMIZER.init(params)


def block_loss(params, tokens):
    x = params["embed"][tokens[:, :-1]]
    heads = (jax.nn.standardize(x) @ params["attend"]).reshape(len(x), LENGTH, 3, HEADS, -1)
    q, k, v = jnp.moveaxis(heads, 2, 0)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(WIDTH / HEADS)
    weights = jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), scores, -jnp.inf))
    x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ params["mix"]
    x += jax.nn.gelu(jax.nn.standardize(x) @ params["up"]) @ params["down"]
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, tokens[:, 1:]).mean()


def block_step(state, batch, key):
    value, gradients = jax.value_and_grad(block_loss)(state[0], batch["tokens"])
    updates, optimizer = train.OPTIMIZER.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), optimizer), {"loss": value}


@contextlib.contextmanager
def debugging_nans(on):
    """Set for the process, as the environment variable is, since training has a thread of its own."""
    jax.config.update("jax_debug_nans", on)
    try:
        yield
    finally:
        jax.config.update("jax_debug_nans", False)


def rate(pipe, debug_nans=False):
    """The warm-up includes the first traced step, and so all compiling."""
    with (
        tempfile.TemporaryDirectory() as folder,
        debugging_nans(debug_nans),
        pipe.open(run_dir=folder) as run,
    ):
        times = []
        for count in (WARM, STEPS):
            *_, last = itertools.islice(run, count)
            jax.block_until_ready(last)
            times.append(time.perf_counter())
    return STEPS / (times[1] - times[0])


def contenders(batches, step, init):
    bare, watched = batches.train(step, init=init, check_finite=False), batches.train(step, init=init)
    return {
        "baseline": (bare,),
        "watch": (watched,),
        "norm": (watched.trace("norm", every=100),),
        "check-numerics": (watched.trace(check_numerics=True),),
        "JAX-DEBUG-NANS": (bare, True),
    }


def measure() -> dict[str, float]:
    rng = np.random.default_rng(0)
    images = {"image": rng.integers(0, 256, (4096, 784), np.uint8), "label": rng.integers(0, 10, 4096)}
    texts = {"tokens": rng.integers(0, WORDS, (4096, LENGTH + 1))}
    models = {
        "mlp": contenders(Pipeline(images, epochs=None).batch(train.BATCH), train.step, train.init),
        "block": contenders(Pipeline(texts, epochs=None).batch(8), block_step, init_block),
    }
    figures = {}
    for model, runs in models.items():
        rounds = [{name: rate(*run) for name, run in runs.items()} for _ in range(ROUNDS)]
        figures[f"{model} baseline"] = statistics.median(each["baseline"] for each in rounds)
        for name in list(runs)[1:]:
            costs = [100 * (each["baseline"] / each[name] - 1) for each in rounds]
            figures[f"{model} {name}, % more time"] = statistics.median(costs)
    return figures
