import collections
import itertools
import random
import threading
import time

import numpy as np
import pytest

from pipeline import Pipeline, sources
from pipeline.errors import DataError, DefinitionError, PipelineWarning, StageError
from pipeline.testing import check_resume
from runners import Queue

A, B = range(12), range(100, 107)


def read(pipe, position=None):
    with pipe.open(position=position) as run:
        return list(run)


def head(pipe, count, position=None):
    with pipe.open(position=position) as run:
        return list(itertools.islice(run, count)), run.position()


def mix_all(pipelines):
    return sources.mix(pipelines, until="all")


def draw(item, rng):
    return rng.random()


def jitter(item):
    time.sleep(random.random() / 2000)
    return item


def everything(item):
    return True


complete = pytest.mark.parametrize("combine", [sources.concat, sources.merge, mix_all])


@complete
def test_every_item_arrives_in_its_own_pipelines_order(combine):
    items = read(Pipeline(combine([A, [], Pipeline(B, epochs=2)])))
    assert [item for item in items if item in A] == [*A]
    assert [item for item in items if item in B] == [*B, *B]


@complete
@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_are_disjoint_and_complete(combine, shuffle):
    some = Pipeline(range(200, 300), shuffle=True).skip(3).take(10)
    source = combine([A, Pipeline(B).map(abs), some])
    shards = [read(Pipeline(source, shard=(i, 3), shuffle=shuffle)) for i in range(3)]
    assert sorted(itertools.chain(*shards)) == sorted(read(Pipeline(source, shuffle=shuffle)))
    assert all(9 <= len(shard) <= 11 for shard in shards)


@complete
def test_each_outer_epoch_reshuffles_and_draws_anew(combine):
    items = read(Pipeline(combine([A]), shuffle=True, epochs=2))
    assert sorted(items[:12]) == sorted(items[12:]) == [*A]
    assert items[:12] != items[12:]
    endless = Pipeline(B, epochs=None).map(draw).take(20)
    draws = read(Pipeline(combine([Pipeline(A, epochs=2).map(draw), endless]), epochs=3))
    assert len(set(draws)) == len(draws) == 3 * 44


@complete
def test_the_outer_seed_reaches_the_branches(combine):
    inner = Pipeline(A, shuffle=True, seed=3)
    orders = [read(Pipeline(combine([inner]), seed=seed)) for seed in (0, 1, 2)]
    assert orders[0] == read(inner) != orders[1] != orders[2]


@complete
def test_a_failure_names_the_branch_and_the_record(combine):
    failing = Pipeline(B, name="web").map(lambda x: 1 / (x - 103), name="divide")
    with pytest.raises(StageError, match="ZeroDivisionError") as caught:
        read(Pipeline(combine([A, failing])))
    assert (caught.value.stage.split("/")[1:], caught.value.key.row) == (["web", "divide"], 3)


@pytest.mark.parametrize("combine", [sources.concat, sources.merge, sources.mix, sources.zip])
def test_leaving_early_closes_every_branch(combine):
    opened, closed, threads = [], [], threading.active_count()

    def endless():
        opened.append(1)
        try:
            yield from itertools.count()
        finally:
            closed.append(1)

    head(Pipeline(combine([endless, Pipeline(endless).map(abs, workers=2)])), 50)
    assert len(closed) == len(opened) > 0
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Pipeline(sources.concat([])), "at least one pipeline"),
        (lambda: Pipeline(sources.concat([Pipeline(A, name="x")] * 2)), 'are named "x"'),
        (lambda: Pipeline(sources.concat([Pipeline(A, epochs=None), B])), "never ends"),
        (lambda: Pipeline(sources.concat([Pipeline(A).batch(2), B])), "both give single items"),
        (lambda: Pipeline(sources.concat([Pipeline(A).take(2)]), shuffle=True), "which items the take"),
        (lambda: Pipeline(sources.concat([Pipeline(A, shard=(0, 2))]), shard=(0, 2)), "shard is set both"),
        (lambda: Pipeline(sources.mix([A, B], weights=[1])), "2 pipelines but 1 weights"),
        (lambda: Pipeline(sources.mix([A, B], weights=[0, 0])), "at least one above 0"),
        (lambda: Pipeline(sources.mix([A, B], weights=[1, -1])), "at least 0"),
        (lambda: Pipeline(sources.zip([A, B])), '"0" has 12, "1" has 7; set strict=False'),
        (lambda: Pipeline(sources.zip([A, A], fields=["x"])), "2 different names"),
        (lambda: Pipeline(sources.zip([A, Pipeline(A).map(abs, ordered=False)])), "depends on timing"),
        (lambda: Pipeline(sources.zip([A, Pipeline(A).map(abs, max_errors=1)])), "would shift its rows"),
    ],
)
def test_bad_definitions(declare, message):
    with pytest.raises(DefinitionError, match=message):
        read(declare())


def test_max_errors_reaches_each_branchs_source(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\n{broken\n{"n": 2}\n')
    source = sources.concat([sources.jsonl(tmp_path / "a.jsonl")], max_errors=1)
    assert read(Pipeline(source)) == [{"n": 1}, {"n": 2}]


def test_concat_reads_one_after_another():
    long = np.arange(20_000)
    assert read(Pipeline(sources.concat([B, long, A]), epochs=2)) == [*B, *long, *A] * 2


def test_a_shuffled_concat_spreads_its_parts_evenly():
    source = sources.concat([np.zeros(27_000), np.ones(3000)])
    batches = np.array(read(Pipeline(source, shuffle=True).batch(1000)))
    assert batches.sum() == 3000
    assert (abs(batches.mean(axis=1) - 0.1) < 0.04).all()


def test_a_shuffled_concat_of_unknown_lengths_warns_and_is_complete():
    with pytest.warns(PipelineWarning, match='"1" does not know its length'):
        items = read(Pipeline(sources.concat([A, Pipeline(B).filter(everything)]), shuffle=True))
    assert sorted(items) == [*A, *B]


def test_a_subset_that_is_cached_can_be_shuffled():
    items = read(Pipeline(sources.concat([Pipeline(range(99)).take(12).cache()]), shuffle=True))
    assert items != sorted(items) == [*A]


def test_mix_keeps_its_proportions_and_never_reads_a_weight_of_zero():
    def never():
        raise AssertionError
        yield

    parts = [Pipeline(np.full(100, i), epochs=None) for i in range(2)]
    (batch,) = read(Pipeline(sources.mix([*parts, never], weights=[3, 1, 0])).batch(20_000).take(1))
    assert abs(batch.mean() - 0.25) < 0.01


def test_mix_ends_when_a_pipeline_runs_out():
    counts = collections.Counter(item in B for item in read(Pipeline(sources.mix([range(-999, 0), B]))))
    assert counts[True] == 7
    assert counts[False] < 30


def test_mix_goes_on_with_a_pipeline_of_tiny_weight():
    assert read(Pipeline(sources.mix([A, B], weights=[1, 1e-12], until="all"))) == [*A, *B]


def test_mix_follows_the_seed_and_not_the_chunks():
    plain = sources.mix([np.arange(60), np.arange(100, 160)])
    slow = sources.mix([Pipeline(range(60)).map(jitter, workers=3), range(100, 160)])
    assert read(Pipeline(plain)) == read(Pipeline(slow)) != read(Pipeline(plain, seed=1))


@pytest.mark.parametrize(
    "pipe",
    [
        Pipeline(sources.concat([B, [], Pipeline(A).filter(lambda x: x % 3)]), epochs=2),
        Pipeline(sources.concat([A, B]), shuffle=True),
        Pipeline(sources.concat([B, Pipeline(A).take(9)]), shard=(1, 2), epochs=2),
        Pipeline(sources.mix([Pipeline(A).map(draw), B], weights=[2, 1]), shuffle=True, epochs=2),
        Pipeline(mix_all([sources.concat([B, B]), Pipeline(A).shuffle_buffer(4)])).shuffle_buffer(5),
        Pipeline(sources.zip([A, Pipeline(A).map(draw)]), shuffle=True, shard=(1, 2), epochs=2),
        Pipeline(sources.zip([B, Pipeline(A).flat_map(range)], strict=False), epochs=2),
    ],
)
def test_resume_at_every_position(pipe):
    check_resume(pipe)


@pytest.mark.parametrize("stop", [8191, 8192, 8193, 17_000])
@pytest.mark.parametrize("combine", [sources.concat, mix_all])
def test_resume_in_later_rounds(combine, stop):
    pipe = Pipeline(combine([np.arange(15_000), -np.arange(4000)]), shuffle=True)
    before, position = head(pipe, stop)
    assert before + read(pipe, position) == read(pipe)
    assert len(position) < 2000


def test_merge_runs_its_branches_at_the_same_time():
    both = threading.Barrier(2)

    def meet():
        both.wait(timeout=10)
        yield 1

    assert read(Pipeline(sources.merge([meet, meet]))) == [1, 1]


@pytest.mark.anyio
async def test_merge_takes_async_generators_and_queues():
    async def produce():
        for item in A:
            yield item

    queue = Queue(capacity=1)
    async with Pipeline(sources.merge([produce, queue])).open() as run:
        items = aiter(run)
        assert [await anext(items) for _ in A] == [*A]
        await queue.put("late")
        queue.close()
        assert [item async for item in items] == ["late"]


def test_a_stopped_merge_hands_over_what_its_queues_hold():
    first, second = Queue(capacity=9), Queue(capacity=9)
    with Pipeline(sources.merge([first, second])).batch(4).open() as run:
        for n in range(7):
            (first if n % 2 else second).put_blocking(n)
        batches = [next(run)]
        run.request_stop()
        batches += run
    assert sorted(np.concatenate(batches)) == [*range(7)]


@pytest.mark.parametrize("combine", [sources.concat, sources.merge, mix_all, sources.zip])
def test_a_stop_is_not_taken_for_the_end_of_a_branch(combine):
    async def count():
        for n in range(3000):
            yield n

    pipe = Pipeline(combine([count, range(3000)]))
    with pipe.open() as run:
        items = [next(run)]
        run.request_stop()
        items += run
        position = run.position()
    assert sorted(items + read(pipe, position)) == sorted(read(pipe))


RACING = [Pipeline(A).map(jitter), Pipeline(B).map(jitter)]


@pytest.mark.parametrize(
    "source",
    [
        sources.merge(RACING),
        sources.concat([A[:2], sources.merge([Pipeline(A[2:]).map(jitter), RACING[1]])]),
        sources.merge([Pipeline(A).map(jitter, workers=4, ordered=False), RACING[1]]),
        sources.concat([B, Pipeline(A).map(jitter, workers=4, ordered=False)]),
    ],
)
@pytest.mark.parametrize(
    "after", [lambda p: p.shuffle_buffer(9), lambda p: p.batch(19).unbatch().shuffle_buffer(5)]
)
def test_a_holding_stage_after_a_race_loses_and_repeats_nothing(source, after):
    pipe = after(Pipeline(source, epochs=3))
    items, position = [], None
    for count in [1, 0, 4, 7, 6, 1, 0, 9, 9, 3, 99]:
        more, position = head(pipe, count, position)
        items += more
    assert sorted(items) == sorted([*A, *B] * 3)


def test_zip_gives_tuples_or_dicts():
    table, rows = {"x": np.arange(2)}, [{"y": 5}, {"y": 6}]
    for second in (rows, {"y": np.array([5, 6])}):
        assert read(Pipeline(sources.zip([table, second])))[1] == ({"x": 1}, {"y": 6})
        assert read(Pipeline(sources.zip([table, second], fields="merged")))[1] == {"x": 1, "y": 6}
    (batch,) = read(Pipeline(sources.zip([np.eye(2), ["a", "b"]], fields=["image", "label"])).batch(2))
    assert (batch["image"].shape, batch["label"].tolist()) == ((2, 2), ["a", "b"])


@pytest.mark.parametrize(
    ("second", "message"), [({"x": np.arange(2)}, 'repeats the field "x"'), ([1, 2], "are not dicts")]
)
def test_zip_cannot_merge_everything(second, message):
    with pytest.raises(DataError, match=message):
        read(Pipeline(sources.zip([{"x": np.arange(2)}, second], fields="merged")))


@pytest.mark.parametrize("order", [1, -1])
def test_zip_of_unequal_lengths_is_loud_unless_told_otherwise(order):
    parts = [Pipeline(A).filter(everything), B][::order]
    with pytest.raises(DataError, match=r"row 7: pipeline .* has ended"):
        read(Pipeline(sources.zip(parts)))
    assert read(Pipeline(sources.zip(parts, strict=False))) == [*zip(*[A, B][::order], strict=False)]


def test_zip_keeps_rows_together_under_shuffle_and_shard(tmp_path):
    (tmp_path / "labels.csv").write_text("label\n" + "".join(f"{i}\n" for i in range(30)))
    for i in range(30):
        (tmp_path / f"{i:02}.bin").write_bytes(bytes(i))
    calls = []
    sizes = Pipeline(sources.files(tmp_path / "*.bin")).map(lambda file: calls.append(1) or len(file["data"]))
    source = sources.zip([sizes, sources.csv(tmp_path / "labels.csv"), Pipeline(np.arange(30), seed=9)])
    rows = [row for i in range(2) for row in read(Pipeline(source, shuffle=True, shard=(i, 2)))]
    assert all(size == row["label"] == n for size, row, n in rows)
    assert [row[0] for row in rows[:15]] != sorted(row[0] for row in rows[:15])
    assert sorted(row[0] for row in rows) == list(range(30))
    assert len(calls) == 30


def test_zip_refuses_a_shuffle_that_would_part_its_rows_and_a_cache_allows_it():
    evens = Pipeline(range(24)).filter(lambda x: x % 2 == 0)
    pipe = Pipeline(sources.zip([A, evens]), shuffle=True)
    with pytest.raises(DataError, match="cannot keep these pipelines' rows together"):
        read(pipe)
    pairs = read(pipe.cache())
    assert pairs != sorted(pairs) == [(i, 2 * i) for i in A]
