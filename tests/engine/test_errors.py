import asyncio
import threading

import anyio
import pytest

from pipeline import DefinitionError, Pipeline, StageError
from runners import QueueClosed

pytestmark = pytest.mark.anyio


def failing_at(*bad, error=ValueError):
    def check(x):
        if x in bad:
            raise error(f"no {x}")
        return x

    return check


def as_async(function):
    async def check(x):
        await anyio.sleep(0)
        return function(x)

    return check


WAYS = {
    "inline": lambda pipe, f, **o: pipe.map(f, **o),
    "threads": lambda pipe, f, **o: pipe.map(f, workers=3, **o),
    "tasks": lambda pipe, f, **o: pipe.map(as_async(f), workers=3, **o),
    "filter": lambda pipe, f, **o: pipe.filter(lambda x: f(x) is not None, **o),
    "flat_map": lambda pipe, f, **o: pipe.flat_map(lambda x: [f(x)], **o),
    "async flat_map": lambda pipe, f, **o: pipe.flat_map(as_async(lambda x: [f(x)]), workers=2, **o),
}


async def until_failure(pipe, **options):
    got = []
    with pytest.raises(StageError) as raised:
        async with pipe.open(**options) as run:
            async for item in run:
                got.append(item)
    return got, raised.value


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "kind", [ValueError, StopIteration, StopAsyncIteration, IndexError, EOFError, QueueClosed, SystemExit]
)
async def test_any_exception_is_a_stage_failure_after_the_items_before_it(way, kind):
    pipe = WAYS[way](Pipeline(range(100)).map(int), failing_at(40, error=kind), name="middle").map(int)
    got, error = await until_failure(pipe)
    assert got == list(range(40))
    assert (type(error), error.stage, error.key.row) == (StageError, "middle", 40)
    # Python itself replaces a StopIteration that leaves a coroutine.
    assert isinstance(error.__cause__, kind) or isinstance(error.__cause__.__cause__, kind)


async def test_the_message_names_stage_declaration_and_record():
    pipe = Pipeline(range(9)).map(failing_at(4))
    _, error = await until_failure(pipe)
    line = test_the_message_names_stage_declaration_and_record.__code__.co_firstlineno + 1
    assert str(error).endswith(f"test_errors.py:{line}) failed on source row 4: ValueError: no 4")
    assert str(error).startswith('stage "check" (')


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stray_cancellation_in_an_async_function_is_a_failure(anyio_backend):
    got, error = await until_failure(
        Pipeline(range(5)).map(as_async(failing_at(2, error=asyncio.CancelledError)))
    )
    assert (got, error.key.row) == ([0, 1], 2)


@pytest.mark.parametrize("kind", [ValueError, IndexError, EOFError, QueueClosed, TimeoutError, StopIteration])
@pytest.mark.parametrize("flavour", ["plain", "async", "indexed"])
async def test_a_sources_exception_is_never_its_end(flavour, kind):
    check = failing_at(3, error=kind)

    def plain():
        for x in range(9):
            yield check(x)

    async def asynchronous():
        for x in range(9):
            yield check(x)

    class Indexed:
        __len__ = lambda self: 9  # noqa: E731
        __getitem__ = staticmethod(check)

    got, error = await until_failure(
        Pipeline({"plain": plain, "async": asynchronous, "indexed": Indexed()}[flavour])
    )
    assert (got, error.key.row) == ([0, 1, 2], 3)


async def test_the_earliest_records_error_wins_and_the_rest_are_attached():
    later_failed = threading.Event()

    def first(x):
        if x == 1:
            later_failed.set()
            raise KeyError(x)
        return x

    def second(x):
        later_failed.wait()
        threading.Event().wait(0.05)
        raise ValueError(x)

    _, error = await until_failure(Pipeline(range(9)).map(first, workers=2).map(second))
    assert (error.stage, error.key.row) == ("second", 0)
    assert [(other.stage, other.key.row) for other in error.others] == [("first", 1)]


async def test_an_error_in_read_ahead_that_nobody_consumed_is_not_raised():
    pipe = Pipeline(range(100)).map(failing_at(5), workers=2)
    async with pipe.open() as run:
        assert await anext(run) == 0
        await anyio.sleep(0.02)
    async with pipe.take(5).open() as run:
        assert [item async for item in run] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("stage", ["map", "flat_map"])
async def test_read_ahead_that_fails_while_it_is_cancelled_is_not_raised(stage):
    async def call(x):
        try:
            await anyio.sleep(100 * x)
            return [x]
        finally:
            if x:
                raise ValueError(x)

    assert (await getattr(Pipeline(range(9)), stage)(call, workers=4).take(1).run()).items == 1


@pytest.mark.parametrize("flavour", ["plain", "async"])
async def test_an_error_in_a_sources_cleanup_is_raised_at_exit(flavour):
    def plain():
        try:
            yield from range(10**9)
        finally:
            raise OSError("closing")

    async def asynchronous():
        try:
            while True:
                yield 1
        finally:
            raise OSError("closing")

    with pytest.raises(StageError, match=r'"python".*OSError: closing'):
        async with Pipeline(plain if flavour == "plain" else asynchronous).open() as run:
            await anext(run)


async def test_a_failure_gives_no_short_batch():
    got, _ = await until_failure(Pipeline(range(100)).map(failing_at(10)).batch(4))
    assert [len(batch) for batch in got] == [4, 4]


@pytest.mark.parametrize("way", WAYS)
async def test_max_errors_belongs_to_its_stage(way):
    def pipe(bad_in_a, bad_in_b):
        first = WAYS[way](Pipeline(range(20), epochs=2), failing_at(*bad_in_a), name="a", max_errors=3)
        return first.map(failing_at(*bad_in_b), name="b")

    summary = await pipe([0, 7, 19], []).run()
    assert (summary.items, summary.rejected, summary.stages["a"].rejected) == (34, 3, 3)
    _, error = await until_failure(pipe([0, 7, 8, 19], []))
    assert (error.stage, error.key.row) == ("a", 19)
    assert "max_errors=3" in str(error)
    _, error = await until_failure(pipe([0], [5]))
    assert (error.stage, error.key.row) == ("b", 5)


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_retry_gets_the_same_random_numbers(asynchronous):
    draws = []

    def flaky(x, rng):
        draws.append(rng.random())
        if len(draws) < 3:
            raise OSError
        return x

    async def flaky_async(x, rng):
        return flaky(x, rng)

    assert (await Pipeline([1]).map(flaky_async if asynchronous else flaky, retries=2).run()).items == 1
    assert len(draws) == 3
    assert len(set(draws)) == 1


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_retried_flat_map_repeats_no_child(asynchronous):
    attempts = []

    def children(x):
        attempts.append(x)
        yield from "ab"
        if len(attempts) == 1:
            raise OSError
        yield "c"

    async def children_async(x):
        for child in children(x):
            yield child

    async with Pipeline([0]).flat_map(children_async if asynchronous else children, retries=1).open() as run:
        assert [child async for child in run] == ["a", "b", "c"]


async def test_timeout_is_for_each_attempt():
    calls = []

    async def hangs_once(x):
        calls.append(x)
        await anyio.sleep(100 if x == 2 or calls.count(x) == 1 else 0)
        return x

    got, error = await until_failure(Pipeline(range(3)).map(hangs_once, timeout="50ms", retries=1, workers=3))
    assert got == [0, 1]
    assert isinstance(error.__cause__, TimeoutError)
    with pytest.raises(DefinitionError, match="a thread cannot be stopped"):
        Pipeline(range(3)).map(int, timeout=1)


@pytest.mark.parametrize("stage", ["map", "filter", "flat_map"])
async def test_a_lambda_around_an_async_function_is_explained(stage):
    _, error = await until_failure(getattr(Pipeline(range(3)), stage)(lambda x: anyio.sleep(0)))
    assert "coroutine" in str(error)


@pytest.mark.parametrize("flavour", ["thread", "task", "generator"])
async def test_a_stall_is_reported_with_stage_record_age_and_stack(flavour, caplog):
    def waits_here(x):
        while x == 3 and "stuck" not in caplog.text:
            threading.Event().wait(0.01)
        return x

    async def awaits_here(x):
        while x == 3 and "stuck" not in caplog.text:
            await anyio.sleep(0.01)
        return x

    def generator():
        yield from map(waits_here, range(5))

    pipe, stage = {
        "thread": (Pipeline(range(5)).map(int).map(waits_here), "waits_here"),
        "task": (Pipeline(range(5)).map(awaits_here), "awaits_here"),
        "generator": (Pipeline(generator), "python"),
    }[flavour]
    await pipe.run(stall=0.4)
    assert f'stage "{stage}" has been stuck on ' in caplog.text
    assert " row 3 for " in caplog.text
    assert "waits_here\n" in caplog.text
