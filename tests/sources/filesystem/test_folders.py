"""Which files a folder, a glob or braces stand for, and in which order."""

import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from pipeline import DefinitionError, sources

everywhere = pytest.mark.parametrize("store", ["local", "memory"], indirect=True)


@pytest.fixture
def texts(store, read):
    """Saves files that each hold their own name, and reads them back through `path`."""

    def texts(names, path="", **options):
        for name in names:
            store.put(name, name.encode())
        return [item["text"] for item in read(sources.text(f"{store.url}/{path}", **options))]

    return texts


@everywhere
@pytest.mark.parametrize("path", ["", "**/*.txt"])
def test_names_with_an_underscore_are_data_unless_they_are_bookkeeping(texts, path):
    data = ["_background_/b.txt", "_x9.txt", "a.txt"]
    other = ["_temporary/0/c.txt", "__MACOSX/a.txt", "._a.txt", ".ipynb_checkpoints/a.txt", "_SUCCESS"]
    assert texts(data + other, path) == data


@everywhere
@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("[raw] data/*.txt", ["[raw] data/a.txt"]),
        ("[rw] data/*.txt", ["r data/a.txt"]),
        ("{val,train}.txt", ["val.txt", "train.txt"]),
        ("{r data,[raw] data}/{a,a}.txt", ["r data/a.txt"] * 2 + ["[raw] data/a.txt"] * 2),
        ("{y-09,y}*", ["y-09.txt", "y-08.txt"]),
        ("{x,y}-{08..09}.txt", ["x-08.txt", "x-09.txt", "y-08.txt", "y-09.txt"]),
        ("{x,val}.txt", ["{x,val}.txt"]),
    ],
)
def test_brackets_and_braces(texts, path, found):
    names = ["[raw] data/a.txt", "r data/a.txt", "train.txt", "val.txt", "{x,val}.txt"]
    assert texts(names + [f"{x}-{n}.txt" for x in "xy" for n in ("08", "09")], path) == found


@pytest.mark.parametrize("braces", ["{0..99999999999999999999999}", "{0..1000}/{0..1000}", "{a,b}" * 2000])
def test_too_many_names_are_refused_before_any_is_made(read, braces):
    with pytest.raises(DefinitionError, match="limit of 1,000,000 names"):
        read(sources.text(f"shard-{braces}.txt"))


@everywhere
@pytest.mark.parametrize(
    "names",
    [
        ["test-00000-of-00001-8c1f3a9b.txt", "train-00000-of-00002-77aa01de.txt"],
        ["README.txt", "en/Dev.txt", "en/Train.txt"],
        ["mnist_test.txt", "mnist_train.txt"],
        ["train2017/a.txt", "val2017/b.txt"],
        ["testset.txt", "trainset.txt"],
        ["xTestData.txt", "xTrainData.txt"],
        ["holdout.txt", "train.txt"],
        ["test_unlabelled.txt", "train_labelled.txt"],
    ],
)
def test_a_folder_of_several_splits_is_refused_but_a_glob_reads_it(texts, names):
    with pytest.raises(DefinitionError, match=r"several splits.*\*\*/\*\.txt"):
        texts(names)
    assert texts(names, "**/*.txt") == names


@everywhere
@pytest.mark.parametrize(
    "names",
    [
        ["train-0.txt", "train-1.txt"],
        ["split=test/a.txt", "split=train/a.txt"],
        ["bus/a.txt", "test_tube/a.txt", "train/a.txt"],
        ["contest.txt", "training.txt", "valley.txt"],
        ["train/dev_notes.txt", "train/other.txt"],
    ],
)
def test_other_uses_of_those_words_are_no_splits(texts, names):
    assert texts(names) == names


@everywhere
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/00000000000000000000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("_spark_metadata/0", "Spark"),
    ],
)
def test_a_table_with_a_log_is_read_only_as_a_list_of_files(store, read, log, kind):
    pq.write_table(pa.table({"n": [1]}), file := io.BytesIO())
    folder = "t/data/day=1" if kind == "Iceberg" else "t/day=1"
    store.put(f"{folder}/a.parquet", file.getvalue())
    store.put(f"t/{log}", b"{}")
    for path in ("", "t", "t/**/*.parquet", folder, f"{folder}/*"):
        with pytest.raises(DefinitionError, match=f"{kind}.*list of its current files"):
            read(sources.parquet(f"{store.url}/{path}"))
    assert read(sources.parquet([f"{store.url}/{folder}/a.parquet"])) == [{"n": 1, "day": 1}]


def test_no_record_comes_twice_from_a_packed_copy(tmp_path, save, read):
    for name in "ab":
        with zipfile.ZipFile(tmp_path / f"{name}.txt.zip", "w") as archive:
            archive.writestr(f"{name}.txt", name)
    save("a.txt", "a")
    assert read(sources.text(tmp_path)) == [{"text": "a"}, {"text": "b"}]
    save("a.txt.gz", gzip.compress(b"a"))
    with pytest.raises(DefinitionError, match="both compressed and not"):
        read(sources.text(tmp_path))


@everywhere
def test_files_are_sorted_by_name_or_by_number(texts):
    assert texts(["9.txt", "10.txt"]) == ["10.txt", "9.txt"]
    assert texts([], sort="number") == ["9.txt", "10.txt"]


def test_numbered_files_are_zipped_only_in_an_order_that_is_settled(tmp_path, save, read):
    numbers = range(1, 13)
    for n in numbers:
        for name in (f"images/{n}.png", f"masks/m{n}.png", f"edges/{n}_edge.png"):
            save(name, str(n))

    def pairs(other, path="images", **options):
        items = read(sources.zip([sources.files(tmp_path / path, **options), other]))
        return [(int(a["data"]), b if type(b) is int else int(b["data"])) for a, b in items]

    for other in (numbers, sources.files(tmp_path / "edges")):
        with pytest.raises(DefinitionError, match=r'12\.png" comes before ".*2\.png".*sort="number"'):
            pairs(other)
    in_step, by_name = [(n, n) for n in numbers], sorted(numbers, key=str)
    assert pairs(numbers, sort="number") == pairs(numbers, "images/{1..12}.png") == in_step
    assert sorted(pairs(by_name, sort="name")) == sorted(pairs(sources.files(tmp_path / "masks"))) == in_step


@everywhere
@pytest.mark.parametrize("path", ["{a,b}/*.{png,jpg,JPG,webp}", "*/*{.png,.jpg}"])
def test_a_list_of_suffixes_is_one_glob(texts, path):
    names = ["a/1.jpg", "a/2.png", "a/3.JPG", "b/1.png"]
    assert texts([*names, "a/4.txt"], path) == names


def test_shards_of_an_earlier_save_are_refused(save, read, tmp_path):
    for name in ("a-0-of-2.txt", "a-1-of-2.txt", "b-0-of-1.txt"):
        save(name, name)
    assert len(read(sources.text(tmp_path))) == 3
    save("a-0-of-1.txt", "old")
    with pytest.raises(DefinitionError, match="two sets of shards"):
        read(sources.text(tmp_path))


@everywhere
def test_the_glob_offered_for_several_splits_takes_every_shard(texts):
    with pytest.raises(DefinitionError, match=r'\*\*/\*\.txt\*"'):
        texts(["test.txt-0-of-1", "train.txt-0-of-2", "train.txt-1-of-2"])


@pytest.mark.parametrize("store", ["local", "http", "s3"], indirect=True)
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_folders_give_their_fields_everywhere(store, read, kind):
    table, file = pa.table({"n": [1]}), io.BytesIO()
    (pq.write_table if kind == "parquet" else feather.write_feather)(table, file)
    for day in (1, 2):
        store.put(f"day={day}/at=9%3A00/a.{kind}", file.getvalue())
    for path in ("", "day={1,2}"):
        rows = read(getattr(sources, kind)(f"{store.url}/{path}", storage_options=store.options))
        assert rows == [{"n": 1, "day": day, "at": "9:00"} for day in (1, 2)]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_an_empty_object_that_marks_a_folder_is_no_file(store, read):
    for name, data in {"a": b"", "a/b": b"", "a/b/c": b"c", "a/empty": b""}.items():
        store.put(name, data)
    items = read(sources.files(f"{store.url}/a", storage_options=store.options))
    assert [item["path"].removeprefix(store.url) for item in items] == ["/a/b/c", "/a/empty"]


@pytest.mark.parametrize(
    ("images", "labels", "apart"),
    [
        ("a.jpg b.jpg c.jpg", "a.png c.png d.png", True),
        ("cat.jpg cat_2.jpg", "cat_2_mask.png cat_mask.png", True),
        ("img_1.jpg img_2.jpg img_3.jpg", "mask_1.png mask_3.png", True),
        ("a.jpg b.png", "a_mask.png b_mask.png", False),
        ("1.jpg 2.jpg", "a.txt b.txt", False),
    ],
)
def test_a_zip_does_not_part_files_of_one_name(tmp_path, save, read, images, labels, apart):
    def pairs(**options):
        branches = [sources.files(tmp_path / folder, **options) for folder in "xy"]
        return [
            (a["data"].decode(), b["data"].decode()) for a, b in read(sources.zip(branches, strict=False))
        ]

    for folder, names in {"x": images, "y": labels}.items():
        for name in names.split():
            save(f"{folder}/{name}", name)
    if apart:
        with pytest.raises(DefinitionError, match="would not be joined with"):
            pairs()
    assert pairs(sort="name" if apart else None) == list(zip(images.split(), labels.split(), strict=False))
