"""Training again from a failed run's last checkpoint, to find what turned its state non-finite."""

from __future__ import annotations

import contextlib
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.checkpoint.identity import Identity
from pipeline.checkpoint.resumption import Resumption
from pipeline.checkpoint.stored import Damaged, Saved, load_checkpoint, numbered, started_with
from pipeline.data.position import count_in
from pipeline.definition.nodes import Definition
from pipeline.engine.plan import Plan
from pipeline.engine.run_state import RunState
from pipeline.errors import CheckpointError, PipelineWarning
from pipeline.tracing.errors import NumericsError
from runners import Coordinator

if TYPE_CHECKING:
    from pipeline.tracing import Blame

logger = logging.getLogger("pipeline")


def replay(definition: Definition, run_dir: Path, grace: float) -> Blame | None:
    """Takes no lock and opens no log or sink, so nothing in the folder changes but `failure/`."""
    if not run_dir.is_dir():
        raise CheckpointError(f"the run folder {run_dir} does not exist")
    coordinator = Coordinator(grace=grace)
    shared = RunState(coordinator, run_dir, definition, timeline=False)
    shared.started_with = started_with(run_dir, None) or shared.started_with
    try:
        with coordinator:
            try:
                _roll_forward(Plan(shared, definition), run_dir)
            finally:
                coordinator.cancel()
    except NumericsError as error:
        if error.blame is None:
            raise
        return error.blame
    finally:
        for reader in shared.readers:
            reader.close()
    return None


def _roll_forward(plan: Plan, run_dir: Path) -> None:
    training, position = plan.training, {}
    if training is None:
        raise plan.definition.refuse("it has no train stage, so there is nothing to replay")
    if plan.live:
        raise CheckpointError(
            "a live source cannot be read again; run it with the trace option check_numerics"
        )
    if (saved := _newest(run_dir)) is not None:
        record, position = saved.record, saved.record["position"]
        training.step = count_in(position, training.context.name)
        # Nothing of a replay is kept, so it may try edited code.
        identity = Identity(plan.identity(), plan.shared.redact)
        resumption = Resumption(identity, plan.contexts[0].name, lambda _: training.step, accept_changes=True)
        resumption.check(record, f"the checkpoint in {run_dir}", None, "Undo the change.")
        plan.shared.ledger.restore(record)
        training.restore(saved.folder / "model", record["model"], training.step)
    training.replay(run_dir)
    logger.info("replaying from %s", f"the checkpoint after step {training.step}" if saved else "the start")
    del plan.parts[plan.parts.index(training) + 1 :]
    with contextlib.closing(plan.stream(position)) as stream:
        for _ in stream:
            pass


def _newest(run_dir: Path) -> Saved | None:
    for folder in reversed(numbered(run_dir / "checkpoints")):
        try:
            return load_checkpoint(folder)
        except Damaged as fault:
            warnings.warn(f"{fault}; going further back", PipelineWarning, stacklevel=1)
    return None
