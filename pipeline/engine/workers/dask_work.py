"""A group's tasks, as a cluster's worker does them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pipeline.engine.workers.results import StageCall
from pipeline.engine.workers.supervised import Fate, Path, ResultMessage, Task, run_task
from pipeline.sources.reading.remote_read import Loader, Unread, Unreadable
from runners.process.server import WorkerScope


class Equipment(NamedTuple):
    """What a worker gets once: the calls, and if it reads the source too, the means to."""

    calls: Sequence[StageCall]
    loader: Loader | None


def work(scope: WorkerScope, task: Task) -> Iterator[tuple[ResultMessage, dict[int, str]]]:
    """Each report, with the inputs that could not be read. They fail the first stage without an error."""
    (calls, loader), unreadable, reading = scope.state, {}, 0.0
    if isinstance(task.data, Unread):
        started = time.perf_counter()
        rows = loader(task.data)
        reading = time.perf_counter() - started
        unreadable = {i: row.message for i, row in enumerate(rows) if type(row) is Unreadable}
        fates: dict[tuple[int, Path], Fate] = {(0, (i,)): Fate(last_child=0) for i in unreadable}
        task = task._replace(data=rows, fates={**task.fates, **fates})
        if unreadable:
            # Whether that ends the run is for the source's `max_errors` to say, at the driver.
            calls = [calls[0]._replace(most_errors=max(1, calls[0].most_errors)), *calls[1:]]
    for report in run_task(WorkerScope(scope.board, calls), task):
        first, *rest = report.seconds
        yield report._replace(seconds=(first + reading, *rest)), unreadable
        reading = 0.0


def errand(scope: WorkerScope, function: Callable[..., Iterable[Any]], *args: Any) -> Iterable[Any]:
    return function(*args)
