"""Functions are defined inside the tests, so that a worker need not import this module."""

import importlib.util
import itertools
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

from pipeline import DataError, Pipeline, StageError, sources
from pipeline.config import load
from pipeline.testing import check_resume


@pytest.fixture(autouse=True)
def nothing_is_left():
    process = psutil.Process()

    def census():
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("pipectl")}
        return set(process.children(recursive=True)), threads, process.num_fds()

    children, threads, descriptors = census()
    yield
    after = census()
    assert after[0] <= children and after[1] <= threads and after[2] <= descriptors


@pytest.fixture
def first_time(tmp_path):
    """Whether no process has asked about this name before."""

    def first_time(name):
        try:
            (tmp_path / str(name)).mkdir()
        except FileExistsError:
            return False
        return True

    return first_time


def collect(pipe, **options):
    with pipe.open(**options) as run:
        return list(run)


def until_failure(pipe):
    items = []
    with pytest.raises(StageError) as caught, pipe.open() as run:
        items.extend(run)
    return items, caught.value


def assert_interchangeable(processes, threads):
    """The same items and counts, and each position of the first resumes exactly in the second."""

    def counts(run):
        return {name: stage.items_out for name, stage in run.stats().stages.items()}

    with threads.open() as unbroken:
        expected = list(unbroken)
    with processes.open() as run:
        items, positions = zip(*[(item, run.position()) for item in run], strict=True)
    assert (list(items), counts(run)) == (expected, counts(unbroken))
    assert run.stats().rejected == unbroken.stats().rejected
    for done, position in enumerate(positions, 1):
        with threads.open(position=position) as resumed:
            assert list(resumed) == expected[done:]
        assert counts(resumed) == counts(unbroken)


@pytest.mark.anyio
async def test_a_generator_source_with_four_workers_gives_each_item_once():
    def numbers():
        yield from range(300)

    pipe = Pipeline(numbers).map(lambda x: (np.full(1000, x), os.getpid()), workers=4, runner="process")
    async with pipe.open() as run:
        items = [item async for item in run]
    assert [set(array) for array, _ in items] == [{x} for x in range(300)]
    assert os.getpid() not in {pid for _, pid in items} and 1 < len({pid for _, pid in items}) <= 4


def test_neighbours_fuse_so_that_nothing_between_them_is_pickled():
    pipe = Pipeline(range(5)).map(lambda x: (x, threading.Lock()), runner="process")
    assert collect(pipe.map(lambda pair: pair[0], runner="process")) == list(range(5))


def test_positions_and_draws_are_those_of_threads():
    def build(**how):
        return (
            Pipeline(range(12), shuffle=True, epochs=2)
            .shuffle_buffer(5)
            .flat_map(lambda x: range(x % 4), **how)
            .map(lambda x, rng: int(rng.integers(1000)), **how)
            .filter(lambda x: x % 3, **how)
        )

    threads, processes = build(), build(runner="process")
    assert_interchangeable(processes, threads)
    check_resume(threads, resume_with=processes, at=[3, 8])


def test_an_error_follows_the_items_before_it_with_the_workers_traceback():
    def invert(x):
        return 1 / (x - 20)

    items, error = until_failure(Pipeline(range(50)).map(invert, runner="process"))
    assert (len(items), error.stage, error.key.row) == (20, "invert", 20)
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].line == "return 1 / (x - 20)"


def test_bad_data_stays_a_data_error_and_retries_work(first_time):
    def parse(x):
        if x == 3 or first_time(x):
            raise DataError("no good")
        return x

    items, error = until_failure(Pipeline(range(5)).map(parse, runner="process", retries=1))
    assert (items, type(error), error.stage, error.key.row) == ([0, 1, 2], DataError, "parse", 3)


def test_a_function_that_cannot_be_sent_names_its_stage():
    lock = threading.Lock()
    pipe = Pipeline(range(5)).map(abs, runner="process").map(lambda x: lock, runner="process", name="locked")
    _, error = until_failure(pipe)
    assert error.stage == "locked" and re.search("function cannot be sent.*lock", str(error))


def test_items_and_results_that_cannot_be_sent_are_named(caplog):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    items = [*range(9), threading.Lock(), 10, 11, 12]
    pipe = Pipeline(items).map(lambda x: Unloadable() if x == 11 else x, runner="process", max_errors=1)
    got, error = until_failure(pipe)
    assert got == [*range(9), 10]
    assert "row 9: NotSendable: the item cannot be sent" in caplog.text
    assert error.key.row == 11 and "the result cannot be sent back" in str(error)


def test_a_module_loaded_by_its_path_is_found_and_little_else_is_imported(tmp_path, monkeypatch):
    (tmp_path / "steps.py").write_text("import sys\ndef loaded(x):\n    return list(sys.modules)\n")
    (tmp_path / "pipeline.py").write_text("raise ImportError('not this one')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "steps.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "by_path", module)
    spec.loader.exec_module(module)
    [modules] = collect(Pipeline([0]).map(module.loaded, runner="process"))
    assert "by_path" in modules and not {"jax", "pyarrow", "pipeline.sources", "pytest"} & set(modules)


def test_a_module_named_in_yaml_may_be_called_pipeline_and_use_the_library(tmp_path):
    (tmp_path / "pipeline.py").write_text(
        "from pipeline import Pipeline\n"
        "def numbers():\n    return range(2)\n"
        "def label(x):\n    return f'{Pipeline.__name__} {x}'\n"
    )
    (tmp_path / "job.yaml").write_text(
        "source: {python: 'pipeline:numbers'}\nstages: [{map: 'pipeline:label', runner: process}]\n"
    )
    assert collect(load(tmp_path / "job.yaml")) == ["Pipeline 0", "Pipeline 1"]


def test_deaths_all_through_a_fused_group_change_nothing(first_time, caplog):
    parent = os.getpid()

    def build(runner):
        def perhaps_die(place, fatal):
            if os.getpid() != parent:
                time.sleep(0.001)
                if place == fatal and first_time(place):
                    os.kill(os.getpid(), signal.SIGKILL)

        def outer(x):
            for i in range(x % 3 * 5):
                perhaps_die((x, i), (2, 9))
                yield x, i

        def check(pair):
            perhaps_die(pair, (4, 3))
            if pair[1] == 2:
                raise ValueError("set aside")
            return pair

        def inner(pair, rng):
            for i in range(4):
                perhaps_die((*pair, i), (5, 7, 3))
                yield *pair, i, rng.random()

        pipe = Pipeline(range(6)).flat_map(outer, runner=runner)
        return pipe.map(check, runner=runner, max_errors="unlimited").flat_map(inner, runner=runner)

    assert_interchangeable(build("process"), build("thread"))
    assert re.findall(r'"(\w+)" on source (.*): the worker process was killed by SIGKILL', caplog.text) == [
        ("outer", "row 2"),
        ("check", "row 4 (child 3)"),
        ("inner", "row 5 (child 7)"),
    ]


def test_a_worker_killed_from_outside_is_replaced():
    pipe = Pipeline(range(400)).map(lambda x: (x, os.getpid()), runner="process", ordered=False)
    with pipe.open() as run:
        first = next(run)
        os.kill(first[1], signal.SIGKILL)
        items = [first, *run]
    assert sorted(x for x, _ in items) == list(range(400))


def test_a_record_that_kills_workers_is_named_with_signal_stage_and_line():
    def crash(x):
        if x == 4:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x

    pipe = Pipeline(range(9)).flat_map(lambda x: [x], runner="process").map(crash, runner="process")
    items, error = until_failure(pipe.map(abs, runner="process"))
    assert (items, error.stage, error.key.row, error.key.child) == ([0, 1, 2, 3], "crash", 4, (0,))
    assert "SIGSEGV" in str(error)
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "crash"


def test_a_killing_record_is_set_aside_after_the_children_it_gave():
    def children(x):
        yield x, 0
        if x == 1:
            os._exit(9)
        yield x, 1

    with Pipeline(range(3)).flat_map(children, runner="process", max_errors=1).open() as run:
        assert list(run) == [(0, 0), (0, 1), (1, 0), (2, 0), (2, 1)]
    assert run.stats().rejected == 1


def test_workers_that_cannot_start_fail_the_stage(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "nonsense")
    _, error = until_failure(Pipeline(range(3)).map(abs, runner="process", max_errors="unlimited"))
    assert error.stage == "abs" and "exited with status 1 outside the stage's function" in str(error)


def test_a_timeout_stops_c_code_and_is_per_attempt(first_time):
    def match(x):
        if x == 3 or (x == 1 and first_time(x)):
            re.fullmatch("(a+)+b", "a" * 60)
        return x

    items, error = until_failure(Pipeline(range(5)).map(match, runner="process", timeout=0.3, retries=1))
    assert (items, error.stage, error.key.row) == ([0, 1, 2], "match", 3)
    assert isinstance(error.__cause__, TimeoutError)
    assert "match" in [frame.name for frame in traceback.extract_tb(error.__cause__.__traceback__)]


def test_a_flat_map_waits_for_its_consumer_and_not_on_its_own_clock(tmp_path):
    count = tmp_path / "count"

    def endless(x):
        for i in itertools.count():
            with count.open("ab") as file:
                file.write(b".")
            yield np.full(4 << 20, i % 256, np.uint8)

    with Pipeline([0]).flat_map(endless, runner="process", timeout=1).open() as run:
        assert next(run)[0] == 0
        time.sleep(1.1)
        made = count.stat().st_size
        assert made < 60
        assert [array[0] for array in itertools.islice(run, made + 2)] == list(range(1, made + 3))


def test_a_stall_names_the_stage_the_record_and_the_stack_and_leaving_is_prompt():
    def blocks(x):
        if x == 2:
            sum(itertools.count())
        return x

    messages, reported = [], threading.Event()

    def note(record):
        if "row" in record.getMessage():
            messages.append(record.getMessage())
            reported.set()

    logger = logging.getLogger("pipeline")
    logger.addFilter(note)
    try:
        pipe = Pipeline(range(5)).map(abs, runner="process").map(blocks, runner="process")
        with pipe.open(stall=0.3, grace=60) as run:
            next(run)
            assert reported.wait(30)
            leaving = time.monotonic()
    finally:
        logger.removeFilter(note)
    assert time.monotonic() - leaving < 10
    assert re.match(r'stage "blocks" has been stuck on source row 2 for .* s, in:\n  File', messages[0])
    assert messages[0].endswith("sum(itertools.count())")


def test_a_sub_pipeline_keeps_its_workers_between_epochs():
    inner = Pipeline(range(3)).map(lambda x: os.getpid(), runner="process")
    pids = collect(Pipeline(sources.concat([inner]), epochs=4))
    assert len(pids) == 12 and len(set(pids)) == 1
