import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from pipeline.events import EventLog, Histogram, read_events
from pipeline.events.graphs import jaxpr_nodes

pytestmark = pytest.mark.device


@pytest.mark.parametrize("spec", [None, PartitionSpec(), PartitionSpec("data")])
def test_arrays_may_be_donated_straight_after_the_call(tmp_path, spec):
    state = {"w": jnp.zeros(8, jnp.bfloat16), "step": jnp.array(0)}
    if spec is not None:
        state["w"] = jax.device_put(state["w"], NamedSharding(jax.make_mesh((4,), ("data",)), spec))
    advance = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state), donate_argnums=0)
    with EventLog(tmp_path, flush_every=1000) as log:
        for _ in range(20):
            log.scalar("step", state["step"], step=state["step"])
            log.histogram("w", state["w"], step=state["step"])
            old, state = state, advance(state)
            assert old["w"].is_deleted()
        with pytest.raises(ValueError, match='"w" was deleted or donated'):
            log.histogram("w", old["w"], step=0)
    expected = [(n, value) for n in range(20) for value in (n, Histogram((n, n), (8,)))]
    assert [(event.step, event.value) for event in read_events(tmp_path)] == expected


def test_the_caller_does_not_wait_for_the_device(tmp_path):
    @jax.jit
    def slow(x):
        return jax.lax.fori_loop(0, 60, lambda _, y: jnp.tanh(y @ y), x).mean()

    x = jnp.ones((700, 700))
    with EventLog(tmp_path) as log:
        log.scalar("warm", x[0, 0], step=0)
        loss = slow(x)
        # JAX blocks at 32 computations in flight, which a jitted copy would reach.
        for step in range(40):
            log.scalar("loss", loss, step=step)
        assert not loss.is_ready()
    assert [event.value for event in read_events(tmp_path, tags="loss")] == pytest.approx([1] * 40)


def test_values_that_cannot_be_logged(tmp_path):
    concrete = jnp.array(2.0)
    with EventLog(tmp_path) as log:
        with pytest.raises(TypeError, match='scalar "loss" is being traced'):
            jax.jit(lambda x: log.scalar("loss", x, step=0))(1.0)
        with pytest.raises(TypeError, match="real numbers"):
            log.scalar("key", jax.random.key(0), step=0)
        with pytest.raises(TypeError, match="must be an integer"):
            log.scalar("loss", 1, step=concrete)
        jax.jit(lambda: log.scalar("constant", concrete, step=0))()
    assert [event.value for event in read_events(tmp_path)] == [2]


def ancestors(nodes, name):
    inputs = {node.name: node.inputs for node in nodes}
    return {name}.union(*(ancestors(nodes, parent) for parent in inputs[name]))


def test_a_jaxpr_keeps_its_data_flow_through_calls_loops_and_branches(tmp_path):
    def step(state, limit, unused):
        with jax.named_scope("layer"):
            hidden = jax.nn.relu(state["w"] @ np.ones(3, np.float32))
        total, _ = jax.lax.scan(lambda carry, x: (carry + jnp.sin(x), None), 0.0, hidden)
        grown = jax.lax.while_loop(lambda x: x < limit, lambda x: x * total, 1.0)
        return {"a": jax.lax.cond(grown > 0, jax.checkpoint(jnp.cos), jnp.exp, total), "b": unused, "c": 1}

    nodes = jaxpr_nodes(jax.make_jaxpr(step)({"w": jnp.ones((2, 3))}, 5.0, 0.0))
    by_name = {node.name: node for node in nodes}
    feeding = ancestors(nodes, "outputs/result.a")
    assert {"dot_general", "max", "sin", "scan", "while", "cond", "cos", "exp"} <= {
        by_name[n].op for n in feeding
    }
    assert {name for name in feeding if name.startswith("inputs/")} == {"inputs/state.w", "inputs/limit"}
    assert by_name["outputs/result.b"].inputs == ("inputs/unused",)
    assert by_name["layer/dot_general"].detail == "float32[2]"
    assert "inputs/limit" in by_name["while/cond_jaxpr/lt"].inputs
    assert by_name["while/body_jaxpr/mul"].inputs[-1] == "scan/scan"
    with EventLog(tmp_path) as log:
        log.graph(nodes, name="step")
    assert [event.tag for event in read_events(tmp_path, kinds="graph")] == ["step"]
