import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline.config.schema import json_schema

EXAMPLE = Path(__file__).parents[2] / "examples" / "nan_hunt"
MODEL = """
import os
import jax, jax.numpy as jnp

def init(key):
    return {"w": jnp.ones(2), "unused": jnp.zeros(2)}

def norm_at_zero(w, x):
    return jnp.linalg.norm(w * (x[:, None] - 3), axis=1).sum()  # norm_at_zero

def in_scan(w, x):
    def body(carry, value):
        return carry + jnp.sqrt((value - 3) ** 2 * w[0] - 0.25), None  # in_scan
    return jax.lax.scan(body, 0.0, x)[0]

def overflow(w, x):
    big = jnp.exp(w[0] * jnp.where(x == 3, 100, 1))  # overflow
    return (big / big.sum())[0]

def bad_input(w, x):
    return (w[0] * x).sum()

def masked(w, x):
    scores = jnp.where(jnp.tri(len(x), dtype=bool), w[0] * x * x[:, None], -jnp.inf)
    return (jax.nn.softmax(scores) @ x).sum()

@jax.custom_vjp
def sine(x):
    return jnp.sin(x)

sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.sin(x),))

def wrong_rule(w, x):
    return (sine(w[0] * x) + w[1]).sum()

def loss(state, batch, fault):
    return globals()[fault](state["w"], batch["x"])

def step(state, batch, key, fault, token=None):
    value, gradient = jax.value_and_grad(loss)(state, batch, fault)
    return jax.tree.map(lambda a, g: a - 1e-3 * g, state, gradient), {"loss": value}
"""
PIPELINE = """
source: {csv: "${DATA_NAME}.csv"}
stages:
  - batch: 4
  - train: faults:step
    init: faults:init
    args: {fault: masked}
checkpoint: {every: 2}
"""


@pytest.fixture
def project(write, monkeypatch):
    """Row 13, in step 4, is the odd one."""
    monkeypatch.setenv("DATA_NAME", "private-name")
    write("faults.py", MODEL)
    write("p.yaml", PIPELINE)

    def data(odd="3.0"):
        write("private-name.csv", "x\n" + "".join(f"{odd if n == 13 else 1 + n / 99}\n" for n in range(24)))

    data()
    return data


def line_of(mark):
    return next(n for n, line in enumerate(MODEL.lstrip().splitlines(), 1) if line.endswith(f"# {mark}"))


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.device
def test_the_example_does_what_its_readme_says(pipectl, tmp_path):
    shutil.copytree(
        EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "__pycache__")
    )
    sessions = re.findall(r"(?m)^\$ pipectl (.*)\n((?:[^$`].*\n)*)", Path("README.md").read_text())
    assert len(sessions) == 4
    statuses = []
    for command, expected in sessions:
        if "runs/fixed" in command:
            Path("pipeline.yaml").write_text(
                Path("pipeline.yaml").read_text().replace("# - filter", "- filter")
            )
        before = files("runs")
        status, out, err = pipectl(*shlex.split(command))
        statuses.append(status)
        for line in expected.splitlines():
            assert re.search(".*".join(map(re.escape, line.strip().split("..."))), out + err), out + err
        if command.startswith("replay"):
            changed = {path.name for path, data in files("runs").items() if before.get(path) != data}
            assert changed == {"blame.json", "inputs.npz"}
            assert np.load("runs/hunt/failure/inputs.npz")["batch/area"][5] == -1
    assert statuses == [1, 0, 0, 0]


@pytest.mark.device
@pytest.mark.parametrize(
    ("fault", "account"),
    [
        ("norm_at_zero", "backward pass"),
        ("in_scan", "sqrt made NaN in the forward pass"),
        ("overflow", "exp made an infinity in the forward pass"),
    ],
)
def test_planted_faults_are_blamed_on_their_lines(pipectl, project, fault, account):
    words = f"stages.train.args.fault={fault}", "trace.check_numerics=true", "stages.train.mesh={data: 1}"
    status, _, err = pipectl("run", "p.yaml", *words)
    assert status == 1
    assert re.search(rf"step 4: .*{account}, at \S*faults.py:{line_of(fault)}\n", err), err
    assert "private-name.csv row 13 (line 15)" in err
    assert "pipectl replay" not in err


@pytest.mark.device
def test_replay_remembers_the_command_but_no_secret(pipectl, project, monkeypatch, tmp_path):
    project("nan")
    monkeypatch.setenv("TOKEN", "very-secret-token")
    words = "stages.train.args.fault=bad_input", "stages.train.args.token=very-secret-token", "--shard=1/2"
    assert pipectl("run", "p.yaml", "--run-dir", "r", *words)[0] == 1
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    status, out, _ = pipectl("replay", "../r")
    assert status == 0
    assert '"batch/x" already held NaN' in out
    assert "row 13 (line 15)" in out
    stored = b"".join(files("../r").values())
    assert b"very-secret" not in stored
    assert b"private-name" not in stored

    monkeypatch.chdir(tmp_path)
    project("2.0")
    status, out, _ = pipectl("replay", "r")
    assert (status, "does not reproduce" in out) == (1, True)
    monkeypatch.delenv("DATA_NAME")
    status, _, err = pipectl("replay", "r")
    assert (status, "environment variable DATA_NAME" in err) == (2, True)


@pytest.mark.device
def test_a_mask_raises_no_alarm_and_leaves_nothing_to_replay(pipectl, project):
    assert pipectl("run", "p.yaml", "--run-dir", "r", "trace.check_numerics=true").status == 0
    for command, message in ("replay", "nothing to replay"), ("trace", "holds no traces"):
        status, _, err = pipectl(command, "r")
        assert (status, message in err) == (2, True)


@pytest.mark.device
@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        ([], 0, "the gradient agrees"),
        (["stages.train.args.fault=wrong_rule"], 1, 'the gradient is wrong: the worst leaf is "w"'),
        (["stages.train.args.fault=wrong_rule", "--loss", "faults:loss"], 1, "the gradient is wrong"),
        (["--metric", "los"], 2, 'no metric "los" (did you mean "loss")'),
        (["--leaves", "unused"], 2, "nothing was checked"),
    ],
)
def test_gradcheck(pipectl, project, words, status, text):
    result = pipectl("gradcheck", "p.yaml", "stages.train.args.fault=bad_input", *words)
    assert (result.status, text in result.out + result.err) == (status, True), result
    assert "unused" not in result.out


@pytest.mark.device
def test_a_function_that_is_differentiated_for_gradcheck_runs_once():
    import jax

    from pipeline.cli.commands.gradcheck import keeping_rules

    calls = []

    def product(a, name, b):
        calls.append(name)
        return a * b, a + b

    with keeping_rules():
        result = jax.jit(lambda a: jax.value_and_grad(product, (0, 2), has_aux=True)(a, "x", 3.0))(2.0)
    assert (result, calls) == (((6, 5), (3, 2)), ["x"])


@pytest.mark.parametrize(
    ("option", "message"),
    [("mode: nrom", 'did you mean "norm"'), ("level: 9", "0 to 7"), ("statistics: [mena]", '"mean"')],
)
def test_a_bad_trace_option_is_refused_at_its_line(pipectl, write, option, message):
    write("p.yaml", f"source: {{python: 'fn:rows'}}\ntrace:\n  every: 2\n  {option}\n")
    status, _, err = pipectl("run", "p.yaml")
    assert (status, "p.yaml:4: trace" in err, message in err) == (2, True, True), err


def test_the_schema_has_the_trace_options():
    assert '"full-tensor"' in json.dumps(json_schema()["properties"]["trace"])


def test_eager_runs_a_debugger_in_a_worker_stage(launch, write):
    write("stop.py", "def stop(item):\n    if item['n'] == 3:\n        breakpoint()\n    return item\n")
    write(
        "p.yaml", "source: {python: 'fn:rows'}\nstages: [{map: 'stop:stop', runner: process, workers: 2}]\n"
    )
    process = launch("run", "p.yaml", "--eager")
    out, err = process.communicate("p item['n'] * 111\nc\n")
    assert (process.returncode, "333" in out, "10 items out" in err) == (0, True, True), (out, err)
