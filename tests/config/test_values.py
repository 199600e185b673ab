import math
import os

import pytest

ARGS = "source: {{python: 'fn:numbers'}}\nstages:\n  - map: fn:anything\n    args:\n      x: {}\n"
SIMPLE = """
source: {python: "fn:numbers"}
stages:
  - map: fn:add
    args: {by: 10}
  - map: fn:add
  - batch: 2
  - unbatch
"""
SCALARS = [
    ("1e-3", 0.001),
    ("1e3", 1000.0),
    ('"1e-3"', "1e-3"),
    ("no", "no"),
    ("on", "on"),
    ("010", 10),
    ("0o10", 8),
    ("0x1F", 31),
    ("10_000", 10_000),
    ("2024_01", "2024_01"),
    ("1:30", "1:30"),
    ("2024-01-02", "2024-01-02"),
    ("two\xa0words", "two\xa0words"),
    ('"1\xa0"', "1\xa0"),
    ("True", True),
    ("~", None),
    ("-.inf", -math.inf),
    ("[1, no, 1e1]", [1, "no", 10.0]),
    ("{1: a}", {1: "a"}),
]


def argument(pipe):
    return pipe.stages[0].args["x"]


@pytest.mark.parametrize(("text", "value"), SCALARS)
def test_values_follow_yaml_1_2_in_the_file_and_in_overrides(project, text, value):
    in_file = project.load(ARGS.format(text))
    overridden = project.load(ARGS.format(0), f"stages.anything.args.x={text}")
    assert repr(argument(in_file)) == repr(argument(overridden)) == repr(value)


def test_standard_tags_are_honoured(project):
    assert repr(argument(project.load(ARGS.format("[!!str 1, !!float 1]")))) == "['1', 1.0]"


def test_an_option_takes_the_reading_that_suits_it(project):
    pipe = project.load(
        "name: 010\nsource: {csv: 2024, columns: [1.10, true], header: 2}\n"
        "stages: [take: 1e3]\ncheckpoint: {every: 1e3}"
    )
    assert (pipe.name, pipe.source.columns, pipe.source.header) == ("010", ("1.10", "true"), 2)
    assert pipe.source.path == str(project.folder / "2024")
    assert repr((pipe.stages[0].n, pipe.checkpointing.every)) == "(1000, 1000)"


def test_merges_load_and_own_keys_win(project):
    pipe = project.load("""
        x-one: &one {workers: 2, retries: 1}
        x-two: &two {workers: 3, max_errors: 5}
        source: {python: "fn:numbers"}
        stages:
          - retries: 7
            <<: [*one, *two]
            map: fn:add
    """)
    (stage,) = pipe.stages
    assert (stage.workers, stage.retries, stage.max_errors) == (2, 7, 5)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: f"%YAML 1.1\n---\n{text}...\n---\n".encode(),
        lambda text: text.replace("\n", "\t\n\t# note\n").replace(": ", ":\t").encode(),
    ],
)
def test_a_file_loads_however_it_was_saved(project, save):
    assert project.items(save(SIMPLE)) == [11, 12, 13, 14]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${N}", 3),
        ('"${N}"', "3"),
        ("${N}${N}", "33"),
        ("${UNSET:-1e-3}", 0.001),
        ("${EMPTY:-5}", 5),
        ("${EMPTY}", ""),
        ("${UNSET:-${N}}", 3),
        ("$${N} $5", "${N} $5"),
        ("${TRICKY}", "a: [${N} # b"),
    ],
)
def test_variables(project, monkeypatch, text, value):
    for name, setting in {"N": "3", "EMPTY": "", "TRICKY": "a: [${N} # b"}.items():
        monkeypatch.setenv(name, setting)
    assert repr(argument(project.load(ARGS.format(text)))) == repr(value)


def test_only_values_from_the_environment_are_recorded(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-value")
    pipe = project.load(ARGS.format("key-${TOKEN}-${UNSET:-x}"))
    assert pipe.variables == {"TOKEN": "s3cr3t-value"}
    pipe.run_sync(run_dir="run")
    stored = [path.read_bytes() for path in project.folder.parent.glob("run/**/*") if path.is_file()]
    assert stored and not any(b"s3cr3t" in data for data in stored)


def test_an_override_spares_an_unset_variable(project):
    assert argument(project.load(ARGS.format("${UNSET}"), "stages.0.args.x=1")) == 1


def test_paths_start_from_the_file_or_for_an_override_the_working_directory(project):
    project.write("data/a.txt", "beside\n")
    project.write("../b.txt", "here\n")
    assert project.items("source: {text: data/*.txt}") == [{"text": "beside"}]
    assert project.items("source: {text: data/*.txt}", "source.path=*.txt") == [{"text": "here"}]
    pipe = project.load("source: {text: ['-', 'memory://a', ~/c]}\nsink: {jsonl: ./out/}")
    assert pipe.source.path == ("-", "memory://a", os.path.expanduser("~/c"))
    assert pipe.stages[0].sinks[0].path == f"{project.folder}/out/"


@pytest.mark.parametrize(
    ("overrides", "items"),
    [
        (["stages.add.args.by=100"], [101, 102, 103, 104]),
        (["stages.add_2.args.by=0"], [10, 11, 12, 13]),
        (["stages[1].name=last", "stages.last.args={by: 2}"], [12, 13, 14, 15]),
        (["stages.batch.size=3", "stages.batch.last=drop"], [11, 12, 13]),
        (["stages.batch=3", "stages.unbatch={take: 0}"], []),
        (["source.args.count=1", "epochs=2"], [11, 11]),
        (["stages=[]", "shard=[1, 4]"], [1]),
    ],
)
def test_overrides(project, overrides, items):
    assert project.items(SIMPLE, *overrides) == items


def test_an_override_leaves_aliases_alone(project):
    text = "source: {python: fn:numbers}\nstages: [{map: fn:add, args: &a {by: 1}}, {map: fn:add, args: *a}]"
    assert project.items(text, "stages.add.args.by=10") == [11, 12, 13, 14]


def test_combinations_list_pipelines_or_bare_sources(project):
    text = """
        source:
          concat:
            - python: fn:numbers
              args: {count: 2}
            - name: big
              source: {python: fn:numbers}
              stages: [map: fn:add]
    """
    assert project.items(text, "source.concat.big.stages.add.args.by=10") == [0, 1, 10, 11, 12, 13]


def test_sinks_become_the_last_stage(project):
    project.write("a.csv", "x\n1\n2\n")
    text = "source: {csv: a.csv}\nsink: [{jsonl: a.jsonl}, {csv: b.csv}]\ncheckpoint: {every: 5m, keep: 1}"
    pipe = project.load(text, "sink.csv.path=c.csv")
    assert (pipe.checkpointing.every, pipe.checkpointing.keep) == (300.0, 1)
    assert pipe.run_sync().written == 2
    assert (project.folder / "a.jsonl").read_text() == '{"x":1}\n{"x":2}\n'
    assert (project.folder.parent / "c.csv").read_text().split() == ["x", "1", "2"]
    assert project.load(text, "sink=null").stages == ()
