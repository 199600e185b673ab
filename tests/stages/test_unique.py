import dataclasses
import datetime
import decimal
import shutil

import numpy as np
import pytest

from pipeline import DataError, DefinitionError, Pipeline, PipelineWarning, StageError, sinks, sources
from pipeline.errors import CheckpointError
from pipeline.testing import check_resume
from runners import Queue

IDS = np.random.default_rng(0).integers(0, 9, 20)
FIRST = list(dict.fromkeys(IDS.tolist()))
ROWS = [{"id": int(n), "at": i} for i, n in enumerate(IDS)]


@dataclasses.dataclass
class Point:
    x: int


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("source", [ROWS, {"id": IDS, "at": np.arange(20)}], ids=["rows", "columns"])
def test_the_first_of_each_value_is_kept_and_the_repeats_are_counted(source):
    pipe = Pipeline(source).unique("id")
    assert check_resume(pipe) == [{"id": n, "at": IDS.tolist().index(n)} for n in FIRST]
    assert pipe.run_sync().stages["unique"].filtered == 20 - len(FIRST)


def test_the_set_agrees_with_pythons_as_it_grows_and_after_a_resume(items):
    values = np.random.default_rng(1).integers(0, 9000, 20_000)
    pipe = Pipeline(values).unique()
    with pipe.open() as run:
        first = [next(run) for _ in range(4096)]
        position = run.position()
    assert first + items(pipe, position=position) == list(dict.fromkeys(values.tolist()))


def test_values_are_equal_as_in_python(items):
    noon = datetime.datetime(2020, 1, 1, 12)
    east = datetime.timezone(datetime.timedelta(hours=1))
    groups = [
        [1, 1.0, True, np.int8(1), np.float32(1), decimal.Decimal("1.00")],
        [0, -0.0],
        [0.5, np.float16(0.5), decimal.Decimal("0.5")],
        [0.1],
        [decimal.Decimal("0.1")],
        [2**53 + 1],
        [2.0**53, 2**53],
        [2**80, 2.0**80],
        [float("inf")],
        ["1", np.str_("1")],
        [b"1", bytearray(b"1")],
        ["\udc80"],
        [[1, 2], (1, 2.0), np.array([1, 2]), np.array([1.0, 2.0])],
        [[[1], [2]], np.array([[1], [2]])],
        [["a", "b"]],
        [["ab"]],
        [{"x": 1, "y": None}, {"y": None, "x": 1.0}],
        [{"x": 1}, Point(1)],
        [noon, np.datetime64(noon, "ns"), np.datetime64(noon, "s")],
        [np.datetime64(noon, "ns") + 1],
        [noon.replace(tzinfo=datetime.UTC), noon.replace(hour=13, tzinfo=east)],
        [noon.isoformat()],
        [noon.date(), np.datetime64("2020-01-01")],
    ]
    rows = [{"v": value, "group": i} for i, group in enumerate(groups) for value in group]
    assert [row["group"] for row in items(Pipeline(rows).unique("v"))] == list(range(len(groups)))


def test_stored_digests_keep_their_form():
    from pipeline.stages.seen import Digester

    assert Digester()(["a", 1, 0.5, {"x": b""}]).hex() == "0f1de3193ac82d330e3836a67a9ea912"


def test_several_fields_must_all_be_equal(items):
    rows = [{"a": a, "b": b} for a, b in ["xy", "yx", "xy", "xx"]]
    assert items(Pipeline(rows).unique(["a", "b"])) == [rows[0], rows[1], rows[3]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"idd": 1}, 'no field "id".*"idd"'), ({"id": None}, "has no value"), ({"id": np.nan}, "has no value")],
)
def test_an_item_without_a_value_fails_unless_all_such_are_kept(bad, message):
    data = Pipeline([{"id": 1}, bad, {"id": 1}, bad, {"id": 2}, {"id": 2}])
    with data.unique("id").open() as run, pytest.raises(DataError, match=f"row 1.*{message}"):
        assert next(run) == {"id": 1}
        next(run)
    kept = data.unique("id", missing="keep").map(repr)
    assert check_resume(kept) == [repr(row) for row in ({"id": 1}, bad, bad, {"id": 2})]


@pytest.mark.parametrize(
    ("item", "message"), [({"id": object()}, "cannot be compared"), (3, "dict of fields")]
)
def test_what_cannot_be_compared_names_its_record(item, message, items):
    with pytest.raises(DataError, match=f"row 1.*{message}"):
        items(Pipeline([{"id": 1}, item]).unique("id"))


def test_past_its_memory_it_fails_at_that_record_and_resumes_with_more(tmp_path):
    def run(max_bytes):
        pipe = Pipeline([0, 1, 0, 2, 1, 3, 0, 4]).unique(max_bytes=max_bytes)
        pipe.write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync(run_dir=tmp_path / "run")

    with pytest.raises(StageError, match=r"row 5.*more than 3 different values.*max_bytes=96"):
        run(96)
    run(160)
    assert (tmp_path / "out.jsonl").read_text().split() == list("01234")


@pytest.mark.parametrize(
    "pipe",
    [
        Pipeline(ROWS, epochs=3, shuffle=True).map(dict, workers=2).unique("id"),
        Pipeline(ROWS, epochs=3).batch(7).unbatch().unique("id"),
        Pipeline(ROWS, epochs=3).unique("id").cache(),
        Pipeline(ROWS, epochs=3, shuffle=True).cache().unique("id"),
        Pipeline(sources.concat([ROWS, ROWS]), epochs=3).unique("id"),
        Pipeline(sources.concat([Pipeline(ROWS).unique("id")]), epochs=3),
        Pipeline(sources.mix([Pipeline(ROWS, epochs=None).unique("id")])).take(3 * len(FIRST)),
    ],
)
def test_each_epoch_starts_afresh(pipe):
    found = ids(check_resume(pipe, at=[1, len(FIRST), len(FIRST) + 2]))
    assert np.sort(np.reshape(found, (3, -1))).tolist() == [sorted(FIRST)] * 3


def test_a_later_stage_may_hold_items_of_two_epochs():
    pipe = Pipeline(ROWS, epochs=2).unique("id").shuffle_buffer(5)
    assert sorted(ids(check_resume(pipe))) == sorted(FIRST * 2)


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (Pipeline(ROWS, shard=(0, 2)), "each shard, lane or host"),
        (Pipeline(ROWS, lanes=2), "each shard, lane or host"),
        (Pipeline(ROWS).batch(2), "in batches"),
        (Pipeline(ROWS, epochs=2).shuffle_buffer(4), "shuffle_buffer before it mixes"),
        (Pipeline(ROWS, epochs=2).map(dict, workers=2, ordered=False), "map before it mixes"),
        (Pipeline(sources.mix([Pipeline(ROWS, epochs=None)])), "in each of those pipelines"),
    ],
)
def test_what_it_cannot_do_exactly_is_refused(pipe, message):
    with pytest.raises(DefinitionError, match=message):
        pipe.unique("id").run_sync()


def test_checkpoints_store_each_value_once_and_old_epochs_go(tmp_path):
    def stored():
        return [file.stat().st_size for file in (tmp_path / "run/seen").glob("*/*")]

    def run(epochs):
        pipe = Pipeline(range(10_000), epochs=epochs).map(lambda n: n // 2).unique()
        pipe = pipe.write(sinks.jsonl(tmp_path / "out")).checkpoint(every=500, keep=1)
        return pipe.run_sync(run_dir=tmp_path / "run").written

    assert run(1) == 5000
    assert sum(stored()) == 16 * 5000 and len(stored()) > 1
    assert max(file.stat().st_size for file in tmp_path.glob("run/checkpoints/*/*")) < 4000
    assert run(3) == 15_000
    assert sum(stored()) == 16 * 5000


def live_run(values, run_dir):
    queue = Queue()
    with Pipeline(queue).unique().open(run_dir=run_dir) as run:
        for value in values:
            queue.put_blocking(value)
        queue.close()
        return list(run)


@pytest.mark.parametrize("remote", [False, True])
def test_it_holds_across_the_runs_of_a_live_source(remote, tmp_path, request):
    folder = f"{request.getfixturevalue('bucket').url}/run" if remote else tmp_path
    found = [live_run(values, folder) for values in ("aba", "", "bcc", "cad")]
    assert found == [["a", "b"], [], ["c"], ["d"]]


def test_a_position_of_a_run_with_a_folder_stands_alone(tmp_path, items):
    pipe = Pipeline(ROWS).unique("id")
    with pipe.open(run_dir=tmp_path / "run") as run:
        next(run), next(run), next(run)
    with pipe.open(run_dir=tmp_path / "run") as run:
        position = run.position()
    shutil.rmtree(tmp_path / "run")
    assert ids(items(pipe, position=position)) == FIRST[3:]


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(bytes(32))])
def test_lost_values_refuse_a_resume(damage, tmp_path):
    live_run("ab", tmp_path)
    damage(*tmp_path.glob("seen/*/*"))
    with pytest.raises(CheckpointError, match=r"missing from .*seen.*or have been changed"):
        live_run("a", tmp_path)


@pytest.mark.parametrize("remote", [False, True])
def test_it_holds_across_the_days_of_an_incremental_run(remote, tmp_path, request, items):
    root = request.getfixturevalue("bucket").url if remote else tmp_path
    (tmp_path / "in").mkdir()
    pipe = Pipeline(sources.text(tmp_path / "in", incremental=True)).unique("text")
    for day, lines in enumerate(["aba", "bb", "cbad", "ed"]):
        (tmp_path / f"in/{9 - day}.txt").write_text("\n".join(lines))
        stats = pipe.write(sinks.jsonl(f"{root}/out/")).run_sync(run_dir=f"{root}/run")
    assert [row["text"] for row in items(Pipeline(sources.jsonl(f"{root}/out/")))] == list("abcde")
    assert stats.stages["unique"].filtered == 6


@pytest.mark.device
def test_a_trained_runs_forks_and_the_records_of_its_steps_know_the_values(tmp_path, items):
    pipe = Pipeline(IDS, epochs=2).unique().batch(1)
    pipe = pipe.train(lambda state, batch, key: (state, {"id": batch[0]}), state=0.0, mesh={"data": 1})
    pipe = pipe.checkpoint(every=4, keep=9)
    assert ids(items(pipe, run_dir=tmp_path / "run")) == FIRST * 2
    assert ids(items(pipe, run_dir=tmp_path / "fork", start_from=f"{tmp_path}/run@4")) == (FIRST * 2)[4:]
    assert [key.row for key in pipe.records(tmp_path / "run", 7)] == [IDS.tolist().index(FIRST[6])]


def test_a_field_that_no_item_has_is_reported_though_such_items_are_kept():
    with pytest.warns(PipelineWarning, match='no item had a field "ulr"'):
        Pipeline([{"url": "a"}] * 2).unique("ulr", missing="keep").run_sync()
