"""The model of the digits example, for pictures of dark ink on light paper."""

import jax


def classify(state, batch):
    """`image` is (rows, 8, 8, 3) uint8. `path` is text, so it stays on the host."""
    x = 1 - batch["image"].mean(axis=-1).reshape(-1, 64) / 255
    *hidden, last = state["params"]
    for layer in hidden:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    chances = jax.nn.softmax(x @ last["w"] + last["b"])
    return {"digit": chances.argmax(axis=-1), "confidence": chances.max(axis=-1)}
