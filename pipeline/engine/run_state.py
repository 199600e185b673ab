"""`RunState` holds what all the nodes of one run share: its coordinator, log, meters and lost records."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping
from typing import Any

from pipeline.checkpoint.secrets import Redaction, secrets_of, secrets_of_environment
from pipeline.checkpoint.store import RunFolder
from pipeline.data.position import LostRecords
from pipeline.definition.context import Eager
from pipeline.definition.growth import StartingPoint
from pipeline.definition.nodes import Definition
from pipeline.distributed.host_group import HostGroup
from pipeline.engine.rejected import RejectedRecords
from pipeline.engine.stats.activity import Activities
from pipeline.engine.stats.meters import ConsumerMeter, Meter
from pipeline.engine.stats.timeline import Timeline
from pipeline.engine.workers.instances.lifetimes import Lifetimes
from pipeline.errors import StageError
from pipeline.events import EventLog
from pipeline.storage.paths import Location
from runners import Coordinator

ORDER_VERSION = 2
"""The version of the order of items. Increase it when that order changes: a stored run keeps its own."""

_FAILURES_KEPT = 100


class RunState:
    """One run's services and counts. The plan, each node's context and the monitor all refer to it."""

    def __init__(
        self, coordinator: Coordinator, run_dir: Location | None, definition: Definition, timeline: bool
    ) -> None:
        self.coordinator = coordinator
        self.folder = None if run_dir is None else RunFolder(run_dir)
        self.run_dir = run_dir
        """Where this host keeps its logs: the run's folder, or one inside it."""
        self.log: EventLog | None = None
        self.hosts = HostGroup()
        self.eager: Eager | None = None
        self.timeline = Timeline() if timeline else None
        self.activities = Activities(self.timeline)
        self.consumer = ConsumerMeter()
        variables = definition.variables or {}
        self.redact = Redaction(variables, [*secrets_of(definition), *secrets_of_environment()], words=True)
        """Hides secrets and environment variables in free text."""
        self.redact_name = Redaction(variables, words=False)
        """Hides environment variables in names and tags, but not short values that occur by chance."""
        self.rejected = RejectedRecords(self.redact)
        self.losses: dict[tuple[str, int | None], tuple[LostRecords, ...]] = {}
        """The newest lost records, consumed or not, by the node's name and its lane."""
        self.meters: dict[str, Meter] = {}
        self.metrics: dict[str, float] = {}
        self.readers = contextlib.ExitStack()
        """Closes the readers of the sources."""
        self.lifetimes = Lifetimes(coordinator)
        self.live = False
        self.resumed: StartingPoint | None = None
        """What the run goes on from. It is set before the sources are opened."""
        self.may_set_aside = any(
            getattr(node, "max_errors", 0) or getattr(node, "too_long", None) == "drop"
            for node in definition.nodes()
        )
        self.failures: list[StageError] = []
        self.accept_changes = False
        self.changed_nodes: Collection[str] = ()
        """The first node that has changed since the position that this run goes on from, and all after it."""
        self.parent: RunFolder | None = None
        """The run that this one starts from, if its own folder had no checkpoint yet."""
        self.started_with = ORDER_VERSION
        """The `ORDER_VERSION` of the release that started the run."""
        self._lock = threading.Lock()

    def keep_order_of(self, record: Mapping[str, Any] | None) -> None:
        """Use the order version of the run that stored `record`. Call it before the sources are opened."""
        if record is not None:
            self.started_with = record.get("started_with", 1)  # The first release did not store it.

    def fail(self, error: StageError) -> None:
        """Note a stage's failure at once, since the consumer may stop at an earlier one."""
        with self._lock:
            if len(self.failures) < _FAILURES_KEPT and not any(error is known for known in self.failures):
                self.failures.append(error)
