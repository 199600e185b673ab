"""`where` sends each row to the sinks that want it."""

import json

import numpy as np
import pyarrow as pa
import pytest

from pipeline import DefinitionError, Pipeline, StageError, load, sinks, sources
from pipeline.errors import ChangedError

ROWS = [{"n": n} for n in range(12)]


def even(row):
    return row["n"] % 2 == 0


def thirds(row):
    return row["n"] % 3 == 0


def numbers(path):
    files = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    return [json.loads(line)["n"] for file in files for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    "pipe",
    [
        Pipeline(ROWS),
        Pipeline({"n": np.arange(12)}),
        Pipeline(ROWS).batch(5, last="pad"),
        Pipeline(ROWS).batch(5).map(pa.table),
        Pipeline(ROWS, lanes=3),
    ],
    ids=["rows", "columns", "padded batches", "tables", "lanes"],
)
def test_rows_go_to_the_sinks_that_want_them_and_the_rest_are_counted(pipe, tmp_path, items):
    pipe = pipe.write(
        sinks.jsonl(tmp_path / "even", where=even),
        sinks.parquet(tmp_path / "thirds", where=thirds),
        sinks.jsonl(tmp_path / "none", where=lambda row: False),
    )
    for _ in range(2):
        stats = pipe.run_sync(run_dir=tmp_path / "run")
        assert (stats.written, stats.unrouted) == (8, 4)
    assert sorted(numbers(tmp_path / "even")) == [0, 2, 4, 6, 8, 10]
    assert sorted(row["n"] for row in items(Pipeline(sources.parquet(tmp_path / "thirds")))) == [0, 3, 6, 9]
    assert numbers(tmp_path / "none") == []


def test_an_edit_in_where_reaches_no_sink(tmp_path):
    one, two = (sinks.jsonl(tmp_path / name, where=lambda row: row.pop("n") < 2) for name in "ab")
    Pipeline(ROWS).write(one, two).run_sync()
    assert numbers(tmp_path / "a") == numbers(tmp_path / "b") == [0, 1]


@pytest.mark.parametrize(("pipe", "saved"), [(Pipeline(ROWS), 7), (Pipeline(ROWS).batch(3), 6)])
def test_an_error_names_the_record_and_the_mended_run_goes_on_from_there(pipe, saved, tmp_path):
    def run(where):
        both = sinks.jsonl(tmp_path / "all"), sinks.jsonl(tmp_path / "some", where=where)
        return pipe.write(*both).run_sync(run_dir=tmp_path / "run")

    with pytest.raises(
        StageError, match=r"test_routing.py:\d+.*row 7.*where=lambda raised ZeroDiv"
    ) as raised:
        run(lambda row: 1 / (row["n"] - 7) and even(row))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert json.loads((tmp_path / "run/summary.json").read_text())["written"] == saved
    run(even)
    assert (numbers(tmp_path / "all"), numbers(tmp_path / "some")) == ([*range(12)], [*range(0, 12, 2)])


def test_another_where_refuses_a_resume(tmp_path):
    Pipeline(ROWS).write(sinks.jsonl(tmp_path / "out", where=even)).run_sync(run_dir=tmp_path / "run")
    with pytest.raises(ChangedError):
        Pipeline(ROWS).write(sinks.jsonl(tmp_path / "out", where=thirds)).run_sync(run_dir=tmp_path / "run")


async def later(row):
    return True


@pytest.mark.parametrize("where", ["n > 3", later, dict, lambda: True])
def test_where_must_be_a_plain_function_of_a_row(where):
    with pytest.raises(DefinitionError, match=r"test_routing.py:\d+: jsonl: "):
        sinks.jsonl("out", where=where)


@pytest.mark.parametrize("where", [lambda row: (n for n in row), lambda row: np.ones(2), lambda row: [False]])
def test_where_must_give_one_truth_value(where, tmp_path):
    with pytest.raises(StageError, match=r"row 0.*truth value"):
        Pipeline(ROWS).write(sinks.jsonl(tmp_path / "out", where=where)).run_sync()


def test_yaml(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS * 2))
    (tmp_path / "routes.py").write_text(
        "def small(row):\n    return row['n'] < 2\n\n"
        "def note(row, path):\n    with open(path, 'a') as file:\n        print(row['n'], file=file)\n"
    )
    (tmp_path / "job.yaml").write_text(
        "source: {jsonl: in.jsonl}\nstages: [{unique: n}]\nsink:\n"
        "  - {jsonl: out/, where: 'routes:small', part_every: 1m}\n"
        f"  - {{function: 'routes:note', where: 'routes:small', args: {{path: '{tmp_path}/notes'}}}}\n"
    )
    assert load(tmp_path / "job.yaml").run_sync().unrouted == 10
    assert (numbers(tmp_path / "out"), (tmp_path / "notes").read_text()) == ([0, 1], "0\n1\n")
    with pytest.raises(DefinitionError, match=r"job.yaml:4: jsonl: where must be a function"):
        (tmp_path / "job.yaml").write_text("source: {jsonl: in.jsonl}\nsink:\n  jsonl: x/\n  where: 3\n")
        load(tmp_path / "job.yaml")
