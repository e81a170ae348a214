"""Small seeded torchvision detectors, and pictures on which they find things."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.models import resnet
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, rpn
from torchvision.models.detection.backbone_utils import BackboneWithFPN

SIZES = {"min_size": 96, "max_size": 160}


def picture(height, width, seed=0, channels=3):
    """Smooth coloured blobs under fine noise."""
    rng = np.random.default_rng(seed)
    planes = [Image.fromarray(plane) for plane in rng.integers(0, 256, (channels, 6, 7), np.uint8)]
    smooth = np.stack([plane.resize((width, height), Image.Resampling.BICUBIC) for plane in planes], -1)
    return (smooth * 0.8 + rng.integers(0, 50, smooth.shape)).astype(np.uint8)


def as_tensor(pixels):
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def _body(block, widths, depths, groups, channels):
    body = nn.Module()
    body.conv1, body.bn1 = nn.Conv2d(channels, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
    body.relu, body.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    inputs = 16
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        blocks, outputs = [], width * block.expansion
        for index in range(depth):
            stride = 2 if stage and not index else 1
            projects = stride > 1 or inputs != outputs
            shortcut = nn.Sequential(resnet.conv1x1(inputs, outputs, stride), nn.BatchNorm2d(outputs))
            blocks.append(block(inputs, width, stride, shortcut if projects else None, groups, 64 // groups))
            inputs = outputs
        setattr(body, f"layer{stage + 1}", nn.Sequential(*blocks))
    return body


def mask_rcnn_model(seed=0, classes=3, basic=False, groups=1, width=32, v2=False, channels=3, anchors=None, **settings):
    """In eval mode, with BatchNorm statistics that fit `picture` and heads whose scores spread widely."""
    torch.manual_seed(seed)
    block, widths = resnet.BasicBlock if basic else resnet.Bottleneck, (8, 16, 16, 24)
    norm = nn.BatchNorm2d if v2 else None
    layers = {f"layer{stage + 1}": str(stage) for stage in range(4)}
    body = _body(block, widths, (1, 2, 1, 1), groups, channels)
    backbone = BackboneWithFPN(body, layers, [w * block.expansion for w in widths], width, norm_layer=norm)
    sizes, ratios = anchors or (((32,), (64,), (128,), (256,), (512,)), (0.5, 1.0, 2.0))
    box_head = faster_rcnn.TwoMLPHead(width * 49, 40)
    if v2:
        box_head = faster_rcnn.FastRCNNConvFCHead((width, 7, 7), [width] * 2, [40], norm)
    model = MaskRCNN(
        backbone,
        rpn_anchor_generator=rpn.AnchorGenerator(sizes, (ratios,) * 5),
        rpn_head=rpn.RPNHead(width, len(sizes[0]) * len(ratios), conv_depth=1 + v2),
        box_head=box_head,
        box_predictor=faster_rcnn.FastRCNNPredictor(40, classes + 1),
        mask_head=mask_rcnn.MaskRCNNHeads(width, (width, width), 1, norm),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(width, 24, classes + 1),
        **{**SIZES, **settings},
    )
    _calibrate(model.eval(), picture(96, 128, channels=channels))
    return model


@torch.no_grad()
def _calibrate(model, pixels):
    """Give every layer's output a useful spread, as training would."""
    spreads = {"bbox_pred": 0.4, "cls_score": 2.0, "mask_fcn_logits": 3.0}
    hooks, done = [], set()

    def fit(name):
        def hook(layer, inputs):
            if layer in done:
                return
            done.add(layer)
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.copy_(inputs[0].mean((0, 2, 3)))
                layer.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.05)
                layer.weight.uniform_(0.6, 1.2)
                layer.bias.normal_(0, 0.2)
                return
            layer.weight.normal_()
            layer.weight.mul_(spreads.get(name.rpartition(".")[2], 1.0) / layer.forward(inputs[0]).std())
            if layer.bias is not None:
                layer.bias.normal_(0, 0.2).sub_(layer.forward(inputs[0]).transpose(0, 1).flatten(1).mean(1))

        return hook

    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            hooks.append(layer.register_forward_pre_hook(fit(name)))
    model([as_tensor(pixels)])
    for hook in hooks:
        hook.remove()
