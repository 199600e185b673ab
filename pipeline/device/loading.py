"""`load_state` reads a trained state from a run folder, and imports JAX only when it is called."""

from __future__ import annotations

import os
from typing import Any


def load_state(run_dir: str | os.PathLike[str], like: Any = None) -> Any:
    """Return the state in the newest intact checkpoint of a training run.

    Raises `CheckpointError` if there is none.

    Args:
        run_dir: The run's folder, or one checkpoint in it.
        like: A state with the same structure, or with a part of it, or what `jax.eval_shape` gives for one.
            The result has its dtypes, and is on its devices. It is needed only if the state holds objects
            other than dicts, lists and tuples. Without it, a named tuple gets a new class with the same
            fields.

    Example:
        def step(state, batch, key):
            return {"total": state["total"] + batch.sum()}, {}

        Pipeline(range(8)).batch(4).train(step, state={"total": 0}).run_sync(run_dir="runs/sum")
        assert load_state("runs/sum")["total"] == 28
    """
    import jax
    import numpy as np

    from pipeline.checkpoint.store import RunFolder
    from pipeline.device import weights
    from pipeline.device.state import StateStructure, dtype_asked

    def wanted(leaf: Any) -> weights.Wanted:
        sharding = getattr(leaf, "sharding", None)
        abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        return weights.Wanted(np.shape(leaf), dtype_asked(leaf), None if abstract else sharding)

    saved = RunFolder.existing(run_dir).newest_weights().weights
    state = weights.load_whole(*saved) if like is None else like
    structure = StateStructure(state)
    arrays = structure.arrays(state)
    if like is not None:
        arrays = weights.load(*saved, dict(zip(structure.paths, map(wanted, arrays), strict=True)))
    return structure.build(jax.device_put(arrays))
