import itertools
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

from pipeline import CheckpointError, Pipeline, sources
from pipeline.testing import check_resume


def draw(x, rng):
    return x, int(rng.integers(2**62))


def position_after(pipe, count):
    with pipe.open() as run:
        list(itertools.islice(run, count))
        return run.position()


def test_draws_differ_by_record_epoch_seed_and_stage_but_not_by_workers(items):
    def draws(seed=0, workers=1, name=None):
        pipe = Pipeline(range(50), epochs=2, seed=seed).map(draw, workers=workers, name=name)
        return [number for _, number in items(pipe)]

    assert draws() == draws(workers=2) == draws(workers=4)
    assert len({*draws(), *draws(seed=1), *draws(name="other")}) == 300


def test_a_records_draw_does_not_depend_on_its_place_or_shard(items):
    whole = set(items(Pipeline(range(30)).map(draw)))
    assert {
        item for i in range(3) for item in items(Pipeline(range(30), shuffle=True, shard=(i, 3)).map(draw))
    } == whole


def test_children_and_batches_get_their_own_draws(items):
    children = Pipeline(range(4)).flat_map(lambda x: [x] * 3).flat_map(lambda x: [x] * 2)
    assert len({number for _, number in items(children.map(draw))}) == 24
    assert len({number for _, number in items(children.batch(2).map(draw))}) == 12


def test_resume_through_every_kind_of_stage_with_other_workers():
    def build(workers):
        pipe = Pipeline(range(20), shuffle=True, epochs=2).filter(lambda x: x % 5, workers=workers)
        return (
            pipe.flat_map(lambda x: [x] * (x % 3), workers=workers)
            .map(draw, workers=workers)
            .batch(3)
            .prefetch(2)
        )

    assert len(check_resume(build(1), resume_with=build(4))) == 11


def test_a_resume_seeks_and_the_position_is_small(items):
    seen = []
    pipe = Pipeline(range(10**6), shuffle=True).map(lambda x: seen.append(x) or x, workers=2).batch(100)
    position = position_after(pipe, 9_990)
    seen.clear()
    assert len(items(pipe, position=position)) == 10
    assert len(seen) == 1000
    assert len(position) < 600


@pytest.mark.parametrize(
    ("changed", "difference"),
    [
        (lambda: Pipeline(range(9), seed=1).map(draw).batch(2), "seed was 0 and is now 1"),
        (
            lambda: Pipeline(range(9), shard=(0, 2)).map(draw).batch(2),
            r"shard was \[0, 1\] and is now \[0, 2\]",
        ),
        (lambda: Pipeline(range(10)).map(draw).batch(2), "source.length was 9 and is now 10"),
        (lambda: Pipeline(range(1, 10)).map(draw).batch(2), "source.contents"),
        (lambda: Pipeline(range(9)).map(draw).batch(3), "batch.size was 2 and is now 3"),
        (
            lambda: Pipeline(range(9)).map(draw).batch(2, last="drop"),
            "batch.last was not set and is now 'drop'",
        ),
        (lambda: Pipeline(range(9)).map(str, name="draw").batch(2), "draw.fn was 'draw' and is now 'str'"),
        (lambda: Pipeline(range(9)).batch(2), r"stages was .*draw \(map\)"),
    ],
)
def test_a_changed_pipeline_is_refused_with_the_difference(changed, difference, items):
    position = position_after(Pipeline(range(9)).map(draw).batch(2), 1)
    with pytest.raises(CheckpointError, match=difference):
        items(changed(), position=position)


def test_changed_files_and_args_are_refused(tmp_path, items):
    def scaled(row, by):
        return row["x"] * by

    def build(by=2):
        return Pipeline(sources.csv(tmp_path / "*.csv")).map(scaled, args={"by": by})

    (tmp_path / "a.csv").write_text("x\n1\n2\n")
    position = position_after(build(), 1)
    with pytest.raises(CheckpointError, match=r"scaled\.args\.by was 2 and is now 3"):
        items(build(3), position=position)
    (tmp_path / "b.csv").write_text("x\n3\n")
    with pytest.raises(CheckpointError, match=r"b\.csv"):
        items(build(), position=position)


def test_epochs_may_grow_but_not_shrink(items):
    position = position_after(Pipeline(range(3), epochs=2), 5)
    assert items(Pipeline(range(3), epochs=3), position=position) == [2, 0, 1, 2]
    with pytest.raises(CheckpointError, match="epochs was 2 and is now 1"):
        items(Pipeline(range(3)), position=position)


def test_edited_code_is_refused_unless_accepted(items):
    position = position_after(Pipeline(range(3)).map(lambda x: x + 1), 1)
    edited = Pipeline(range(3)).map(lambda x: x + 2)
    with pytest.raises(CheckpointError, match=r"the code of lambda has changed.*accept_changes=True"):
        items(edited, position=position)
    assert items(edited, position=position, accept_changes=True) == [3, 4]


MODULE = """
import collections, functools
SCALE = 2
CONFIG = collections.namedtuple("Config", "shift")(4)
CALLS = 0
def tick():
    global CALLS
    CALLS += 1
def helper(x):
    tick()
    return x + 1 + CONFIG.shift + 0 * CALLS
@functools.cache
def cached(x):
    return x + 3
class Base:
    def __call__(self, x):
        return x + 5
class Model(Base):
    def scaled(self, x):
        return x * SCALE
    def stage(self, x):
        return self.scaled(self(cached(helper(x))))
def unused(x):
    return x + 7
"""


def declared(source):
    names = {"__name__": "job"}
    exec(source, names)
    return Pipeline(range(3)).map(names["Model"]().stage)


@pytest.mark.parametrize(
    ("old", "new", "subject"),
    [
        ("SCALE = 2", "SCALE = 2.5", "SCALE was 2 and is now 2.5"),
        ("(4)", "(40)", "CONFIG"),
        ("x + 1", "x - 1", "helper"),
        ("x + 3", "x - 3", "cached"),
        ("x + 5", "x - 5", "Base.__call__"),
    ],
)
def test_an_edit_to_what_a_function_uses_is_refused(old, new, subject, items):
    position = position_after(pipe := declared(MODULE), 1)
    for same in (pipe, declared(MODULE.replace("x + 7", "x + 70"))):
        assert len(items(same, position=position)) == 2
    with pytest.raises(CheckpointError, match=rf"the code of stage has changed \({subject}\)"):
        items(declared(MODULE.replace(old, new)), position=position)


class Asleep:
    def __getattribute__(self, name):
        raise AssertionError(f"it was woken for {name}")


def test_what_a_function_refers_to_is_not_touched_and_cannot_fail_a_run(items):
    loop = []
    loop.append(loop)
    for value in (Asleep(), (Asleep(), loop), "\ud800", 10**5000, Mock(spec=str), weakref.proxy(set())):
        assert items(Pipeline(range(2)).map(lambda x: x if x >= 0 else value)) == [0, 1]  # noqa: B023
    assert items(Pipeline(range(2)).map(Mock(side_effect=abs))) == [0, 1]


@pytest.mark.parametrize("name", ["code", "limit", "sample", "value"])
def test_an_argument_of_any_name_may_not_change(name, items):
    def build(value):
        return Pipeline(range(3)).map(lambda x, **named: x, args={name: value})

    with pytest.raises(CheckpointError, match="was 1 and is now 2"):
        items(build(2), position=position_after(build(1), 1))


@pytest.mark.parametrize("rows", [2, 2_000_000])
def test_a_file_that_changed_but_kept_its_size_is_refused(rows, tmp_path):
    (path := tmp_path / "a.csv").write_text("label\n" + "0\n" * rows)
    position = position_after(pipe := Pipeline(sources.csv(path)), 1)
    path.write_text("label\n0\n" + "1\n" * (rows - 1))
    with pytest.raises(CheckpointError, match="csv"), pipe.open(position=position, accept_changes=True):
        pass


def test_damaged_bytes_are_refused(items):
    pipe = Pipeline(range(3))
    position = position_after(pipe, 1)
    for damaged in (b"", position[:-1], position[:9] + b"\0" + position[10:], "text"):
        with pytest.raises(CheckpointError):
            items(pipe, position=damaged)


def test_counts_and_the_error_budget_carry_across_a_position():
    pipe = Pipeline(range(20_000)).map(lambda x: x + 0 // (x % 5000), max_errors=3).filter(lambda x: x % 2)
    with pytest.raises(Exception, match="row 15000"), pipe.open(position=position_after(pipe, 3000)) as run:
        list(run)
    pipe = Pipeline(range(100)).filter(lambda x: x % 4 == 0).batch(5)
    with pipe.open(position=position_after(pipe, 2)) as run:
        assert np.concatenate(list(run)).tolist() == list(range(40, 100, 4))
    stats = run.stats()
    assert (stats.read, stats.stages["lambda"].filtered, stats.items) == (100, 75, 5)


def test_check_resume_finds_a_stage_that_forgets_its_state():
    from pipeline.extend import Chunk, Stage

    class Numbered(Stage, kind="numbered"):
        def run(self, chunks, state, context):
            numbers = itertools.count()
            for chunk in chunks:
                yield Chunk([next(numbers) for _ in range(len(chunk))], chunk.keys, chunk.marks)

    with pytest.raises(AssertionError, match="resuming after 1 items, item 0 is 0 but should be 1"):
        check_resume(Pipeline(range(3)).then(Numbered()))
