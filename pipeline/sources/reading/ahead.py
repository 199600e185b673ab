"""Making many slow requests at once, and taking their results in order."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from pipeline.data.chunk import Stopped
from pipeline.definition.context import Context
from runners import Queue, ThreadRunner

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 32
_AHEAD_BYTES = 128 << 20
# More are queued than there are threads, so that one slow answer does not leave the others idle.
_QUEUED = 4


def each(context: Context, request: Callable[[T], R], items: Iterable[T], at_once: bool) -> list[R]:
    """The result of `request` for each item, made one after another or, if `at_once`, by several threads."""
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
) -> Generator[concurrent.futures.Future[R]]:
    """The outcome of `request` for each item, once it is there. Close the generator to end its threads.

    The results that wait are bounded in number, and by the sum of their items' `size`.
    """
    tasks: Queue[Callable[[], None]] = Queue(_QUEUED * workers)
    waiting: collections.deque[tuple[concurrent.futures.Future[R], int]] = collections.deque()
    held = started = 0

    def work() -> None:
        for task in tasks:
            if not dropped:
                task()

    def submit(item: T) -> concurrent.futures.Future[R]:
        future: concurrent.futures.Future[R] = concurrent.futures.Future()

        def task() -> None:
            try:
                future.set_result(request(item))
            except (Exception, Stopped) as error:
                future.set_exception(error)

        tasks.put_nowait(task)
        return future

    def oldest() -> concurrent.futures.Future[R]:
        nonlocal held
        future, weight = waiting.popleft()
        while not concurrent.futures.wait([future], 0.05).done:
            context.check()
        held -= weight
        return future

    dropped = False
    try:
        for item in items:
            weight = size(item)
            while waiting and (len(waiting) >= _QUEUED * workers or held + weight > _AHEAD_BYTES):
                yield oldest()
            if started < workers:
                context.coordinator.start(ThreadRunner(work, name=f"pipectl {context.name} request"))
                started += 1
            waiting.append((submit(item), weight))
            held += weight
        while waiting:
            yield oldest()
    finally:
        dropped = True
        tasks.close()
