"""`mix` over several epochs and shards."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from pipeline import DataError, DefinitionError, Pipeline, sources
from pipeline.testing import check_resume


def long_one(kind):
    def generate():
        yield from range(100, 123)

    return {
        "range": range(100, 123),
        "generator": generate,
        "filtered": Pipeline(range(100, 130)).filter(lambda x: x < 123),
        "endless": Pipeline(range(100, 123), epochs=None),
    }[kind]


@pytest.mark.parametrize("kind", ["range", "generator", "filtered", "endless"])
def test_each_epoch_reads_on_where_the_last_one_left_a_longer_pipeline(kind):
    found = check_resume(Pipeline(sources.mix([range(5), long_one(kind)]), epochs=7), at=range(0, 50, 3))
    short, long = [x for x in found if x < 100], [x for x in found if x >= 100]
    assert short == [*range(5)] * 7
    assert len(long) > 23 and long == list(itertools.islice(itertools.cycle(range(100, 123)), len(long)))


def test_a_generator_that_is_shuffled_in_windows_is_read_on_too(monkeypatch):
    monkeypatch.setattr("pipeline.sources.objects.iterables.SHUFFLE_ITEMS", 4)
    pipe = Pipeline(sources.mix([range(5), long_one("generator")]), epochs=7, shuffle=True)
    long = [x for x in check_resume(pipe, at=range(0, 50, 7)) if x >= 100]
    assert sorted(long[:23]) == [*range(100, 123)] != long[:23]


def test_a_cache_of_one_epoch_of_a_mix_is_refused(items):
    pipe = Pipeline(sources.mix([range(5), range(100, 200)]), epochs=2)
    with pytest.raises(DefinitionError, match="cache each pipeline of the mix"):
        items(pipe.cache())
    assert len(items(pipe.take(4).cache())) == 8


def test_no_item_comes_twice_in_an_epoch_and_each_epoch_finishes_a_pipeline(items):
    done = 0
    for epochs in range(1, 9):
        epoch = items(Pipeline(sources.mix([range(10), range(100, 110)]), epochs=epochs))[done:]
        done += len(epoch)
        assert len(set(epoch)) == len(epoch)
        assert 10 in (sum(x < 100 for x in epoch), sum(x >= 100 for x in epoch))


def test_a_buffer_after_a_mix_with_an_unordered_pipeline_resumes_across_epochs():
    unordered = Pipeline(range(100, 109)).map(abs, workers=3, ordered=False)
    pipe = Pipeline(sources.mix([range(4), unordered]), epochs=5).shuffle_buffer(4)
    with pipe.open() as run:
        whole = sorted(run)
    for count in range(0, len(whole), 4):
        with pipe.open() as run:
            first, position = list(itertools.islice(run, count)), run.position()
        with pipe.open(position=position) as run:
            found = first + list(run)
        assert len(found) == len(whole)
        assert np.ptp(np.bincount([x - 100 for x in found if x >= 100])) <= 1


def test_a_mix_that_every_epoch_would_start_anew_is_refused(items):
    inner = sources.mix([range(5), range(100, 200)])
    with pytest.raises(DefinitionError, match="the same records would never be read"):
        items(Pipeline(sources.concat([inner]), epochs=2))
    assert items(Pipeline(sources.concat([inner]), epochs=2, shuffle=True))


def test_shards_draw_different_sequences(items):
    def draws(index):
        zeros, ones = (Pipeline([n] * 64, epochs=None) for n in (0, 1))
        return items(Pipeline(sources.mix([zeros, ones], weights=[4, 1]), shard=(index, 16)).take(100))

    shares = np.mean([draws(index) for index in range(16)], axis=0)
    assert shares.max() < 0.7 and abs(shares.mean() - 0.2) < 0.03


def test_a_pipeline_with_fewer_records_than_shards_keeps_its_share():
    def shard(index):
        small, large = Pipeline([1, 2], epochs=None), Pipeline(range(100, 140), epochs=None)
        found = check_resume(Pipeline(sources.mix([small, large]), shard=(index, 4)).take(20), at=[0, 7])
        return {x for x in found if x < 100}, {x % 4 for x in found if x >= 100}

    assert [shard(index) for index in range(4)] == [({1}, {0}), ({2}, {1}), ({1, 2}, {2}), ({1, 2}, {3})]


def test_an_empty_endless_source_names_its_shard(items):
    with pytest.raises(DataError, match="no items in shard 3 of 4"):
        items(Pipeline([1, 2], epochs=None, shard=(3, 4)))


def test_a_run_of_the_first_release_keeps_its_order(items):
    pipe = Pipeline(sources.mix([range(8), range(100, 140)]), epochs=3, shard=(1, 2))
    with pipe.open(position=(Path(__file__).parents[1] / "version_1" / "mix.position").read_bytes()) as run:
        found, position = list(itertools.islice(run, 6)), run.position()
    assert found + items(pipe, position=position) == [
        *(105, 3, 107, 5, 7, 109),
        *(101, 1, 103, 3, 5, 105, 107, 109, 7),
        *(1, 101, 3, 5, 103, 7),
    ]
