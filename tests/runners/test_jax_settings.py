import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import Pipeline

pytestmark = pytest.mark.device


def look(_):
    import jax

    return (
        int(jax.numpy.asarray(np.int64(2**40 + 7))),
        jax.config.jax_default_matmul_precision,
        str(jax.random.key_impl(jax.random.key(0))),
    )


async def look_later(item):
    return look(item)


def generated():
    yield look(None)


SET = (2**40 + 7, "highest", "rbg")
USUAL = (7, None, "threefry2x32")
PIPES = {
    "source": Pipeline(generated),
    "inline": Pipeline([0]).map(look),
    "threads": Pipeline([0]).map(look, workers=2),
    "async": Pipeline([0]).map(look_later),
    "process": Pipeline([0]).map(look, runner="process"),
}


@pytest.mark.parametrize("name", PIPES)
def test_the_callers_contexts_reach_every_function(name, items):
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.default_prng_impl("rbg"):
        assert items(PIPES[name]) == [SET]


def test_contexts_end_with_their_block(items):
    with jax.enable_x64(True):
        items(PIPES["threads"])
    assert items(PIPES["threads"]) == [USUAL]


def test_a_context_overrides_the_global_value(items):
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.enable_x64(False):
            assert items(PIPES["threads"]) == [USUAL]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_the_mesh_and_the_device_reach_threads(items):
    mesh = jax.make_mesh((4,), ("rows",))
    with jax.set_mesh(mesh):
        assert items(Pipeline([0]).map(lambda _: [jax.sharding.get_mesh()], workers=2)) == [[mesh]]
    with jax.default_device(device := jax.devices()[2]):
        assert items(Pipeline([0]).map(lambda _: jnp.zeros(1).device, workers=2)) == [device]


def test_a_program_without_jax_stays_without_it():
    program = """
import sys
from pipeline import Pipeline
with Pipeline([0]).map(lambda _: "jax" in sys.modules, runner="process").open() as run:
    assert (list(run), "jax" in sys.modules) == ([False], False)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
