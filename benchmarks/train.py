"""An MLP 784-512-512-10 through `train`, with logging, against the same step on batches already placed.

Both are timed from their 50th step to their last, which leaves out compiling and the final checkpoint.
"""

import itertools
import statistics
import tempfile
import time

import jax
import numpy as np
import optax

from pipeline import Pipeline
from pipeline.events import read_events

WARM, STEPS, BATCH = 50, 600, 256
OPTIMIZER = optax.adam(1e-3)


def init(key):
    params = [
        (
            jax.random.normal(jax.random.fold_in(key, i), shape) * shape[0] ** -0.5,
            np.zeros(shape[1], np.float32),
        )
        for i, shape in enumerate(itertools.pairwise([784, 512, 512, 10]))
    ]
    return params, OPTIMIZER.init(params)


def logits(params, image):
    x = image / 255
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def step(state, batch, key):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(params, batch["image"]), batch["label"]
        ).mean()

    value, gradients = jax.value_and_grad(loss)(state[0])
    updates, optimizer = OPTIMIZER.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), optimizer), {"loss": value}


def data():
    rng, rows = np.random.default_rng(0), (WARM + STEPS) * BATCH
    return {"image": rng.integers(0, 256, (rows, 784), np.uint8), "label": rng.integers(0, 10, rows)}


def baseline(jitted, batches):
    key = jax.random.key(0)
    state = jax.device_put(init(key))
    for number, batch in enumerate(batches):
        if number == WARM:
            jax.block_until_ready(state)
            started = time.perf_counter()
        state, _ = jitted(state, batch, key)
    jax.block_until_ready(state)
    return STEPS / (time.perf_counter() - started)


def pipectl(pipe):
    """A metric is logged once it has been fetched, so the times in the log are those of finished steps."""
    with tempfile.TemporaryDirectory() as folder:
        pipe.run_sync(run_dir=folder)
        logged = [(event.wall_time, event.step) for event in read_events(folder, tags=["train/loss"])]
    # Steps are fetched several at a time; the last before a pause is the one that had just finished.
    began, first = next(one for one, after in itertools.pairwise(logged[WARM:]) if after[0] - one[0] > 0.01)
    ended, last = logged[-1]
    return (last - first) / (ended - began)


def training(rows):
    return Pipeline(rows, shuffle=True).batch(BATCH).train(step, init=init)


def measure() -> dict[str, float]:
    rows, jitted = data(), jax.jit(step, donate_argnums=0)
    starts = range(0, len(rows["label"]), BATCH)
    batches = [jax.device_put({name: field[i : i + BATCH] for name, field in rows.items()}) for i in starts]
    runs = [(baseline(jitted, batches), pipectl(training(rows))) for _ in range(5)]
    return dict(zip(("baseline", "pipectl"), map(statistics.median, zip(*runs, strict=True)), strict=True))
