import collections
import itertools
import os
import weakref

import numpy as np
import pytest

from pipeline import Pipeline, sources
from pipeline.data.columns import Columns
from pipeline.definition.nodes import Stage
from pipeline.errors import CheckpointError, PipelineWarning, StageError
from pipeline.testing import check_resume


class Rechunk(Stage, kind="rechunk"):
    size: int

    def run(self, chunks, state, context):
        for chunk in chunks:
            yield from chunk.split(self.size)


class RefuseRows(Stage, kind="refuse_rows"):
    def run(self, chunks, state, context):
        for chunk in chunks:
            assert not len(chunk) or isinstance(chunk.data, Columns)
            yield chunk


def read(pipe, position=None):
    return head(pipe, None, position)[0]


def head(pipe, count, position=None):
    with pipe.open(position=position) as run:
        return list(itertools.islice(run, count)), run.position()


def same(item):
    return item


@pytest.mark.parametrize("size", [1, 2, 7, 100, 1000])
def test_every_item_comes_out_once_and_none_too_early(size):
    items = read(Pipeline(range(300)).shuffle_buffer(size))
    assert sorted(items) == list(range(300))
    assert all(item < place + size for place, item in enumerate(items))
    assert (items == sorted(items)) == (size == 1)


def test_the_order_follows_the_seed_and_not_the_chunks():
    def order(seed, chunk):
        return read(Pipeline(np.arange(500), seed=seed).then(Rechunk(chunk)).shuffle_buffer(40))

    assert order(0, 1) == order(0, 7) == order(0, 500) != order(1, 500)


def test_the_order_that_stored_positions_rely_on_is_fixed():
    assert read(Pipeline(range(12)).shuffle_buffer(8)) == [0, 4, 3, 2, 5, 10, 8, 1, 11, 6, 7, 9]


def test_data_that_fits_comes_out_in_every_order_equally_often():
    epochs = 1200
    each = Pipeline(range(4)).shuffle_buffer(4)
    orders = read(Pipeline(sources.concat([each]), epochs=epochs).batch(4))
    counts = collections.Counter(tuple(order) for order in orders)
    expected = epochs / 24
    assert len(counts) == 24
    # The 99.9th percentile of chi-squared with 23 degrees of freedom.
    assert sum((count - expected) ** 2 / expected for count in counts.values()) < 49.7


def test_it_mixes_like_a_reservoir_and_holds_no_item_for_long():
    size, total = 1000, 60_000
    items = np.concatenate(read(Pipeline(np.arange(total)).shuffle_buffer(size).batch(1000)))
    stay = (np.arange(total) + size - items)[2 * size : -size]
    assert 0.8 * size < stay.std() < 1.1 * size
    assert 0.3 < (stay > size).mean() < 0.45
    assert stay.max() <= 4.5 * size


def test_tables_stay_in_columns_with_their_rows_together():
    table = {"id": np.arange(200), "x": np.arange(400.0).reshape(200, 2), "name": np.arange(200).astype(str)}
    rows = read(Pipeline(table).shuffle_buffer(32).then(RefuseRows()))
    assert sorted(row["id"] for row in rows) == list(range(200))
    assert all(row["x"][0] == 2 * row["id"] and row["name"] == str(row["id"]) for row in rows)


def test_columns_of_other_types_and_missing_cells_may_follow():
    plain = {"x": np.arange(20)}
    missing = {"x": np.ma.masked_equal(np.arange(20, 40), 25)}
    pipe = Pipeline(sources.concat([plain, missing, {"x": np.arange(40, 60) + 0.5}, ["a", "b"]]))
    assert sorted(map(repr, read(pipe.shuffle_buffer(16)))) == sorted(map(repr, read(pipe)))


def test_items_keep_their_keys():
    def fail_on_17(item):
        return 1 / (item - 17)

    with pytest.raises(StageError) as caught:
        read(Pipeline(range(50)).shuffle_buffer(8).map(fail_on_17))
    assert caught.value.key.row == 17


def test_the_byte_limit_cuts_the_same_for_rows_and_columns():
    table = {"x": np.zeros((200, 100), np.uint8), "id": np.arange(200), "s": np.arange(200).astype(str)}
    with pytest.warns(PipelineWarning, match="max_bytes=1000 before it holds 150"):
        orders = [
            [row["id"] for row in read(pipe.shuffle_buffer(150, max_bytes=1000))]
            for pipe in (Pipeline(table), Pipeline(table).map(same), Pipeline(table).then(Rechunk(3)))
        ]
    assert orders[0] == orders[1] == orders[2] != sorted(orders[0])
    assert all(item < place + 10 for place, item in enumerate(orders[0]))


def test_items_that_have_left_are_freed():
    alive = weakref.WeakSet()

    class Item:
        pass

    def make(_):
        alive.add(item := Item())
        return item

    with Pipeline(range(400)).map(make).shuffle_buffer(300).open() as run:
        collections.deque(run, maxlen=0)
        assert len(alive) < 100


def test_a_failure_upstream_does_not_flush_the_buffer():
    seen = []
    with (
        pytest.raises(StageError, match="ZeroDivisionError"),
        Pipeline(range(99)).map(lambda x: x + 0 // (x - 30)).shuffle_buffer(8).open() as run,
    ):
        seen.extend(run)
    assert len(seen) == 30 - 8


@pytest.mark.parametrize("size", [1, 9, 64])
def test_resume_at_every_position(size):
    check_resume(Pipeline(range(20), shuffle=True, epochs=2).filter(lambda x: x % 5).shuffle_buffer(size))


def test_resume_through_two_buffers_and_a_batch():
    check_resume(Pipeline(np.arange(60)).shuffle_buffer(9).batch(3).shuffle_buffer(4))


@pytest.mark.filterwarnings("ignore:.*max_bytes")
def test_resume_with_a_byte_limit():
    check_resume(Pipeline(["x" * (i * 7 % 23) for i in range(40)]).shuffle_buffer(20, max_bytes=100))


@pytest.mark.parametrize("stop", [10, 23, 29, 30])
def test_more_epochs_after_a_position_in_the_drain_lose_and_repeat_nothing(stop):
    before, position = head(Pipeline(range(30)).shuffle_buffer(16), stop)
    after = read(Pipeline(range(30), epochs=2).shuffle_buffer(16), position)
    assert sorted(before + after) == sorted(2 * [*range(30)])


def test_a_position_is_small_and_resuming_reads_only_a_window():
    calls = []
    pipe = Pipeline(range(30_000)).map(lambda x: calls.append(x) or x).shuffle_buffer(1000)
    _, position = head(pipe, 20_000)
    calls.clear()
    head(pipe, 1, position)
    assert len(position) < 1500
    assert min(calls) > 16_000


def test_input_that_changed_under_a_position_is_refused(monkeypatch):
    monkeypatch.setenv("DROPPED", "")
    pipe = Pipeline(range(100)).filter(lambda x: str(x) not in os.environ["DROPPED"].split())
    pipe = pipe.shuffle_buffer(20)
    _, position = head(pipe, 10)
    monkeypatch.setenv("DROPPED", "22")
    with pytest.raises(CheckpointError, match="not what it was before the resume"):
        read(pipe, position)
    with (
        pytest.warns(PipelineWarning, match="lost or repeated"),
        pipe.open(position=position, accept_changes=True) as run,
    ):
        assert 22 not in list(run)
    monkeypatch.setenv("DROPPED", " ".join(map(str, range(15, 100))))
    with pytest.raises(CheckpointError, match="input now ends"):
        read(pipe, position)
