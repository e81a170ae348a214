"""A call's options and 16-bit pixels in a whole model on the stand-in, against torchvision with the same settings."""

from unittest import mock

import pytest
import torch
from tiny_models import SIZES, as_tensor, mask_rcnn_model, picture

from tvm_mrcnn import agreement, checkpoints, compile_model
from tvm_mrcnn.compiler import recording


@pytest.mark.slow
@torch.no_grad()
def test_options(driver, nvcc, tmp_path):
    model, pixels = mask_rcnn_model(seed=5), picture(96, 128, seed=1)
    limits = {"rpn_pre_nms_top_n": 100, "rpn_post_nms_top_n": 50, "max_detections": 20}
    spec = checkpoints.from_state(model.state_dict(), SIZES | limits | {"pixel_type": "uint16", "pixel_range": 65535})
    with driver.twins(real=False), mock.patch.object(recording, "add_record", lambda folder, manifest, *_: manifest):
        artifact = compile_model(spec, "cuda:sm_75", tmp_path / "artifact")
    options = [
        {"masks": False, "classes": [2]},
        {"max_proposals": 200, "nms_threshold": 0.3, "mask_threshold": 0.7, "scale": 0.75},
    ]
    found, _ = driver.call("detect", artifact, [pixels.astype("uint16") * 257] * 2, options)

    def answers(proposals, detections):
        model.rpn._pre_nms_top_n["testing"], model.rpn._post_nms_top_n["testing"] = 2 * proposals, proposals
        model.roi_heads.detections_per_img = detections
        return model([as_tensor(pixels)])[0]

    whole = answers(50, 150)
    filtered = {name: whole[name][whole["labels"] == 2][:20] for name in ("boxes", "scores", "labels")}
    model.roi_heads.nms_thresh, model.transform.min_size = 0.3, (72,)
    changed = answers(200, 20)
    for got, want in zip(found, [filtered, changed | {"masks": (changed["masks"] > 0.7).float()}], strict=True):
        report = agreement.compare(got, want)
        assert report.ok and report.expected == 20, report
