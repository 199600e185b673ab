import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from pipeline.formats import protowire
from pipeline.formats.protowire import MessageParser, WireError

int64 = st.integers(-(2**63), 2**63 - 1)
parse_event = MessageParser(Event={"time": (1, "double"), "step": (2, "int64"), "text": (3, "string")}).parse
TENSOR = {"floats": (5, "repeated float"), "integers": (10, "repeated int64")}
parse_tensor = MessageParser(Tensor=TENSOR).parse


@given(st.floats(allow_nan=False), int64, st.text(max_size=200))
def test_fields_agree_with_protobuf_both_ways(wall_time, step, text):
    theirs = Event(wall_time=wall_time, step=step, file_version=text)
    ours = protowire.double_field(1, wall_time) + protowire.int_field(2, step)
    assert Event.FromString(ours + protowire.bytes_field(3, text.encode())) == theirs
    message = parse_event(theirs.SerializeToString())
    assert (message.time, message.step, message.text) == (wall_time, step, text)


@given(st.lists(int64), st.lists(st.floats(width=32, allow_nan=False)))
def test_packed_lists(integers, floats):
    message = parse_tensor(TensorProto(int64_val=integers, float_val=floats).SerializeToString())
    assert message.integers == integers
    assert message.floats == floats
    assert parse_tensor(protowire.bytes_field(10, protowire.pack_varints(integers))).integers == integers


@pytest.mark.parametrize("bits", range(7, 64, 7))
def test_each_length_of_varint(bits):
    for number in (2**bits - 1, 2**bits):
        encoded = TensorProto(uint64_val=[number]).SerializeToString()
        assert protowire.bytes_field(17, protowire.varint(number)) == encoded
        assert protowire.read_varint(encoded, 3) == (number, len(encoded))


def test_lists_may_be_unpacked_or_in_pieces():
    integers = protowire.int_field(10, -1) + protowire.bytes_field(10, b"\x02\x03")
    floats = b"\x2d" + struct.pack("<f", 0.5) + protowire.bytes_field(5, struct.pack("<f", 2))
    message = parse_tensor(integers + floats)
    assert message.integers == [-1, 2, 3]
    assert message.floats == [0.5, 2]


def test_absent_and_mistyped_fields_have_defaults():
    message = parse_event(protowire.int_field(1, 5))
    assert (message.time, message.step, message.text) == (0, 0, "")


@pytest.mark.parametrize(
    "data", [b"\x08", b"\x08" + b"\xff" * 11, b"\x0a\x05ab", b"\x09abc", b"\x0f", b"\x00\x00", b"\x80"]
)
def test_malformed_messages_are_refused(data):
    with pytest.raises(WireError, match="not a protobuf message"):
        parse_event(data)


def test_a_number_past_64_bits_is_refused():
    with pytest.raises(OverflowError, match="64 bits"):
        protowire.varint(2**64)


@given(st.binary(max_size=30))
def test_any_bytes_decode_or_raise_wire_error(data):
    with contextlib.suppress(WireError):
        parse_tensor(data)
