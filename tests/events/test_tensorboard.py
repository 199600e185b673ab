import http.client
import json
import re
import subprocess
import sys

import numpy as np

from pipeline.events import EventLog


def test_tensorboard_serves_every_kind_and_both_graphs(tmp_path, eventually):
    with EventLog(tmp_path / "logs") as log:
        log.graph([("read", "csv", []), ("group", "batch", ["read"])])
        log.graph([("x", "input", []), ("y", "tanh", ["x"])], name="step")
        log.scalar("loss", 0.5, step=1)
        log.histogram("weights", np.arange(9), step=1)
        log.image("digit", np.eye(8), step=1)
        log.video("clip", np.eye(8)[:, None], step=1)
        log.text("note", "**bold**", step=1)

    def get(route):
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
        try:
            connection.request("GET", f"/data/plugin/{route}")
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    command = [sys.executable, "-m", "tensorboard.main", "--logdir", tmp_path / "logs", "--load_fast=false"]
    output = tmp_path / "output"
    with (
        output.open("w") as sink,
        subprocess.Popen([*command, "--host=127.0.0.1", "--port=0"], stdout=sink, stderr=sink) as server,
    ):
        try:
            (port,) = eventually(lambda: re.findall(r"http://127.0.0.1:(\d+)", output.read_text()))
            eventually(lambda: "note" in get("text/tags"))
            assert "<strong>bold</strong>" in json.loads(get("text/text?run=.&tag=note"))[0]["text"]
            assert json.loads(get("scalars/scalars?run=.&tag=loss"))[0][1:] == [1, 0.5]
            buckets = json.loads(get("histograms/histograms?run=.&tag=weights"))[0][2]
            assert sum(count for _, _, count in buckets) == 9
            assert set(json.loads(get("images/tags"))["."]) == {"digit", "clip"}
            assert 'input: "read"' in get("graphs/graph?run=.")
            assert 'op: "tanh"' in get("graphs/graph?run=.&tag=step")
        finally:
            server.terminate()
