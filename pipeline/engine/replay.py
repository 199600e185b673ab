"""`replay`: training again from a failed run's last checkpoint, to find what turned its state non-finite."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.checkpoint.identity import Identity, Resumption
from pipeline.checkpoint.store import RunFolder
from pipeline.data.position import count_in
from pipeline.definition.nodes import Definition
from pipeline.engine.plan import Plan
from pipeline.engine.run_state import RunState
from pipeline.errors import CheckpointError
from pipeline.tracing.errors import NumericsError
from runners import Coordinator

if TYPE_CHECKING:
    from pipeline.tracing import Blame

logger = logging.getLogger("pipeline")


def replay(definition: Definition, run_dir: Path, grace: float) -> Blame | None:
    """The operation that made the first NaN or infinity, or `None` if the fault does not happen again.

    It takes no lock and opens no log or sink, so nothing in the folder changes but `failure/`.
    """
    folder = RunFolder.existing(run_dir)
    coordinator = Coordinator(grace=grace)
    shared = RunState(coordinator, run_dir, definition, timeline=False)
    shared.started_with = folder.order_version() or shared.started_with
    try:
        with coordinator:
            try:
                _train_to_fault(Plan(shared, definition), folder)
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


def _train_to_fault(plan: Plan, folder: RunFolder) -> None:
    training = plan.training
    if training is None:
        raise plan.definition.refuse("it has no train stage, so there is nothing to replay")
    if plan.live:
        raise CheckpointError(
            "a live source cannot be read again; run it with the trace option check_numerics"
        )
    checkpoint = folder.newest()
    position = checkpoint.record["position"] if checkpoint else {}
    step = count_in(position, training.context.name)
    if checkpoint is not None:
        # Nothing of a replay is kept, so it may try edited code.
        identity = Identity(plan.identity(), plan.shared.redact)
        resumption = Resumption(identity, plan.contexts[0].name, lambda _: step, accept_changes=True)
        resumption.check(checkpoint.record, f"the checkpoint in {folder.path}", None, "Undo the change.")
        plan.shared.ledger.restore(checkpoint.record)
        training.restore(*checkpoint.weights)
    training.start_at(step)
    training.replay(folder.path)
    logger.info("replaying from %s", f"the checkpoint after step {step}" if checkpoint else "the start")
    del plan.parts[plan.parts.index(training) + 1 :]
    with contextlib.closing(plan.stream(position)) as stream:
        for _ in stream:
            pass
