import collections
import json
import time

import anyio
import numpy as np
import pytest

from pipeline import Pipeline, PipelineError, sources
from pipeline.engine.stats import timeline
from pipeline.events import read_events


def pause(x):
    time.sleep(0.002)
    return x


async def fetch(x):
    await anyio.sleep(0.002)
    return x


def load(folder):
    trace = json.loads((folder / "timeline.json").read_text())
    phases = collections.defaultdict(list)
    for event in trace["traceEvents"]:
        phases[event["ph"]].append(event)
    return trace["otherData"], phases


@pytest.mark.device
def test_lanes_arrows_compilations_and_counters(tmp_path):
    pipe = Pipeline(np.arange(64)).map(fetch, workers=3).map(pause, workers=2).map(abs, runner="process")
    pipe = pipe.batch(4).train(lambda state, batch, key: (state + batch.sum(), {}), state=np.int32(0))
    pipe.run_sync(run_dir=tmp_path, timeline=True)
    facts, events = load(tmp_path)
    assert facts == {"format": 1, "dropped_events": 0}
    names = [event["args"]["name"] for event in events["M"]]
    assert {"fetch worker 3", "pause worker 2", "devices", "cpu:0"} <= {
        name.replace("TFRT_CPU_", "cpu:") for name in names
    }
    assert any(name.startswith("worker process ") for name in names)
    spans = collections.Counter((span["name"], span["cat"]) for span in events["X"])
    assert (spans["fetch", "calls"], spans["train", "device"]) == (64, 16 * 4)
    assert any(category == "compile" for _, category in spans)
    assert any(event["name"].endswith("bytes held") for event in events["C"])

    lanes = collections.defaultdict(list)
    for span in sorted(events["X"], key=lambda span: (span["ts"], -span["dur"])):
        lanes[span["tid"]].append(span)
    for lane in lanes.values():
        ends = []
        for span in lane:
            ends = [end for end in ends if end > span["ts"] + 0.005]
            assert not ends or span["ts"] + span["dur"] <= ends[-1] + 0.005, (
                "Perfetto drops overlapping spans"
            )
            ends.append(span["ts"] + span["dur"])

    def enclosing(point):
        return [span for span in lanes[point["tid"]] if 0 <= point["ts"] - span["ts"] <= span["dur"]][-1]

    last = events["f"][-1]["id"]
    route = [enclosing(point) for phase in "stf" for point in events[phase] if point["id"] == last]
    assert [span["name"] for span in route[1:]] == [
        "fetch",
        "pause",
        "abs",
        "batch",
        "transfer for train",
        "train",
    ]
    assert (route[-1]["cat"], route[-1]["args"]["first"]) == ("device", route[-2]["args"]["first"])


def test_a_long_run_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "FIRST_EVENTS", 50)
    monkeypatch.setattr(timeline, "LAST_EVENTS", 100)
    Pipeline(range(600)).map(fetch, workers=50).run_sync(run_dir=tmp_path, timeline=True)
    facts, events = load(tmp_path)
    assert len(events["X"]) + len(events["C"]) == 150 and facts["dropped_events"] > 450
    ranges = [span["args"] for span in events["X"] if span["name"] == "fetch" and "args" in span]
    assert max(each["first"] + each["items"] for each in ranges) == 600


def test_it_is_off_by_default_and_needs_a_folder(tmp_path):
    Pipeline(range(3)).run_sync(run_dir=tmp_path)
    assert not (tmp_path / "timeline.json").exists()
    with pytest.raises(PipelineError, match="needs run_dir"):
        Pipeline(range(3)).run_sync(timeline=True)


def test_the_graph_is_logged_and_a_resume_hides_no_step(tmp_path):
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    pipe = Pipeline(sources.concat([Pipeline(range(4)).map(abs), Pipeline(range(4))])).map(pause)
    for count in (3, 5):
        with pipe.open(run_dir=tmp_path) as run:
            for _ in range(count):
                next(run)
            run.log.scalar("seen", count, step=count)
    assert [event.step for event in read_events(tmp_path, tags="seen")] == [3, 5]
    graphs = [GraphDef.FromString(event.value) for event in read_events(tmp_path, kinds="graph")]
    inputs = {node.name: list(node.input) for node in graphs[1].node}
    assert inputs["pause"] == ["concat"]
    assert len(inputs["concat"]) == 2 and inputs["concat"][0].endswith("/abs")
