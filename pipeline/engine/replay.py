"""`replay` trains again from a failed run's last checkpoint, to find what made its state non-finite."""

from __future__ import annotations

import contextlib
import logging
from typing import TYPE_CHECKING

from pipeline.checkpoint.identity import Identity
from pipeline.checkpoint.resharding import host_records
from pipeline.checkpoint.store import Checkpoint, RunFolder
from pipeline.data.chunk import Stopped
from pipeline.definition.nodes import Definition
from pipeline.device.non_finite_report import NonFiniteReport
from pipeline.distributed.host_group import in_job
from pipeline.engine.plan import Plan
from pipeline.engine.resuming import new_plan, share_of_checkpoint
from pipeline.engine.run_state import RunState
from pipeline.errors import CheckpointError, HostError
from pipeline.storage.paths import Location
from pipeline.tracing.errors import NumericsError
from runners import Coordinator

if TYPE_CHECKING:
    from pipeline.tracing import Blame

logger = logging.getLogger("pipeline")


def replay(definition: Definition, run_dir: Location, grace: float) -> Blame | None:
    """Replay a failed run, and return the operation that made the first NaN or infinity.

    Returns `None` if the fault does not happen again. A replay takes no lock and opens no log or sink, so
    nothing in the folder changes but `failure/`. In a `jax.distributed` job, every host must call it.
    """
    folder = RunFolder.existing(run_dir)
    coordinator = Coordinator(grace=grace)
    run_state = RunState(coordinator, folder.path, definition, timeline=False)
    saved = folder.newest_record()
    if in_job():
        from pipeline.distributed.job import join

        definition, run_state.hosts = join(definition, True, run_state.redact_name)
    hosts = run_state.hosts
    blame = None
    try:
        hosts.watch(coordinator.cancel)
        if saved is None and definition.lanes is None:
            _require_same_hosts(folder, hosts.count)
        try:
            with run_state.readers, coordinator:
                try:
                    _train_to_fault(
                        new_plan(run_state, definition, host_records(saved) if saved else []), folder
                    )
                finally:
                    coordinator.cancel()
        except NumericsError as error:
            if (blame := error.blame) is None:
                raise
        hosts.all_gather()  # No host returns before host 0 has stored what was found.
    except BaseException as error:
        fault = hosts.fault
        hosts.close(error)
        if isinstance(error, Stopped):
            raise fault or HostError("another host has left the replay") from None
        raise
    hosts.close()
    return blame


def _require_same_hosts(folder: RunFolder, count: int) -> None:
    """Without a checkpoint or lanes, the number of hosts decides the batches."""
    if (report := NonFiniteReport.load(folder.path)) is not None and report.hosts != count:
        raise CheckpointError(
            f"the run in {folder.path} had {report.hosts} host{'s' * (report.hosts > 1)}, and this replay "
            f"has {count}; start it on as many, as the run was started"
        )


def _train_to_fault(plan: Plan, folder: RunFolder) -> None:
    training = plan.training
    if training is None:
        raise plan.definition.refuse("it has no train stage, so there is nothing to replay")
    if plan.live:
        raise CheckpointError(
            "a live source cannot be read again; run it with the trace option check_numerics"
        )
    facts, source = plan.identity(), plan.contexts[0].name
    what = f"the checkpoint in {folder.path}"
    position = plan.beginning()

    def restore(checkpoint: Checkpoint) -> None:
        nonlocal position
        # Nothing of a replay is kept, so it may try edited code.
        identity = Identity(facts, plan.run_state.redact, source, plan.progress, accept_changes=True)
        record = share_of_checkpoint(plan, checkpoint.record, what)
        assert record is not None
        identity.check(record, what, None, "Undo the change.")
        plan.run_state.changed_nodes = identity.from_first_change([each.name for each in plan.contexts])
        training.restore(checkpoint)
        plan.run_state.rejected.restore(record)
        position = record["position"]

    checkpoint = folder.newest(restore)
    training.start_at(position)
    training.replay(folder.path)
    logger.info(
        "replaying from %s", f"the checkpoint after step {training.step}" if checkpoint else "the start"
    )
    del plan.parts[plan.parts.index(training) + 1 :]
    with contextlib.closing(plan.stream(position)) as stream:
        for _ in stream:
            pass
