"""The model and data that the hosts, and the one-device runs that they are compared with, all use."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from pipeline import Pipeline

COLUMNS = PartitionSpec(None, "data")


def data(count):
    x = np.random.default_rng(0).normal(size=(count, 3)).astype(np.float32)
    return {"id": np.arange(count), "x": x}


def rows():
    yield from ({"id": i, "x": x} for i, x in enumerate(data(400)["x"]))


def bad_rows():
    yield from ({**row, "x": row["x"] * np.nan} if row["id"] == 57 else row for row in rows())


def init(key):
    return {"w": jax.random.normal(key, (3, 4)), "key": key, "seen": 0}


def score(state, batch):
    return {"error": jnp.mean((batch["x"] @ state["w"] - 1) ** 2, axis=1), "id": batch["id"]}


def step(state, batch, key):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean(score({"w": w}, batch)["error"]))(state["w"])
    w = state["w"] - 0.05 * gradient + 1e-3 * jax.random.normal(key, (3, 4))
    after = {"w": w, "key": jax.random.split(state["key"])[0], "seen": state["seen"] + len(batch["id"])}
    return after, {"loss": loss, "ids": batch["id"], "seen": state["seen"]}


def count_rows(count, batch, key):
    valid = batch.get("valid", batch["id"] >= 0)
    return count + jnp.where(valid, batch["id"] >= 0, 0).sum(), {"ids": jnp.where(valid, batch["id"], -1)}


def checked(row):
    if row["id"] % 100 == 47:
        raise ValueError("a bad record")
    return row


def drop_counts(folder):
    """The counts of runs whose first lane ends long before the others, by case."""

    def batches(count, lanes, epochs=1):
        pipe = Pipeline(data(count), lanes=lanes, epochs=epochs).map(checked, max_errors=99)
        pipe = pipe.skip(0)  # The lanes then take the first epoch's records in turn.
        return pipe.filter(lambda row: row["id"] % lanes or row["id"] < 16).batch(8, last="drop")

    def counts(pipe, name):
        summary = pipe.run_sync(run_dir=f"{folder}/{name}")
        return [summary.items, summary.read, summary.rejected, summary.dropped]

    found = {"to_device": counts(batches(63, 4).to_device(), "to_device")}
    for name, count, lanes in (("4 lanes", 63, 4), ("2 lanes", 63, 2), ("long", 2403, 4)):
        found[name] = counts(batches(count, lanes).train(count_rows, state=0), name)
    for name, epochs in (("again", 1), ("longer", 2)):
        found[name] = counts(batches(63, 2, epochs).train(count_rows, state=0), "2 lanes")
    return found


def trip(metrics):
    """Sends this process the signal that TRIP names, once the checkpoint that it names is there."""
    name, _, checkpoint = os.environ.get("TRIP", "").partition("@")
    if name and metrics["seen"] >= 80:
        del os.environ["TRIP"]
        while not os.path.exists(checkpoint):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.Signals[name])
    return metrics
