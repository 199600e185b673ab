import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

from pipeline import DefinitionError, Pipeline, PipelineError, StageError
from runners import WorkerDied


def noisy(item, rng):
    return {"n": item, "draw": rng.random(), "pixels": np.full(1000, item, np.float32)}


def odd(item):
    return item["n"] % 2


def spread(item, rng):
    for child in range(item["n"] % 4):
        yield item["n"], child, item["draw"], int(rng.integers(1000)), float(item["pixels"].sum())


def chain(runner, **options):
    pipe = Pipeline(range(150), shuffle=True, epochs=2, seed=3)
    return (
        pipe.map(noisy, runner=runner, **options).filter(odd, runner=runner).flat_map(spread, runner=runner)
    )


def picky(item):
    if item in (7, 20):
        raise ValueError(f"no {item}")
    return item


def where(item):
    time.sleep(0.01)
    return os.getpid(), time.monotonic()


@pytest.mark.anyio
async def test_the_items_and_their_draws_are_those_of_threads(cluster, items):
    async with chain("dask").open(cluster=cluster.scheduler.address) as run:
        assert [item async for item in run] == items(chain("thread"))


@pytest.mark.parametrize("first, second", [("dask", "thread"), ("thread", "dask")])
def test_a_position_resumes_with_another_runner(cluster, items, first, second):
    with chain(first).open(cluster=cluster) as run:
        head, position = list(itertools.islice(run, 102)), run.position()
    assert head + items(chain(second), position=position, cluster=cluster) == items(chain("thread"))


def test_an_unordered_stage_loses_and_repeats_nothing(cluster, items):
    pipe = Pipeline(range(200)).map(str, runner="dask", ordered=False)
    with pipe.open(cluster=cluster) as run:
        head, position = list(itertools.islice(run, 70)), run.position()
    assert sorted(map(int, head + items(pipe, position=position, cluster=cluster))) == list(range(200))


def test_all_workers_are_used_unless_fewer_are_asked_for(cluster, items):
    pipe = Pipeline(range(30))
    pids = {pid for pid, _ in items(pipe.map(where, runner="dask"), cluster=cluster)}
    assert pids == set(cluster.run(os.getpid).values())
    ends = [end for _, end in items(pipe.map(where, runner="dask", workers=1), cluster=cluster)]
    assert np.diff(ends).min() >= 0.01


def test_an_error_comes_after_the_items_before_it_with_the_workers_traceback(cluster):
    seen = []
    with (
        pytest.raises(StageError) as caught,
        Pipeline(range(50)).map(picky, runner="dask").open(cluster=cluster) as run,
    ):
        seen.extend(run)
    assert (seen, caught.value.stage, caught.value.key.row) == (list(range(7)), "picky", 7)
    assert 'raise ValueError(f"no {item}")' in "".join(traceback.format_exception(caught.value.__cause__))


def test_retries_and_max_errors(cluster, tmp_path):
    def flaky(item):
        if item == 3 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError("once")
        return picky(item)

    with Pipeline(range(30)).map(flaky, runner="dask", retries=1, max_errors=2).open(cluster=cluster) as run:
        assert list(run) == [n for n in range(30) if n not in (7, 20)]
    assert run.stats().rejected == 2


def test_a_slow_consumer_stops_an_endless_flat_map(cluster, tmp_path):
    def endless(item):
        for n in itertools.count():
            with open(tmp_path / str(item), "ab") as log:
                log.write(b".")
            time.sleep(0.001)
            yield n, bytes(1 << 20)

    with Pipeline([0]).flat_map(endless, runner="dask").open(cluster=cluster) as run:
        assert [next(run)[0] for _ in range(3)] == [0, 1, 2]
        made = None
        while made != (made := (tmp_path / "0").stat().st_size):
            assert made < 600
            time.sleep(0.5)


def test_leaving_does_not_wait_for_a_call_and_the_worker_drops_the_rest(cluster, tmp_path):
    def held(item):
        (tmp_path / f"began {item}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    with Pipeline(range(100)).map(held, runner="dask").open(cluster=cluster):
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
    (tmp_path / "go").touch()
    assert cluster.gather(cluster.map(abs, [-1, -2])) == [1, 2]
    assert len(list(tmp_path.glob("began*"))) == 2
    assert not any(cluster.run(lambda: len(sys.modules["runners.dask.tasks"]._sessions)).values())


def test_instances_of_a_local_class_come_back_as_such(cluster, items):
    class Point:
        def __init__(self, x):
            self.x = x

    points = items(Pipeline(range(20)).map(lambda x: Point(x), runner="dask"), cluster=cluster)
    assert [(type(point), point.x) for point in points] == [(Point, x) for x in range(20)]


def test_a_large_function_and_large_items_arrive_whole_and_writable(cluster, items):
    table = np.arange(3_000_000)
    pipe = Pipeline([np.ones(3_000_000, int)] * 2).map(lambda item: item.__iadd__(table), runner="dask")
    for item in items(pipe, cluster=cluster):
        assert item.flags.writeable and (item == table + 1).all()


def test_what_cannot_be_sent_is_named(cluster, items):
    lock = threading.Lock()
    pipe = Pipeline(range(9)).map(abs, runner="dask")
    with pytest.raises(StageError, match=r'"locked".*function cannot be sent to a Dask worker'):
        items(pipe.map(lambda x: lock.locked(), runner="dask", name="locked"), cluster=cluster)
    pipe = pipe.map(lambda x: threading.Lock() if x == 5 else x, runner="dask")
    with pytest.raises(StageError, match=r"row 5.*result cannot be sent"):
        items(pipe, cluster=cluster)


def test_a_function_that_workers_cannot_load_fails_its_stage(cluster, items):
    class Absent:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return __import__, ("a_module_that_no_worker_has",)

    with pytest.raises(StageError, match=r"function cannot be sent.*a_module_that_no_worker_has"):
        items(Pipeline(range(9)).map(Absent(), runner="dask"), cluster=cluster)


def test_only_the_record_that_keeps_killing_workers_fails(cluster):
    def deadly(item):
        if item == 40:
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    seen = []
    pipe = Pipeline(range(80)).map(abs, runner="dask").map(deadly, runner="dask")
    with (
        pytest.raises(StageError, match="3 workers have died on this record") as caught,
        pipe.open(cluster=cluster) as run,
    ):
        seen.extend(run)
    assert (seen, caught.value.stage, caught.value.key.row) == (list(range(40)), "deadly", 40)
    assert isinstance(caught.value.__cause__, WorkerDied)


def test_a_local_cluster_listens_on_loopback_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("runners.dask.local.cores", lambda: 1)
    before, environment = set(psutil.Process().children(recursive=True)), dict(os.environ)
    threads = set(threading.enumerate())
    with Pipeline(range(5)).map(where, runner="dask").open(cluster="local") as run:
        pids = {pid for pid, _ in run}
        started = set(psutil.Process().children(recursive=True)) - before
        sockets = [each for process in started for each in process.net_connections("inet")]
    assert pids <= {process.pid for process in started}
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert not any(process.is_running() for process in started)
    assert not list(tmp_path.iterdir())
    assert dict(os.environ) == environment
    assert [thread.name for thread in set(threading.enumerate()) - threads] == []


def test_the_loss_of_the_scheduler_fails_the_run(monkeypatch):
    monkeypatch.setattr("runners.dask.local.cores", lambda: 1)
    before = set(psutil.Process().children())
    with Pipeline(range(9), epochs=None).map(where, runner="dask").open(cluster="local") as run:
        worker, _ = next(run)
        [scheduler] = [each for each in set(psutil.Process().children()) - before if each.pid != worker]
        scheduler.kill()
        with pytest.raises(StageError, match=r"scheduler at \S+ was lost"):
            list(run)


def test_what_is_missing_is_said(items, monkeypatch):
    pipe = Pipeline(range(3)).map(abs, runner="dask")
    with pytest.raises(DefinitionError, match="needs a cluster: give --cluster"):
        items(pipe)
    with pytest.raises(PipelineError, match='an address, "local" or a Client, not 3'):
        items(pipe, cluster=3)
    with pytest.raises(DefinitionError, match="Dask worker's thread cannot be stopped"):
        pipe.map(abs, runner="dask", timeout=1)
    monkeypatch.setattr("runners.dask.cluster.CONNECT_SECONDS", 0.3)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(PipelineError, match=f"no Dask scheduler answers at {address}"):
            items(pipe, cluster=address)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(DefinitionError, match='needs the extra "dask"'):
        items(pipe, cluster="local")
