"""Whole artifacts, through `Module.load` on the stand-in."""

import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from tiny_models import SIZES, as_tensor, mask_rcnn_model, picture
from torch import nn

import tvm_mrcnn
from tvm_mrcnn import Module, agreement, boxes, checkpoints, compile_model
from tvm_mrcnn.artifact import Manifest
from tvm_mrcnn.compiler import recording
from tvm_mrcnn.errors import ArtifactError, Error, InputError

PICTURES = [picture(96, 128, seed=1), picture(131, 77, seed=2), picture(9, 300, seed=3)]
LIMITS = {"rpn_post_nms_top_n": 150, "max_detections": 20}


class Deformable(nn.Module):
    """torchvision's DCNv2 in the place of a convolution."""

    def __init__(self, conv):
        super().__init__()
        self.weight, self.stride = conv.weight, conv.stride
        self.conv_offset = nn.Conv2d(conv.in_channels, 27, 3, conv.stride, 1)

    def forward(self, x):
        offset, mask = self.conv_offset(x).split([18, 9], 1)
        return torchvision.ops.deform_conv2d(x, offset, self.weight, None, self.stride, 1, mask=mask.sigmoid())


@pytest.fixture(scope="module")
def deformable():
    """A small torchvision model with DCNv2 in two stages, and the same as a spec."""
    model = mask_rcnn_model(seed=5, rpn_post_nms_top_n_test=150, box_detections_per_img=20)
    spec, added = checkpoints.from_state(model.state_dict(), SIZES | LIMITS), {}
    for stage in (1, 2):
        block = getattr(model.backbone.body, f"layer{stage + 1}")[0]
        block.conv2 = Deformable(block.conv2)
        for name, tensor in block.conv2.conv_offset.state_dict().items():
            added[f"stage{stage}.0.conv2.offset.{name}"] = tensor.mul_(3).numpy()
    return model, dataclasses.replace(spec, weights={**spec.weights, **added})


def build(driver, spec, out, precision="fp32", real=False):
    """Without the record for `verify`, which would take a build for the CPU too."""
    if not real and not shutil.which("nvcc"):
        pytest.importorskip("cuda.bindings.nvrtc", reason="neither nvcc nor NVRTC is installed")
    with driver.twins(real), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        return compile_model(spec, "cuda:sm_75", out, precision=precision)


@pytest.fixture(scope="module")
def artifact(driver, deformable, nvcc, tmp_path_factory):
    return build(driver, deformable[1], tmp_path_factory.mktemp("cuda") / "artifact", real=True)


@pytest.fixture(scope="module")
def answers(driver, artifact):
    return driver.call("detect", artifact, PICTURES)


@torch.no_grad()
def test_same_answers_as_torchvision(deformable, answers):
    report = agreement.compare(answers[0], [deformable[0]([as_tensor(pixels)])[0] for pixels in PICTURES])
    assert report.ok and report.expected >= 40, report


def test_only_counts_and_results_cross_to_the_host(answers):
    for found, (copies, size) in zip(*answers, strict=True):
        bits = sum(mask.mask.shape[0] * -(-mask.mask.shape[1] // 8) for mask in found.box_masks)
        needed = 3 * 8 + len(found) * (16 + 4 + 8 + 28 * 28 * 4 + 16) + bits
        assert copies == 3 + 1 and needed <= size < needed + 1024  # alignment, and rows up to the limit


def test_an_empty_result_between_busy_ones_and_threads_in_reverse(driver, artifact, answers):
    options = [{"max_detections": 3}, {"score_threshold": 1.0}, {}]
    (few, none, again), _ = driver.call("detect", artifact, [PICTURES[2]] * 3, options, reverse=1)
    assert len(few) == 3 and none.xyxy.shape == (0, 4) and none.mask.shape == (0, 9, 300)
    for name in ("xyxy", "confidence", "mask"):
        np.testing.assert_array_equal(getattr(again, name), getattr(answers[0][2], name))


@pytest.fixture(scope="module")
def demo(driver, tmp_path_factory):
    """Trained weights, since random ones leave near-ties everywhere. Its artifacts at fp16 and at fp32."""
    limits = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n": 20, "max_detections": 4}
    spec, folder = checkpoints.load("demo", overrides=limits), tmp_path_factory.mktemp("demo")
    return [build(driver, spec, folder / precision, precision) for precision in ("fp16", "fp32")]


@pytest.mark.slow
def test_fp16_agrees_with_fp32(driver, demo):
    pixels = np.array(Image.open(Path(tvm_mrcnn.__file__).with_name("demo") / "sample.jpg"))
    report = agreement.compare(*(driver.call("detect", built, [pixels, pixels[:, ::-1]])[0] for built in demo), "fp16")
    assert report.ok and report.expected >= 2, report


@pytest.mark.full
def test_fp16_agrees_with_fp32_on_photos(driver, demo, shared):
    photos = [np.array(Image.open(path)) for path in sorted(shared.glob("data/pennfudan/val/*"))]
    report = agreement.compare(*(driver.call("detect", built, photos)[0] for built in demo), "fp16")
    print(report)
    assert report.ok and report.expected >= 20, report


@pytest.mark.full
def test_fp16_with_a_box_whose_area_overflows_float16(driver, tmp_path):
    limits = {"min_size": 352, "max_size": 352, "rpn_post_nms_top_n": 40, "max_detections": 3}
    spec = checkpoints.load("demo", overrides=limits)
    pixels = np.array(Image.open(Path(tvm_mrcnn.__file__).with_name("demo") / "sample.jpg").resize((352, 352)))
    found, _ = driver.call("detect", build(driver, spec, tmp_path / "gpu", "fp16"), [pixels])
    expected = Module.load(compile_model(spec, out=tmp_path / "cpu"))(pixels)
    assert boxes.area(expected.xyxy[expected.confidence > 0.5]).max() > np.finfo(np.float16).max
    report = agreement.compare(found, [expected], "fp16")
    assert report.ok, report


def test_profile_times_every_call(driver, artifact):
    rows, calls = driver.call("profile", artifact, PICTURES[2])
    assert len(rows) == len(calls)


def test_the_second_gpu(driver, artifact):
    (found,), _ = driver.call("detect", artifact, PICTURES[2:], None, 1, gpus="61,90")
    assert len(found) > 0


MACHINES = {
    "no GPU": ({"gpus": ""}, ArtifactError, "finds no GPU"),
    "an old GPU": ({"gpus": "61"}, ArtifactError, r"sm_61\) is too old.*needs sm_75"),
    "an old driver": ({"driver": 12060}, ArtifactError, "driver is too old: it runs CUDA 12.6"),
    "no room for the weights": ({"memory": 10000}, Error, "too little free memory for the weights"),
    "no room to work": ({"memory": 1500000}, Error, "too little free memory for working memory"),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_machine_that_cannot_run_it(driver, artifact, machine):
    settings, kind, cause = MACHINES[machine]
    with pytest.raises(kind, match=cause):
        driver.call("detect", artifact, PICTURES[:1], **settings)


def test_no_driver(artifact):
    with (
        mock.patch("tvm_mrcnn.system.cuda_driver._LIBRARY", "libabsent.so.1"),
        pytest.raises(ArtifactError, match="no NVIDIA"),
    ):
        Module.load(artifact)


def test_a_gpu_that_is_not_there(driver, artifact):
    with pytest.raises(InputError, match=r"no GPU 1.*0 \(stand-in\)"):
        driver.call("detect", artifact, [], None, 1)


def test_a_forked_child_is_told_to_spawn(driver, artifact):
    with pytest.raises(Error, match="spawn"):
        driver.call("detect_after_fork", artifact, PICTURES[2])


def with_deformable_pooling(spec):
    """The box head gets branches for each level, and the mask head one for all."""
    rng, added = np.random.default_rng(0), {}
    for pool, bins in [*((f"box.pool{level}", 49) for level in range(4)), ("mask.pool", 196)]:
        layers = {"offset0": (16, 32 * bins), "offset1": (16, 16), "offset2": (2 * bins, 16)}
        for name, shape in (layers | {"mask0": (16, 32 * bins), "mask1": (bins, 16)}).items():
            added[f"{pool}.{name}.weight"] = rng.normal(0, shape[1] ** -0.5, shape).astype("f4")
            added[f"{pool}.{name}.bias"] = rng.normal(1, 0.1, shape[0]).astype("f4")
    return dataclasses.replace(spec, weights={**spec.weights, **added})


OTHER_CONVENTIONS = {
    "interpolation": "antialiased",
    "resize_rule": "short_side",
    "inclusive_boxes": True,
    "keep_ties": True,
    "rpn_level_post_nms_top_n": 60,
    "rpn_min_size": 12,
    "box_sampling_ratio": 0,
    "mask_paste": "sampled",
    "roi_level_bounds": [40, 80, 448],
}


@pytest.mark.shared
def test_same_answers_as_the_cpu_with_deformable_pooling(driver, deformable, tmp_path):
    """No RoI is on the last level, and the last picture is too thin for any proposal."""
    spec = with_deformable_pooling(deformable[1])
    spec, pictures = dataclasses.replace(spec, config=spec.config.replace(OTHER_CONVENTIONS)), PICTURES
    found, _ = driver.call("detect", build(driver, spec, tmp_path / "gpu"), pictures)
    report = agreement.compare(found, Module.load(compile_model(spec, out=tmp_path / "cpu"))(pictures))
    assert report.ok and report.expected >= 30 and len(found[-1]) == 0, report


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:The file does not record BatchNorm's epsilon")
@pytest.mark.parametrize("name", ["torchvision_v2", "maskrcnn_benchmark", "mmdet_mdpool", "detectron2"])
def test_each_family_compiles_and_agrees_with_the_cpu(driver, nvcc, shared, standin, name, tmp_path):
    limits = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n": 12, "max_detections": 2, "score_threshold": 0}
    weights, config = next(standin(name).glob("model.*")), next(standin(name).glob("config.*"), None)
    spec = checkpoints.load(weights, config=config, overrides=limits)
    photos = [np.array(Image.open(path)) for path in sorted(shared.glob("data/pennfudan/val/*"))[:2]]
    found, _ = driver.call("detect", build(driver, spec, tmp_path / "fp32", real=True), photos)
    report = agreement.compare(found, Module.load(compile_model(spec, out=tmp_path / "cpu"))(photos))
    assert report.ok and report.expected > 0, report
    with mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        assert Manifest.read(compile_model(spec, "cuda:sm_75", tmp_path / "fp16", precision="fp16")).precision == "fp16"
