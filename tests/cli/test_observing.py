import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.cli.markup import Curve

MARKUP = "<img src=x onerror=document.title=1>[bold]"
MODEL = """
import jax.numpy as jnp

def prepare(item, token=None, fail=None):
    if item["x"] == 3 or item["x"] == fail:
        raise (ValueError if item["x"] == 3 else SystemError)(f"refused {token} {token!r} \\x1b[2J")
    return item

def step(state, batch, key, token=None):
    return state + jnp.tanh(batch["x"] / 50).mean(), {"loss": 1 / (1 + state), token or "other": state}

def init(key):
    return jnp.zeros(())
"""


def test_run_ends_with_the_verdict_and_top_shows_a_finished_run(write, pipectl):
    write(
        "p.yaml", "source: {python: 'fn:rows'}\nstages: [{map: 'fn:slow'}, {map: 'fn:picky', max_errors: 1}]"
    )
    ran = pipectl("run", "p.yaml", "--run-dir", "r", "--timeline")
    assert ran.err.splitlines()[-1].startswith("bottleneck: slow (busy ")
    assert json.loads(Path("r/timeline.json").read_text())["traceEvents"]
    before = {name: Path("r", name).read_bytes() for name in ("status.json", "timeline.json")}
    pipectl("run", "p.yaml", "--run-dir", "r", "--timeline")
    assert before == {name: Path("r", name).read_bytes() for name in before}
    top = pipectl("top", "r")
    assert top.status == 0 and "finished after" in top.out and "1 set aside" in top.out


@pytest.mark.parametrize("command", ["top", "report"])
def test_a_folder_without_a_readable_status(command, write, pipectl):
    assert 'no run has started in "r"' in pipectl(command, "r").err
    os.mkdir("r")
    for text, words in (("[]", "is not a run's status"), ('{"format": 9}', "has format 9")):
        write("r/status.json", text)
        result = pipectl(command, "r")
        assert result.status and words in result.err


def test_top_waits_for_a_run_follows_it_and_sees_it_killed(write, launch):
    write("p.yaml", "name: \"[red]\\e[2J\"\nsource: {python: 'fn:rows'}\nstages: [{map: 'fn:stuck'}]")
    terminal, its_end = pty.openpty()
    top = launch("top", "r", stdout=its_end)
    os.close(its_end)
    top.until("waiting for a run")
    run = launch("run", "p.yaml", "--run-dir", "r")
    with open(terminal, "rb", buffering=0) as screen:
        seen = b""
        while b"running for" not in seen:
            seen += screen.read(4096)
        run.kill()
        run.wait()
        while b"killed" not in seen:
            seen += screen.read(4096)
        assert top.wait() == 1
    assert b"[red]\\x1b[2J" in seen and b"\x1b[2J" not in seen


@pytest.fixture
def trained(write, pipectl, monkeypatch):
    """Runs a pipeline that takes a folder, names and arguments from the environment, and gives the values."""
    secrets = {"DATA": "data-s3cr3t-a", "NAME": "name-s3cr3t-b", "STAGE": "stage-s3cr3t-c"}
    secrets |= {"TOKEN": "token\\'s3cr3t-d", "OUT": "out-s3cr3t-e"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, f"./{value}/" if name == "DATA" else value)
    os.mkdir(secrets["DATA"])
    write(f"{secrets['DATA']}/a.csv", "x\n" + "".join(f"{n}\n" for n in range(41)))
    write("model.py", MODEL)
    write(
        "p.yaml",
        f"""
        name: {MARKUP} ${{NAME}}
        source: {{csv: "${{DATA}}*.csv"}}
        stages:
          - {{map: "model:prepare", name: "{MARKUP}${{STAGE}}", max_errors: 1, args: {{token: "${{TOKEN}}"}}}}
          - batch: 4
          - {{train: "model:step", init: "model:init", args: {{token: "${{NAME}}"}}}}
        sink: {{jsonl: "${{OUT}}/${{OUT}}.jsonl"}}
        checkpoint: {{every: 4}}
        trace: {{mode: norm, every: 5}}
        """,
    )

    def run():
        ran = pipectl("run", "p.yaml", "--run-dir", "r", "--timeline")
        assert pipectl("report", "r") == (0, "r/report.html\n", "")
        return ran

    return run


@pytest.mark.device
@pytest.mark.parametrize("fails", [False, True])
def test_no_file_of_the_run_holds_a_value_from_the_environment(trained, fails, pipectl):
    if fails:
        Path("p.yaml").write_text(Path("p.yaml").read_text().replace("1, args: {", "1, args: {fail: 30, "))
    assert trained().status == fails
    files = [path for path in Path("r").rglob("*") if path.is_file()]
    assert {"summary.json", "rejected.jsonl", "checkpoint.msgpack"} <= {path.name for path in files}
    assert [path for path in files if b"s3cr3t" in path.read_bytes() + bytes(path)] == []
    top = pipectl("top", "r").out
    assert "${STAGE}" in top and "s3cr3t" not in top and "\x1b" not in top
    assert ("refused ${TOKEN}" in top) == fails


@pytest.mark.device
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_report_in_a_browser(trained, tmp_path):
    assert trained().status == 0
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    url = (tmp_path / "r/report.html").as_uri()
    shown = subprocess.run([*command, url], capture_output=True, text=True, timeout=120, check=True).stdout
    for title in ("Graph", "Metrics", "Time per stage", "Traced tensors", "Rejected records"):
        assert f"<h2>{title}</h2>" in shown
    assert "<h1>&lt;img src=x" in shown and "<polyline" in shown and "a.csv row 3" in shown
    assert not any(word in shown for word in ("<img", "<script", "http:", "https:", "could not be read"))
    code = "import sys; from pipeline.cli import main; main(['report', 'r']); sys.exit('jax' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment, timeout=60)


def test_damage_costs_the_report_only_one_section(write, pipectl):
    write("p.yaml", "source: {python: 'fn:rows'}")
    pipectl("run", "p.yaml", "--run-dir", "r")
    write("r/rejected.jsonl", "nonsense\n")
    assert pipectl("report", "r", "-o", "page.html").status == 0
    text = Path("page.html").read_text()
    assert text.count("could not be read") == 1 and "Time per stage" in text


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    curve = Curve()
    for step in range(20_000):
        curve.add(step, {777: 99.0, 778: float("nan")}.get(step, 1 / (step + 1)))
    assert len(curve.points()) <= 1200 and (777, 99.0) in curve.points() and curve.not_finite == 1


@pytest.mark.device
def test_top_and_the_report_show_changes_skips_and_shares_as_text(write, pipectl):
    write("model.py", "def step(total, batch, key):\n    return total + 1, {'loss': total}\n")
    write(
        "p.yaml",
        """
        source:
          mix:
            - {name: "<script>", source: {python: "fn:rows"}, epochs: null}
            - {name: code, source: {python: "fn:rows"}, epochs: null}
          weights: [1, 0]
        stages:
          - batch: 4
          - {train: "model:step", state: 0.0, steps: 6, skip_batches: [2-3]}
        """,
    )
    assert pipectl("run", "p.yaml", "--run-dir", "r").status == 0
    changed = "stages.train.steps=9", "source.weights={<script>: 2, code: 0}", "--accept-changes"
    assert pipectl("run", "p.yaml", *changed, "--run-dir", "r").status == 0
    lines = [" ".join(line.split()) for line in pipectl("top", "r").out.splitlines()]
    assert {"<script> 100.0% 3.60 36 100.0%", "code 0.0% 0.00 0 0.0%"} <= set(lines)
    change = lines[lines.index("steps 2 to 3 skipped, by skip_batches") + 1]
    assert change == "after step 6 mix.weights was [1.0, 0.0] and is now {'<script>': 2.0, 'code': 0.0}"
    page = Path(pipectl("report", "r").out.strip()).read_text()
    assert "<td>steps 2 to 3</td>" in page and "<td>&lt;script&gt;</td>" in page
    assert 'class="change"' in page and "<script" not in page
