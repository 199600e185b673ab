import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import HostError
from pipeline.distributed.host_group import CHANNELS, HostGroup


@pytest.fixture
def pair():
    """Two hosts in this process, joined by socket pairs."""
    ends = [socket.socketpair() for _ in range(CHANNELS)]
    hosts = [HostGroup(index, 2, [{1 - index: end[index]} for end in ends]) for index in range(2)]
    yield hosts
    for host in hosts:
        host.close()


def test_a_host_alone_gathers_its_own_value_even_after_leaving():
    channel = HostGroup().channel_for("train")
    channel.leave(ValueError("it failed"))
    assert (channel.index, channel.count, channel.all_gather("own")) == (0, 1, ["own"])


def test_every_host_gets_all_the_values_in_order(pair):
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda host: host.all_gather({"from": host.index}), pair))
    assert answers == [[{"from": 0}, {"from": 1}]] * 2


def test_only_the_lockstep_stage_sees_the_other_hosts(pair):
    pair[1].lockstep_stage = "train"
    assert (pair[1].channel_for("train").count, pair[1].channel_for("map").count) == (2, 1)


def test_a_failure_reaches_the_host_that_waits_and_cancels_its_run(pair):
    cancelled = threading.Event()
    pair[0].watch(cancelled.set)
    pair[1].close(ValueError("no disk"))
    assert cancelled.wait(30)
    with pytest.raises(HostError, match=r"host 1 failed: .*no disk"):
        pair[0].all_gather()


def test_a_run_on_one_host_imports_neither_sockets_nor_jax(tmp_path):
    program = (
        "import sys, pipeline\n"
        f"pipeline.Pipeline(range(3)).run_sync(run_dir={str(tmp_path)!r})\n"
        "print({'jax', 'selectors', 'socket'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
