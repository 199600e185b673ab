import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pipeline import Pipeline

pytestmark = pytest.mark.device


def test_workers_take_the_callers_settings_for_one_run(cluster, items):
    def precision(_):
        return jax.config.jax_default_matmul_precision, jnp.asarray(np.int64(1)).dtype.name

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        wide = jnp.asarray(2**40 + 7)
        pipe = Pipeline([0, 1]).map(lambda i: (int(wide + i), *precision(i)), runner="dask")
        assert items(pipe, cluster=cluster) == [(2**40 + 7 + i, "highest", "int64") for i in (0, 1)]
    assert items(Pipeline([0, 1]).map(precision, runner="dask"), cluster=cluster) == [(None, "int32")] * 2
