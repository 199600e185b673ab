import pytest

from pipeline import Pipeline, StageError, sources
from tests.engine.workers.diary import Plain, assert_whole_lives


def work(pipe, diary, **args):
    return pipe.map(Plain, args={"path": str(diary), **args}, runner="dask", max_errors="unlimited")


def test_each_worker_has_one_instance_for_all_epochs_and_lanes(cluster, tmp_path):
    inner = work(Pipeline(range(20)), tmp_path / "diary", add=1)
    with Pipeline(sources.concat([inner]), epochs=3, lanes=2).batch(2).open(cluster=cluster) as run:
        assert sorted(int(item) for batch in run for item in batch) == sorted([*range(1, 21)] * 3)
        assert_whole_lives(tmp_path / "diary", 2)


def test_clean_up_runs_when_the_run_is_left(cluster, tmp_path):
    with work(Pipeline(range(10**9)), tmp_path / "diary").open(cluster=cluster) as run:
        next(run)
    assert_whole_lives(tmp_path / "diary", 2)


@pytest.mark.parametrize(("step", "message"), [("init", "started"), ("exit", "cleaned up")])
def test_a_failure_to_start_or_to_clean_up_fails_the_stage(cluster, tmp_path, step, message):
    with pytest.raises(StageError, match=f"Plain could not be {message}: OSError: no {step}") as caught:
        work(Pipeline(range(20)), tmp_path / "diary", fail_in=step).run_sync(cluster=cluster)
    assert caught.value.key is None
