"""A cross build for a Raspberry Pi 5, packed and run under qemu."""

import os
import platform
import zipfile

import pytest
import tiny_models
import torch

from tvm_mrcnn import Module, agreement, compile_model, pack, reference
from tvm_mrcnn.deployment.folder import glibc_floor
from tvm_mrcnn.errors import ArtifactError
from tvm_mrcnn.runtime.record import Record

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="hardware: cross builds start on x86")

QEMU = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]
AARCH64 = (183).to_bytes(2, "little")  # ELF's number for it


@pytest.fixture(scope="module")
def source():
    return tiny_models.mask_rcnn_model(basic=True, width=16, rpn_post_nms_top_n_test=50, box_detections_per_img=12)


@pytest.fixture(scope="module")
def arm(source, need, tmp_path_factory):
    need("aarch64-linux-gnu-g++")
    folder, settings = tmp_path_factory.mktemp("arm"), {"rpn_post_nms_top_n": 50, "max_detections": 12}
    torch.save(source.state_dict(), folder / "model.pth")
    compile_model(folder / "model.pth", "rpi5", folder / "model", settings=settings, **tiny_models.SIZES)
    assert pack.main([str(folder / "model"), "-o", str(folder / "pack"), "--offline", "--python", "3.11"]) == 0
    return folder / "pack"


@pytest.mark.shared
def test_the_pack_is_for_arm(arm):
    (path,) = arm.glob("*.whl")
    assert path.name.endswith("manylinux_2_28_aarch64.whl")
    assert path.stat().st_size < 10e6
    with zipfile.ZipFile(path) as wheel:
        libraries = [wheel.read("tvm_mrcnn/runtime/lib/libtvm_runtime.so"), (arm / "model/model.so").read_bytes()]
    assert [data[18:20] for data in libraries] == [AARCH64] * 2
    assert (2, 17) <= glibc_floor(libraries) <= (2, 28)
    names = [path.name for path in (arm / "wheels").iterdir()]
    assert len(names) == 4
    assert all(name.endswith(("aarch64.whl", "any.whl")) for name in names)


@pytest.mark.shared
def test_it_is_refused_here(arm):
    with pytest.raises(ArtifactError, match="compiled for aarch64, and this machine is x86_64"):
        Module.load(arm / "model")


@pytest.mark.shared
def test_the_c_example_under_qemu_has_the_answers_of_torchvision_and_of_the_host(arm, source, need, build_c, detect_c):
    need(QEMU[0])
    record, built = Record.read(arm / "model"), build_c(arm, "-DCMAKE_TOOLCHAIN_FILE=cross.cmake")
    found, _ = detect_c([*QEMU, built / "detect"], arm / "model", record.picture)
    report = agreement.compare(found, reference.detect(source, record.picture))
    assert report.ok, report
    assert report.expected == 12
    assert record.host_build
    assert found.xyxy == pytest.approx(record.results["boxes"][:12], abs=0.01)


@pytest.mark.full
def test_verify_in_an_arm_python_under_qemu(arm, need, shell, tmp_path):
    need(QEMU[0])
    if not (root := os.environ.get("TVM_MRCNN_ARM_ROOT")):
        pytest.skip("set TVM_MRCNN_ARM_ROOT to a folder with Debian's python3.11:arm64 and its dependencies unpacked")
    for path in arm.rglob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(tmp_path)
    python = [*QEMU[:-1], root, f"{root}/usr/bin/python3.11"]
    done = shell(*python, "-m", "tvm_mrcnn", "verify", arm / "model", PYTHONPATH=str(tmp_path))
    assert "this machine is aarch64" in done.stdout
    assert "10 of the 10 best detections recorded by a host build" in done.stdout
