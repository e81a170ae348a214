"""The rebuilt model against the torchvision model whose weights it was given."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import MultiScaleRoIAlign

from tvm_mrcnn import agreement, checkpoints, reference
from tvm_mrcnn.checkpoints import native
from tvm_mrcnn.errors import CheckpointError


def resnext():
    return ResNet(Bottleneck, [1, 2, 1, 1], groups=4, width_per_group=4)


def variant(name):
    """Arguments for `tiny`, and the settings that say the same."""
    torch.manual_seed(1)
    if name == "resnext":
        return {"body": resnext}, {}
    if name == "v2":
        head = FastRCNNConvFCHead((16, 7, 7), [16, 16], [32], nn.BatchNorm2d)
        return {"norm": nn.BatchNorm2d, "box_head": head, "rpn_head": RPNHead(16, 3, 2)}, {}
    if name == "boxes only":
        return {"kind": FasterRCNN}, {}
    if name == "from P3":
        sizes = ((24, 40), (64, 80), (128, 160), (256, 300))
        anchors = AnchorGenerator(sizes, ((0.3, 2.0),) * 4)
        return {"stages": (2, 3, 4), "rpn_anchor_generator": anchors}, {
            "anchor_sizes": sizes,
            "aspect_ratios": (0.3, 2),
        }
    if name == "settings":
        pool = MultiScaleRoIAlign(list("0123"), 7, 0, canonical_scale=40)
        masks = MultiScaleRoIAlign(list("0123"), 10, 1, canonical_scale=40)
        ours = {
            "box_sampling_ratio": 0,
            "mask_pool_size": 10,
            "mask_sampling_ratio": 1,
            "roi_level_bounds": (20, 40, 80),
        }
        theirs = {"box_roi_pool": pool, "mask_roi_pool": masks, "image_mean": [0.1, 0.5, 0.9], "rpn_nms_thresh": 0.3}
        return theirs, {**ours, "pixel_mean": (0.1, 0.5, 0.9), "rpn_nms_threshold": 0.3}
    return {}, {}


@pytest.mark.parametrize("name", ["plain", "resnext", "v2", "boxes only", "from P3", "settings"])
def test_rebuilt_models_give_the_originals_answers(tiny, settings, picture, name):
    arguments, overrides = variant(name)
    model = tiny(**arguments)
    with torch.no_grad():
        (expected,) = model([torch.tensor(picture).permute(2, 0, 1) / 255])
    spec = checkpoints.from_state(model.state_dict(), settings | overrides)
    for rebuilt in (reference.from_state(model.state_dict(), spec.config), reference.from_spec(spec)):
        report = agreement.compare(reference.detect(rebuilt, picture), expected)
        assert report.ok and report.expected == 8, report


def test_old_key_names(tiny, settings):
    state = tiny().state_dict()
    old = {
        key.replace("mask_head.0.0", "mask_head.mask_fcn1")
        .replace("conv.0.0", "conv")
        .replace("blocks.1.0", "blocks.1"): v
        for key, v in state.items()
    }
    assert len(set(old) - set(state)) == 8
    rebuilt = reference.from_state(old, checkpoints.from_state(state, settings).config).state_dict()
    assert all(torch.equal(rebuilt[key], value) for key, value in state.items() if "num_batches" not in key)


def test_the_source_model_keeps_the_checkpoints_batchnorm(manifest, tiny):
    model = reference.source_model(reference.source_spec(manifest))
    assert torch.equal(model.backbone.body.bn1.running_var, tiny().backbone.body.bn1.running_var)


def test_a_checkpoint_in_our_own_format(manifest, tiny, picture, tmp_path):
    native.save(reference.source_spec(manifest), tmp_path / "own.safetensors")
    model = reference.source_model(reference.source_spec(manifest, str(tmp_path / "own.safetensors")))
    report = agreement.compare(reference.detect(model, picture), reference.detect(tiny(), picture))
    assert report.ok and report.expected, report


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"source": {"weights": None}}, "not compiled from a file.*--weights"),
        (lambda m: {"source": {"weights": "moved.pth"}}, "moved.pth does not exist.*--weights"),
        (lambda m: {"config": m.config | {"box_pool_aligned": True}}, "cannot be set to box_pool_aligned=True"),
        (lambda m: {"config": m.config | {"roi_level_bounds": [10, 15, 99]}}, "roi_level_bounds that double"),
    ],
)
def test_what_torchvision_cannot_run_is_named(manifest, change, message):
    with pytest.raises(CheckpointError, match=message):
        reference.source_model(reference.source_spec(dataclasses.replace(manifest, **change(manifest))))


def test_deformable_pooling_by_level_is_refused(manifest):
    spec = reference.source_spec(manifest)
    weights = {**spec.weights, "box.pool0.offset0.weight": np.zeros((8, 8), np.float32)}
    with pytest.raises(CheckpointError, match="layers for each level"):
        reference.from_spec(dataclasses.replace(spec, weights=weights))
