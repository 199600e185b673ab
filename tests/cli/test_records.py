"""`pipectl records`."""

import json
import os
from pathlib import Path

import pytest

MODEL = """
import jax.numpy as jnp

def init(key):
    return 0.0

def step(state, batch, key):
    return state + jnp.log(batch["x"]).sum(), {}
"""
TRAIN = """
source: {csv: "rows*.csv"}
stages:
  - batch: 4
  - {train: "model:step", init: "model:init"}
checkpoint: {every: 5, keep: 1}
"""


@pytest.fixture
def failed_run(pipectl, write):
    """A run whose state turns non-finite at step 9, on row 70."""
    write("model.py", MODEL)
    write("rows\x1b[2J.csv", "x\n" + "".join(f"{-1 if row == 70 else 2}\n" for row in range(200)))
    write("train.yaml", TRAIN)
    assert "at step 9" in pipectl("run", "train.yaml", "stages.batch=8", "--run-dir", "run").err
    return Path("run").absolute()


def test_it_lists_the_step_of_a_nan_from_any_directory(pipectl, failed_run):
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    status, out, err = pipectl("records", "../run", "--step", "9")
    assert (status, err) == (0, "step 9 has 8 records\n")
    assert out.splitlines() == [f"rows\\x1b[2J.csv row {row} (line {row + 2})" for row in range(64, 72)]
    first = json.loads(pipectl("records", "../run", "--step", "1", "--json").out.splitlines()[0])
    assert first == {"source": "csv", "file": "rows\x1b[2J.csv", "row": 0, "line": 2, "epoch": 0, "child": []}


def test_it_says_what_is_missing(pipectl, failed_run):
    os.rename("train.yaml", "moved.yaml")
    for words, message in [
        (["nowhere", "--step", "1"], "does not exist"),
        (["run", "--step", "1"], "which is gone; give --file"),
        (["run", "--step", "1000000000", "--file", "moved.yaml"], "so it has no step 1000000000"),
    ]:
        status, out, err = pipectl("records", *words)
        assert (status, out) == (2, "") and message in err
    assert len(pipectl("records", "run", "--step", "2", "--file", "moved.yaml").out.splitlines()) == 8
