import json
import os
import subprocess
import sys

PLUGIN = """
import json
from pipeline import register
from pipeline.extend import Block, ItemStage, OnePath, Reader, RowKeys, Sink, Source, Writer, rows_of

@register
class Letters(Source, kind="letters"):
    word: str

    def open(self, context):
        word = self.word

        class Spelling(Reader):
            def read(self, epoch, state):
                start = state or 0
                keys = RowKeys(context.name, range(start, len(word)), epoch)
                yield Block(list(word[start:]), keys, lambda i: start + i)

        return Spelling()

@register
class Repeat(ItemStage, kind="repeat"):
    times: int

    def function(self):
        return lambda item: item * self.times

@register
class OneList(Sink, kind="one_list"):
    path: OnePath

    def open(self, state, context):
        rows, path = state or [], self.path

        class Listing(Writer):
            def write(self, data, keys):
                rows.extend(rows_of(data))

            def prepare(self, final):
                return list(rows)

            def commit(self):
                with open(path, "w") as file:
                    json.dump(rows, file)

        return Listing()
"""


def test_an_installed_package_adds_a_source_a_stage_and_a_sink(tmp_path):
    site = tmp_path / "site"
    (site / "spelling-1.0.dist-info").mkdir(parents=True)
    (site / "spelling.py").write_text(PLUGIN)
    (site / "spelling-1.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: spelling\nVersion: 1.0\n"
    )
    (site / "spelling-1.0.dist-info/entry_points.txt").write_text("[pipectl]\nspelling = spelling\n")
    (tmp_path / "job.yaml").write_text(
        "source: {letters: abc}\nstages: [{repeat: 2, workers: 2}]\nsink: {one_list: out.json}\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run(
        [sys.executable, "-m", "pipeline", "run", "job.yaml"], cwd=tmp_path, env=environment, check=True
    )
    assert json.loads((tmp_path / "out.json").read_text()) == ["aa", "bb", "cc"]
