import os
import subprocess
import sys

import cloudpickle
import pytest

from pipeline import registry
from pipeline.config.schema import json_schema

MAPPED = "source: {{python: fn:numbers, args: {{count: 2}}}}\nstages: [{{map: '{}'}}]"
MODEL = """
import constants
import parts.deep
from parts.deep import TWICE

def f(item):
    import late
    return constants.N, parts.deep.TWICE, TWICE, late.N
"""


def write_model(project, number):
    project.write("model.py", MODEL)
    project.write("constants.py", f"N = {number}")
    project.write("late.py", "from constants import N")
    project.write("parts/deep.py", "import constants\nTWICE = 2 * constants.N")


def test_two_folders_keep_their_own_modules(project, other_project):
    write_model(project, 1)
    write_model(other_project, 5)
    path = list(sys.path)
    first, second = (each.load(MAPPED.format("model:f")).stages[0].fn for each in (project, other_project))
    assert (second(0), first(0)) == ((5, 10, 10, 5), (1, 2, 2, 1))
    assert sys.path == path and "model" not in sys.modules


def test_functions_reach_a_fresh_process(project, other_project):
    write_model(project, 1)
    write_model(other_project, 5)
    functions = [each.load(MAPPED.format("model:f")).stages[0].fn for each in (project, other_project)]
    code = (
        "import pickle, sys; sys.path[:] = sys.argv[1:]; print([f(0) for f in pickle.load(sys.stdin.buffer)])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *sys.path], input=cloudpickle.dumps(functions), capture_output=True
    )
    assert done.stdout == b"[(1, 2, 2, 1), (5, 10, 10, 5)]\n", done.stderr


def test_a_module_called_pipeline_runs_in_worker_processes(project):
    project.write("pipeline.py", "import os, pipeline, fn\ndef f(item): return fn.add(item), os.getpid()")
    results, pids = zip(*project.items(MAPPED.format("pipeline:f"), "stages.f.runner=process"), strict=True)
    assert results == (1, 2) and os.getpid() not in pids


@pytest.mark.parametrize("name", ["pipeline", "runners", "random"])
def test_a_module_may_share_a_name_with_one_that_it_imports(project, name):
    project.write(
        f"{name}.py",
        """
        import pipeline, random
        from pipeline import sources
        from runners import Queue

        def f(item):
            return pipeline.Pipeline.kind, sources.csv.kind, Queue.__name__, random.Random.__name__
        """,
    )
    project.write("user.py", f"from {name} import f")
    for module in (name, "user"):
        assert project.items(MAPPED.format(f"{module}:f"))[0] == ("pipeline", "csv", "Queue", "Random")


def test_a_module_that_the_program_can_import_is_not_loaded_twice(project, monkeypatch):
    project.write("shared_with_program.py", "def f(item): return item")
    monkeypatch.syspath_prepend(project.folder)
    function = project.load(MAPPED.format("shared_with_program:f")).stages[0].fn
    assert function is sys.modules.pop("shared_with_program").f


def test_installed_modules_paths_and_attributes(project):
    project.write("../lib/tools.py", "class Tools:\n    negative = staticmethod(lambda item: -item)")
    project.write("operator/data.txt", "a folder of data hides no module")
    assert project.items(MAPPED.format("../lib/tools.py:Tools.negative")) == [0, -1]
    assert project.items(MAPPED.format("operator:neg")) == [0, -1]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def f(:", "SyntaxError"),
        ("exit(3)", "Exit: 3"),
    ],
)
def test_a_module_that_fails_is_not_called_missing(project, code, words):
    project.write("broken.py", code.replace("exit", "raise SystemExit"))
    message = project.refusal(MAPPED.format("broken:f"))
    assert message.startswith('p.yaml:2: importing "broken" failed') and words in message


PLUGIN = """
from dataclasses import KW_ONLY
from pipeline import register
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.options import Duration, Function, OnePath

@register
class Stamp(ItemStage, kind="stamp"):
    stamp_file: OnePath
    _: KW_ONLY
    wait: Duration = 1.0
    through: Function = str

    def function(self):
        return lambda item: (self.stamp_file, self.wait, self.through(item))
"""


@pytest.mark.parametrize("installed", [False, True])
def test_a_plugins_kind_needs_no_code_in_the_loader(project, monkeypatch, installed):
    monkeypatch.setitem(registry._kinds, "stage", dict(registry.kinds("stage")))
    text = "source: {python: fn:numbers}\nstages: [{stamp: s.txt, through: fn:add}]\n"
    if installed:
        project.write("../site/stamps.py", PLUGIN)
        project.write("../site/stamps-1.dist-info/METADATA", "Name: stamps\nVersion: 1\n")
        project.write("../site/stamps-1.dist-info/entry_points.txt", "[pipectl]\nstamps = stamps\n")
        monkeypatch.syspath_prepend(project.folder.parent / "site")
        registry._load_plugins.cache_clear()
    else:
        project.write("stamps.py", PLUGIN)
        text += "plugins: [stamps]"
    for _ in range(2):
        assert project.items(text, "stages.stamp.wait=2m")[0] == (str(project.folder / "s.txt"), 120.0, 1)
    assert "stamp" in str(json_schema())
    sys.modules.pop("stamps", None)


def test_the_parser_loads_only_when_it_is_used():
    code = "import pipeline, sys; print('ruamel.yaml' in sys.modules, callable(pipeline.load))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False True\n"
