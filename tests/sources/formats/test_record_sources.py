import io
import json
import random
import tarfile

import msgpack
import numpy as np
import pytest

from pipeline import Pipeline, sinks, sources
from pipeline.errors import DataError
from pipeline.formats.framing import frame
from pipeline.formats.protowire import bytes_field, pack_varints

pytestmark = pytest.mark.filterwarnings("ignore:.*set aside:pipeline.errors.PipelineWarning")


def read(source, **options):
    with Pipeline(source, **options).open() as run:
        return list(run)


def example(**features):
    """An Example of integers as TensorFlow writes it, without notes."""
    entries = [
        bytes_field(1, name.encode()) + bytes_field(2, bytes_field(3, bytes_field(1, pack_varints(values))))
        for name, values in features.items()
    ]
    return bytes_field(1, b"".join(bytes_field(1, entry) for entry in entries))


def pack(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
            else:
                info.type = tarfile.DIRTYPE if data is None else tarfile.LNKTYPE
                info.linkname = data or ""
                tar.addfile(info)
    return path


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
@pytest.mark.parametrize("kind", ["msgpack", "tfrecord"])
def test_batches_round_trip_through_a_folder(kind, compression, tmp_path):
    data = {
        "image": np.arange(60, dtype=np.uint8).reshape(10, 2, 3),
        "label": np.arange(10, dtype=np.int32),
        "score": np.linspace(0, 1, 10, dtype=np.float32),
        "one": np.arange(10)[:, None],
    }
    sink = getattr(sinks, kind)(tmp_path, part_rows=4, compression=compression)
    Pipeline(data).batch(3, last="pad").write(sink).run_sync()
    with Pipeline(getattr(sources, kind)(tmp_path)).batch(10).open() as run:
        (batch,) = run
    assert list(batch) == list(data)
    for name, array in data.items():
        np.testing.assert_array_equal(batch[name], array, strict=True)


@pytest.fixture(params=["msgpack", "tfrecord", "webdataset"])
def numbered(request, tmp_path):
    """A kind of source, and a file of the records 0 to 29 with their number in `id`."""
    path = tmp_path / "data"
    if request.param == "webdataset":
        members = [(f"{'é' * i}/k.{end}", b"%d" % i) for i in range(30) for end in ("id", "bin")]
        pack(path, members)
    elif request.param == "tfrecord":
        path.write_bytes(frame(example(id=[i]) for i in range(30)))
    else:
        path.write_bytes(b"".join(msgpack.packb({"id": i}) for i in range(30)))
    return getattr(sources, request.param), path


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_from_cursors(numbered, shuffle):
    kind, path = numbered
    pipe = Pipeline(kind(path, shuffle_bytes=100), shuffle=shuffle)
    with pipe.open() as run:
        steps = [(item["id"], run.position()) for item in run]
    order = [number for number, _ in steps]
    assert sorted(order) == list(range(30))
    for done in (1, 2, 15, 29, 30):
        with pipe.open(position=steps[done - 1][1]) as run:
            assert [item["id"] for item in run] == order[done:]


def test_a_damaged_file_raises_only_data_error(numbered):
    kind, path = numbered
    data, rng, refused = path.read_bytes().rstrip(b"\0"), random.Random(0), 0
    for _ in range(15):
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.randbytes(2) + data[at + rng.randrange(3) :])
        try:
            read(kind(path))
        except DataError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 5


SIZE = len(frame([example(id=[0])]))


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("damage", "cause", "kept"),
    [
        (lambda data: data[: SIZE + 5], "cut short", [10]),
        (lambda data: data[: SIZE + 15], "cut short", [10]),
        (flip(SIZE + 1), "length does not match", [10]),
        (flip(SIZE + 15), "data does not match", [10, 12]),
    ],
)
async def test_a_bad_tfrecord_between_two_good_files(damage, cause, kept, tmp_path):
    for part in range(3):
        data = frame(example(id=[10 * part + i]) for i in range(3))
        (tmp_path / f"{part}.tfrecord").write_bytes(damage(data) if part == 1 else data)
    seen = []
    with pytest.raises(DataError, match=rf"1\.tfrecord row 1: record 1 at byte {SIZE} .*{cause}"):
        async with Pipeline(sources.tfrecord(tmp_path)).open() as run:
            async for item in run:
                seen.append(item["id"])
    assert seen == [0, 1, 2, 10]
    async with Pipeline(sources.tfrecord(tmp_path, max_errors=1)).open(run_dir=tmp_path / "run") as run:
        assert [item["id"] async for item in run] == [0, 1, 2, *kept, 20, 21, 22]
    assert len((tmp_path / "run/rejected.jsonl").read_text().splitlines()) == 1


def test_tfrecord_options(tmp_path):
    path = tmp_path / "a.tfrecord"
    records = [example(id=[0], tokens=[5]), example(id=[1], tokens=[5, 6])]
    path.write_bytes(frame(records))
    first = read(sources.tfrecord(path))[0]
    assert (np.shape(first["id"]), np.shape(first["tokens"])) == ((), (1,))
    assert read(sources.tfrecord(path, lists=["id"], fields=["id"]))[1]["id"].tolist() == [1]
    assert read(sources.tfrecord(path, raw=True)) == [{"data": record} for record in records]
    with pytest.raises(DataError, match='no feature "token"; did you mean "tokens"'):
        read(sources.tfrecord(path, fields=["token"]))
    path.write_bytes(frame([b"plain text"]))
    with pytest.raises(DataError, match="raw=True"):
        read(sources.tfrecord(path))
    path.write_text("a,b,c\n1,2,3\n4,5,6\n")
    with pytest.raises(DataError, match="is this a TFRecord file"):
        read(sources.tfrecord(path))


def test_a_tfrecord_feature_is_a_list_in_every_record_or_in_none(tmp_path):
    def write(name, *lists):
        (tmp_path / name).write_bytes(frame([example(id=[0], labels=labels) for labels in lists]))
        return tmp_path / name

    def labels(path, **options):
        return [np.array(row["labels"]).tolist() for row in read(sources.tfrecord(path, **options))]

    assert labels(write("a.tfrecord", [1], [], [2])) == [1, None, 2]
    write("b.tfrecord", [3, 4])
    assert labels(tmp_path) == [[1], [], [2], [3, 4]]
    assert labels(write("soon", *[[1]] * 300, [1, 2], [3]))[-3:] == [[1], [1, 2], [3]]
    late = write("late", *[[1]] * 3000, [1, 2], [3])
    with pytest.raises(DataError, match=r'row 3000: feature "labels" has 2 values.*lists=\["labels"\]'):
        labels(late)
    assert labels(late, lists=["labels"])[-3:] == [[1], [1, 2], [3]]
    assert len(read(sources.tfrecord(late, fields=["id"]))) == 3002


def test_a_bad_msgpack_record_can_be_set_aside(tmp_path):
    path = tmp_path / "a.msgpack"
    path.write_bytes(b"\x01\xa1\xff\x02")
    with pytest.raises(DataError, match=r"a\.msgpack row 1: not a valid msgpack record"):
        read(sources.msgpack(path))
    assert read(sources.msgpack(path, max_errors=1)) == [1, 2]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_webdataset_groups_and_decodes(name, tmp_path):
    array = np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3))
    members = [
        ("v1.0", None),
        ("README", b"no suffix"),
        ("v1.0/a.CLS", b"3\n"),
        ("v1.0/._a.cls", b"resource fork"),
        ("v1.0/a.left.png", b"pixels"),
        ("v1.0/a.json", json.dumps({"k": [1]}).encode()),
        ("v1.0/b.txt", "é".encode()),
        ("v1.0/b.npy", npy(array)),
    ]
    path = pack(tmp_path / name, members)
    first, second = read(sources.webdataset(tmp_path))
    assert first == {"__key__": "v1.0/a", "cls": 3, "left.png": b"pixels", "json": {"k": [1]}}
    assert second["txt"] == "é"
    np.testing.assert_array_equal(second["npy"], array, strict=True)
    assert read(sources.webdataset(path, fields=["cls"], decode=False, max_errors=1)) == [{"cls": b"3\n"}]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("b.cls", b"cat")], "b.cls cannot be decoded .* decode=False"),
        ([("b.npy", npy(np.array([{}])))], "pickled"),
        ([("b.npy", npy(np.zeros(9))[:-8])], "not the size"),
        ([("b.json", b"[" * 100_000)], "RecursionError"),
        ([("b.cls", b"1"), ("b.cls", b"2")], "twice"),
        ([("b.cls", "a.cls")], "is a link"),
    ],
)
def test_a_bad_sample_is_named_or_set_aside(members, message, tmp_path):
    path = pack(tmp_path / "a.tar", [("a.cls", b"0"), *members, ("c.cls", b"2")])
    with pytest.raises(DataError, match=f"row 1: .*{message}"):
        read(sources.webdataset(path))
    assert [item["cls"] for item in read(sources.webdataset(path, max_errors=1))] == [0, 2]


def test_a_tar_cut_between_members_gives_no_half_sample(tmp_path):
    path = pack(tmp_path / "a.tar", [(f"{key}.{end}", b"1") for key in "ab" for end in ("cls", "txt")])
    path.write_bytes(path.read_bytes()[: 3 * 1024])
    with pytest.raises(DataError, match=r"row 1: .*cut short"):
        read(sources.webdataset(path))
    assert read(sources.webdataset(path, max_errors=1)) == [{"__key__": "a", "cls": 1, "txt": "1"}]


def test_samples(samples):
    rows = read(sources.tfrecord(samples / "tfrecord/example.tfrecord"))
    assert [sorted(row) for row in rows] == [["x_byte", "x_float", "x_int"]] * 4
    rows = read(sources.tfrecord(samples / "tfrecord/penguin-train.tfrecord.gz"))
    assert [len(row) for row in rows] == [5] * 234
    rows = read(sources.webdataset(samples / "webdataset/sample.tgz"))
    assert [(row["png"][:4], type(row["cls"])) for row in rows] == [(b"\x89PNG", int)] * 90
