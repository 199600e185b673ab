"""Other libraries' data sets and tables as sources: stand-ins always, the real ones where installed."""

import collections
import itertools

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from pipeline import DefinitionError, Pipeline, sources
from pipeline.testing import check_resume


class Tensor:
    __module__ = "torch"
    requires_grad = False

    def __init__(self, values):
        self.values = values

    def clone(self):
        return Tensor(self.values.copy())

    def __array__(self, dtype=None, copy=None):
        return self.values


class Made:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        return self.make(i)


class MapDataset(Made):
    __module__ = "grain._src"


class FilterMapDataset(MapDataset):
    pass


def assert_resumes(pipe, items, counts):
    whole = items(pipe)
    for count in counts:
        with pipe.open() as run:
            head, position = list(itertools.islice(run, count)), run.position()
        assert head + items(pipe, position=position) == whole


def test_a_tensor_that_is_filled_again_keeps_each_value(items):
    tensor = Tensor(np.zeros(2))

    def fill(i):
        tensor.values[:] = i
        return collections.OrderedDict(x=tensor), i

    [(fields, labels)] = items(Pipeline(Made(3, fill)).batch(3))
    assert (fields["x"].tolist(), labels.tolist()) == ([[0, 0], [1, 1], [2, 2]], [0, 1, 2])


def test_holes_are_neither_items_nor_length(items):
    thirds = FilterMapDataset(30, lambda i: None if i % 3 else i)
    assert items(Pipeline(sources.zip([Pipeline(thirds), Pipeline(range(10))]))) == [
        (3 * i, i) for i in range(10)
    ]
    assert_resumes(Pipeline(thirds, shuffle=True, epochs=2), items, range(21))


def test_pillow_images_become_rgb(items):
    red = Image.new("RGB", (2, 1), (255, 0, 0)).convert("P")
    [batch] = items(Pipeline(Made(2, lambda i: {"image": red})).decode_image("image").batch(2))
    assert batch["image"].tolist() == [[[[255, 0, 0]] * 2]] * 2


def test_an_arrow_table_gives_rows_not_columns(items):
    table = pa.table({"a": [1, None], "b": ["x", "y"]})
    assert items(Pipeline(table)) == table.to_pylist()
    assert items(Pipeline(table["a"])) == [1, None]
    with pytest.raises(DefinitionError, match='several columns named "a"'):
        items(Pipeline(table.rename_columns(["a", "a"])))


def test_pandas_goes_by_position_and_keeps_whole_numbers(items):
    pandas = pytest.importorskip("pandas")
    assert items(Pipeline(pandas.Series([10, 20, 30], index=[2, 0, 1]))) == [10, 20, 30]
    table = pandas.DataFrame({"id": pandas.array([2**60 + 1, None], "Int64"), "text": ["x", None]})
    assert items(Pipeline(table)) == [{"id": 2**60 + 1, "text": "x"}, {"id": None, "text": None}]


def test_polars_gives_rows(items):
    table = pytest.importorskip("polars").DataFrame({"a": [1, None], "b": ["x", "y"]})
    assert items(Pipeline(table)) == table.to_dicts()


def test_pytorch_data_sets(items):
    torch = pytest.importorskip("torch")
    weights = torch.arange(6.0).reshape(3, 2).requires_grad_()
    pipe = Pipeline(torch.utils.data.TensorDataset(weights, torch.arange(3)), epochs=2)
    for x, y in items(pipe.map(lambda pair: (pair[0].mul_(2), pair[1])).batch(3)):
        assert (x.dtype, x.tolist(), y.tolist()) == (np.float32, [[0, 2], [4, 6], [8, 10]], [0, 1, 2])

    class Stream(torch.utils.data.IterableDataset):
        def __len__(self):
            return 5

        def __iter__(self):
            buffer = torch.zeros(())
            return (buffer.fill_(i) for i in range(5))

    assert items(Pipeline(Stream()).batch(5))[0].tolist() == [0, 1, 2, 3, 4]
    assert_resumes(Pipeline(Stream(), epochs=2).map(float), items, [2, 5, 7])


@pytest.mark.parametrize(
    "library", ["pyarrow", "polars", "torch", pytest.param("jax.numpy", marks=pytest.mark.device)]
)
def test_a_disk_cache_sees_one_changed_value(items, tmp_path, library):
    module = pytest.importorskip(library)
    make = getattr(module, {"polars": "Series", "torch": "tensor"}.get(library, "array"))
    for value in (1, 2, 2):
        values = make([0] * 50 + [value] + [0] * 50)
        assert items(Pipeline(values).map(int).cache(tmp_path))[50] == value
    assert len(list(tmp_path.iterdir())) == 2


def test_grain_data_sets(items):
    grain = pytest.importorskip("grain")
    kept = grain.MapDataset.range(3000).shuffle(1).filter(lambda n: n % 3).map(lambda n: n + 1)
    assert items(Pipeline(kept)) == items(Pipeline(kept.to_iter_dataset())) == list(kept)
    assert len(items(Pipeline(sources.zip([Pipeline(kept), Pipeline(range(2000))])))) == 2000
    assert items(Pipeline(grain.MapDataset.range(2).repeat()).take(3)) == [0, 1, 0]
    for source in (kept, kept.to_iter_dataset()):
        assert_resumes(Pipeline(source, epochs=2), items, [1, 1500, 2001])


class Rolling:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(range(3), self.epoch).tolist())


class Indexed(Rolling):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return list(self)[i]


@pytest.mark.parametrize("kind", [Rolling, Indexed])
def test_a_data_set_is_told_its_epoch(kind, items):
    data = kind()
    assert check_resume(Pipeline(data, epochs=3)) == [0, 1, 2, 2, 0, 1, 1, 2, 0]
    data.set_epoch(1)
    assert items(Pipeline(data)) == [2, 0, 1]
    assert items(Pipeline(sources.concat([data]), epochs=2)) == [0, 1, 2, 2, 0, 1]
