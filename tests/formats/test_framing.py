import io
import struct
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from pipeline.formats.framing import FramingError, RecordReader, frame, masked_crc

PAYLOADS = [b"first", b"second one", b"third"]
SECOND, THIRD = 21, 47


def header(length):
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", masked_crc(packed))


@given(st.lists(st.binary(max_size=40)), st.integers(1, 64))
def test_records_match_tensorboards_and_read_back_at_any_block_size(payloads, block_size):
    theirs = io.BytesIO()
    for payload in payloads:
        RecordWriter(theirs).write(payload)
    assert frame(payloads) == theirs.getvalue()
    assert list(RecordReader(io.BytesIO(frame(payloads)), block_size=block_size)) == payloads


@pytest.mark.parametrize("end", range(SECOND + 1, THIRD))
def test_a_cut_is_located_and_the_record_is_read_once_whole(end, tmp_path):
    data, path = frame(PAYLOADS), tmp_path / "records"
    path.write_bytes(data[:end])
    with path.open("rb") as stream:
        reader, seen = RecordReader(stream), []
        with pytest.raises(FramingError, match=f"record 1 at byte {SECOND} is cut short") as caught:
            seen.extend(reader)
        assert caught.value.problem == ("cut header" if end < SECOND + 12 else "cut body")
        assert (caught.value.cut, caught.value.index, caught.value.offset) == (True, 1, SECOND)
        with path.open("ab") as appender:
            appender.write(data[end:])
        assert seen + list(reader) == PAYLOADS


def test_every_flipped_bit_is_corruption_and_a_bad_body_costs_one_record():
    for bit in range(SECOND * 8, THIRD * 8):
        data = bytearray(frame(PAYLOADS))
        data[bit // 8] ^= 1 << bit % 8
        reader = RecordReader(io.BytesIO(data))
        with pytest.raises(FramingError, match=f"record 1 at byte {SECOND} is corrupt") as caught:
            list(reader)
        assert not caught.value.cut
        if bit // 8 < SECOND + 12:
            assert caught.value.problem == "bad header"
        else:
            assert caught.value.problem == "bad body"
            assert list(reader) == [b"third"]


@pytest.mark.parametrize(("length", "problem"), [(2**62, "too long"), (2**31 - 1, "cut body")])
def test_a_claimed_length_is_not_allocated(length, problem, tmp_path):
    (tmp_path / "records").write_bytes(header(length) + b"little")
    tracemalloc.start()
    try:
        with (tmp_path / "records").open("rb") as stream, pytest.raises(FramingError) as caught:
            list(RecordReader(stream))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert caught.value.problem == problem
    assert peak < 2**21


def test_reading_goes_on_from_a_saved_place():
    stream = io.BytesIO(frame(PAYLOADS))
    stream.seek(SECOND)
    reader = RecordReader(stream, offset=SECOND, index=1)
    assert next(iter(reader)) == b"second one"
    assert (reader.offset, reader.index) == (THIRD, 2)


def test_tensorflows_own_file(samples):
    data = (samples / "tfrecord/example.tfrecord").read_bytes()
    payloads = list(RecordReader(io.BytesIO(data)))
    assert len(payloads) == 4
    assert frame(payloads) == data
