import os

import pytest

from tvm_mrcnn.system import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(files) describes one with 16 allowed CPUs."""
    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8, 24)))
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


V1 = {"proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/docker/abc", "cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "20000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "cgroup/cpu.max": "6400000 100000"}, 16),
        ({"proc/self/cgroup": "0::/a/b", "cgroup/a/b/cpu.max": "max 100000", "cgroup/a/cpu.max": "300000 100000"}, 3),
        ({**V1, "cgroup/cpu/cpu.cfs_quota_us": "400000"}, 4),
        ({**V1, "cgroup/cpu/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_default_threads(machine, files, threads):
    machine(files)
    assert host.default_threads() == threads


@pytest.mark.parametrize(("value", "threads"), [("3", 3), ("4,2", 4), ("64", 16), ("0", 16), ("many", 16)])
def test_the_environment_can_lower_the_default(machine, monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert host.default_threads() == threads


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="hardware: x86 levels")
@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ("sse4_2 avx", "x86-64-v2"),
        ("avx2 fma bmi2 f16c movbe avx512f", "x86-64-v3"),
        ("avx2 fma bmi2 f16c movbe avx512f avx512bw avx512cd avx512dq avx512vl", "x86-64-v4"),
    ],
)
def test_suitable_target(machine, flags, target):
    machine({"proc/cpuinfo": f"processor\t: 0\nflags\t\t: {flags}\nvmx flags\t: ept"})
    assert host.suitable_target() == target
