"""Seeded Mask R-CNNs on torchvision's Swin and ConvNeXt, and their weights under the original releases' names."""

import dataclasses
import itertools

import imported_models
import torch
from checkpoints.samples import MMDET_HEAD_NAMES, background_last, renamed
from torch import nn
from torchvision.models import convnext, swin_transformer
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from tvm_mrcnn.config import ModelConfig

RATIOS = (0.25, 1.0, 4.0)  # whose anchors have whole corners, so that all families make the same ones
_SWIN_NAMES = [
    (r"features\.0\.0", "patch_embed.proj"),
    (r"features\.0\.2", "patch_embed.norm"),
    *((rf"features\.{2 * s + 1}\.", f"layers.{s}.blocks.") for s in range(4)),
    *((rf"features\.{2 * s + 2}\.", f"layers.{s}.downsample.") for s in range(3)),
    (r"mlp\.0", "mlp.fc1"),
    (r"mlp\.3", "mlp.fc2"),
]
_CONVNEXT_NAMES = [
    *((rf"features\.{2 * s}\.", f"downsample_layers.{s}.") for s in range(4)),
    *((rf"features\.{2 * s + 1}\.", f"stages.{s}.") for s in range(4)),
    *((rf"block\.{at}", name) for at, name in {0: "dwconv", 2: "norm", 3: "pwconv1", 5: "pwconv2"}.items()),
    (r"layer_scale", "gamma"),
]


class Staged(nn.Module):
    """A classifier's `features`, with a LayerNorm after each stage and an FPN."""

    def __init__(self, features, widths, outputs, channels_last):
        super().__init__()
        self.features, self.out_channels, self.channels_last = features, outputs, channels_last
        self.eps = 1e-5 if channels_last else 1e-6
        self.norms = nn.ModuleList(nn.LayerNorm(width, self.eps) for width in widths)
        self.fpn = FeaturePyramidNetwork(widths, outputs, LastLevelMaxPool())
        with torch.no_grad():
            for name, value in [*features.named_parameters(), *self.norms.named_parameters()]:
                if name.endswith(("bias", "table")):
                    value.normal_(0, 1 if name.endswith("table") else 0.2)
                elif value[0].numel() == 1:
                    value.uniform_(0.3, 1.2)
                else:
                    value.normal_(0, value[0].numel() ** -0.5)

    def forward(self, x):
        stages = {}
        for stage, norm in enumerate(self.norms):
            x = self.features[2 * stage + 1](self.features[2 * stage](x))
            stages[str(stage)] = norm(x if self.channels_last else x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.fpn(stages)


def swin(width, depths, heads, window, outputs):
    """Unlike the detection releases, torchvision does not shift a map that fits into one window."""
    features = swin_transformer.SwinTransformer([4, 4], width, depths, heads, [window] * 2).features
    return Staged(features, [width << stage for stage in range(4)], outputs, channels_last=True)


def conv_next(widths, depths, outputs):
    pairs = itertools.zip_longest(widths, widths[1:], depths)
    return Staged(convnext.ConvNeXt([convnext.CNBlockConfig(*each) for each in pairs]).features, widths, outputs, False)


def detector(backbone, classes, pixels, **options):
    anchors = AnchorGenerator([(32 << level,) for level in range(5)], [RATIOS] * 5)
    return imported_models.calibrated(MaskRCNN(backbone, classes, rpn_anchor_generator=anchors, **options), pixels)


def mmdet_state(model):
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    state = {key: value.ravel() if key.endswith("layer_scale") else value for key, value in state.items()}
    names = _SWIN_NAMES if getattr(model.backbone, "channels_last", False) else _CONVNEXT_NAMES
    return renamed(background_last(state), *names, (r"norms\.", "norm"), *MMDET_HEAD_NAMES)


def torchvision_settings(model):
    """The settings that give any family's checkpoint of `model` torchvision's conventions."""
    sizes = {"min_size": model.transform.min_size[0], "max_size": model.transform.max_size}
    settings = dataclasses.asdict(ModelConfig(aspect_ratios=RATIOS, **sizes))
    return {name: value for name, value in settings.items() if "norm" not in name}
