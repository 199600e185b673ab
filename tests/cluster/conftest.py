import contextlib
import threading
import time

import pytest

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    """One cluster for all of these tests, on the loopback interface. A worker that dies is replaced."""
    from runners.dask.local import LocalProcesses

    with (
        contextlib.closing(LocalProcesses(2)) as processes,
        distributed.Client(processes.start(lambda: None), set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(client):
    """The shared cluster with both of its workers. Afterwards, nothing of a run may be left on it or here."""
    client.wait_for_workers(2, timeout=60)
    threads = set(threading.enumerate())
    yield client
    assert not [thread for thread in set(threading.enumerate()) - threads if "pipectl" in thread.name]
    deadline = time.monotonic() + 10
    while left := client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)
