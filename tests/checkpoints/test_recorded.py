"""Each stand-in, compiled, against the detections that its own framework recorded."""

import json

import numpy as np
import pytest
from pycocotools import mask as rle

from tvm_mrcnn import Module
from tvm_mrcnn.agreement import Answers, compare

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
