"""Keypoints, GroupNorm and cascades against torchvision run live. `test_recorded.py` has the other frameworks."""

import family_models
import numpy as np
import pytest
import torch
from tiny_models import SIZES, as_tensor, picture

from tvm_mrcnn import Module, agreement, checkpoints, compile_model, verify
from tvm_mrcnn.checkpoints import native

PICTURES = [picture(96, 128, seed=1), picture(231, 177, seed=2), picture(40, 300, seed=3)]
pytestmark = pytest.mark.slow


@torch.no_grad()
def same_answers(artifact, model):
    found, wanted = Module.load(artifact)(PICTURES), [model([as_tensor(pixels)])[0] for pixels in PICTURES]
    report = agreement.compare(found, wanted)
    assert report.ok and report.expected >= 20, report
    return found, wanted, report


@pytest.mark.parametrize("route", ["file", "live"])
def test_keypoints_and_a_mask_predictor_with_spare_rows(route, tmp_path):
    model = family_models.keypoint_model()
    torch.save(model.state_dict(), tmp_path / "model.pth")
    source, settings = (model, {}) if route == "live" else (tmp_path / "model.pth", SIZES | family_models.LIMITS)
    found, wanted, report = same_answers(out := compile_model(source, out=tmp_path / "out", settings=settings), model)
    assert report.keypoints >= 0.98 and found[0].keypoints.shape == (len(found[0]), 5, 3)
    np.testing.assert_allclose(found[0].keypoints[..., 2], wanted[0]["keypoints_scores"], atol=1e-3)
    assert Module.load(out)(PICTURES[0], score_threshold=1).keypoints.shape == (0, 5, 3)
    assert verify.main([str(out)]) == 0


def test_group_norm(tmp_path):
    model = family_models.group_norm_model()
    spec = checkpoints.from_state(model.state_dict(), SIZES | family_models.LIMITS | {"norm_groups": 4})
    same_answers(compile_model(spec, out=tmp_path / "out"), model)


def test_a_cascade_with_a_box_per_class_from_our_own_format(tmp_path):
    model, spec = family_models.cascade_model()
    native.save(spec, tmp_path / "model.safetensors")
    same_answers(compile_model(tmp_path / "model.safetensors", out=tmp_path / "out"), model)


@pytest.mark.full
@pytest.mark.parametrize("spec", [family_models.hybrid_spec, family_models.point_rend_spec])
def test_int16_and_calls_without_masks(spec, tmp_path):
    wanted = Module.load(compile_model(spec := spec(), out=tmp_path / "fp32"))(PICTURES)
    module = Module.load(compile_model(spec, out=tmp_path / "out", precision="int16"))
    report = agreement.compare(found := module(PICTURES), wanted, "int16")
    assert report.ok and report.expected >= 10, report
    without = module(PICTURES[0], masks=False)
    assert without.box_masks is None and np.array_equal(without.confidence, found[0].confidence)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mmdet_htc", "detectron2_pointrend"])
def test_int8_on_trained_weights(name, shared, standin, standin_artifact, tmp_path):
    weights, config = (next(standin(name).glob(pattern)) for pattern in ("model.*", "config.*"))
    photos = sorted(shared.glob("data/pennfudan/*/*"))
    (tmp_path / "photos").mkdir()
    for photo in photos[:100:5]:
        (tmp_path / "photos" / photo.name).symlink_to(photo)
    out = compile_model(weights, config=config, out=tmp_path / "out", precision="int8", calibrate=tmp_path / "photos")
    report = agreement.compare(*(Module.load(each)(photos[-30:]) for each in (out, standin_artifact(name))), "int8")
    print(report)
    assert report.ok and report.expected >= 20, report
