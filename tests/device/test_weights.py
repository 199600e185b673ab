"""The stored weights: who else can open them, what a load reads, and what damage does.

Never regenerate or edit the checkpoints in `stored/`.
"""

import importlib
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pipeline import CheckpointError, Pipeline, PipelineWarning, load_state
from pipeline.checkpoint.store import RunFolder
from pipeline.device.weights import chunks, writing
from pipeline.device.weights.reading import SavedState
from pipeline.storage.local import LocalPath

pytestmark = pytest.mark.device
STORED = Path(__file__).with_name("stored")
DATA = Pipeline(np.ones(64, np.float32)).batch(4)


def save(folder, state, **options):
    DATA.train(lambda state, batch, key: (state, {}), state=state, steps=1, **options).run_sync(
        run_dir=folder
    )
    return folder


def count(folder, steps, **options):
    """Add one to each value at each step, with a checkpoint after every other."""
    start = options or {"init": lambda key: {"w": jnp.zeros((8, 4))}}
    pipe = DATA.train(lambda s, b, key: ({"w": s["w"] + 1}, {}), steps=steps, state_sharding="fsdp", **start)
    with pipe.checkpoint(every=2).open(run_dir=folder) as run:
        return len(list(run)), np.unique(run.state["w"]).tolist()


def values(tree):
    return jax.tree.map(lambda leaf: (str(leaf.dtype), np.asarray(chunks.raw(leaf)).tolist()), tree)


def on_grid(*axes):
    return NamedSharding(Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("a", "b")), P(*axes))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 256)
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 32)
    chunks.chunk_shape.cache_clear()
    yield
    chunks.chunk_shape.cache_clear()


def test_orbax_opens_the_weights_under_their_own_names(tmp_path, small_chunks):
    dtypes = [jnp.bfloat16, jnp.float8_e5m2, jnp.int4, jnp.bool_, jnp.uint8, jnp.complex64, jnp.float16]
    params = {"mlp/~/linear": {"w": jnp.arange(13 * 20.0).reshape(13, 20)}, "odd": jnp.arange(101.0)}
    state = {
        "params": params,
        "optimizer": optax.adam(1).init(params),
        "dtypes": [np.array([1, 0, -3, 2]).astype(dtype) for dtype in dtypes],
        "key": jax.random.key(7),
        "nothing": None,
        "empty": np.zeros((0, 2), np.float32),
    }
    weights = save(tmp_path, state, state_sharding="fsdp") / "checkpoints/000001/model"
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_grid()), state)
    with ocp.StandardCheckpointer() as checkpointer:
        plain, typed = checkpointer.restore(weights), checkpointer.restore(weights, like)
    assert values(typed) == values(state)
    assert values(plain["params"]) == values(params) and plain["optimizer"][0]["count"] == 0


def test_any_name_is_saved_inside_the_checkpoint(tmp_path):
    names = [
        "../../up",
        "/root",
        "",
        ".",
        "_METADATA",
        "a",
        "a/0",
        "a.b",
        "x" * 300,
        "new\nline",
        "é",
        "leaf_0",
    ]
    state = {name: np.float32([i]) for i, name in enumerate(names)} | {"a": {"b": np.float32([-1])}}
    for each, folder in ((state, "named"), ([np.ones(2), state], "listed"), (np.ones(2), "bare")):
        loaded = load_state(save(tmp_path / folder, each))
        assert jax.tree.all(jax.tree.map(np.array_equal, loaded, each))
        with ocp.StandardCheckpointer() as checkpointer:
            plain = checkpointer.restore(tmp_path / folder / "checkpoints/000001/model")
        assert sorted(map(sum, jax.tree.leaves(plain))) == sorted(map(sum, jax.tree.leaves(each)))
    assert all("model" in path.parts for path in tmp_path.rglob(".zarray"))


def test_the_leaves_are_listed_and_read_without_the_model(tmp_path):
    save(tmp_path, {"layer": optax.adam(1).init(jnp.ones((4, 2), jnp.bfloat16)), "w": np.arange(8)})
    saved = SavedState(next(RunFolder(tmp_path).trained()))
    assert [(path, leaf.shape, leaf.dtype) for path, leaf in saved.leaves.items()][-2:] == [
        ("layer.0.nu", (4, 2), "bfloat16"),
        ("w", (8,), "int32"),
    ]
    assert saved.read("w", np.dtype("int32")).tolist() == list(range(8))
    with pytest.raises(CheckpointError, match=r'"layer.0.nv", which .* lacks; did you mean "layer.0.nu"'):
        saved.read("layer.0.nv", np.dtype("float32"))


@st.composite
def resharded(draw):
    """A shape, and two layouts that fit it."""
    shape = draw(
        st.lists(st.sampled_from([1, 3, 4, 8, 12, 20, 37, 268]), max_size=3).filter(
            lambda s: np.prod(s) < 3000
        )
    )

    def layout():
        axes = [[] for _ in shape]
        for name in "ab":
            fitting = [each for each, size in zip(axes, shape, strict=True) if not size % 4]
            draw(st.sampled_from([[], *fitting])).append(name)
        return on_grid(*(tuple(each) or None for each in axes))

    return tuple(shape), layout(), layout()


@settings(max_examples=4)
@given(st.lists(resharded(), min_size=15, max_size=15))
def test_any_layout_is_loaded_onto_any_other(tmp_path_factory, small_chunks, cases):
    arrays = [np.arange(np.prod(shape), dtype=np.int32).reshape(shape) for shape, _, _ in cases]
    folder = save(tmp_path_factory.mktemp("run"), jax.device_put(arrays, [old for _, old, _ in cases]))
    like = [jax.ShapeDtypeStruct(shape, np.float32, sharding=new) for shape, _, new in cases]
    for loaded, array, wanted in zip(load_state(folder, like), arrays, like, strict=True):
        assert np.array_equal(loaded, array) and (loaded.dtype, loaded.sharding) == (
            np.float32,
            wanted.sharding,
        )


def test_a_save_reads_nothing_and_a_resume_reads_each_byte_once(tmp_path, monkeypatch):
    opened = []

    def counted(path, mode="r", *arguments, real=LocalPath.open, **options):
        opened.extend([path.name] * ("r" in mode and path.parent.name == "w" and path.name != ".zarray"))
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(LocalPath, "open", counted)
    assert (count(tmp_path, 2), opened) == ((2, [2]), [])
    assert (count(tmp_path, 3), sorted(opened)) == ((1, [3]), ["0.0", "1.0", "2.0", "3.0"])


def test_a_slow_save_holds_the_only_copy_and_keeps_its_values(tmp_path, monkeypatch):
    alive, most, stepped = set(), [], threading.Semaphore(0)

    class Slow(writing.HostSnapshot):
        def __init__(self, step, *arguments):
            alive.add(step)
            most.append(len(alive))
            super().__init__(step, *arguments)

        def write(self, draft):
            stepped.acquire(timeout=5)
            return super().write(draft)

        def __del__(self):
            super().__del__()
            alive.discard(self.step)

    monkeypatch.setattr(importlib.import_module("pipeline.device.train"), "HostSnapshot", Slow)
    pipe = DATA.train(lambda s, b, key: (s + 1, {}), init=lambda key: jnp.zeros(1 << 16), steps=7)
    with pipe.checkpoint(every=2, keep=9).open(run_dir=tmp_path) as run:
        for step, _ in enumerate(run, 1):
            if step % 2 and step > 1:
                jax.block_until_ready(run.state)
                stepped.release(1 + (step == 7))
    saved = [np.unique(load_state(each)).tolist() for each in RunFolder(tmp_path).checkpoint_folders()]
    assert (saved, max(most)) == ([[2], [4], [6], [7]], 1)


DAMAGE = {
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"?"),
    "missing": Path.unlink,
}


@pytest.mark.parametrize(
    ("file", "damage"),
    [*(("w/2.0", name) for name in DAMAGE), ("w/.zarray", "flipped"), ("_METADATA", "missing")],
)
def test_damaged_weights_give_way_to_the_checkpoint_before(file, damage, tmp_path):
    count(tmp_path, 3)
    older, newest = RunFolder(tmp_path).checkpoint_folders()
    DAMAGE[damage](newest / "model" / file)
    with pytest.warns(PipelineWarning, match=f"{file}.*trying the one before"):
        assert np.array_equal(load_state(tmp_path)["w"], load_state(older)["w"])
    with pytest.warns(PipelineWarning, match="trying the one before"):
        assert count(None, 1, restore=tmp_path) == (1, [3])
    with pytest.warns(PipelineWarning, match=f"{file}.*going back to checkpoint {older.name}"):
        assert count(tmp_path, 4) == (2, [4])


def test_a_run_whose_only_checkpoint_is_damaged_starts_from_init(tmp_path):
    pipe = DATA.train(lambda s, b, key: (s + 1, {}), init=lambda key: jnp.array(float(jnp.ones(()))), steps=2)
    pipe.run_sync(run_dir=tmp_path)
    DAMAGE["flipped"](tmp_path / "checkpoints/000001/model/state/0")
    with pytest.warns(PipelineWarning, match="going back to the start"):
        pipe.run_sync(run_dir=tmp_path)
    assert load_state(tmp_path) == 3


def test_a_read_that_fails_is_not_taken_for_damage(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("the network is down")

    count(tmp_path, 2)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="cannot be read: the network"):
        patch.setattr(LocalPath, "read_into", fail)
        count(tmp_path, 3)
    assert count(tmp_path, 3) == (1, [3])


def test_weights_are_saved_and_loaded_in_a_bucket():
    folder = f"memory://{uuid.uuid4().hex}/run"
    assert [count(folder, 2), count(folder, 3)] == [(2, [2]), (1, [3])]
    assert count(None, 1, restore=folder) == (1, [4])
    assert np.unique(load_state(folder)["w"]).tolist() == [3]


@pytest.mark.parametrize("name", ["version_1_two_hosts", "version_2_two_hosts"])
def test_stored_weights_load_whole_and_split(name, tmp_path):
    expected = {
        "w": np.arange(48, dtype=np.float32).reshape(4, 12) + 2,
        "low": [jnp.full(3, 1.5, jnp.bfloat16)],
        "key": jax.random.key(5),
        "none": np.zeros(0, np.float32),
    }
    folder = shutil.copytree(STORED / name, tmp_path / "a[1]")
    assert values(load_state(folder)) == values(expected)
    like = {"w": jax.ShapeDtypeStruct((4, 12), np.float32, sharding=on_grid("a", "b"))}
    split = load_state(STORED / name, like)["w"]
    assert np.array_equal(split, expected["w"]) and split.addressable_shards[0].data.shape == (2, 6)
    assert SavedState(next(RunFolder(folder).trained())).read("key", np.dtype("uint32")).tolist() == [0, 5]


def test_weights_of_version_1_that_lack_their_index_are_read(tmp_path):
    """Orbax left them so in a folder with brackets in its path."""
    checkpoint = next(RunFolder(shutil.copytree(STORED / "version_1_two_hosts", tmp_path / "run")).trained())
    (checkpoint.folder / "model/manifest.ocdbt").unlink()
    shutil.rmtree(checkpoint.folder / "model/d")
    checkpoint.record["files"] = {}
    assert SavedState(checkpoint).read("w", np.dtype("float32"))[0, :2].tolist() == [2, 3]


LATE = """
import sys, threading
import jax.numpy as jnp, numpy as np
from pipeline import Pipeline

def step(state, batch, key):
    return {name: value + batch.sum() for name, value in state.items()}, {}

def train():
    threading.main_thread().join()
    state = {"a": jnp.zeros(2), "b": jnp.ones(1)}
    pipe = Pipeline(np.arange(8.0)).batch(4).train(step, init=lambda key: state)
    pipe.run_sync(run_dir=sys.argv[1])

threading.Thread(target=train).start()
"""


def test_a_thread_that_outlives_the_main_one_saves_its_weights(tmp_path):
    subprocess.run([sys.executable, "-c", LATE, tmp_path], check=True, timeout=120)
    state = load_state(tmp_path)
    assert state["a"].tolist() == [28, 28] and state["b"].tolist() == [29]
