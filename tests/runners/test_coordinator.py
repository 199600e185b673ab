import itertools
import threading

import anyio
import pytest
import trio.testing

from runners import Coordinator, Queue, QueueClosed, QueueRunner, TaskRunner, ThreadRunner
from runners.thread import Abandoned, to_thread, to_thread_blocking

pytestmark = pytest.mark.anyio


def counting(count, start=0):
    async def produce():
        for item in itertools.islice(itertools.count(start), count):
            yield item

    return produce


async def idle():
    await anyio.sleep_forever()
    yield


@pytest.mark.parametrize("how", ["request_stop", "cancel"])
async def test_a_stop_wakes_a_blocked_put_and_a_blocked_get(how):
    tasks_before = len(anyio.get_running_tasks())
    full, empty, out = Queue(1), Queue(1), Queue(1)

    async def relay():
        async for item in empty:
            yield item

    with anyio.fail_after(1):
        async with Coordinator() as coordinator:
            coordinator.start(QueueRunner(full, [counting(None)]))
            coordinator.start(QueueRunner(empty, [idle]))
            coordinator.start(QueueRunner(out, [relay]))
            await anyio.wait_all_tasks_blocked()
            assert (full.statistics().waiting_to_put, empty.statistics().waiting_to_get) == (1, 1)
            getattr(coordinator, how)()
            await coordinator.join()
            assert coordinator.should_stop
            assert [item async for item in full] == ([0, 1] if how == "request_stop" else [])
    assert len(anyio.get_running_tasks()) == tasks_before


async def test_the_queue_closes_after_its_last_producer():
    queue, got = Queue(4), []

    def in_a_thread():
        yield from range(1000, 1007)

    async def consume():
        async for item in queue:
            got.append(item)

    async with Coordinator() as coordinator, anyio.create_task_group() as tasks:
        coordinator.start(QueueRunner(queue, [counting(0), in_a_thread, counting(100)]))
        tasks.start_soon(consume)
        tasks.start_soon(consume)
    assert sorted(got) == [*range(100), *range(1000, 1007)]


@pytest.mark.parametrize("error", [ValueError("last"), QueueClosed("its own"), EOFError(), IndexError()])
async def test_the_last_producers_error_reaches_the_consumer(error):
    queue, got = Queue(100), []

    async def failing():
        await anyio.wait_all_tasks_blocked()
        yield "before"
        raise error

    async with Coordinator() as coordinator:
        coordinator.start(QueueRunner(queue, [counting(3), failing]))
        with pytest.raises(type(error)) as raised:
            async for item in queue:
                got.append(item)
    assert raised.value is error
    assert got == [0, 1, 2, "before"]


async def test_a_failure_cancels_upstream_and_downstream_drains():
    first, second, third, closed = Queue(2), Queue(8), Queue(1), anyio.Event()

    async def source():
        try:
            for item in itertools.count():
                yield item
        finally:
            closed.set()

    async def middle():
        async for item in first:
            if item == 5:
                raise ValueError("five")
            yield item

    async def last():
        async for item in second:
            yield item

    got = []
    with pytest.raises(ValueError, match="five") as raised:
        async with Coordinator() as coordinator:
            for queue, producer in [(first, source), (second, middle), (third, last)]:
                coordinator.start(QueueRunner(queue, [producer]))
            await closed.wait()
            async for item in third:
                got.append(item)
    assert got == [0, 1, 2, 3, 4]
    assert raised.value.__notes__ == ["raised in the runner middle"]
    assert raised.value.others == []


async def test_of_two_errors_one_is_raised_with_the_other_attached():
    barrier = threading.Barrier(2)

    def fail(name):
        barrier.wait()
        raise ValueError(name)

    with pytest.raises(ValueError) as raised:
        async with Coordinator() as coordinator:
            coordinator.start(ThreadRunner(fail, "a"))
            coordinator.start(ThreadRunner(fail, "b"))
            await coordinator.join()
    assert sorted(map(str, [raised.value, *raised.value.others])) == ["a", "b"]


async def test_an_error_after_a_clean_stop_is_raised_at_exit():
    async def producer():
        try:
            await anyio.sleep_forever()
            yield
        finally:
            raise OSError("while closing")

    with pytest.raises(OSError, match="while closing"):
        async with Coordinator() as coordinator:
            coordinator.start(QueueRunner(Queue(), [producer]))
            await anyio.wait_all_tasks_blocked()
            coordinator.request_stop()


async def test_request_stop_with_an_error_gives_it_to_the_consumer():
    queue = Queue(1)
    async with Coordinator() as coordinator:
        coordinator.start(QueueRunner(queue, [idle]))
        coordinator.request_stop(KeyError("why"))
        with pytest.raises(KeyError):
            await queue.get()


async def test_listed_exception_types_are_a_clean_stop():
    async def producer():
        yield 1
        raise EOFError

    queue = Queue()
    async with Coordinator(clean_stop=(EOFError,)) as coordinator:
        coordinator.start(QueueRunner(queue, [producer, idle]))
        assert [item async for item in queue] == [1]
    assert coordinator.error is None


async def test_the_blocks_own_exception_passes_unwrapped_and_cancel_spares_the_block():
    with pytest.raises(KeyError):
        async with Coordinator() as coordinator:
            coordinator.start(TaskRunner(anyio.sleep_forever))
            coordinator.cancel()
            await anyio.sleep(0.001)
            raise KeyError


async def test_a_cancellation_around_the_block_lets_cleanup_finish():
    steps = []

    async def work():
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(0.001)
            steps.append("closed")

    with anyio.CancelScope() as scope:
        async with Coordinator() as coordinator:
            coordinator.start(TaskRunner(work))
            await anyio.wait_all_tasks_blocked()
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert steps == ["closed"]


async def test_a_stuck_thread_is_abandoned_and_named_with_its_stack(caplog):
    entered, release = threading.Event(), threading.Event()

    def stuck_here():
        entered.set()
        release.wait()

    async with Coordinator(grace=0.05) as coordinator:
        coordinator.start(ThreadRunner(stuck_here, name="reader"))
        entered.wait()
    release.set()
    (straggler,) = coordinator.stragglers
    assert straggler.name == "reader"
    assert "stuck_here" in straggler.stack
    assert "reader did not stop" in caplog.text


def test_cleanup_gets_the_grace_period_and_no_more():
    async def slow_to_close():
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(3600)

    async def main():
        async with Coordinator(grace=5) as coordinator:
            coordinator.start(TaskRunner(slow_to_close))
            await anyio.sleep(1)
        return anyio.current_time(), coordinator.stragglers

    ended, (straggler,) = trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert ended == 6
    assert "sleep(3600)" in straggler.stack


@pytest.mark.parametrize("turns", range(6))
@pytest.mark.parametrize("then", ["waits", "spins"])
async def test_a_task_that_is_ready_to_run_is_cancelled_too(turns, then):
    steps = []

    async def work():
        try:
            for _ in range(3):
                await anyio.lowlevel.checkpoint()
                await anyio.lowlevel.checkpoint_if_cancelled()
            while True:
                await anyio.sleep(100 if then == "waits" else 0)
        finally:
            await anyio.sleep(0.001)
            steps.append("closed")

    async with Coordinator(grace=10) as coordinator:
        coordinator.start(runner := TaskRunner(work))
        while not runner.stack():
            await anyio.lowlevel.checkpoint()
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
    assert coordinator.stragglers == []
    assert steps == ["closed"] or then == "spins"


def test_a_plain_with_runs_tasks_and_threads():
    queue, before = Queue(1), threading.active_count()

    def in_a_thread():
        yield from "ab"

    with Coordinator() as coordinator:
        coordinator.start(QueueRunner(queue, [counting(2), in_a_thread]))
        coordinator.start(TaskRunner(anyio.sleep_forever))
        assert set(queue) == {0, 1, "a", "b"}
    assert threading.active_count() == before


async def test_a_stop_keeps_the_item_that_a_thread_was_putting():
    queue = Queue(1)

    def endless():
        yield from itertools.count()

    async with Coordinator() as coordinator:
        coordinator.start(QueueRunner(queue, [endless]))
        while not queue.statistics().waiting_to_put:
            await anyio.sleep(0.001)
        coordinator.request_stop()
        await coordinator.join()
    assert (list(queue), coordinator.stragglers) == ([0, 1], [])


async def test_to_thread_gives_its_result_or_its_error_to_the_caller_alone():
    async with Coordinator() as coordinator:
        assert await to_thread(coordinator, divmod, 7, 2) == (3, 1)
        with pytest.raises(ZeroDivisionError):
            await to_thread(coordinator, divmod, 7, 0)
        assert not coordinator.should_stop


def test_to_thread_does_not_wait_for_an_abandoned_call():
    release, threads = threading.Event(), []

    def stuck():
        threads.append(threading.current_thread())
        coordinator.cancel()
        release.wait()

    with Coordinator(grace=0.01) as coordinator, pytest.raises(Abandoned):
        to_thread_blocking(coordinator, stuck)
    release.set()
    threads[0].join()


def test_a_producer_that_stops_itself_is_told_of_a_stop_and_not_cancelled():
    def produce():
        stopped = threading.Event()
        with coordinator.on_stop(stopped.set):
            yield "before"
            stopped.wait()
        yield from ["after", "last"]

    with Coordinator() as coordinator:
        queue = Queue(capacity=1)
        coordinator.start(QueueRunner(queue, [produce], stops_itself=True))
        assert queue.get_blocking() == "before"
        coordinator.request_stop()
        assert list(queue) == ["after", "last"]
