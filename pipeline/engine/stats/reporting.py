"""Keeps the status file and the lists of lost records in a run's folder up to date while the run goes on."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.engine.plan import Plan
from pipeline.engine.stats.meters import RunStats, redacted
from pipeline.engine.stats.status import BUCKET_SECONDS, figures_between, write_status
from pipeline.events.graphs import GraphNode
from pipeline.storage.commit_log import TakenOver
from runners import ThreadRunner

logger = logging.getLogger("pipeline")


class FolderReporter:
    """Reports to a run folder on a disk, in the monitor's thread. `stats` gives a snapshot of the run."""

    def __init__(self, plan: Plan, stats: Callable[[], RunStats], graph: Sequence[GraphNode]) -> None:
        self._plan = plan
        self._run_state = plan.run_state
        self._stats = stats
        self._graph = graph
        self._shown = stats()
        self._unwritable = False

    def start(self) -> None:
        self._write_status(self._shown)

    def update(self, stats: RunStats) -> None:
        """Called by the monitor about once a second."""
        self._report(stats, durable=False)

    def finish(self, summary: RunStats) -> None:
        """Leave the last status and the timeline, unless a newer attempt has taken the folder."""
        run_state = self._run_state
        try:
            self._write_status(summary)
        except TakenOver:
            return
        if run_state.timeline is not None and run_state.run_dir is not None and run_state.log is not None:
            try:
                run_state.timeline.write(run_state.run_dir / "timeline.json", run_state.redact_name)
            except OSError as error:
                logger.warning("the timeline could not be written: %s", error)

    def _report(self, stats: RunStats, durable: bool) -> None:
        self._write_status(stats)
        with contextlib.suppress(OSError):  # The next checkpoint tries again, and reports it.
            self._run_state.rejected.write(durable=durable)

    def _write_status(self, now: RunStats) -> None:
        run_state = self._run_state
        # A run that had already finished has no log, and leaves its folder as it was.
        if run_state.folder is None or run_state.run_dir is None or run_state.log is None:
            return
        before, self._shown = self._shown, now
        try:
            listed_in = self._listed_in()
            stats, figures = redacted(now, run_state.redact), figures_between(before, now)
            write_status(run_state.run_dir, run_state.folder.attempt, stats, figures, self._graph, listed_in)
        except OSError as error:
            if not self._unwritable:
                logger.warning("the run's status could not be written: %s", error)
            self._unwritable = True

    def _listed_in(self) -> Any:
        """The segments of each list of lost records. On a disk, a list is one file."""
        return None


class BucketReporter(FolderReporter):
    """Reports to a bucket, in a thread of its own, since slow answers would spoil the monitor's samples.

    It fails the run soon after a newer attempt has taken the folder, even if no checkpoint is due.
    """

    def start(self) -> None:
        super().start()
        if self._run_state.log is not None:
            self._run_state.coordinator.start(ThreadRunner(self._keep_reporting, name="pipectl status"))

    def update(self, stats: RunStats) -> None:
        pass

    def _keep_reporting(self) -> None:
        coordinator = self._run_state.coordinator
        try:
            while coordinator.sleep_blocking(BUCKET_SECONDS):
                # A live source's records are not read again, so their list must not wait for a checkpoint.
                self._report(self._stats(), durable=self._plan.live)
        except TakenOver as error:
            coordinator.request_stop(error)
            coordinator.cancel()

    def _listed_in(self) -> Any:
        """Raises `TakenOver` if the folder is no longer this attempt's to write to."""
        assert self._run_state.folder is not None
        self._run_state.folder.check_owner()
        return self._run_state.rejected.for_checkpoint().get("listed_in")


def reporter_for(plan: Plan, stats: Callable[[], RunStats], graph: Sequence[GraphNode]) -> FolderReporter:
    folder = plan.run_state.run_dir
    return (BucketReporter if folder is not None and folder.remote else FolderReporter)(plan, stats, graph)
