"""What a call costs the driver, in Python and in C, and that kept buffers and graphs change no result."""

import re
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from cuda_standin.calls import OnGpu
from tiny_models import mask_rcnn_model, picture

import tvm_mrcnn
from tvm_mrcnn import checkpoints, compile_model
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler import recording
from tvm_mrcnn.runtime import cuda_graphs, libraries

pytestmark = pytest.mark.slow

FIRST, SECOND, LARGER = picture(30, 50, seed=1), picture(30, 50, seed=2), picture(90, 160, seed=3)


@pytest.fixture(scope="module")
def artifact(driver, tmp_path_factory):
    settings = {"min_size": 32, "max_size": 32, "rpn_post_nms_top_n": 8, "max_detections": 2}
    spec = checkpoints.from_state(mask_rcnn_model(basic=True, width=8).state_dict(), settings)
    with driver.twins(real=False), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        return compile_model(spec, "cuda:sm_75", tmp_path_factory.mktemp("calls") / "artifact")


@pytest.fixture(scope="module")
def c_library(artifact, tmp_path_factory):
    ffi, versions = Path(libraries.load_runtime().__file__).parent, Manifest.read(artifact).versions
    source, out = Path(tvm_mrcnn.__file__).with_name("deployment") / "c", tmp_path_factory.mktemp("c") / "library.so"
    facts = {"CUDA_MAJOR": 13, "TVM_VERSION": f'"{versions["tvm"]}"', "FFI_VERSION": f'"{versions["tvm_ffi"]}"'}
    options = [f"-I{source}/include", f"-I{ffi}/include", *(f"-DTVM_MRCNN_{k}={v}" for k, v in facts.items())]
    files = [source / "src/tvm_mrcnn.cc", ffi / "lib/libtvm_ffi.so", "-o", out]
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *options, *files], check=True)
    return out


@pytest.fixture(params=["Python", pytest.param("C", marks=pytest.mark.full)])
def run(request, driver, artifact):
    """run(call, ...) gives the results and the counts of calls on one model. A call is images, or these and options."""
    library = request.getfixturevalue("c_library") if request.param == "C" else None

    def run(*calls, folder=artifact, **settings):
        calls = [call if isinstance(call, tuple) else (call, {}) for call in calls]
        return zip(*driver.call("counted_calls", folder, calls, library, **settings), strict=True)

    run.language = request.param
    return run


@pytest.fixture(scope="module")
def alone(driver, artifact):
    """Each image's result, launched kernel by kernel."""
    calls = [([pixels], {}) for pixels in (FIRST, SECOND, LARGER)]
    results = [result for (result,), _ in driver.call("counted_calls", artifact, calls, no_graphs=1)]
    assert all(results) and results[0] != results[1]
    return results


@pytest.mark.parametrize("run", ["Python", "C"], indirect=True)
def test_a_warm_call_allocates_nothing_and_waits_four_times(run, alone):
    results, counts = run([FIRST], [SECOND], [FIRST], [SECOND], [FIRST])
    assert [result for (result,) in results] == [alone[0], alone[1]] * 2 + [alone[0]]
    counts_read = 3
    for count in counts[1:]:
        assert (count["allocations"], count["uploads"], count["downloads"]) == (0, 1, counts_read + 1)
        assert count["synchronisations"] <= 4 and count["pageable_bytes"] == 8 * counts_read
    assert [count["graph_launches"] for count in counts] == [0, 0, 1, 1, 1]
    assert len({count["launches"] for count in counts}) == 1


@pytest.mark.parametrize("run", ["Python", "C"], indirect=True)
def test_a_list_uploads_ahead_and_buffers_may_grow_meanwhile(run, alone):
    order = [0, 1, 0, 1, 2, 0, 1, 2]
    (results,), (count,) = run([(FIRST, SECOND, LARGER)[index] for index in order])
    assert results == [alone[index] for index in order]
    assert count["early_uploads"] == len(order) - 1 and count["graph_launches"] >= 3


@pytest.mark.full
def test_a_graph_serves_other_thresholds_and_classes_but_no_other_limits(run):
    options = [{"score_threshold": 1}, {"classes": []}, {"max_proposals": 1}, {"scale": 0.5}, {"masks": False}]
    calls = [[FIRST]] * 3 + [([FIRST], own) for own in options]
    (results, counts), (expected, _) = run(*calls), run(*calls, no_graphs=1)
    assert results == expected and all(result != results[0] for result in results[3:])
    assert [count["graph_launches"] for count in counts[3:]] == [1, 1, 0, 0, 0]


def test_graphs_are_bounded(run):
    _, counts = run(*([np.zeros((200 - side, 200, 3), np.uint8)] * 3 for side in range(cuda_graphs.KEPT + 4)), dry=0)
    assert sum(count["graphs"] for count in counts) == cuda_graphs.KEPT
    assert all(count["graph_launches"] for count in counts)


def test_results_that_outgrow_the_spare_room(run):
    """The third count is that of the masks' bytes."""
    _, counts = run(*[([FIRST], {"masks": False})] * 2, dry=2, dry_third=100 << 20)
    assert counts[0]["launches"] > 2 * counts[1]["launches"] and counts[1]["allocations"] == 0


def test_images_on_the_gpu_stay_there(run, alone):
    wide = np.concatenate([SECOND, FIRST], axis=1)
    special = ([OnGpu(wide)], {"width": 50}) if run.language == "C" else OnGpu(np.stack([SECOND]))
    results, _ = run([OnGpu(FIRST), SECOND, OnGpu(LARGER)], special)
    assert results == (alone, [alone[1]])


def test_images_on_the_gpu_that_do_not_fit(driver, artifact):
    calls = {
        r"uint8 array of shape \(H, W, 3\), not uint8 \(3, 30, 50\)": (OnGpu(FIRST.transpose(2, 0, 1)), {}),
        "not float32": (OnGpu(FIRST.astype(np.float32)), {}),
        "is on GPU 1, and the model runs on GPU 0": (OnGpu(FIRST, 1), {}),
        "do not apply": (OnGpu(FIRST), {"tile": 32}),
    }
    outcomes = driver.call("counted_calls", artifact, [*calls.values()], gpus="75,75")
    assert all(re.search(pattern, text) for pattern, (text, _) in zip(calls, outcomes, strict=True)), outcomes


def test_a_fault_is_named_and_ends_no_process(run, artifact, monkeypatch):
    kernel = Manifest.read(artifact).calls[0]["kernel"]
    (first, again), _ = run([FIRST], [FIRST], dry=1, fault=1)
    assert f"in the kernel {kernel} " in first and "CUDA_ERROR_ILLEGAL_ADDRESS" in first and "GPU failed" in again
    _, (count,) = run([FIRST], dry=1)
    (_, later), _ = run([FIRST], [FIRST], dry=1, fault=count["launches"] + 1)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in later and "CUDA_LAUNCH_BLOCKING=1" in later
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    (_, later), _ = run([FIRST], [FIRST], dry=1, fault=count["launches"] + 1)
    assert f"in the kernel {kernel} " in later


@pytest.mark.full
def test_an_image_that_exhausts_memory_spoils_no_later_one(run, alone):
    results, _ = run([FIRST], ([FIRST, SECOND], {"scale": 100}), [SECOND], memory=64 << 20)
    assert "too little free memory" in results[1] and results[2] == [alone[1]]
