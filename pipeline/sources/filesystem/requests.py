"""Retries requests to a file system after temporary failures, and makes many requests in parallel."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from pipeline.data.chunk import Stopped
from pipeline.definition.context import Context
from pipeline.storage.failures import is_lasting, retry_after
from runners import Queue, ThreadRunner

T = TypeVar("T")

POLL_SECONDS = 0.05
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10
_LONGEST_RETRY_AFTER = 300

R = TypeVar("R")

REQUESTS = 32
_AHEAD_BYTES = 128 << 20
# More are queued than there are threads, so that one slow answer does not leave the others idle.
_QUEUED = 4


@dataclasses.dataclass(frozen=True)
class Retries:
    """How many more times a request is tried. A pause ends, raising `Stopped`, once `cancelled()` is true."""

    count: int = 0
    cancelled: Callable[[], bool] = bool

    def __reduce__(self) -> Any:
        # The run that can be cancelled is in this process only.
        return Retries, (self.count,)

    def check(self) -> None:
        if self.cancelled():
            raise Stopped

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, POLL_SECONDS))


def retrying(action: Callable[[], T], retries: Retries) -> T:
    """Call `action`, and again after each temporary failure, with growing pauses."""
    pause = _FIRST_PAUSE
    for _ in range(retries.count):
        try:
            return action()
        except Exception as error:
            if is_lasting(error):
                raise
            asked = retry_after(error)
        retries.sleep(max(pause, min(asked, _LONGEST_RETRY_AFTER)))
        pause = min(4 * pause, _LONGEST_PAUSE)
    return action()


def each(context: Context, request: Callable[[T], R], items: Iterable[T], at_once: bool) -> list[R]:
    """Call `request` for each item and list the results. With `at_once`, several threads make the calls."""
    if not at_once:
        return list(map(request, items))
    with contextlib.closing(ahead(context, request, items)) as outcomes:
        return [outcome.result() for outcome in outcomes]


def ahead(
    context: Context,
    request: Callable[[T], R],
    items: Iterable[T],
    workers: int = REQUESTS,
    size: Callable[[T], int] = lambda _: 0,
) -> Generator[Future[R]]:
    """Call `request` for the items in `workers` threads, and yield their finished futures in order.

    The results that wait are bounded in number, and by the sum of their items' `size`. Closing the generator
    drops the requests that have not begun, and ends the threads.
    """
    tasks: Queue[Callable[[], None]] = Queue(_QUEUED * workers)
    waiting: collections.deque[tuple[Future[R], int]] = collections.deque()
    held = started = 0

    def work() -> None:
        for task in tasks:
            if not tasks.closed:
                task()

    def run(item: T, future: Future[R]) -> None:
        try:
            future.set_result(request(item))
        except (Exception, Stopped) as error:
            future.set_exception(error)

    def oldest() -> Future[R]:
        nonlocal held
        future, weight = waiting.popleft()
        while not wait([future], POLL_SECONDS).done:
            context.check()
        held -= weight
        return future

    try:
        for item in items:
            weight = size(item)
            while waiting and (len(waiting) >= _QUEUED * workers or held + weight > _AHEAD_BYTES):
                yield oldest()
            if started < workers:
                context.coordinator.start(ThreadRunner(work, name=f"pipectl {context.name} request"))
                started += 1
            future: Future[R] = Future()
            tasks.put_nowait(functools.partial(run, item, future))
            waiting.append((future, weight))
            held += weight
        while waiting:
            yield oldest()
    finally:
        tasks.close()
