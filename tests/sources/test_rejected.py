"""`sources.rejected` gives the source records that a run set aside, and never others."""

import gzip
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from pipeline import (
    CheckpointError,
    DefinitionError,
    Pipeline,
    PipelineWarning,
    StageError,
    load,
    sinks,
    sources,
)
from runners import Queue

BAD = [3, 13, 23, 33]
RELEASE = Path(__file__).parents[1] / "resume/version_1"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    put("data/a.jsonl", range(20))
    put("data/b.jsonl", range(20, 40))


def put(name, numbers):
    Path(name).write_text("".join(json.dumps({"id": number}) + "\n" for number in numbers))


def spoil(row):
    if row.pop("id") % 10 == 3:
        raise ValueError("a bad row")
    return row


def first_run(source, **options):
    Pipeline(source, **options).map(spoil, max_errors="unlimited").run_sync(run_dir="run")


def again(run="run", run_dir=None, **options):
    with Pipeline(sources.rejected(run, **options)).open(run_dir=run_dir) as rows:
        return list(rows)


def ids(*args, **options):
    return sorted(row["id"] for row in again(*args, **options))


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "epochs": 3}, {"lanes": 4}])
def test_each_record_comes_once_as_the_source_gave_it(options, monkeypatch):
    first_run(sources.jsonl("data"), **options)
    monkeypatch.chdir("data")
    assert again("../run") == [{"id": number} for number in BAD]


def test_records_after_the_checkpoint_are_left_to_the_resume():
    pipe = Pipeline(sources.jsonl("data")).map(spoil, max_errors=9)
    with pipe.open(run_dir="run") as run:
        for _ in range(15):
            next(run)
    shutil.copytree("run", "killed")
    pipe.run_sync(run_dir="run")
    shutil.copy("run/rejected.jsonl", "killed")
    assert ids("killed") == BAD[:2]
    pipe.run_sync(run_dir="killed")
    assert ids("killed") == BAD


def test_it_resumes_shards_and_can_be_run_again_itself():
    first_run(sources.jsonl("data"))
    pipe, given = Pipeline(sources.rejected("run")), []
    for _ in BAD:
        with pipe.open(run_dir="second") as run:
            given.append(next(run)["id"])
    assert given == BAD and again(run_dir="second") == []
    with Pipeline(sources.rejected("run"), shard=(1, 2)).open() as run:
        assert [row["id"] for row in run] == BAD[1::2]
    pipe.map(lambda row: 1 / (row["id"] - 23), max_errors=1).run_sync(run_dir="third")
    assert json.loads(Path("third/rejected.jsonl").read_text())["key"]["line"] == 4
    assert ids("third") == [23]


def test_a_bad_batch_gives_the_records_that_were_blamed():
    def together(batch):
        if {20, 23} <= set(batch["id"]) or 5 in batch["id"]:
            raise ValueError
        return batch

    Pipeline(sources.jsonl("data")).batch(4).map(together, max_errors=5).run_sync(run_dir="run")
    assert ids() == [5, 20, 21, 22, 23]


def test_bad_children_give_their_record_once():
    pipe = Pipeline(sources.jsonl("data")).flat_map(lambda row: [row, dict(row)]).map(spoil, max_errors=8)
    pipe.run_sync(run_dir="run")
    with pytest.warns(PipelineWarning, match="their other items will come a second time"):
        assert ids() == BAD


def test_a_row_that_lost_its_key_is_not_guessed():
    pipe = Pipeline(sources.jsonl("data")).batch(10).flat_map(lambda batch: [{"id": n} for n in batch["id"]])
    pipe.map(spoil, max_errors=4).run_sync(run_dir="run")
    with pytest.raises(StageError, match="made from a whole batch"):
        again()
    assert again(max_errors=4) == []


def test_a_zip_is_refused():
    pipe = Pipeline(sources.zip([sources.jsonl("data"), range(40)])).map(
        lambda pair: spoil(pair[0]), max_errors=4
    )
    pipe.run_sync(run_dir="run")
    with pytest.raises(StageError, match="the source is a zip"):
        again()


def test_records_that_cannot_be_decoded_are_set_aside_again():
    Path("data/c.jsonl").write_text('{"id": 40}\n{broken\n{"id": 43}\n')
    Path("data/d.jsonl.gz").write_bytes(gzip.compress(b'{"id": 50}\n' * 3)[:-12])
    first_run(sources.jsonl("data", max_errors=2))
    assert ids(run_dir="second") == [*BAD, 43]
    listed = [
        json.loads(line)["key"]["file"] for line in Path("second/rejected.jsonl").read_text().splitlines()
    ]
    assert listed == ["data/c.jsonl", "data/d.jsonl.gz"]
    assert ids(stage="spoil") == [*BAD, 43] and ids(stage="jsonl") == []


def test_a_file_that_could_not_be_opened_gives_all_its_rows(bucket):
    bucket.files.pipe(f"{bucket.url}/a.jsonl", b'{"id": 0}\n{"id": 1}\n{"id": 2}\n')
    bucket.proxy.fault = lambda request: (
        403 if request.command == "GET" and ".jsonl" in request.path else None
    )
    Pipeline(sources.jsonl(bucket.url, max_errors=1)).run_sync(run_dir="run")
    bucket.proxy.fault = lambda request: None
    assert ids() == [0, 1, 2]


def test_csv_rows_have_the_types_of_the_whole_table_or_those_that_are_given():
    Path("data/a.csv").write_text("id,zip,size\n1,01234,1\n2,02134,2\n")
    Path("data/b.csv").write_text("id,zip,size\n3,12345,3\n4,12346,big\n")
    first_run(sources.csv("data", types={"size": "int"}, max_errors=1))
    assert again() == [{"id": 3, "zip": "12345", "size": 3}]
    assert [row["size"] for row in again(source=sources.csv("data", types={"size": "str"}))] == ["3", "big"]
    with pytest.raises(DefinitionError, match=r"csv\.header was not set and is now False"):
        again(source=sources.csv("data", header=False))


def test_whole_files_and_windows_of_tokens():
    def fail(item):
        raise ValueError

    for name in ("x/1.png", "y/2.png", "y/3.png"):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).write_text(name)
    Pipeline(sources.images("images")).skip(2).map(fail, max_errors=1).run_sync(run_dir="run")
    assert again() == [{"path": "images/y/3.png", "data": b"y/3.png", "label": 1}]
    for number in range(2):
        np.save(f"data/{number}.npy", np.arange(7) + 10 * number)
    pipe = Pipeline(sources.tokens("data", length=2)).skip(4).take(1).map(fail, max_errors=1)
    pipe.run_sync(run_dir="tokens")
    assert [row["tokens"].tolist() for row in again("tokens")] == [[12, 13]]


def test_a_mixture_gives_the_records_of_all_its_pipelines_or_of_one():
    def source():
        web = Pipeline(sources.jsonl("data/a.jsonl"), name="web").map(dict)
        code = Pipeline(sources.concat([sources.jsonl("data/b.jsonl"), [{"id": 53}]]), name="code")
        return sources.mix([web, code], until="all")

    first_run(source())
    assert ids(branch="web") == BAD[:2]
    with pytest.raises(DefinitionError, match=r'how to open its source "mix/code/concat/1/source"'):
        again()
    assert ids(source=source()) == [*BAD, 53]


def test_a_cache_changes_nothing():
    Pipeline(sources.jsonl("data"), epochs=2).cache().map(spoil, max_errors=4).run_sync(run_dir="run")
    assert ids() == BAD


def test_other_data_is_refused_and_moved_data_is_not():
    first_run(sources.jsonl("data"))
    shutil.copytree("data", "moved")
    put("data/b.jsonl", range(40, 60))
    with pytest.raises(DefinitionError, match=r"could be other records.*b\.jsonl"):
        again()
    shutil.rmtree("data")
    with pytest.raises(DefinitionError, match="if the data has moved, give rejected its source"):
        again()
    assert ids(source=sources.jsonl("moved")) == BAD


def test_a_sequence_must_be_given_and_be_the_same():
    first_run(rows := [{"id": number} for number in range(40)], shuffle=True)
    assert ids(source=rows) == BAD
    with pytest.raises(DefinitionError, match="could be other records"):
        again(source=rows[::-1])


def rows_of_a_table():
    return ({"id": number, "vector": np.full(2, number)} for number in range(40))


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_the_records_of_a_generator_are_kept(runner):
    pipe = Pipeline(rows_of_a_table, shuffle=True).shuffle_buffer(9).prefetch()
    pipe.map(spoil, max_errors=4, workers=2, runner=runner).run_sync(run_dir="run")
    assert sorted((row["id"], *row["vector"]) for row in again()) == [(n, n, n) for n in BAD]


def test_copies_take_bounded_memory_behind_a_shuffle_buffer(monkeypatch):
    def rows():
        return ({"id": number, "vector": np.zeros(10_000)} for number in range(2000))

    def peak(run_dir):
        tracemalloc.start()
        Pipeline(rows).map(spoil, max_errors="unlimited").shuffle_buffer(300).run_sync(run_dir=run_dir)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    monkeypatch.setattr("pipeline.engine.kept.KEPT_BYTES", 40 << 20)
    assert peak("run") < peak(None) + (64 << 20)
    assert ids() == list(range(3, 2000, 10))


def test_the_records_of_a_live_source_are_kept_in_every_run(bucket):
    for numbers in (range(20), range(20, 40)):
        queue = Queue(50)
        for number in numbers:
            queue.put_nowait({"id": number, **({"lock": object()} if number == 33 else {})})
        queue.close()
        Pipeline(queue).map(spoil, max_errors="unlimited").run_sync(run_dir=bucket.url)
    with pytest.raises(StageError, match="could not keep it"):
        again(bucket.url)
    assert ids(bucket.url, max_errors=1) == BAD[:3]


def test_it_can_follow_an_incremental_run():
    source = sources.jsonl("data", incremental=True)
    first_run(source)
    assert ids(run_dir="second", incremental=True) == ids(run_dir="fixed") == BAD
    os.remove("data/a.jsonl")
    put("data/0.jsonl", range(40, 50))
    first_run(source)
    assert ids(run_dir="second", incremental=True) == [43]
    assert ids(run_dir="second", incremental=True) == []
    with pytest.raises(CheckpointError, match="length was 4 and is now 5"):
        again(run_dir="fixed")
    with pytest.raises(StageError, match="its file is gone"):
        again()
    assert ids(max_errors=2) == [23, 33, 43]
    put("data/0.jsonl", range(50, 60))
    with pytest.raises(DefinitionError, match=r'0\.jsonl" has changed'):
        again(max_errors=2)


def test_yaml_and_what_it_took_from_the_environment(monkeypatch, tmp_path):
    os.rename("data", folder := tmp_path / "customer-acme")
    os.mkdir("project")
    monkeypatch.chdir("project")
    monkeypatch.setenv("INPUT", str(folder))
    Path("first.yaml").write_text("source: {jsonl: '${INPUT}', storage_options: {key: hunter2hunter2}}")
    load("first.yaml").map(spoil, max_errors=4).run_sync(run_dir="run")
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"hunter2" not in stored and b"acme" not in stored
    Path("second.yaml").write_text("source: {rejected: run}\nsink: {jsonl: again.jsonl}")
    assert load("second.yaml").run_sync().written == 4
    monkeypatch.delenv("INPUT")
    with pytest.raises(DefinitionError, match="needs the environment variable 'INPUT'"):
        again()
    Path("third.yaml").write_text("source: {rejected: run, source: {jsonl: ../customer-acme}}")
    assert load("third.yaml").write(sinks.jsonl("third.jsonl")).run_sync().written == 4


def test_a_run_of_the_first_release():
    lines = (RELEASE / "stopped-data/run/rejected.jsonl").read_text().splitlines()
    with Pipeline(source := sources.csv(RELEASE / "rows.csv")).open() as run:
        rows = list(run)
    expected = [rows[json.loads(line)["key"]["row"]] for line in lines]
    assert again(RELEASE / "stopped-data/run", source=source) == expected != []


def test_mistakes():
    with pytest.raises(DefinitionError, match="does not exist"):
        again()
    with pytest.raises(DefinitionError, match="has no checkpoint"):
        again("data")
    first_run(sources.jsonl("data"))
    with pytest.raises(DefinitionError, match='did you mean "spoil"'):
        again(stage="spoilt")
    with pytest.raises(DefinitionError, match="this run's own folder"):
        again(run_dir="run")
    Path("run/rejected.jsonl").write_text("[]\n" * 4)
    with pytest.raises(DefinitionError, match="line 1 is not a rejected record"):
        again()
    os.remove("run/rejected.jsonl")
    with pytest.raises(DefinitionError, match="has 0 lines, but the run listed 4"):
        again()
