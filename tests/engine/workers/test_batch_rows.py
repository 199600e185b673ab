"""Workers write into batch buffers that are used again. Nothing that a user does with a batch may show it."""

import collections
import contextlib
import dataclasses
import functools
import gc
import mmap
import os
import random
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest

from pipeline import DataError, Pipeline, StageError, sources
from pipeline.data import buffers, trees

WORKERS = {"inline": {}, "thread": {"workers": 3}, "process": {"workers": 2, "runner": "process"}}
WIDTH = 8192
Pair = collections.namedtuple("Pair", "id x")


@dataclasses.dataclass
class Sample:
    id: int
    x: np.ndarray


@functools.cache
def table():
    return np.arange(4 * WIDTH, dtype=np.int32)


def row(number):
    return table()[number % WIDTH :][: 2 * WIDTH : 2] + np.int32(number)


def refilled(number, kept={}):  # noqa: B006
    item = kept.setdefault(threading.get_ident(), {"x": np.empty(WIDTH, np.int32), "notes": [0]})
    item["x"][:], item["id"], item["notes"][0] = row(number), number, number
    return item


FORMS = {
    "array": row,
    "view": lambda n: table()[n % WIDTH :][: 2 * WIDTH : 2],
    "dict": lambda n: {"id": n, "x": row(n), "text": "a" * (n % 7), "y": row(n + 1).astype(np.float32)},
    "nested": lambda n: {"a": (n, {"x": row(n)}), "b": [row(n), row(n + 2)]},
    "pair": lambda n: Pair(n, row(n)),
    "dataclass": lambda n: Sample(n, row(n)),
    "refilled": refilled,
    "some missing": lambda n: {"id": n, "x": row(n)} if n % 37 else {"id": n},
    "dtype changes": lambda n: row(n).astype(np.int64 if n // 23 % 2 else np.int32),
}


def fail_at_times(number):
    if number % 61 == 7:
        raise ValueError(number)
    return number


def dawdle(number):
    time.sleep(0.0007)
    return number


def two_in_three(item):
    return np.ravel(next(trees.leaves(item))[1])[0] % 3 > 0


STEPS = {
    "rejects": lambda pipe, how: pipe.map(fail_at_times, max_errors="unlimited", **how),
    "dawdles": lambda pipe, how: pipe.map(dawdle, **how),
    "filters": lambda pipe, how: pipe.filter(lambda n: n % 5, **how),
    "doubles": lambda pipe, how: pipe.flat_map(lambda n: [2 * n, 2 * n + 1], **how),
    "varies": lambda pipe, how: pipe.flat_map(lambda n: range(4 * n, 4 * n + n % 4), **how),
}


def random_pipeline(seed, how):
    rng = random.Random(seed)
    pipe = Pipeline(range(rng.randrange(150, 300)), shuffle=True, seed=seed, epochs=2)
    for name in rng.sample(sorted(STEPS), rng.randrange(4)):
        pipe = STEPS[name](pipe, how | {"name": name})
    make, how = FORMS[sorted(FORMS)[seed % len(FORMS)]], how | {"name": "make"}
    if (ending := rng.randrange(4)) == 0:
        pipe = pipe.flat_map(lambda n: map(make, range(3 * n, 3 * n + 1 + n % 2)), **how)
    else:
        pipe = pipe.map(lambda n: make(n), **how)
    if ending == 1:
        pipe = pipe.filter(two_in_three, **how | {"name": "keep"})
    return pipe, rng.choice([4, 7, 16, 50])


def plainly(pipe, size):
    """The batches, stacked from a list, so that no worker knows of them."""
    with pipe.open() as run:
        items = list(run)
    with Pipeline(items).batch(size).open() as run:
        return [trees.map_leaves(np.copy, batch) for batch in run]


def assert_same(batch, expected):
    assert type(batch) is type(expected)
    for (path, leaf), (other, wanted) in zip(trees.leaves(batch), trees.leaves(expected), strict=True):
        assert (path, leaf.dtype, leaf.flags.writeable) == (other, wanted.dtype, True)
        np.testing.assert_array_equal(leaf, wanted)


def mistreat(batches, expected, rng):
    """Keep, edit and drop batches and parts of them at random, and check all that is kept at the end."""
    kept = []
    for batch, wanted in zip(batches, expected, strict=True):
        assert_same(batch, wanted)
        largest = max((leaf for _, leaf in trees.leaves(batch)), key=lambda leaf: leaf.nbytes)
        if rng.random() < 0.5:
            largest[...] = rng.randrange(100)
        if rng.random() < 0.4:
            part = rng.choice(
                [largest, largest[-1], largest.T, memoryview(largest), largest[::2].view(np.uint8)]
            )
            kept.append((part, np.array(part)))
        if kept and rng.random() < 0.2:
            np.testing.assert_array_equal(*kept.pop(rng.randrange(len(kept))))
    for part, copy in kept:
        np.testing.assert_array_equal(part, copy)


@pytest.mark.parametrize("runner", WORKERS)
@pytest.mark.parametrize("seed", range(18))
def test_batches_and_positions_are_those_of_a_plain_run_whatever_is_done_with_them(seed, runner):
    pipe, size = random_pipeline(seed, WORKERS[runner])
    inline = random_pipeline(seed, {})[0]
    expected = plainly(inline, size)
    rng = random.Random(seed)
    stop = rng.randrange(len(expected) // 2, len(expected))

    def batches(run, positions):
        for batch in run:
            if len(positions) <= stop:
                positions.append(run.position())
            yield batch

    positions, inline_positions = [], []
    with pipe.batch(size).open() as run:
        mistreat(batches(run, positions), expected, rng)
    with inline.batch(size).open() as run:
        mistreat(batches(run, inline_positions), expected, rng)
    assert positions == inline_positions
    with (pipe if runner == "thread" else inline).batch(size).open(position=positions[-1]) as run:
        mistreat(run, expected[stop + 1 :], rng)


def workers_of_this_process():
    return [each for each in psutil.Process().children() if "process/main.py" in " ".join(each.cmdline())]


def dies_in_mid_write(number, folder):
    """The first time, the second half of the row lies past the end of a mapped file."""
    marker = folder / str(number)
    if number not in (196, 436) or marker.exists():
        return row(number)
    marker.write_bytes(np.full(WIDTH, -1, np.int32).tobytes())
    with marker.open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
        file.truncate(len(mapped) // 2)
    return np.frombuffer(mapped, np.int32)


@pytest.mark.skipif(sys.platform != "linux", reason="the crash is a SIGBUS past the end of a file")
@pytest.mark.parametrize("seed", range(3))
def test_workers_that_die_in_mid_write_leave_no_wrong_value(seed, tmp_path, caplog):
    rng = random.Random(seed)
    before = [lambda pipe, how: pipe, STEPS["filters"], STEPS["varies"]][seed]
    expected = plainly(before(Pipeline(range(500)), {}).map(row), 16)
    pipe = before(Pipeline(range(500)), WORKERS["process"])
    pipe = pipe.map(dies_in_mid_write, args={"folder": tmp_path}, **WORKERS["process"]).batch(16)

    def killing(run):
        moments = rng.sample(range(len(expected)), 2)
        for number, batch in enumerate(run):
            if number in moments:
                with contextlib.suppress(psutil.Error, IndexError):
                    rng.choice(workers_of_this_process()).kill()
            yield batch

    with pipe.open() as run:
        mistreat(killing(run), expected, rng)
    assert "SIGBUS" in caplog.text


def short_lived(number, calls=[]):  # noqa: B006
    calls.append(time.sleep(0.001))
    if len(calls) > 250:
        os._exit(1)
    return row(number)


def test_workers_that_cannot_last_a_whole_work_item_still_get_on(items):
    batches = items(Pipeline(range(1200)).map(short_lived, runner="process").batch(400))
    np.testing.assert_array_equal(np.concatenate(batches), list(map(row, range(1200))))


@pytest.fixture
def copies(monkeypatch):
    """The number of rows in each copy that `batch` makes of large arrays."""
    made, concatenate = [], np.concatenate

    def counting(arrays, *args, out=None, **options):
        made.extend([] if out is None else [out.size // WIDTH])
        return concatenate(arrays, *args, out=out, **options)

    monkeypatch.setattr(np, "concatenate", counting)
    return made


@pytest.mark.parametrize("runner", WORKERS)
@pytest.mark.parametrize("case", ["array", "dict", "pair", "select", "flat_map", "one rejected"])
def test_once_under_way_batches_are_not_copied_and_few_buffers_serve(runner, case, copies):
    pipe, how = Pipeline(range(10**9)), WORKERS[runner]
    if case == "flat_map":
        pipe = pipe.flat_map(lambda n: map(row, range(3 * n, 3 * n + 3)), **how)
    elif case == "one rejected":
        pipe = pipe.map(lambda n: row(n + 0 // (n - 500)), max_errors=1, **how)
    elif case == "select":
        pipe = pipe.map(FORMS["dict"], **how).select({"image": "x"}).take(10**8)
    else:
        pipe = pipe.map(FORMS[case], **how)
    used = set()
    with pipe.batch(256).open() as run:
        for number, batch in zip(range(140), run, strict=False):
            if number == 60:
                copies.clear()
            used |= {lease.buffer for _, leaf in trees.leaves(batch) if (lease := buffers.lease_of(leaf))}
        assert copies == [] and len(used) < 110


def test_a_filter_in_one_thread_needs_no_copy(copies):
    with Pipeline(range(5000)).map(row).filter(lambda x: x[0] % 3).batch(64).open() as run:
        assert sum(map(len, run)) > 3000
    assert len(copies) <= 2


def test_a_shuffled_array_is_gathered_straight_into_its_batches(copies):
    data = np.array(list(map(row, range(1024))))
    with Pipeline(data, shuffle=True, epochs=3).batch(256).open() as run:
        batches = list(run)
    assert len(copies) <= 1
    for epoch in np.reshape(batches, (3, *data.shape)):
        np.testing.assert_array_equal(epoch[np.argsort(epoch[:, 0])], data)


@pytest.mark.parametrize("runner", WORKERS)
def test_one_array_in_two_fields_gives_two_arrays(runner, items):
    pipe = Pipeline(range(400)).map(FORMS["dict"], **WORKERS[runner]).select({"a": "x", "b": "x"}).batch(16)
    for batch in items(pipe):
        np.testing.assert_array_equal(batch["a"], batch["b"])
        assert not np.may_share_memory(batch["a"], batch["b"])


@pytest.mark.parametrize("runner", WORKERS)
def test_a_ragged_row_is_named_after_the_batches_before_it(runner):
    pipe = Pipeline(range(999)).map(lambda n: {"x": row(n)[int(n == 700) :]}, **WORKERS[runner]).batch(16)
    message = r'field "x" is \(8191,\) in .* row 700 but \(8192,\) in .* row 688'
    seen = []
    with pytest.raises(DataError, match=message), pipe.open() as run:
        seen.extend(run)
    assert len(seen) == 43


def test_a_map_after_batch_does_not_copy_what_it_passes_on(items):
    pipe = Pipeline(range(400)).map(FORMS["dict"]).batch(16).map(lambda batch: {**batch, "id": 0})
    assert all(buffers.lease_of(batch["x"]) for batch in items(pipe))


def test_keeping_more_than_the_shared_memory_holds_costs_no_value(items, monkeypatch):
    gc.collect()
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: 4096 if "PHYS" in name else real(name))
    monkeypatch.setattr(buffers._pool, "_arena", lambda: None)
    batches = items(Pipeline(range(800)).map(row, **WORKERS["process"]).batch(16))
    np.testing.assert_array_equal(np.concatenate(batches), list(map(row, range(800))))
    shared = sum(batch.nbytes for batch in batches if buffers.lease_of(batch).buffer.arena)
    assert 0 < shared <= 4 << 20


@pytest.mark.parametrize("runner", WORKERS)
def test_the_memory_goes_back_when_the_run_has_ended_and_the_last_batch_is_dropped(runner):
    with Pipeline(range(3000)).map(row, **WORKERS[runner]).batch(64).open() as run:
        used = [weakref.ref(buffers.lease_of(last := batch).buffer) for batch in run]
    gc.collect()
    assert {each() for each in used} - {None} == {buffers.lease_of(last).buffer}
    np.testing.assert_array_equal(last[-1], row(2999))
    del last
    assert not any(each() for each in used)


def decode(item):
    return {"path": item["path"], "x": row(int(item["data"]))}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for number in range(300):
        (folder / f"{number:03}").write_text(str(number))
    return folder


def outcome(pipe):
    batches, positions, error = [], [], None
    try:
        with pipe.open() as run:
            for batch in run:
                batches.append(batch["x"][:, 0].tolist())
                positions.append(run.position())
    except StageError as raised:
        error = type(raised), raised.stage, str(raised.key), raised.message
    return batches, positions, error, {name: stage.rejected for name, stage in run.stats().stages.items()}


@pytest.mark.parametrize("max_errors", [0, 2, 3])
def test_files_that_workers_cannot_read_are_the_source_s_failures(folder, max_errors, monkeypatch):
    for number in (100, 101, 250):
        os.truncate(folder / str(number), 3 << 30)
    # A position would otherwise wait for the digest of those gigabytes.
    monkeypatch.setattr("pipeline.sources.file_source.describe_files", lambda *_: {})
    source = sources.files(folder, max_errors=max_errors)
    inline, *others = [outcome(Pipeline(source).map(decode, **how).batch(16)) for how in WORKERS.values()]
    assert others == [inline, inline]
    assert len(inline[0]) == {0: 6, 2: 15, 3: 19}[max_errors]
    assert (
        inline[2] is None if max_errors == 3 else inline[2][1] == "files" and "over the limit" in inline[2][3]
    )


@pytest.mark.parametrize("runner", WORKERS)
def test_a_file_that_is_removed_during_the_run_ends_it_in_its_turn(folder, runner):
    source = sources.files(folder, max_errors="unlimited")
    seen = []
    pipe = Pipeline(source, epochs=None).map(decode, **WORKERS[runner]).batch(10)
    with pytest.raises(StageError, match=r"205.* has been removed") as caught, pipe.open() as run:
        for batch in run:
            seen.append(batch)
            (folder / "205").unlink(missing_ok=True)
    assert (caught.value.stage, len(seen) % 30) == ("files", 20)


def test_the_driver_reads_no_file_for_workers(folder, items, monkeypatch):
    readers, pread = set(), os.pread
    monkeypatch.setattr(
        os, "pread", lambda *args: readers.add(threading.current_thread().name) or pread(*args)
    )
    assert len(items(Pipeline(sources.files(folder)).map(decode, **WORKERS["process"]))) == 300
    assert not readers
    assert len(items(Pipeline(sources.files(folder)).map(decode, **WORKERS["thread"]))) == 300
    assert readers and all("worker" in name for name in readers)


KEPT_UNTIL_EXIT = """
import jax, numpy as np
from pipeline import Pipeline

rows = Pipeline(range(2000)).map(lambda n: np.full((100, 100), n), workers=2, runner="process")
with rows.batch(64).take(5).open() as run:
    kept = list(run)
jax.jit(lambda x: x)(1)  # JAX now holds these globals until after the modules have been emptied.
"""


def test_batches_that_are_kept_until_exit_print_nothing():
    ended = subprocess.run(
        [sys.executable, "-c", KEPT_UNTIL_EXIT], capture_output=True, text=True, check=True
    )
    assert "Exception ignored" not in ended.stderr


@pytest.mark.parametrize("missing", [1, 7])
def test_a_missing_value_is_not_taken_for_a_row_that_was_let_go(missing):
    with buffers.reusing():
        rows = buffers.split_rows(buffers.empty((8, WIDTH), np.int32))
        rows[missing] = None
        assert buffers.stack(rows) is None
