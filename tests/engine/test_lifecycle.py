import asyncio
import contextlib
import itertools
import logging
import random
import signal
import sys
import threading

import anyio
import numpy as np
import psutil
import pytest

from pipeline import CheckpointError, Pipeline, PipelineError, sinks
from runners import Queue

pytestmark = pytest.mark.anyio


async def echo(x):
    await anyio.sleep(0)
    return x


async def settled(count):
    """Waits until `count()` has stood still, and returns it."""
    last = None
    while last != (now := count()):
        last = now
        await anyio.sleep(0.15)
    return last


@pytest.mark.parametrize("leave", ["break", "raise"])
@pytest.mark.parametrize("state", ["yielding", "awaiting"])
@pytest.mark.parametrize("holds_group", [False, True])
async def test_a_generators_cleanup_runs_in_its_own_task_before_the_block_ends(leave, state, holds_group):
    tasks = []

    async def source():
        tasks.append(anyio.get_current_task().id)
        try:
            async with anyio.create_task_group() if holds_group else contextlib.nullcontext() as group:
                if holds_group:
                    group.start_soon(anyio.sleep_forever)
                for item in itertools.count():
                    if item == 1 and state == "awaiting":
                        await anyio.sleep_forever()
                    yield item
        finally:
            await anyio.sleep(0.005)
            tasks.append(anyio.get_current_task().id)

    raised = None
    try:
        async with Pipeline(source).map(echo).open() as run:
            async for _ in run:
                if leave == "raise":
                    raise KeyError
                break
    except KeyError as error:
        raised = error
    assert (raised is not None) == (leave == "raise")
    assert len(tasks) == 2
    assert tasks[0] == tasks[1]


async def test_the_failure_of_a_task_that_a_source_started_is_raised():
    async def fail():
        await anyio.sleep(0.01)
        raise ValueError("child")

    async def source():
        async with anyio.create_task_group() as group:
            group.start_soon(fail)
            while True:
                yield 1

    with pytest.raises(PipelineError, match="ValueError: child"):
        await Pipeline(source).run()


async def test_a_hundred_runs_leave_nothing_behind(tmp_path):
    await anyio.to_thread.run_sync(int)  # Trio keeps an idle thread of its own.
    earlier = set(threading.enumerate())  # Those of other tests may end meanwhile.

    def counts():
        process = psutil.Process()
        return (
            set(threading.enumerate()) - earlier,
            len(anyio.get_running_tasks()),
            process.num_fds(),
            len(process.children()),
        )

    def lines():
        with open(__file__) as file:
            yield from itertools.cycle(file)

    pipe, kept, before = (
        Pipeline(lines).map(len, workers=2).map(echo, workers=4).prefetch(2).batch(2),
        [],
        counts(),
    )
    for number in range(100):
        async with pipe.open(run_dir=tmp_path / str(number) if number % 25 == 0 else None) as run:
            assert [len(await anext(run)) for _ in range(3)] == [2, 2, 2]
        kept.append(run)
        assert counts() == before


async def test_a_run_changes_no_global_state(tmp_path):
    def state():
        return signal.getsignal(signal.SIGTERM), sys.getswitchinterval(), list(logging.root.handlers)

    before = state()
    async with Pipeline(range(9)).open(run_dir=tmp_path) as run:
        await anext(run)
        assert state() == before


async def test_plain_functions_never_run_on_the_loop_and_async_ones_do():
    async def on_loop(ident):
        return ident, threading.get_ident()

    async with Pipeline(range(3)).map(lambda _: threading.get_ident()).map(on_loop).open() as run:
        async for plain, asynchronous in run:
            assert plain != asynchronous == threading.get_ident()


@pytest.mark.parametrize(
    ("build", "bound"),
    [
        (lambda source, make: Pipeline(source), 10),
        (lambda source, make: Pipeline(source).map(lambda x: x, workers=2).prefetch(3), 24),
        (lambda source, make: Pipeline(range(10**9)).map(make), 24),
        (lambda source, make: Pipeline(range(10**9)).map(make, workers=4), 32),
        (lambda source, make: Pipeline(range(10**9)).flat_map(lambda _: source(), workers=2), 64),
        (lambda source, make: Pipeline(source).map(echo, workers=8), 24),
    ],
)
async def test_endless_8_mb_items_stop_when_the_consumer_pauses(build, bound):
    made = []

    def make(_=None):
        made.append(None)
        return np.ones(8 << 20, np.uint8)

    def source():
        while True:
            yield make()

    async with build(source, make).open() as run:
        for _ in range(10):
            await anext(run)
        assert await settled(lambda: len(made)) - 10 <= bound


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_an_ordered_map_whose_first_item_stalls_holds_few_results(asynchronous):
    release, made = threading.Event(), []

    def make(x):
        release.wait(None if x == 0 else 0)
        made.append(x)
        return np.ones(8 << 20, np.uint8)

    async def make_async(x):
        while x == 0 and not release.is_set():
            await anyio.sleep(0.01)
        return make(x)

    async with Pipeline(range(10**9)).map(make_async if asynchronous else make, workers=4).open():
        held = await settled(lambda: len(made))
        release.set()
    assert 3 <= held <= 16


async def test_an_item_does_not_wait_for_the_next_after_a_fast_stretch():
    received = threading.Event()

    def source():
        yield from range(50_001)
        received.wait()

    with anyio.fail_after(20):
        async with Pipeline(source).map(int, workers=2).map(echo, workers=64).filter(bool).open() as run:
            async for item in run:
                if item == 50_000:
                    received.set()


async def test_consumers_that_time_out_and_retry_get_every_item_once(anyio_backend):
    rng, got = random.Random(1), []

    async def source():
        for item in range(300):
            await anyio.sleep(rng.choice([0, 3e-4]))
            yield item

    async def consume(run):
        while True:
            patience = rng.choice([0, 1e-5, 1e-4, 1e-3])
            try:
                if anyio_backend == "asyncio" and rng.random() < 0.5:
                    got.append(await asyncio.wait_for(anext(run), patience))
                else:
                    with anyio.move_on_after(patience):
                        got.append(await anext(run))
            except TimeoutError:
                continue
            except StopAsyncIteration:
                return

    async with Pipeline(source).map(int, workers=2).open() as run, anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(consume, run)
    assert sorted(got) == list(range(300))


@pytest.mark.parametrize("flavour", ["plain", "async"])
async def test_request_stop_delivers_all_that_a_generator_yielded(flavour):
    made, got = [], []

    def plain():
        for item in itertools.count():
            made.append(item)
            yield item

    async def asynchronous():
        for item in plain():
            yield item

    async with Pipeline(plain if flavour == "plain" else asynchronous).map(echo).batch(7).open() as run:
        async for batch in run:
            got.extend(batch.tolist())
            run.request_stop()
    assert got == made
    assert run.stats().status == "stopped"


async def test_a_stop_leaves_the_part_filled_batch_to_the_resumed_run(items):
    pipe = Pipeline(range(1_000_003)).batch(1000)
    async with pipe.open() as run:
        run.request_stop()
        head = [batch async for batch in run]
    tail = items(pipe, position=run.position())
    assert [len(batch) for batch in head + tail] == [1000] * 1000 + [3]


async def test_cancel_ends_a_blocked_iteration_from_another_task():
    async with Pipeline(Queue()).open() as run, anyio.create_task_group() as tasks:

        async def cancel():
            await anyio.sleep(0.01)
            run.cancel()

        tasks.start_soon(cancel)
        assert [item async for item in run] == []


async def test_a_queue_is_a_live_source():
    queue = Queue()
    async with Pipeline(queue).batch(4, timeout="20ms").open() as run:
        await queue.put(1)
        assert (await anext(run)).tolist() == [1]
        with pytest.raises(CheckpointError, match="has no position"):
            run.position()
        for item in range(2, 9):
            queue.put_nowait(item)
        run.request_stop()
        assert np.concatenate([batch async for batch in run]).tolist() == list(range(2, 9))
    assert not queue.closed


async def test_a_stop_publishes_what_a_live_source_gave(tmp_path):
    queue = Queue()
    async with Pipeline(queue).write(sinks.jsonl(tmp_path / "out.jsonl")).open() as run:
        await queue.put({"n": 1})
        await anext(run)
        run.request_stop()
        assert [item async for item in run] == []
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 1


async def test_a_plain_with_works_where_a_loop_is_running(items):
    assert items(Pipeline(range(3)).map(echo)) == [0, 1, 2]


async def test_a_function_that_never_returns_is_abandoned_after_the_grace_period(caplog):
    entered, release = threading.Event(), threading.Event()

    def hangs(x):
        entered.set()
        release.wait()

    async with Pipeline(range(3)).map(hangs).open(grace=0.05):
        while not entered.is_set():
            await anyio.sleep(0.001)
    release.set()
    assert "did not stop within 0.05 s" in caplog.text
    assert "in hangs" in caplog.text


def test_a_run_is_used_inside_its_block_and_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Pipeline(range(3)).open()
    with pytest.raises(PipelineError, match="has not started"):
        next(run)
    with run:
        run.log.scalar("discarded", next(run), step=0)
    with pytest.raises(PipelineError, match="has ended"):
        next(run)
    with pytest.raises(PipelineError, match="entered once"), run:
        pass
    assert list(tmp_path.iterdir()) == []


async def test_a_cancellation_never_passes_for_the_end_of_the_data(tmp_path):
    def rows():
        while True:
            yield {"n": 1}

    for number in range(30):
        async with Pipeline(rows).write(sinks.jsonl(tmp_path / "out.jsonl")).open() as run:
            await anyio.sleep(number / 10_000)
        assert run.stats().status == "stopped"
    assert list(tmp_path.iterdir()) == []


async def test_a_failure_that_costs_the_output_is_raised_even_if_nobody_iterated(tmp_path):
    pipe = Pipeline([{"n": 1}, {"n": object()}]).write(sinks.jsonl(tmp_path / "out.jsonl"))
    with pytest.raises(PipelineError, match="source row 1"):
        async with pipe.open() as run:
            await settled(lambda: run.stats().read)


async def test_a_stop_straight_after_the_start_does_not_wait_for_the_grace_period():
    with anyio.fail_after(30):
        for _ in range(20):
            async with Pipeline(Queue()).open(grace=100) as run:
                run.request_stop()
                assert [item async for item in run] == []
