"""Tiny torchvision models, and a cache of the tests' own for the peers."""

import dataclasses

import numpy as np
import pytest
import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.resnet import BasicBlock, ResNet

from tvm_mrcnn import checkpoints
from tvm_mrcnn.artifact import Manifest

SETTINGS = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n": 30, "max_detections": 8}


@pytest.fixture(scope="package", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def picture():
    blocks = np.random.default_rng(0).integers(0, 256, (15, 22, 3), np.uint8)
    return blocks.repeat(5, axis=0).repeat(5, axis=1)


def _tiny(body=None, stages=(1, 2, 3, 4), kind=MaskRCNN, norm=None, seed=0, **parts):
    torch.manual_seed(seed)
    body = body() if body else ResNet(BasicBlock, [1, 1, 1, 1])
    widths = [32 * 2**stage * body.layer1[0].expansion for stage in stages]
    backbone = BackboneWithFPN(body, {f"layer{s}": str(i) for i, s in enumerate(stages)}, widths, 16, norm_layer=norm)
    heads = {"box_head": TwoMLPHead(16 * 49, 32), "box_predictor": FastRCNNPredictor(32, 3)}
    if kind is MaskRCNN:
        heads |= {"mask_head": MaskRCNNHeads(16, [16], 1, norm), "mask_predictor": MaskRCNNPredictor(16, 16, 3)}
    limits = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 8}
    model = kind(backbone, **limits, **heads | parts)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.8, 1.6)
    return model.eval()


@pytest.fixture(scope="package")
def tiny():
    return _tiny


@pytest.fixture(scope="package")
def settings():
    return SETTINGS


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "model.pth"
    torch.save({"model": _tiny().state_dict()}, path)
    return path


@pytest.fixture(scope="package")
def manifest(checkpoint):
    """What the peers need of an artifact."""
    spec = checkpoints.load(checkpoint, overrides=SETTINGS)
    target = {"name": "llvm", "device": "cpu", "cpu_features": []}
    return Manifest({}, target, "fp32", dict(spec.source), dataclasses.asdict(spec.config), 3, [], True, 0, {}, [], [])
