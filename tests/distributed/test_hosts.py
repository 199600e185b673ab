"""Real processes on 127.0.0.1. Starting them is the slow part, so one pair runs all the cases in Python."""

import json
import runpy
import shutil
import signal
import socket
import time
import types
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline import CheckpointError, Pipeline, PipelineWarning, load_state
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.tracing import read_traces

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
    " stop_in_evaluation padded_tokens long_tail copied_mask resumed_tail own_tail buckets traced explained"
    " replayed signalled eager version_1 dropping_lanes bad_remainder looked_up"
)
TAIL = [[0, 2, 4, 6, 1, 3, 5], [8, 10, 12, 14], [16, 18, 20, 22], [24, 26]]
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
    shutil.copytree(Path(__file__).with_name("version_1"), folder / "version_1")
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


def test_the_last_rows_of_all_hosts_make_one_short_batch(pair):
    runs = agreed(pair["uneven"])
    assert [run["ids"][-1] for run in runs] == [[16], [16, 18, 20, 22, 17, 19, 21], [16, 17], [0]]
    assert [(run["state"], run["dropped"]) for run in runs] == [(17, 0), (23, 0), (18, 0), (1, 0)]


def test_a_host_whose_data_has_ended_goes_on_with_the_others(pair, folder):
    runs = agreed(pair["long_tail"])
    for run in (runs["keep"], runs["pad"], agreed(pair["copied_mask"])):
        assert run == {"ids": TAIL, "dropped": 0, "state": 17}
    assert [load_state(folder / f"tail-{last}") for last in ("keep", "pad")] == [17, 17]
    assert agreed(pair["resumed_tail"]) == [TAIL[:2], TAIL[2:3], TAIL[3:]]


def test_last_drop_never_makes_a_short_batch_and_says_what_that_costs(pair):
    assert agreed(pair["long_tail"])["drop"] == {"ids": [], "dropped": 17, "state": 0}
    assert any(
        "dropped 12 rows, since host 1 had no more" in text for text in pair["long_tail"][0]["warnings"]
    )


def test_lanes_count_every_dropped_record_as_one_host_does(pair, tmp_path):
    with pytest.warns(PipelineWarning, match="one lane ran out"):
        alone = model.drop_counts(tmp_path)
    assert agreed(pair["dropping_lanes"]) == alone
    # Batches, and records read, rejected and dropped. The filter takes 12, 24 or 597 of each epoch.
    assert alone == {
        "to_device": [2, 63, 1, 34],
        "4 lanes": [2, 63, 1, 34],
        "2 lanes": [2, 63, 1, 22],
        "long": [2, 2403, 24, 1766],
        "again": [2, 63, 1, 22],
        "longer": [5, 126, 1, 36],
    }


def test_a_bad_record_among_the_dropped_ones_fails_every_host(pair):
    assert all(
        "row 900" in host["error"] and "a bad record" in host["error"] for host in pair["bad_remainder"]
    )


def test_to_device_yields_every_row_and_each_hosts_own_text(pair):
    for host, result in enumerate(pair["own_tail"]):
        assert result["value"] == [[sum(ids), [f"row {i}" for i in ids if i % 2 == host]] for ids in TAIL]


def test_a_host_has_its_own_keys_and_a_look_up_finds_the_global_batch(pair):
    for host, result in enumerate(pair["looked_up"]):
        assert result["value"] == [[[i for i in ids if i % 2 == host] for ids in TAIL], TAIL]


def test_buckets_train_on_every_token_once(pair):
    longest, turns, (first, second), (found, refusal) = agreed(pair["buckets"])
    assert found == turns["ids"][2]
    assert "not every host gave a batch to every step" in refusal
    for run in (longest, turns):
        assert sorted(i for ids in run["ids"] for i in ids) == list(range(45))
        assert run["state"] == sum(1 + i * i % 7 for i in range(45))
    assert len(longest["ids"]) == 7 and max(map(len, turns["ids"])) <= 8
    assert (first["ids"] + second["ids"], second["state"]) == (turns["ids"], turns["state"])


def test_traces_cover_the_global_batch_and_are_stored_once(pair, folder):
    assert agreed(pair["traced"])["steps"] == 4
    x = model.data(32)["x"]
    second, fourth = read_traces(folder / "traced/trace").values()
    assert (second.step, fourth.step) == (2, 4)
    assert second["batch/x"]["mean"] == pytest.approx(x[8:16].mean(), abs=1e-5)
    assert len(second.per_device("batch/x")) == 4
    (whole,) = read_traces(folder / "tensors/trace").values()
    np.testing.assert_array_equal(whole.tensor("batch/x"), [*x[24::2], *x[25::2]])
    assert not (folder / "traced/hosts/1/trace").exists()


@pytest.mark.parametrize(("case", "step", "row", "size"), [("explained", 3, 21, 7), ("replayed", 8, 57, 8)])
def test_every_host_names_the_record_behind_a_nan(pair, folder, case, step, row, size):
    found, (record,) = agreed(pair[case])
    assert found == step and record.endswith(f"row {row}")
    with np.load(folder / case / "failure/inputs.npz") as inputs:
        assert (inputs["batch/x"].shape, inputs["state/w"].shape) == ((size, 3), (3, 4))
    assert not (folder / case / "hosts/1/failure").exists()


def test_a_cancelled_host_catches_up_so_that_the_last_step_is_saved(pair, folder):
    status, steps = agreed(pair["signalled"])
    assert (status, load_state(folder / "signalled")["seen"]) == ("stopped", 8 * steps)


def test_a_version_1_folder_of_two_hosts_resumes_in_its_own_order(pair):
    """Never regenerate `version_1/`. The digest of the ids is that of the first release's unbroken run."""
    assert agreed(pair["version_1"]) == [11, 2447348298]


def test_eager_hosts_keep_in_step(pair):
    assert agreed(pair["eager"]) == 3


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
    assert (agreed(pair["after_failure"])["steps"], load_state(folder / "failure")["seen"]) == (12, 95)
    assert [row["key"]["row"] for row in lines(folder / "failure/hosts/1/rejected.jsonl")] == [3]
    assert json.loads((folder / "failure/summary.json").read_text())["rejected"] == 1


def test_all_hosts_find_a_nan_at_the_same_step(pair, folder):
    assert all("turned non-finite at step 8" in host["error"] for host in pair["non_finite"])
    assert not RunFolder(folder / "nan").checkpoint_folders()


def test_a_break_on_one_host_stops_the_other(pair, folder):
    status, steps = agreed(pair["one_breaks"])
    assert (status, load_state(folder / "break")["seen"]) == ("stopped", 8 * steps) and 3 <= steps < 50


def test_to_device_yields_global_arrays_in_step_and_resumes(pair):
    assert agreed(pair["own_loop"]) == [*([8, sum(range(i, i + 8))] for i in range(0, 40, 8)), [1, 40]]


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


def test_a_replay_from_the_start_needs_as_many_hosts(pair, folder):
    with pytest.raises(CheckpointError, match="had 2 hosts, and this replay has 1"):
        reference(96).replay(folder / "nan")


def test_four_hosts_on_three_files_or_1001_rows_train_on_every_row(job, tmp_path):
    (tmp_path / "files").mkdir()
    for name, ids in zip("abc", np.split(np.arange(70), [40, 65]), strict=True):
        rows = [json.dumps({"id": int(i), "x": [0.5, 0.25, 1.0]}) + "\n" for i in ids]
        (tmp_path / "files" / f"{name}.jsonl").write_text("".join(rows))
    results = job(tmp_path, 4, ["three_files", "odd_rows"])
    for case, rows in (("three_files", 70), ("odd_rows", 1001)):
        assert load_state(tmp_path / case)["seen"] == rows
    assert agreed(results["odd_rows"])["steps"] == 6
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


def test_slurm_tasks_run_and_replay_with_no_address_given(launch, tmp_path):
    (tmp_path / "pipeline.yaml").write_text(YAML.replace("host_model:rows", "host_model:bad_rows"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    tasks = {index: {**job, "SLURM_PROCID": str(index), "SLURM_LOCALID": str(index)} for index in range(2)}

    def run(command):
        return launch(tmp_path, 2, lambda *_: ["-m", "pipeline", *command.split()], environments=tasks)

    statuses, logs = run("run pipeline.yaml --run-dir nan --hosts slurm")
    assert statuses == [1, 1] and all("pipectl replay nan --hosts slurm" in log for log in logs), logs
    statuses, logs = run("replay nan --hosts slurm")
    assert statuses == [0, 0] and all("after step 5" in log and "row 57" in log for log in logs), logs
    statuses, logs = launch(tmp_path, 1, lambda *_: ["-m", "pipeline", "replay", "nan"])
    assert statuses == [0] and "row 57" in logs[0], logs
