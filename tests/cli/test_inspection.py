"""peek, check, graph, events and schema."""

import json
import os
import re

import pytest

from pipeline.cli.commands import COMMANDS
from pipeline.events import EventLog

ROWS = "source: {python: fn:rows}\n"
EFFECTS = f"{ROWS}stages: [map: fn:same, cache: kept/, batch: 4, map: fn:same]\nsink: {{jsonl: out/}}"


def files():
    return set(os.listdir()) - {"__pycache__"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(pipectl, name):
    status, out, _ = pipectl(name, "--help")
    assert status == 0 and out.startswith(f"usage: pipectl {name}")


def test_peek_and_check_write_nothing(pipectl, write):
    write("p.yaml", EFFECTS)
    assert pipectl("peek", "p.yaml", "-n", "1").out == "item 1\n  n  int64[4]  [0, 1, 2, 3]\n"
    assert pipectl("peek", "p.yaml", "-n2", "--after", "same", "--json").out == '{"n": 0}\n{"n": 1}\n'
    status, out, _ = pipectl("check", "p.yaml")
    assert status == 0 and re.search(r"same_2 +map +n: int64\[4\]\nwrite +write +not run", out)
    assert files() == {"fn.py", "p.yaml"}


def test_peek_stops_before_train(pipectl, write):
    write("m.py", "def init(key): 1 / 0\ndef step(state, batch, key): 1 / 0")
    write("p.yaml", f"{ROWS}stages: [batch: 2, {{train: m:step, init: m:init}}]")
    assert pipectl("peek", "p.yaml", "-n1", "--json")[:2] == (0, '{"n": [0, 1]}\n')
    for stage, words in [("train", "never trains"), ("bach", 'did you mean "batch"')]:
        status, _, err = pipectl("peek", "p.yaml", "--after", stage)
        assert status == 2 and words in err


def test_peek_reads_data_files(pipectl, write):
    write("a.csv", "x,\x1b[2Jy\n1.5,[b]\x1b[0m\ninf,c\n")
    write("b.dat", "one\n")
    out = pipectl("peek", "a.csv").out
    assert "\\x1b[2Jy" in out and "'[b]\\x1b[0m'" in out and "\x1b" not in out
    assert pipectl("peek", "*.csv", "columns=x", "--json").out == '{"x": 1.5}\n{"x": "Infinity"}\n'
    assert pipectl("peek", "b.dat").status == pipectl("peek", "gone.csv").status == 2
    assert pipectl("peek", "b.dat", "--format", "text", "--json").out == '{"text": "one"}\n'


BUFFERS = """
import itertools
import numpy as np

ring, turn, shared = np.zeros((2, 3)), itertools.cycle([0, 1]), {}

def one_array(item, rng):
    ring[0] = rng.random()
    return {"x": ring[0]}

async def two_arrays(item):
    out = ring[next(turn)]
    out[:] = item["n"]
    return {"x": out}

def one_dict(item):
    shared["x"] = item["n"]
    return shared

def children(item):
    for i in range(2):
        ring[0] = 2 * item["n"] + i
        yield {"x": ring[0]}

def copied(item):
    ring[0] = item["n"]
    return {"x": ring[0].copy()}

def constant(item):
    return {"x": ring[1], "own": np.zeros(2)}

def in_place(item):
    item["own"] += 1
    return item
"""


@pytest.mark.parametrize(
    ("stages", "found"),
    [
        ("map: b:one_array", None),
        ("{map: b:one_array, runner: process, workers: 2}", None),
        ("{map: b:one_array, workers: 2}", 'field "x"'),
        ("{map: b:two_arrays, workers: 4}", 'field "x"'),
        ("{map: b:one_dict, workers: 2}", "the item"),
        ("{flat_map: b:children, workers: 2}", 'field "x"'),
        ("{map: b:copied, workers: 2}", None),
        ("{map: b:constant, workers: 2}, {map: b:in_place, workers: 2}", None),
    ],
)
def test_check_finds_a_buffer_that_workers_share(pipectl, write, stages, found):
    write("b.py", BUFFERS)
    write("p.yaml", f"{ROWS}stages: [{stages}, batch: 2]")
    status, out, err = pipectl("check", "p.yaml")
    if found:
        assert status == 1 and f"(p.yaml:2) failed: {found} is one buffer" in err
    else:
        assert status == 0 and out.endswith("no problems found\n")


def test_check_names_the_stage_that_lets_nothing_through(pipectl, write):
    write("p.yaml", f"{ROWS}stages:\n  - {{batch: 64, last: drop}}\n  - unbatch")
    status, _, err = pipectl("check", "p.yaml")
    assert status == 1 and 'stage "batch" (p.yaml:3) failed: no item came out' in err


def test_check_shows_how_far_the_records_got(pipectl, write):
    write("p.yaml", f"{ROWS}stages: [map: fn:picky, batch: 8]")
    status, out, err = pipectl("check", "p.yaml")
    assert status == 1 and "n: int" in out and "batch" not in out and err.count("  File ") == 1


GRAPH = """
source:
  concat:
    - csv: "https://me:hunter2@host/${FOLDER}/gone.csv"
      storage_options: {key: hunter2}
    - {name: 'b"<', source: {text: gone.txt}}
stages:
  - {map: fn:same, workers: 2}
  - {filter: fn:picky, workers: 2}
  - {map: fn:slow, runner: process}
  - batch: 4
"""


def test_graph_shows_fusion_and_no_secrets_without_opening_data(pipectl, write, monkeypatch):
    monkeypatch.setenv("FOLDER", "hunter2-hunter2")
    write("p.yaml", GRAPH)
    text, mermaid = pipectl("graph", "p.yaml").out, pipectl("graph", "p.yaml", "--format", "mermaid").out
    assert [" ".join(line.split()) for line in text.splitlines()[-4:]] == [
        "/ same map(same) [fused, 2 threads]",
        "\\ picky filter(picky)",
        "- slow map(slow) [1 process]",
        "- batch batch(4)",
    ]
    assert "hunter2" not in text + mermaid and "${FOLDER}" in text
    assert re.search(r'subgraph \w+\["fused, 2 threads"\]\n +n_1\[.*\n +n_2\[.*\n +end', mermaid)
    assert 'n_0_1_0 -->|"b#34;#60;"| n_0' in mermaid


def test_graph_hides_a_variable_that_loading_has_respelt_as_a_path(pipectl, write, monkeypatch):
    monkeypatch.setenv("DATA", "./hunter2-hunter2/")
    write("p.yaml", "source: {csv: '${DATA}a.csv'}")
    assert "csv(${DATA}/a.csv)" in pipectl("graph", "p.yaml").out


def test_events(pipectl):
    with EventLog("log") as log:
        log.scalar("loss", 0.3, step=1)
        log.scalar("loss", 0.2, step=2)
        log.text("note\x1b[2J", "a\nb", step=1)
    listing = pipectl("events", "log").out
    assert re.search(r"loss +scalar +2 +2 +0.2\n", listing) and "\x1b" not in listing
    assert pipectl("events", "log", "--tag", "lo*").out == ".\tloss\t1\t0.3\n.\tloss\t2\t0.2\n"
    values = [json.loads(line)["value"] for line in pipectl("events", "log", "--json").out.splitlines()]
    assert values == [0.3, 0.2, "a\nb"]
    assert pipectl("events", "log", "--csv").out.startswith("run,tag,step")
    status, _, err = pipectl("events", "log", "--tag", "los")
    assert status == 2 and 'did you mean "loss"' in err
    assert pipectl("events", "gone").status == 2


def test_events_lists_the_models_metrics_first(pipectl):
    with EventLog("log") as log:
        for tag in ("trace/w/norm", "pipeline/batch/queue_depth", "train/loss", "eval/loss"):
            log.scalar(tag, 1, step=1)
    tags = [line.split()[1] for line in pipectl("events", "log").out.splitlines()[1:]]
    assert tags == ["eval/loss", "train/loss", "pipeline/batch/queue_depth", "trace/w/norm"]


def test_check_names_every_column_and_the_type_of_a_missing_cell(pipectl, write):
    write("a.csv", "a,b,c,d,e,f,g,h,label\n1,,3,4,5,6,7,8,0\n1,2.5,3,4,5,6,7,8,1\n")
    write("p.yaml", "source: {csv: a.csv}")
    out = pipectl("check", "p.yaml").out
    assert "b: float or missing" in out and "label: int\n" in out


def test_schema(pipectl):
    assert json.loads(pipectl("schema").out)["required"] == ["source"]
