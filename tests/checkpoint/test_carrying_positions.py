"""An accepted change loses and repeats no record, or else it is refused."""

import collections
import dataclasses
import itertools
import json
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
        lambda size: numbers().batch(size).shuffle_buffer(10),
        lambda size: Pipeline(sources.zip([numbers().batch(size), numbers().batch(4)], strict=False)),
    ],
)
def test_a_size_that_a_later_stage_counts_on_is_refused(build):
    _, position = begin(build(4), 5)
    with pytest.raises(CheckpointError):
        begin(build(2), 1, position=position, accept_changes=True)


def leaving_out(n, unwanted):
    return n not in unwanted


def filtered(unwanted, **options):
    return numbers(**options).filter(leaving_out, args={"unwanted": list(unwanted)})


REPLAYING = {
    "shuffle_buffer": (lambda pipe: pipe.shuffle_buffer(20), lambda n: [n], lambda n: [n]),
    "two buffers": (lambda pipe: pipe.shuffle_buffer(5).shuffle_buffer(5), lambda n: [n], lambda n: [n]),
    "pack": (lambda pipe: pipe.map(document).pack(7, contiguous=True), tokens_of, document),
    "bucket": (lambda pipe: pipe.map(document).bucket([4, 8, 12], 3), tokens_of, document),
    "flat_map": (lambda pipe: pipe.flat_map(thrice), lambda n: [n], thrice),
    "flat_map apart": (lambda pipe: pipe.prefetch().flat_map(thrice, workers=2), lambda n: [n], thrice),
    "unbatch": (lambda pipe: pipe.batch(8).unbatch(), lambda n: [n], lambda n: [n]),
    "unordered": (lambda pipe: pipe.map(abs, workers=3, ordered=False), lambda n: [n], lambda n: [n]),
    "cache": (lambda pipe: dataclasses.replace(pipe, shuffle=True).cache(), lambda n: [n], lambda n: [n]),
}


@pytest.mark.parametrize("name", REPLAYING)
def test_an_edited_filter_is_right_or_refused(name):
    """Each edit leaves out as many records as before, so counting them would not show it."""
    then, contents, parts = REPLAYING[name]

    def parts_of(records):
        found = map(parts, records)
        return {part for each in found for part in (each["tokens"].tolist() if "tokens" in each else each)}

    draws = random.Random(name)
    outcomes = set()
    for _ in range(14):
        count = draws.randint(1, 12)
        before, after = draws.sample(range(30), 4), draws.sample(range(30), 4)
        if name != "cache" and draws.random() < 0.2:
            after = [*before, RECORDS - 1]
        elif name == "cache":
            before, after = range(0, RECORDS, 2), range(draws.randrange(2), RECORDS + 1, 2)
        first, position = begin(then(filtered(before)), count)
        try:
            rest, _ = begin(then(filtered(after)), None, position=position, accept_changes=True)
        except CheckpointError as error:
            assert "cannot go on with these changes" in str(error)
            outcomes.add("refused")
            continue
        outcomes.add("went on")
        seen = [value for item in first + rest for value in contents(item)]
        assert len(seen) == len(set(seen))
        assert set(seen) >= parts_of(set(range(RECORDS)) - {*before, *after})
    assert outcomes == {"refused", "went on"} or name == "unordered"


@pytest.mark.parametrize("options", [{"contiguous": True}, {}, {"too_long": "split"}])
def test_pack_refuses_a_tokenizer_that_gives_a_held_record_another_length(options, tmp_path):
    def build(longer, shift=0):
        pipe = numbers().map(document, args={"longer": longer})
        pipe = pipe.map(lambda item, by: {"tokens": item["tokens"] + by}, args={"by": shift})
        return pipe.pack(13, **options)

    first, _ = begin(build(0), 2, run_dir=tmp_path)
    saved = {path: path.read_bytes() for path in (tmp_path / "checkpoints").rglob("*.msgpack")}
    with pytest.raises(CheckpointError, match=r"it holds source row \d+, which was \d+ long and is now"):
        build(1).run_sync(run_dir=tmp_path, accept_changes=True)
    assert {path: path.read_bytes() for path in (tmp_path / "checkpoints").rglob("*.msgpack")} == saved
    rest, _ = begin(build(0, shift=50), None, run_dir=tmp_path, accept_changes=True)
    tokens = [*itertools.chain(*map(tokens_of, first)), *(n - 50 for row in rest for n in tokens_of(row))]
    assert sorted(tokens) == ALL_TOKENS


def test_bucket_takes_an_edited_tokenizer_and_a_disk_cache_is_rebuilt_for_it(tmp_path):
    def build(longer):
        pipe = numbers(shuffle=True).map(document, args={"longer": longer}).cache(tmp_path)
        return pipe.bucket([4, 8, 16], 4)

    first, position = begin(build(0), 9)
    rest, _ = begin(build(5), None, position=position, accept_changes=True)
    assert all(batch["tokens"].shape[0] == 4 and batch["tokens_length"].min() > 5 for batch in rest)
    starts = [token for batch in first + rest for token in batch["tokens"][batch["valid"], 0].tolist()]
    assert sorted(starts) == [1 + 100 * n for n in range(RECORDS)]


def test_a_flat_map_that_is_edited_within_a_record_says_so(caplog):
    def build(step):
        return numbers().flat_map(lambda n, step: range(0, 9, step), args={"step": step}, name="cut")

    _, position = begin(build(1), 11)
    assert begin(build(2), 4, position=position, accept_changes=True)[0] == [4, 6, 8, 0]
    assert '"cut" had put out part of source row 1 before the change' in caplog.text


def test_a_run_that_a_stage_refuses_keeps_its_checkpoint_and_lists_no_change(tmp_path):
    def build(unwanted):
        return filtered(unwanted).flat_map(thrice)

    first, _ = begin(build([]), 4, run_dir=tmp_path)
    with pytest.raises(CheckpointError, match="the record that it had begun no longer reaches it"):
        build(range(1, 200)).run_sync(run_dir=tmp_path, accept_changes=True)
    assert json.loads((tmp_path / "summary.json").read_text())["changes"] == []
    assert first + begin(build([]), None, run_dir=tmp_path)[0] == [*range(3 * RECORDS)]
