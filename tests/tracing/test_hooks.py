import json
from concurrent.futures import ThreadPoolExecutor

import anyio
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from pipeline import tracing
from pipeline.errors import DefinitionError
from pipeline.tracing import add_op_callback, instrument, remove_op_callback

pytestmark = pytest.mark.device


@pytest.fixture
def adding():
    added = []
    yield lambda callback: (add_op_callback(callback), added.append(callback))
    for callback in added:
        remove_op_callback(callback)
    tracing.disable_dump()
    tracing.disable_check_numerics()


def plus_one(operation, inputs, outputs):
    return [outputs[0] + 1] if operation.primitive == "mul" else None


@instrument
@jax.jit
def powers(x):
    return lax.scan(lambda c, _: (c * 2, c), x, length=3)


def test_callbacks_stack_see_values_and_replace_outputs(adding):
    seen = []
    adding(plus_one)
    adding(lambda operation, inputs, outputs: seen.append((operation.primitive, inputs[0], outputs[0])))
    last, each = powers(1.0)
    assert (last, each.tolist()) == (15, [1, 3, 7])
    assert seen == [("mul", 1, 3), ("mul", 3, 7), ("mul", 7, 15)]


def test_callbacks_reach_into_shard_map(adding):
    adding(plus_one)
    mesh = jax.make_mesh((4,), ("d",), devices=jax.devices()[:4])
    with jax.set_mesh(mesh):
        fn = jax.shard_map(lambda x: lax.psum(x * 2, "d"), out_specs=P())
        assert instrument(fn)(jax.device_put(np.arange(4.0), P("d"))).tolist() == [16]


def test_a_wrong_replacement_and_a_wrong_removal(adding):
    with pytest.raises(DefinitionError, match="plus_one is not an op callback"):
        remove_op_callback(plus_one)
    adding(lambda *_: [np.ones(2, np.float32)])
    with pytest.raises(DefinitionError, match=r"\[float32\[\]\] for scan/mul_\d at .*, not \[float32\[2\]\]"):
        powers(1.0)


def test_callbacks_are_local_to_a_thread(adding):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add_op_callback, plus_one).result()
        assert (powers(1.0)[0], pool.submit(powers, 1.0).result()[0]) == (8, 15)


@pytest.mark.anyio
async def test_callbacks_are_local_to_a_task():
    added, results = anyio.Event(), []

    async def hooked():
        add_op_callback(plus_one)
        added.set()
        await anyio.lowlevel.checkpoint()
        results.append(float(powers(1.0)[0]))

    async with anyio.create_task_group() as group:
        group.start_soon(hooked)
        await added.wait()
        results.append(float(powers(1.0)[0]))
    assert sorted(results) == [8, 15]


def test_dumps(adding, tmp_path):
    fn = instrument(jax.jit(lambda x: jnp.log(x * 1), donate_argnums=0))
    values = [-1, 0, 0.5, 1, 2, 3, np.inf]
    tracing.enable_dump(tmp_path)
    tracing.enable_dump(tmp_path)
    result = fn(jnp.array(values))
    adding(plus_one)
    fn(jnp.array(values))
    tracing.disable_dump()
    tracing.disable_dump()
    fn(jnp.array(values))

    first, second = sorted(tmp_path.iterdir())
    assert " log " in (first / "program.txt").read_text()
    with np.load(first / "inputs.npz") as inputs, np.load(first / "outputs.npz") as outputs:
        assert inputs["x"].tolist() == values
        np.testing.assert_array_equal(outputs["result"], result)
    health = [json.loads((run / "health.json").read_text())["tensors"]["result"] for run in (first, second)]
    assert health[0] == {"nan": 1, "-inf": 1, "+inf": 1, "negative": 1, "zero": 1, "positive": 2}
    assert health[1] == {"nan": 0, "-inf": 1, "+inf": 1, "negative": 0, "zero": 1, "positive": 4}


def test_check_numerics(adding):
    fn = instrument(jax.jit(lambda x: jnp.sqrt(x), donate_argnums=0))
    tracing.enable_check_numerics()
    tracing.enable_check_numerics()
    assert fn(jnp.array([4.0])) == 2
    with pytest.raises(tracing.NumericsError, match=r"sqrt made NaN .*test_hooks\.py"):
        fn(jnp.array([-4.0]))
    tracing.disable_check_numerics()
    tracing.disable_check_numerics()
    assert np.isnan(fn(jnp.array([-4.0])))
