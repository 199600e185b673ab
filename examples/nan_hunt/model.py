"""Predicts the logarithm of a house's price from its area and its rooms."""

import jax
import jax.numpy as jnp


def init(key):
    return {"weights": 0.1 * jax.random.normal(key, (2,)), "bias": 0.0}


def loss(params, batch):
    size = jnp.log(batch["area"] / 100)
    features = jnp.stack([size, batch["rooms"] / 4 - 1], axis=1)
    predicted = features @ params["weights"] + params["bias"]
    return jnp.mean((predicted - jnp.log(batch["price"])) ** 2)


def step(params, batch, key):
    value, gradients = jax.value_and_grad(loss)(params, batch)
    return jax.tree.map(lambda param, gradient: param - 0.2 * gradient, params, gradients), {"loss": value}


def has_area(house):
    return house["area"] > 0
