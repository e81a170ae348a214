"""R50-FPN as ptxas sees it, and its launches."""

import dataclasses
import functools
import re
import statistics
import subprocess
from unittest import mock

import machine_code
import numpy as np
import pytest
import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tvm_mrcnn import checkpoints, compile_model
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler import cuda_compilers, cuda_library, recording

pytestmark = pytest.mark.shared


@dataclasses.dataclass(frozen=True)
class Build:
    precision: str
    architectures: tuple[int, ...]
    deformable: bool = True

    def __str__(self):
        return "-".join([self.precision, *map(str, self.architectures), *["plain"] * (not self.deformable)])


AMPERE, FLOAT32 = Build("fp16", (86,), deformable=False), Build("fp32", (87,))
OTHERS = [Build("fp32", (75, 90)), Build("fp16", (75,)), Build("fp16", (87,)), Build("fp16", (75, 80, 90))]
every_build = pytest.mark.parametrize(
    "build", [AMPERE, FLOAT32, *(pytest.param(build, marks=pytest.mark.full) for build in OTHERS)], ids=str
)


def with_deformable_layers(spec):
    """The last block of each deeper stage, so that both kinds of 3x3 convolution are there."""
    added = {}
    for stage, block in ((1, 3), (2, 5), (3, 2)):
        name = f"stage{stage}.{block}.conv2.offset"
        added |= {f"{name}.weight": np.zeros((27, 64 << stage, 3, 3), "f4"), f"{name}.bias": np.zeros(27, "f4")}
    return dataclasses.replace(spec, weights={**spec.weights, **added})


@pytest.fixture(scope="module")
def built(nvcc, tmp_path_factory):
    """Gives a build's folder: the artifact, and each architecture's PTX, machine code and report from ptxas."""
    torch.manual_seed(0)
    model = MaskRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91)
    r50 = checkpoints.from_state(model.state_dict())

    @functools.cache
    def folder_of(build):
        folder, target = tmp_path_factory.mktemp("r50"), ",".join(f"sm_{number}" for number in build.architectures)

        def compiled(source, target):
            (folder / "kernels.cu").write_text(cuda_compilers.standalone(source))
            for number in build.architectures:
                first = [nvcc, "-ptx", "-w", f"-arch=compute_{number}", "kernels.cu", "-o", f"{number}.ptx"]
                second = [nvcc, "-cubin", f"-arch=sm_{number}", "-Xptxas=-v", f"{number}.ptx", "-o", f"{number}.cubin"]
                for command in (first, second):
                    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
                (folder / f"{number}.log").write_text(done.stderr)
            return (folder / f"{number}.cubin").read_bytes()

        with (
            mock.patch.object(cuda_library, "machine_code", compiled),
            mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest),
        ):
            spec = with_deformable_layers(r50) if build.deformable else r50
            compile_model(spec, f"cuda:{target}", folder / "artifact", precision=build.precision)
        return folder

    return folder_of


@every_build
def test_no_kernel_spills_or_exceeds_a_limit(built, build):
    bounds = re.findall(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)", (built(build) / "kernels.cu").read_text())
    threads = {name: int(count) for count, name in bounds}
    for number in build.architectures:
        reports = (built(build) / f"{number}.log").read_text().split("Compiling entry function '")[1:]
        assert sorted(report.partition("'")[0] for report in reports) == sorted(threads) and len(reports) > 40
        for report in reports:
            registers, shared = (
                int((re.findall(rf"(\d+) {unit}", report) or [0])[0]) for unit in ("registers", "bytes smem")
            )
            assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, report
            assert 0 < registers * threads[report.partition("'")[0]] <= 64 << 10 and shared <= 48 << 10, report


@every_build
def test_arithmetic_is_not_fast_math(built, build):
    for number in build.architectures:
        ptx = (built(build) / f"{number}.ptx").read_text()
        assert "div.rn.f32" in ptx and not re.search(r"(div|sqrt)\.(approx|full)", ptx)


@every_build
def test_fp16_convolutions_and_only_those_use_tensor_cores(built, build):
    for number in build.architectures:
        kernels, half = machine_code.kernels(built(build) / f"{number}.cubin"), build.precision == "fp16"
        products = {name for name in kernels if re.fullmatch(r"(conv|dcn)\w+_kernel", name)}
        assert len(products) > 25
        assert {name for name, code in kernels.items() if re.search(r"HMMA\.\d+\.F32", code)} == (
            products if half else set()
        )
        wide_load = r"LDGSTS\.E[\w.]*\.128" if half and number >= 80 else r"LDG\.E\.128"
        assert all(re.search(wide_load, kernels[name]) for name in products)
        assert ("wmma.mma" in (built(build) / f"{number}.ptx").read_text()) == (half and number < 80)


def test_the_main_loops_keep_tensor_cores_busy(built):
    """Ratios are medians over an image's calls."""
    kernels = machine_code.kernels(built(AMPERE) / "86.cubin")
    calls = [call for call in Manifest.read(built(AMPERE) / "artifact").calls if call["kernel"].startswith("conv")]
    loops = [machine_code.main_loop(kernels[f"{call['kernel']}_kernel"]) for call in calls]
    assert len(loops) > 60 and all(loop["HMMA"] for loop in loops)
    assert [call["layer"] for call, loop in zip(calls, loops, strict=True) if not loop["LDGSTS"]] == ["stem"]
    assert statistics.median(loop["HMMA"] / max(loop["BAR"], 1) for loop in loops) >= 32
    assert statistics.median(loop["other"] / loop["HMMA"] for loop in loops) <= 2


def test_launches_per_image(driver, built):
    cold, *warm = driver.call("launches", built(AMPERE) / "artifact", [(480, 640)] * 3, 100, dry=40, gpus=86)
    assert min(warm) > 60 and max(cold, *warm) <= 90


@every_build
def test_launches_are_within_limits_at_the_largest_sizes(driver, built, build):
    shapes, artifact = [(1000, 1667), (1667, 1000), (6000, 8000), (1, 9000)], built(build) / "artifact"
    busy = driver.call("launches", artifact, shapes, 1000, dry=1000, gpus=build.architectures[0])
    (empty,) = driver.call("launches", artifact, shapes[:1], 100, dry=0, gpus=build.architectures[0])
    assert min(busy) > empty > 60
