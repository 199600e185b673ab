"""Mistakes that would otherwise give a wrong result without a word."""

import re

import numpy as np
import pytest

from pipeline import DefinitionError, Pipeline, StageError, sources


@pytest.mark.parametrize("where", [lambda row: True, "x > 3", None, {"x": 1}])
@pytest.mark.parametrize(
    "declare",
    [
        lambda where: sources.parquet("in.parquet", where=where),
        lambda where: Pipeline([1], where=where),
        lambda where: Pipeline([1]).map(str, where=where),
        lambda where: Pipeline([1]).trace(where=where),
    ],
)
def test_where_is_no_option(declare, where):
    with pytest.raises(DefinitionError, match=r'test_mistakes.py:\d+: .* no option "where".*filter'):
        declare(where)


def test_a_class_is_no_filter(items):
    class Keep:
        def __init__(self, least=1):
            self.least = least

    with pytest.raises(DefinitionError, match="Keep is a class"):
        Pipeline([1]).filter(Keep)
    assert items(Pipeline([0, 1]).filter(bool)) == [1]


@pytest.mark.parametrize(
    ("size", "function"),
    [
        (2, lambda batch: [x > 0 for x in batch]),
        (2, lambda batch: batch > 0),
        (1, lambda batch: batch > 0),
        (None, lambda x: (x > 0, x < 3)),
        (None, lambda x: np.array([x, x]) > 0),
        (None, lambda x: (x > i for i in range(3))),
        (None, lambda x: x.bit_length),
    ],
)
def test_a_filter_must_give_one_truth_value(size, function, items):
    pipe = Pipeline([0, 1, 2, 3])
    with pytest.raises(StageError, match="one truth value"):
        items((pipe.batch(size) if size else pipe).filter(function))


@pytest.mark.parametrize(
    "function", [str.strip, str.split, re.compile("a").match, lambda text: np.bool_("a" in text)]
)
def test_what_python_takes_for_true_or_false_still_filters(function, items):
    assert items(Pipeline(["a b", " "]).filter(function)) == ["a b"]
