"""The CUDA search spaces, on the stand-in for the driver. It has no clock, so nothing is timed."""

import json
import os
import platform
import shutil
import subprocess
import sys

import pytest
from cuda_standin import StandIn

from tvm_mrcnn import targets, tune
from tvm_mrcnn.compiler.knobs import space_of
from tvm_mrcnn.tuning import building, rounds
from tvm_mrcnn.tuning.search import Search
from tvm_mrcnn.tuning.standalone import operator_task

CHECK = """
import json, pathlib, sys
from tvm_mrcnn.tuning import local, stopwatch

cases, default, *candidates = json.load(sys.stdin)
device = local.Here({"device": "cuda", "gpu_architectures": [75], "cuda_version": [13, 0]}).open()
device.seconds = lambda *_: 1.0
watch = stopwatch.Stopwatch(device, pathlib.Path.cwd(), cases, [], default)
print(json.dumps([watch.trial(built, 0).get("error") for built in candidates]))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("hardware: the stand-in for the CUDA driver needs x86-64 and g++")
    return StandIn(tmp_path_factory.mktemp("driver")).build()


@pytest.mark.parametrize(
    ("name", "precision", "count"),
    [
        ("modulated_deform_conv2d", "fp16", 1),
        *(
            pytest.param(name, precision, 3, marks=pytest.mark.full)
            for name in ("conv2d", "modulated_deform_conv2d", "roi_align", "deform_roi_pool")
            for precision in ("fp32", "fp16")
        ),
    ],
)
def test_sampled_candidates_agree_with_the_default(driver, tmp_path, name, precision, count):
    target = targets.resolve("cuda:sm_75")
    task = operator_task(name, "1,32,7,9", {"rois": 5} if "roi" in name else {}, target, precision)
    search, built = Search([task], {task: space_of(task.op, task.default, target)}, "random", seed=0), []
    with driver.twins(real=False):
        for index, knobs in enumerate([task.default, *search.propose(task, {}, {task.default}, 60)]):
            if len(built) <= count and (files := building._build(task.op, knobs, target.name, tmp_path / f"k{index}")):
                built.append(files)
    checked = subprocess.check_output(
        [sys.executable, "-c", CHECK],
        input=json.dumps([task.cases(), *built]).encode(),
        cwd=tmp_path,
        env={**os.environ, **driver.environment},
    )
    assert json.loads(checked) == [None] * count


@pytest.mark.full
def test_a_round_of_real_machine_code_builds_and_asks_for_its_gpu(tmp_path):
    where = ["--tuning-logs", str(tmp_path / "logs"), "--export", str(tmp_path / "round")]
    tune.main(["--op", "conv2d", "--shape", "1,64,50,68", "--target", "cuda:sm_90", "--trials", "3", *where])
    (job,) = json.loads((tmp_path / "round" / "round.json").read_text())["jobs"]
    assert len(job["records"]) == 4 and not job["failed"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < rounds.MOST_BYTES
    command, hidden = [sys.executable, tmp_path / "round" / "measure.py"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert run.returncode == 1 and run.stderr.startswith("error: There is no GPU")
