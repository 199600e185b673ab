import json
import shlex
from pathlib import Path

import pytest

MODEL = """
import jax.numpy as jnp
import numpy as np

def rows():
    return {"x": np.abs(np.arange(16, dtype=np.float32) - 9)}

def step(state, batch, key, scale=1, token=None):
    return state + scale * jnp.log(batch["x"]).sum(), {}

def init(key):
    return jnp.zeros(())
"""
PIPELINE = "source: {python: m:rows}\nstages: [batch: 4, {train: m:step, init: m:init, steps: 1}]"
pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def _project(write):
    write("m.py", MODEL)
    write("p.yaml", PIPELINE)


def test_a_refusal_prints_the_command_that_goes_on(pipectl):
    assert pipectl("run", "p.yaml", "--run-dir", "r").status == 0
    refused = pipectl("run", "p.yaml", "stages.train.steps=2", "stages.train.args.scale=3", "--run-dir", "r")
    assert refused.status == 2
    assert "train.args.scale was not set and is now 3" in refused.err
    command = shlex.split(refused.err.rpartition("to go on with the changes: ")[2])
    assert pipectl(*command[1:]).status == 0
    summary = json.loads(Path("r/summary.json").read_text())
    assert (summary["steps"], [each["step"] for each in summary["changes"]]) == (2, [1])


@pytest.mark.parametrize("override", ["args.token=made-up-value", "args={token: made-up-value, scale: 2}"])
def test_replay_asks_for_a_secret_override_that_the_folder_lacks(override, pipectl):
    secret = f"stages.train.{override}"
    assert pipectl("run", "p.yaml", "stages.train.steps=4", secret, "--run-dir", "r").status == 1
    assert not [file for file in Path("r").rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    asked = pipectl("replay", "r")
    assert asked.status == 2
    assert f"pipectl replay r {secret.partition('=')[0]}=..." in asked.err
    replayed = pipectl("replay", "r", secret)
    assert replayed.status == 0
    assert "row 9" in replayed.out
