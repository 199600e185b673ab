"""Endless lanes give every record at the same rate, whatever a filter keeps and however the data divides."""

import collections
import dataclasses
import itertools
import json

import numpy as np
import pytest

from pipeline import CheckpointError, Pipeline, PipelineWarning, StageError, sources
from pipeline.sources import file_source

RECORDS = 400


def rare_in_three_lanes(row):
    return row["id"] % 4 == 0 or row["id"] < 12


def rows():
    yield from ({"id": i} for i in range(RECORDS))


def write_rows(path, ids):
    path.write_text("".join(json.dumps({"id": i}).ljust(12) + "\n" for i in ids))
    return path


def make_source(kind, folder, monkeypatch):
    arrays = {"id": np.arange(RECORDS)}
    if kind == "parts":
        monkeypatch.setattr(file_source, "SMALL_BYTES", 0)
        files = [write_rows(folder / f"{i}.jsonl", range(i, RECORDS, 4)) for i in range(4)]
        return sources.jsonl(files, shuffle_bytes=4000)
    return {
        "arrays": arrays,
        "generator": rows,
        "file": sources.jsonl(write_rows(folder / "a.jsonl", range(RECORDS)), shuffle_bytes=4000),
        "concat": sources.concat([Pipeline(arrays).take(100), Pipeline(arrays).skip(100)]),
        "zip": sources.zip([arrays, Pipeline({"same": np.arange(RECORDS)})], fields="merged"),
        "cached branch": sources.concat([Pipeline(arrays).take(RECORDS).filter(rare_in_three_lanes).cache()]),
    }[kind]


def read(pipe, steps, shards=1, position=None):
    """The ids of the next global batches, and each shard's position after them."""
    parts, positions = [], []
    for index in range(shards):
        with dataclasses.replace(pipe, shard=(index, shards)).open(position=position) as run:
            batches = list(itertools.islice(run, steps))
            assert all((batch["id"] == batch.get("same", batch["id"])).all() for batch in batches)
            parts.append([batch["id"] for batch in batches])
            positions.append(run.position())
    return np.concatenate(parts, axis=1), positions


def assert_even_on_any_shards(pipe, kept, epochs=40):
    steps = len(kept) * epochs // 8
    ids, _ = read(pipe.batch(8), steps)
    counts = collections.Counter(ids.ravel().tolist())
    assert sorted(counts) == kept
    assert epochs - 4 <= min(counts.values()) and max(counts.values()) <= epochs + 4
    done, position = 0, None
    for shards, count in [(2, 5), (4, steps // 10), (1, 20)]:
        some, position = read(pipe.batch(8), count, shards, position)
        assert some.tolist() == ids[done : done + count].tolist()
        done += count


KEPT = [row["id"] for row in rows() if rare_in_three_lanes(row)]


@pytest.mark.parametrize(
    ("kind", "shuffle"),
    [
        *itertools.product(["arrays", "generator", "file", "parts", "zip"], [False, True]),
        ("concat", False),
        ("cached branch", False),
    ],
)
def test_a_filter_that_follows_the_records_number_favours_none(tmp_path, monkeypatch, kind, shuffle):
    pipe = Pipeline(make_source(kind, tmp_path, monkeypatch), lanes=4, epochs=None, shuffle=shuffle)
    assert_even_on_any_shards(pipe.filter(rare_in_three_lanes), KEPT)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_before_or_after_the_filter_favours_none(tmp_path, shuffle, on_disk):
    pipe = Pipeline({"id": np.arange(RECORDS)}, lanes=4, epochs=None, shuffle=shuffle)
    path = tmp_path if on_disk else None
    assert_even_on_any_shards(pipe.filter(rare_in_three_lanes).cache(path), KEPT)
    assert_even_on_any_shards(pipe.cache(path).filter(rare_in_three_lanes), KEPT)


def test_records_that_do_not_divide_among_the_lanes_come_equally_often():
    assert_even_on_any_shards(Pipeline({"id": np.arange(5)}, lanes=4, epochs=None), list(range(5)), epochs=80)


@pytest.mark.parametrize("inner", [False, True])
def test_the_first_records_of_a_small_source_come_as_often_as_the_rest(inner):
    def kept(**options):
        return Pipeline({"id": np.arange(13)}, **options).filter(lambda row: row["id"] % 4 == 0)

    # Behind a concat, a lane often gets no item in a whole epoch.
    pipe = Pipeline(sources.concat([kept()]), lanes=4, epochs=None) if inner else kept(lanes=4, epochs=None)
    counts = collections.Counter(read(pipe.batch(8), 75)[0].ravel().tolist())
    assert sorted(counts) == [0, 4, 8, 12] and all(135 <= count <= 165 for count in counts.values())


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_fewer_records_than_lanes_come_equally_often(shuffle, cache):
    small = Pipeline({"id": np.arange(3)}, epochs=None)
    small = (small.cache() if cache else small).filter(lambda row: row["id"] > 0)
    pipe = Pipeline(sources.mix([small]), lanes=4, shuffle=shuffle).batch(8)
    ids, _ = read(pipe, 25)
    assert 85 <= (ids == 1).sum() == 200 - (ids == 2).sum() <= 115
    assert read(pipe, 5, 4, read(pipe, 3, 2)[1])[0].tolist() == ids[3:8].tolist()


@pytest.mark.parametrize("count", [0, 5, 20_000])
def test_endless_lanes_of_a_source_without_items_fail(count):
    nothing = sources.concat([Pipeline(range(count)).filter(lambda n: n < 0)])
    with pytest.raises(StageError, match="has no items in lane 0 of 2"):
        Pipeline(nothing, lanes=2, epochs=None).batch(2).run_sync()


def test_the_first_epoch_of_a_filter_after_a_mix_hardly_repeats():
    mixed = sources.mix([Pipeline({"id": np.arange(8000)}, epochs=None)])
    ids, _ = read(Pipeline(mixed, lanes=4).filter(lambda row: row["id"] % 4 == 0).batch(8), 225)
    assert len(np.unique(ids)) == ids.size


def test_each_epoch_has_every_record_once(items):
    pipe = Pipeline(range(103), lanes=4, epochs=5).filter(lambda n: n % 4)
    assert sorted(items(pipe)) == sorted([n for n in range(103) if n % 4] * 5)


def test_lanes_fill_one_cache_between_them(items):
    calls = []
    pipe = Pipeline(range(20), lanes=4, epochs=3).take(18).map(lambda n: calls.append(n) or n).cache()
    assert sorted(items(pipe)) == sorted(calls * 3)
    assert calls == list(range(18))


def endless(count, **options):
    return Pipeline(range(count), epochs=None, **options)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda keep: keep(endless(1000, lanes=4)),
        lambda keep: keep(endless(1000, lanes=4).cache()).shuffle_buffer(100),
        lambda keep: Pipeline(sources.mix([keep(endless(1000)), endless(900)]), lanes=4),
        lambda keep: keep(Pipeline(sources.mix([endless(1000), endless(900)]), lanes=4)),
        lambda keep: keep(Pipeline(sources.mix([endless(1000), range(900)], until="all"), lanes=4)),
    ],
)
def test_an_endless_lane_that_keeps_nothing_fails_and_does_not_hang(make, workers):
    pipe = make(lambda pipe: pipe.filter(lambda n: n < 0, workers=workers))
    with pytest.raises(StageError, match=r"no record of lane \d of 4 was kept"):
        pipe.batch(8).run_sync()


def test_a_long_stretch_without_a_kept_record_is_no_failure(items):
    mixed = sources.mix([endless(100_000), endless(4000)], weights=[3, 1])
    assert len(items(Pipeline(mixed, lanes=2).filter(lambda n: n > 99_000).take(4))) == 4


@pytest.mark.parametrize("stage", ["take", "skip"])
def test_a_lane_that_falls_short_of_its_share_is_loud(items, stage):
    def counted(pipe):
        return getattr(pipe, stage)(20)

    uneven = Pipeline(range(100), lanes=2).skip(0).filter(lambda n: n % 2 or n < 6)
    message = f"lane 0 of 2 had only 3 of the 10 items that it was to {stage}"
    with pytest.raises(StageError, match=message):
        items(counted(uneven))
    with pytest.warns(PipelineWarning, match=message):
        items(counted(dataclasses.replace(uneven, shard=(0, 2))))
    assert len(items(counted(uneven.cache()))) == {"take": 20, "skip": 33}[stage]


@pytest.mark.parametrize("n", [8, 9, 10, 11, 50])
def test_take_and_skip_may_outrun_even_lanes(items, n):
    pipe = Pipeline(range(9), lanes=4)
    assert (items(pipe.take(n)), items(pipe.skip(n))) == (list(range(9))[:n], list(range(9))[n:])


@pytest.mark.parametrize("after", [lambda pipe: pipe, lambda pipe: pipe.map(dict)])
def test_positions_of_different_steps_are_refused_unless_a_shard_has_ended(items, after):
    pipe = Pipeline({"id": np.arange(40)}, lanes=2).skip(0).filter(lambda row: row["id"] % 2 or row["id"] < 8)
    pipe = after(pipe.batch(4))

    def position(index, steps):
        with dataclasses.replace(pipe, shard=(index, 2)).open() as run:
            list(itertools.islice(run, steps))
            return run.position()

    with pytest.raises(
        CheckpointError, match="position 0 of the list was taken after batch 1, and position 1"
    ):
        items(pipe, position=[position(0, 1), position(1, 2)])
    rest = items(pipe, position=[position(0, 8), position(1, 8)])
    assert [batch["id"].tolist() for batch in rest] == [[33, 35], [37, 39]]
