import collections
import dataclasses
import itertools

import numpy as np
import pytest

from pipeline import DataError, DefinitionError, Pipeline, StageError, sources
from pipeline.testing import check_resume


def hundred():
    yield from range(100)


async def hundred_async():
    for x in range(100):
        yield x


class DataSet:
    def __len__(self):
        return 100

    def __getitem__(self, i):
        return i


SOURCES = [range(100), list(range(100)), tuple(range(100)), np.arange(100), DataSet(), hundred, hundred_async]


@pytest.mark.parametrize("source", SOURCES)
def test_shuffle_is_a_new_permutation_each_epoch_and_seed(source, items):
    first, again, other = (items(Pipeline(source, shuffle=True, epochs=2, seed=seed)) for seed in (0, 0, 1))
    assert first == again
    assert sorted(first[:100]) == sorted(first[100:]) == list(range(100))
    assert len({tuple(order) for order in (range(100), first[:100], first[100:], other[:100])}) == 4


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_are_disjoint_complete_and_even(source, shuffle, items):
    shards = [items(Pipeline(source, shuffle=shuffle, shard=(i, 3))) for i in range(3)]
    assert sorted(itertools.chain(*shards)) == list(range(100))
    assert [len(shard) for shard in shards] == [34, 33, 33]


def test_a_huge_sequence_is_shuffled_without_being_listed(items):
    order = np.concatenate(items(Pipeline(range(1_200_001), shuffle=True).batch(50_000)))
    assert np.array_equal(np.sort(order), np.arange(1_200_001))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.01
    assert max(items(Pipeline(range(10**15), shuffle=True).take(10))) > 10**14


def test_the_shuffled_order_is_fixed_for_all_releases(items):
    assert items(Pipeline(range(8), shuffle=True)) == [1, 4, 2, 5, 6, 0, 7, 3]
    assert items(Pipeline(range(10**9), shuffle=True).take(3)) == [987403726, 249073627, 510170436]


def test_changing_a_batch_in_place_leaves_the_source_alone(items):
    data = np.zeros(10)
    assert {
        x for batch in items(Pipeline(data, epochs=2).batch(5).map(lambda b: b.__iadd__(1))) for x in batch
    } == {1}


def test_a_function_that_returns_a_sequence_is_called_once(items):
    calls = []

    def load(count):
        calls.append(count)
        return {"x": np.arange(count), "name": list("abc")}

    rows = items(Pipeline(sources.python(load, args={"count": 3}), epochs=2))
    assert (rows[:2], len(rows), calls) == ([{"x": 0, "name": "a"}, {"x": 1, "name": "b"}], 6, [3])


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_iterator_with_state_is_not_replayed(shuffle, items):
    made = []

    class Counter:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            if self.at == 25_000:
                raise StopIteration
            self.at += 1
            made.append(self.at)
            return self.at

        def get_state(self):
            return {"at": self.at}

        def set_state(self, state):
            self.at = state["at"]

    pipe = Pipeline(Counter, shuffle=shuffle).batch(100)
    check_resume(pipe, at=[0, 101, 249])
    with pipe.open() as run:
        list(itertools.islice(run, 240))
        position = run.position()
    made.clear()
    assert len(items(pipe, position=position)) == 10
    assert len(made) <= 1024 + (5000 if shuffle else 1000)


def test_a_data_sets_bad_records_can_be_set_aside():
    class Holes(DataSet):
        def __getitem__(self, i):
            return i + 0 // (i % 50)

    summary = Pipeline(sources.python(Holes, max_errors=2), shuffle=True, epochs=2).run_sync()
    assert (summary.items, summary.rejected) == (196, 2)


def test_an_iterator_that_is_used_up_is_an_error_not_an_empty_epoch(items):
    with pytest.raises(StageError, match="can be read only once"):
        items(Pipeline(hundred(), epochs=2))


def test_an_empty_source_ends_unless_it_is_endless(items):
    assert items(Pipeline([], epochs=3).batch(2)) == []
    with pytest.raises(DataError, match="has no items"):
        items(Pipeline([], epochs=None))


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("data.csv", "sources.csv"),
        ({1, 2}, "sorted"),
        (5, "needs a sequence"),
        (lambda: 5, "must return a sequence"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        (sources.csv, "needs its arguments"),
    ],
)
def test_what_is_no_source_is_explained(source, hint, items):
    with pytest.raises(DefinitionError, match=rf"test_python_source\.py:\d+: .*{hint}"):
        items(Pipeline(source))


def test_changing_an_item_in_place_leaves_a_list_alone(items):
    def halve(row):
        row["x"] /= 2
        return row["x"].item()

    assert items(Pipeline([{"x": np.ones(1)}], epochs=2).map(halve)) == [0.5, 0.5]


@dataclasses.dataclass(frozen=True)
class Held:
    x: np.ndarray


@pytest.mark.parametrize("wrap", [Held, collections.UserDict, collections.OrderedDict])
def test_a_buffer_may_be_reused_inside_any_container(wrap, items):
    def rows():
        buffer = np.zeros(1, int)
        for buffer[0] in range(6):
            yield wrap(x=buffer)

    (batch,) = items(Pipeline(rows).batch(6))
    assert (batch.x if wrap is Held else batch["x"]).ravel().tolist() == list(range(6))


class Restarting:
    """The usual hand-written iterator."""

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 40:
            raise StopIteration
        self.at += 1
        return self.at


@pytest.mark.parametrize("eager", [False, True])
def test_an_iterator_that_starts_again_in_iter_is_started_once(eager, items):
    pipe = Pipeline(Restarting, epochs=2)
    with pipe.open(eager=eager) as run:
        first = list(itertools.islice(run, 25))
        position = run.position()
    assert first + items(pipe, position=position, eager=eager) == 2 * list(range(1, 41))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_function_whose_iterator_is_used_up_is_an_error(shuffle, items):
    shared = iter(range(5))
    with pytest.raises(StageError, match="no items when it was read again"):
        items(Pipeline(lambda: shared, epochs=2, shuffle=shuffle))


def test_iterating_a_pipeline_says_to_open_it():
    with pytest.raises(TypeError, match=r"`with pipe\.open\(\) as run"):
        iter(Pipeline(range(3)))
    with pytest.raises(TypeError, match=r"`async with pipe\.open\(\) as run"):
        aiter(Pipeline(range(3)))


def test_a_tuple_of_arrays_gives_pairs(items):
    x, y = np.arange(30).reshape(10, 3), np.arange(10)
    batches = items(Pipeline((x, y), shuffle=True).batch(4))
    assert [(type(batch), batch[0].shape) for batch in batches] == [(tuple, (n, 3)) for n in (4, 4, 2)]
    assert all((x[labels] == rows).all() for rows, labels in batches)
    assert [(row.tolist(), label) for row, label in items(Pipeline((x, y)))][1] == ([3, 4, 5], 1)
    assert len(items(Pipeline([x, y]))) == 2
    assert items(Pipeline(({"a": y}, list("abcdefghij"), y)))[1] == ({"a": 1}, "b", 1)
    with pytest.raises(DefinitionError, match="differ in length"):
        items(Pipeline((x, y[1:])))
