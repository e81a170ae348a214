"""The kernels' cache, and their threads."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operator_cases import random_rois

from tvm_mrcnn import torch_ops
from tvm_mrcnn.system import cache
from tvm_mrcnn.torch_ops import _kernels, _openmp


def pooled(shape=(2, 80, 9, 8), count=40):
    torch.manual_seed(0)
    return torch_ops.roi_align(torch.randn(shape), random_rois(count, shape), (3, 2))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of what is compiled."""
    made, compile_ = [], _kernels._compile
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_kernels, "_compile", lambda op, device: made.append(op) or compile_(op, device))
    _kernels.kernel.cache_clear()
    yield made
    _kernels.kernel.cache_clear()


def restarted():
    _kernels.kernel.cache_clear()
    return pooled()


def test_a_kernel_is_compiled_once_for_all_sizes_and_runs(compiles):
    first = pooled()
    pooled((5, 80, 31, 2), 3)
    assert torch.equal(restarted(), first) and len(compiles) == 1


def test_other_code_or_another_cpu_compiles_anew(compiles, monkeypatch):
    pooled()
    monkeypatch.setattr(_kernels, "_version", lambda: "another")
    restarted()
    monkeypatch.setattr(torch_ops._devices.device(torch.device("cpu")), "identity", "another")
    restarted()
    assert len(compiles) == 3


def test_a_damaged_entry_is_replaced(compiles):
    first = pooled()
    (entry,) = cache.folder("kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert torch.equal(restarted(), first) and torch.equal(restarted(), first) and len(compiles) == 2


def test_a_cache_that_cannot_be_written_only_warns(compiles, tmp_path):
    (tmp_path / "tvm_mrcnn").touch()
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert pooled().any()


def test_without_openmp_kernels_run_on_the_caller(compiles, monkeypatch, tmp_path):
    first = pooled()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(_openmp, "AVAILABLE", False)
    assert torch.equal(restarted(), first)


def test_results_do_not_depend_on_the_threads():
    torch.manual_seed(0)
    x, rois = torch.randn(2, 80, 9, 8, requires_grad=True), random_rois(40, (2, 80, 9, 8))
    given = [t.requires_grad_() for t in (torch.randn(2, 4, 9, 8), torch.randn(2, 18, 9, 8), torch.rand(2, 9, 9, 8))]
    layer, allowed = torch_ops.ModulatedDeformConv2d(4, 6, 3, padding=1), os.sched_getaffinity(0)

    def run(threads):
        torch.set_num_threads(threads)
        outputs = [torch_ops.roi_align(x, rois, (3, 2)), layer(*given)]
        found = torch.autograd.grad(outputs, [x, *given, layer.weight], outputs)
        assert os.sched_getaffinity(threading.get_native_id()) == allowed
        return [*outputs, *found]

    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(3) as callers:
            first, *others = callers.map(run, [1, 2, 3, 5, 1, 2])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


FORKING = """
import os, signal, torch
from tvm_mrcnn import torch_ops

x, rois = torch.rand(1, 16, 9, 9), torch.tensor([[0, 1, 1, 7, 8.0]] * 9)
torch.set_num_threads(1)
first, idle = torch_ops.roi_align(x, rois, 2), len(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
torch_ops.roi_align(x, rois, 2)
assert len(os.listdir("/proc/self/task")) >= idle + 2
if not (child := os.fork()):
    signal.alarm(60)
    same = torch.equal(torch_ops.roi_align(x, rois, 2), first)
    os._exit(0 if same and torch_ops.roi_align(x, rois, 3).any() else 1)
assert os.waitpid(child, 0)[1] == 0
"""


def test_processes_share_the_cache_and_survive_a_fork(tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PATH": ""}  # no compiler is needed
    processes = [subprocess.Popen([sys.executable, "-c", FORKING], env=environment) for _ in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0]
    assert len(list((tmp_path / "tvm_mrcnn" / "kernels").iterdir())) == 2
