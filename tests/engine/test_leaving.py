"""Unusual ways of leaving a run, and of misusing one."""

import json
import signal
import subprocess
import sys
import threading
import time

import anyio
import numpy as np
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, PipelineError, StageError, sinks
from runners import Queue

pytestmark = pytest.mark.anyio

HELD = """
from pipeline import Pipeline
async def echo(x): return x
def batches():
    with Pipeline(range(10**9)).map(echo).open(run_dir="run") as run:
        yield from run
loader = batches()
print(next(loader))
"""

INTERRUPTED = """
import sys, anyio
from pipeline import Pipeline
async def spin(x):
    if x == 100: print(flush=True)
    return sum(range(2000))
pipe = Pipeline(range(10**9)).map(spin, workers=8)
try:
    pipe.run_sync() if sys.argv[1] == "plain" else anyio.run(pipe.run, backend=sys.argv[1])
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_a_program_ends_and_saves_while_a_generator_holds_a_run(tmp_path):
    outputs = [
        subprocess.check_output([sys.executable, "-c", HELD], cwd=tmp_path, timeout=60) for _ in range(2)
    ]
    assert outputs == [b"0\n", b"1\n"]


@pytest.mark.parametrize("loop", ["plain", "asyncio", "trio"])
def test_ctrl_c_is_a_plain_keyboard_interrupt(loop):
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED, loop], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            assert process.wait(60) == 7
        finally:
            process.kill()


async def test_a_timeout_while_waiting_repeats_no_item(tmp_path, items):
    release = threading.Event()
    pipe = Pipeline(range(4)).map(lambda x: x if x < 1 or release.wait() else None)
    with anyio.CancelScope() as scope:
        async with pipe.open(run_dir=tmp_path) as run:
            await anext(run)
            scope.cancel()
            try:
                await anext(run)
            finally:
                release.set()
    assert items(pipe, run_dir=tmp_path) == [1, 2, 3]


async def test_a_set_up_that_outlasts_a_cancellation_takes_nothing(tmp_path):
    release, threads = threading.Event(), set(threading.enumerate())
    pipe = Pipeline(lambda: release.wait() and [{"n": 1}]).write(sinks.jsonl(tmp_path / "out.jsonl"))
    with anyio.move_on_after(0.02):
        await pipe.run(run_dir=tmp_path / "run", grace="10ms")
    release.set()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert list(tmp_path.iterdir()) == []


def test_a_stop_does_not_drop_what_a_resume_could_batch(items):
    ready = threading.Event()

    def source():
        yield from range(21)
        ready.wait()
        yield from range(21, 48)

    pipe = Pipeline(source).batch(16, last="drop")
    with pipe.open() as run:
        head = [next(run)]
        run.request_stop()
        ready.set()
        head += run
    assert np.concatenate(head + items(pipe, position=run.position())).tolist() == list(range(48))


def test_each_bad_record_of_a_live_source_counts(tmp_path):
    def run_with(item):
        queue = Queue()
        queue.put_nowait(item)
        with Pipeline(queue).map(int, max_errors=2).open(run_dir=tmp_path) as run:
            while run.stats().read < "abc".index(item) + 1:
                time.sleep(0.001)
            run.request_stop()
            list(run)

    run_with("a")
    run_with("b")
    with pytest.raises(StageError, match="max_errors=2"):
        run_with("c")
    listed = [
        json.loads(line)["error"][-3:] for line in (tmp_path / "rejected.jsonl").read_text().splitlines()
    ]
    assert listed == ["'a'", "'b'"]


async def test_async_results_that_suddenly_grow_stay_bounded():
    made = []

    class Large:
        nbytes = 8 << 20

    async def make(x):
        if x < 30_000:
            return x
        await anyio.sleep(0.001)
        made.append(x)
        return Large()

    async with Pipeline(range(10**6)).map(make, workers=4).open() as run:
        async for item in run:
            if isinstance(item, Large):
                break
        await anyio.sleep(0.3)
    assert len(made) < 40


def test_a_list_of_other_paths_is_refused(tmp_path, items):
    with Pipeline([tmp_path / "a", tmp_path / "b"]).open() as run:
        position = run.position()
    with pytest.raises(CheckpointError, match="contents"):
        items(Pipeline([tmp_path / "a", tmp_path / "c"]), position=position)


async def test_misuse_is_explained():
    async with Pipeline(range(3)).open() as run:
        with pytest.raises(PipelineError, match="use `async for`"):
            next(run)
    with Pipeline(range(3)).open() as run, pytest.raises(PipelineError, match="a plain `for`"):
        await anext(run)
    with pytest.raises(PipelineError, match="stall must be seconds"):
        Pipeline(range(3)).open(stall="soon")
    with pytest.raises(DefinitionError, match="belongs in flat_map"):
        Pipeline(range(3)).map(lambda x: (yield x))


def test_process_workers_start_from_a_child_of_multiprocessing(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing\nfrom pipeline import Pipeline\n"
        "def double(x): return 2 * x\n"
        "def child(): print(Pipeline(range(3)).map(double, runner='process').run_sync().items)\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=child).start()\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=60) == b"3\n"
