"""Real processes on 127.0.0.1. Starting them is the slow part, so one pair runs all the cases in Python."""

import json
import runpy
import signal
import time
import types
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline import CheckpointError, Pipeline, load_state
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.cli import main

pytestmark = pytest.mark.device
model = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("host_model.py"))))
REFUSALS = {
    "one_file": "shards need a folder, or a file each",
    "other_seeds": "seed is 0 on host 0 and 1 on host 1",
    "other_states": '"w" differs between host 0 and host 1',
    "other_shapes": 'field "x" is float32 (4, 3) on host 0 and float32 (4, 4) on host 1',
    "unsplit": 'field "x" is not split among all the hosts',
    "other_folders": "own1 on host 1 is not host 0's run folder",
}
CASES = (
    "trains split_state uneven timed data_failure after_failure non_finite one_breaks own_loop predicts alone"
    " stop_in_evaluation padded_tokens"
)
YAML = """
source: {python: "host_model:rows"}
checkpoint: {every: 5}
stages:
  - batch: 4
  - train: host_model:step
    init: host_model:init
  - map: host_model:trip
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def pair(job, folder):
    return job(folder, 2, [*CASES.split(), *REFUSALS], devices=2)


def agreed(hosts):
    """What every host's case returned."""
    assert all("value" in host and host["value"] == hosts[0]["value"] for host in hosts), hosts
    return hosts[0]["value"]


def curves(events):
    reader = EventAccumulator(str(events), size_guidance={"scalars": 0}).Reload()
    tags = [tag for tag in reader.Tags()["scalars"] if not tag.startswith("pipeline/")]
    return {tag: {event.step: event.value for event in reader.Scalars(tag)} for tag in tags}


def parts(checkpoint):
    record = Checkpoint.load(checkpoint).record
    return [record, *record["hosts"]]


def lines(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def reference(count, **options):
    """The global batches of two hosts that take rows in turn, four each."""
    order = np.arange(count).reshape(-1, 4, 2).transpose(0, 2, 1).ravel()
    rows = {name: column[order] for name, column in model.data(count).items()}
    return Pipeline(rows).batch(8).train(model.step, init=model.init, device="cpu", **options)


@pytest.mark.parametrize("devices", [1, 4])
def test_two_hosts_train_as_one_does_on_the_same_global_batches(pair, folder, devices):
    with reference(96, mesh={"data": devices}).open() as run:
        losses = [float(metrics["loss"]) for metrics in run]
    assert agreed(pair["trains"])["steps"] == 12
    assert [row["loss"] for row in lines(folder / "loss.jsonl")] == pytest.approx(losses, rel=1e-5)
    for name in ("trains", "split"):
        np.testing.assert_allclose(load_state(folder / name)["w"], run.state["w"], rtol=1e-4, atol=1e-6)


def test_evaluation_counts_every_example_once_with_uneven_or_empty_shards(pair, folder):
    state = load_state(folder / "trains")
    for count, result in ((13, agreed(pair["trains"])), (1, agreed(pair["split_state"])[-1])):
        expected = float(model.score(state, model.data(count))["error"].mean())
        assert result["metrics"]["eval/error"] == pytest.approx(expected, rel=1e-4)
        assert result["metrics"]["eval/id"] == (count - 1) / 2


def test_a_stop_on_one_host_does_not_cut_an_evaluation_short(pair):
    assert agreed(pair["stop_in_evaluation"]) == ["stopped", 199.5]


def test_there_is_one_checkpoint_summary_lock_and_set_of_curves(pair, folder):
    run = folder / "trains"
    assert [part["identity"]["shard"] for part in parts(run / "checkpoints/000001")] == [[0, 2], [1, 2]]
    assert [len(list(run.rglob(name))) for name in ("checkpoints", "summary.json", "lock")] == [1, 1, 1]
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["status"], summary["read"], summary["written"]) == ("finished", 96, 12)
    first = curves(run / "events")
    assert (list(first["train/loss"]), list(first["eval/id"])) == (list(range(1, 13)), [5, 10, 12])
    assert curves(run / "hosts/1/events") == {}


def test_a_split_state_resumes_and_steps_may_grow(pair):
    assert [run["steps"] for run in agreed(pair["split_state"])] == [6, 12, 12]


def test_hosts_in_a_mesh_context_average_real_tokens_and_count_what_they_drop(pair):
    assert agreed(pair["padded_tokens"]) == [5, 7]


def test_data_that_runs_out_unevenly_is_dropped_and_reported(pair):
    assert agreed(pair["uneven"]) == [2, 2, 2]
    assert [text.split(": ")[1] for text in pair["uneven"][0]["warnings"]] == [
        "dropped 1 row (1 on host 0)",
        "dropped 7 rows (4 on host 0, 3 on host 1)",
        "dropped 2 rows (1 on host 0, 1 on host 1)",
    ]


@pytest.mark.parametrize(("name", "stage"), [("timed", "train"), ("loop", "to_device")])
def test_checkpoints_by_the_clock_are_at_the_same_step_on_every_host(pair, folder, name, stage):
    saved = [
        [part["position"]["#"][stage] for part in parts(each)]
        for each in RunFolder(folder / name).checkpoint_folders()
    ]
    assert len(saved) > 2 and all(first == second for first, second in saved)


def test_a_data_failure_on_one_host_stops_both_at_a_step_that_resumes(pair, folder):
    first, second = (host["error"] for host in pair["data_failure"])
    assert second.startswith("StageError") and "row 41" in second
    assert first == second.replace("StageError: ", "HostError: host 1 failed: ")
    saved = parts(folder / "failure/checkpoints/000001")
    assert [(part["position"]["#"]["train"], len(part["rejected"])) for part in saved] == [(4, 0), (4, 1)]
    assert (agreed(pair["after_failure"])["steps"], load_state(folder / "failure")["seen"]) == (11, 88)
    assert [row["key"]["row"] for row in lines(folder / "failure/hosts/1/rejected.jsonl")] == [3]
    assert json.loads((folder / "failure/summary.json").read_text())["rejected"] == 1


def test_all_hosts_find_a_nan_at_the_same_step(pair, folder):
    assert all("turned non-finite at step 8" in host["error"] for host in pair["non_finite"])
    assert not RunFolder(folder / "nan").checkpoint_folders()


def test_a_break_on_one_host_stops_the_other(pair, folder):
    assert (agreed(pair["one_breaks"]), load_state(folder / "break")["seen"]) == (["stopped", 3], 24)


def test_to_device_yields_global_arrays_in_step_and_resumes(pair):
    assert agreed(pair["own_loop"]) == [[8, sum(range(first, first + 8))] for first in range(0, 40, 8)]


def test_predict_writes_each_row_once_though_a_host_failed_on_the_way(pair, folder):
    for failure, written in (host["value"] for host in pair["predicts"]):
        assert "row 61" in failure and written == 101
    rows = sorted(lines(*(folder / "scores").glob("part-*")), key=lambda row: row["id"])
    expected = model.score(load_state(folder / "trains"), model.data(101))["error"]
    np.testing.assert_allclose([row["error"] for row in rows], expected, rtol=1e-4)


def test_a_plain_pipeline_reads_its_shard_and_waits_for_nobody(pair):
    assert [host["value"] for host in pair["alone"]] == [None, [1, 3, 5]]


@pytest.mark.parametrize("case", REFUSALS)
def test_every_host_hears_what_is_wrong(pair, case):
    assert all(REFUSALS[case] in host["error"] for host in pair[case]), pair[case]


def test_another_number_of_hosts_is_refused(pair, folder):
    with pytest.raises(CheckpointError, match="saved by 2 hosts, and this run has 1"):
        reference(96).run_sync(run_dir=folder / "timed")


def test_four_hosts_on_three_files_or_1001_rows_take_equal_steps(job, tmp_path):
    (tmp_path / "files").mkdir()
    for name, ids in zip("abc", np.split(np.arange(70), [40, 65]), strict=True):
        rows = [json.dumps({"id": int(i), "x": [0.5, 0.25, 1.0]}) + "\n" for i in ids]
        (tmp_path / "files" / f"{name}.jsonl").write_text("".join(rows))
    results = job(tmp_path, 4, ["three_files", "odd_rows"])
    for case, steps, drop in (("three_files", 2, "dropped 6 rows"), ("odd_rows", 5, "dropped 1 row ")):
        assert agreed(results[case])["steps"] == steps
        assert [drop in text for text in results[case][0]["warnings"]] == [True]
    assert agreed(results["three_files"])["metrics"]["eval/id"] == 1


def test_the_same_commands_resume_after_a_death_and_a_signal(launch, tmp_path):
    (tmp_path / "pipeline.yaml").write_text(YAML)

    def run(name, trip=""):
        def words(index, port):
            flags = ["--coordinator", f"127.0.0.1:{port}", "--host-index", index, "--run-dir", name]
            return ["-m", "pipeline", "run", "pipeline.yaml", *flags]

        environments = {0: {"PIPECTL_HOSTS": "2"}, 1: {"PIPECTL_HOSTS": "2", "TRIP": trip}}
        return launch(tmp_path, 2, words, environments=environments)

    statuses, logs = run("broken", "SIGKILL@broken/checkpoints/000001")
    since_saved = time.time() - RunFolder(tmp_path / "broken").checkpoint_folders()[-1].stat().st_mtime
    assert statuses == [1, -signal.SIGKILL] and "host 1 is gone" in logs[0], logs
    assert since_saved < 25, "host 0 has waited for JAX's heartbeat"
    statuses, logs = run("broken", "SIGTERM@broken")
    assert statuses == [1, 128 + signal.SIGTERM] and all("stopped after" in log for log in logs), logs
    steps = json.loads((tmp_path / "broken/summary.json").read_text())["steps"]
    assert load_state(tmp_path / "broken")["seen"] == 8 * steps < 400
    for name in ("broken", "unbroken"):
        statuses, logs = run(name)
        assert statuses == [0, 0], logs
    assert load_state(tmp_path / "broken")["w"].tolist() == load_state(tmp_path / "unbroken")["w"].tolist()
    assert curves(tmp_path / "broken/events") == curves(tmp_path / "unbroken/events")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--hosts 2", "also needs --coordinator and --host-index"),
        ("--coordinator 127.0.0.1 --hosts 2 --host-index 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host-index 2", "must be a number below --hosts"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host-index 0", "needs --run-dir"),
    ],
)
def test_bad_flags_are_explained(flags, complaint, capsys):
    assert main(["run", "pipeline.yaml", *flags.split()]) == 2
    assert complaint in capsys.readouterr().err
