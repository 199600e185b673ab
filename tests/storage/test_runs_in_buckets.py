"""Whatever takes a folder also takes the URL of an object store."""

import contextlib
import itertools
import json
import time
from pathlib import Path

import pytest

from pipeline import (
    CheckpointError,
    DefinitionError,
    Pipeline,
    PipelineWarning,
    StageError,
    load_state,
    sinks,
)
from pipeline.cli import main
from pipeline.engine import execution
from pipeline.engine.stats import reporting
from pipeline.events import EventLog, EventLogError, EventReader, files, read_events
from tests.buckets import SEAWEEDFS

MODEL = """
import jax.numpy as jnp

def rows():
    return [{"x": float(n)} for n in range(12)]

def check(row):
    if row["x"] == 2:
        raise ValueError("a bad record")
    return row

def init(key):
    return {"total": jnp.zeros(())}

def step(state, batch, key):
    return {"total": state["total"] + jnp.sqrt(9 - batch["x"]).sum()}, {"loss": batch["x"].mean()}
"""
YAML = """
source: {python: "bucket_model:rows"}
stages:
  - {map: "bucket_model:check", max_errors: 1}
  - batch: 1
  - {train: "bucket_model:step", init: "bucket_model:init", mesh: {data: 1}}
checkpoint: {every: 4}
trace: {every: 2}
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def odd(n):
    if n % 10 == 3:
        raise ValueError("a bad record")
    return n


def add(state, batch, key):
    return {"total": state["total"] + batch.sum()}, {}


def job(url, epochs=1, **options):
    sink = sinks.jsonl(f"{url}/out/", part_rows=10, **options)
    return Pipeline(range(40), epochs=epochs).map(odd, max_errors=9).write(sink)


def rows(bucket):
    return [int(line) for _, data in sorted(bucket.contents("out").items()) for line in data.splitlines()]


GOOD = [n for n in range(40) if n % 10 != 3]


@pytest.mark.anyio
async def test_a_run_is_extended_through_lost_replies_and_refusals(bucket):
    bucket.inject_faults(0.02, seed=1)
    for epochs in (1, 2):
        pipe = job(bucket.url, epochs).checkpoint(every=25)
        stats = await pipe.run(run_dir=f"{bucket.url}/run")
        assert rows(bucket) == GOOD * epochs
    assert bucket.injected and stats.rejected == 4
    assert not list(Path().iterdir())


def test_a_finished_output_is_left_alone_refused_or_replaced(bucket):
    for _ in range(2):
        assert job(bucket.url).run_sync(run_dir=f"{bucket.url}/run").written == 36
        listed = bucket.contents("run")["rejected.jsonl"].splitlines()
        assert (rows(bucket), [json.loads(line)["key"]["row"] for line in listed]) == (GOOD, [3, 13, 23, 33])
    with pytest.raises(DefinitionError, match=r"already holds part-00000.jsonl"):
        job(bucket.url).run_sync()
    Pipeline([7]).write(sinks.jsonl(f"{bucket.url}/out", overwrite=True)).run_sync()
    assert bucket.contents("out") == {"part-00000.jsonl": b"7\n"}


def test_a_run_that_saves_nothing_still_learns_that_it_was_replaced(bucket, monkeypatch):
    monkeypatch.setattr(reporting, "BUCKET_SECONDS", 0.05)
    pipe, folder = Pipeline(range(1000)), f"{bucket.url}/run"
    with pytest.raises(CheckpointError, match="taken over"), pipe.open(run_dir=folder) as older:
        pipe.run_sync(run_dir=folder)
        before = bucket.contents("run")
        for _ in older:
            time.sleep(0.01)
        pytest.fail("the older run went on to its end")
    after = bucket.contents("run")
    assert {name: data for name, data in after.items() if "tfevents" not in name}.items() <= before.items()
    assert json.loads(after["summary.json"])["status"] == "finished"


def test_an_event_log_that_is_opened_late_hides_nothing_of_a_newer_attempt(bucket, monkeypatch):
    pipe, folder = Pipeline(range(5)), f"{bucket.url}/run"

    def late_log(*arguments, **options):
        monkeypatch.setattr(execution, "EventLog", EventLog)
        with pipe.open(run_dir=folder) as newer:
            for n in newer:
                newer.log.scalar("x", n, n)
        return EventLog(*arguments, **options)

    monkeypatch.setattr(execution, "EventLog", late_log)
    with pytest.raises(CheckpointError, match="taken over"):
        pipe.run_sync(run_dir=folder)
    assert len(bucket.names("run/events")) == 2
    assert [event.step for event in read_events(folder, tags="x")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["summary.json", "status", "rejected.jsonl"])
def test_a_write_that_arrives_after_a_newer_attempt_misleads_nobody(bucket, name, capsys):
    def pipe(epochs=1):
        return Pipeline(range(40), epochs=epochs).map(odd, max_errors=9)

    folder, arrived = f"{bucket.url}/run", []

    def overtake(request):
        if request.command == "PUT" and f"/run/{name}" in request.path and not arrived:
            arrived.append(name)
            pipe().run_sync(run_dir=folder)

    bucket.proxy.fault = overtake
    with contextlib.suppress(CheckpointError), pipe().open(run_dir=folder) as older:
        assert list(itertools.islice(older, 6)) == GOOD[:6]
    assert arrived and json.loads(bucket.contents("run")["summary.json"])["status"] == "finished"
    assert main(["top", folder]) == 0 and "finished" in capsys.readouterr().out
    assert main(["report", folder]) == 0
    assert bucket.contents("run")["report.html"].count(b"a bad record") == 4
    bucket.files.get(f"{folder}/", "copy", recursive=True)
    for place in ("copy", folder):
        with pipe(epochs=2).open(run_dir=place) as run:
            assert (next(run), run.stats().rejected) == (0, 4)
    for listed in (Path("copy/rejected.jsonl").read_bytes(), bucket.contents("run")["rejected.jsonl"]):
        assert [json.loads(line)["key"]["row"] for line in listed.splitlines()] == [3, 13, 23, 33]


def test_a_resume_that_is_refused_leaves_the_running_attempt_alone(bucket):
    pipe, folder = Pipeline(range(40)), f"{bucket.url}/run"
    with pipe.open(run_dir=folder) as first:
        assert list(itertools.islice(first, 6)) == [*range(6)]
    with pipe.open(run_dir=folder) as running:
        with pytest.raises(CheckpointError, match="belongs to a different pipeline"):
            pipe.batch(2).run_sync(run_dir=folder)
        assert list(running)[-1] == 39
    assert json.loads(bucket.contents("run")["summary.json"])["status"] == "finished"


def test_a_finished_run_that_was_killed_before_its_summary_file_gets_one(bucket):
    pipe, folder = Pipeline(range(4)), f"{bucket.url}/run"
    pipe.run_sync(run_dir=folder)
    summary = bucket.contents("run")["summary.json"]
    bucket.files.rm_file(f"{folder}/summary.json")
    pipe.run_sync(run_dir=folder)
    assert bucket.contents("run")["summary.json"] == summary


def test_another_run_may_not_take_an_output_unless_it_overwrites(bucket):
    def slow(**options):
        return Pipeline(range(10**9)).write(sinks.jsonl(f"{bucket.url}/out/", **options))

    with pytest.raises(StageError, match="taken it over"), slow().open(run_dir="first"):
        with pytest.raises(DefinitionError, match=r"another run or sink is writing .* overwrite=True"):
            job(bucket.url).run_sync(run_dir="second")
        job(bucket.url, overwrite=True).run_sync(run_dir="third")
    assert rows(bucket) == GOOD
    with pytest.raises(DefinitionError, match="another run or sink is writing"):
        Pipeline([1]).write(*[sinks.jsonl(f"{bucket.url}/twice.jsonl")] * 2).run_sync()


def test_a_damaged_checkpoint_is_set_aside(bucket):
    job(bucket.url).checkpoint(every=8).run_sync(run_dir=f"{bucket.url}/run")
    newest = max(bucket.names("run/checkpoints"))
    bucket.files.pipe_file(f"{bucket.url}/run/checkpoints/{newest}", b"torn")
    with pytest.warns(PipelineWarning, match="going back to"):
        assert job(bucket.url).checkpoint(every=8).run_sync(run_dir=f"{bucket.url}/run").status == "finished"
    assert rows(bucket) == GOOD and newest in bucket.names("run/checkpoints")


def test_a_run_folder_that_has_lost_its_log_is_not_started_over(bucket):
    Pipeline([1]).run_sync(run_dir=bucket.url)
    for name in bucket.names("log"):
        bucket.files.rm_file(f"{bucket.url}/log/{name}")
    before = bucket.contents()
    with pytest.raises(CheckpointError, match="log is missing"):
        Pipeline([1]).run_sync(run_dir=bucket.url)
    assert bucket.contents() == before


def test_an_outage_costs_a_checkpoint_and_never_looks_like_damage(bucket, caplog):
    pipe, folder, faults = Pipeline(range(40)).checkpoint(every=10), f"{bucket.url}/run", [403]
    bucket.proxy.fault = lambda request: faults.pop() if faults and b"msgpack" in request.text else None
    assert pipe.run_sync(run_dir=folder).status == "finished"
    assert "the last checkpoint stands" in caplog.text
    bucket.proxy.fault = lambda request: 403 if "msgpack" in request.path else None
    with pytest.raises(CheckpointError, match=r"cannot be used: .*checkpoint.msgpack"):
        pipe.run_sync(run_dir=folder)


@pytest.mark.skipif(SEAWEEDFS, reason="it makes a bucket at the first write")
def test_a_missing_bucket_is_named(bucket):
    url = bucket.url.replace("://pipectl", "://absent")
    with pytest.raises(CheckpointError, match=f"the run folder {url} cannot be used"):
        Pipeline([1]).run_sync(run_dir=url)
    with pytest.raises(StageError, match=f"cannot write {url}"):
        Pipeline([1]).write(sinks.csv(url)).run_sync()
    with pytest.raises(StageError, match=f"cannot write the cache in {url}"):
        Pipeline([1]).map(pytest.fail).cache(url, version=1).run_sync()


def test_a_cache_serves_later_runs_until_it_is_out_of_date(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def cached(version):
        pipe = Pipeline(range(40), shuffle=True).map(odd, max_errors=9).cache(bucket.url, version=version)
        with pipe.open() as run:
            assert sorted(run) == GOOD
        return run.stats().rejected, sum(
            stage.items_in for stage in run.stats().stages.values() if stage.kind == "map"
        )

    assert [cached(1), cached(1), cached(2)] == [(4, 40), (4, 0), (4, 40)]
    stored = bucket.contents()
    assert len(stored) == 2 and not list(tmp_path.iterdir())
    for name, data in stored.items():
        bucket.files.pipe_file(f"{bucket.url}/{name}", data[:30] + b"\xff\xff" + data[32:])
    with pytest.raises(StageError, match=rf"{bucket.url}/\w+.cache is damaged"):
        cached(1)


def test_a_format_that_cannot_stream_is_printed_from_the_run_folder(bucket, capfdbinary):
    Pipeline([{"a": 1}]).write(sinks.parquet("-")).run_sync(run_dir=bucket.url)
    assert capfdbinary.readouterr().out == bucket.contents()["stdout.parquet"]


@pytest.mark.device
def test_a_local_run_folder_goes_on_in_a_bucket_and_back(bucket):
    def pipe(steps):
        return Pipeline(range(40)).map(odd, max_errors=9).batch(4).train(add, state={"total": 0}, steps=steps)

    pipe(2).run_sync(run_dir="first")
    bucket.files.put("first/", bucket.url, recursive=True)
    assert load_state(bucket.url)["total"] == sum(GOOD[:8])
    pipe(5).run_sync(run_dir=bucket.url)
    predicted = (
        Pipeline([0] * 4).batch(4).predict(lambda state, x: {"y": x + state["total"]}, restore=bucket.url)
    )
    with predicted.open() as run:
        assert next(run)["y"].tolist() == [sum(GOOD[:20])] * 4
    bucket.files.get(f"{bucket.url}/", "last", recursive=True)
    assert pipe(9).run_sync(run_dir="last").rejected == 4
    assert load_state("last")["total"] == sum(GOOD)


@pytest.mark.device
def test_every_command_reads_a_run_in_a_bucket(bucket, capsys):
    Path("bucket_model.py").write_text(MODEL)
    Path("p.yaml").write_text(YAML)

    def pipectl(*words, status=0):
        assert main([*words]) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    url = bucket.url
    assert f"pipectl replay {url}" in pipectl("run", "p.yaml", "--run-dir", url, "--timeline", status=1)
    assert "failed after" in pipectl("top", url, status=1)
    assert "train/loss" in pipectl("events", url)
    assert "total" in pipectl("trace", url)
    assert "jnp.sqrt" in pipectl("replay", url)
    assert pipectl("report", url).strip() == f"{url}/report.html"
    stored = bucket.contents()
    assert all(text in stored["report.html"] for text in (b"a bad record", b"Traced tensors", b"loss"))
    assert b"could not be read" not in stored["report.html"]
    assert json.loads(stored["timeline.json"])["traceEvents"] and "failure/inputs.npz" in stored
    for command in ("top", "events", "trace", "replay", "report"):
        assert f"{url}/absent" in pipectl(command, f"{url}/absent", status=2)


@pytest.mark.parametrize("command", ["top", "events", "trace", "replay", "report"])
def test_a_command_that_is_denied_says_so_in_one_line(bucket, command, capsys):
    bucket.proxy.fault = lambda request: 403
    assert main([command, bucket.url])
    errors = capsys.readouterr().err
    assert bucket.url in errors and "Traceback" not in errors


def test_an_event_log_can_be_followed_across_its_objects(bucket, monkeypatch):
    monkeypatch.setattr(files, "_OBJECT_BYTES", 200)
    reader, seen = EventReader(bucket.url), []
    with EventLog(bucket.url) as log:
        for step in range(12):
            log.scalar("x", step, step)
            log.flush()
            seen += [event.step for event in reader.read()]
    assert seen == list(range(12)) and 1 < len(bucket.names("")) < 12
    with EventLog(bucket.url, start_step=5) as log:
        log.scalar("x", -1, 5)
    assert [event.value for event in read_events(bucket.url)] == [0, 1, 2, 3, 4, -1]


def test_events_whose_upload_failed_go_with_the_next(bucket):
    with pytest.raises(EventLogError), pytest.warns(PipelineWarning), EventLog(bucket.url) as log:
        bucket.proxy.fault = lambda request: 403
        log.scalar("x", 0, 0)
        with pytest.raises(EventLogError, match="could not be written"):
            log.flush()
        bucket.proxy.fault = lambda request: None
        log.scalar("x", 1, 1)
    assert ([event.step for event in read_events(bucket.url)], log.dropped) == ([0, 1], 0)


@pytest.mark.parametrize("moment", range(1, 7))
def test_another_host_may_make_a_sinks_folder_at_any_moment(bucket, moment):
    requests = itertools.count(1)

    def other_host(request):
        if next(requests) == moment:
            bucket.files.pipe_file(f"{bucket.url}/out/.theirs", b"")

    bucket.proxy.fault = other_host
    assert Pipeline([{"x": 1}]).write(sinks.jsonl(f"{bucket.url}/out")).run_sync().written == 1
