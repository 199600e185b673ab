import csv
import functools
import http.server
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto

from pipeline.errors import DataError
from pipeline.events import (
    Event,
    EventLog,
    EventLogError,
    EventReader,
    Histogram,
    first_event_time,
    read_events,
)
from pipeline.events.export import csv_lines, jsonl_lines
from pipeline.formats.framing import frame

NAME = "events.out.tfevents.1"


def record(step, summary=None):
    summary = summary or Summary(value=[{"tag": "loss", "simple_value": step}])
    return frame([event_pb2.Event(wall_time=100 + step, step=step, summary=summary).SerializeToString()])


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def steps(events):
    return [event.step for event in events]


def tensor(proto, plugin=""):
    return Summary(
        value=[{"tag": "t", "tensor": proto, "metadata": {"plugin_data": {"plugin_name": plugin}}}]
    )


@pytest.mark.parametrize(("name", "count"), [("pytorch", 100), ("tf2-summary", 20), ("tf2-keras", 83)])
def test_other_writers_logs_read_as_tensorboard_reads_them(samples, name, count):
    (path,) = (samples / "tfevents" / name).iterdir()
    loaded = list(EventFileLoader(str(path)).Load())
    theirs = [(event, value) for event in loaded for value in event.summary.value]
    ours = list(read_events(path.parent, kinds="all"))
    assert len(ours) == count
    for event, (source, value) in zip(ours, theirs, strict=True):
        tag = value.tag.replace("__run_graph__", "graph")
        assert (event.tag, event.step, event.wall_time) == (tag, source.step, source.wall_time)
        expected = make_ndarray(value.tensor)
        if event.kind == "histogram":
            edges, counts = event.value.edges, event.value.counts
            np.testing.assert_array_equal(np.float32([edges[:-1], edges[1:], counts]).T, expected)
        else:
            assert event.value == expected.item()
    assert first_event_time(path) == loaded[0].wall_time


@pytest.mark.parametrize(
    ("summary", "kind", "expected"),
    [
        (scalar_pb("t", 0.5), "scalar", [0.5]),
        (histogram_pb("t", [0, 1, 4], buckets=2), "histogram", [Histogram((0, 2, 4), (2, 1))]),
        (text_pb("t", "é"), "text", ["é"]),
        (text_pb("t", [["a", "b"], ["c", "d"]]), "text", ["a\tb\nc\td"]),
        (tensor(make_tensor_proto([b"1", b"1", b"one", b"two"]), "images"), "image", [b"one", b"two"]),
        (tensor(make_tensor_proto([[b"wav", b"label"]]), "audio"), "audio", [b"wav"]),
        (Summary(value=[{"tag": "t", "audio": {"encoded_audio_string": b"wav"}}]), "audio", [b"wav"]),
        (tensor(make_tensor_proto(np.int64(-3))), "scalar", [-3]),
        (tensor(TensorProto(dtype="DT_HALF", half_val=[0x3E00]), "scalars"), "scalar", [1.5]),
        (tensor(TensorProto(dtype="DT_BFLOAT16", half_val=[0x3FC0]), "scalars"), "scalar", [1.5]),
        (tensor(TensorProto(dtype="DT_FLOAT"), "scalars"), "scalar", [0]),
        (tensor(make_tensor_proto([1, 2], "int32", shape=[4]), "pr_curves"), "tensor", [[1, 2, 2, 2]]),
        (Summary(value=[{"tag": "t", "simple_value": 0}, {"tag": "u", "simple_value": 1}]), "scalar", [0, 1]),
    ],
)
def test_each_way_of_storing_a_value(tmp_path, summary, kind, expected):
    (tmp_path / NAME).write_bytes(record(1, summary))
    events = list(read_events(tmp_path))
    assert {event.kind for event in events} == {kind}
    np.testing.assert_equal([event.value for event in events], expected)


def test_a_tags_plugin_need_be_stated_only_once(tmp_path):
    later = text_pb("t", "b")
    later.value[0].ClearField("metadata")
    (tmp_path / NAME).write_bytes(record(1, text_pb("t", "a")) + record(2, later))
    assert [event.value for event in read_events(tmp_path)] == ["a", "b"]


def test_a_file_cut_at_any_byte_gives_its_whole_records_and_later_the_rest(tmp_path):
    with EventLog(tmp_path, start_step=0) as log:
        for step in range(3):
            log.scalar("loss", step, step=step)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    for end in range(len(data)):
        path.write_bytes(data[:end])
        whole = list(EventFileLoader(str(path)).Load())
        reader = EventReader(tmp_path)
        before = steps(reader.read())
        assert before == [event.step for event in whole if event.summary.value]
        cut = reader.cut
        path.write_bytes(data)
        assert (before + steps(reader.read()), reader.cut) == ([0, 1, 2], [])
    assert len(cut) == 1
    assert f"{path}: record 4 at byte" in cut[0]


@pytest.mark.parametrize(
    ("damaged", "readable", "problem"),
    [
        (flipped(record(2), 20), [1, 3, 4], "is corrupt: its data"),
        (flipped(record(2), 3), [1, 4], "is corrupt: its length"),
        (frame([b"\x08\x01\x0f"]), [1, 3, 4], "is not an event"),
        (record(2, tensor(TensorProto(dtype=1, tensor_content=b"abc"))), [1, 3, 4], "does not fit its shape"),
    ],
)
def test_corruption_is_raised_once_after_all_that_can_be_read(tmp_path, damaged, readable, problem):
    (tmp_path / NAME).write_bytes(record(1) + damaged + record(3))
    (tmp_path / "events.out.tfevents.2").write_bytes(record(4))
    reader, seen = EventReader(tmp_path), []
    with pytest.raises(DataError, match=f"{NAME}: record 1 at byte {len(record(1))} .*{problem}"):
        seen.extend(reader.read())
    assert (steps(seen), reader.cut, steps(reader.read())) == (readable, [], [])


def test_a_file_that_shrinks_is_reported(tmp_path):
    (tmp_path / NAME).write_bytes(record(1) + record(2))
    reader = EventReader(tmp_path)
    assert steps(reader.read()) == [1, 2]
    (tmp_path / NAME).write_bytes(record(1))
    with pytest.raises(DataError, match="shrank"):
        list(reader.read())


def test_leaving_a_read_early_loses_and_repeats_nothing(tmp_path):
    pair = Summary(value=[{"tag": "a", "simple_value": 0}, {"tag": "b", "simple_value": 0}])
    (tmp_path / NAME).write_bytes(record(1, pair) + record(2))
    reader = EventReader(tmp_path)
    assert [next(reader.read()).tag for _ in range(3)] == ["a", "b", "loss"]
    assert list(reader.read()) == []


def test_following_from_before_the_folder_exists_across_files(tmp_path):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        followed = pool.submit(steps, EventReader(tmp_path / "logs").follow(every=0.001, stop=stop))
        try:
            for first in range(0, 300, 100):
                with EventLog(tmp_path / "logs", start_step=first) as log:
                    for step in range(first, first + 100):
                        log.scalar("loss", 1, step=step)
                        log.flush()
        finally:
            stop.set()
    assert followed.result() == list(range(300))


def test_each_resume_replaces_what_came_before_it_in_its_own_run_only(tmp_path, board):
    for number, (run, first, end) in enumerate(
        [("b", 0, 9), ("a", 0, 9), ("a", 6, 9), ("a", 3, 8), ("a", 7, 8)]
    ):
        with EventLog(tmp_path / run, start_step=first) as log:
            for step in range(first, end):
                log.scalar("loss", number, step=step)
    events = list(read_events(tmp_path))
    for run, expected in (("a", [1, 1, 1, 3, 3, 3, 3, 4]), ("b", [0] * 9)):
        ours = [(event.step, event.value) for event in events if event.run == run]
        assert ours == board(tmp_path / run)["loss"] == list(enumerate(expected))


def test_choosing_tags_and_kinds(tmp_path):
    with EventLog(tmp_path / "run[1]") as log:
        for tag in ("train/loss", "eval/loss", "w[0]"):
            log.scalar(tag, 1, step=1)
        log.text("train/note", "x", step=1)

    def tags(**choice):
        return [event.tag for event in read_events(tmp_path / "run[1]", **choice)]

    assert tags(tags="train/*") == ["train/loss", "train/note"]
    assert tags(tags=["w[0]", "eval/loss"]) == ["eval/loss", "w[0]"]
    assert tags(kinds=["text", "mark"]) == ["start", "train/note"]
    with pytest.raises(ValueError, match='did you mean "scalar"'):
        tags(kinds="scalars")


def test_a_missing_log_is_not_an_empty_one(tmp_path):
    with pytest.raises(EventLogError, match="absent does not exist"):
        list(read_events(tmp_path / "absent"))
    with pytest.raises(EventLogError, match="holds no event files"):
        first_event_time(tmp_path)
    with pytest.raises(EventLogError, match="cannot read nosuch://logs"):
        read_events("nosuch://logs")


def test_the_first_events_time_needs_only_the_first_record(tmp_path):
    (tmp_path / NAME).write_bytes(record(5)[:-1])
    assert first_event_time(tmp_path) is None
    (tmp_path / "events.out.tfevents.2").write_bytes(record(7) + b"corrupt" * 10)
    assert first_event_time(tmp_path) == 107


def test_a_growing_log_in_an_object_store(tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    reader = EventReader(folder)
    try:
        store.pipe(f"{folder}/train/{NAME}", record(1) + record(2)[:9])
        assert list(reader.read()) == [Event("loss", 1, 101, 1, "scalar", "train")]
        store.pipe(f"{folder}/train/{NAME}", record(1) + record(2))
        assert steps(reader.read()) == [2]
    finally:
        store.rm(folder, recursive=True)


def test_a_log_on_a_web_server(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / NAME).write_bytes(b"".join(map(record, range(90))))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever, 0.01)
        try:
            url = f"http://127.0.0.1:{server.server_port}/logs/"
            reader = EventReader(url)
            assert steps(reader.read()) == steps(read_events(url + NAME)) == list(range(90))
            with pytest.raises(EventLogError, match="range requests"):
                (tmp_path / "logs" / NAME).write_bytes(b"".join(map(record, range(91))))
                list(reader.read())
            assert first_event_time(url) == 100
        finally:
            server.shutdown()


def test_exports():
    given = [
        ("scalar", float(np.float32(0.3)), 0.3),
        ("scalar", 2.0**40, 2.0**40),
        ("scalar", -math.inf, "-Infinity"),
        ("text", 'a,"b"\rc', 'a,"b"\rc'),
        ("image", b"\x89PNG", "iVBORw=="),
        ("histogram", Histogram((0, 1), (2,)), {"edges": [0, 1], "counts": [2]}),
        ("tensor", np.array([[math.nan, 1]]), [["NaN", 1.0]]),
    ]
    events = [Event("t", 1, 2.5, value, kind) for kind, value, _ in given]
    rows = [json.loads(line, parse_constant=pytest.fail) for line in jsonl_lines(events)]
    assert rows[0] == {"run": ".", "tag": "t", "step": 1, "wall_time": 2.5, "kind": "scalar", "value": 0.3}
    assert [row["value"] for row in rows] == [plain for _, _, plain in given]
    table = list(csv.DictReader(csv_lines(events)))
    assert table[0] == {name: str(cell) for name, cell in rows[0].items()}
    for row, (_, _, plain) in zip(table, given, strict=True):
        assert row["value"] == (plain if isinstance(plain, str) else json.dumps(plain))
