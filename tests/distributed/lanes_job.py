"""One host of a job with lanes: `lanes_job.py COUNT INDEX PORT URL JOB LANES [KILL_AFTER]`.

With KILL_AFTER, every host kills itself once that many checkpoints have been committed in all.
"""

import os
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

from pipeline import Pipeline, sinks, sources
from pipeline.checkpoint.catalog import number_of
from pipeline.checkpoint.store import RunFolder
from pipeline.storage.paths import locate


def document(number):
    if number % 97 == 5:
        raise ValueError("a bad record")
    return {"id": number, "size": 1 + number * 7 % 5}


def is_kept(row):
    return row["id"] % 4 or row["id"] % 3


def pieces(row):
    for piece in range(1 + row["id"] % 2):
        yield {"tokens": np.full(row["size"], 1 + 2 * row["id"] + piece, np.int32)}


def step(total, batch, key):
    tokens = jnp.where(batch["valid"][:, None] & (batch["segment_ids"] > 0), batch["tokens"], 0)
    return (total * 31 + tokens.sum()) % 1_000_003, {"tokens": tokens}


def pause(item):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return item


def pipeline(url, job, lanes):
    mixed = sources.mix([range(300), range(1000, 1100)], weights=[3, 1], until="all")
    pipe = Pipeline(mixed, shuffle=True, epochs=2, lanes=lanes or None).map(document, max_errors=9, workers=2)
    pipe = pipe.filter(is_kept).flat_map(pieces).shuffle_buffer(32).pack(16, open_rows=2)
    if job == "write":
        pipe = pipe.map(pause).write(sinks.jsonl(f"{url}/out/", part_rows=20))
        return pipe.checkpoint(every="50ms")
    pipe = pipe.batch(4 if lanes else 1, last="pad").train(step, state=0)
    return pipe.map(pause).write(sinks.jsonl(f"{url}/out/")).checkpoint(every=5)


def die_after(url, checkpoints):
    folder = RunFolder(locate(url, "a run folder"))
    while max([number_of(each.name) for each in folder.checkpoint_folders()], default=0) < checkpoints:
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)


def join(count, index, port):
    address = os.environ["JAX_COORDINATOR_ADDRESS"] = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        int(count),
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


if __name__ == "__main__":
    count, index, port, url, job, lanes, *kill_after = sys.argv[1:]
    if int(count) > 1:
        join(count, index, port)
    # Nothing that a host keeps on its own disk is there for the next.
    os.mkdir(folder := f"host-{port}-{index}")
    os.chdir(folder)
    for checkpoints in kill_after:
        threading.Thread(target=die_after, args=(f"{url}/run", int(checkpoints)), daemon=True).start()
    pipeline(url, job, int(lanes)).run_sync(run_dir=f"{url}/run")
