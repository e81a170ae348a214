"""The preset for JetPack 6, and the bridge to CUDA 12. No board is involved."""

import dataclasses
import platform
import re
import zipfile
from unittest import mock

import numpy as np
import pytest
import tiny_models
from cuda_standin import HERE, StandIn

from tvm_mrcnn import agreement, artifact, checkpoints, compile_model, pack, reference, targets
from tvm_mrcnn.compiler import build, cuda_compilers, recording
from tvm_mrcnn.deployment import cuda_bridge, tvm_files
from tvm_mrcnn.deployment.folder import glibc_floor
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.system import downloads

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="hardware: the stand-in needs x86")

PRESET = "jetson-orin"
SETTINGS = {**tiny_models.SIZES, "rpn_post_nms_top_n": 50, "max_detections": 12}
ORIN = {"STANDIN_GPUS": "87", "STANDIN_DRIVER": "12020"}


def symbols(shell, library, pattern):
    return set(re.findall(pattern, shell("readelf", "--wide", "--dyn-syms", library).stdout))


@pytest.mark.shared
@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
def test_cuda_12_has_every_function_that_the_bridged_library_asks_for(machine, shell, tmp_path):
    tvm = cuda_bridge.bridged(tvm_files.collect(machine, cuda=True))
    (tmp_path / "bridged.so").write_bytes(tvm.runtime["libtvm_runtime_cuda.so"])
    with zipfile.ZipFile(downloads.cached_wheel("nvidia-cuda-runtime-cu12", "12.6.77", machine)) as wheel:
        (tmp_path / "real.so").write_bytes(wheel.read("nvidia/cuda_runtime/lib/libcudart.so.12"))
    asked = symbols(shell, tmp_path / "bridged.so", r"UND (cuda\w+)@(\S+)")
    assert len(asked) > 25
    assert asked <= symbols(shell, tmp_path / "real.so", r"(cuda\w+)@@(\S+)")
    assert "libcudart.so.13" not in shell("readelf", "--dynamic", tmp_path / "bridged.so").stdout
    assert (2, 17) <= glibc_floor([*tvm.runtime.values(), *tvm.ffi_library.values()]) <= (2, 35)


@pytest.mark.shared
def test_the_preset_builds_with_cuda_12():
    target = targets.resolve(PRESET)
    assert (target.name, target.machine, target.gpu_architectures) == ("jetson-orin-jp6", "aarch64", (87,))
    assert cuda_compilers.find(target).version[0] == 12


@pytest.fixture(scope="module")
def source():
    return tiny_models.mask_rcnn_model(basic=True, width=16, rpn_post_nms_top_n_test=50, box_detections_per_img=12)


@pytest.fixture(scope="module")
def driver(shell, tmp_path_factory):
    """The stand-in, as CUDA 12 alone."""
    folder = tmp_path_factory.mktemp("cuda12")
    (folder / "versions").write_text("libcudart.so.12 { global: cuda*; };\n")
    options = ["-std=c++17", "-shared", "-fPIC", "-w", f"-Wl,-Bsymbolic,--version-script={folder}/versions"]
    shell("g++", *options, HERE / "driver.cc", "-o", folder / "libcuda.so.1")
    (folder / "libcudart.so.12").symlink_to("libcuda.so.1")
    return StandIn(folder)


@pytest.fixture(scope="module")
def twin(source, driver, tmp_path_factory):
    """The preset's GPU code under x86 host code, since the stand-in runs on x86 alone; packed."""
    folder, orin = tmp_path_factory.mktemp("twin"), targets.resolve(PRESET)
    target = targets.cuda("twin", orin.gpu_architectures, compiler=orin.cuda_compiler)
    spec = checkpoints.from_state(source.state_dict(), SETTINGS)
    with driver.twins(), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        build.build_artifact(spec, target, "fp32", folder / "model")
    assert pack.main([str(folder / "model"), "-o", str(folder / "pack")]) == 0
    return folder / "pack"


@pytest.mark.shared
def test_the_packed_wheel_runs_on_cuda_12(twin, source, driver, device, shell, tmp_path):
    with zipfile.ZipFile(next(twin.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    picture = tiny_models.picture(70, 90)
    (tmp_path / "picture").write_bytes(picture.tobytes())
    code = """
import sys, numpy as np
from tvm_mrcnn import Module
found = Module.load(sys.argv[1])(np.fromfile("picture", np.uint8).reshape(70, 90, 3))
np.savez("found", **{name: getattr(found, name) for name in ("xyxy", "confidence", "class_id", "mask")})
assert "libcudart.so.13" not in open("/proc/self/maps").read()
"""
    shell(device / "python", "-c", code, twin / "model", cwd=tmp_path, **driver.environment, **ORIN)
    found = agreement.Answers(**np.load(tmp_path / "found.npz"))
    report = agreement.compare(found, reference.detect(source, picture))
    assert report.ok, report
    assert report.expected == 12


@pytest.mark.shared
def test_the_other_installations_point_to_pack(twin, driver, device, shell):
    with pytest.raises(ArtifactError, match="wheel that `pack` writes"):
        driver.call("detect", twin / "model", [], gpus="87", driver=12020)
    done = shell(device / "tvm-mrcnn", "verify", twin / "model", status=1, **driver.environment, **ORIN)
    assert "packed for a CPU" in done.stderr


@pytest.mark.full
def test_the_c_example_runs_on_cuda_12(twin, source, driver, build_c, detect_c):
    example, picture = [build_c(twin) / "detect"], tiny_models.picture(70, 90)
    found, _ = detect_c(example, twin / "model", picture, **driver.environment, **ORIN)
    report = agreement.compare(found, reference.detect(source, picture))
    assert report.ok, report
    assert report.expected == 12
    for machine, message in [({"STANDIN_GPUS": "75"}, "cuda:sm_75"), ({"STANDIN_DRIVER": "11040"}, "too old")]:
        with pytest.raises(AssertionError, match=message):
            detect_c(example, twin / "model", picture, **driver.environment, **ORIN | machine)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_preset_from_compile_to_pack(source, precision, need, command, tmp_path):
    need("aarch64-linux-gnu-g++")
    spec = checkpoints.from_state(source.state_dict(), SETTINGS)
    model = compile_model(spec, PRESET, tmp_path / "model", precision=precision)
    manifest, library = artifact.Manifest.read(model), (model / "model.so").read_bytes()
    assert manifest.target["cuda_version"][0] == 12
    assert library[18:20] == (183).to_bytes(2, "little")
    assert b"sm_87" in library
    status, text = command(pack, model, "-o", tmp_path / "pack", "--offline")
    assert status == 0
    assert "glibc 2.28 or newer, and Python 3.10" in text
    assert not list((tmp_path / "pack/wheels").glob("nvidia*"))
    assert b"libcudart.so.12" in (tmp_path / "pack/c/tvm/lib/libtvm_runtime_cuda.so").read_bytes()

    (model / "model.so").write_bytes(library + b"\0GLIBC_2.38\0")
    files = {**manifest.files, "model.so": artifact.describe_file(model / "model.so")}
    dataclasses.replace(manifest, files=files).write(model)
    status, text = command(pack, model, "-o", tmp_path / "newer")
    assert status == 1
    assert "needs glibc 2.38" in text
