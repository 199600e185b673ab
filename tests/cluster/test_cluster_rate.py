import time

from pipeline import Pipeline


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_workers_share_one_rate(cluster):
    began = time.monotonic()
    pipe = Pipeline(range(30)).map(lambda _: time.monotonic(), runner="dask", rate="25/s")
    with pipe.open(cluster=cluster) as run:
        assert max(run) - began > 28 / 25
    assert run.stats().verdict.cause == "rate"


def test_a_long_retry_after_frees_its_worker_when_the_run_ends(cluster, tmp_path):
    def call(item):
        with open(tmp_path / "calls", "a") as file:
            file.write("x")
        if item == 0:
            error = OSError()
            error.retry_after = 600
            raise error

    with (
        Pipeline(range(1000)).map(call, runner="dask", rate="2/s", retries=1, workers=1).open(cluster=cluster)
    ):
        until((tmp_path / "calls").exists)
        time.sleep(0.7)
    assert (tmp_path / "calls").read_text() == "x"
    until(lambda: not any(cluster.run(lambda dask_worker: dask_worker.state.executing_count).values()))
