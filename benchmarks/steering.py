"""What a callback on every step, and `on_non_finite="skip"`, cost `train` on a transformer block.

The baseline, in steps per second, is `train` without either. The runs stay open and take short turns, and
each figure is the median of the ratios within a round.
"""

import contextlib
import itertools
import statistics
import tempfile
import time

import jax
import numpy as np

from benchmarks.tracing import LENGTH, WORDS, block_step, init_block
from pipeline import Pipeline

STEPS, ROUNDS = 50, 25


def turn(run) -> float:
    started = time.perf_counter()
    *_, last = itertools.islice(run, STEPS)
    jax.block_until_ready(last)
    return time.perf_counter() - started


def measure() -> dict[str, float]:
    texts = {"tokens": np.random.default_rng(0).integers(0, WORDS, (4096, LENGTH + 1))}
    batches, losses = Pipeline(texts, epochs=None).batch(8), []
    contenders = {
        "baseline": {},
        "callback": {"callbacks": [lambda event: losses.append(event.metrics["train/loss"])]},
        "undoing": {"on_non_finite": "skip"},
    }
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, options in contenders.items():
            pipe = batches.train(block_step, init=init_block, **options).checkpoint(every="1h")
            runs[name] = stack.enter_context(
                pipe.open(run_dir=stack.enter_context(tempfile.TemporaryDirectory()))
            )
        _, *rounds = [{name: turn(run) for name, run in runs.items()} for _ in range(ROUNDS + 1)]
    if len(losses) != STEPS * (ROUNDS + 1):
        raise RuntimeError(f"the callback was called {len(losses)} times")
    figures = {"baseline": STEPS / statistics.median(each["baseline"] for each in rounds)}
    for name in list(runs)[1:]:
        ratio = statistics.median(each[name] / each["baseline"] for each in rounds)
        figures[f"{name}, % more time"] = 100 * (ratio - 1)
    return figures
