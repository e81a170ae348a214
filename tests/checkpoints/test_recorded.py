"""Each stand-in, compiled, against the detections that its own framework recorded."""

import json

import numpy as np
import pytest
from kernels import HOST
from pycocotools import mask as rle

from tvm_mrcnn import Module, compile_model
from tvm_mrcnn.agreement import Answers, compare
from tvm_mrcnn.quantization import reduction

pytestmark = [
    pytest.mark.shared,
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),  # in pycocotools
    pytest.mark.filterwarnings("ignore:The file does not record BatchNorm's epsilon"),  # they were recorded with 1e-5
]

NAMES = ["torchvision", "torchvision_v2", "maskrcnn_benchmark", "mmdet", "mmdet_dcnv2", "mmdet_mdpool", "detectron2"]
ZOO = [
    *(f"mmdet_{name}" for name in ("cascade", "htc", "ms_rcnn", "gn_ws", "v1d", "faster", "swin", "convnext")),
    *(f"detectron2_{name}" for name in ("cascade", "pointrend", "keypoint", "gn", "c4", "dc5", "vitdet")),
]


def recorded(detections):
    columns = ([detection[key] for detection in detections] for key in ("box", "score", "label"))
    masks = [rle.decode(detection["mask"]) for detection in detections if "mask" in detection]
    return Answers(*columns, masks or None, [each["keypoints"] for each in detections if "keypoints" in each] or None)


def test_no_recording_is_left_out(shared):
    assert {path.stem for path in (shared / "checkpoints/expected").glob("*.json")} == set(NAMES)
    assert {path.stem for path in (shared / "checkpoints/expected_zoo").glob("*.json")} == set(ZOO)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mmdet_swin", "mmdet_convnext"])
def test_other_backbones_at_int16(name, shared, standin, standin_artifact, tmp_path):
    """Against fp32, which the next test holds to the recordings: those have too few detections for a rule of 98%."""
    if "int16" not in reduction.precisions(HOST):
        pytest.skip("hardware: this CPU cannot speed up int16")
    weights, config = (next(standin(name).glob(pattern)) for pattern in ("model.*", "config.*"))
    out = compile_model(weights, config=config, out=tmp_path / "out", precision="int16", min_size=320, max_size=512)
    photos = sorted(shared.glob("data/*/val/*"))
    print(report := compare(*(Module.load(each)(photos) for each in (out, standin_artifact(name))), "int16"))
    assert report.ok and report.expected > 0, report


@pytest.mark.parametrize("name", NAMES + ZOO)
def test_same_answers(name, shared, standin_artifact):
    recording = json.loads(next(shared.glob(f"checkpoints/expected*/{name}.json")).read_text())
    module = Module.load(standin_artifact(name, recording["min_size"], recording["max_size"]))
    ours = [module(shared / "data" / picture) for picture in recording["images"]]
    report = compare(ours, [recorded(detections) for detections in recording["images"].values()])
    print(report)
    assert report.expected > 0
    assert report.ok, report
    for found, detections in zip(ours, recording["images"].values(), strict=True):
        assert (np.diff(found.confidence) <= 0).all()
        if found.keypoints is not None:
            scores = np.array([each["keypoints"] for each in detections])[:5, :, 2]
            np.testing.assert_allclose(found.keypoints[:5, :, 2], scores, rtol=0.02)
