"""One of two hosts that skip steps and call back: `steering_job.py INDEX PORT CASE...` writes its results."""

import itertools
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from host_cases import run_cases

from pipeline import Pipeline
from pipeline.device.steering import callbacks

HOST, PORT = map(int, sys.argv[1:3])


def step(w, batch, key):
    """Only the last device's part of the state takes the batch in."""
    return w + jnp.where(jnp.arange(8) == 7, batch.sum(), 1), {"sum": batch.sum()}


def training(poisoned=(), **options):
    """Batch N sums to N, unless it is `poisoned` by a NaN that only host 1 reads."""
    rows = np.arange(1, 13.0).repeat(4) / 4
    rows[[4 * number - 1 for number in poisoned]] = np.nan
    return Pipeline(rows).batch(2).train(step, state=np.zeros(8), state_sharding="fsdp", **options)


def skipping():
    for steps in (5, None):
        pipe = training([2, 9], skip_batches=["4-6"], on_non_finite="skip", steps=steps)
        summary = pipe.checkpoint(every=3).run_sync(run_dir="skipping")
    return [summary.dropped, [list(each.values()) for each in summary.skipped]]


def too_many():
    training([2, 9], on_non_finite="skip", max_skipped=1).checkpoint(every=4).run_sync(run_dir="too_many")


def steered_by_one_host(folder="steered"):
    def steer(event):
        if event.step == 2:
            event.save()
        if event.step == 5:
            event.stop()

    summary = training(callbacks=[steer] * HOST).checkpoint(keep=9).run_sync(run_dir=folder)
    return [summary.status, summary.steps]


def left_by_one_host(folder="left"):
    """Each callback launches a collective, which would hang unless both hosts called it."""
    seen = []
    pipe = training(callbacks=[lambda event: seen.append([event.step, float(event.state().min())])])
    with pipe.open(run_dir=folder) as run:
        list(itertools.islice(run, 3 if HOST else None))
    pipe.run_sync(run_dir=folder)
    return seen


def failing_on_one_host(folder="failing"):
    training(callbacks=[lambda event: 1 / (event.step - 4 * HOST)]).run_sync(run_dir=folder)


def large_state():
    """From here on, the callbacks run before the next step is launched."""
    callbacks._STATE_BYTES = 0
    return [steered_by_one_host("steered_large"), left_by_one_host("left_large")]


def failing_large():
    failing_on_one_host("failing_large")


def weighted_sets():
    def score(w, batch):
        tokens, length = batch["tokens"], batch["tokens_length"]
        real = jnp.arange(tokens.shape[1]) < length[:, None]
        return {"loss": jnp.where(real, tokens, 0).sum(axis=1) / length * w[0], "tokens": length}

    def held_out(lengths):
        source = Pipeline([{"tokens": np.arange(1, n + 1)} for n in lengths]).bucket([4, 8], 2)
        return {"fn": score, "source": source, "weight": "tokens"}

    sets = {"long": held_out([1, 7, 2, 8, 3, 2, 1, 6, 4]), "single": held_out([3])}
    return dict(training(steps=1, evaluate=sets).run_sync().metrics)


def main():
    address = os.environ["JAX_COORDINATOR_ADDRESS"] = f"127.0.0.1:{PORT}"
    jax.distributed.initialize(
        address, 2, HOST, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    run_cases(HOST, sys.argv[3:], globals())


main()
