import dataclasses
import itertools

import numpy as np
import pytest

from pipeline import Pipeline
from pipeline.testing import check_resume


@dataclasses.dataclass(slots=True)
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


WRAPPERS = [lambda value: {"value": value}, Record, Plain]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_items_are_compared_by_their_contents(wrap):
    assert len(check_resume(Pipeline(range(3)).map(lambda n: wrap(np.full(2, n))))) == 3


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_difference_in_the_middle_of_a_long_array_is_found(wrap):
    calls = itertools.count()

    def impure(item):
        array = np.zeros(2000)
        array[1000] = next(calls)
        return wrap(array)

    with pytest.raises(AssertionError, match="resuming after 0 items, item 0 is"):
        check_resume(Pipeline(range(3)).map(impure))
