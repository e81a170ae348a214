"""The stand-in for the driver, and the CUDA compiler."""

import dataclasses
import functools
import platform
import shutil

import kernels
import numpy as np
import pytest
from cuda_standin import StandIn

from tvm_mrcnn import targets
from tvm_mrcnn.schedules import backend_for, compile_kernel


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("hardware: the stand-in for the CUDA driver needs x86-64")
    if not shutil.which("g++"):
        pytest.skip("the stand-in for the CUDA driver needs g++")
    return StandIn(tmp_path_factory.mktemp("driver")).build()


@pytest.fixture(scope="session")
def nvcc():
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    return shutil.which("nvcc")


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    """Returns the outputs of each call (operator, arguments, outputs as (shape, dtype)).

    On CUDA `small` knobs, if given, must give what the default ones give.
    """
    target = kernels.HOST if request.param == "cpu" else targets.resolve("cuda:sm_75")
    templates = backend_for(target)

    @functools.cache
    def built(op, small=()):
        knobs = templates.default_knobs(op, 1, target)
        func = templates.build(op, dataclasses.replace(knobs, **dict(small)) if small else knobs, target).func
        return compile_kernel(func, target) if request.param == "cpu" else func

    def on_cpu(calls, **small):
        return [kernels.run(built(op), arguments, outputs) for op, arguments, outputs in calls]

    def on_cuda(calls, **small):
        cases = [
            (built(op, knobs), [*arguments, *(np.full(shape, 77, dtype) for shape, dtype in outputs)])
            for knobs in dict.fromkeys([(), tuple(small.items())])
            for op, arguments, outputs in calls
        ]
        done = request.getfixturevalue("driver").run(cases)
        results = [arrays[-len(call[2]) :] for arrays, call in zip(done, calls * 2, strict=False)]
        np.testing.assert_equal(results[-len(calls) :], results[: len(calls)])
        return results[: len(calls)]

    return on_cpu if request.param == "cpu" else on_cuda
