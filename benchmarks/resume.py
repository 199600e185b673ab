"""From `open(position=...)` to the first batch, early and late in a Parquet file of 16 columns."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pipeline import Pipeline, sources

EARLY, LATE, BATCH = 10_000, 10_000_000, 1000
GROUP, GROUPS = 1 << 20, 11


def write(path: Path) -> None:
    """Row groups of pyarrow's default size, so that the late row is over halfway through its own."""
    random = np.random.default_rng(0)
    group = pa.table({f"x{i}": random.standard_normal(GROUP, np.float32) for i in range(16)})
    with pyarrow.parquet.ParquetWriter(path, group.schema) as writer:
        for _ in range(GROUPS):
            writer.write_table(group)


def milliseconds(pipe: Pipeline, rounds: int) -> list[float]:
    saved = {}
    with pipe.open() as run:
        for count, batch in enumerate(run):
            if count * BATCH in saved:
                saved[count * BATCH].append(batch["x0"])
                if count * BATCH == LATE:
                    break
            if (count + 1) * BATCH in (EARLY, LATE):
                saved[(count + 1) * BATCH] = [run.position()]
    times: dict[int, list[float]] = {EARLY: [], LATE: []}
    for _ in range(rounds):
        for row, (position, expected) in saved.items():
            started = time.perf_counter()
            with pipe.open(position=position) as run:
                batch = next(iter(run))
                times[row].append(1000 * (time.perf_counter() - started))
            if not np.array_equal(batch["x0"], expected):
                raise RuntimeError(f"resuming at row {row} gave other rows")
    return [statistics.median(each) for each in times.values()]


def measure() -> dict[str, float]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "table.parquet"))
        for name, pipe, rounds in (
            ("in order", Pipeline(sources.parquet(path)), 9),
            ("streamed shuffle", Pipeline(sources.parquet(path, shuffle_bytes=64 << 20), shuffle=True), 5),
            ("full shuffle", Pipeline(sources.parquet(path), shuffle=True), 3),
        ):
            early, late = milliseconds(pipe.batch(BATCH), rounds)
            figures |= {
                f"{name}: ms at row {EARLY:,}": early,
                f"{name}: ms at row {LATE:,}": late,
                f"{name}: growth": late / early,
            }
    return figures
