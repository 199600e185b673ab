"""Workers draw independently of one another and of earlier runs, wherever their generator is kept."""

import functools
import random
import sys

import numpy as np
import pytest

from pipeline import Pipeline

HELPER = """
import numpy as np

class Holder:
    generators = {"a": [np.random.default_rng(0)]}
"""
MODULE = """
import random
import numpy as np
import seeded_helper

random.seed(0)
np.random.seed(0)
modern, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
legacy.normal()

def draw(item):
    deep = seeded_helper.Holder.generators["a"][0]
    kinds = [random, np.random, modern, modern.spawn(1)[0], plain, deep]
    return [*(each.random() for each in kinds), legacy.normal()]
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    def write(**sources):
        for name, text in sources.items():
            (tmp_path / f"{name}.py").write_text(text)
        names.extend(sources)

    names = []
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in names:
        sys.modules.pop(name, None)


def draws(function, runner, cluster=None, runs=2):
    found = []
    for _ in range(runs):
        with Pipeline(range(20)).map(function, workers=2, runner=runner).open(cluster=cluster) as run:
            found += run
    return np.array(found)


def with_copies(function):
    """`function`, and generators that are pickled with it."""
    enclosed, bound, argument = np.random.default_rng(0), np.random.rand, random.Random(0)

    def draw(item, given):
        return [*function(item), enclosed.random(), bound(), given.random()]

    return functools.partial(draw, given=argument)


@pytest.mark.parametrize("runner", ["process", "dask"])
def test_no_draw_is_repeated(runner, modules):
    modules(seeded_helper=HELPER, seeded=MODULE)
    import seeded

    found = draws(with_copies(seeded.draw), runner, "local" if runner == "dask" else None)
    assert len(np.unique(found)) == found.size == 400


def test_torch_draws_are_not_repeated(modules):
    pytest.importorskip("torch")
    source = """if True:
        import torch
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(0)
        def draw(item):
            return [torch.rand((), generator=each, dtype=torch.float64).item() for each in (None, own)]
    """
    modules(seeded=source)
    import seeded

    assert len(np.unique(draws(seeded.draw, "process"))) == 80


def test_a_module_that_a_call_imports_is_seeded_anew_before_the_next_chunk(modules):
    modules(seeded_helper=HELPER, seeded=MODULE)
    pipe = Pipeline(range(1), epochs=200).map(lambda x: __import__("seeded").draw(x), runner="process")
    last = []
    for _ in range(2):
        with pipe.open() as run:
            last += list(run)[-1]
    assert len(set(last)) == 14


def test_a_generator_in_an_item_keeps_its_seed():
    items = [np.random.default_rng(seed) for seed in range(3)]
    with Pipeline(items).map(lambda item: item.random(), runner="process").open() as run:
        assert list(run) == [np.random.default_rng(seed).random() for seed in range(3)]


def test_a_worker_in_the_main_program_leaves_its_generators_alone(modules):
    distributed = pytest.importorskip("distributed")
    modules(seeded_helper=HELPER)
    from seeded_helper import Holder

    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    np.random.seed(0)
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        found = draws(with_copies(lambda item: [len(Holder.generators)]), "dask", cluster)
    assert len(np.unique(found[:, 1:])) == 120
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert Holder.generators["a"][0].random() == np.random.default_rng(0).random()
