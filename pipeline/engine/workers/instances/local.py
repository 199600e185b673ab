"""`Instances` are those of one worker. This module also runs in worker processes and on Dask workers."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.definition.classes import leave_instance, start_instance
from pipeline.definition.functions import function_name
from pipeline.engine.workers.messages import StageCall
from pipeline.errors import StageError, describe_exception, unwrapped

logger = logging.getLogger("pipeline")


def start_failure(call: StageCall, error: BaseException) -> StageError:
    return _failure(call, "could not be started", error)


def clean_up_failure(call: StageCall, error: BaseException) -> StageError:
    return _failure(call, "could not be cleaned up", error)


def _failure(call: StageCall, what: str, error: BaseException) -> StageError:
    error = unwrapped(error)
    message = f"{function_name(call.function)} {what}: {describe_exception(error)}"
    failure = StageError(message, stage=call.name, where=call.where)
    failure.__cause__ = error
    return failure


class Instances:
    """One worker's instances of the classes among `calls`, which are built when they are first used.

    A pickled copy has none yet. Several threads may use it at once, as those of a Dask worker do.
    """

    def __init__(self, calls: Sequence[StageCall]) -> None:
        self.has_classes = any(call.is_class for call in calls)
        self.starting = False
        self._calls = calls
        self._started: list[StageCall] = []
        self._exits: list[tuple[StageCall, contextlib.ExitStack]] = []
        self._failure: StageError | None = None
        self._users = 0
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return Instances, (self._calls,)

    def start(self) -> Sequence[StageCall]:
        """The calls, with an instance in the place of each class. A failure to start is not tried again."""
        with self._changed:
            if self._failure is not None:
                raise self._failure
            for call in self._calls[len(self._started) :]:
                self._started.append(self._start(call) if call.is_class else call)
            return list(self._started)

    def _start(self, call: StageCall) -> StageCall:
        self._exits.append((call, exits := contextlib.ExitStack()))
        try:
            self.starting = True
            return call._replace(function=start_instance(call.function, exits), is_class=False)
        except (Exception, SystemExit) as error:
            self._failure = start_failure(call, error)
            raise self._failure from self._failure.__cause__
        finally:
            self.starting = False

    @contextlib.contextmanager
    def using(self) -> Iterator[Sequence[StageCall]]:
        """`start`, for calls that another thread's `close` should wait for."""
        with self._changed:
            calls = self.start()
            self._users += 1
        try:
            yield calls
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close(self, failure: BaseException | None, patience: float = 0.0) -> list[StageError]:
        """Leave the instances, the last one first, and return the errors of those that fail.

        They are told of the run's `failure`. It waits up to `patience` seconds for the calls that are under
        way in other threads.
        """
        failures = []
        with self._changed:
            self._changed.wait_for(lambda: not self._users, min(patience, threading.TIMEOUT_MAX))
            self._failure = StageError("the run has ended")
            self._started.clear()
            while self._exits:
                call, exits = self._exits.pop()
                try:
                    leave_instance(exits, failure)
                except (Exception, SystemExit) as error:
                    failures.append(clean_up_failure(call, error))
        return failures

    def __del__(self) -> None:
        # A Dask worker outlives a driver that is killed, and then only drops what that had sent.
        for failure in self.close(StageError("the main program is gone")) if self._exits else ():
            logger.error("%s", failure, exc_info=failure)
