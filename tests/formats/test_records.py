"""The codecs of msgpack records, of tf.train.Example and of tar."""

import functools
import io
import random
import struct
import tarfile
import tracemalloc

import ml_dtypes
import msgpack
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from pipeline.errors import DataError
from pipeline.formats import msgpack_records
from pipeline.formats.example import decode_example, encode_example
from pipeline.formats.msgpack_records import record_packer, split_records, unpack_record
from pipeline.formats.tar import TarReader
from pipeline.sinks.rows import simpler

ROW = {
    "n": 300,
    "text": "é",
    "words": ["a", "b"],
    "image": np.arange(6, dtype=np.uint8).reshape(2, 3),
    "tokens": np.arange(40) * 99,
    "x": np.float32(1.5),
    "half": np.ones(2, ml_dtypes.bfloat16),
    "none": None,
}
shapes = numpy_st.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
        assert isinstance(found, np.generic) or found.flags.writeable
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    else:
        assert found == expected


def mutations(data, count):
    rng = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(changed))
            changed[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 3]))
        yield bytes(changed)


def count_refusals(read, inputs):
    refusals = 0
    for data in inputs:
        try:
            read(data)
        except DataError:
            refusals += 1
    return refusals


def read_msgpack(data):
    return list(map(unpack_record, split_records(io.BytesIO(data).read)))


dtypes = numpy_st.scalar_dtypes() | numpy_st.unicode_string_dtypes() | numpy_st.byte_string_dtypes()
plain = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text() | st.binary()
leaves = plain | st.floats(allow_nan=False) | numpy_st.arrays(dtypes, shapes) | st.lists(plain, max_size=3)
trees = st.recursive(
    leaves, lambda inner: st.dictionaries(st.text() | st.integers(0, 9), inner), max_leaves=5
)


@settings(max_examples=60)
@given(st.lists(trees, max_size=3), st.integers(1, 40))
def test_msgpack_round_trips_in_blocks_of_any_size(records, block):
    stream = io.BytesIO(b"".join(map(record_packer(simpler), records)))
    found = list(map(unpack_record, split_records(lambda _: stream.read(block))))
    assert_same(dict(enumerate(found)), dict(enumerate(records)))


def test_version_1_stays_readable():
    stored = bytes.fromhex("81a178c70e4e01070092a33c6932910201000200")
    assert_same(unpack_record(stored), {"x": np.array([1, 2], "<i2")})
    assert record_packer(simpler)({"x": np.array([1, 2], "<i2")}) == stored
    stored = bytes.fromhex("0a0e0a0c0a0178 1207 1a05 0a03 010203 c23e 0d 920181a178 92a37c7531 920103")
    assert_same(decode_example(stored), {"x": np.array([[1, 2, 3]], np.uint8)})


def test_small_types_and_scalars_round_trip():
    assert_same(read_msgpack(record_packer(simpler)(ROW))[0], ROW)
    assert_same(decode_example(encode_example(ROW, simpler)), ROW)


def array_record(header, data=b"", version=1):
    header = msgpack.packb(header)
    return msgpack.packb(msgpack.ExtType(78, struct.pack("<BH", version, len(header)) + header + data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xdd\xff\xff\xff\xff\x01", "cut short"),
        (b"\xdd\x3f\xff\xff\xff" * 50, "cut short"),
        (b"\xc6\xff\xff\xff\xff\x01", "cut short"),
        (b"\x01\xc1", "at byte 1 is not msgpack"),
        (b"\x91" * 2000 + b"\x01", "nested more than 1024 deep"),
        (array_record(["<f4", [2**40]]), "has 0 bytes"),
        (array_record(["|O", [1]], bytes(8)), "unknown dtype"),
        (array_record(["|u1", [-1]], b"a"), "shape"),
        (array_record(["<U1", None], b"\xff" * 4), "not a character"),
        (array_record(["|u1", [1]], b"a", version=2), "version 2"),
    ],
    ids=range(10),
)
def test_bad_msgpack_is_refused_without_allocating(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            read_msgpack(data)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_of_a_msgpack_record(monkeypatch):
    monkeypatch.setattr(msgpack_records, "MAX_RECORD", 1000)
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        read_msgpack(msgpack.packb(bytes(1 << 20)))
    with pytest.raises(ValueError, match="limit for a record is 1,000"):
        record_packer(simpler)(np.zeros(1000))


def test_mutated_records_raise_only_data_error():
    assert count_refusals(read_msgpack, mutations(record_packer(simpler)(ROW), 5000)) > 2000
    assert count_refusals(decode_example, mutations(encode_example(ROW, simpler), 5000)) > 2000


features = (
    plain
    | st.lists(st.text(), min_size=1)
    | st.lists(st.binary(), min_size=1)
    | numpy_st.arrays(st.sampled_from(["?", "u1", "i2", "i4", "i8", "u8", "M8[s]"]), shapes)
    | numpy_st.arrays(st.sampled_from(["f2", "f4"]), shapes, elements={"allow_nan": False})
)


@settings(max_examples=80)
@given(st.dictionaries(st.text(), features, max_size=4))
def test_examples_round_trip(row):
    assert_same(decode_example(encode_example(row, simpler)), row)


@functools.cache
def protobuf_example(packed=True):
    """`tf.train.SequenceExample` in Google's own protobuf. An Example is one without feature lists."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")
    optional, repeated = 1, 3
    for name, members in {
        "Bytes": [("value", repeated, 12)],
        "Floats": [("value", repeated, 2)],
        "Ints": [("value", repeated, 3)],
        "Feature": [("bytes", optional, "Bytes"), ("floats", optional, "Floats"), ("ints", optional, "Ints")],
        "Entry": [("key", optional, 9), ("value", optional, "Feature")],
        "Features": [("entry", repeated, "Entry")],
        "Steps": [("step", repeated, "Feature")],
        "ListEntry": [("key", optional, 9), ("value", optional, "Steps")],
        "Lists": [("entry", repeated, "ListEntry")],
        "Example": [("features", optional, "Features"), ("lists", optional, "Lists")],
    }.items():
        message = file.message_type.add(name=name)
        for number, (member, label, kind) in enumerate(members, 1):
            described = {"type": 11, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            field = message.field.add(name=member, number=number, label=label, **described)
            if kind in (2, 3):
                field.options.packed = packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def test_protobuf_reads_our_examples():
    integers = [-(2**63), -1, 0, 127, 128, 2**63 - 1] * 10
    data = encode_example({"i": np.array(integers), "f": [0.5, 2], "t": "é"}, simpler)
    found = {entry.key: entry.value for entry in protobuf_example().FromString(data).features.entry}
    assert list(found) == ["i", "f", "t"]
    assert found["i"].ints.value == integers
    assert found["f"].floats.value == [0.5, 2]
    assert found["t"].bytes.value == ["é".encode()]


@pytest.mark.parametrize("packed", [True, False])
def test_we_read_protobufs_examples(packed):
    integers = [-(2**63), -1, 0, 127, 128, 2**63 - 1] * 10
    given = {
        "many": {"ints": {"value": integers}},
        "one": {"ints": {"value": [7]}},
        "kept": {"ints": {"value": [7]}},
        "float": {"floats": {"value": [0.5]}},
        "empty": {"floats": {}},
        "bytes": {"bytes": {"value": [b"a", b""]}},
        "unset": {},
    }
    message = protobuf_example(packed)(
        features={"entry": [{"key": key, "value": value} for key, value in given.items()]},
        lists={"entry": [{"key": "steps", "value": {"step": [given["bytes"]] * 2}}]},
    )
    expected = {
        "many": np.array(integers),
        "one": 7,
        "kept": np.array([7]),
        "float": np.float32(0.5),
        "empty": np.zeros(0, np.float32),
        "bytes": [b"a", b""],
        "unset": None,
        "steps": [[b"a", b""]] * 2,
    }
    assert_same(decode_example(message.SerializeToString(), lists={"kept"}), expected)


def archive(members, layout=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=layout) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()


def read_tar(data):
    reader = TarReader(io.BytesIO(data))
    return [(member.name, reader.body(member.size)) for member in reader]


@pytest.mark.parametrize("layout", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_names_and_joined_archives(layout):
    members = [("a", b""), ("d" * 120 + "/é.txt", bytes(512)), ("b", b"\xff" * 513)]
    assert read_tar(archive(members, layout) * 2) == members * 2


def test_a_tar_cut_anywhere_is_an_error():
    data = archive([("é" * 80, b"a" * 600), ("b", b"b")]).rstrip(b"\0") + bytes(511)
    cuts = [*range(1, len(data), 61), *range(512, len(data) + 1, 512)]
    assert count_refusals(read_tar, (data[:cut] for cut in cuts)) == len(cuts)


def test_mutated_tar_headers_with_right_checksums_raise_only_data_error():
    data, refusals = archive([("é" * 80, b"a" * 600), ("b", b"b")]), 0
    rng = random.Random(0)
    for _ in range(2000):
        changed = bytearray(data)
        header = rng.choice([0, 1024])
        at = rng.choice([header + rng.randrange(124, 136), header + 156, 512 + rng.randrange(12)])
        changed[at] = rng.choice(b"\0\x80\xff 0179-xLg=")
        changed[header + 148 : header + 156] = b" " * 8
        changed[header + 148 : header + 155] = b"%06o\0" % sum(changed[header : header + 512])
        refusals += count_refusals(read_tar, [bytes(changed)])
    assert refusals > 500
