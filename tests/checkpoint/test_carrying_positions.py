"""An accepted change loses and repeats no record, or else it is refused."""

import collections
import itertools
import random

import numpy as np
import pytest

from pipeline import CheckpointError, Pipeline, sources

RECORDS = 300


def begin(pipe, count, **options):
    with pipe.open(**options) as run:
        return list(itertools.islice(run, count)), run.position()


def document(n, longer=0):
    """Each token says which record it is of, and where in that."""
    return {"tokens": 1 + 100 * n + np.arange(1 + n * 7 % 11 + longer)}


def thrice(n):
    return [3 * n, 3 * n + 1, 3 * n + 2]


def numbers(**options):
    return Pipeline(range(RECORDS), **options)


def tokens_of(batch):
    real = batch["tokens"][batch["valid"]] if "valid" in batch else batch["tokens"]
    return real[real > 0].tolist()


ALL_TOKENS = [token for n in range(RECORDS) for token in document(n)["tokens"].tolist()]
RESIZED = {
    "shuffle": (lambda size: numbers(shuffle=True).batch(size), list, range(RECORDS)),
    "epochs": (lambda size: numbers(shuffle=True, epochs=2).batch(size), list, [*range(RECORDS)] * 2),
    "shuffle_buffer": (lambda size: numbers().shuffle_buffer(40).batch(size), list, range(RECORDS)),
    "flat_map": (lambda size: numbers().flat_map(thrice).batch(size), list, range(3 * RECORDS)),
    "unbatch": (lambda size: numbers().batch(size).map(np.abs).unbatch(), lambda n: [n], range(RECORDS)),
    "pack": (
        lambda size: numbers().shuffle_buffer(9).map(document).pack(16).batch(size),
        tokens_of,
        ALL_TOKENS,
    ),
    "contiguous": (
        lambda size: numbers().map(document).pack(5, contiguous=True).shuffle_buffer(9).batch(size),
        tokens_of,
        ALL_TOKENS,
    ),
    "bucket": (lambda size: numbers().map(document).bucket([4, 8, 12], size), tokens_of, ALL_TOKENS),
    "lanes": (lambda size: numbers(lanes=2, shuffle=True).batch(size), list, range(RECORDS)),
    "lanes and pack": (
        lambda size: numbers(lanes=2).shuffle_buffer(20).map(document).pack(16).batch(size),
        tokens_of,
        ALL_TOKENS,
    ),
    "in a concat": (
        lambda size: Pipeline(sources.concat([numbers().batch(size), Pipeline([-1]).batch(size)])),
        list,
        range(-1, RECORDS),
    ),
}


@pytest.mark.parametrize("name", RESIZED)
def test_batch_sizes_may_change_at_any_position(name):
    build, contents, expected = RESIZED[name]
    draws = random.Random(name)
    for _ in range(3):
        seen, position = [], None
        for count in [*(draws.randint(0, 7) for _ in range(4)), None]:
            size = draws.choice([2, 4, 6, 16])
            batches, position = begin(build(size), count, position=position, accept_changes=True)
            seen += [value for batch in batches for value in contents(batch)]
            if name == "bucket":
                assert all(len(batch["tokens"]) == size for batch in batches)
        assert collections.Counter(seen) == collections.Counter(expected)


def test_a_change_of_size_needs_the_flag_and_is_listed_with_its_values(tmp_path):
    begin(numbers().batch(4), 3, run_dir=tmp_path)
    with pytest.raises(CheckpointError, match=r"batch\.size was 4 and is now 8.*accept_changes=True"):
        numbers().batch(8).run_sync(run_dir=tmp_path)
    summary = numbers().batch(8).run_sync(run_dir=tmp_path, accept_changes=True)
    change = {"step": 3, "change": "batch.size was 4 and is now 8"}
    assert summary.changes == (change | {"stage": "batch", "option": "size", "was": 4, "now": 8},)


@pytest.mark.parametrize(
    "build",
    [
        lambda size: numbers().batch(size).cache(),
        lambda size: numbers(lanes=2).batch(size).cache(),
        lambda size: Pipeline(sources.zip([numbers().batch(size), numbers().batch(4)], strict=False)),
    ],
)
def test_a_size_that_a_later_stage_counts_on_is_refused(build):
    _, position = begin(build(4), 5)
    with pytest.raises(CheckpointError):
        begin(build(2), 1, position=position, accept_changes=True)
