"""`pipe.records` early and late in a run of 100,000 steps, each 50 steps after a checkpoint that is gone."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import rates
from pipeline import Pipeline, sources

EARLY, LATE, DISTANCE = 1000, 100_000, 50
DOCUMENTS = 400_000


def write(path: Path, seed: int) -> None:
    lengths = np.random.default_rng(seed).integers(4, 60, DOCUMENTS).tolist()
    path.write_text("".join(json.dumps({"text": "x" * length}) + "\n" for length in lengths))


def encode(row):
    return {"tokens": np.frombuffer(row["text"].encode(), np.uint8)}


def count_tokens(total, batch, key):
    return total + (batch["segment_ids"] > 0).sum(), {}


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parts = []
        for seed, source in enumerate(("web", "code")):
            write(path := folder / f"{source}.jsonl", seed)
            parts.append(Pipeline(sources.jsonl(path), epochs=None, name=source))
        data = Pipeline(sources.mix(parts, weights=[3, 1])).map(encode).shuffle_buffer(1000).pack(64).batch(2)

        def training(steps: int) -> Pipeline:
            return data.train(count_tokens, state=0, steps=steps, mesh={"data": 1}).checkpoint(1000, keep=1)

        # Each stop leaves a checkpoint just before a step that is looked up, and another at that step.
        for steps in (EARLY - DISTANCE, EARLY, LATE - DISTANCE, LATE, LATE + 1000):
            training(steps).run_sync(run_dir=folder / "run")
        lookups = {
            f"ms at step {step:,}": functools.partial(training(LATE).records, folder / "run", step)
            for step in (EARLY, LATE)
        }
        figures = {label: 1000 / rate for label, rate in rates(lookups, 1).items()}
        early, late = figures.values()
        kept = (folder / "run" / "positions").iterdir()
        return figures | {
            "growth": late / early,
            "bytes a kept position": max(p.stat().st_size for p in kept),
        }
