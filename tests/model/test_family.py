"""Keypoints, GroupNorm and cascades against torchvision run live. `test_recorded.py` has the other frameworks."""

import family_models
import numpy as np
import pytest
import torch
from PIL import Image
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
@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("spec", [family_models.hybrid_spec, family_models.point_rend_spec])
def test_reduced_precisions_stay_near_fp32(spec, precision, tmp_path):
    """Random weights meet no rule at int8, but a wrong number format would leave next to nothing."""
    for seed in range(10):
        Image.fromarray(picture(96, 128, seed)).save(tmp_path / f"{seed}.png")
    spec, calibrate = spec(), tmp_path if precision == "int8" else None
    wanted = Module.load(compile_model(spec, out=tmp_path / "fp32"))(PICTURES)
    module = Module.load(compile_model(spec, out=tmp_path / "out", precision=precision, calibrate=calibrate))
    report = agreement.compare(module(PICTURES), wanted, precision)
    print(report)
    assert report.expected >= 10, report
    assert report.ok if precision == "int16" else report.expected_matched > report.expected / 2, report
    without = module(PICTURES[0], masks=False)
    assert without.box_masks is None and np.array_equal(without.confidence, module(PICTURES[0]).confidence)
