"""What a pipeline with lanes gives, shares and refuses."""

import collections
import dataclasses
import itertools
import json
import threading

import anyio
import numpy as np
import pytest

from pipeline import (
    CheckpointError,
    DefinitionError,
    Pipeline,
    PipelineWarning,
    StageError,
    load,
    sinks,
    sources,
)
from pipeline.data import buffers
from pipeline.sources import file_source
from pipeline.sources.formats.json import _JsonlFormat
from pipeline.sources.reading import shared
from runners import Queue


def lists(batches):
    return [batch.tolist() for batch in batches]


def shard(pipe, index, count):
    return dataclasses.replace(pipe, shard=(index, count))


def in_turn(source):
    """Two lanes that a filter can make uneven: before a `skip`, they take an epoch's records in turn."""
    return Pipeline(source, lanes=2).skip(0)


def position_after(pipe, count, **options):
    with pipe.open(**options) as run:
        return list(itertools.islice(run, count)), run.position()


def test_each_lane_fills_its_own_rows_of_the_global_batch(items):
    pipe = Pipeline(range(16), lanes=4).batch(8)
    assert lists(items(pipe)) == [[0, 4, 1, 5, 2, 6, 3, 7], [8, 12, 9, 13, 10, 14, 11, 15]]
    assert lists(items(shard(pipe, 1, 2))) == [[2, 6, 3, 7], [10, 14, 11, 15]]
    assert lists(items(pipe, eager=True)) == lists(items(pipe))


@pytest.mark.anyio
async def test_lanes_come_from_yaml_and_run_on_any_loop(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"x": {x}}}\n' for x in range(8)))
    (tmp_path / "p.yaml").write_text("source: {jsonl: rows.jsonl}\nlanes: 2\nstages:\n  - batch: 4\n")
    async with load(tmp_path / "p.yaml").open() as run:
        assert [batch["x"].tolist() async for batch in run] == [[0, 2, 1, 3], [4, 6, 5, 7]]


def test_take_and_skip_count_the_items_or_the_batches_of_the_whole_run(items):
    pipe = Pipeline(range(100), lanes=4)
    assert items(pipe.take(10)) == list(range(10))
    assert sorted(items(pipe.skip(90))) == list(range(90, 100))
    assert [len(batch) for batch in items(pipe.batch(8).skip(1).take(3))] == [8] * 3
    assert pipe.batch(8).take(3).run_sync().total == 3


def test_only_the_batch_that_leaves_the_lanes_is_shared_out(items):
    pipe = Pipeline(range(96), lanes=4)
    assert items(pipe.batch(3).batch(8))[0].shape == (8, 3)
    assert items(pipe.batch(3).map(lambda batch: np.full(3, len(batch))).unbatch()) == [3] * 96
    assert items(pipe.batch(8).map(lambda batch: np.full(2, len(batch))))[0].tolist() == [2] * 8


def only_first_of_lane_1(row):
    return row["x"] % 2 == 0 or row["x"] == 1


@pytest.mark.parametrize("after", [lambda pipe: pipe, lambda pipe: pipe.map(dict)])
def test_the_batches_go_on_until_every_lane_has_ended(items, after):
    pipe = in_turn({"x": np.arange(10)}).filter(only_first_of_lane_1)
    assert [batch["x"].tolist() for batch in items(after(pipe.batch(4)))] == [[0, 2, 1], [4, 6], [8]]
    padded = items(after(pipe.batch(4, last="pad")))
    assert [np.where(batch["valid"], batch["x"], -1).tolist() for batch in padded] == [
        [0, 2, 1, -1],
        [4, 6, -1, -1],
        [8, -1, -1, -1],
    ]


def test_padding_whose_mask_is_gone_comes_last(items):
    pipe = in_turn({"x": np.arange(6)}).filter(lambda row: row["x"] not in (2, 4))
    batches = items(pipe.batch(4, last="pad").map(lambda batch: {"x": batch["x"]}))
    assert [batch["x"].tolist() for batch in batches] == [[0, 1, 3, 3], [5, 5, 5, 5]]


@pytest.mark.parametrize("after", [lambda pipe: pipe, lambda pipe: pipe.map(np.copy)])
def test_drop_ends_at_the_first_lane_that_runs_out_and_counts_the_rest(after):
    pipe = in_turn(range(40)).filter(lambda x: x % 2 == 0 or x < 7)
    with (
        pytest.warns(PipelineWarning, match="one lane ran out"),
        after(pipe.batch(4, last="drop")).open() as run,
    ):
        assert lists(run) == [[0, 2, 1, 3]]
    assert (run.stats().read, run.stats().dropped) == (40, 19)


def test_more_epochs_go_on_as_if_they_had_been_asked_for_at_first(items, tmp_path):
    def pipe(epochs):
        return Pipeline(range(21), lanes=2, epochs=epochs).batch(4, last="drop")

    both = items(pipe(1), run_dir=tmp_path) + items(pipe(3), run_dir=tmp_path)
    assert lists(both) == lists(items(pipe(3)))


def test_an_error_comes_after_the_batches_before_it_and_names_its_stage():
    pipe = Pipeline(range(100), lanes=4).map(lambda x: 1 / (x - 18), name="divide").batch(8)
    with pipe.open() as run:
        assert len(list(itertools.islice(run, 2))) == 2
        with pytest.raises(StageError) as caught:
            next(run)
    assert (caught.value.stage, caught.value.key.row) == ("divide", 18)


@pytest.mark.parametrize("after", [lambda pipe: pipe, lambda pipe: pipe.map(np.copy)])
def test_lanes_whose_rows_differ_in_shape_fail_with_both_records(after):
    with pytest.raises(StageError, match=r"is \(2,\) in source row 1 but \(1,\) in source row 0|batch of 1"):
        after(Pipeline([[1], [1, 2]], lanes=2).batch(2)).run_sync()


def test_a_function_that_reduces_a_lanes_batch_is_told_why_it_cannot():
    with pytest.raises(StageError, match="gets one lane's rows"):
        Pipeline(range(8), lanes=2).batch(4).map(np.mean).run_sync()


def test_each_lane_keeps_its_error_budget_when_the_shards_change():
    def pipe(bad):
        return Pipeline(range(40), lanes=4).map(lambda x: x // (x not in bad), max_errors=1, name="f")

    assert pipe({0, 1, 2, 3}).run_sync().rejected == 4
    failing = pipe({1, 2, 33})
    positions = [position_after(shard(failing, index, 2), 6)[1] for index in range(2)]
    with pytest.raises(StageError, match="max_errors=1 allows in lane 1"):
        position_after(failing, 40, position=positions)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_unreadable_record_counts_once_on_any_number_of_shards(tmp_path, shuffle):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n' * 5 + "{oops\n" + '{"x": 1}\n' * 6)
    pipe = Pipeline(sources.jsonl(tmp_path / "a.jsonl", max_errors=1), lanes=4, shuffle=shuffle)
    for count in (1, 2, 4):
        stats = [shard(pipe, index, count).run_sync() for index in range(count)]
        assert (sum(each.rejected for each in stats), sum(each.items for each in stats)) == (1, 11)


def test_what_follows_timing_loses_and_repeats_nothing():
    merged = sources.merge([range(60), Pipeline(range(60, 120)).map(int, workers=2)])
    pipe = Pipeline(merged, lanes=4).map(int, workers=3, ordered=False).shuffle_buffer(16)
    pipe = pipe.batch(8, timeout=0.01)
    seen, positions = [], None
    for count, steps in [(2, 3), (4, 2), (1, 4), (2, None)]:
        read = [
            position_after(shard(pipe, index, count), steps, position=positions) for index in range(count)
        ]
        seen += [x for batches, _ in read for batch in batches for x in batch.tolist()]
        positions = [position for _, position in read]
    assert sorted(seen) == list(range(120))


def written(folder):
    return {file.name: file.read_text() for file in folder.glob("*.jsonl")}


def test_a_job_that_writes_makes_the_same_files_on_any_number_of_shards(tmp_path):
    def job(name):
        pipe = Pipeline({"x": np.arange(100)}, lanes=4, shuffle=True).filter(lambda row: row["x"] % 3)
        return pipe.batch(8, last="pad").write(sinks.jsonl(f"{tmp_path / name}/", part_rows=10))

    assert job("one").run_sync().written == 66
    for index in range(2):
        shard(job("two"), index, 2).run_sync()
    assert written(tmp_path / "one") == written(tmp_path / "two")
    with job("resumed").open(run_dir=tmp_path / "run") as run:
        next(run)
    assert job("resumed").run_sync(run_dir=tmp_path / "run").written == 66
    assert written(tmp_path / "resumed") == written(tmp_path / "one")


def test_lanes_share_their_workers_and_call_a_plain_function_from_one_thread():
    threads = collections.defaultdict(set)

    def noting(name):
        return lambda x: threads[name].add(threading.current_thread()) or x

    branch = Pipeline(range(500), epochs=None).map(noting("inner"), workers=2)
    pipe = (
        Pipeline(sources.mix([branch, range(500)], until="all"), lanes=8).map(noting("before")).prefetch(16)
    )
    pipe.map(noting("pool"), workers=3).map(noting("after")).batch(16).take(500).run_sync()
    assert (len(threads["before"]), len(threads["after"])) == (1, 1)
    assert len(threads["inner"]) <= 2 and len(threads["pool"]) <= 3


@pytest.fixture
def readings(monkeypatch):
    """The number of records that JSON Lines files have given."""
    read, counts = _JsonlFormat.read, []

    def counting(*arguments):
        for piece in read(*arguments):
            counts.append(len(piece.data))
            yield piece

    monkeypatch.setattr(_JsonlFormat, "read", counting)
    monkeypatch.setattr(file_source, "PIECE_BYTES", 200)
    return counts


def numbers_in(path, count):
    path.write_text("".join(json.dumps({"x": x}) + "\n" for x in range(count)))
    return path


@pytest.mark.parametrize("shuffle_bytes", [None, 2000, 1 << 30])
def test_lanes_read_a_file_once_between_them(tmp_path, readings, shuffle_bytes):
    source = sources.jsonl(numbers_in(tmp_path / "a.jsonl", 1000), shuffle_bytes=shuffle_bytes or 1 << 30)
    totals = []
    for lanes in (1, 8):
        readings.clear()
        assert Pipeline(source, lanes=lanes, shuffle=bool(shuffle_bytes)).batch(8).run_sync().read == 1000
        totals.append(sum(readings))
    assert totals[1] == totals[0]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
def test_lanes_that_drift_apart_in_files_lose_nothing(tmp_path, monkeypatch, readings, shuffle, small_bytes):
    monkeypatch.setattr(shared, "KEPT_BYTES", 0)
    monkeypatch.setattr(file_source, "SMALL_BYTES", small_bytes)
    source = sources.jsonl([numbers_in(tmp_path / f"{i}.jsonl", 200) for i in range(4)], shuffle_bytes=2000)
    pipe = (
        Pipeline(source, lanes=4, shuffle=shuffle).filter(lambda row: row["x"] % 4 or row["x"] > 150).batch(4)
    )
    unbroken = [batch["x"].tolist() for batch in position_after(pipe, None)[0]]
    assert sorted(itertools.chain(*unbroken)) == sorted([x for x in range(200) if x % 4 or x > 150] * 4)
    positions = [position_after(shard(pipe, index, 4), 9)[1] for index in range(4)]
    assert [batch["x"].tolist() for batch in position_after(pipe, None, position=positions)[0]] == unbroken[
        9:
    ]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_lane_that_drops_far_more_makes_the_others_hold_nothing_more(workers):
    furthest = [0, 0]

    def rare_in_lane_0(x):
        furthest[x % 2] = max(furthest[x % 2], x)
        return x % 2 or x % 2000 == 0

    with in_turn(range(10**9)).filter(rare_in_lane_0, workers=workers).batch(2).open() as run:
        assert lists(itertools.islice(run, 400))[-1] == [399 * 2000, 799]
    assert furthest[1] < 100_000 < furthest[0]


def endless(number):
    while True:
        yield np.full(1 << 17, number)


async def endless_async(number):
    for child in endless(number):
        yield child
        await anyio.lowlevel.checkpoint()


@pytest.mark.parametrize("function", [endless, endless_async])
@pytest.mark.parametrize("ordered", [True, False])
def test_workers_that_wait_for_one_lane_do_not_starve_the_others(items, function, ordered):
    pipe = Pipeline(range(4), lanes=4).flat_map(function, workers=2, ordered=ordered)
    assert lists(items(pipe.map(lambda child: child[0]).take(10).batch(4))) == [[0, 1, 2, 3]] * 2 + [[0, 1]]


def sequence(number, dtypes):
    tokens = np.full(1 + number * 7 % 11, number, dtypes[number % len(dtypes)])
    return {"tokens": tokens, "pairs": np.stack([tokens, tokens + 1], axis=1)}


@pytest.mark.parametrize("last", ["keep", "pad"])
@pytest.mark.parametrize("dtypes", [["int32"], ["int16", "int32"], ["int32"] * 5 + ["int64"] + ["int32"] * 2])
def test_packed_rows_are_those_that_each_lane_makes_alone(items, dtypes, last):
    pipe = Pipeline([sequence(number, dtypes) for number in range(200)], lanes=4)
    pipe = pipe.pack(8, too_long="split", open_rows=2, pad_value={"tokens": -1}).batch(8, last=last)
    # A function after `batch` makes each lane build its own rows.
    for joined, own in zip(items(pipe), items(pipe.map(dict)), strict=True):
        real = joined.get("valid", slice(None))
        assert [(name, array.dtype, array[real].tolist()) for name, array in joined.items()] == [
            (name, array.dtype, array[real].tolist()) for name, array in own.items()
        ]


def large(number):
    return {"image": np.full((64, 64, 16), number, np.int32), "id": number}


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_large_rows_reach_their_places(items, runner):
    pipe = Pipeline(range(64), lanes=4).map(large, workers=2, runner=runner).batch(16)
    for batches in (items(pipe), items(pipe.map(dict))):
        assert [batch["id"].tolist() for batch in batches] == lists(
            items(Pipeline(range(64), lanes=4).batch(16))
        )
        assert all((batch["image"] == batch["id"][:, None, None, None]).all() for batch in batches)


def test_one_disk_cache_serves_every_lane_and_shard(items, tmp_path):
    pipe = Pipeline(range(20), lanes=4, shuffle=True).map(str).cache(tmp_path, version=1).map(int).batch(4)
    first = lists(items(pipe))
    halves = [lists(items(shard(pipe, index, 2))) for index in range(2)]
    assert [left + right for left, right in zip(*halves, strict=True)] == first
    assert len(list(tmp_path.glob("*.cache"))) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline(range(9), lanes=4).batch(6), "6 does not divide among 4 lanes; 4 or 8 would"),
        (lambda: Pipeline(range(9), lanes=4, shard=(0, 3)), "cannot be shared out among 3 hosts or shards"),
        (lambda: Pipeline(range(9), lanes=0), "lanes must be"),
        (lambda: Pipeline(Queue(), lanes=2), "live source"),
        (lambda: Pipeline(iter(range(9)), lanes=2), "give a function that makes the iterable"),
        (lambda: Pipeline(sources.mix([Pipeline(range(9), lanes=2)])), "outermost pipeline"),
        (lambda: Pipeline(sources.mix([Pipeline(range(9)).batch(2)]), lanes=2), "put batch after it"),
        (lambda: Pipeline(range(9), lanes=2).batch(2).cache(), "put batch after it"),
        (lambda: Pipeline([[1], [2]], lanes=2).bucket([1, 2], size=2), "use pack and batch"),
    ],
)
def test_what_lanes_cannot_do_is_refused_before_any_reading(make, message):
    with pytest.raises(DefinitionError, match=message):
        make().run_sync()


def test_lanes_cannot_write_one_file(tmp_path):
    for path in (tmp_path / "out.csv", "-"):
        with pytest.raises(DefinitionError, match="each lane writes its own parts"):
            Pipeline({"x": np.arange(4)}, lanes=2).write(sinks.csv(path)).run_sync()


def test_positions_that_do_not_fit_are_refused():
    pipe = Pipeline(range(99), lanes=4).take(50).batch(4)
    left, right = (position_after(shard(pipe, index, 2), 1)[1] for index in range(2))
    other_seed = position_after(dataclasses.replace(pipe, seed=1, shard=(1, 2)), 1)[1]
    plain = Pipeline(range(99))
    for resumed, position, message in [
        (pipe, left, "lacks lanes 2, 3 of 4"),
        (pipe, [left, left, right], "a lane twice"),
        (pipe, [], "is empty"),
        (pipe, [left, "right"], "position 1 of the list must be the bytes"),
        (pipe, [left, other_seed], "they differ in seed"),
        (dataclasses.replace(pipe, lanes=2), [left, right], "lanes was 4 and is now 2"),
        (dataclasses.replace(pipe, lanes=None), [left, right], "lanes was 4 and is now not set"),
        (Pipeline(range(99), lanes=4).take(49).batch(4), [left, right], "take.n was 50 and is now 49"),
        (dataclasses.replace(plain, lanes=2), position_after(plain, 1)[1], "lanes was not set and is now 2"),
        (shard(plain, 0, 3), [position_after(shard(plain, i, 2), 1)[1] for i in range(2)], "1 or 2 hosts"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            position_after(resumed, 1, position=position, accept_changes=True)


def test_a_folder_keeps_all_of_its_lanes(tmp_path):
    pipe = Pipeline(range(99), lanes=4).batch(4)
    position_after(pipe, 2, run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="has lanes 2, 3 too"):
        position_after(shard(pipe, 0, 2), 1, run_dir=tmp_path)


@pytest.mark.parametrize("workers", [1, 2])
def test_lanes_write_large_rows_straight_into_the_joined_batch(items, workers):
    batches = items(Pipeline(range(640), lanes=4).map(large, workers=workers).batch(16))
    assert all(buffers.lease_of(batch["image"]).rows for batch in batches[-10:])
