"""One piece of a run's blocking work, such as setting up, done in a thread and waited for."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.data.chunk import Stopped
from pipeline.errors import PipelineError
from runners import Coordinator, ThreadRunner


class Errand:
    """The thread is the coordinator's, so unlike one of `anyio.to_thread`, it is not left behind."""

    def __init__(self, coordinator: Coordinator, work: Callable[[], None]) -> None:
        self._coordinator, self._runner = coordinator, ThreadRunner(self._do, work, name="pipectl set-up")
        self._failure: BaseException | None = PipelineError("the run was cancelled before it had started")
        coordinator.start(self._runner)

    def _do(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._failure = None
        except Stopped:
            pass
        except BaseException as error:
            self._failure = error

    async def wait(self) -> None:
        await self._coordinator.join(self._runner)
        if self._failure is not None:
            raise self._failure

    def wait_blocking(self) -> None:
        self._coordinator.join_blocking(self._runner)
        if self._failure is not None:
            raise self._failure
