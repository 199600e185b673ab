"""A table of 1,000,000 rows and 16 columns, read, shuffled and cut into batches, against pyarrow by hand."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pipeline import Pipeline, sources

ROWS, COLUMNS, BATCH = 1_000_000, 16, 256
FORMATS = {
    "parquet": (pyarrow.parquet.write_table, pyarrow.parquet.read_table, sources.parquet),
    "csv": (pyarrow.csv.write_csv, pyarrow.csv.read_csv, sources.csv),
}


def table() -> pa.Table:
    random = np.random.default_rng(0)
    features = {f"x{i}": random.standard_normal(ROWS, np.float32) for i in range(COLUMNS - 1)}
    return pa.table({**features, "label": random.integers(0, 10, ROWS)})


def baseline(read, path: Path):
    loaded = read(path)
    columns = {name: loaded[name].to_numpy() for name in loaded.column_names}
    order = np.random.default_rng(0).permutation(len(loaded))
    for start in range(0, len(order), BATCH):
        index = order[start : start + BATCH]
        yield {name: column[index] for name, column in columns.items()}


def pipectl(source, path: Path):
    with Pipeline(source(path), shuffle=True).batch(BATCH).open() as run:
        yield from run


def rate(batches) -> float:
    start = time.perf_counter()
    rows = sum(len(batch["label"]) for batch in batches)
    if rows != ROWS:
        raise RuntimeError(f"{rows} rows came out of {ROWS}")
    return rows / (time.perf_counter() - start)


def measure() -> dict[str, float]:
    """Rows a second. `baseline` and `pipectl` are for Parquet."""
    figures, data = {}, table()
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read, source) in FORMATS.items():
            write(data, path := Path(folder, f"table.{name}"))
            runs = [(rate(baseline(read, path)), rate(pipectl(source, path))) for _ in range(3)]
            prefix = "" if name == "parquet" else f"{name}_"
            figures[f"{prefix}baseline"] = statistics.median(by_hand for by_hand, _ in runs)
            figures[f"{prefix}pipectl"] = statistics.median(ours for _, ours in runs)
    return figures
