"""What counts as a change to a stage's code, through resumes and disk caches."""

import argparse
import collections
import dataclasses
import decimal
import functools
import gc
import itertools
import logging
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import threading
import types
import weakref

import numpy as np
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline


def load(source):
    names = {"__name__": "job"}
    exec(textwrap.dedent(source), names)
    return Pipeline(range(1, 5)).map(names["f"], name="f")


def position_after(pipe, count=2):
    with pipe.open() as run:
        list(itertools.islice(run, count))
        return run.position()


SETTINGS = {
    "item of a dict": "C = {'k': K}\ndef f(x): return x * C['k']",
    "whole dict": "C = {'k': K}\ndef f(x): return x * C.get('k')",
    "list": "C = [K]\ndef f(x): return x * C[0]",
    "set": "C = {K}\ndef f(x): return x * max(C)",
    "long dict": "C = {n: 1 for n in range(999)} | {500: K}\ndef f(x): return x * max(C.values())",
    "array": "import numpy as np\nC = np.ones(300_000); C[7] = K\ndef f(x): return x * int(C.max())",
    "beside a counter": "C = {'k': K, 'n': 0}\ndef f(x):\n C['n'] += 1\n return x * C['k']",
    "class attribute": "class C: k = K\ndef f(x): return x * C.k",
    "private attribute": "import abc\nclass F(abc.ABC):\n _k = K\n"
    " def __call__(s, x): return x * s._k\nf = F()",
    "fitted": "class F:\n def fit(s): s.k = k; return s\n def __call__(s, x): return x * s.k\n"
    "k = K; f = F().fit(); del k",
    "slots": "class C:\n __slots__ = 'k',\nc = C(); c.k = K\ndef f(x): return x * (lambda c: c.k)(c)",
    "native state": "import re\nC = re.compile('a' * K)\ndef f(x): return x * len(C.pattern)",
    "default": "def f(x, k=K): return x * k",
    "decorator": "import functools\ndef by(k):\n def wrap(g):\n"
    "  return functools.wraps(g)(lambda x: g(x) * k)\n"
    " return wrap\n@by(K)\ndef f(x): return x",
    "table of functions": "T = {'a': lambda x: x * K}\ndef f(x): return next(iter(T.values()))(x)",
    "property": "class C:\n @property\n def k(s): return K\nc = C()\ndef f(x): return x * c.k",
    "generator expression": "C = [K]\ndef f(x): return sum(x for _ in range(1) for _ in range(C[0]))",
    "dict with attributes": "class D(dict): __getattr__ = dict.__getitem__\n"
    "C = D(k=K)\ndef f(x): return x * C.k",
    "dict that is added to": "C = {'k': K}\ndef f(x): C.setdefault(x, 0); return x * C['k']",
    "keys of a dict": "C = {K: 0}.keys()\ndef f(x): return x * max(C)",
    "many functions": "T = [lambda x: x * K for _ in range(300)]\ndef f(x): return T[x](x)",
    "registry": "class B:\n R = []\n def __init_subclass__(c): B.R.append(c)\nclass C(B): k = K\n"
    "def f(x): return x * B.R[0].k",
    "order of categories": "import pandas as pd\nC = pd.Series(pd.Categorical([9], [*range(K), 9]))\n"
    "def f(x): return x * int(C.cat.codes[0])",
    "looked up by name": "def g(x): return x * K\ndef f(x): return globals()['g'](x)",
    "method named like a library's": "import json\nclass C:\n def load(s, k): s.k = k\n"
    "c = C(); c.load(K)\ndef f(x): return x * c.k if x else json.load(x)",
    "method named like a dict's": "class C:\n def update(s, k): s.k = k\n"
    "c = C(); c.update(K)\ndef f(x): row = {}; row.update(a=1); return x * c.k",
    "method of a member of an enum": "import enum\nclass E(enum.Enum):\n a = 1\n def k(s): return K\n"
    "e = E.a\ndef f(x): return x * e.k()",
    "library's function in a class": "import statistics as s\nclass C: g = [s.mean, s.median][K - 2]\n"
    "def f(x): return x * int(C.g([0, 3, 3]))",
    "field of a Pydantic model": "import pydantic\nclass C(pydantic.BaseModel): k: int = K\n"
    "def f(x): return x * C().k",
    "Abseil flag": "from absl import flags\nF = flags.FlagValues()\n"
    "flags.DEFINE_integer('k', K, '', flag_values=F); F(['job'])\ndef f(x): return x * F.k",
}


@pytest.mark.parametrize("source", SETTINGS.values(), ids=SETTINGS)
def test_a_changed_setting_is_refused_on_a_resume_and_rebuilds_a_cache(source, tmp_path, items):
    def build(k):
        return load(source.replace("K", str(k)))

    position = position_after(build(2))
    assert items(build(2), position=position) == [6, 8]
    with pytest.raises(CheckpointError, match="the code of f has changed"):
        items(build(3), position=position)
    assert [items(build(k).cache(tmp_path))[0] for k in (2, 3, 2)] == [2, 3, 2]
    assert len(list(tmp_path.iterdir())) == 2


STATE = {
    "counter": "n = 0\ndef f(x):\n global n\n n += 1\n return x",
    "list": "seen = []\ndef f(x): seen.append(x); return x",
    "tally": "import collections\nn = collections.Counter()\ndef f(x): n[str(x)] += 1; return x",
    "memo": "M = {}\ndef f(x):\n if x not in M: M[x] = x\n return M[x]",
    "nested": "S = {}\ndef f(x): S.setdefault('a', []).append(x); return x",
    "default": "def f(x, memo={}): return memo.setdefault(x, x)",
    "lazy model": "import sqlite3\nM = None\ndef model():\n global M\n"
    " M = M or sqlite3.connect(':memory:', check_same_thread=False)\ndef f(x): model(); return x",
    "attributes": "class F:\n def __init__(s): s.n = 0\n def tick(s): s.n += 1; s.last = object()\n"
    " def __call__(s, x): s.tick(); return x\nf = F()",
    "meter": "class M:\n n = 0\n def update(s): s.n += 1\nm = M()\ndef f(x): m.update(); return x",
    "cached property": "import functools, os\nclass F:\n @functools.cached_property\n"
    " def m(s): return os.urandom(4)\n def __call__(s, x): s.m; return x\nf = F()",
    "buffer": "import numpy as np\nB = np.zeros(2, int)\ndef f(x): B[:] = x; return int(B[0])",
    "lock and logger": "import logging, threading, itertools\n"
    "L, log, n = threading.Lock(), logging.getLogger('a'), itertools.count()\n"
    "def f(x):\n with L: log.debug(next(n))\n return x",
}


@pytest.mark.parametrize("source", STATE.values(), ids=STATE)
def test_what_a_run_itself_changes_is_no_change(source, tmp_path, items):
    pipe = load(source)
    assert items(pipe.cache(tmp_path)) == items(pipe.cache(tmp_path)) == [1, 2, 3, 4]
    assert len(list(tmp_path.iterdir())) == 1
    position = position_after(pipe)
    assert items(pipe, position=position) == items(load(source), position=position) == [3, 4]


def test_a_change_through_another_name_does_not_stop_a_resume(items):
    pipe = load("seen = []\ndef note(into, x): into.append(x)\ndef f(x): note(seen, x); return x")
    position = position_after(pipe)
    assert items(pipe, position=position) == items(pipe, position=position) == [3, 4]


def test_a_cache_goes_by_what_a_memo_held_at_first(tmp_path, items):
    source = "V = {{1: {}}}\ndef f(x): return V.setdefault(x, 0)"
    assert [items(load(source.format(k)).cache(tmp_path))[0] for k in (5, 6)] == [5, 6]


def test_a_memo_that_was_saved_and_loaded_again_is_no_change(items):
    source = "M = {}\ndef f(x): return M.setdefault(x, x)"
    position = position_after(load(source.format({1: 1})))
    assert items(load(source.format({1: 1, 2: 2})), position=position) == [3, 4]


def test_a_memo_is_not_kept_after_its_pipeline(items):
    def run_with(memo):
        items(Pipeline([0]).map(lambda x: len(memo.setdefault(x, []))))

    watched = weakref.ref(large := np.ones(9))
    run_with({0: large})
    del large
    gc.collect()
    run_with({})
    assert watched() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_programs_log_and_its_other_runs_are_no_inputs(tmp_path, items):
    settings = argparse.Namespace(log=str(tmp_path / "train.log"), runs=str(tmp_path / "runs"))
    pipe = Pipeline(range(4)).map(keep, args={"value": settings})
    (tmp_path / "runs").mkdir()
    with open(settings.log, "a") as log:
        position = position_after(pipe)
        for name in "ab":
            print("starting", file=log, flush=True)
            assert items(pipe.cache(tmp_path / "cache"), run_dir=tmp_path / "runs" / name) == [0, 1, 2, 3]
        assert items(pipe, position=position) == [2, 3]
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_value_set_in_a_module_that_the_function_imports_counts(tmp_path, monkeypatch, items):
    monkeypatch.setitem(sys.modules, "job_settings", settings := types.ModuleType("job_settings"))
    pipe = load("def f(x):\n from job_settings import k\n return x * k")
    settings.k = 2
    position = position_after(pipe)
    assert (items(pipe, position=position), items(pipe.cache(tmp_path))[0]) == ([6, 8], 2)
    settings.k = 3
    assert items(pipe.cache(tmp_path))[0] == 3
    with pytest.raises(CheckpointError, match="the code of f has changed"):
        items(pipe, position=position)


def test_other_weights_in_a_folder_that_args_name_are_refused(tmp_path, items):
    pipe = Pipeline(range(4)).map(keep, args={"value": tmp_path})
    (tmp_path / "model.safetensors").write_text("a")
    (tmp_path / "notes.txt").write_text("a")
    position = position_after(pipe)
    (tmp_path / "notes.txt").write_text("b")
    assert items(pipe, position=position) == [2, 3]
    (tmp_path / "model.safetensors").write_text("b")
    with pytest.raises(CheckpointError, match=r'the file "model\.safetensors"'):
        items(pipe, position=position)


def test_comments_docstrings_and_settings_that_are_not_read_do_not_count(items):
    before = "import argparse\nA = argparse.Namespace(k=2, workers=1)\ndef f(x):\n y = x * A.k\n return y"
    after = """
        import argparse
        A = argparse.Namespace(k=2, workers=8)

        def f(x):
            "Scale it."
            # A comment.
            scaled = (
                x * A.k
            )
            return scaled
    """
    assert items(load(after), position=position_after(load(before))) == [6, 8]


@dataclasses.dataclass
class Settings:
    k: int
    lock: object = dataclasses.field(default_factory=threading.Lock)


class Plain:
    def __init__(self, k):
        self.k = k
        self.log = logging.getLogger("plain")


ARGUMENTS = {
    "namespace": lambda k: argparse.Namespace(k=k),
    "simple namespace": lambda k: types.SimpleNamespace(inner=[Plain(k)]),
    "dataclass": Settings,
    "decimal": decimal.Decimal,
    "pattern": lambda k: re.compile("a" * k),
    "one cell of an array": lambda k: np.where(np.arange(500_000) == 1234, k, 0),
    "closure": lambda k: lambda: k,
    "partial": lambda k: functools.partial(max, k),
    "default dict": lambda k: collections.defaultdict(lambda: k),
    "seeded generator": np.random.default_rng,
    "long text": lambda k: f"a longer text, number {k}",
    "separator": lambda k: {"separator_token": f"Answer{k}:"},
    "padding token": lambda k: {"pad_token": f"<|padding {k}|>"},
}


def keep(x, value):
    return x


@pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
def test_any_object_in_args_is_compared(make, items):
    def build(k):
        return Pipeline(range(4)).map(keep, args={"value": make(k)})

    position = position_after(build(1))
    assert items(build(1), position=position) == [2, 3]
    with pytest.raises(CheckpointError, match=r"keep\.args\.value has changed|k was 1 and is now 2"):
        items(build(2), position=position)
    assert items(build(2), position=position, accept_changes=True) == [2, 3]


@pytest.mark.device
def test_models_and_optimizers_in_args_are_compared(items):
    import flax.linen as nn
    import optax

    for make in (nn.Dense, lambda k: optax.adam(optax.cosine_decay_schedule(1e-3, k))):
        position = position_after(Pipeline(range(4)).map(keep, args={"value": make(1)}))
        assert items(Pipeline(range(4)).map(keep, args={"value": make(1)}), position=position) == [2, 3]
        with pytest.raises(CheckpointError, match=r"keep\.args\.value"):
            items(Pipeline(range(4)).map(keep, args={"value": make(2)}), position=position)


MODELS = {
    "class in the state": "import equinox\nclass M(equinox.Module):\n w: jax.Array\n"
    " def __call__(s): return s.w * K\nstate = M(jax.numpy.ones(()))\nrun = lambda s: s()",
    "setting in the state": "import equinox\nclass M(equinox.Module):\n w: jax.Array\n k: int\n"
    "state = M(jax.numpy.ones(()), K)\nrun = lambda s: s.w * s.k",
    "function in the state": "import optax\nfrom flax.training.train_state import TrainState\n"
    "state = TrainState.create(apply_fn=lambda w: w * K, params={'w': 1.0}, tx=optax.adam(1))\n"
    "run = lambda s: s.apply_fn(s.params['w'])",
    "gradient rule": "g = jax.custom_vjp(lambda w: w)\ng.defvjp(lambda w: (w, None), lambda _, d: (d * K,))\n"
    "state = 1.0\nrun = jax.grad(g)",
    "derived class": "import flax.linen as nn\nclass M(nn.Module):\n def __call__(s, w): return w * K\n"
    "m = nn.remat(M)()\nstate = 1.0\nrun = lambda s: m.apply({}, s)",
}


@pytest.mark.device
@pytest.mark.parametrize("source", MODELS.values(), ids=MODELS)
def test_all_of_a_models_code_counts(source, tmp_path, items):
    def build(k):
        names = {"__name__": __name__}
        exec("import jax\n" + source.replace("K", str(k)), names)
        run, batches = names["run"], Pipeline({"x": np.ones(12)}).batch(4)
        return (
            batches.train(lambda state, batch, key: (state, {"y": run(state)}), state=names["state"]),
            batches.predict(lambda state, batch: {"y": batch["x"] * run(state)}, state=names["state"]),
        )

    position = position_after(build(2)[0])
    assert items(build(2)[0], position=position) == [{"y": 2}]
    with pytest.raises(CheckpointError, match="the code of train has changed"):
        items(build(3)[0], position=position)
    assert [items(build(k)[1].cache(tmp_path))[0]["y"][0] for k in (2, 3, 2)] == [2, 3, 2]
    assert len(list(tmp_path.iterdir())) == 2


def test_args_that_the_function_edits_are_compared_as_they_were_given(items):
    def build(k):
        return Pipeline(range(4)).map(lambda x, table: x * table.setdefault(x, k), args={"table": {3: k}})

    pipe = build(2)
    position = position_after(pipe)
    assert items(pipe, position=position) == items(build(2), position=position) == [4, 6]
    with pytest.raises(CheckpointError, match=r"lambda\.args\.table has changed"):
        items(build(3), position=position)


def test_a_connection_resumes_but_a_cache_needs_a_version(tmp_path, items):
    def build(connection):
        return Pipeline(range(4)).map(keep, args={"value": connection})

    first, second = (sqlite3.connect(":memory:", check_same_thread=False) for _ in range(2))
    assert items(build(second), position=position_after(build(first))) == [2, 3]
    with pytest.raises(DefinitionError, match=r'args\.value of "keep" holds a Connection.*a version'):
        items(build(first).cache(tmp_path))
    assert items(build(first).cache(tmp_path, version=1)) == items(build(first).cache()) == [0, 1, 2, 3]
    first.close()
    second.close()


def test_an_edited_file_that_args_name_is_refused_but_a_log_is_not(tmp_path, items):
    def scaled(x, factor, log):
        with open(log, "a") as file, open(factor) as number:
            file.write("call\n")
            return x * int(number.read())

    factor, log = tmp_path / "factor.txt", tmp_path / "calls.log"
    factor.write_text("2")
    log.touch()
    pipe = Pipeline(range(4)).map(scaled, args={"factor": factor, "log": log})
    position = position_after(pipe)
    assert items(pipe, position=position) == [4, 6]
    factor.write_text("3")
    with pytest.raises(CheckpointError, match=r'the file "factor\.txt"'):
        items(pipe, position=position)


BESIDE = {
    "file": ("data/k.txt", "{}", "k = int((pathlib.Path(__file__).parent / 'data' / 'k.txt').read_text())"),
    "module": ("plugin.py", "k = {}", "k = importlib.import_module(NAME).k; del sys.modules[NAME]"),
}


@pytest.mark.parametrize(("name", "text", "line"), BESIDE.values(), ids=BESIDE)
def test_a_path_or_module_that_the_code_puts_together_counts(name, text, line, tmp_path, monkeypatch, items):
    def build(k, comment=""):
        source = (
            f"import importlib, pathlib, sys\nNAME = 'plugin'\ndef f(x):\n {line}\n return x * k{comment}"
        )
        (tmp_path / "job.py").write_text(source)
        (tmp_path / name).write_text(text.format(k))
        names = {"__name__": "job", "__file__": str(tmp_path / "job.py")}
        exec(compile(source, names["__file__"], "exec"), names)
        return Pipeline(range(1, 5)).map(names["f"])

    (tmp_path / "data").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    position = position_after(build(2))
    assert items(build(2, "  # A comment."), position=position) == [6, 8]
    with pytest.raises(CheckpointError, match="has changed"):
        items(build(30), position=position)
    assert [items(build(k).cache(tmp_path / "cache"))[0] for k in (2, 30)] == [2, 30]


JOB = """
import pathlib, sys
import near
from pipeline import Pipeline

HERE = pathlib.Path(__file__).parent
WORDS = {"a", "b", "c", "d"}

def f(x):
    from late import offset
    print("called", file=sys.stderr)
    return near.scale(x) + offset() + len(WORDS & {"a", "b", "z"}) * HERE.exists()

pipe = Pipeline(range(4)).map(f)
with (pipe.cache("cache").open() if sys.argv[1] == "cache" else pipe.open(run_dir="run")) as run:
    print(next(run) if sys.argv[1] == "resume" else list(run))
"""


def test_other_modules_count_but_not_the_hash_seed_or_the_projects_folder(tmp_path):
    def run(mode, seed="2"):
        command = [sys.executable, "-B", "job.py", mode]
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return done.stdout.strip(), done.stderr

    (folder := tmp_path / "first").mkdir()
    (folder / "job.py").write_text(JOB)
    (folder / "near.py").write_text("def scale(x): return x * 10")
    (folder / "late.py").write_text("def offset(): return 0")
    assert (run("cache", "1")[0], run("resume", "1")[0]) == ("[2, 12, 22, 32]", "2")
    folder = shutil.move(folder, tmp_path / "moved")
    assert (run("cache"), run("resume")[0]) == (("[2, 12, 22, 32]", ""), "12")
    (folder / "near.py").write_text("def scale(x): return x * 20")
    assert "the code of f has changed (scale)" in run("resume")[1]
    assert run("cache")[0] == "[2, 22, 42, 62]"
    (folder / "late.py").write_text("def offset(): return 1")
    assert run("cache")[0] == "[3, 23, 43, 63]"


def test_a_package_installed_with_target_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored-1.0.dist-info/RECORD").write_text("vendored.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def pipe(library, own):
        for name, number in {"vendored": library, "beside_it": own}.items():
            (tmp_path / f"{name}.py").write_text(f"def g(x): return x + {number}")
            monkeypatch.delitem(sys.modules, name, raising=False)
        return load("import vendored, beside_it\ndef f(x): return vendored.g(x) + beside_it.g(x)")

    position = position_after(pipe(1, 1))
    with pipe(2, 1).open(position=position) as run:
        assert list(run) == [9, 11]
    with pytest.raises(CheckpointError, match="the code of f"), pipe(1, 2).open(position=position):
        pass
