"""`sinks.function` takes each row at least once."""

import contextlib
import json
import sqlite3
import threading
import time

import anyio
import ml_dtypes
import numpy as np
import pytest

from pipeline import DefinitionError, Pipeline, StageError, sinks
from runners import Queue

EVENTS = []
FAULTS = {}


@pytest.fixture(autouse=True)
def fresh():
    EVENTS.clear()
    FAULTS.clear()


def happen(event):
    if FAULTS.pop(event, None):
        raise ValueError(f"no {event}")
    EVENTS.append(event)


class Plain:
    def __init__(self):
        happen("build")

    def __enter__(self):
        happen("enter")

    def __call__(self, row):
        happen(row)

    def __exit__(self, *error):
        happen("exit")


class Async:
    def __init__(self):
        happen("build")

    async def __aenter__(self):
        await anyio.sleep(0)
        happen("enter")

    async def __call__(self, row):
        await anyio.sleep(0)
        happen(row)

    async def __aexit__(self, *error):
        await anyio.sleep(0)
        happen("exit")


class PlainHolder:
    def __init__(self):
        self.rows = []

    def __call__(self, row):
        self.rows.append(row)
        if len(self.rows) == 7:
            PlainHolder.flush(self)

    def flush(self):
        rows, self.rows = self.rows, []
        for row in rows:
            happen(row)


class AsyncHolder(PlainHolder):
    async def __call__(self, row):
        super().__call__(row)

    async def flush(self):
        await anyio.sleep(0)
        super().flush()


def resume(pipe, folder):
    return pipe.run_sync(run_dir=folder, accept_changes=True)  # The lists above count as the sinks' code.


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("kind", [Plain, Async])
def test_a_class_is_built_entered_and_left_once(kind, eager):
    assert Pipeline(range(5)).batch(2).write(sinks.function(kind)).run_sync(eager=eager).written == 5
    assert EVENTS == ["build", "enter", 0, 1, 2, 3, 4, "exit"]


@pytest.mark.anyio
async def test_an_async_function_runs_on_the_callers_loop_and_a_plain_one_does_not():
    threads = {}

    async def post(row, name):
        await anyio.sleep(0)
        threads[name] = threading.get_ident()

    plain = sinks.function(lambda row: threads.update(plain=threading.get_ident()))
    await Pipeline(range(3)).write(sinks.function(post, args={"name": "async"}), plain).run()
    assert threads["async"] == threading.get_ident() != threads["plain"]


@pytest.mark.parametrize("kind", [Plain, Async, PlainHolder, AsyncHolder])
@pytest.mark.parametrize("bad", [0, 33, 59])
def test_no_checkpoint_passes_a_row_that_was_not_taken(kind, bad, tmp_path):
    FAULTS[bad] = True
    pipe = Pipeline(range(60)).write(sinks.jsonl(tmp_path / "out.jsonl"), sinks.function(kind))
    pipe = pipe.checkpoint(every=25)
    with pytest.raises(StageError, match=f"no {bad}") as raised:
        resume(pipe, tmp_path / "run")
    if kind in (Plain, Async):
        assert (raised.value.key.row, EVENTS[-1]) == (bad, "exit")
    resume(pipe, tmp_path / "run")
    assert {event for event in EVENTS if type(event) is int} == set(range(60))
    assert EVENTS.count(0) == 1 or bad < 59
    assert [*map(json.loads, (tmp_path / "out.jsonl").read_text().split())] == [*range(60)]


@pytest.mark.anyio
@pytest.mark.parametrize("waits", ["plain", "async"])
async def test_leaving_a_run_flushes_cleans_up_and_keeps_its_progress(waits, tmp_path):
    class Slow(PlainHolder, Plain):
        def __call__(self, row):
            time.sleep(0.002)
            self.rows.append(row)

    class SlowAsync(AsyncHolder, Async):
        async def __call__(self, row):
            await anyio.sleep(0.002)
            self.rows.append(row)

    pipe = Pipeline(range(100_000)).write(sinks.function(Slow if waits == "plain" else SlowAsync))
    async with pipe.open(run_dir=tmp_path) as run:
        async for row in run:
            if row == 20:
                break
    assert ["enter", *range(len(EVENTS) - 2), "exit"] == EVENTS
    taken = EVENTS[-2]
    async with pipe.open(run_dir=tmp_path, accept_changes=True) as run:
        assert 20 < await anext(run) <= taken + 1


@pytest.mark.parametrize("kind", [Plain, Async])
@pytest.mark.parametrize(
    ("event", "text"), [("build", "started"), ("enter", "started"), ("exit", "cleaned up")]
)
def test_a_failure_to_start_or_to_clean_up_names_no_record(kind, event, text, tmp_path):
    FAULTS[event] = True
    with pytest.raises(
        StageError, match=f"test_function_sink.py.* could not be {text}.*no {event}"
    ) as raised:
        Pipeline(range(3)).write(sinks.function(kind), sinks.jsonl(tmp_path / "out.jsonl")).run_sync()
    assert raised.value.key is None
    assert not (tmp_path / "out.jsonl").exists()


def test_the_lanes_share_one_connection(tmp_path):
    class Table:
        def __init__(self, path):
            self.connection = sqlite3.connect(path, timeout=0)
            self.connection.execute("create table numbers (n)")

        def __call__(self, row):
            self.connection.execute("insert into numbers values (?)", [row])

        def flush(self):
            self.connection.commit()

        def __enter__(self):
            pass

        def __exit__(self, *error):
            self.connection.close()

    Pipeline(range(50), lanes=4).write(sinks.function(Table, args={"path": tmp_path / "db"})).run_sync()
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection:
        assert [n for (n,) in connection.execute("select n from numbers order by n")] == [*range(50)]


def test_the_verdict_knows_a_slow_function():
    verdict = Pipeline(range(20)).write(sinks.function(lambda row: time.sleep(0.01))).run_sync().verdict
    assert verdict.cause == "sink" and "a map with workers" in verdict.advice


def test_work_that_nothing_would_run_is_refused():
    def generate(row):
        yield row

    for lazy in (generate, lambda row: anyio.sleep(0)):
        with pytest.raises(StageError, match=r"row 0.*nothing would run"):
            Pipeline([1]).write(sinks.function(lazy)).run_sync()


@pytest.mark.parametrize(
    ("fn", "args"), [(dict, None), (lambda: 0, None), (happen, {"x": 1}), (Plain, {"x": 1})]
)
def test_what_cannot_be_called_is_refused_at_once(fn, args):
    with pytest.raises(DefinitionError, match=r"test_function_sink.py:\d+: function: "):
        sinks.function(fn, args=args)


class Transaction:
    """Stores its rows unless it is told of a failure."""

    def __enter__(self):
        self.rows = []

    def __call__(self, row):
        self.rows.append(row)

    def __exit__(self, kind, error, traceback):
        EVENTS.extend(self.rows if error is None else [kind])


class AsyncTransaction(Transaction):
    async def __call__(self, row):
        super().__call__(row)


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("kind", [Transaction, AsyncTransaction])
def test_exit_is_told_of_a_failure_and_the_rows_that_it_rolls_back_come_again(kind, lanes, tmp_path):
    def check(row):
        if row == 30 and FAULTS.pop(row, None):
            raise ValueError
        return row

    FAULTS[30] = True
    pipe = Pipeline(range(40), lanes=lanes).map(check).write(sinks.function(kind))
    with pytest.raises(StageError, match="row 30"):
        resume(pipe, tmp_path)
    assert [StageError] == EVENTS
    resume(pipe, tmp_path)
    assert sorted(EVENTS[1:]) == [*range(40)]


def test_a_failure_loses_no_live_rows_of_the_other_sinks(tmp_path):
    for rows in [1, 2, 0], [4]:
        queue = Queue()
        for row in rows:
            queue.put_nowait(row)
        queue.close()
        pipe = Pipeline(queue).map(lambda n: 4 // n)
        with contextlib.suppress(StageError):
            resume(
                pipe.write(sinks.function(Transaction), sinks.jsonl(tmp_path / "out.jsonl")), tmp_path / "run"
            )
    assert (tmp_path / "out.jsonl").read_text().split() == ["4", "2", "1"]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32", "float16", "bfloat16"])
def test_a_database_stores_a_batchs_numbers_as_numbers(dtype):
    column = np.array([1, 2], ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        def store(row):
            EVENTS.append(database.execute("select ?, ?", [row["n"], row["in"]["n"]]).fetchone())
            assert row["vector"].dtype == column.dtype

        batch = {"n": column, "in": {"n": column}, "vector": np.stack([column, column])}
        Pipeline(range(2)).batch(2).map(lambda _: batch).write(sinks.function(store)).run_sync()
    assert EVENTS == [(1, 1), (2, 2)]


def test_an_async_flush_needs_an_async_call():
    class Mixed(PlainHolder):
        async def flush(self): ...

    with pytest.raises(DefinitionError, match="flush is an async def"):
        sinks.function(Mixed)
