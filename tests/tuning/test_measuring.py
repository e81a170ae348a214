import os
import signal
import subprocess
import time

import numpy as np
import pytest

from tvm_mrcnn.tuning import building, samples, stopwatch
from tvm_mrcnn.tuning.child import Child, Failure
from tvm_mrcnn.tuning.local import Here, device_seconds
from tvm_mrcnn.tuning.measurer import Job, Measurer
from tvm_mrcnn.tuning.run import workshop
from tvm_mrcnn.tuning.standalone import operator_task

MATRIX = {"shape": [4, 16], "dtype": "float32", "fill": "normal"}


class NoisyDevice:
    """A kernel is named "SPEED ERROR". Its times jitter, and for long spells all are half as long again."""

    def __init__(self, seed):
        self.rng, self.slow = np.random.default_rng(seed), False
        self.upload = self.weight = self.download = np.array

    def load(self, library):
        return [float(word) for word in library.name.split()]

    def run(self, kernel, arguments):
        arguments[-1][:] = arguments[0] + kernel[1]

    def seconds(self, kernel, arguments, weights):
        self.slow ^= self.rng.random() < 0.03
        return 0.05 * kernel[0] * (1.5 if self.slow else 1) * self.rng.lognormal(0, 0.04)


def trial(tmp_path, name, seed=0):
    def built(library):
        return {"library": library, "weights": [], "overwrites": None}

    cases = [{"inputs": [MATRIX], "sizes": [], "output": MATRIX, "share": 1}]
    return stopwatch.Stopwatch(NoisyDevice(seed), tmp_path, cases, [], built("1 0")).trial(built(name), 0.98)


def test_noise_is_not_taken_for_a_gain(tmp_path):
    results = [trial(tmp_path, "1 0", seed) for seed in range(500)]
    assert sum(result["confirmed"] for result in results) <= 3  # a chance of at most 1% in each contest


def test_a_real_gain_is_confirmed(tmp_path):
    results = [trial(tmp_path, "0.88 0", seed) for seed in range(100)]
    assert sum(result["confirmed"] for result in results) >= 90


@pytest.mark.parametrize("error", ["0.001", "-0.001", "nan", "inf"])
def test_a_wrong_answer_cannot_win(tmp_path, error):
    assert trial(tmp_path, f"0.1 {error}") == {"error": "its output differs from the default's"}


def test_the_clock_that_a_gpu_is_timed_by_works_on_the_cpu(tmp_path, target):
    task = operator_task("roi_align", "1,16,6,6", {"rois": 3}, target, "fp32")
    built, case = building._build(task.op, task.default, "llvm", tmp_path / "kernel"), task.cases()[0]
    device = Here(target.describe()).open()
    *inputs, output = (device.upload(samples.make(recipe, 0)) for recipe in [*case["inputs"], case["output"]])
    _, module = device.load(tmp_path / built["library"])
    assert 0 < device_seconds(module, "cpu", [*inputs, *case["sizes"], output]) < 60


def test_a_child_outlives_a_crash_and_a_hang():
    child = Child(os.getpid)
    try:
        with pytest.raises(Failure, match="crashed"):
            child.call(30, signal.raise_signal, signal.SIGKILL)
        with pytest.raises(Failure, match="hung"):
            child.call(0.1, time.sleep, 600)
        with pytest.raises(Failure, match="ValueError"):
            child.call(30, int, "x")
        assert child.call(30, int, "7") == 7
    finally:
        child.close()


@pytest.mark.slow
def test_a_kernel_that_crashes_or_is_wrong_costs_one_trial(target):
    tasks = [operator_task("conv2d", "1,16,6,6", {"relu": relu}, target, "fp32") for relu in (False, True)]
    with workshop(target) as (builders, folder):
        requests = [(task.op, task.default) for task in tasks]
        default, wrong = map(builders.build(requests, 2).built.get, requests)
        source = b"int __tvm_ffi_main() { __builtin_trap(); }"
        subprocess.run(["gcc", "-shared", "-xc", "-", "-o", folder / "crash.so"], input=source, check=True)
        candidates = [{**default, "library": "crash.so"}, wrong, default]
        measurer = Measurer(Here(target.describe()), folder)
        try:
            results = [fields for _, fields in measurer.run(Job("test", tasks[0].cases(), [], default, candidates, 1))]
        finally:
            measurer.close()
    assert "crashed" in results[0]["error"] and "differs" in results[1]["error"]
    assert results[2]["default_seconds"] > 0
