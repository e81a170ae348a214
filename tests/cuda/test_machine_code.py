"""R50-FPN as ptxas sees it, and its launches at the largest sizes."""

import dataclasses
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tvm_mrcnn import checkpoints, compile_model
from tvm_mrcnn.compiler import cuda_compilers, cuda_library, recording
from tvm_mrcnn.system import cuda_driver

pytestmark = pytest.mark.shared
ARCHITECTURES = (75, 87, 90)


@pytest.fixture(scope="module")
def r50():
    """The last block of each deeper stage is deformable, so that both kinds of 3x3 convolution are there."""
    torch.manual_seed(0)
    spec = checkpoints.from_state(
        MaskRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91).state_dict()
    )
    added = {}
    for stage, block in ((1, 3), (2, 5), (3, 2)):
        name = f"stage{stage}.{block}.conv2.offset"
        added |= {f"{name}.weight": np.zeros((27, 64 << stage, 3, 3), "f4"), f"{name}.bias": np.zeros(27, "f4")}
    return dataclasses.replace(spec, weights={**spec.weights, **added})


@pytest.fixture(scope="module", params=["fp32", "fp16"])
def built(request, r50, nvcc, tmp_path_factory):
    """A folder with the artifact, its PTX, and what ptxas made of that and said for each architecture."""
    folder = tmp_path_factory.mktemp(request.param)

    def machine_code(source, target):
        (folder / "kernels.cu").write_text(cuda_compilers.standalone(source))
        subprocess.run([nvcc, "-ptx", "-w", "-arch=compute_75", "kernels.cu"], cwd=folder, check=True)
        for number in ARCHITECTURES:
            command = [nvcc, "-cubin", f"-arch=sm_{number}", "-Xptxas=-v", "kernels.ptx", "-o", f"{number}.cubin"]
            done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
            (folder / f"{number}.log").write_text(done.stderr)
        return (folder / "75.cubin").read_bytes()

    with (
        mock.patch.object(cuda_library, "machine_code", machine_code),
        mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest),
    ):
        compile_model(r50, "cuda:sm_75", folder / "artifact", precision=request.param)
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_kernel_spills_or_exceeds_a_limit(built, architecture):
    threads = {
        name: int(count)
        for count, name in re.findall(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)", (built / "kernels.cu").read_text())
    }
    reports = (built / f"{architecture}.log").read_text().split("Compiling entry function '")[1:]
    assert sorted(report.partition("'")[0] for report in reports) == sorted(threads) and len(reports) > 50
    for report in reports:
        registers, shared = (
            int((re.findall(rf"(\d+) {unit}", report) or [0])[0]) for unit in ("registers", "bytes smem")
        )
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, report
        assert 0 < registers * threads[report.partition("'")[0]] <= 64 << 10 and shared <= 48 << 10, report


def test_arithmetic_is_not_fast_math(built):
    ptx = (built / "kernels.ptx").read_text()
    assert "div.rn.f32" in ptx and not re.search(r"(div|sqrt)\.(approx|full)", ptx)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fp16_convolutions_and_only_those_use_tensor_cores(built, architecture):
    places = ["nvdisasm", *(root / "bin" / "nvdisasm" for root in cuda_driver.toolkit_roots())]
    if not (disassembler := next(filter(None, map(shutil.which, places)), None)):
        pytest.skip("nvdisasm is not installed")
    command = [disassembler, "--print-code", "--no-dataflow", built / f"{architecture}.cubin"]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    kernels = {code.partition(":")[0]: code for code in listing.split("\n.text.")[1:]}
    products = {name for name in kernels if name.startswith(("conv", "dcn"))}
    half = Path(built).name.startswith("fp16")
    assert len(products) > 25
    assert {name for name, code in kernels.items() if re.search(r"HMMA\.\d+\.F32", code)} == (
        products if half else set()
    )
    assert all(re.search(r"LDG\.E\.128", kernels[name]) for name in products)


def test_launches_are_within_limits_at_the_largest_sizes(driver, built):
    shapes = [(1000, 1667), (1667, 1000), (6000, 8000), (1, 9000)]
    busy = driver.call("launches", built / "artifact", shapes, 1000, dry=1000)
    (empty,) = driver.call("launches", built / "artifact", shapes[:1], 100, dry=0)
    assert min(busy) > empty > 100
