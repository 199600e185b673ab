"""`run.keys()` and `pipe.records`: the records of an item, and of a step that a run has taken."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, PipelineError, sources
from pipeline.errors import ChangedError

CALLS = []


def step(state, batch, key):
    CALLS.append("traced")
    return state + 1, {"rows": batch}


def trained(pipe, steps, every=10):
    return pipe.train(step, state=0.0, steps=steps, mesh={"data": 1}).checkpoint(every=every, keep=1)


def taken(pipe, folder, **options):
    """Train, and return the rows that the step function got at each step."""
    with pipe.open(run_dir=folder, **options) as run:
        return [np.asarray(metrics["rows"]).tolist() for metrics in run]


def row_numbers(keys):
    return [key.row for key in keys]


def rows(pipe, folder, number):
    return row_numbers(pipe.records(folder, number))


def documents(name, first):
    """Each token says which document it is in, and where."""
    tokens = [{"tokens": 100 * (first + row) + np.arange(1 + row * 7 % 23)} for row in range(60)]
    return Pipeline(tokens, name=name, shuffle=True, epochs=None)


def packed(**options):
    mixed = sources.mix([documents("web", 0), documents("code", 100)], weights=[3, 1])
    return Pipeline(mixed, **options).shuffle_buffer(16).pack(16, too_long="split").batch(4)


def first_tokens(keys):
    return [100 * (key.row + 100 * ("code" in key.source)) + key.child[-1] for key in keys]


def segment_starts(batch):
    batch = {name: np.asarray(array) for name, array in batch.items()}
    return batch["tokens"][(batch["positions"] == 0) & (batch["segment_ids"] > 0)].tolist()


@pytest.mark.parametrize("lanes", [None, 2])
async def test_keys_name_each_piece_of_a_packed_batch_on_the_device(anyio_backend, lanes):
    async with packed(lanes=lanes).take(30).to_device().open() as run:
        async for batch in run:
            assert first_tokens(run.keys()) == segment_starts(batch)


@pytest.mark.parametrize("eager", [False, True])
def test_keys_follow_the_item_handed_out_and_leave_out_padding(eager):
    pipe = Pipeline([{"n": n} for n in range(20)]).filter(lambda item: item["n"] < 11)
    with pipe.open(eager=eager) as run:
        with pytest.raises(PipelineError, match="has not yielded one yet"):
            run.keys()
        assert all(row_numbers(run.keys()) == [item["n"]] for item in run)
    assert row_numbers(run.keys()) == [10]
    with pipe.batch(4, last="pad").open(eager=eager) as run:
        assert [len(run.keys()) for _ in run] == [4, 4, 3]


@pytest.mark.parametrize("lanes", [None, 4])
def test_the_records_of_a_step_are_those_it_trained_on_although_checkpoints_are_gone(tmp_path, lanes):
    def counting(state, batch, key):
        CALLS.append("traced")
        return state + (batch["segment_ids"] > 0).sum(), batch

    pipe = packed(lanes=lanes).train(counting, state=0, steps=45).checkpoint(every=10, keep=1)
    with pipe.open(run_dir=tmp_path) as run:
        steps = [(segment_starts(batch), run.keys()) for batch in run]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert len(list((tmp_path / "positions").iterdir())) == 6
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    CALLS.clear()
    for number in (1, 10, 11, 27, 45):
        keys = pipe.records(tmp_path, number)
        assert (first_tokens(keys), keys) == steps[number - 1]
    assert not CALLS
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(CheckpointError, match="has got to step 45, so it has no step 46"):
        pipe.records(tmp_path, 46)


class Counted:
    def __len__(self):
        return 100_000

    def __getitem__(self, i):
        CALLS.append(i)
        return i


def test_it_seeks_from_the_nearest_position(tmp_path):
    pipe = trained(Pipeline(Counted()).batch(100), 120, every=50)
    pipe.run_sync(run_dir=tmp_path)
    CALLS.clear()
    assert rows(pipe, tmp_path, 103) == list(range(10_200, 10_300))
    assert not set(CALLS) & set(range(1000, 10_000))


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_run_that_is_going_is_read_and_not_disturbed(tmp_path, request, place):
    folder = tmp_path if place == "disk" else request.getfixturevalue("bucket").url
    pipe = trained(Pipeline(range(500), shuffle=True).batch(4), 30)
    with pipe.open(run_dir=folder) as run:
        seen = [np.asarray(next(run)["rows"]).tolist() for _ in range(21)]
        assert [rows(pipe, folder, number) for number in (3, 10)] == [seen[2], seen[9]]
        assert len(list(run)) == 9
    assert run.stats().status == "finished"


@pytest.mark.filterwarnings("ignore:.*compiles again")
def test_a_step_before_the_data_grew_keeps_its_short_batch(tmp_path):
    def data(epochs):
        return trained(Pipeline(range(10), epochs=epochs).batch(4), None)

    seen = taken(data(1), tmp_path) + taken(data(2), tmp_path)
    assert seen[2] == [8, 9]
    assert [rows(data(2), tmp_path, number + 1) for number in range(len(seen))] == seen


@pytest.mark.parametrize("lanes", [None, 2])
def test_steps_on_each_side_of_a_change_of_batch_size_are_found_with_either_size(tmp_path, lanes):
    def data(size, steps):
        return trained(Pipeline(range(500), lanes=lanes).shuffle_buffer(30).batch(size), steps)

    seen = taken(data(4, 15), tmp_path) + taken(data(6, 25), tmp_path, accept_changes=True)
    for pipe in (data(4, 15), data(6, 25)):
        assert [rows(pipe, tmp_path, number) for number in range(14, 18)] == seen[13:17]


def test_steps_on_each_side_of_a_change_of_code_need_their_own_code(tmp_path):
    old = trained(Pipeline(range(500)).filter(lambda n: n % 2, name="keep").batch(4), 15)
    new = trained(Pipeline(range(500)).filter(lambda n: n % 3, name="keep").batch(4), 30)
    seen = taken(old, tmp_path) + taken(new, tmp_path, accept_changes=True)
    assert [rows(old, tmp_path, 15), rows(new, tmp_path, 16)] == seen[14:16]
    for pipe, number in [(old, 16), (new, 15)]:
        with pytest.raises(ChangedError, match=f"has changed since step {number} .* keep"):
            pipe.records(tmp_path, number)


def test_a_step_that_was_taken_again_has_the_records_of_the_last_attempt(tmp_path):
    old = trained(Pipeline(range(500)).filter(lambda n: n % 2, name="keep").batch(4), 25).checkpoint(10, 3)
    new = trained(Pipeline(range(500)).filter(lambda n: n % 3, name="keep").batch(4), 25, every=100)
    taken(old, tmp_path)
    for name in ("000002", "000003"):
        shutil.rmtree(tmp_path / "checkpoints" / name)
    assert taken(new, tmp_path, accept_changes=True)[22 - 11] == rows(new, tmp_path, 22)


def test_edited_data_is_refused(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("1\n22\n" * 20)
    pipe = trained(Pipeline(sources.text(path)).map(len).batch(4), 5)
    pipe.run_sync(run_dir=tmp_path / "run")
    path.write_text("1111\n" * 20)
    with pytest.raises(ChangedError, match=r"rows\.txt"):
        pipe.records(tmp_path / "run", 2)


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (Pipeline(range(40)).map(abs, workers=2, ordered=False).batch(4), "depends on timing"),
        (Pipeline(sources.merge([Pipeline(range(20))] * 2)).batch(4), "depends on timing"),
        (Pipeline(sources.jsonl("new/", incremental=True)).batch(4), "when its files came"),
        (Pipeline(range(40)).batch(8).flat_map(lambda batch: [batch[:4], batch[4:]]), "no telling"),
    ],
)
def test_a_pipeline_whose_records_cannot_be_told_is_refused(tmp_path, pipe, message):
    with pytest.raises(DefinitionError, match=message):
        trained(pipe, 5).records(tmp_path, 2)


def test_a_function_that_does_not_repeat_is_noticed(tmp_path):
    random.seed(0)
    pipe = trained(Pipeline(range(5000)).filter(lambda n: random.random() < 0.5).batch(16), 20)
    pipe.run_sync(run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="does not lead to where the run was after step 10"):
        pipe.records(tmp_path, 5)


def flaky(n):
    if n % 10 == 3 or Path(f"down-{n}").exists():
        raise OSError("unreachable")
    return n


@pytest.mark.parametrize("saved", [True, False])
def test_records_that_were_set_aside_must_be_the_same_now(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    pipe = trained(Pipeline(range(500)).map(flaky, max_errors=100).batch(4), 18)
    Path("down-50").touch()
    seen = taken(pipe, "run")
    if not saved:
        max(Path("run/positions").iterdir()).unlink()
    assert [rows(pipe, "run", number) for number in (2, 15)] == [seen[1], seen[14]]
    Path("down-50").rename("down-5")
    with pytest.raises(CheckpointError, match="the run set a record aside that does not fail now"):
        pipe.records("run", 15)
    with pytest.raises(CheckpointError, match="a record fails now that the run did not set aside"):
        pipe.records("run", 2)


def test_bad_input_is_named(tmp_path):
    pipe = trained(Pipeline(range(40)).batch(4), 5)
    with pytest.raises(PipelineError, match="there is no step 0"):
        pipe.records(tmp_path, 0)
    with pytest.raises(CheckpointError, match="holds no position"):
        pipe.records(tmp_path, 1)
    with pytest.raises(DefinitionError, match="no train stage"):
        Pipeline(range(4)).records(tmp_path, 1)
    pipe.run_sync(run_dir=tmp_path)
    first = min((tmp_path / "positions").iterdir())
    for data, message in [(first.read_bytes()[:-9], "cut short"), (b"", "has not stored its position")]:
        first.write_bytes(data)
        with pytest.raises(CheckpointError, match=message):
            pipe.records(tmp_path, 1)


def stored_pipeline():
    return trained(Pipeline(range(200), shuffle=True, lanes=2).shuffle_buffer(10).batch(4), 20)


def test_positions_that_version_2_kept_are_read():
    """Never regenerate or edit `stored/version_2_positions/`."""
    folder = Path(__file__).with_name("stored") / "version_2_positions"
    assert [rows(stored_pipeline(), folder, number) for number in (2, 17)] == [
        [67, 134, 112, 169],
        [139, 64, 168, 106],
    ]


def test_a_fork_sends_questions_about_earlier_steps_to_its_parent(tmp_path):
    def data(size):
        return trained(Pipeline(range(500)).batch(size), 20).checkpoint(every=10, keep=3)

    data(4).run_sync(run_dir=tmp_path / "a")
    seen = taken(data(8), tmp_path / "b", start_from=f"{tmp_path}/a@10", accept_changes=True)
    assert rows(data(8), tmp_path / "b", 11) == seen[0] == list(range(40, 48))
    with pytest.raises(CheckpointError, match=f"ask that one: pipectl records {tmp_path}/a --step 10"):
        data(8).records(tmp_path / "b", 10)


def test_a_skipped_step_has_its_records(tmp_path):
    pipe = Pipeline(range(40)).batch(4).train(step, state=0.0, skip_batches=["2-3"])
    with pipe.open(run_dir=tmp_path) as run:
        assert [run.keys()[0].row for _ in run] == [0, *range(12, 40, 4)]
    assert [rows(pipe, tmp_path, number)[0] for number in (3, 4)] == [8, 12]


@pytest.mark.parametrize("lanes", [None, 2])
def test_steps_on_each_side_of_new_weights_and_a_new_source(tmp_path, lanes):
    def data(steps, names=("web", "code"), **options):
        parts = [documents(name, 0 if name == "web" else 100) for name in names]
        pipe = Pipeline(sources.mix(parts, by="tokens", **options), lanes=lanes).shuffle_buffer(16)
        pipe = pipe.pack(16, too_long="split").batch(4)
        return trained(pipe.map(lambda batch: batch["segment_ids"]), steps)

    def keys_of(pipe):
        with pipe.open(run_dir=tmp_path, accept_changes=True) as run:
            return [run.keys() for _ in run]

    first = data(8, schedule={0: {"web": 3, "code": 1}, 20: {"web": 1, "code": 1}})
    second = data(16, weights={"web": 1, "code": 5})
    third = data(24, ("web", "code", "more code"), weights=[1, 1, 4])
    seen = keys_of(first) + keys_of(second) + keys_of(third)
    assert [second.records(tmp_path, number) for number in (7, 8, 9, 16)] == [*seen[6:9], seen[15]]
    assert [third.records(tmp_path, number) for number in (17, 24)] == [seen[16], seen[23]]
    with pytest.raises(ChangedError, match="now has 'more code'"):
        third.records(tmp_path, 16)
