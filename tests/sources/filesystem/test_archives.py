"""Compressed streams, tables in archives, and the samples of tar files."""

import bz2
import gzip
import io
import lzma
import shutil
import subprocess
import sys
import tarfile
import zipfile
import zlib

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import DataError, Pipeline, StageError, sources
from pipeline.formats import msgpack_records
from pipeline.formats.framing import frame
from pipeline.sources.filesystem import unpacking
from pipeline.sources.formats import webdataset

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODECS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress, "zstd": zstd.compress}
LINES = [str(n * n) for n in range(20_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, data in (members if isinstance(members, dict) else dict.fromkeys(members, b"1")).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("codec", CODECS)
def test_every_stream_is_read_or_the_file_is_an_error(save, read, read_until_error, codec):
    stream = CODECS[codec](TEXT)
    path = save("a", stream + bytes(70_000) + CODECS[codec](b"") + stream + bytes(4))
    assert [item["text"] for item in read(sources.text(path))] == LINES * 2
    for second in (b"?" + stream[1:], stream[:5] + b"?" * 9 + stream[14:], stream[:-3], stream[:2]):
        items, error = read_until_error(
            sources.text(save("a", stream + second + stream * (len(second) == len(stream))))
        )
        assert f"{codec} data is cut short or damaged" in error.message
        assert len(items) >= len(LINES)


def test_zstd_with_a_long_window(save, read):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = packer.compress(TEXT) + packer.flush()
    with pytest.raises(OSError, match="too much memory"):
        pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
    assert [item["text"] for item in read(sources.text(save("a.txt.zst", data)))] == LINES


@pytest.mark.parametrize("size", [376, 40_056, 24_184])
def test_zlib_records_and_plain_ones_whose_length_looks_like_zlib(tmp_path, save, read, size):
    plain = frame([bytes(size), b"x"])
    for data in (plain, zlib.compress(plain)):
        assert read(sources.tfrecord(save("a", data), raw=True)) == [{"data": bytes(size)}, {"data": b"x"}]
    assert read(sources.text(save("b", "x^2 ≥ 0\n"))) == [{"text": "x^2 ≥ 0"}]


PACKERS = {"zip": zipped, "tar": tar, "tar.gz": lambda members: gzip.compress(tar(members))}


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("inner", [bytes, gzip.compress])
def test_the_one_table_in_an_archive(tmp_path, save, suffix, inner):
    members = {"d/README.md": b"notes", "__MACOSX/d/._a.csv": b"fork", "d/a.csv": inner(b"n\n" + TEXT)}
    save(f"a.csv.{suffix}", PACKERS[suffix](members))
    pipe = Pipeline(sources.csv(tmp_path, shuffle_bytes=100_000))
    with pipe.open() as run:
        first, position = [next(run) for _ in range(9000)], run.position()
    with pipe.open(position=position) as run:
        assert [*first, *run] == [{"n": int(line)} for line in LINES]


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_of_several_tables_says_how_to_pick_one(save, read, suffix):
    path = save(f"a.{suffix}", PACKERS[suffix]({"a.txt": b"a\n", "b.txt": b"b\n"}))
    with pytest.raises(StageError, match="several files") as caught:
        read(sources.text(path, max_errors=1))
    assert read(sources.text(caught.value.message.split('"')[-2])) == [{"text": "a"}]


def test_a_workbook_is_named(save, read_until_error):
    path = save("a.csv", zipped({"[Content_Types].xml": b"", "xl/workbook.xml": b""}))
    assert "Excel workbook" in read_until_error(sources.csv(path))[1].message


@pytest.mark.skipif(not shutil.which("tar") or sys.platform != "linux", reason="needs GNU tar")
@pytest.mark.parametrize(
    "layout", ["--format=gnu", *(f"--sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]
)
def test_sparse_members(tmp_path, save, read, layout):
    expected = np.zeros(60 << 16, np.uint8)
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(len(expected))
        for n in range(1, 50):
            file.seek(n << 16)
            file.write(bytes([n]))
            expected[n << 16] = n
    with open(tmp_path / "b.bin", "wb") as file:
        file.truncate(1 << 20)
    save("b.cls", "7")
    subprocess.run(
        ["tar", "--format=pax", layout, "-Scf", "s.tar", "a.bin", "b.bin", "b.cls"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "s.tar").stat().st_size < 1 << 20
    assert read(sources.webdataset(tmp_path / "s.tar")) == [
        {"__key__": "a", "bin": expected.tobytes()},
        {"__key__": "b", "bin": bytes(1 << 20), "cls": 7},
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["22.05.png", "22.05.cls", "22.06.png", "22.06.cls"],
        ["cat.1.jpg", "cat.2.jpg", "dog.1.jpg", "dog.2.jpg"],
        ["a.jpg", "a.cls", "b.jpg", "b.cls", "j.doe.jpg", "j.doe.cls"],
        ["a.jpg", "a.cls", "a.v2.jpg", "a.v2.cls"],
    ],
)
def test_dots_that_may_belong_to_the_key_are_refused_until_settled(save, read, names):
    path = save("a.tar", tar(names))
    with pytest.raises(StageError, match=r"several dots.*key_ends="):
        read(sources.webdataset(path, max_errors="unlimited"))
    for option, cut in (("last_dot", str.rpartition), ("first_dot", str.partition)):
        keys = [item["__key__"] for item in read(sources.webdataset(path, key_ends=option))]
        assert keys == list(dict.fromkeys(cut(name, ".")[0] for name in names))


@pytest.mark.parametrize(
    "fields",
    [["left.png", "right.png"], ["cam0.jpg", "cam0.txt", "cam1.jpg"], ["0.jpg", "1.jpg", "cls"], ["nii.gz"]],
)
def test_dots_within_fields_are_read(save, read, fields):
    path = save("a.tar", tar([f"{key}.{field}" for key in "ab" for field in fields]))
    assert [list(item) for item in read(sources.webdataset(path))] == [["__key__", *fields]] * 2


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([f"{n}.{end}" for end in ("jpg", "cls") for n in range(40)], "not next to each other"),
        (["1.jpg", "2.jpg", "1.png"], "not next to each other"),
        (["images/1.jpg", "images/2.jpg", "labels/1.txt", "labels/2.txt"], "in different folders"),
        (["image_1.jpg", "label_1.cls"], "named differently"),
    ],
)
def test_members_that_lie_apart_give_no_half_sample(save, monkeypatch, compress, first, names, message):
    monkeypatch.setattr(webdataset, "_SURVEY_BYTES", 8192)
    good = [] if first else [save("a.tar", tar(["x.jpg", "x.cls"]))]
    pipe = Pipeline(sources.webdataset([*good, save("b.tar", compress(tar(names)))], max_errors=99))
    items = []
    with pytest.raises(StageError, match=message), pipe.open() as run:
        items.extend(run)
    assert [item["__key__"] for item in items] == ["x"] * len(good)


def test_optional_members_and_repeated_samples_are_read(save, read):
    path = save("a.tar", tar(["a.jpg", "a.cls", "b.jpg", "c.png", "c.cls"]) * 2)
    assert [item["__key__"] for item in read(sources.webdataset(path))] == list("abcabc")


def test_running_out_of_memory_is_not_set_aside_as_damage(save, read, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setitem(webdataset._DECODERS, "cls", exhausted)
    monkeypatch.setattr(unpacking, "_decompressor", lambda _: exhausted)
    for source, data in ((sources.webdataset, tar(["a.cls"])), (sources.text, gzip.compress(TEXT))):
        with pytest.raises(StageError, match="MemoryError") as caught:
            read(source(save("a", data), max_errors="unlimited"))
        assert not isinstance(caught.value, DataError)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.msgpack.lz4", pa.compress(b"\2", "lz4", asbytes=True), "LZ4"),
        ("b.msgpack", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
)
def test_what_cannot_be_unpacked_is_an_error(tmp_path, save, read_until_error, name, content, message):
    save("a.msgpack", b"\1")
    save(name, content)
    items, error = read_until_error(sources.msgpack(tmp_path))
    assert items == [1]
    assert message in error.message


def test_parquet_files_joined_end_to_end_are_refused(save, read_until_error):
    pq.write_table(pa.table({"n": [1, 2]}), file := io.BytesIO())
    _, error = read_until_error(sources.parquet(save("a.parquet", file.getvalue() * 2)))
    assert "joined end to end" in error.message


def test_a_readme_is_no_sample(save, read):
    path = save("a.tar", tar(["./README.md", "1.jpg", "1.cls", "LICENSE.txt"]))
    assert read(sources.webdataset(path)) == [{"__key__": "1", "jpg": b"1", "cls": 1}]


@pytest.mark.parametrize(
    "shards",
    [(["1.jpg", "2.jpg"], ["1.cls", "2.cls"]), (["1.cls", "1.jpg", "2.cls"], ["2.jpg", "3.cls", "3.jpg"])],
)
def test_a_sample_in_two_archives_is_refused(save, read, shards):
    paths = [save(f"{n}.tar", tar(names)) for n, names in enumerate(shards)]
    with pytest.raises(StageError, match=r"in \S*0\.tar and .* in \S*1\.tar would be two items"):
        read(sources.webdataset(paths))


def test_huge_records_are_measured_before_they_are_held(save, read, monkeypatch):
    monkeypatch.setattr(webdataset, "_MOST_HELD", 1000)
    monkeypatch.setattr(msgpack_records, "_MOST_HELD", 1000)
    members = {"a.x": TEXT[:10], "a.y": TEXT, "a.z": TEXT[1:], "b.x": b"", "b.y": TEXT[2:], "b.z": b"z"}
    samples = [{"__key__": key, **{field: members[f"{key}.{field}"] for field in "xyz"}} for key in "ab"]
    assert read(sources.webdataset(save("a.tar", tar(members)))) == samples
    records = [1, [TEXT] * 9, TEXT * 9, 2]
    assert read(sources.msgpack(save("a.msgpack", b"".join(map(msgpack.packb, records))))) == records


def test_a_msgpack_value_past_the_limit_is_refused_by_its_header(save, read_until_error):
    content = b"\1\x81\xa1a\xc6" + (1 << 30).to_bytes(4) + bytes(1 << 20)
    items, error = read_until_error(sources.msgpack(save("a.msgpack", content)))
    assert items == [1]
    assert "longer than the limit" in error.message


@pytest.mark.parametrize("inner", ["", "*.txt", "**/*.txt", "a.txt", "./a.txt"])
def test_an_archive_packed_from_the_current_folder(save, read, inner):
    path = save("a.tar", tar({"./a.txt": b"a", "./b.bin": b"b"}))
    assert read(sources.text(f"tar://{inner}::{path}")) == [{"text": "a"}]
