"""`part_every` publishes parts by time. The sinks' clock here is virtual."""

import json
import time
import types

import pytest

from pipeline import DefinitionError, Pipeline, sinks
from runners import Queue


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("pipeline.sinks.file_writer.time", clock)
    monkeypatch.setattr("pipeline.stages.write._LONGEST_IDLE_SECONDS", 0.005)
    return clock


def parts(folder):
    return [[*map(json.loads, file.read_text().split())] for file in sorted(folder.glob("part-*"))]


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_part_ends_once_in_each_period_and_is_never_empty(clock, session, tmp_path):
    with session(sinks.jsonl(tmp_path / "out", part_every="1m"), run_dir=tmp_path / "run") as run:
        run.write([1, 2])
        clock.now = 59
        assert not run.writer.part_is_due
        run.checkpoint()
        assert parts(tmp_path / "out") == []
        clock.now = 60
        assert run.writer.part_is_due
        run.checkpoint()
        run.write([3])
        clock.now = 119
        assert not run.writer.part_is_due
        clock.now = 120
        run.checkpoint()
        clock.now = 1000
        assert not run.writer.part_is_due
        run.checkpoint(final=True)
    assert parts(tmp_path / "out") == [[1, 2], [3]]


def test_a_part_that_ended_after_the_checkpoint_is_taken_back(clock, session, tmp_path):
    sink, options = sinks.jsonl(tmp_path / "out", part_every=60), {"run_dir": tmp_path / "run"}
    with session(sink, **options) as run:
        run.write([1])
        state = run.checkpoint()
        run.write([2])
        clock.now = 60
        run.writer.prepare(False)
    with session(sink, state, **options) as run:
        run.write([2, 3])
        run.checkpoint(final=True)
    assert parts(tmp_path / "out") == [[1, 2, 3]]


@pytest.mark.parametrize("options", [{}, {"lanes": 1}])
@pytest.mark.parametrize("has_folder", [False, True])
def test_a_live_run_publishes_while_its_source_is_idle(has_folder, options, clock, tmp_path):
    queue, out = Queue(), tmp_path / "out"
    pipe = Pipeline(queue, **options).write(sinks.jsonl(out, part_every="1m"))
    with pipe.open(run_dir=tmp_path / "run" if has_folder else None) as run:
        for n in (1, 2):
            queue.put_blocking(n)
            assert next(run) == n
            assert len(parts(out)) == n - 1
            clock.now += 60
            wait_for(lambda n=n: len(parts(out)) == n)
        queue.close()
        assert list(run) == []
    assert parts(out) == [[1], [2]]


def test_a_later_run_publishes_the_rows_that_waited_and_never_changes_a_part(clock, tmp_path):
    def opened(queue):
        return (
            Pipeline(queue)
            .write(sinks.jsonl(tmp_path / "out", part_every="1m"))
            .open(run_dir=tmp_path / "run")
        )

    with opened(queue := Queue()) as run:
        queue.put_blocking(1)
        next(run)
    with opened(queue := Queue()) as run:
        clock.now += 60
        wait_for(lambda: parts(tmp_path / "out") == [[1]])
    for n in (2, 3):
        with opened(queue := Queue()) as run:
            queue.put_blocking(n)
            queue.close()
            assert list(run) == [n]
    assert parts(tmp_path / "out") == [[1], [2], [3]]


def test_it_needs_a_folder_without_old_output(tmp_path):
    with pytest.raises(DefinitionError, match="part_every needs a folder"):
        Pipeline([1]).write(sinks.jsonl(tmp_path / "out.jsonl", part_every="1m")).run_sync()
    Pipeline([1]).write(sinks.jsonl(tmp_path / "out")).run_sync()
    with pytest.raises(DefinitionError, match="overwrite publishes nothing until the run ends"):
        Pipeline([2]).write(sinks.jsonl(tmp_path / "out", part_every="1m", overwrite=True)).run_sync()
    assert parts(tmp_path / "out") == [[1]]
