"""The stand-in for the driver, and the CUDA compiler."""

import platform
import shutil

import pytest
from cuda_standin import StandIn


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("the stand-in for the CUDA driver needs x86-64 and g++")
    return StandIn(tmp_path_factory.mktemp("driver")).build()


@pytest.fixture(scope="session")
def nvcc():
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    return shutil.which("nvcc")
