"""A disk cache follows the files that it was made from, and shows the records that it lacks."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from pipeline import CheckpointError, DefinitionError, Pipeline, StageError

calls = []


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls.clear()


def write(path, text):
    """With a later time, however coarse the file system's clock is."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    os.utime(path, (ord(text[0]), ord(text[0])))


def read(item, where=None):
    calls.append(item)
    return Path("data/a.txt").read_text()


def read_item(item):
    calls.append(item)
    return Path(item).read_text()


def read_elsewhere(item, where):
    calls.append(item)
    return Path("data", "a" + ".txt"[: 4 + item]).read_text()


@pytest.mark.parametrize(
    "pipe",
    [
        *(
            Pipeline([0]).map(read_elsewhere, args={"where": where})
            for where in ("data/a.txt", Path("data"), "data/*.txt", {"inner": ["data/a.txt"] * 300})
        ),
        Pipeline([0]).map(read),
        Pipeline([0]).map(read_elsewhere, args={"where": "data/{}.txt"}),
        Pipeline(["txt"]).map(lambda item: read_item(f"data/a.{item}")),
        Pipeline([0]).map(lambda item: read_item(("data/a.txt", "")[item])),
        Pipeline(["data/a.txt"]).map(read_item),
    ],
)
def test_a_file_that_is_named_rebuilds_the_cache_when_it_changes(pipe, items):
    write("data/a.txt", "a")
    assert items(pipe.cache("cache")) == items(pipe.cache("cache")) == ["a"]
    assert len(calls) == 1
    write("data/a.txt", "b")
    assert items(pipe.cache("cache")) == ["b"]


def test_a_log_that_the_function_writes_does_not_rebuild_the_cache(items):
    def logged(x):
        with open("calls.log", "a") as file:
            file.write("x")
        return x

    Path("calls.log").touch()
    for _ in range(2):
        assert items(Pipeline(range(3)).map(logged).cache("cache")) == [0, 1, 2]
    assert Path("calls.log").read_text() == "xxx"


def test_data_in_an_object_store_needs_a_version(items):
    pipe = Pipeline([1]).map(lambda x, table: x, args={"table": "memory://bucket/table"})
    with pytest.raises(DefinitionError, match=r"args\.table .* memory://.*a version"):
        items(pipe.cache("cache"))
    assert items(pipe.cache("cache", version=1)) == [1]


@pytest.mark.parametrize("runner", ["thread", "process"])
def test_an_image_that_decode_image_read_rebuilds_every_cache_after_it(runner, items):
    def brightness(pixels):
        calls.append(pixels)
        return int(pixels.mean())

    def save(grey):
        Image.new("L", (2, 2), grey).save("7.png")
        os.utime("7.png", (grey, grey))

    inner = Pipeline([7]).map("{}.png".format).decode_image(runner=runner, workers=1).cache("inner")
    outer = inner.map(brightness).cache("outer")
    save(10)
    items(inner)
    assert (items(outer), items(outer), len(calls)) == ([10], [10], 1)
    save(20)
    assert items(outer) == [20]


def picky(x):
    calls.append(x)
    if x in (2, 5):
        raise ValueError("a bad record")
    return x


def test_a_later_run_counts_and_lists_what_the_filling_left_out(items):
    def build(max_errors):
        return Pipeline(range(9)).map(picky, max_errors=max_errors).batch(3, last="drop").cache("cache")

    summaries = [build(2).run_sync(run_dir=folder) for folder in ("first", "second")]
    assert [(each.items, each.rejected, each.dropped) for each in summaries] == [(2, 2, 1)] * 2
    assert calls == list(range(9))
    listed = [json.loads(line) for line in Path("second/rejected.jsonl").read_text().splitlines()]
    assert [(entry["stage"], entry["key"]["row"]) for entry in listed] == [("picky", 2), ("picky", 5)]
    assert listed[0]["error"].startswith("ValueError: a bad record (when the cache was filled")
    with pytest.raises(StageError, match="row 5"):
        items(build(1))


def fetch(x):
    if x < 3 and os.path.exists("outage"):
        raise ConnectionError("down")
    return x


@pytest.mark.parametrize("path", [None, "cache"])
def test_the_gaps_of_an_outage_last_only_as_long_as_the_run_that_met_it(path, items):
    pipe = Pipeline(range(8), shuffle=True).map(fetch, max_errors=3).cache(path)
    os.mkfifo("outage")
    with pipe.open() as run:
        first, position = next(run), run.position()
    os.unlink("outage")
    if path is None:
        with pytest.raises(CheckpointError, match="had 5 items when the position was saved and has 8"):
            items(pipe, position=position)
    else:
        with pipe.open(position=position) as run:
            assert sorted([first, *run]) == [3, 4, 5, 6, 7]
        assert run.stats().rejected == 3
    assert sorted(items(pipe)) == list(range(8))


def test_a_run_of_version_1_resumes_on_a_rebuilt_cache_and_its_file_is_left_alone(items):
    stored = Path(__file__).parents[1] / "resume" / "version_1_cache"
    folder = shutil.copytree(stored / "cache", Path("cache"))
    (old,) = folder.iterdir()
    before, saved = old.read_bytes(), json.loads((stored / "position.json").read_text())
    pipe = Pipeline(range(-20, 0), shuffle=True, epochs=2).map(abs).cache(folder)
    assert items(pipe, position=bytes.fromhex(saved["position"])) == saved["rest"]
    assert (old.read_bytes(), len(list(folder.iterdir()))) == (before, 2)
