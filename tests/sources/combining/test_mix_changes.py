"""A mixture that changes on a resume loses and repeats no record."""

import collections
import dataclasses
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest

from pipeline import CheckpointError, Pipeline, sources

NAMES = ["web", "code", "books", "wiki"]
SPAN = 100_000
SEEDS = range(int(os.environ.get("PIPECTL_MIX_SEEDS", "8")))


def numbers(name, count=SPAN, **options):
    first = NAMES.index(name) * SPAN
    return Pipeline(range(first, first + count), name=name, **options)


def mixed(weights, count=SPAN, **options):
    return Pipeline(sources.mix([numbers(name, count) for name in weights], weights=weights, **options))


def read(pipe, position=None, count=None):
    with pipe.open(position=position, accept_changes=True) as run:
        return list(itertools.islice(run, count)), run.position()


def rows_by_source(items):
    rows = collections.defaultdict(list)
    for item in items:
        rows[NAMES[item // SPAN]].append(item % SPAN)
    return rows


def assert_prefixes(items):
    for name, rows in rows_by_source(items).items():
        assert sorted(rows) == list(range(len(rows))), name


def document(number):
    """Its tokens say which record and which place in it they are."""
    return {"tokens": 16 * (number + 1) + np.arange(1 + number * 7 % (3 + number // SPAN * 4))}


def is_kept(item):
    return item["tokens"][0] // 16 % 7 != 3


class Job:
    """A random pipeline, whose sources, weights and batch size `change` at random."""

    def __init__(self, seed, lanes):
        draw = self.draw = random.Random(seed)
        self.lanes = lanes
        self.sizes = {name: draw.choice([9, 40, 150, 300]) for name in NAMES[:3]} | {"wiki": 1200}
        self.buffered = draw.sample(NAMES, 1)
        self.nested = draw.random() < 0.3
        self.stages = draw.sample(["filter", "shuffle", "pack", "shuffle", "prefetch"], draw.randint(2, 5))
        self.stages.insert(0, "unordered" if draw.random() < 0.25 else "prefetch")
        if "filter" in self.stages:
            self.stages.remove("filter")
            self.stages.insert(0, "filter")
        self.contiguous = draw.random() < 0.5
        self.change()

    def change(self):
        draw = self.draw
        # The mix would end if only pipelines of weight 0 were left, so the longest always stays.
        self.names = ["wiki", *draw.sample(NAMES[:3], draw.randint(1, 3))]
        draw.shuffle(self.names)
        self.schedule = {at: self.weights() for at in [0, *draw.sample(range(1, 300), draw.randint(0, 3))]}
        self.by = draw.choice([None, "tokens"])
        self.batch = draw.choice([1, 2, 3]) * (self.lanes or 1)

    def weights(self):
        return {name: 1 if name == "wiki" else self.draw.choice([0, 1, 2, 9]) for name in self.names}

    def source(self, name):
        pipe = numbers(name, self.sizes[name]).map(document)
        return pipe.shuffle_buffer(5) if name in self.buffered else pipe

    def pipeline(self, shard):
        source = sources.mix([*map(self.source, self.names)], schedule=self.schedule, by=self.by, until="all")
        if self.nested:
            source = sources.mix([Pipeline(source, name="inner").shuffle_buffer(4)], until="all")
        pipe = Pipeline(source, lanes=self.lanes, shard=shard, seed=3)
        for stage in self.stages:
            pipe = {
                "filter": lambda p: p.filter(is_kept),
                "unordered": lambda p: p.map(dict, workers=2, ordered=False),
                "shuffle": lambda p: p.shuffle_buffer(12),
                "pack": lambda p: p.pack(16, contiguous=self.contiguous, open_rows=3, window=30),
                "prefetch": lambda p: p.prefetch(8),
            }[stage](pipe)
        return (pipe if "pack" in self.stages else pipe.pack(16, open_rows=2, window=20)).batch(self.batch)

    def run(self, positions, count):
        """The tokens of `count` batches on a random number of shards, and their positions."""
        shards = self.draw.choice([1, 2, 4]) if self.lanes else 1
        runs = [read(self.pipeline((i, shards)), positions, count) for i in range(shards)]
        batches = [batch for found, _ in runs for batch in found]
        tokens = [token for batch in batches for token in batch["tokens"][batch["segment_ids"] > 0].tolist()]
        return tokens, [position for _, position in runs]

    def keep_all(self, weight):
        absent = [name for name in NAMES if name not in self.names]
        self.names += absent
        self.schedule = {at: each | dict.fromkeys(absent, weight) for at, each in self.schedule.items()}


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_give_every_record_of_each_consumed_prefix_once(seed, lanes):
    job = Job(seed, lanes)
    seen, positions = [], None
    for _ in range(5):
        count = job.draw.choice([0, 1, 2, 5, 12])
        try:
            tokens, positions = job.run(positions, count)
        except CheckpointError as error:
            assert "Keep it with a weight of 0" in str(error)
            job.keep_all(0)
            tokens, positions = job.run(positions, count)
        seen += tokens
        job.change()
    job.keep_all(0)
    job.schedule = {0: dict.fromkeys(job.names, 1)}
    tokens, positions = job.run(positions, None)
    seen += tokens

    records = [NAMES.index(name) * SPAN + row for name, size in job.sizes.items() for row in range(size)]
    kept = [each for each in map(document, records) if "filter" not in job.stages or is_kept(each)]
    assert sorted(seen) == sorted(token for each in kept for token in each["tokens"].tolist())
    with job.pipeline((0, 1)).open(position=positions) as run:
        drawn = run.stats().mixtures["mix/inner/mix" if job.nested else "mix"]
    assert {name: (each.items, each.epochs) for name, each in drawn.items()} == {
        name: (size, 1) for name, size in job.sizes.items()
    }
    assert sum(each.tokens for each in drawn.values()) == sum(len(document(n)["tokens"]) for n in records)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_across_epochs_read_on_in_each_pipeline(seed):
    draw = random.Random(seed)
    sizes = {name: draw.choice([1, 3, 8, 30]) for name in NAMES}
    nested = draw.random() < 0.3

    def pipe(weights, by):
        parts = [numbers(name, sizes[name]).map(document) for name in weights]
        inner = Pipeline(sources.mix(parts, weights=weights, by=by), epochs=25, name="inner")
        outer = Pipeline(sources.mix([inner.prefetch(3)])) if nested else inner
        return outer.map(lambda item: int(item["tokens"][0]) // 16 - 1, name="number").shuffle_buffer(6)

    seen, position = [], None
    for count in [*draw.choices([0, 1, 4, 15, 40], k=6), None]:
        weights = {name: draw.choice([1, 5]) for name in draw.sample(NAMES, draw.randint(1, 4))}
        by = draw.choice([None, "tokens"])
        try:
            read(pipe(weights, by), position, 0)
        except CheckpointError as error:
            assert "Keep it with a weight of 0" in str(error)
            weights = dict.fromkeys(NAMES, 0) | weights
        whole, _ = read(pipe(weights, by), position, count)
        first, position = read(pipe(weights, by), position, len(whole) // 2)
        rest, position = read(pipe(weights, by), position, count and count - len(first))
        assert first + rest == whole
        seen += whole
    with pipe(weights, by).open(position=position) as run:
        drawn = run.stats().mixtures["mix/inner/mix" if nested else "mix"]
    for name, rows in rows_by_source(seen).items():
        assert sorted(rows) == sorted(row % sizes[name] for row in range(drawn[name].items))
        assert drawn[name].epochs == pytest.approx(len(rows) / sizes[name], abs=1e-5)


def test_a_change_begins_right_after_the_last_record_that_was_read():
    first, position = read(mixed({"web": 1, "code": 0}).shuffle_buffer(20).prefetch(500), count=30)
    rest, _ = read(mixed({"web": 0, "code": 1}).shuffle_buffer(20).prefetch(500), position, 300)
    web = rows_by_source(first + rest)["web"]
    assert sorted(web) == list(range(len(web))) and 45 <= len(web) <= 50


@pytest.mark.parametrize("by", [None, "tokens"])
def test_a_run_resumes_exactly_while_a_buffer_spans_two_changes(by):
    def pipe(web, code):
        both = [numbers(name).map(document) for name in ("web", "code")]
        mixture = sources.mix(both, weights=[web, code], by=by)
        return Pipeline(mixture).map(lambda item: int(item["tokens"][0]), name="first").shuffle_buffer(30)

    _, position = read(pipe(9, 1), count=40)
    _, position = read(pipe(1, 9), position, 9)
    whole, _ = read(pipe(1, 1), position, 150)
    for count in (0, 1, 8, 60):
        first, later = read(pipe(1, 1), position, count)
        with pipe(1, 1).open(position=later) as run:
            assert first + list(itertools.islice(run, 150 - count)) == whole


def test_a_change_needs_accept_changes_and_is_listed():
    _, position = read(mixed({"web": 1, "code": 1}), count=10)
    changed = mixed({"web": 3, "books": 1})
    with pytest.raises(CheckpointError, match=r"no longer has 'code' and now has 'books'.*accept_changes"):
        changed.open(position=position).__enter__()
    with changed.open(position=position, accept_changes=True) as run:
        assert [each["step"] for each in run.stats().changes] == [10, 10]


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_pipeline_that_comes_back_goes_on_from_its_cursor(epochs):
    def pipe(*names):
        return dataclasses.replace(mixed(dict.fromkeys(names, 1)), epochs=epochs)

    seen, position = [], None
    for names in (["web", "code"], ["web"], ["books", "web"], ["code", "web", "books"]):
        found, position = read(pipe(*names), position, 25)
        assert set(rows_by_source(found)) == set(names)
        seen += found
    assert_prefixes(seen)


def test_a_pipeline_cannot_come_back_with_other_data():
    _, position = read(mixed({"web": 1, "code": 1}), count=10)
    _, position = read(mixed({"web": 1}), position, 10)
    other = Pipeline(sources.mix([numbers("web"), numbers("code", 50)]))
    with pytest.raises(CheckpointError, match=r"mix.code.*No position can be carried"):
        read(other, position)


def test_a_pipeline_with_records_in_a_buffer_is_removed_once_they_are_out(tmp_path):
    def go(weights, count):
        pipe = mixed(weights).shuffle_buffer(10)
        with pipe.open(run_dir=tmp_path, accept_changes=True) as run:
            return list(itertools.islice(run, count))

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}

    seen = go({"web": 1, "code": 1}, 30)
    before = files()
    with pytest.raises(CheckpointError, match=r'"code" cannot be removed from "mix" yet.*weight of 0'):
        go({"web": 1}, 1)
    assert files() == before
    seen += go({"web": 1, "code": 0}, 60) + go({"web": 1}, 30)
    code = set(rows_by_source(seen)["code"])
    assert code == set(range(len(code))) and len(code) > 10


def test_another_order_of_the_list_changes_nothing():
    def noise(number, rng):
        return number, int(rng.integers(1 << 30))

    def pipe(*names):
        parts = [numbers(name, 40).map(noise) for name in names]
        mixture = sources.mix(parts, weights={"web": 3, "code": 1}, until="all")
        return Pipeline(mixture, shuffle=True, seed=5, epochs=2).shuffle_buffer(6)

    whole, _ = read(pipe("web", "code"))
    first, position = read(pipe("web", "code"), count=33)
    assert first + read(pipe("code", "web"), position)[0] == whole


@pytest.mark.parametrize("now", [["code"], ["books", "web", "code"], ["web", "code", "books"]])
def test_pipelines_without_names_keep_their_places(now):
    def pipe(names):
        return Pipeline(sources.mix([numbers(name).source for name in names]))

    _, position = read(pipe(["web", "code"]), count=5)
    with pytest.raises(CheckpointError, match="without a name must keep its place"):
        read(pipe(now), position)


@pytest.mark.parametrize("nested", [False, True])
def test_an_added_pipeline_is_read_whole_or_refused_when_lanes_end_apart(nested):
    def pipe(*added, epochs=1):
        mixture = sources.mix([numbers("web", 60), *added], until="all")
        mixed = Pipeline(sources.concat([Pipeline(mixture)]) if nested else mixture, lanes=2, epochs=epochs)
        # Before a skip, the lanes take records in turn, so lane 0 gets the even numbers and ends early.
        return mixed.skip(0).filter(lambda n: n % 2 or n % SPAN < 20).shuffle_buffer(8).batch(2)

    def code_after(position, epochs=1):
        batches, _ = read(pipe(numbers("code", 10), epochs=epochs), position)
        return sorted(rows_by_source(np.concatenate(batches))["code"])

    for count in (1, 4):
        assert code_after(read(pipe(), count=count)[1]) == list(range(10))
    for count in (8, 12):
        _, position = read(pipe(), count=count)
        with pytest.raises(CheckpointError, match=r'"code" cannot get a weight .* ended in lane 0 of 2'):
            code_after(position)
        assert set(code_after(position, epochs=2)) == set(range(10))


def test_a_pipeline_cannot_be_added_to_a_mix_that_has_ended_unless_only_a_prefetch_saw_it():
    before, after = (mixed(weights, 20, until="all") for weights in ({"web": 1}, {"web": 1, "code": 1}))
    with pytest.raises(CheckpointError, match="the mix has ended, so"):
        read(after.shuffle_buffer(8), read(before.shuffle_buffer(8), count=15)[1])
    rest, _ = read(after.prefetch(50), read(before.prefetch(50), count=15)[1])
    assert rows_by_source(rest) == {"web": list(range(15, 20)), "code": list(range(20))}


def test_a_mix_that_had_ended_under_a_buffer_ends_there_again():
    def pipe(weights):
        return mixed(weights, 10, until="all").map(document).pack(16).shuffle_buffer(50)

    whole, _ = read(pipe({"web": 1, "code": 1}))
    first, position = read(pipe({"web": 1, "code": 1}), count=2)
    rest, _ = read(pipe({"web": 1, "code": 3, "books": 0}), position)
    assert [row["tokens"].tolist() for row in first + rest] == [row["tokens"].tolist() for row in whole]


@pytest.mark.parametrize("outer", [sources.concat, sources.merge, sources.mix])
def test_an_inner_mix_changes_under_an_outer_buffer_across_epochs(outer):
    def pipe(web, code):
        inner = mixed({"web": web, "code": code}, 6, until="all")
        return Pipeline(outer([inner]), epochs=4, shuffle=outer is sources.mix).shuffle_buffer(9)

    for count in range(0, 48, 5):
        first, position = read(pipe(9, 1), count=count)
        rest, position = read(pipe(1, 9), position)
        assert sorted(first + rest) == sorted([*range(6), *range(SPAN, SPAN + 6)] * 4)
        with pipe(1, 9).open(position=position) as run:
            (inner,) = (each for name, each in run.stats().mixtures.items() if name.endswith("/mix"))
        assert [(each.items, each.epochs) for each in inner.values()] == [(24, 4), (24, 4)]


@pytest.mark.parametrize(
    "around",
    [
        lambda pipe: pipe.cache(),
        lambda pipe: Pipeline(sources.zip([pipe, range(20)])),
        lambda pipe: Pipeline(sources.concat([pipe, range(20)]), shuffle=True),
    ],
)
def test_a_mix_cannot_change_where_positions_depend_on_all_of_its_output(around):
    _, position = read(around(mixed({"web": 1, "code": 1}, 10, until="all")), count=3)
    with pytest.raises(CheckpointError, match=r"weights.*No position can be carried"):
        read(around(mixed({"web": 2, "code": 1}, 10, until="all")), position)


def test_a_run_of_the_first_release_changes_once_this_one_has_saved_it():
    def pipe(weights):
        return Pipeline(sources.mix([range(8), range(100, 140)], weights=weights), epochs=3, shard=(1, 2))

    stored = (Path(__file__).parents[1] / "version_1" / "mix.position").read_bytes()
    with pytest.raises(CheckpointError, match="once this release has saved the run unchanged"):
        read(pipe([0, 1]), stored)
    found, position = read(pipe(None), stored, 1)
    assert found + read(pipe([0, 1]), position, 3)[0] == [105, 107, 109, 111]


def test_the_bad_records_of_a_removed_pipeline_stay_counted(tmp_path):
    code = Pipeline(["1", "x", "3"], name="code").map(int, max_errors=1)
    both = Pipeline(sources.mix([numbers("web", 500), code], until="all"))
    with both.open(run_dir=tmp_path) as run:
        list(itertools.islice(run, 100))
    stats = mixed({"web": 1}, 500, until="all").run_sync(run_dir=tmp_path, accept_changes=True)
    gone = stats.mixtures["mix"]["code"]
    assert (stats.rejected, stats.items, gone.items, gone.weight) == (1, 502, 2, 0)
