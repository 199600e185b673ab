import itertools
import threading

import anyio
import pytest

from pipeline import Pipeline, StageError, sinks, sources


class Traffic:
    """A pipeline with every kind of function, each of which notes its thread."""

    def __init__(self):
        self.plain, self.asynchronous = set(), set()

    def pipe(self):
        def numbers():
            for n in range(12):
                self.plain.add(threading.current_thread())
                yield n

        async def more_numbers():
            async with anyio.create_task_group():
                for n in range(100, 104):
                    self.asynchronous.add(threading.current_thread())
                    await anyio.sleep(0)
                    yield n

        def table():
            self.plain.add(threading.current_thread())
            return [200, 201]

        def jitter(n, rng):
            self.plain.add(threading.current_thread())
            return n + int(rng.integers(2)) * 1000

        async def odd(n):
            self.asynchronous.add(threading.current_thread())
            await anyio.sleep(0)
            return n % 2

        async def twice(n):
            self.asynchronous.add(threading.current_thread())
            yield n
            yield -n

        parts = [Pipeline(part) for part in (numbers, more_numbers, table)]
        pipe = Pipeline(sources.concat(parts), epochs=2).map(jitter, workers=3).prefetch(4)
        return pipe.filter(odd, workers=4).flat_map(twice, workers=2).map(jitter).shuffle_buffer(5)


def test_the_same_items_come_from_the_callers_thread(items):
    traffic = Traffic()
    assert items(traffic.pipe(), eager=True) == items(Traffic().pipe())
    assert traffic.plain == traffic.asynchronous == {threading.current_thread()}


@pytest.mark.anyio
async def test_under_async_with_plain_functions_share_a_thread_off_the_loop():
    traffic = Traffic()
    async with traffic.pipe().open(eager=True) as run, Traffic().pipe().open() as normal:
        assert [n async for n in run] == [n async for n in normal]
    assert len(traffic.plain) == 1
    assert traffic.asynchronous == {threading.current_thread()} != traffic.plain
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pipectl")]


def test_processes_and_sinks_stay_in_the_thread_too(tmp_path):
    seen = []
    pipe = Pipeline(range(5)).map(lambda n: seen.append(threading.get_ident()) or {"n": n}, runner="process")
    assert pipe.write(sinks.jsonl(tmp_path / "out.jsonl")).run_sync(eager=True).written == 5
    assert seen == [threading.get_ident()] * 5
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 5


def unordered():
    merged = sources.merge([Pipeline(lambda: (n for n in range(20))), Pipeline(range(20, 40))])
    return Pipeline(merged).flat_map(lambda n: [n, n + 100], workers=3, ordered=False).shuffle_buffer(7)


@pytest.mark.parametrize("make", [lambda: Traffic().pipe(), unordered])
@pytest.mark.parametrize("eager_first", [True, False])
def test_a_position_serves_runs_of_both_kinds(items, make, eager_first):
    with make().open(eager=eager_first) as run:
        first, position = list(itertools.islice(run, 13)), run.position()
    rest = items(make(), position=position, eager=not eager_first)
    assert sorted(first + rest) == sorted(items(make()))


@pytest.mark.parametrize("stage", ["source", "fetch"])
def test_a_failure_names_its_record_and_generators_are_closed(stage):
    closed = []

    async def source():
        try:
            for n in itertools.count():
                yield 1 / (n - 2) if stage == "source" else n
        finally:
            closed.append(True)

    async def fetch(n):
        return 1 / (n - 2)

    pipe = Pipeline(sources.python(source, name="source")).map(fetch)
    with pytest.raises(StageError, match=f'"{stage}".* on source row 2: ZeroDivisionError'):
        pipe.run_sync(eager=True)
    assert closed == [True]


@pytest.mark.device
def test_the_step_sees_values_and_the_run_resumes_with_jit(tmp_path):
    import numpy as np

    seen = []

    def step(state, batch, key):
        seen.append((float(state), threading.current_thread()))
        return state + batch.sum(), {"one": 1.0}

    def pipe(steps):
        return Pipeline(np.ones(16, np.float32)).batch(4).train(step, state=0.0, steps=steps)

    with pipe(3).open(run_dir=tmp_path, eager=True) as run:
        assert [float(run.state) for _ in run] == [4, 8, 12]
    assert seen == [(state, threading.current_thread()) for state in (0, 4, 8)]
    with pytest.raises(StageError, match="ConcretizationTypeError"):
        pipe(4).run_sync(run_dir=tmp_path)
