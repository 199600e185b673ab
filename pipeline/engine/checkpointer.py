"""When a run saves itself, and the order that makes position, model and output commit together."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pipeline.checkpoint.resumption import Resumption
from pipeline.checkpoint.store import RunFolder
from pipeline.checkpoint.stored import Saved
from pipeline.data.chunk import Position
from pipeline.data.position import losses_in, without_losses
from pipeline.definition.effects import StateSnapshot
from pipeline.definition.nodes import Checkpointing
from pipeline.engine.plan import Plan
from pipeline.errors import CheckpointError
from pipeline.events import EventLogError

_LONGEST_VALUE = 1 << 16
logger = logging.getLogger("pipeline")


class Checkpointer:
    """Sinks make their rows durable, then the checkpoint appears, then the sinks publish."""

    def __init__(
        self, folder: RunFolder, plan: Plan, resumption: Resumption, progress: Callable[[Position], int]
    ) -> None:
        self._folder, self._plan, self._shared, self._progress = folder, plan, plan.shared, progress
        self._options = plan.definition.checkpointing or Checkpointing()
        self._resumption = resumption
        self._saver = ThreadPoolExecutor(1, thread_name_prefix="pipectl checkpoint")
        self._saving: Future[None] | None = None
        self._last_time, self._last_count = time.monotonic(), 0
        self.finished = False

    def restore(self) -> dict[str, Any] | None:
        """The newest checkpoint's record, with the model put back as it was then."""
        saved = self._latest()
        if saved is None:
            return None
        record, advice = saved.record, "Undo the change, or use another run folder"
        if self._plan.training is not None and record["model"] is not None:
            advice += (
                f"; there, the train stage's option restore={self._folder.path} starts from these weights"
            )
        what = f"the checkpoint in {self._folder.path}"
        grew = self._resumption.check(record, what, self._failed_stage(), f"{advice}.")
        # A live source has new items, however its last reading ended.
        self.finished = record["finished"] and not grew and not self._plan.live
        self._shared.metrics.update(record["metrics"])
        self._last_count = self._progress(record["position"])
        if (training := self._plan.training) is not None:
            training.restore(saved.folder / "model", record["model"], self._last_count)
        return record

    def _failed_stage(self) -> Any:
        """A failure need not save a checkpoint, so only the summary tells of it."""
        try:
            return json.loads(self._folder.summary.read_bytes()).get("failed_stage")
        except (OSError, ValueError):
            return None

    def _latest(self) -> Saved | None:
        saved = self._folder.latest()
        if saved and (hosts := 1 + len(saved.record.get("hosts", ()))) != self._host_count():
            raise CheckpointError(
                f"the checkpoint in {self._folder.path} was saved by {hosts} host{'s' * (hosts > 1)}, and "
                f"this run has {self._host_count()}. Use as many, or start from its weights with restore."
            )
        return saved

    def _host_count(self) -> int:
        return 1

    def due(self, count: int) -> bool:
        """Whether to save now, after `count` steps or items. It says yes once for each period."""
        every = self._options.every
        if isinstance(every, int):
            due = count // every > self._last_count // every
        else:
            due = time.monotonic() - self._last_time >= float(every) and not self.busy
        if due:
            self._last_time, self._last_count = time.monotonic(), count
        return due

    @property
    def busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def save_periodic(self, position: Position, snapshot: StateSnapshot | None = None) -> None:
        """Save, in the background unless sinks must wait for it. A failure to save does not end the run."""
        self._wait()
        output = self._plan.output
        record = self._record(position, output and output.prepare(False), finished=False)

        def save() -> None:
            try:
                stored = self._store(record, snapshot)
            except CheckpointError as error:
                logger.warning("%s; the run goes on, and the last checkpoint stands", error)
            else:
                if stored and output is not None:
                    output.commit()

        if output is None:
            self._saving = self._saver.submit(save)
        else:
            self._in_turn(save)

    def _in_turn(self, save: Callable[[], None]) -> None:
        save()

    def save_last(
        self, position: Position, snapshot: StateSnapshot | None, *, finished: bool, publish: bool
    ) -> None:
        self._wait()
        output = self._plan.output
        self._store(self._record(position, output and output.prepare(publish), finished), snapshot)
        if output is not None:
            output.commit()

    def close(self) -> None:
        self._saver.shutdown()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def _record(self, position: Position, sinks: Any, finished: bool) -> dict[str, Any]:
        self._shared.ledger.count_losses(losses_in(position))
        return {
            **self._resumption.stored(_LONGEST_VALUE),
            "position": without_losses(self._plan.restart(position)),
            "started_with": self._shared.started_with,
            **self._shared.ledger.for_checkpoint(),
            "sinks": sinks,
            "metrics": dict(self._shared.metrics),
            "finished": finished,
        }

    def _store(self, record: dict[str, Any], snapshot: StateSnapshot | None) -> bool:
        try:
            self._make_durable()
        except OSError as error:
            raise CheckpointError(
                f"the records set aside cannot be listed in {self._folder.path}: {error}"
            ) from error
        self._write(record, snapshot)
        return True

    def _make_durable(self) -> None:
        self._shared.ledger.write(durable=True)
        if (log := self._shared.log) is not None:
            # Steps before a checkpoint are never logged again, so they go to disk first.
            with contextlib.suppress(EventLogError):
                log.flush()

    def _write(self, record: dict[str, Any], snapshot: StateSnapshot | None) -> None:
        log, count = self._shared.log, self._progress(record["position"])
        self._folder.save(record, snapshot, self._options.keep)
        if log is not None:
            log.mark("checkpoint", step=count)
        logger.debug("saved a checkpoint at %d", count)
