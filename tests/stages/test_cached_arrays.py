"""Caches of items with large arrays, which are read straight into items or batches."""

import itertools
import os
import threading

import ml_dtypes
import numpy as np
import pytest

from pipeline import Pipeline
from pipeline.data import buffers
from pipeline.errors import DataError
from pipeline.testing import check_resume


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def read(pipe):
    with pipe.open() as run:
        return list(run)


def image(n, height=64):
    return np.random.default_rng(n).integers(0, 256, (height, 64, 3), np.uint8)


def photo(n):
    return {"image": image(n), "path": f"{n}.jpg", "label": n}


def described(value):
    """A value in a form that compares its types too."""
    if isinstance(value, np.ndarray):
        cells = described(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, cells
    if isinstance(value, dict):
        return [(repr(name), described(field)) for name, field in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(described, value)]
    return repr(value)


STACKABLE = {
    "a photo": photo,
    "a bare array": image,
    "nested": lambda n: ({"views": [image(n), image(n + 1)], 3: (n, image(n + 2))}, np.float32(n)),
    "one array twice": lambda n: dict.fromkeys("ab", image(n)),
    "not contiguous": lambda n: {"flipped": image(n)[:, ::-1], "turned": image(n).T},
    "other dtypes": lambda n: [
        image(n).astype(dtype) for dtype in (ml_dtypes.bfloat16, ">i4", "M8[s]", bool)
    ],
    "changing dtype": lambda n: {"image": image(n).astype("u1" if n % 5 else "i2")},
    "changing dtype of one size": lambda n: {"image": image(n).view("u1" if n % 5 else "i1")},
    "missing at times": lambda n: {"image": image(n), "mask": image(n + 1) if n % 3 else None},
    "changing order": lambda n: dict([("a", image(n)), ("b", image(n + 1))][:: 1 if n % 2 else -1]),
    "small fields of each kind": lambda n: {
        "image": image(n),
        "box": [n, 0.5],
        "about": {"rank": n if n % 4 else None, "id": 2**60 + n, "weight": np.float16(n)},
        "point": np.arange(2, dtype="i2") + n,
        "score": n if n % 2 else n / 4,
        "note": None,
    },
    "a tuple among the fields": lambda n: {"image": image(n), "size": (n, n + 1)},
    "a small field at times": lambda n: {"image": image(n)} | ({"label": n} if n % 3 else {}),
    "odd keys": lambda n: {None: image(n), 0.5: {"a": image(n + 1)}},
}
RAGGED = {
    "ragged": lambda n: {"image": image(n), "sound": image(n, height=n), "boxes": [[n]] * n},
    "mixed": lambda n: [photo, image, str][n % 3](n),
    "in an object array": lambda n: np.array([image(n), None], object),
}


@pytest.mark.parametrize("make", (STACKABLE | RAGGED).values(), ids=STACKABLE | RAGGED)
def test_items_are_those_without_a_cache(path, make):
    pipe = Pipeline(range(30), shuffle=True, epochs=2).map(make)
    assert described(read(pipe.cache(path))) == described(read(pipe))


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize("make", STACKABLE.values(), ids=STACKABLE)
def test_batches_are_those_without_a_cache(path, make, size):
    pipe = Pipeline(range(50), shuffle=True, epochs=2).map(make)
    assert described(read(pipe.cache(path).batch(size))) == described(read(pipe.batch(size)))


def test_ragged_arrays_are_refused_by_batch_with_their_keys(path):
    pipe = Pipeline(range(20), shuffle=True).map(lambda n: {"image": image(n, height=64 + (n == 7))})
    with pytest.raises(DataError, match=r'"image" is .*\(65, 64, 3\) in \w+ row 7'):
        read(pipe.cache(path).batch(20))


def test_a_function_gets_arrays_of_its_own(path):
    def spoil(item):
        assert item["image"].flags.owndata and np.array_equal(item["image"], image(item["label"]))
        item["image"][:] = 0
        return item

    assert len(read(Pipeline(range(32), epochs=3).map(photo).cache(path).map(spoil).batch(16))) == 6


@pytest.mark.parametrize("size", [1, 16])
def test_batches_may_be_kept_or_changed(path, size):
    def with_notes(n):
        return {**photo(n), "notes": np.array([[n], None], object)}

    kept = []
    with Pipeline(range(64), shuffle=True, epochs=6).map(with_notes).cache(path).batch(size).open() as run:
        for number, batch in enumerate(run):
            assert np.array_equal(batch["image"], [*map(image, batch["label"])])
            assert batch["notes"][:, 0].tolist() == [[n] for n in batch["label"]]
            if number % 3:
                batch["image"][:] = 0
                batch["notes"][0, 0].clear()
            else:
                kept.append(batch)
    for batch in kept:
        assert np.array_equal(batch["image"], [*map(image, batch["label"])])


def test_a_disk_cache_reads_into_the_memory_of_the_batch(tmp_path, monkeypatch):
    filled, preadv = set(), os.preadv

    def noting(file, targets, *where):
        filled.update(np.asarray(target).ctypes.data for target in targets)
        return preadv(file, targets, *where)

    monkeypatch.setattr(os, "preadv", noting)
    # Each batch is larger than a read that no `batch` follows.
    batches = read(Pipeline(range(1600), shuffle=True).map(photo).cache(tmp_path).batch(400))
    assert all(buffers.lease_of(batch["image"]) for batch in batches)
    # The first reads are small, to find out how long a read takes.
    assert any({row.ctypes.data for row in batch["image"]} <= filled for batch in batches)


def test_stages_that_pass_items_on_may_come_before_batch(path):
    def rest(pipe):
        return pipe.select(["image", "label"]).take(90).prefetch(5).batch(16, last="pad")

    pipe = Pipeline(range(50), shuffle=True, epochs=2).map(photo)
    assert described(read(rest(pipe.cache(path)))) == described(read(rest(pipe)))


def test_batches_resume_at_every_position(path):
    check_resume(
        Pipeline(range(7), shuffle=True, epochs=2).map(image, args={"height": 11}).cache(path).batch(3)
    )


@pytest.mark.parametrize(("size", "held_index"), [(None, 0), (2, 100)])
def test_no_changed_byte_gives_a_wrong_value(tmp_path, monkeypatch, size, held_index):
    monkeypatch.setattr("pipeline.stages.caching.reading._HELD_INDEX_BYTES", held_index)
    pipe = Pipeline(range(2), shuffle=True).map(lambda n: {"image": image(n, 11), "n": n}).cache(tmp_path)
    pipe = pipe.batch(size) if size else pipe
    right = described(read(pipe))
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    second = whole.index(image(1, 11).tobytes())
    arrays = {whole.index(image(0, 11).tobytes()), second, second + image(1, 11).nbytes - 1}
    errors = {}
    for at in [*arrays, *range(second + image(1, 11).nbytes, len(whole), 3)]:
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            assert described(read(pipe)) == right
        except DataError as error:
            errors[at] = str(error)
    assert arrays <= errors.keys()
    assert all("is damaged; delete the file" in message for message in errors.values())


def test_the_first_damaged_record_of_a_large_batch_is_named(tmp_path):
    pipe = Pipeline(range(1600)).map(photo).cache(tmp_path).batch(400)
    read(pipe)
    (file,) = tmp_path.iterdir()
    stored = bytearray(file.read_bytes())
    for number in range(1411, 1600):
        stored[stored.index(image(number).tobytes()[:64], number * image(0).nbytes)] ^= 1
    file.write_bytes(stored)
    with pytest.raises(DataError, match=r"record 1411 of .* is damaged"):
        read(pipe)
    assert not [thread for thread in threading.enumerate() if "cache" in thread.name]


def same(item):
    return item


def through(pipe, runner):
    return pipe if runner is None else pipe.map(same, workers=2, runner=runner)


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_workers_read_the_items_of_every_kind(tmp_path, runner):
    kinds = [*(STACKABLE | RAGGED).values()]
    for shuffle in (False, True):
        pipe = Pipeline(range(4 * len(kinds)), shuffle=shuffle, epochs=2).map(lambda n: kinds[n // 4](n))
        cached = pipe.cache(tmp_path / str(shuffle), version=1)
        assert described(read(through(cached, runner))) == described(read(pipe))


def test_items_that_workers_read_resume_at_every_position(tmp_path):
    pipe = Pipeline(range(7), shuffle=True, epochs=2).map(image, args={"height": 11}).cache(tmp_path)
    check_resume(through(pipe, "thread").batch(3))


@pytest.mark.parametrize("runner", [None, "thread", "process"])
def test_the_items_before_a_damaged_one_come_first(tmp_path, runner):
    pipe, seen = through(Pipeline(range(90)).map(photo).cache(tmp_path), runner).batch(10), []
    read(pipe)
    (file,) = tmp_path.iterdir()
    stored = bytearray(file.read_bytes())
    stored[stored.index(image(73).tobytes())] ^= 1
    file.write_bytes(stored)
    with pytest.raises(DataError, match=r"record 73 of .* is damaged"), pipe.open() as run:
        seen.extend(run)
    assert [label for batch in seen for label in batch["label"]] == list(range(70))


@pytest.mark.parametrize("runner", [None, "process"])
def test_a_file_that_is_cut_short_during_a_run_is_an_error_and_a_replaced_one_is_not_seen(tmp_path, runner):
    pipe = through(Pipeline(range(400), shuffle=True, epochs=100).map(photo).cache(tmp_path), runner)
    with pipe.batch(400).open() as run:
        next(run)
        (file,) = tmp_path.iterdir()
        old = file.rename(tmp_path / "old")
        file.write_bytes(b"another file")
        for batch in itertools.islice(run, 12):
            assert np.array_equal(batch["image"][-1], image(batch["label"][-1]))
        os.truncate(old, 100_000)
        with pytest.raises(DataError, match="is damaged"):
            for batch in run:
                assert np.array_equal(batch["image"][-1], image(batch["label"][-1]))
