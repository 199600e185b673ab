"""How errors name the epochs of an endless pipeline that is read again in each outer epoch."""

import pytest

from pipeline import Pipeline, StageError, sources


def test_an_error_names_the_epoch_within_the_reading():
    seen = []

    def fails_late(n):
        seen.append(n)
        return 1 / (len(seen) != 15)

    inner = Pipeline(range(3), epochs=None).take(5)
    with pytest.raises(StageError, match=r"row 1 \(epoch 1 of reading 2\)"):
        Pipeline(sources.mix([inner], until="all"), epochs=3).map(fails_late).run_sync()
