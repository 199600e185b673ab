import os

import pytest

from pipeline import Pipeline
from runners import cores as module
from runners.cores import cores

V1 = "4:memory:/other\n3:cpu,cpuacct:/pods/one\n0::/\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen cores, and the control groups that the test describes."""

    def describe(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(module, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(module, "_CGROUPS", tmp_path)
    return describe


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "200000 50000\n"}, 4),
        (V1, version_1("cpu/pods/one", 200000) | version_1("cpu/pods", 800000), 2),
        (V1, version_1("cpu", 500000), 5),
        (V1, version_1("cpu/pods/one", -1) | version_1("cpu/other", 100000), 16),
    ],
)
def test_the_tightest_quota_limits_the_cores(machine, memberships, files, expected):
    machine(memberships, files)
    assert cores() == expected


def test_without_control_groups_the_affinity_counts(machine):
    assert cores() == 16


def test_automatic_workers_stay_within_the_quota(machine):
    machine("0::/\n", {"cpu.max": "100000 100000\n"})
    with Pipeline(range(200)).map(lambda _: os.getpid(), workers="auto", runner="process").open() as run:
        assert len(set(run)) == 1
