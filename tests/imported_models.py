"""Seeded torchvision detectors on backbones that no checkpoint reader knows, and graphs of arrays."""

import functools
import warnings
from collections import OrderedDict

import numpy as np
import torch
import torchvision
from tiny_models import SIZES, as_tensor, picture
from torch import nn
from torch.export import Dim
from torchvision.models import convnext, efficientnet, mobilenetv3
from torchvision.models.detection import FasterRCNN, MaskRCNN, faster_rcnn, mask_rcnn, rpn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from tvm_mrcnn import Module, compile_model, torch_ops

WIDTH = 32
RATIOS = (0.5, 1.0, 2.0)


def with_fpn(features, returned, width=WIDTH):
    """`returned` are positions in the sequence `features`."""
    x, channels = torch.zeros(1, 3, 64, 64), []
    with torch.no_grad():
        for layer in features.eval():
            channels.append((x := layer(x)).shape[1])
    names = {str(position): str(level) for level, position in enumerate(returned)}
    return BackboneWithFPN(features, names, [channels[position] for position in returned], width)


def mobilenet():
    """Like torchvision's own: the two maps have one stride."""
    block = functools.partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [
        block(16, 3, 24, 24, False, "RE", 2),
        block(24, 5, 40, 24, True, "HS", 2),
        block(24, 5, 40, 24, True, "HS", 1),
    ]
    return with_fpn(mobilenetv3.MobileNetV3(blocks, 8).features, [3, 4])


def conv_next():
    blocks = [convnext.CNBlockConfig(16, 24, 1), convnext.CNBlockConfig(24, None, 1)]
    return with_fpn(convnext.ConvNeXt(blocks, layer_scale=0.5).features, [1, 3])


def efficient_net():
    blocks = [efficientnet.FusedMBConvConfig(2, 3, 2, 8, 16, 1), efficientnet.MBConvConfig(2, 3, 2, 16, 16, 2)]
    return with_fpn(efficientnet.EfficientNet(blocks, 0.1, last_channel=16).features, [1, 2])


class Deformable(nn.Module):
    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.stem = Conv2dNormActivation(3, 16, 5, 4, activation_layer=nn.ReLU6)
        self.offsets, self.theirs = nn.Conv2d(16, 27, 3, 1, 1), torchvision.ops.DeformConv2d(16, WIDTH, 3, 1, 1)
        self.ours = torch_ops.ModulatedDeformConv2dPack(WIDTH, WIDTH, 3, 2, 1)

    def forward(self, x):
        x = self.stem(x)
        offsets, mask = self.offsets(x).split([18, 9], 1)
        fine = self.theirs(x, offsets, mask.sigmoid()).relu()
        return OrderedDict(fine=fine, coarse=self.ours(fine))


def single_map():
    """As in torchvision's tutorial: a bare sequence of layers."""
    block = torchvision.models.mobilenetv2.InvertedResidual
    features = nn.Sequential(Conv2dNormActivation(3, 8, 3, 2), block(8, 16, 2, 2), block(16, WIDTH, 2, 1))
    features.out_channels = WIDTH
    return features


def detector(backbone, sizes, masks=True, names="0123", mask_names=None, **settings):
    """`sizes` are the anchors' on each level, and `names` the maps that RoIs are pooled from."""
    arguments = {
        "rpn_anchor_generator": rpn.AnchorGenerator(sizes, (RATIOS,) * len(sizes)),
        "box_roi_pool": MultiScaleRoIAlign(list(names), 5, 2, canonical_scale=96),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 25, 40),
        "box_predictor": faster_rcnn.FastRCNNPredictor(40, 4),
        **SIZES,
        **settings,
    }
    if masks:
        arguments["mask_roi_pool"] = MultiScaleRoIAlign(list(mask_names or names), 10, 0, canonical_scale=150)
        arguments["mask_head"] = mask_rcnn.MaskRCNNHeads(WIDTH, (WIDTH,), 1, nn.BatchNorm2d)
        arguments["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(WIDTH, 16, 4)
    return calibrated((MaskRCNN if masks else FasterRCNN)(backbone, **arguments), picture(96, 128))


@torch.no_grad()
def calibrated(model, pixels):
    """In eval mode, with every layer's output spread as training would spread it."""
    spreads, done = {"bbox_pred": 0.4, "cls_score": 2.0, "mask_fcn_logits": 3.0}, set()

    def fit(name, layer, inputs):
        if layer in done:
            return
        done.add(layer)
        if hasattr(layer, "running_var"):
            layer.running_mean.copy_(inputs[0].mean((0, 2, 3)))
            layer.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.05)
            layer.weight.uniform_(0.6, 1.2)
            layer.bias.normal_(0, 0.2)
            return
        layer.weight.normal_()
        layer.weight.mul_(spreads.get(name.rpartition(".")[2], 1.0) / layer.forward(inputs[0]).std())
        if layer.bias is not None:
            layer.bias.normal_(0, 0.2)

    kinds = nn.BatchNorm2d | torchvision.ops.FrozenBatchNorm2d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear
    layers = [(name, layer) for name, layer in model.eval().named_modules() if isinstance(layer, kinds)]
    hooks = [layer.register_forward_pre_hook(functools.partial(fit, name)) for name, layer in layers]
    model([as_tensor(pixels)])
    for hook in hooks:
        hook.remove()
    return model


def export_onnx(model, path, pixels, as_batch=False, **options):
    """As torchvision's documentation does it."""
    x = as_tensor(pixels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x[None] if as_batch else [x],), path, dynamo=False, **options)
    return path


class Function(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(*inputs, **self.layers)


def assert_close(found, expected):
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
    assert len(found) == len(expected)
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        theirs = theirs.detach().numpy()
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"output {number}"
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=f"output {number}")


def compiled(model, inputs, free, folder, route, opset=17):
    """`free` lists each input's axes of any length."""
    if route == "live":
        shapes = [dict.fromkeys(axes, Dim.DYNAMIC) for axes in free]
        shapes = (tuple(shapes),) if isinstance(model, Function) else shapes
        return Module.load(compile_model(model, out=folder / "out", example_inputs=inputs, dynamic_shapes=shapes))
    names, path = [f"in{n}" for n in range(len(inputs))], folder / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = dict(zip(names, free, strict=True))
        torch.onnx.export(model, inputs, path, input_names=names, dynamic_axes=axes, opset_version=opset, dynamo=False)
    return Module.load(compile_model(path, out=folder / "out"))
