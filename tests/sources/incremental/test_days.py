"""A source with `incremental=True` is run again as its files come, go and change."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, StageError, load_state, sinks, sources


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = "".join(json.dumps({"id": number}) + "\n" for number in content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def new_rows(path="data", **options):
    return Pipeline(sources.jsonl(path, incremental=True), **options)


def day(pipe, **options):
    with pipe.open(run_dir="run", **options) as run:
        return list(run)


def ids(pipe=None, **options):
    return [row["id"] for row in day(pipe or new_rows(), **options)]


def stop_after(count, pipe=None):
    with (pipe or new_rows()).open(run_dir="run") as run:
        return [next(run)["id"] for _ in range(count)]


def parts():
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in sorted(Path("out").iterdir())}


def test_each_run_reads_the_new_files_whatever_their_names():
    put("data/m.jsonl", [1, 2])
    assert ids() == [1, 2]
    put("data/z/z.jsonl", [4])
    put("data/a.jsonl", [3])
    assert ids() == [3, 4]
    assert ids() == []
    put("data/b.jsonl", [1, 2])
    assert ids() == [1, 2]


def test_old_files_are_not_opened(monkeypatch):
    for number in range(200):
        put(f"data/{number}.jsonl", [number])
    assert len(ids()) == 200
    put("data/0-new.jsonl", [-1])
    opened, usual = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *a, **k: opened.append(str(path)) or usual(path, *a, **k))
    assert ids() == [-1]
    assert {Path(path).name for path in opened if "/data/" in path} == {"0-new.jsonl"}


def test_the_list_of_files_is_written_once_and_is_in_no_checkpoint():
    pipe = new_rows().write(sinks.jsonl("out/")).checkpoint(every=40, keep=2)
    for today in range(5):
        for number in range(100):
            put(f"data/{today}-{number}.jsonl", [number])
        before = set(Path("run/files").glob("*"))
        pipe.run_sync(run_dir="run")
        assert len(set(Path("run/files").iterdir()) - before) == 1
    assert len(lists := set(Path("run/files").iterdir())) == 2
    assert max(path.stat().st_size for path in Path("run/checkpoints").glob("*/*")) < 1500
    pipe.run_sync(run_dir="run")
    assert set(Path("run/files").iterdir()) <= lists


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_sinks_add_parts_and_leave_the_old_ones_to_their_readers(kind):
    pipe = new_rows().write(getattr(sinks, kind)("out/", part_rows=2))
    put("data/b.jsonl", range(3))
    pipe.run_sync(run_dir="run")
    first = parts()
    pipe.run_sync(run_dir="run")
    assert parts() == first and len(first) == 2
    put("data/a.jsonl", range(3, 7))
    assert pipe.run_sync(run_dir="run").written == 7
    assert parts().items() > first.items() and len(parts()) == 4
    with Pipeline(getattr(sources, kind)("out")).open() as run:
        assert [row["id"] for row in run] == list(range(7))
    shutil.rmtree("out")
    put("data/c.jsonl", [7])
    pipe.run_sync(run_dir="run")
    assert list(parts()) == [f"part-00004.{kind}"]


def test_a_sink_of_one_file_grows():
    for number in range(3):
        put(f"data/{9 - number}.jsonl", [number])
        new_rows().write(sinks.parquet("all.parquet")).run_sync(run_dir="run")
    assert pq.read_table("all.parquet")["id"].to_pylist() == [0, 1, 2]


def tokens(row):
    return {"tokens": np.full(1 + row["id"] % 3, row["id"] + 1)}


STAGES = {
    "none": (lambda pipe: pipe, lambda row: [row["id"]]),
    "flat_map": (lambda pipe: pipe.flat_map(lambda row: [None, row]), lambda row: [row["id"]] if row else []),
    "unordered": (lambda pipe: pipe.map(dict, workers=3, ordered=False), lambda row: [row["id"]]),
    "batch": (lambda pipe: pipe.batch(4), lambda batch: batch["id"].tolist()),
    "shuffle_buffer": (lambda pipe: pipe.shuffle_buffer(5), lambda row: [row["id"]]),
    "pack": (lambda pipe: pipe.map(tokens).pack(8), lambda row: list({*row["tokens"] - 1} - {-1})),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stages", STAGES)
def test_stops_at_any_item_lose_and_repeat_nothing(stages, shuffle):
    build, ids_in = STAGES[stages]
    pipe, rng = build(new_rows(shuffle=shuffle)), random.Random(stages)
    seen, total = [], 0
    for turn in range(14):
        for _ in range(rng.randrange(3) if turn else 1):
            put(f"data/{rng.random()}.jsonl", range(total, total := total + rng.randrange(9)))
        most = rng.choice([1, 2, 5, None]) if turn < 13 else None
        with pipe.open(run_dir="run") as run:
            seen += [n for _, item in zip(range(most or 10**6), run, strict=False) for n in ids_in(item)]
        if most is None:
            assert sorted(seen) == list(range(total))
            for file in Path("data").iterdir():
                file.unlink()


def test_a_changed_old_file_is_one_error_and_costs_no_record():
    pipe = Pipeline(sources.jsonl("data", incremental=True, max_errors="unlimited"))
    put("data/a.jsonl", [1])
    day(pipe)
    put("data/b.jsonl", [3])
    for content, message in [([2], "has changed since"), ([1, 2], "has changed from 10 to 20 bytes since")]:
        put("data/a.jsonl", content)
        with pytest.raises(CheckpointError, match=f'the file "data/a.jsonl" {message} it was read'):
            day(pipe)
    assert not Path("run/rejected.jsonl").exists()
    assert ids(pipe, accept_changes=True) == [3]
    assert ids(pipe) == []


def test_old_files_may_be_touched_copied_renamed_removed_and_put_back():
    for name in "abcd":
        put(f"data/{name}.jsonl", [ord(name)])
    day(new_rows())
    os.utime("data/a.jsonl", (1, 1))
    os.replace(shutil.copy("data/b.jsonl", "copy"), "data/b.jsonl")
    os.renames("data/c.jsonl", "data/done/other.jsonl")
    os.remove("data/d.jsonl")
    assert ids() == []
    put("data/d.jsonl", [ord("d")])
    assert ids() == []


def test_an_old_file_that_is_compressed_is_not_read_again():
    put("data/a.jsonl", [1])
    day(new_rows())
    put("data/a.jsonl.gz", gzip.compress(Path("data/a.jsonl").read_bytes()))
    os.remove("data/a.jsonl")
    with pytest.raises(CheckpointError, match=r'a.jsonl.gz" seems to hold "a.jsonl", which was read'):
        day(new_rows())
    assert ids(accept_changes=True) == ids() == []


@pytest.mark.parametrize("path", ["data", "data/*.jsonl", "data/{a,b}.jsonl"])
def test_all_files_may_be_gone_but_not_the_folder(path):
    put("data/a.jsonl", [1])
    put("data/b.jsonl", [2])
    day(new_rows(path))
    for file in Path("data").iterdir():
        file.unlink()
    assert ids(new_rows(path)) == []
    os.rmdir("data")
    with pytest.raises(DefinitionError, match="does not exist"):
        day(new_rows())


def test_the_data_may_move_and_the_path_may_cover_more_or_less():
    put("data/1/rows.jsonl", [1])
    assert ids(new_rows("data/1/rows.jsonl")) == [1]
    put("data/2/rows.jsonl", [2])
    put("data/rows.jsonl", [3])
    assert ids(new_rows(["data/1", "data/2"])) == [2]
    assert ids(new_rows("data/2")) == []
    assert ids(new_rows("data")) == [3]
    shutil.copytree("data", "elsewhere/copy")
    put("elsewhere/copy/3/rows.jsonl", [4])
    assert ids(new_rows("elsewhere/copy")) == [4]


def test_files_that_a_stopped_run_had_passed_or_not_begun_may_go_or_change():
    for number, name in enumerate("abcde"):
        put(f"data/{name}.jsonl", range(3 * number, 3 * number + 3))
    assert stop_after(4) == [0, 1, 2, 3]
    os.remove("data/a.jsonl")
    os.remove("data/c.jsonl")
    put("data/d.jsonl", [90])
    put("data/0.jsonl", [99])
    assert stop_after(1) == [4]
    assert ids() == [5, 90, 12, 13, 14, 99]


def test_a_file_that_is_partly_read_may_change_only_if_that_is_accepted():
    put("data/a.jsonl", range(3))
    put("data/b.jsonl", [3])
    stop_after(1)
    put("data/a.jsonl", range(4))
    with pytest.raises(CheckpointError, match="since part of it was read"):
        day(new_rows())
    assert ids(accept_changes=True) == [1, 2, 3, 3]


@pytest.mark.parametrize("good", [1, 70_000])
@pytest.mark.parametrize(
    ("kind", "head", "line"), [("jsonl", "", '{"id": %s}\n'), ("csv", "id,x\n", "%s,a\n")]
)
def test_a_bad_line_can_be_mended_after_it_has_stopped_the_run(kind, head, line, good):
    pipe = Pipeline(getattr(sources, kind)("data", incremental=True)).write(sinks.jsonl("out/"))
    lines = [line % n for n in range(10**9, 10**9 + good + 3)]
    put(f"data/0.{kind}", head + lines[0])
    pipe.run_sync(run_dir="run")
    put(f"data/a.{kind}", "".join([head, *lines[1:-2], "1,2,3\n"]))
    put(f"data/b.{kind}", head + lines[-1])
    with pytest.raises(StageError, match=f"row {good} "):
        pipe.run_sync(run_dir="run")
    put(f"data/a.{kind}", "".join([head, *lines[1:-1]]).replace("\n", "\r\n"))
    with pytest.raises(CheckpointError, match=f"read on from row {good:,}"):
        pipe.run_sync(run_dir="run")
    pipe.run_sync(run_dir="run", accept_changes=True)
    written = b"".join(content for _, content in parts().values()).splitlines()
    assert [json.loads(each)["id"] - 10**9 for each in written] == list(range(good + 3))


@pytest.mark.parametrize(("now", "rest"), [(range(4), [2, 3, 9]), ([0], [9]), (None, [9])])
def test_a_partly_read_file_that_grows_shrinks_or_goes_costs_no_other_file_a_row(now, rest):
    put("data/a.jsonl", range(3))
    put("data/b.jsonl", [9])
    stop_after(2)
    os.remove("data/a.jsonl") if now is None else put("data/a.jsonl", now)
    assert ids(accept_changes=True) == rest


def test_a_mended_file_is_not_read_on_by_a_count_that_lacks_bad_records():
    put("data/a.jsonl", '{\n{"id": 1}\n{"id": 2}\n')
    assert stop_after(1, Pipeline(sources.jsonl("data", incremental=True, max_errors=1))) == [1]
    put("data/a.jsonl", range(3))
    with pytest.raises(CheckpointError, match="holds now is not read"):
        day(new_rows())


def test_rotated_files_are_read_once():
    for number in range(5):
        for older, newer in [("2", "1"), ("1", "0")]:
            if os.path.exists(f"data/{newer}.jsonl"):
                os.replace(f"data/{newer}.jsonl", f"data/{older}.jsonl")
        put("data/0.jsonl", [number])
        assert ids() == [number]


def test_another_folder_with_the_same_names_is_not_taken_for_the_old_one():
    put("data/1/rows.jsonl", [1])
    day(new_rows("data/1"))
    put("data/2/rows.jsonl", [2])
    with pytest.raises(CheckpointError, match="give a path that covers both folders"):
        day(new_rows("data/2"), accept_changes=True)
    assert ids() == [2]


@pytest.mark.parametrize(
    ("output", "run_dir"), [("data/out/", "run"), ("link/all.jsonl", "run"), ("out/", "data/run")]
)
def test_a_run_does_not_read_its_own_files(output, run_dir):
    put("data/a.jsonl", [1, 0])
    os.symlink("data", "link")
    pipe = new_rows().map(lambda row: {"id": 1 // row["id"]}, max_errors=9).write(sinks.jsonl(output))
    pipe.run_sync(run_dir=run_dir)
    with pytest.raises(DefinitionError, match="belongs to this run's output or its run folder"):
        pipe.run_sync(run_dir=run_dir)


def test_a_run_does_not_read_its_own_output_in_a_bucket(bucket):
    Pipeline([{"id": 1}]).write(sinks.jsonl(f"{bucket.url}/data/a.jsonl")).run_sync()
    pipe = new_rows(f"{bucket.url}/data").write(sinks.jsonl(f"{bucket.url}/data/out/"))
    pipe.run_sync(run_dir="run")
    with pytest.raises(DefinitionError, match=r'part-00000\.jsonl", which belongs to this run'):
        pipe.run_sync(run_dir="run")


def test_the_output_may_lie_beside_the_input_and_both_in_the_run_folder():
    pipe = new_rows("run/data/in-*.jsonl").write(sinks.jsonl("run/data/"))
    for number in (1, 2):
        put(f"run/data/in-{number}.jsonl", [number])
        assert pipe.run_sync(run_dir="run").written == number


def test_a_new_column_begins_a_new_csv_part():
    pipe = Pipeline(sources.jsonl("data", incremental=True)).write(sinks.csv("out/"))
    put("data/1.jsonl", '{"a": 1}\n')
    pipe.run_sync(run_dir="run")
    put("data/2.jsonl", '{"a": 2}\n{"b": 7, "a": 3}\n{"a": 4}\n')
    with pytest.warns(UserWarning, match='"b" is absent in earlier parts'), pipe.open(run_dir="run") as run:
        next(run), next(run)
    pipe.run_sync(run_dir="run")
    assert [content for _, content in parts().values()] == [b"a\n1\n", b"a\n2\n", b"a,b\n3,7\n4,\n"]


def test_a_missing_file_of_output_is_named():
    pipe = new_rows().write(sinks.jsonl("all.jsonl"))
    put("data/a.jsonl", [1])
    pipe.run_sync(run_dir="run")
    os.remove("all.jsonl")
    put("data/b.jsonl", [2])
    with pytest.warns(UserWarning), pytest.raises(CheckpointError, match=r"all\.jsonl is missing"):
        pipe.run_sync(run_dir="run")


def test_a_stopped_shuffle_needs_all_its_files():
    put("data/a.jsonl", range(3))
    put("data/b.jsonl", range(3, 6))
    first = stop_after(1, new_rows(shuffle=True))
    os.rename("data/a.jsonl", "away")
    with pytest.raises(CheckpointError, match=r'"a.jsonl" is gone, but the last run ended among'):
        day(new_rows(shuffle=True), accept_changes=True)
    os.rename("away", "data/a.jsonl")
    assert sorted(first + ids(new_rows(shuffle=True))) == list(range(6))


def test_a_broken_new_file_can_be_replaced():
    pipe = Pipeline(sources.parquet("data", incremental=True)).write(sinks.jsonl("out/"))
    put("data/b.parquet", b"PAR1 and no more")
    pq.write_table(pa.table({"id": [1]}), "data/a.parquet")
    with pytest.raises(StageError, match=r"b\.parquet"):
        pipe.run_sync(run_dir="run")
    pq.write_table(pa.table({"id": [2]}), "data/b.parquet")
    assert pipe.run_sync(run_dir="run").written == 2


def test_max_errors_is_for_each_day_and_lasts_over_a_stop():
    pipe = new_rows().map(lambda row: row if row["id"] >= 0 else 1 / 0, max_errors=2)
    for today in range(3):
        put(f"data/{today}.jsonl", [-1, today, -1])
        assert ids(pipe) == [today]
    assert len(Path("run/rejected.jsonl").read_text().splitlines()) == 6
    put("data/3.jsonl", [-1, -1, 0, 1, 2, -1])
    assert stop_after(1, pipe) + stop_after(1, pipe) == [0, 1]
    with pytest.raises(StageError, match="max_errors=2"):
        day(pipe)


def test_unique_holds_across_days():
    pipe = new_rows().unique("id")
    for name, numbers, new in [("c", [1, 2, 1], [1, 2]), ("b", [2], []), ("a", [3, 1], [3])]:
        put(f"data/{name}.jsonl", numbers)
        assert ids(pipe) == new and ids(pipe) == []


def test_a_fork_knows_the_files_that_its_parent_read():
    put("data/b.jsonl", [1])
    day(new_rows())
    for number in (2, 3):
        put(f"data/a{number}.jsonl", [number])
        with new_rows().open(run_dir="fork", start_from="run") as run:
            assert list(run) == [{"id": number}]
    assert ids() == [2, 3]


@pytest.mark.device
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_model_trains_on_each_record_once(shuffle):
    def step(state, batch, key):
        return state + batch["id"].sum(), {"loss": 0.0}

    pipe = new_rows(shuffle=shuffle).batch(4).train(step, state=np.int32(0))
    for today in range(3):
        put(f"data/{today}.jsonl", range(8 * today, 8 * today + 8))
        assert pipe.run_sync(run_dir="run").steps == 2 * today + 2
        os.remove(f"data/{today}.jsonl")
    assert pipe.run_sync(run_dir="run").steps == 6
    assert load_state("run") == sum(range(24))


def test_random_numbers_do_not_depend_on_the_day_on_which_a_file_came():
    pipe = new_rows().map(lambda row, rng: (row["id"], rng.random()))
    drawn = []
    for number, name in enumerate("cab"):
        put(f"data/{name}.jsonl", [number])
        drawn += day(pipe)
    with pipe.open() as run:
        assert sorted(run) == drawn
    assert len({value for _, value in drawn}) == 3


def test_csv_columns_keep_their_types():
    pipe = Pipeline(sources.csv("data", incremental=True))
    put("data/1.csv", "zip,price,count\n01234,1.5,1\n02134,2.5,2\n")
    day(pipe)
    put("data/2.csv", "price,zip,extra\n3,12345,x\n4,12346,y\n")
    assert repr(day(pipe)[0]) == repr({"zip": "12345", "price": 3.0, "count": None, "extra": "x"})
    put("data/3.csv", "zip,price,count\n1,2,many\n1,2,few\n")
    with pytest.raises(StageError, match="column \"count\" holds 'many', which is not int64"):
        day(pipe)
    pipe = Pipeline(sources.csv("data", incremental=True, types={"count": "str"}))
    assert [row["count"] for row in day(pipe, accept_changes=True)] == ["many", "few"]


def test_parquet_files_of_all_days_are_one_table():
    def arrive(folder, **columns):
        os.makedirs(f"data/{folder}")
        pq.write_table(pa.table(columns), f"data/{folder}/rows.parquet")
        return day(Pipeline(sources.parquet("data", incremental=True)))

    arrive("shop=x1", price=[1.5], note=["a"])
    assert repr(arrive("shop=2", price=[2])) == repr([{"price": 2.0, "note": None, "shop": "2"}])
    with pytest.raises(DefinitionError, match='"price" is double in the earlier files but string in'):
        arrive("shop=3", price=["free"])


def test_images_keep_their_labels():
    pipe = Pipeline(sources.images("data", incremental=True))
    put("data/cat/1.png", b"1")
    put("data/dog/2.png", b"2")
    assert [row["label"] for row in day(pipe)] == [0, 1]
    shutil.rmtree("data/cat")
    put("data/dog/0.png", b"3")
    assert [(row["data"], row["label"]) for row in day(pipe)] == [(b"3", 1)]


def write_with(sink):
    return lambda path, n: Pipeline([{"id": n}]).write(sink(path)).run_sync()


def write_arrow(path, n):
    with pa.ipc.new_file(path, (table := pa.table({"id": [n]})).schema) as file:
        file.write(table)


def write_tar(path, n):
    put(f"sample/{n}.txt", str(n))
    shutil.make_archive(path.removesuffix(".tar"), "tar", "sample", f"{n}.txt")


WRITERS = {
    "arrow": ("arrow", write_arrow, {}),
    "files": ("bin", lambda path, n: put(path, str(n)), {}),
    "json": ("json", lambda path, n: put(path, f'[{{"id": {n}}}]'), {}),
    "msgpack": ("msgpack", write_with(sinks.msgpack), {}),
    "numpy": ("npy", lambda path, n: np.save(path, [n]), {}),
    "text": ("txt", lambda path, n: put(path, f"{n}\n"), {}),
    "tfrecord": ("tfrecord", write_with(sinks.tfrecord), {}),
    "tokens": ("npy", lambda path, n: np.save(path, [n, n]), {"length": 2}),
    "webdataset": ("tar", write_tar, {}),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_file_source_gives_new_files_new_keys(kind, shuffle):
    suffix, write, options = WRITERS[kind]
    source = getattr(sources, kind)("data", incremental=True, **options)
    pipe = Pipeline(source, shuffle=shuffle).map(lambda item, rng: repr([item, rng.random()]), workers=2)
    os.mkdir("data")
    given = []
    for numbers in ([5], [3, 7], [], [1]):
        for number in numbers:
            write(f"data/{number}.{suffix}", number)
        given += (today := day(pipe))
        assert len(today) == len(numbers)
    with pipe.open() as run:
        assert sorted(run) == sorted(given)
    assert len({text.rpartition(" ")[2] for text in given}) == 4


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (new_rows(epochs=2), "takes no epochs"),
        (new_rows(shard=(0, 2)), "runs on one host"),
        (new_rows(lanes=2), "runs on one host"),
        (new_rows().cache(), "no cache after it"),
        (Pipeline(sources.concat([new_rows()])), "must be the main pipeline's own"),
    ],
)
def test_what_cannot_be_incremental_is_refused(pipe, message):
    put("data/a.jsonl", [1])
    with pytest.raises(DefinitionError, match=message):
        day(pipe)


def test_a_lost_or_damaged_list_is_an_error_and_a_damaged_checkpoint_is_not():
    pipe = new_rows().write(sinks.jsonl("out/"))
    for number in range(2):
        put(f"data/{number}.jsonl", [number])
        pipe.run_sync(run_dir="run")
    written = [content for _, content in parts().values()]
    put(max(Path("run/checkpoints").glob("*/checkpoint.msgpack")), b"damaged")
    with pytest.warns(UserWarning, match="going back"):
        pipe.run_sync(run_dir="run")
    assert [content for _, content in parts().values()] == written
    for file in Path("run/files").iterdir():
        put(file, file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"the list of files .* is cut short"):
        pipe.run_sync(run_dir="run")
    shutil.rmtree("run/files")
    with pytest.raises(CheckpointError, match="no telling which files are new"):
        pipe.run_sync(run_dir="run")
