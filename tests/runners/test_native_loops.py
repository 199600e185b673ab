"""Programs start their loop with `asyncio.run` or `trio.run`, which tell anyio less than `anyio.run` does."""

import asyncio
import threading

import anyio
import pytest
import trio

from runners import Coordinator, Queue, TaskRunner, ThreadRunner


def finishes(run):
    """A failure here is a hang, so the loop gets a thread that can be left behind."""
    results = []
    thread = threading.Thread(target=lambda: results.append(run()), daemon=True)
    thread.start()
    thread.join(20)
    return results


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"])
def test_a_thread_can_start_a_task(run):
    async def main():
        queue = Queue()
        async with Coordinator() as coordinator:
            coordinator.start(ThreadRunner(coordinator.start, TaskRunner(queue.put, "started")))
            return await queue.get()

    assert finishes(lambda: run(main)) == ["started"]


def test_a_plain_callback_such_as_a_signal_handler_can_cancel():
    async def main():
        async with Coordinator() as coordinator:
            coordinator.start(TaskRunner(anyio.sleep_forever))
            asyncio.get_running_loop().call_later(0.01, coordinator.cancel)
            await coordinator.join()
        return coordinator.stragglers

    assert finishes(lambda: asyncio.run(main())) == [[]]
