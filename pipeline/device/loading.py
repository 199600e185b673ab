"""`load_state`: reads a trained state from a run's folder."""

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
    from pipeline.device import weights as storage
    from pipeline.device.state import StateStructure, dtype_asked

    def wanted(leaf: Any) -> storage.Wanted:
        sharding = getattr(leaf, "sharding", None)
        abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        return storage.Wanted(np.shape(leaf), dtype_asked(leaf), None if abstract else sharding)

    saved = RunFolder.existing(run_dir).newest_weights().weights
    if like is None:
        like = storage.load_whole(*saved)
        layout = StateStructure(like)
        arrays = layout.arrays(like)
    else:
        layout = StateStructure(like)
        arrays = storage.load(*saved, dict(zip(layout.paths, map(wanted, layout.arrays(like)), strict=True)))
    return layout.build(jax.device_put(arrays))
