"""One host of a job that trains, and then forks its run twice: `forking_job.py COUNT INDEX PORT`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from pipeline import Pipeline

RECORDS = 96


def row(number):
    if number % 40 == 5:
        raise ValueError("a bad record")
    return {"id": np.int32(number)}


def init(key):
    return {"seen": jnp.zeros(RECORDS, jnp.int32), "digest": jnp.int32(0), "steps": jnp.int32(0)}


def step(state, batch, key):
    drawn = jax.random.randint(key, (), 0, 100) + jnp.where(batch["valid"], batch["id"], 0).sum()
    return {
        "seen": state["seen"].at[batch["id"]].add(batch["valid"].astype(jnp.int32)),
        "digest": (state["digest"] * 31 + drawn) % 1_000_003,
        "steps": state["steps"] + 1,
    }, {}


def distance(state, batch):
    return {"loss": jnp.abs(state["steps"] - 7.0) + 0 * batch["x"]}


def pipeline(size=8):
    held_out = {"source": Pipeline({"x": np.ones(8)}).batch(4), "fn": distance, "every": 3}
    pipe = Pipeline(range(RECORDS), shuffle=True, lanes=4).map(row, max_errors=3).shuffle_buffer(16)
    pipe = pipe.batch(size, last="pad").train(step, init=init, evaluate=held_out)
    return pipe.checkpoint(keep=1, keep_every=4, best="min eval/loss")


if __name__ == "__main__":
    from lanes_job import join

    join(*sys.argv[1:])
    pipeline().run_sync(run_dir="parent")
    pipeline().run_sync(run_dir="same", start_from="parent@best")
    pipeline(20).run_sync(run_dir="larger", start_from="parent@4", accept_changes=True)
