"""One host of a job: `host_job.py COUNT INDEX PORT FOLDER CASE...` leaves what each case gave in a file."""

import faulthandler
import json
import os
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from host_model import COLUMNS, data, init, score, step

from pipeline import Pipeline, PipelineError, sinks, sources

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
    pipe = Pipeline(data(23)).batch(4).train(step, init=init, mesh={"data": -1}, evaluate=evaluate)
    summary = pipe.run_sync(run_dir="padded")
    return [summary.metrics["eval/token"], summary.dropped]


def uneven():
    def taken(count, **options):
        with Pipeline(data(count)).batch(4, **options).train(step, init=init).open() as run:
            return len(list(run))

    return [taken(17), taken(23), taken(18)]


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
    with Pipeline(data(96)).batch(4).train(step, init=init).open(run_dir="break") as run:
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
    return outcome(pipe)


def odd_rows():
    return outcome(Pipeline(data(1001)).batch(50).train(step, init=init))


def main():
    os.chdir(sys.argv[4])
    address = os.environ["JAX_COORDINATOR_ADDRESS"] = f"127.0.0.1:{PORT}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, COUNT, HOST, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    results = {}
    for case in sys.argv[5:]:
        print(case, flush=True)
        faulthandler.dump_traceback_later(120, exit=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = {"value": globals()[case]()}
            except PipelineError as error:
                result = {"error": f"{type(error).__name__}: {error}"}
        results[case] = {**result, "warnings": [str(each.message) for each in caught]}
    Path(f"host{HOST}.json").write_text(json.dumps(results))


main()
