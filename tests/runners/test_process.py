"""Functions are defined inside the tests, so that a worker need not import this module."""

import contextlib
import dataclasses
import os
import resource
import signal
import threading
import traceback

import numpy as np
import psutil
import pytest

from runners import RemoteError, WorkerDied
from runners.process.pickling import NotSendable
from runners.process.worker import ProcessWorker


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(ProcessWorker()) as worker:
        yield worker


def echo(worker, *values):
    return list(worker.stream(lambda scope, *values: values, *values))


def test_arrays_come_back_equal_writable_and_their_own(worker):
    grid = np.arange(20_000.0).reshape(100, 200)
    frozen = np.frombuffer(bytes(range(256)) * 100, np.uint8)
    dates = np.arange(1000).astype("datetime64[s]")
    arrays = [
        grid,
        grid.T,
        grid[::2, ::3],
        frozen,
        frozen[:3],
        dates,
        np.array(["a", None]),
        np.empty((0, 3)),
    ]
    arrays += [np.array(1.5), grid > 9, grid.astype(">f4"), grid.astype(np.float16), np.zeros(900, "i1,f8")]
    back = echo(worker, *arrays)
    echo(worker, *[np.zeros(50_000)] * 4)
    for sent, got in zip(arrays, back, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable and got.flags.aligned


def test_a_message_too_large_for_a_slot_takes_the_socket(worker):
    [big] = worker.stream(lambda scope: [np.full(65 << 20, 7, np.uint8)])
    assert big.shape == (65 << 20,) and big[0] == big[-1] == 7 and big.flags.writeable


def test_without_shared_memory_everything_takes_the_socket():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        small = ProcessWorker()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with contextlib.closing(small):
        assert len(small.board(1 << 30)) < 1 << 20
        values = [os.urandom(1 << 20) for _ in range(5)]
        assert echo(small, *values) == values


def test_a_local_class_comes_back_as_itself_and_unchanged(worker):
    @dataclasses.dataclass
    class Point:
        x: int

        def double(self):
            return 2 * self.x

    method = Point.double
    assert list(worker.stream(lambda scope: [Point(1), Point(2)])) == [Point(1), Point(2)]
    assert Point.double is method


def test_an_error_keeps_its_type_traceback_and_cause(worker):
    def divide(scope):
        yield 1
        try:
            yield 1 / 0
        except ZeroDivisionError as error:
            raise KeyError("outer") from error

    stream = worker.stream(divide)
    assert next(stream) == 1
    with pytest.raises(KeyError, match="outer") as caught:
        next(stream)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].line == "yield 1 / 0"


def test_errors_that_do_not_pickle_still_arrive(worker):
    class Picky(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code, self.lock = code, threading.Lock()

    class Prefixed(Exception):
        def __init__(self, reason):
            super().__init__(f"bad: {reason}")

    def fail(scope, make):
        raise make()

    with pytest.raises(Picky, match=r"^4: no$") as caught:
        list(worker.stream(fail, lambda: Picky(4, "no")))
    assert caught.value.code == 4
    with pytest.raises(Prefixed, match=r"^bad: x$"):
        list(worker.stream(fail, lambda: Prefixed("x")))

    class Sealed(Exception):
        def __new__(cls, *, key):
            return super().__new__(cls)

        def __init__(self, *, key):
            super().__init__(key)

    with pytest.raises(RemoteError, match="Sealed: k"):
        list(worker.stream(fail, lambda: Sealed(key="k")))
    with pytest.raises(NotSendable, match="lock"):
        echo(worker, threading.Lock())


def test_it_ignores_stop_signals_and_sees_no_accelerator(worker):
    echo(worker, 1)
    os.kill(worker.pid, signal.SIGINT)
    os.kill(worker.pid, signal.SIGTERM)
    [(environment, folder)] = worker.stream(lambda scope: [(dict(os.environ), os.getcwd())])
    assert (environment["JAX_PLATFORMS"], environment["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
    assert folder == os.getcwd()


def test_a_death_is_raised_with_the_board_intact_and_nothing_left():
    def leave(scope):
        scope.board[:4] = b"here"
        os._exit(3)

    descriptors = psutil.Process().num_fds()
    with contextlib.closing(ProcessWorker()) as worker:
        with pytest.raises(WorkerDied, match="exited with status 3"):
            list(worker.stream(leave))
        assert worker.board(4) == b"here"
    assert psutil.Process().num_fds() == descriptors and not psutil.pid_exists(worker.pid)
