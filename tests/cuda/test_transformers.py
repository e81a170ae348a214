"""Swin, ConvNeXt and ViTDet on the CUDA stand-in. The CPU's builds are checked against the frameworks."""

import pytest
from test_model import build

from tvm_mrcnn import Module, agreement, checkpoints, compile_model

SMALL = {"min_size": 96, "max_size": 128, "rpn_post_nms_top_n": 60, "max_detections": 10}


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["mmdet_swin", "mmdet_convnext", "detectron2_vitdet"])
def test_same_answers_as_on_the_cpu(name, precision, driver, shared, standin, tmp_path):
    folder, images = standin(name), sorted(shared.glob("data/coco/val/*"))[1:11]
    settings = SMALL | ({"size_divisor": 128} if "vitdet" in name else {})
    spec = checkpoints.load(next(folder.glob("model.*")), folder / "config.py", settings)
    wanted = Module.load(compile_model(spec, out=tmp_path / "cpu"))(images)
    artifact = build(driver, spec, tmp_path / "cuda", precision, real=precision == "fp16")
    print(report := agreement.compare(driver.call("detect", artifact, images)[0], wanted, precision))
    assert report.ok and report.expected >= 10, report
