import pytest

from pipeline import DefinitionError, Pipeline, load, sources
from pipeline.testing import check_resume

EXPECTED = [0, 2, 3, 4, 8, 10, 13, 14, 16, 17]


@pytest.fixture(params=["range", "csv", "streamed csv", "concat", "children", "cache"])
def make(request, tmp_path):
    for part in range(2):
        (tmp_path / f"{part}.csv").write_text("id\n" + "".join(f"{500 * part + i}\n" for i in range(500)))

    def make(**options):
        match request.param:
            case "range":
                return Pipeline(range(1000), **options)
            case "concat":
                return Pipeline(sources.concat([range(400), range(400, 1000)]), **options)
            case "children":
                return Pipeline(range(100), **options).flat_map(lambda x: range(10 * x, 10 * x + 10))
        limit = {"shuffle_bytes": 100} if request.param == "streamed csv" else {}
        pipe = Pipeline(sources.csv(tmp_path, **limit), **options).map(lambda row: row["id"])
        return pipe.cache() if request.param == "cache" else pipe

    return make


def test_splits_are_disjoint_complete_and_the_same_in_any_order(make, items):
    train, test = items(make().split(0, 0.8)), items(make().split(0.8, 1))
    assert sorted(train + test) == list(range(1000)) and 750 < len(train) < 850
    assert sorted(items(make(shuffle=True, seed=3, epochs=2).split(0.8, 1))) == sorted(2 * test)
    shards = [items(make(shuffle=True, shard=(i, 3)).shuffle_buffer(9).split(0.8, 1)) for i in range(3)]
    assert sorted(x for shard in shards for x in shard) == sorted(test)


def test_a_split_resumes_is_counted_and_never_changes():
    pipe = Pipeline(range(20)).split(0, 0.5)
    assert check_resume(pipe) == EXPECTED
    assert pipe.run_sync().stages["split"].filtered == 20 - len(EXPECTED)


def test_yaml_takes_a_list(tmp_path, items):
    (tmp_path / "rows.txt").write_text("".join(f"{i}\n" for i in range(20)))
    (tmp_path / "p.yaml").write_text("source: {text: rows.txt}\nstages: [{split: [0, 0.5]}]")
    assert [int(row["text"]) for row in items(load(tmp_path / "p.yaml"))] == EXPECTED


def shuffling(rng):
    yield from rng.permutation(9)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Pipeline([1]).split(0.8), "needs a start and a stop"),
        (lambda: Pipeline([1]).split(0, 80), "0 <= start < stop <= 1"),
        (lambda: Pipeline([1]).batch(2).split(0, 0.5), "put split first"),
        (lambda: Pipeline([[1]]).pack(2).split(0, 0.5), "put split before it"),
        (lambda: Pipeline([1]).batch(2).map(sorted).unbatch().split(0, 0.5), "may move or drop rows"),
        (lambda: Pipeline([1]).split(0, 0.8).map(abs).split(0.9, 1), r"with split\(0.72, 0.8\)"),
        (lambda: Pipeline([1]).split(0, 0.8).cache().split(0, 0.5), r"with split\(0, 0.4\)"),
        (lambda: Pipeline(shuffling).split(0, 0.5), "chooses its own order"),
    ],
)
def test_a_split_that_could_leak_is_refused(declare, message):
    with pytest.raises(DefinitionError, match=message):
        declare().run_sync()
