"""What all the nodes of one run have in common."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.checkpoint.secrets import Redaction, secrets_of, secrets_of_environment
from pipeline.data.position import LostRecords
from pipeline.definition.context import Eager
from pipeline.definition.nodes import Definition
from pipeline.distributed.host_group import HostGroup
from pipeline.engine.rejected import RejectedRecords
from pipeline.engine.stats.activity import Activities
from pipeline.engine.stats.gil import GilProbe
from pipeline.engine.stats.meters import ConsumerMeter, Meter
from pipeline.engine.stats.timeline import Timeline
from pipeline.errors import StageError
from pipeline.events import EventLog
from runners import Coordinator

ORDER_VERSION = 2
"""Raised when a release changes the order of items, so that a stored run can keep its own."""

_FAILURES_KEPT = 100


class RunState:
    """`failures` are the errors that stages have raised, whether or not the consumer has reached them.

    `redact` hides secrets and variables in free text, and `redact_long` variables in names and tags.
    `losses` has each node's newest, consumed or not.
    """

    def __init__(
        self, coordinator: Coordinator, run_dir: Path | None, definition: Definition, timeline: bool
    ) -> None:
        self.coordinator = coordinator
        self.run_dir = run_dir
        self.log: EventLog | None = None
        self.hosts = HostGroup()
        self.eager: Eager | None = None
        self.timeline = Timeline() if timeline else None
        self.lanes = Activities(self.timeline)
        self.consumer, self.gil = ConsumerMeter(), GilProbe()
        variables = definition.variables or {}
        self.redact = Redaction(variables, [*secrets_of(definition), *secrets_of_environment()], words=True)
        self.redact_long = Redaction(variables, words=False)
        self.ledger = RejectedRecords(self.redact)
        self.losses: dict[str, tuple[LostRecords, ...]] = {}
        self.error_limits: dict[str, int | str] = {}
        self.meters: dict[str, Meter] = {}
        self.metrics: dict[str, float] = {}
        self.readers = contextlib.ExitStack()
        self.failures: list[StageError] = []
        self.accept_changes = False
        self.started_with = ORDER_VERSION
        self._lock = threading.Lock()

    def keep_order_of(self, record: Mapping[str, Any] | None) -> None:
        """Give items in the order of the run that stored `record`. Sources need to know as they open."""
        if record is not None:
            self.started_with = record.get("started_with", 1)  # The first release did not store it.

    def fail(self, error: StageError) -> None:
        with self._lock:
            if len(self.failures) < _FAILURES_KEPT and not any(error is known for known in self.failures):
                self.failures.append(error)
