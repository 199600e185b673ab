"""Functions that are given batches: their bad rows are found, and padding stays out of their results."""

import json

import numpy as np
import pytest

from pipeline import DataError, Pipeline, StageError, sinks
from pipeline.testing import check_resume

RUNNERS = ["inline", "threads", "tasks", "process", "eager"]
ROWS = [{"id": i, "x": float(i)} for i in range(21)]


def through(pipe, action, function, runner, **options):
    async def call(batch):
        return function(batch)

    options |= {"threads": {"workers": 2}, "process": {"runner": "process"}}.get(runner, {})
    return getattr(pipe, action)(call if runner == "tasks" else function, name="f", **options)


def doubling(batch):
    batch["x"] *= 2
    if 5 in batch["id"] or 20 in batch["id"]:
        raise ValueError("bad value")
    if 6 in batch["id"]:
        raise KeyError("missing field")
    return batch


def exploding(batch):
    return [{"id": i, "x": x} for i, x in zip(batch["id"], doubling(batch)["x"], strict=True)]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("action", "function", "last"),
    [("map", doubling, "keep"), ("map", doubling, "pad"), ("flat_map", exploding, "pad")],
)
def test_only_the_bad_rows_of_a_batch_are_set_aside(action, function, last, runner, tmp_path, items):
    pipe = through(Pipeline(ROWS).batch(8, last=last), action, function, runner, max_errors=3)
    rows = items(pipe.unbatch() if action == "map" else pipe, run_dir=tmp_path, eager=runner == "eager")
    assert rows == [{"id": i, "x": 2.0 * i} for i in range(20) if i not in (5, 6)]
    lines = [json.loads(line) for line in (tmp_path / "rejected.jsonl").read_text().splitlines()]
    assert [(line["key"]["row"], line["error"].split(":")[0]) for line in lines] == [
        (5, "ValueError"),
        (6, "KeyError"),
        (20, "ValueError"),
    ]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("action", "function"), [("map", doubling), ("flat_map", exploding)])
def test_a_failure_on_a_batch_names_its_first_bad_record(action, function, runner, items):
    with pytest.raises(StageError, match="failed on source row 5: ValueError") as caught:
        items(through(Pipeline(ROWS).batch(8), action, function, runner), eager=runner == "eager")
    assert caught.value.key.members is None


def test_a_filter_keeps_the_rest_of_its_batch(items):
    pipe = Pipeline(np.arange(8)).batch(4).filter(lambda b: sum(1 // int(x - 2) for x in b) < 9, max_errors=1)
    assert [batch.tolist() for batch in items(pipe)] == [[0, 1, 3], [4, 5, 6, 7]]


def test_the_rest_of_a_batch_keeps_its_keys_its_padded_shape_and_its_positions():
    pipe = Pipeline(ROWS).batch(8, last="pad").map(doubling, max_errors=3)
    assert [(len(b["id"]), b["valid"].sum()) for b in check_resume(pipe)] == [(8, 6), (8, 8), (8, 4)]
    with pytest.raises(StageError, match="source row 7"):
        pipe.unbatch().map(lambda row: 1 // int(row["id"] - 7)).run_sync()


def test_a_function_for_one_size_of_batch_has_its_bad_row_found(items):
    def pairs(batch):
        return np.array([[10 // int(x - 3) for x in pair] for pair in batch.reshape(2, 2)]).ravel()

    pipe = Pipeline(np.arange(8)).batch(4)
    assert items(pipe.map(pairs, max_errors=1).unbatch()) == [-4, -5, -10, 10, 5, 3, 2]
    with pytest.raises(StageError, match="source row 3: ZeroDivisionError"):
        items(pipe.map(pairs))


def test_a_fault_of_no_one_row_is_the_whole_batchs(tmp_path):
    def too_many(batch):
        assert len(batch) < 3

    pipe = Pipeline(np.arange(6)).batch(4)
    with pytest.raises(StageError, match="the batch of 4"):
        pipe.map(too_many, max_errors=3).run_sync()
    assert pipe.map(too_many, max_errors=4).run_sync(run_dir=tmp_path).rejected == 4
    assert len((tmp_path / "rejected.jsonl").read_text().splitlines()) == 4


def order(batch):
    return np.argsort(-batch["id"], kind="stable")


AFTER_PADDING = {
    "sorts": (lambda b: {"id": b["id"][order(b)]}, [2, 1, 0]),
    "sorts all but the mask": (lambda b: {**b, "id": b["id"][order(b)]}, [2, 1, 0]),
    "sorts the mask too": (lambda b: {name: b[name][order(b)] for name in b}, [2, 1, 0]),
    "drops": (lambda b: {"id": b["id"][b["id"] > 0]}, [1, 2]),
    "drops by the mask": (lambda b: {"id": b["id"][b["valid"]]}, [0, 1, 2]),
    "explodes": (lambda b: {"id": b["id"].repeat(2)}, [0, 0, 1, 1, 2, 2]),
    "gives dicts": (lambda b: [{"id": i} for i in b["id"]], [0, 1, 2]),
    "keeps the best": (lambda b: {name: b[name][order(b)[:4]] for name in b}, [2, 1, 0]),
    "drops the worst": (lambda b: {name: b[name][order(b)[:2]] for name in b}, [2, 1]),
    "masks a row": (lambda b: {**b, "valid": b["valid"] & (b["id"] != 1)}, [0, 2]),
    "centres": (lambda b: {**b, "id": b["id"] - b["id"].mean()}, [-1, 0, 1]),
    "adds a total": (lambda b: {**b, "id": b["id"].sum()}, [3, 3, 3]),
    "sums": (lambda b: {"id": b["id"].sum()}, [3]),
    "needs its size": (lambda b: {"id": b["id"].reshape(6) + 1}, [1, 2, 3]),
}


@pytest.mark.parametrize("runner", ["inline", "tasks"])
@pytest.mark.parametrize("stage", ["batch", "bucket"])
@pytest.mark.parametrize("case", AFTER_PADDING)
def test_a_function_after_padding_loses_and_repeats_no_record(case, stage, runner, tmp_path):
    function, expected = AFTER_PADDING[case]
    pipe = Pipeline([{"id": i, "tokens": [1]} for i in range(3)])
    pipe = pipe.batch(6, last="pad") if stage == "batch" else pipe.bucket([2, 4], [6, 2])
    through(pipe, "map", function, runner).write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync()
    assert [json.loads(line)["id"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected


def test_a_result_with_a_moved_mask_keeps_its_size(items):
    pipe = Pipeline(ROWS[:3]).batch(8, last="pad").map(lambda b: {n: b[n][order(b)[:4]] for n in b})
    assert [batch["valid"].tolist() for batch in items(pipe)] == [[True, True, True, False]]


def test_a_filter_judges_the_real_rows(items):
    pipe = Pipeline(ROWS[:3]).batch(8, last="pad").filter(lambda b: b["x"].mean() == 1)
    assert [len(batch["x"]) for batch in items(pipe)] == [8]


def test_a_mask_under_another_name_keeps_the_batch_at_its_size(items):
    def noisy(batch, rng):
        return batch["x"] + rng.permutation(len(batch["x"])), batch["valid"].astype(np.float32)

    [(x, weights)] = items(Pipeline(ROWS[:3]).batch(5, last="pad").map(noisy))
    assert x.shape == (5,) and weights.tolist() == [1, 1, 1, 0, 0]


def test_smaller_batches_with_their_masks_are_left_as_they_are(items):
    def halves(batch):
        return [{name: column[at : at + 2] for name, column in batch.items()} for at in (0, 2)]

    found = items(Pipeline(ROWS[:3]).batch(4, last="pad").flat_map(halves))
    assert [half["valid"].tolist() for half in found] == [[True, True], [True, False]]


def test_a_result_whose_padding_cannot_be_found_is_refused(items):
    with pytest.raises(DataError, match='leaves out the mask "valid"'):
        items(Pipeline(ROWS[:3]).batch(4, last="pad").map(lambda b: b["id"].reshape(4)[::-1]))


def reverse(batch):
    for name in batch:
        batch[name] = batch[name][::-1]
    return batch


def without_even(batch):
    return {name: column[batch["id"] % 2 == 1] for name, column in batch.items()}


def sorted_and_scaled(batch):
    order = np.argsort(-batch["x"], kind="stable")
    return {**{name: column[order] for name, column in batch.items()}, "x": batch["x"][order] / 7}


def picky(item):
    if {3, 17} & set(np.ravel(item["id"]).tolist()):
        raise ValueError("bad value")
    return item


@pytest.mark.parametrize("runner", ["inline", "tasks", "process"])
@pytest.mark.parametrize("last", ["keep", "pad"])
@pytest.mark.parametrize("function", [reverse, without_even, sorted_and_scaled])
def test_keys_follow_the_rows_that_a_map_moves(tmp_path, runner, last, function):
    moved = through(Pipeline(ROWS).batch(8, last=last), "map", function, runner)
    for name, pipe in {"rows": moved.unbatch(), "batches": moved}.items():
        pipe.map(picky, max_errors=2).run_sync(run_dir=tmp_path / name)
        listed = (tmp_path / name / "rejected.jsonl").read_text().splitlines()
        assert sorted(json.loads(line)["key"]["row"] for line in listed) == [3, 17]
