import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import CheckpointError, Pipeline, StageError, load_state, sinks, sources


def begin(pipe, count, **options):
    with pipe.open(**options) as run:
        return list(itertools.islice(run, count)), run.position()


def scaled(x, by):
    return x * by


def changes(run_dir):
    return json.loads((run_dir / "summary.json").read_text())["changes"]


@pytest.mark.anyio
async def test_accepted_changes_go_on_from_the_same_place_and_are_listed(tmp_path):
    def build(by):
        return Pipeline(range(6)).map(scaled, args={"by": by})

    assert begin(build(1), 2, run_dir=tmp_path)[0] == [0, 1]
    with pytest.raises(CheckpointError, match=r"scaled\.args\.by was 1 and is now 10.*accept_changes=True"):
        await build(10).run(run_dir=tmp_path)
    assert begin(build(10), 2, run_dir=tmp_path, accept_changes=True)[0] == [20, 30]
    assert begin(build(10), 1, run_dir=tmp_path, eager=True)[0] == [40]
    summary = await build(100).run(run_dir=tmp_path, accept_changes=True)
    assert changes(tmp_path) == list(summary.changes)
    assert changes(tmp_path) == [
        {"step": 2, "change": "scaled.args.by was 1 and is now 10"},
        {"step": 5, "change": "scaled.args.by was 10 and is now 100"},
    ]


@pytest.mark.parametrize(
    "changed",
    [
        Pipeline(range(6), seed=1).batch(2),
        Pipeline(range(6), shuffle=True).batch(2),
        Pipeline(range(1, 7)).batch(2),
        Pipeline(range(6)).batch(2, last="drop"),
        Pipeline(range(6)).map(abs).batch(2),
    ],
)
def test_what_no_position_survives_cannot_be_accepted(changed, items):
    position = begin(Pipeline(range(6)).batch(2), 1)[1]
    with pytest.raises(CheckpointError, match="belongs to a different pipeline"):
        items(changed, position=position, accept_changes=True)


def test_only_the_stage_that_failed_may_be_mended_without_the_flag(tmp_path, items):
    def build(parse, then=lambda x: {"n": x}):
        pipe = Pipeline(["1", "2", "3.0", "4"]).map(parse, name="parse").map(then, name="then")
        return pipe.write(sinks.jsonl(tmp_path / "out.jsonl"))

    with pytest.raises(StageError, match="row 2"):
        build(int).run_sync(run_dir=tmp_path / "run")
    with pytest.raises(CheckpointError, match="the code of then has changed"):
        build(lambda x: int(float(x)), lambda x: {"n": -x}).run_sync(run_dir=tmp_path / "run")
    build(lambda x: int(float(x))).run_sync(run_dir=tmp_path / "run")
    assert [json.loads(line)["n"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
        4,
    ]
    ((step, change),) = (each.values() for each in changes(tmp_path / "run"))
    assert (step, change) == (2, "the code of parse has changed (parse.fn was 'int' and is now 'lambda')")


def test_a_position_taken_after_a_failure_lets_that_stage_be_mended(items):
    with Pipeline(range(4)).map(lambda x: 6 // (2 - x)).open() as run:
        with pytest.raises(StageError):
            list(run)
        position = run.position()
    assert items(Pipeline(range(4)).map(lambda x: 6 // (2 - x or 1)), position=position) == [6, -6]


def test_a_finished_run_does_not_pass_for_one_of_new_code_or_data(tmp_path, items, caplog):
    def build(data=(1, 2), by=1, epochs=1):
        return Pipeline(list(data), epochs=epochs).map(scaled, args={"by": by})

    build().run_sync(run_dir=tmp_path)
    with pytest.raises(CheckpointError, match=r"finished before these changes: scaled\.args\.by"):
        build(by=2).run_sync(run_dir=tmp_path)
    build(by=2).run_sync(run_dir=tmp_path, accept_changes=True)
    assert "its output stays as it is although scaled.args.by was 1" in caplog.text
    with pytest.raises(CheckpointError, match=r"source\.contents"):
        build([3, 4]).run_sync(run_dir=tmp_path, accept_changes=True)
    with pytest.raises(CheckpointError, match="accept_changes=True"):
        build([3, 4, 5], epochs=2).run_sync(run_dir=tmp_path)
    assert items(build([3, 4, 5], epochs=2), run_dir=tmp_path, accept_changes=True) == [3, 4, 5]


class DataSet:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, i):
        return self.values[i]


def as_table(values):
    import pyarrow as pa

    return pa.table({"n": values, "text": [str(value) for value in values]})


@pytest.mark.parametrize(
    "kind",
    [
        list,
        np.array,
        as_table,
        DataSet,
        lambda values: {"n": np.array(values)},
        lambda values: [{"n": [value]} for value in values],
        lambda values: lambda: values,
    ],
)
def test_one_changed_item_in_memory_is_refused(kind, items):
    values = list(range(1000))
    position = begin(Pipeline(kind(values.copy())), 998)[1]
    assert len(items(Pipeline(kind(values.copy())), position=position)) == 2
    values[3], values[4] = values[4], values[3]
    with pytest.raises(CheckpointError, match=r"contents|has changed"):
        items(Pipeline(kind(values)), position=position)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_replayed_generator_must_give_the_same_items(is_async, shuffle, eager, monkeypatch, items):
    def plain():
        import os

        for n in json.loads(os.environ["ROWS"]):
            yield {"n": n, "x": np.full(40, n)}

    async def awaited():
        for row in plain():
            yield row

    def rest(rows):
        monkeypatch.setenv("ROWS", json.dumps(rows))
        return [row["n"] for row in items(pipe, position=position, eager=eager, accept_changes=True)]

    pipe = Pipeline(awaited if is_async else plain, shuffle=shuffle)
    monkeypatch.setenv("ROWS", json.dumps([*range(30)]))
    first, position = begin(pipe, 20)
    assert sorted([row["n"] for row in first] + rest([*range(30)])) == [*range(30)]
    with pytest.raises(CheckpointError, match="does not give the"):
        rest([1, 0, *range(2, 30)])
    with pytest.raises(CheckpointError, match="gave 19 items, but had given"):
        rest([*range(19)])
    if shuffle:
        with pytest.raises(CheckpointError, match="does not give the 30"):
            rest([*range(31)])
    else:
        assert rest([*range(20), 7, 8]) == [7, 8]


def test_a_generator_in_a_mix_is_checked_and_later_edits_of_its_items_do_not_count(monkeypatch, items):
    def rows():
        import os

        yield from ({"n": n * int(os.environ["BY"])} for n in range(50))

    pipe = Pipeline(sources.concat([rows, [{"n": -1}]])).map(lambda row: row.pop("n"))
    monkeypatch.setenv("BY", "1")
    position = begin(pipe, 48)[1]
    assert items(pipe, position=position) == [48, 49, -1]
    monkeypatch.setenv("BY", "2")
    with pytest.raises(CheckpointError, match="does not give the 48 items"):
        items(pipe, position=position)


def add_one(state, batch, key):
    return {"w": state["w"] + 1}, {}


@pytest.mark.device
def test_a_used_folder_refuses_another_restore_but_not_the_same_weights_elsewhere(tmp_path):
    def train(folder, steps, restore=None, **options):
        pipe = Pipeline({"x": np.arange(400)}).batch(4)
        restore = restore and tmp_path / restore
        pipe = pipe.train(add_one, init=lambda key: {"w": np.float32(0)}, steps=steps, restore=restore)
        pipe.run_sync(run_dir=tmp_path / folder, **options)
        return float(load_state(tmp_path / folder)["w"])

    assert (train("base", 10), train("tuned", 1, "base")) == (10, 11)
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    assert train("tuned", 2, "copy") == 12
    with pytest.raises(CheckpointError, match=r"train\.restore has other weights"):
        train("base", 20, "tuned", accept_changes=True)
    assert train("base", 20) == 20
    with pytest.raises(CheckpointError, match=r"train\.restore has other weights"):
        train("tuned", 2, "base")
    assert (train("tuned", 3, "base"), train("tuned", 4)) == (13, 14)


@pytest.mark.device
def test_predict_refuses_one_changed_weight(items):
    def build(weights):
        pipe = Pipeline({"x": np.arange(8.0)}).batch(4)
        return pipe.predict(lambda state, batch: {"y": batch["x"] * state.sum()}, state=weights)

    position = begin(build(np.ones(100, np.float32)), 1)[1]
    with pytest.raises(CheckpointError, match=r"predict\.all weights"):
        items(build(np.where(np.arange(100) == 1, 2, 1).astype(np.float32)), position=position)


def test_a_mapped_file_too_large_to_read_is_known_by_its_time_too(tmp_path):
    def build():
        return Pipeline(np.memmap(tmp_path / "tokens", np.uint8, "r"))

    with (tmp_path / "tokens").open("wb") as file:
        file.truncate(2 << 30)
    position = begin(build(), 1)[1]
    assert begin(build(), 1, position=position)[0] == [0]
    os.utime(tmp_path / "tokens", (1, 1))
    with pytest.raises(CheckpointError, match=r"copied or edited.*accept_changes"):
        begin(build(), 1, position=position)


def test_a_run_of_version_1_is_refused_edited_code(items):
    stored = json.loads((Path(__file__).parents[1] / "resume/version_1/positions.json").read_text())["pack"]
    position = bytes.fromhex(stored["position"])

    def words(n):
        return {"tokens": [n] * (1 + n % 5)}

    edited = Pipeline(range(60)).map(words).pack(8)
    with pytest.raises(CheckpointError, match=r"the code of words\.fn has changed"):
        items(edited, position=position)
    assert len(items(edited, position=position, accept_changes=True)) == len(stored["rest"])
