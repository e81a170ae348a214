"""Runtimes live in processes that are frozen between calls, fail softly and never outlive the benchmark."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tvm_mrcnn.benchmarks.process import Remote, RemoteError, call_once


def reaches(pid, states):
    for _ in range(1000):
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = "gone"
        if state in states:
            return True
        time.sleep(0.01)
    return False


def test_it_holds_its_object_and_is_frozen_between_calls():
    with Remote("builtins:list", [1]) as remote:
        remote.call("append", 2)
        assert reaches(remote.pid, ["T"])
        assert remote.call("copy") == [1, 2]
    assert reaches(remote.pid, ["gone"])


def test_it_ends_when_the_benchmark_is_killed():
    code = "from tvm_mrcnn.benchmarks.process import *; r = Remote('builtins:list'); print(r.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    assert reaches(pid, ["gone", "Z"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("builtins:int", "x"), "ValueError: invalid literal"),
        (("absent_runtime:load",), "absent_runtime is not installed"),
        (("sys:exit", "its last words"), "exited with status 1: its last words"),
        (("signal:raise_signal", 9), "crashed .Killed."),
    ],
)
def test_a_failure_has_its_reason(call, message):
    with pytest.raises(RemoteError, match=message):
        call_once(*call)


def test_the_environment_is_the_childs_alone():
    assert call_once("os:getenv", "ONLY_THERE", environment={"ONLY_THERE": "1"}) == "1"
    assert "ONLY_THERE" not in os.environ


def test_peaks_count_what_was_freed_and_nothing_of_the_parent():
    ballast = np.ones(300_000_000, np.uint8)
    with Remote("tvm_mrcnn.benchmarks.timing:Runner") as remote:
        remote.call("builtins:exec", "b'x' * 100_000_000")
        remote.call("end_warmup")
        peaks = remote.call("peaks")
    assert peaks["running_peak_bytes"] + 90e6 < peaks["peak_bytes"] < ballast.nbytes
