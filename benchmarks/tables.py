"""A table of 1,000,000 rows and 16 columns, read, shuffled and cut into batches, against pyarrow by hand."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import rates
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


def drain(contender, reader, path: Path) -> None:
    rows = sum(len(batch["label"]) for batch in contender(reader, path))
    if rows != ROWS:
        raise RuntimeError(f"{rows} rows came out of {ROWS}")


def measure() -> dict[str, float]:
    """Rows a second. `baseline` and `pipectl` are for Parquet."""
    figures, data = {}, table()
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, read, source) in FORMATS.items():
            write(data, path := Path(folder, f"table.{name}"))
            prefix = "" if name == "parquet" else f"{name}_"
            contenders = {
                f"{prefix}baseline": functools.partial(drain, baseline, read, path),
                f"{prefix}pipectl": functools.partial(drain, pipectl, source, path),
            }
            figures |= rates(contenders, ROWS, rounds=3)
    return figures
