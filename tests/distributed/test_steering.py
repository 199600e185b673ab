"""Two real processes, whose state is split over four devices, skip steps and call back together."""

import json
from pathlib import Path

import numpy as np
import pytest

from pipeline import load_state

pytestmark = pytest.mark.device
CASES = (
    "skipping too_many steered_by_one_host left_by_one_host failing_on_one_host weighted_sets large_state"
    " failing_large"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("steering")


@pytest.fixture(scope="module")
def pair(launch, folder):
    script = Path(__file__).with_name("steering_job.py")
    statuses, logs = launch(folder, 2, lambda index, port: [script, index, port, *CASES.split()], devices=2)
    assert statuses == [0, 0], "\n".join(logs)
    hosts = [json.loads((folder / f"host{index}.json").read_text()) for index in range(2)]
    return {case: [host[case].get("value", host[case].get("error")) for host in hosts] for case in hosts[0]}


def state_after(steps):
    return [len(steps)] * 7 + [sum(steps)]


def saved(run):
    return [load_state(each).tolist() for each in sorted((run / "checkpoints").iterdir())]


def test_a_nan_in_one_hosts_shard_undoes_the_step_on_all(pair, folder):
    skipped = [[2, 2, "non_finite"], [4, 6, "skip_batches"], [9, 9, "non_finite"]]
    assert pair["skipping"] == [[20, skipped]] * 2
    assert saved(folder / "skipping")[-1] == state_after([1, 3, 7, 8, 10, 11, 12])


def test_one_undone_step_too_many_fails_all_hosts_and_the_checkpoint_before_stands(pair, folder):
    assert all("at step 9, which is one step more than max_skipped=1" in each for each in pair["too_many"])
    assert saved(folder / "too_many")[-1] == state_after([1, 3, 4, 5, 6, 7, 8])


def test_one_hosts_callback_saves_and_stops_all(pair, folder):
    assert pair["steered_by_one_host"] == [host[0] for host in pair["large_state"]] == [["finished", 5]] * 2
    for run in ("steered", "steered_large"):
        assert saved(folder / run) == [state_after([1, 2]), state_after(range(1, 6))]


def test_all_hosts_get_each_event_once_although_one_leaves(pair):
    events = [[step, step] for step in range(1, 13)]
    assert pair["left_by_one_host"] == [host[1] for host in pair["large_state"]] == [events] * 2


@pytest.mark.parametrize(("case", "run"), [("failing_on_one_host", "failing"), ("failing_large",) * 2])
def test_a_callback_that_fails_on_one_host_fails_all_after_a_checkpoint(pair, folder, case, run):
    assert all("failed after step 4: ZeroDivisionError" in each for each in pair[case])
    assert saved(folder / run) == [state_after([1, 2, 3, 4])]


def test_weighted_means_cover_every_hosts_tokens(pair):
    tokens = np.concatenate([np.arange(1, n + 1) for n in (1, 7, 2, 8, 3, 2, 1, 6, 4)])
    for metrics in pair["weighted_sets"]:
        assert (metrics["eval/long/loss"], metrics["eval/single/loss"]) == pytest.approx((tokens.mean(), 2))
