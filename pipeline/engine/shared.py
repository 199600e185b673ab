"""What all the nodes of one run have in common."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pipeline.definition.nodes import Reader
from pipeline.engine.lanes import Lanes
from pipeline.engine.ledger import Ledger
from pipeline.engine.stats import Meter
from pipeline.errors import StageError
from pipeline.events import EventLog
from runners import Coordinator

_FAILURES_KEPT = 100


class Shared:
    """`failures` are the errors that stages have raised, whether or not the consumer has reached them."""

    def __init__(self, coordinator: Coordinator, run_dir: Path | None, variables: Mapping[str, str]) -> None:
        self.coordinator = coordinator
        self.run_dir = run_dir
        self.log: EventLog | None = None
        self.lanes = Lanes()
        self.ledger = Ledger(self.redact)
        self.meters: dict[str, Meter] = {}
        self.metrics: dict[str, float] = {}
        self.readers: list[Reader] = []
        self.failures: list[StageError] = []
        self.stopping = False
        self._on_stop: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._names = {value: name for name, value in variables.items() if value}
        values = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._secret = re.compile(rf"(?<![^\W_])(?:{values})(?![^\W_])|{_long(self._names)}")

    def redact(self, text: str) -> str:
        """`text` with the value of each environment variable that the YAML used replaced by `${NAME}`."""
        return self._secret.sub(lambda found: f"${{{self._names[found[0]]}}}", text) if self._names else text

    def fail(self, error: StageError) -> None:
        with self._lock:
            if len(self.failures) < _FAILURES_KEPT and not any(error is known for known in self.failures):
                self.failures.append(error)

    def request_stop(self) -> None:
        with self._lock:
            self.stopping = True
            callbacks = list(self._on_stop)
        for callback in callbacks:
            callback()

    @contextlib.contextmanager
    def on_stop(self, callback: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._on_stop.append(callback)
        try:
            if self.stopping:
                callback()
            yield
        finally:
            with self._lock:
                self._on_stop.remove(callback)


def _long(values: Mapping[str, str]) -> str:
    """A pattern for the values that are too long to be part of another word by chance."""
    return "|".join(re.escape(value) for value in values if len(value) >= 8) or "(?!)"
