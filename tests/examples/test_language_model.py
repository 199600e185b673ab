"""The commands in the README of the language model, with a smaller model, split over four devices."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from pipeline.cli import main
from pipeline.events import read_events

pytestmark = pytest.mark.device
EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model"
# A step has as many tokens as before, so the spike stays where it is.
SMALLER = {
    "width: 64, layers: 2": "width: 16, layers: 1",
    "5e-3": "2e-2",
    "context 128": "context 32",
    "batch: 16": "batch: 64",
    " every: 25": " every: 200",
}


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in a copy of the example, and gives its output."""
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        program, *words = shlex.split(line)
        if program == "python":
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        else:
            assert main(words) == 0, capfd.readouterr().err
        return "".join(capfd.readouterr())

    yield run
    for name in ("model", "tokenizer"):
        sys.modules.pop(name, None)


def losses(run):
    return {event.step: event.value for event in read_events(run, tags="train/loss")}


def test_the_readme_finds_the_spike_and_repairs_the_run(command):
    file = Path("pipeline.yaml")
    for old, new in SMALLER.items():
        file.write_text(file.read_text().replace(old, new))
    outputs = {}
    for line, expected in re.findall(r"(?m)^\$ (.*)\n((?:[^$`].*\n)*)", Path("README.md").read_text()):
        outputs[line] = command(line)
        for wanted in expected.splitlines():
            assert re.search(".*".join(map(re.escape, wanted.split("..."))), outputs[line]), outputs[line]
    for step, part in [(80, "000"), (108, "001")]:
        assert set(re.findall(r"code/part-(\d+)", outputs[f"pipectl records runs/first --step {step}"])) == {
            part
        }

    first, second = losses("runs/first"), losses("runs/second")
    healthy = max(first[step] for step in range(60, 90))
    assert max(first[step] for step in range(95, 125)) > healthy + 0.7
    assert list(second) == [*range(1, 90), *range(136, 201)]
    assert second[89] == first[89] and max(second[step] for step in range(136, 201)) < healthy + 0.3
    summary = json.loads(Path("runs/second/summary.json").read_text())
    assert all(summary["metrics"][f"eval/{name}/loss"] < 3.5 for name in ("code", "docs", "licences"))
    assert summary["mixtures"]["mix"]["docs"]["token_share"] == pytest.approx(0.39, abs=0.02)
    assert "docs/part-000" in command("pipectl records runs/second --step 140")


def test_the_corpus_takes_the_users_text_and_says_if_there_is_too_little(command):
    Path("mine").mkdir()
    Path("mine/a.txt").write_text("one line\n")
    Path("mine/b.bin").write_bytes(bytes(range(256)) * 999)
    line = "python make_corpus.py out --clean --code mine --docs mine --licences mine"
    with pytest.raises(SystemExit, match="mine has under 40,000 bytes of text"):
        command(line)
    Path("mine/a.txt").write_text("".join(f"line {number}\n" for number in range(9000)))
    command(line)
    rows = [
        json.loads(row) for path in Path("out").rglob("code*.jsonl") for row in path.read_text().splitlines()
    ]
    rows += [json.loads(row) for path in Path("out/code").iterdir() for row in path.read_text().splitlines()]
    assert sorted("".join(row["text"] for row in rows).splitlines()) == sorted(
        f"line {n}" for n in range(9000)
    )
