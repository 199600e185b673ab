"""Fashion-MNIST from its IDX files, and an MLP with hidden layers of 256, 128 and 100 units."""

import gzip
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTHS = [784, 256, 128, 100, 10]


def read_idx(folder, name):
    """An IDX file of bytes, gzipped or not: 0, 0, 8, the number of axes, the size of each, and the values."""
    path = next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no {name}.gz: install dataset-fashion-mnist, or set FASHION_MNIST to your folder"
        )
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if not data.startswith(b"\0\0\x08"):
        raise ValueError(f"{path} is not an IDX file of bytes")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    values = np.frombuffer(data, np.uint8, offset=4 + shape.nbytes)
    if values.size != shape.prod():
        raise ValueError(f"{path} holds {values.size:,} values, but its header says {shape.prod():,}")
    return values.reshape(shape)


def load(folder, split):
    """A dict of arrays is a sequence of rows, so it is shuffled and batched without a Python loop."""
    folder = Path(folder).expanduser()
    return {
        "image": read_idx(folder, f"{split}-images-idx3-ubyte"),
        "label": read_idx(folder, f"{split}-labels-idx1-ubyte").astype(np.int32),
    }


def optimizer(lr, decay_steps):
    return optax.adamw(optax.cosine_decay_schedule(lr, decay_steps, alpha=0.01), weight_decay=0.05)


def init(key, lr, decay_steps):
    keys = jax.random.split(key, len(WIDTHS) - 1)
    layers = [
        (jax.random.normal(key, (inputs, outputs)) / inputs**0.5, jnp.zeros(outputs))
        for key, (inputs, outputs) in zip(keys, itertools.pairwise(WIDTHS), strict=True)
    ]
    return {"layers": layers, "moments": optimizer(lr, decay_steps).init(layers)}


def score(state, batch):
    # Pixels cross to the device as bytes, a quarter of the size, and become floats there.
    x = batch["image"].reshape(-1, WIDTHS[0]) / 127.5 - 1
    for depth, (weights, bias) in enumerate(state["layers"]):
        x = (jax.nn.relu(x) if depth else x) @ weights + bias
    loss = optax.softmax_cross_entropy_with_integer_labels(x, batch["label"])
    return {"accuracy": x.argmax(-1) == batch["label"], "loss": loss}


def step(state, batch, key, lr, decay_steps):
    layers = state["layers"]
    loss, gradients = jax.value_and_grad(lambda layers: score({"layers": layers}, batch)["loss"].mean())(
        layers
    )
    changes, moments = optimizer(lr, decay_steps).update(gradients, state["moments"], layers)
    return {"layers": optax.apply_updates(layers, changes), "moments": moments}, {"loss": loss}
