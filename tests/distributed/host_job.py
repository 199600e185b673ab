"""One host of a job: `host_job.py COUNT INDEX PORT FOLDER CASE...` leaves what each case gave in a file."""

import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from host_cases import run_cases
from host_model import COLUMNS, count_rows, data, drop_counts, init, score, step

from pipeline import Pipeline, PipelineError, load, sinks, sources
from pipeline.distributed import channel
from pipeline.tracing import NumericsError

COUNT, HOST, PORT = map(int, sys.argv[1:4])


def held_out(count):
    return {"fn": score, "source": Pipeline(data(count)).batch(4), "every": 5}


def outcome(pipe, folder=None):
    summary = pipe.run_sync(run_dir=folder)
    return {"steps": summary.steps, "status": summary.status, "metrics": summary.metrics}


def trains():
    pipe = Pipeline(data(96)).batch(4).train(step, init=init, evaluate=held_out(13))
    return outcome(
        pipe.map(lambda metrics: {"loss": metrics["loss"]}).write(sinks.jsonl("loss.jsonl")), "trains"
    )


def split_state():
    def pipe(steps):
        options = {"state_sharding": {"w": COLUMNS}, "evaluate": held_out(1), "steps": steps}
        return Pipeline(data(96)).batch(4).train(step, init=init, **options).checkpoint(every=4)

    return [outcome(pipe(steps), "split") for steps in (6, 12, 12)]


def padded_tokens():
    documents = Pipeline([[n] * n for n in range(1, 8)])
    evaluate = {"fn": lambda state, batch: {"token": batch["tokens"]}, "source": documents.pack(8).batch(2)}
    pipe = (
        Pipeline(data(23)).batch(4, last="drop").train(step, init=init, mesh={"data": -1}, evaluate=evaluate)
    )
    summary = pipe.run_sync(run_dir="padded")
    return [summary.metrics["eval/token"], summary.dropped]


def counted(pipe, folder=None, fn=count_rows, **options):
    """The ids that each step has trained on, and how many rows were dropped."""
    with pipe.train(fn, state=0, **options).open(run_dir=folder) as run:
        ids = [[int(i) for i in metrics["ids"] if i >= 0] for metrics in run]
    return {"ids": ids, "dropped": run.stats().dropped, "state": int(run.state)}


def lopsided(**options):
    """Host 0 has 14 rows, and host 1 has 3."""
    return Pipeline(data(28)).filter(lambda row: row["id"] % 2 == 0 or row["id"] < 6).batch(4, **options)


def uneven():
    return [counted(Pipeline(data(count)).batch(4)) for count in (17, 23, 18, 1)]


def long_tail():
    return {last: counted(lopsided(last=last), f"tail-{last}") for last in ("keep", "pad", "drop")}


def dropping_lanes():
    return drop_counts("dropping")


def bad_remainder():
    """Host 1 ends after one batch, and host 0 has a bad record among the rows that are then dropped."""

    def checked(row):
        if row["id"] == 900:
            raise ValueError("a bad record")
        return row["id"] % 2 == 0 or row["id"] < 8

    return counted(Pipeline(data(1000), lanes=2).skip(0).filter(checked).batch(8, last="drop"))


def copied_mask():
    def weighted(state, batch, key):
        return count_rows(state, {"id": batch["id"], "valid": batch["weight"] > 0}, key)

    pipe = lopsided(last="pad").map(lambda batch: {**batch, "weight": batch["valid"] * 1.0})
    return counted(pipe, fn=weighted)


def resumed_tail():
    return [counted(lopsided(last="pad"), "resumed-tail", steps=steps)["ids"] for steps in (2, 3, 4)]


def looked_up():
    """For each step: the rows of this host's keys, and those that a later look-up finds."""
    pipe = lopsided(last="pad").train(count_rows, state=0).checkpoint(every=2, keep=1)
    with pipe.open(run_dir="looked-up") as run:
        own = [run.keys() for _ in run]
    found = [pipe.records("looked-up", number) for number in range(1, 5)]
    return [[[key.row for key in keys] for keys in steps] for steps in (own, found)]


def own_tail():
    pipe = lopsided().map(lambda batch: {**batch, "text": [f"row {i}" for i in batch["id"]]}).to_device()
    seen = []
    for most in (2, None):
        with pipe.open(run_dir="own-tail") as run:
            for batch in run:
                seen.append([int(jax.jit(jnp.sum)(batch["id"])), list(batch["text"])])
                if len(seen) == most:
                    break
    return seen


def buckets():
    def tokens(state, batch, key):
        real = (jnp.arange(batch["tokens"].shape[1]) < batch["tokens_length"][:, None]) & batch["valid"][
            :, None
        ]
        _, metrics = count_rows(0, batch, key)
        return state + jnp.where(real, batch["tokens"], 0).sum(), metrics

    def pipe(size):
        documents = [{"id": i, "tokens": [1] * (1 + i * i % 7)} for i in range(45)]
        return Pipeline(documents).bucket([2, 8], size, pad_value=9)

    longest = counted(pipe(4), fn=tokens)
    turns = counted(pipe([4, 2]), fn=tokens)
    resumed = [counted(pipe([4, 2]), "turns", tokens, steps=steps) for steps in (5, len(turns["ids"]))]

    def rows_at(number):
        try:
            return [key.row for key in pipe([4, 2]).train(tokens, state=0).records("turns", number)]
        except PipelineError as error:
            return str(error)

    return [longest, turns, resumed, [rows_at(3), rows_at(9)]]


def traced():
    pipe = Pipeline(data(32)).batch(4).train(step, init=init, state_sharding={"w": COLUMNS})
    pipe.trace(mode="summary", every=2, per_device=True).run_sync(run_dir="traced")
    return outcome(pipe.trace(mode="full-tensor", every=4), "tensors")


def poisoned(count, bad):
    rows = data(count)
    rows["x"][bad] = np.nan
    return Pipeline(rows).batch(4).train(step, init=init, state_sharding={"w": COLUMNS})


def explained():
    try:
        poisoned(23, 21).trace(check_numerics=True).run_sync(run_dir="explained")
    except NumericsError as error:
        return [error.blame.step, error.blame.records]


def replayed():
    pipe = poisoned(400, 57).checkpoint(every=3)
    try:
        pipe.run_sync(run_dir="replayed")
    except NumericsError:
        blame = pipe.replay("replayed")
        return [blame.step, blame.records]


def signalled():
    """One host is cancelled while the other is ahead of it."""
    pipe = Pipeline(data(96), epochs=None).batch(4).train(step, init=init)
    with pipe.write(sinks.jsonl("signalled.jsonl")).open(run_dir="signalled") as run:
        for number, _ in enumerate(run):
            if HOST == 1 and number == 50:
                run.cancel()
    return [run.stats().status, run.stats().steps]


def version_1():
    pipe = load("version_1/train.yaml", ["stages.2.steps=16"])
    other_bytecode = sys.version_info[:2] != (3, 11)
    with pipe.open(run_dir="version_1/stopped", accept_changes=other_bytecode) as run:
        return [len(list(run)), int(run.state["digest"])]


def eager():
    pipe = (
        Pipeline(data(17)).batch(4).train(lambda total, batch, key: (total + batch["id"].sum(), {}), state=0)
    )
    return pipe.run_sync(eager=True).steps


def timed():
    def slow(row):
        time.sleep(0.01 * HOST)
        return row

    pipe = Pipeline(data(160)).map(slow).batch(4).train(step, init=init)
    return outcome(pipe.checkpoint(every="50ms", keep=99), "timed")


def failing(bad):
    def check(row):
        if row["id"] in bad:
            raise ValueError("bad row")
        return row

    return Pipeline(data(96)).map(check, max_errors=1).batch(4).train(step, init=init)


def data_failure():
    return outcome(failing({3, 41}), "failure")


def after_failure():
    return outcome(failing({3}), "failure")


def non_finite():
    rows = data(400)
    rows["x"][57] = np.nan
    return outcome(Pipeline(rows).batch(4).train(step, init=init), "nan")


def one_breaks():
    with Pipeline(data(96), epochs=None).batch(4).train(step, init=init).open(run_dir="break") as run:
        for number, _ in enumerate(run, 1):
            if HOST == 1 and number == 3:
                break
    return [run.stats().status, run.stats().steps]


def stop_in_evaluation():
    def rows():
        for i, x in enumerate(data(400)["x"]):
            if HOST == 1 and i == 41:
                run.request_stop()
            yield {"id": i, "x": x}

    evaluate = {"fn": lambda state, batch: {"id": batch["id"]}, "source": Pipeline(rows).batch(4)}
    with Pipeline(data(16)).batch(4).train(step, init=init, evaluate=evaluate).open() as run:
        list(run)
    return [run.stats().status, run.stats().metrics["eval/id"]]


def own_loop():
    total, seen = jax.jit(lambda ids: ids.sum()), []
    pipe = Pipeline(data(41)).batch(4).to_device().checkpoint(every="1ms", keep=99)
    for most in (2, None):
        with pipe.open(run_dir="loop") as run:
            for batch in run:
                seen.append([len(batch["id"]), int(total(batch["id"]))])
                if len(seen) == most:
                    break
    return seen


def predicts():
    def pipe(bad):
        rows = Pipeline(data(101)).map(lambda row: {**row, "one": 1 // (int(row["id"]) != bad)})
        return rows.batch(8).predict(score, restore="trains").write(sinks.jsonl("scores/", part_rows=8))

    try:
        pipe(61).checkpoint(every=2).run_sync(run_dir="predicts")
    except PipelineError as error:
        return [str(error), pipe(-1).run_sync(run_dir="predicts").written]


def one_file():
    return outcome(Pipeline(data(8)).write(sinks.jsonl("one.jsonl")), "one")


def alone():
    if HOST == 1:
        with Pipeline(range(6)).open() as run:
            return list(run)
    return None


def other_seeds():
    return outcome(Pipeline(data(8), seed=HOST).batch(4).train(step, init=init))


def other_states():
    return outcome(Pipeline(data(8)).batch(4).train(step, state={"w": np.full(3, HOST)}))


def other_shapes():
    return outcome(Pipeline({"x": np.ones((99, 3 + HOST))}).batch(4).to_device())


def unsplit():
    return outcome(Pipeline(data(99)).batch(4).to_device(sharding={"x": []}))


def other_folders():
    return outcome(Pipeline(range(4)), f"own{HOST}")


def three_files():
    pipe = Pipeline(sources.jsonl("files/")).batch(8).train(step, init=init, evaluate=held_out(3))
    return outcome(pipe, "three_files")


def odd_rows():
    return outcome(Pipeline(data(1001)).batch(50).train(step, init=init), "odd_rows")


def main():
    os.chdir(sys.argv[4])
    channel.FAN_OUT = 2  # With four hosts, host 1 listens too.
    address = f"127.0.0.1:{PORT}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, COUNT, HOST, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    run_cases(HOST, sys.argv[5:], globals())


main()
