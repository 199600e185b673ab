import json
import os
import re
import shlex
from pathlib import Path

import pytest

import pipeline
from pipeline.events import read_events

ROWS = "source: {python: fn:rows}\n"
PICKY = f"{ROWS}stages:\n  - map: fn:picky\nsink: {{jsonl: out.jsonl}}"


def test_a_run_gets_a_new_folder_and_a_summary(pipectl, write):
    write("job.yaml", f"{ROWS}sink: {{jsonl: '-'}}")
    for _ in range(2):
        status, out, err = pipectl("run", "job.yaml", "--shard", "1/2", "source.args.count=2")
        assert (status, out) == (0, '{"n":1}\n')
        assert "1 record read, 1 row written" in err
    summaries = [json.loads(path.read_text()) for path in Path().glob("runs/job/*/summary.json")]
    assert [summary["status"] for summary in summaries] == ["finished"] * 2


def test_a_finished_folder_does_nothing_and_refuses_another_pipeline(pipectl, write):
    write("p.yaml", f"{ROWS}sink: {{jsonl: '-'}}")
    assert pipectl("run", "p.yaml", "--run-dir", "r").out.count("\n") == 10
    status, out, err = pipectl("run", "p.yaml", "--run-dir", "r")
    assert (status, out) == (0, "") and "has already finished" in err
    assert err.splitlines()[1:] == ["the figures of the earlier run: 10 records read, 10 rows written"]
    status, _, err = pipectl("run", "p.yaml", "seed=1", "--run-dir", "r")
    assert status == 2 and "seed was 0 and is now 1" in err


def test_a_locked_folder_is_a_usage_error(pipectl, write):
    write("p.yaml", ROWS)
    with pipeline.Pipeline([1]).open(run_dir="r"):
        status, _, err = pipectl("run", "p.yaml", "--run-dir", "r")
    assert status == 2 and "in use by another run" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ROWS}shufle: true", 'p.yaml:2: pipeline has no option "shufle"; did you mean "shuffle"?'),
        ("source:\n  retries: 1\n  csv: gone.csv", 'gone.csv" does not exist'),
        ("seed: 1\nsource: {csv: 'data/*.csv'}", "p.yaml:2: csv: no file matches"),
        (f"{ROWS}stages: [map: gone:f]", 'p.yaml:2: there is no module "gone"'),
        (f"{ROWS}sink:\n  jsonl: a.jsonl\n  part_rows: 2", "p.yaml:4: jsonl: part_rows needs a folder"),
    ],
)
def test_a_bad_definition_is_one_line_and_leaves_nothing(pipectl, write, text, message):
    write("p.yaml", text)
    status, out, err = pipectl("run", "p.yaml")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: p.yaml:") and message in err
    assert not Path("runs").exists()


def test_a_failure_shows_the_users_frames_and_how_to_go_on(pipectl, write):
    write("p.yaml", PICKY)
    status, _, err = pipectl("run", "p.yaml")
    frames = [line for line in err.splitlines() if line.startswith("  File ")]
    assert status == 1 and len(frames) == 1 and frames[0].endswith("in picky")
    assert 'error: stage "picky" (p.yaml:3) failed on' in err
    assert "[bold]three\\x1b[2J" in err and "\x1b" not in err
    _, *words = shlex.split(err.splitlines()[-1].partition(": ")[2])
    status, _, err = pipectl(*words, "stages.picky.max_errors=1")
    assert status == 0 and f"1 record set aside, listed in {words[-1]}/rejected.jsonl" in err
    assert len(Path("out.jsonl").read_text().split()) == 9


BATCHED = """
def init(key): return {"w": 1.0}
def step(state, batch, key): return state, {}
def score(state, batch): return batch
def prepare(batch):
    if 6 in batch["n"]:
        raise ValueError("six")
    return batch
"""
TRAIN = "train: m:step, init: m:init"
EVALUATE = "evaluate: {fn: m:score, source: {python: fn:rows}, stages: [batch: 4, map: m:prepare]}"


@pytest.mark.device
@pytest.mark.parametrize(
    "rest",
    [
        "stages: [batch: 4, map: m:prepare]\nsink: {jsonl: out.jsonl}",
        f"stages: [{{batch: 4, name: a.b, last: pad}}, map: m:prepare, {{{TRAIN}}}]",
        f"stages: [{{batch: 4, last: drop}}, {{{TRAIN}, {EVALUATE}}}]",
    ],
)
def test_a_failure_on_a_batch_names_the_record(pipectl, write, rest):
    write("m.py", BATCHED)
    write("p.yaml", ROWS + rest)
    status, _, err = pipectl("run", "p.yaml", "seed=1", "--run-dir", "r")
    assert status == 1 and re.search(r"failed on \S*python row 6: ValueError: six", err)
    assert not Path("out.jsonl").exists()


def test_whole_tracebacks_on_request(pipectl, write):
    write("p.yaml", PICKY)
    assert os.path.dirname(pipeline.__file__) in pipectl("run", "p.yaml", "-vv").err


def test_a_module_that_fails_shows_where(pipectl, write):
    write("broken.py", "x = 1\ny = x / 0")
    write("p.yaml", "source: {python: broken:f}")
    status, _, err = pipectl("run", "p.yaml")
    assert status == 2 and err.count("  File ") == 1 and "y = x / 0" in err


def test_later_failures_are_listed(pipectl, write):
    write(
        "both.py",
        """
        import anyio
        calls = []

        async def fail(item):
            calls.append(item)
            while len(calls) < 2:
                await anyio.sleep(0.001)
            await anyio.sleep(0.2 * (item["n"] == 0))
            raise KeyError(item["n"])
        """,
    )
    write("p.yaml", "source: {python: fn:rows, args: {count: 2}}\nstages: [{map: both:fail, workers: 2}]")
    lines = [line for line in pipectl("run", "p.yaml").err.splitlines() if line.startswith(("error", "also"))]
    assert [(line[:4], line[-11:]) for line in lines] == [("erro", "KeyError: 0"), ("also", "KeyError: 1")]


def test_a_sockets_broken_pipe_is_not_taken_for_ours(pipectl, write):
    write("net.py", "def send(item):\n    raise BrokenPipeError('the server left')")
    write("p.yaml", f"{ROWS}stages: [map: net:send]")
    status, _, err = pipectl("run", "p.yaml")
    assert status == 1 and "the server left" in err


@pytest.mark.filterwarnings("default::pipeline.PipelineWarning")
def test_a_warning_is_one_line(pipectl, write):
    write("p.yaml", f"{ROWS}shuffle: true\nstages:\n  - batch: 2\n  - cache")
    lines = pipectl("run", "p.yaml").err.splitlines()
    assert lines[0].startswith("warning: p.yaml:5: cache: shuffle reorders") and lines[1].startswith(
        "running"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: pipectl COMMAND"),
        (["rnu"], 'did you mean "run"?'),
        (["p.yaml"], "pipectl run p.yaml"),
        (["run"], "FILE"),
        (["run", "a.csv"], "is data, not a pipeline"),
        (["run", "."], "is a folder"),
        (["run", "p.yaml", "--shard", "2/2"], "INDEX below COUNT"),
        (["run", "p.yaml", "--grace", "-1"], "must be a duration"),
    ],
)
def test_bad_usage(pipectl, words, message):
    status, out, err = pipectl(*words)
    assert (status, out) == (2, "") and message in err


def test_version(pipectl):
    status, out, _ = pipectl("--version")
    assert status == 0 and out.startswith("pipectl ")


@pytest.mark.device
def test_the_starter_project_checks_and_trains(pipectl):
    status, _, err = pipectl("init", "new")
    assert status == 0 and err.endswith("pipectl run new/pipeline.yaml --run-dir new/runs/first\n")
    assert pipectl("init", "new").status == 2
    status, out, _ = pipectl("check", "new/pipeline.yaml")
    assert status == 0 and "point: float32[64, 2]" in out and "metrics loss float32[]" in out
    status, _, err = pipectl("run", "new/pipeline.yaml", "stages.train.steps=200", "--run-dir", "r")
    assert status == 0 and "train: device is" in err and "200 steps" in err
    assert [*read_events("r", tags="eval/accuracy")][-1].value > 0.9


@pytest.mark.device
@pytest.mark.parametrize("command", ["run", "check"])
def test_a_step_of_the_wrong_structure_is_one_message(pipectl, write, command):
    write("wrong.py", "def init(key): return {'w': 1.0}\ndef step(state, batch, key): return {'v': 1.0}, {}")
    write("p.yaml", f"{ROWS}stages:\n  - batch: 4\n  - train: wrong:step\n    init: wrong:init")
    status, _, err = pipectl(command, "p.yaml")
    assert status == 2 and "error: p.yaml:4: train: " in err and "File " not in err


@pytest.mark.device
def test_data_that_ends_before_steps_exits_with_1(pipectl, write):
    write("short.py", "def init(key):\n    return 0\ndef step(state, batch, key):\n    return state + 1, {}")
    write(
        "p.yaml",
        f"{ROWS}stages: [{{batch: 4, last: drop}}, {{train: short:step, init: short:init, steps: 4}}]",
    )
    status, _, err = pipectl("run", "p.yaml", "--run-dir", "r")
    assert status == 1 and "the data ended after step 2 of 4" in err and "incomplete after" in err
    assert pipectl("top", "r").status == 1
    assert pipectl("run", "p.yaml", "--run-dir", "r", "epochs=2").status == 0


@pytest.mark.parametrize(("hosts", "others"), [([1], "1"), ([1, 2, 3], "*")])
def test_the_closing_line_names_the_lists_of_the_other_hosts(pipectl, write, hosts, others):
    write("p.yaml", PICKY)
    for host in hosts:
        Path(f"run/hosts/{host}").mkdir(parents=True)
        Path(f"run/hosts/{host}/rejected.jsonl").write_text("{}\n")
    _, _, err = pipectl("run", "p.yaml", "stages.picky.max_errors=1", "--run-dir", "run")
    assert f"listed in run/rejected.jsonl and run/hosts/{others}/rejected.jsonl" in err
