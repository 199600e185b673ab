"""Getting a trained state out of a run's folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any


def load_state(run_dir: str | os.PathLike[str], like: Any = None) -> Any:
    """The state in the newest intact checkpoint of a training run. Raises `CheckpointError` if there is none.

    `like` is a state of the same structure, or of a part of it. It is needed only if the state holds objects
    other than dicts, lists and tuples. Without it, a named tuple gets a new class with the same fields.
    """
    import jax

    from pipeline.models import storage
    from pipeline.models.state import Layout

    saved = storage.newest(Path(run_dir))
    if like is None:
        return jax.device_put(storage.load_whole(*saved))
    layout = Layout(like)
    wanted = dict(zip(layout.paths, map(jax.numpy.asarray, layout.arrays(like)), strict=True))
    return layout.build(storage.load(*saved, wanted))
