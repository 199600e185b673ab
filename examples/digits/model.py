"""A small MLP for 8x8 images of digits."""

import itertools

import jax
import numpy as np
import optax

PIXELS = [f"p{i:02}" for i in range(64)]
SIZES = [64, 128, 128, 10]


def prepare(batch):
    """A batch has one array for each column of the CSV file; the model wants one matrix."""
    pixels = np.stack([batch[name] for name in PIXELS], axis=-1)
    return {"image": pixels.astype(np.float32) / 16, "label": batch["label"]}


def init(key, lr):
    draw = jax.nn.initializers.he_normal()
    params = [
        {"w": draw(jax.random.fold_in(key, i), shape), "b": np.zeros(shape[1], np.float32)}
        for i, shape in enumerate(itertools.pairwise(SIZES))
    ]
    return {"params": params, "optimizer": optax.adamw(lr).init(params)}


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def score(state, batch):
    """One value for each example; pipectl averages them."""
    out = logits(state["params"], batch["image"])
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(out, batch["label"]),
        "accuracy": out.argmax(-1) == batch["label"],
    }


def step(state, batch, key, lr):
    noisy = {**batch, "image": batch["image"] + 0.1 * jax.random.normal(key, batch["image"].shape)}

    def loss(params):
        scores = score({"params": params}, noisy)
        return scores["loss"].mean(), {name: values.mean() for name, values in scores.items()}

    gradients, metrics = jax.grad(loss, has_aux=True)(state["params"])
    updates, optimizer = optax.adamw(lr).update(gradients, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, metrics
