"""Options of a call, and settings for pixels and selection, against torchvision with the same settings."""

import copy

import numpy as np
import pytest
import torch
import torchvision
from plain_soft_nms import soft_nms
from tiny_models import SIZES, as_tensor, picture

from tvm_mrcnn import Module, agreement, checkpoints, compile_model
from tvm_mrcnn.ops.selection import Decay
from tvm_mrcnn.runtime.engine import Engine
from tvm_mrcnn.runtime.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:An image reached the limit")

PIXELS = picture(96, 128, seed=7)


@pytest.fixture(scope="module")
def module(tiny_artifact):
    return Module.load(tiny_artifact)


@pytest.fixture
def model(tiny_model):
    with torch.no_grad():
        yield copy.deepcopy(tiny_model)


def assert_same(found, want, least=10):
    report = agreement.compare(found, want)
    assert report.ok and report.expected >= least and len(found) == len(want["scores"]), report


def test_nms_and_mask_thresholds(module, model):
    model.roi_heads.nms_thresh = 0.2
    (want,) = model([as_tensor(PIXELS)])
    assert_same(module(PIXELS, nms_threshold=0.2, mask_threshold=0.8), want | {"masks": (want["masks"] > 0.8).float()})


def test_classes_are_chosen_before_the_limit(module, model):
    model.roi_heads.detections_per_img = 3000
    model.roi_heads.mask_roi_pool = None
    (want,) = model([as_tensor(PIXELS)])
    want = {name: values[want["labels"] != 1][:30] for name, values in want.items()}
    assert 1 in module(PIXELS, max_detections=30).class_id
    assert_same(module(PIXELS, classes=[2, 3], max_detections=30, masks=False), want, least=30)


def test_without_masks_the_mask_head_gets_no_rows(tiny_artifact):
    engine = Engine(tiny_artifact)
    options = Options.of(engine.manifest, masks=False)
    whole, bare = engine.run(PIXELS), engine.run(PIXELS, options)
    for name in ("boxes", "scores", "class_ids"):
        np.testing.assert_array_equal(bare[name], whole[name])
    assert len(bare["probabilities"]) == len(bare["windows"]) == len(bare["bits"]) == 0 < len(whole["bits"])
    calls = zip(engine.manifest.calls, engine.profile(PIXELS, options), strict=True)
    assert {timed.rows for call, timed in calls if call["stage"] == "mask head"} == {0}


@pytest.mark.parametrize("proposals", [25, 1500])
def test_max_proposals_and_the_cutoff(tiny_artifact, model, proposals):
    pixels = picture(192, 256, seed=7)
    model.rpn._pre_nms_top_n["testing"], model.rpn._post_nms_top_n["testing"] = max(proposals, 1000), proposals
    model.transform.min_size, model.transform.max_size = (192,), 256
    model.roi_heads.detections_per_img, model.roi_heads.mask_roi_pool = 5000, None
    objectness, choose = [], model.rpn.filter_proposals
    model.rpn.filter_proposals = lambda *given: objectness.append(choose(*given)) or objectness[0]
    (want,) = model([as_tensor(pixels)])

    engine = Engine(tiny_artifact)
    got = engine.run(
        pixels, Options.of(engine.manifest, max_proposals=proposals, max_detections=5000, masks=False, scale=1)
    )
    report = agreement.compare(agreement.Answers(got["boxes"], got["scores"], got["class_ids"]), want)
    assert report.ok and report.expected >= proposals // 3, report
    np.testing.assert_allclose(got["proposal_cutoff"], [proposals, objectness[0][1][0][-1]], atol=1e-4)


def test_a_scale_replaces_the_size_rule(module, model):
    model.transform.min_size, model.transform.max_size = (144,), 192
    assert_same(module(PIXELS, scale=1.5), model([as_tensor(PIXELS)])[0])


def test_a_16_bit_model_with_a_fixed_scale_and_soft_nms_across_classes(model, tmp_path, monkeypatch):
    settings = {"pixel_type": "uint16", "pixel_range": 2047, "scale": 0.75, "class_agnostic_nms": True}
    settings |= {"soft_nms": "gaussian", "soft_nms_sigma": 0.3, "soft_nms_min_score": 0.05}
    spec = checkpoints.from_state(model.state_dict(), SIZES | settings)
    module = Module.load(compile_model(spec, out=tmp_path / "artifact"))
    pixels = PIXELS.astype(np.uint16) * 8 + PIXELS[::-1] % 8
    model.transform.min_size, model.transform.max_size = (72,), 96
    by_group = torchvision.ops.boxes.batched_nms

    def softened(boxes, scores, groups, threshold):
        if threshold == model.rpn.nms_thresh:
            return by_group(boxes, scores, groups, threshold)
        kept = soft_nms(boxes, scores, groups * 0, Decay("gaussian", 0.3, 0.05), threshold)
        scores[[*kept]] = torch.tensor([*kept.values()], dtype=scores.dtype)
        return torch.tensor([*kept])

    monkeypatch.setattr(torchvision.ops.boxes, "batched_nms", softened)
    assert_same(module(pixels), model([torch.tensor(pixels.astype("f4")).permute(2, 0, 1) / 2047])[0])
