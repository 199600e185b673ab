import json
import shlex
from pathlib import Path

import pytest

from pipeline import load_state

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


def printed(result, words):
    """The arguments of the command that follows `words` on standard error."""
    return shlex.split(result.err.rpartition(f"{words}: ")[2].splitlines()[0])[1:]


def test_the_report_of_a_nan_prints_the_command_that_skips_its_batch(pipectl):
    failed = pipectl("run", "p.yaml", "stages.train.steps=8", "epochs=2", "--run-dir", "a b")
    assert failed.status == 1 and "pipectl replay" in failed.err
    failed = pipectl(*printed(failed, "to roll back and skip that batch"))
    command = printed(failed, "to roll back and skip that batch")
    assert command[-3:] == ["a b", "stages.train.skip_batches=[3, 7]", "--accept-changes"]
    assert pipectl(*command).status == 0
    summary = json.loads(Path("a b/summary.json").read_text())
    assert (summary["steps"], [each["first"] for each in summary["skipped"]]) == (8, [3, 7])


def test_skipping_a_trained_batch_prints_the_command_that_rolls_back(pipectl):
    words = ["run", "p.yaml", "stages.train.steps=2", "checkpoint.keep_every=1", "--run-dir=r"]
    assert pipectl(*words).status == 0
    refused = pipectl(*words, "stages.train.skip_batches=[2]")
    command = printed(refused, "to roll back")
    assert refused.status == 2
    assert command[-5:] == ["--from", "r@1", "--run-dir", "r-from-1", "--accept-changes"]
    assert [pipectl(*command).status for _ in range(2)] == [0, 0]
    assert load_state("r-from-1") == load_state("r@1") != load_state("r")


def test_commands_take_a_step_after_the_folder(pipectl):
    pipectl(
        "run",
        "p.yaml",
        "stages.train.steps=2",
        "checkpoint.keep_every=1",
        "trace.mode=norm",
        "--run-dir",
        "r",
    )
    assert pipectl("export", "r@1", "one.safetensors").status == 0
    assert "it has checkpoints at 1, 2" in pipectl("export", "r@5", "five.safetensors").err
    assert pipectl("records", "r@2").out == pipectl("records", "r", "--step", "2").out != ""
    assert pipectl("trace", "r@1").out == pipectl("trace", "r", "--step", "1").out != ""
    assert "reads a whole run, not one checkpoint; give r" in pipectl("replay", "r@1").err
    missing = pipectl("run", "p.yaml", "--from", "r@5")
    assert missing.status == 2 and not Path("runs").exists()
