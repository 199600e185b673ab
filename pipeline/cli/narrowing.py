"""The command that finds which record of a batch made a function fail."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from pipeline.builder import Pipeline
from pipeline.definition.item_stage import ItemStage
from pipeline.definition.nodes import Stage
from pipeline.errors import StageError

_EVERY_ITEM = "999999999"


def narrowing(error: BaseException, pipe: Pipeline, file: str, overrides: Sequence[str]) -> str | None:
    """A command that fails as `error` did, on a batch of one. It trains nothing and writes to no sink."""
    if not isinstance(error, StageError) or len(getattr(error.key, "members", None) or ()) < 2:
        return None
    names = pipe.names()[1:]
    # An override's key is split at its dots.
    addresses = [name if re.fullmatch(r"[^\W\d][\w-]*", name) else str(i) for i, name in enumerate(names)]
    for at, (name, stage) in enumerate(zip(names, pipe.stages, strict=True)):
        if name == error.stage and (batch := _batch_before(pipe.stages[: at + 1])) is not None:
            # Not `run`, which would write, and cannot split one row among several devices.
            words = [f"stages.{addresses[batch]}.size=1", "--after", name, "-n", _EVERY_ITEM]
            return f"{shlex.join(['pipectl', 'peek', file, *overrides, *words])} > /dev/null"
        evaluate = getattr(stage, "evaluate", None)
        if evaluate and str(error.stage).startswith(f"{name}/eval/"):
            batch = _batch_before(evaluate.stages)
            if batch is not None and not any(later.kind == "write" for later in pipe.stages):
                train = f"stages.{addresses[at]}"
                words = [f"{train}.steps=0", f"{train}.evaluate.stages.{batch}.size=1"]
                return shlex.join(["pipectl", "run", file, *overrides, *words])
    return None


def _batch_before(stages: Sequence[Stage]) -> int | None:
    """The place of the `batch` whose batches reach the last of `stages`, if that one calls a function."""
    if stages and isinstance(stages[-1], ItemStage):
        for at in reversed(range(len(stages))):
            if stages[at].kind == "batch":
                return at
            if stages[at].kind in ("train", "predict", "to_device", "bucket", "take", "skip"):
                break
    return None
