import asyncio
import random
import threading

import anyio
import numpy as np
import pytest

from runners import Queue, QueueClosed, size_of

pytestmark = pytest.mark.anyio


async def test_items_come_out_in_order_and_then_the_end():
    queue = Queue(capacity=3)
    for item in (1, None, "three"):
        await queue.put(item)
    with pytest.raises(anyio.WouldBlock):
        queue.put_nowait(4)
    queue.close()
    assert [item async for item in queue] == [1, None, "three"]
    with pytest.raises(QueueClosed):
        await queue.get()
    with pytest.raises(QueueClosed):
        await queue.put(5)


async def test_the_cause_comes_after_the_items_and_to_every_consumer():
    queue, cause = Queue(), ValueError("broken")
    await queue.put(1)
    queue.close(cause)
    queue.close()
    assert await queue.get() == 1
    for _ in range(2):
        with pytest.raises(ValueError) as raised:
            await anext(queue)
        assert raised.value is cause


@pytest.mark.parametrize("cause", [StopIteration(), StopAsyncIteration(), QueueClosed()])
async def test_no_cause_looks_like_the_end(cause):
    queue = Queue()
    queue.close(cause)
    with pytest.raises((RuntimeError, QueueClosed)):
        async for _ in queue:
            pass
    with pytest.raises((RuntimeError, QueueClosed)):
        list(queue)


async def test_bytes_are_bounded_but_an_empty_queue_admits_an_oversized_item():
    queue = Queue(capacity=100, max_bytes=10_000)
    queue.put_nowait(np.zeros(50_000, np.uint8))
    with pytest.raises(anyio.WouldBlock):
        queue.put_nowait(b"x")
    await queue.get()
    queue.put_nowait({"a": b"x" * 6000})
    with pytest.raises(anyio.WouldBlock):
        queue.put_nowait({"a": b"x" * 6000})
    statistics = queue.statistics()
    assert (statistics.items, statistics.closed) == (1, False)
    assert 6000 <= statistics.bytes < 7000


def test_size_follows_containers_and_attributes():
    class Holder:
        def __init__(self):
            self.data = [np.zeros(1000, np.uint8) for _ in range(100)]

    assert 100_000 <= size_of(Holder()) < 120_000
    loop = []
    loop.append(loop)
    assert size_of(loop) < 1000


async def test_threads_and_tasks_share_a_queue():
    there, back = Queue(2), Queue(2)

    def echo():
        for item in there:
            back.put_blocking(item)
        back.close()

    async def send():
        for item in range(500):
            await there.put(item)
        there.close()

    thread = threading.Thread(target=echo)
    thread.start()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        assert [item async for item in back] == list(range(500))
    thread.join()


def test_a_blocking_call_times_out():
    queue = Queue(1)
    with pytest.raises(TimeoutError):
        queue.get_blocking(0.001)
    queue.put_blocking(1)
    with pytest.raises(TimeoutError):
        queue.put_blocking(2, 0.001)
    assert queue.statistics().waiting_to_put == 0
    assert queue.peek() == [1]


async def test_consumers_and_producers_that_time_out_and_retry_lose_nothing(anyio_backend):
    queue, got, rng = Queue(2), [], random.Random(0)

    async def impatient(operation):
        while True:
            patience = rng.choice([0, 1e-5, 1e-4, 1e-3])
            if anyio_backend == "asyncio" and rng.random() < 0.5:
                try:
                    return await asyncio.wait_for(operation(), patience)
                except TimeoutError:
                    continue
            with anyio.move_on_after(patience):
                return await operation()

    async def consume():
        with pytest.raises(QueueClosed):
            while True:
                got.append(await impatient(queue.get))

    async with anyio.create_task_group() as tasks:
        for _ in range(4):
            tasks.start_soon(consume)
        for item in range(400):
            await impatient(lambda item=item: queue.put(item))
            await anyio.sleep(rng.choice([0, 0, 2e-4]))
        queue.close()
    assert sorted(got) == list(range(400))
